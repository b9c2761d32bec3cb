"""Checking the losses' arguments. Kernels trust what passes here, and read nothing outside the boundary."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from icefall_stable.losses.backends import kernels_for
from icefall_stable.losses.kernels.layout import NO_TOKEN, PADDING, RNNT_TYPES, between, real_frames
from icefall_stable.losses.kernels.reference import Kernels

Function = TypeVar("Function", bound=Callable[..., Any])

HOST = torch.device("cpu")


class Span(NamedTuple):
    """A row of `boundary`: paths run from node (s0, t0) to node (s1, t1)."""

    s0: int
    t0: int
    s1: int
    t1: int


@dataclasses.dataclass(frozen=True)
class Lattices:
    """A checked batch of B lattices, padded to S tokens and T frames."""

    kernels: Kernels
    boundary: Tensor  # (B, 4)
    spans: list[Span]  # the same, on the host
    S: int
    T: int
    rnnt_type: str
    tokens: Tensor  # (B, S + 1): the token that each position emits next, NO_TOKEN or PADDING; empty without symbols
    blank: int

    @property
    def regular(self) -> bool:
        return self.rnnt_type == "regular"

    def __getitem__(self, part: slice) -> "Lattices":
        return dataclasses.replace(self, boundary=self.boundary[part], spans=self.spans[part], tokens=self.tokens[part])


def without_autocast(function: Function) -> Function:
    """Autocast would run the matrix products in half precision."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", enabled=False):
            if not torch.is_autocast_enabled():
                return function(*args, **kwargs)
            with torch.autocast("cuda", enabled=False):
                return function(*args, **kwargs)

    return cast(Function, wrapper)


def check_shape(name: str, tensor: Tensor, **sizes: int | None) -> Sequence[int]:
    """Return the shape. A size of None may be anything."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.ndim != len(sizes) or any(n not in (None, m) for n, m in zip(sizes.values(), tensor.shape, strict=True)):
        wanted = ", ".join(key.replace("S1", "S+1") + ("" if n is None else f"={n}") for key, n in sizes.items())
        raise ValueError(f"{name} must have shape ({wanted}), not {tuple(tensor.shape)}")
    return tensor.shape


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"{name} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {limits}, not {number}")
    return number


def check_delay_penalty(delay_penalty: float) -> float:
    if not 0 <= delay_penalty < math.inf:
        raise ValueError(f"delay_penalty must be finite and not negative, not {delay_penalty}")
    return delay_penalty


def wide_dtype(**tensors: Tensor) -> torch.dtype:
    """The dtype that the losses compute in: float64 if any of the tensors is, else float32."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise ValueError(f"{name} must have a floating-point dtype, not {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors.values()) else torch.float32


def as_floats(**tensors: Tensor) -> list[Tensor]:
    """The tensors in their `wide_dtype`."""
    dtype = wide_dtype(**tensors)
    return [x.to(dtype) for x in tensors.values()]


