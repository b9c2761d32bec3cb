"""Many tensors as one matrix, so that work on each of them takes a GPU a few launches in all."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

_WIDTH = 64


class RowLayout:
    """K tensors lie in R rows of 64. Each starts a row, so it is aligned as tensor cores need, and owns whole rows."""

    def __init__(self, shapes: Sequence[torch.Size], device: torch.device) -> None:
        rows = [math.ceil(shape.numel() / _WIDTH) for shape in shapes]
        self.sizes = torch.tensor([shape.numel() for shape in shapes]).to(device)
        self._first_rows = torch.tensor([0, *accumulate(rows)]).to(device)
        self._owners = torch.repeat_interleave(torch.tensor(rows, dtype=torch.int32)).to(device)
        self._gaps: dict[torch.dtype, list[Tensor]] = {}
        self._gap_sizes = [-shape.numel() % _WIDTH for shape in shapes]
        self._parts = self._with_gaps([torch.empty(shape, device="meta") for shape in shapes], self._empty_gaps())
        self._places = [0, *accumulate(1 + bool(size) for size in self._gap_sizes)][:-1]

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A copy of the K tensors as (R, 64), with zeros between them."""
        first = tensors[0]
        if first.dtype not in self._gaps:
            zeros = first.new_zeros(_WIDTH)
            self._gaps[first.dtype] = [zeros[:size] for size in self._gap_sizes]
        parts = self._with_gaps(tensors, self._gaps[first.dtype])
        return (_flatten_dense_tensors(parts) if len(parts) > 1 else first.clone()).reshape(-1, _WIDTH)

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """The K tensors as views of (R, 64)."""
        parts = _unflatten_dense_tensors(rows.view(-1), self._parts)
        return [parts[place] for place in self._places]

    def spread(self, values: Tensor) -> Tensor:
        """One value for each tensor (K,) to one for each row (R, 1)."""
        return values.index_select(0, self._owners).unsqueeze(1)

    def sums(self, rows: Tensor) -> Tensor:
        """(R, 64) to each tensor's sum (K,). No atomic additions are used, so the result repeats exactly."""
        return torch.segment_reduce(rows.sum(dim=1), "sum", offsets=self._first_rows, unsafe=True)

    def _empty_gaps(self) -> list[Tensor]:
        return [torch.empty(size, device="meta") for size in self._gap_sizes]

    def _with_gaps(self, tensors: Sequence[Tensor], gaps: Sequence[Tensor]) -> list[Tensor]:
        parts = []
        for tensor, gap, size in zip(tensors, gaps, self._gap_sizes, strict=True):
            parts += [tensor, gap] if size else [tensor]
        return parts


@functools.lru_cache(maxsize=64)
def layout_of(shapes: tuple[torch.Size, ...], device: torch.device) -> RowLayout:
    """Making a layout waits for the device, so each is made once."""
    return RowLayout(shapes, device)
