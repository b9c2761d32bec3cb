"""What --compile means for a Zipformer: compiling the chains inside a layer, where no kernel of ours runs them."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from icefall_stable.model.fast_paths import holding

_compiling_pieces: ContextVar[bool] = ContextVar("compiling_pieces", default=False)


def piece(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, compiled if a layer is running through `with_compiled_pieces`.

    A whole layer would make a graph for each outcome of the host's draws, and for each value of the schedules.
    """
    return _compiled(function) if _compiling_pieces.get() else function


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def with_compiled_pieces(call: Callable[..., Tensor], *args: Any) -> Tensor:
    with holding(_compiling_pieces, True):
        return call(*args)
