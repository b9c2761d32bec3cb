"""Faster linear layers and convolutions for a pretrained encoder that runs on a CPU without gradients.

torch gives float32 products to MKL, which uses AVX-512 only on Intel's processors. oneDNN, also part of torch, uses it
on AMD's too. The arithmetic stays float32.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from icefall_stable.model.fast_paths import can_run_natively


class OneDnnProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (F.linear, F.conv1d) and args and args[0].dim() > 1:
            return func(args[0].contiguous().to_mkldnn(), *args[1:], **kwargs or {}).to_dense()
        return func(*args, **kwargs or {})


def fast_products(x: Tensor) -> AbstractContextManager[Any]:
    """The context in which to run layers on `x`."""
    helps = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return OneDnnProducts() if helps and not torch.is_grad_enabled() and can_run_natively(x) else nullcontext()