def as_indices(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise ValueError(f"{name} must have an integer dtype, not {tensor.dtype}")
    if device.type == "cuda" and tensor.device == HOST:  # a copy from unpinned memory may wait for the GPU
        return tensor.long().contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.long().to(device)


def to_device(values: Sequence[Any], device: torch.device) -> Tensor:
    """Host integers as a tensor, without waiting for the device."""
    return as_indices("values", torch.tensor(values, dtype=torch.int64, device=HOST), device)


def move_together(device: torch.device, **tensors: Tensor) -> list[Tensor]:
    """Integer tensors on `device`, in one copy. That is one wait if it comes from a GPU, and none otherwise."""
    checked = [as_indices(name, tensor, tensor.device) for name, tensor in tensors.items()]
    away = [x for x in checked if x.device != device]
    if not away:
        return checked
    joined = as_indices("tensors", torch.cat([x.flatten().to(away[0].device) for x in away]), device)
    moved = iter(joined.split([x.numel() for x in away]))
    return [x if x.device == device else next(moved).view(x.shape) for x in checked]


def check_lattices(
    sizes: tuple[int, int, int],
    device: torch.device,
    boundary: Tensor | None,
    rnnt_type: str,
    *,
    symbols: Tensor | None = None,
    blank: int = 0,
    vocab_size: int = 1,
    ranges: Tensor | None = None,
) -> Lattices:
    """Check a batch with `sizes` (B, S, T), on the host. Fetching integers from a GPU is a loss's only wait for it."""
    B, S, T = sizes
    check_choice("rnnt_type", rnnt_type, RNNT_TYPES)
    blank = check_integer("termination_symbol", blank, 0, vocab_size - 1)
    given = {"boundary": to_device([0, 0, S, T], HOST).expand(B, 4) if boundary is None else boundary}
    check_shape("boundary", given["boundary"], B=B, fields=4)
    if symbols is not None:
        check_shape("symbols", symbols, B=B, S=S)
        given["symbols"] = symbols
    if ranges is not None:
        consecutive = ranges[:, :, :1] + torch.arange(ranges.shape[2], device=ranges.device)
        given["bad_frames"] = ((ranges != consecutive) | (ranges < 0) | (ranges > S)).sum(2)
    host = dict(zip(given, move_together(HOST, **given), strict=True))

    boundary = host["boundary"].contiguous()
    spans = [_check_span(b, Span(*row), S, T) for b, row in enumerate(boundary.tolist())]
    tokens = boundary.new_empty(B, 0) if symbols is None else _next_tokens(host["symbols"], boundary, vocab_size)
    if ranges is not None:
        bad = (host["bad_frames"] > 0) & real_frames(boundary, T)
        _refuse("ranges", bad, f"must hold consecutive positions from 0 to {S} in each frame")
    boundary, tokens = move_together(device, boundary=boundary, tokens=tokens)
    return Lattices(kernels_for(device), boundary, spans, S, T, rnnt_type, tokens, blank)


def _check_span(b: int, span: Span, S: int, T: int) -> Span:
    if not (0 <= span.s0 <= span.s1 <= S and 0 <= span.t0 <= span.t1 <= T):
        raise ValueError(
            f"boundary[{b}] is {list(span)}, but a row (first token, first frame, end token, end frame) "
            f"must run forwards within the tensors' {S} tokens and {T} frames"
        )
    return span


def _next_tokens(symbols: Tensor, boundary: Tensor, vocab_size: int) -> Tensor:
    """`Lattices.tokens` (B, S + 1), from symbols (B, S)."""
    emits = between(boundary[:, 0], boundary[:, 2], symbols.shape[1])
    bad = emits & ((symbols < 0) | (symbols >= vocab_size))
    _refuse("symbols", bad, f"has a token outside the vocabulary, which is 0 to {vocab_size - 1}")
    tokens = torch.cat([symbols.masked_fill(~emits, PADDING), symbols.new_full((len(symbols), 1), PADDING)], dim=1)
    return tokens.scatter_(1, boundary[:, 2:3], NO_TOKEN)


def _refuse(name: str, bad: Tensor, complaint: str) -> None:
    """Name the first utterance whose row of `bad` (B, .) has a mark."""
    if bad.any():
        raise ValueError(f"{name}[{int(bad.nonzero()[0, 0])}] {complaint}")


def check_arcs(
    boundary: Tensor | None, rnnt_type: str | None = None, **arcs: Tensor
) -> tuple[Tensor, Tensor, Lattices]:
    """Check a whole lattice's token and blank arcs, given by name. Without `rnnt_type`, their shapes decide it."""
    (px_name, px), (py_name, py) = arcs.items()
    B, S, columns = check_shape(px_name, px, B=None, S=None, T=None)
    T = check_shape(py_name, py, B=B, S1=S + 1, T=None)[2]
    rnnt_type = rnnt_type or ("modified" if columns == T else "regular")
    check_choice("rnnt_type", rnnt_type, RNNT_TYPES)
    check_shape(px_name, px, B=B, S=S, columns=T + (rnnt_type == "regular"))
    px, py = as_floats(**arcs)
    return px, py, check_lattices((B, S, T), py.device, boundary, rnnt_type)


def check_band(
    ranges: Tensor, sizes: tuple[int, int, int | None], device: torch.device, symbols: Tensor, **rest: Any
) -> tuple[Tensor, Lattices]:
    """Check a batch with `ranges` of `sizes` (B, T, R), and return its `begin` (B, T), with 0 for padding frames."""
    B, T, R = sizes
    if check_shape("ranges", ranges, B=B, T=T, s_range=R)[2] == 0:
        raise ValueError("ranges must hold at least one position per frame")
    ranges = as_indices("ranges", ranges, ranges.device)
    S = check_shape("symbols", symbols, B=B, S=None)[1]
    lattices = check_lattices((B, S, T), device, symbols=symbols, ranges=ranges, **rest)
    begin = as_indices("ranges", ranges[:, :, 0], device)
    return begin.masked_fill(~real_frames(lattices.boundary, T), 0), lattices


def reduce_losses(losses: Tensor, reduction: str | None) -> Tensor:
    check_choice("reduction", reduction, ("none", "mean", "sum"))
    return losses if reduction == "none" else losses.mean() if reduction == "mean" else losses.sum()
