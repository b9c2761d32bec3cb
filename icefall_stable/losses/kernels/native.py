"""The kernels of the C++ library, whose interface is the structs in csrc/*.h. The CUDA library shares most of them."""

import ctypes
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from icefall_stable.losses.kernels.layout import (
    ACTIVATIONS,
    HALF_DTYPES,
    LEAST_SHARE,
    MOST_DURATIONS,
    RNNT_TYPES,
    NodeOutput,
    Output,
    negligible,
    rounding_noise,
)
from icefall_stable.losses.kernels.reference import Kernels, SimpleJoiner
from icefall_stable.native.gpu import DTYPE_CODES, Field
from icefall_stable.native.library import Library

_EMPTY_ADDRESS = 64  # never read; an empty tensor's own address is null, which would mean "not given"
_HUGE_PAGES_FROM_BYTES = 4 << 20


class NativeKernels(Kernels):
    name = "native"

    def __init__(self, library: Library, poison: bool = False) -> None:
        super().__init__(poison)
        self.library = library

    def empty(self, shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        tensor = super().empty(shape, like, dtype)
        if (size := tensor.numel() * tensor.element_size()) >= _HUGE_PAGES_FROM_BYTES:
            self.library.call("advise_huge_pages", tensor, size)
        return tensor

    def _lacks(self, dtype: torch.dtype) -> bool:
        return dtype in HALF_DTYPES and not self.reads_half

    def _run(self, name: str, like: Tensor, *fields: Field) -> None:
        """Fill the struct of entry point `name` with `fields`, and run it with the dtype and device of `like`."""
        kept = contiguous(fields)  # which keeps any copies alive through the call
        packed = struct.pack("".join("d" if isinstance(field, float) else "q" for field in kept), *map(as_number, kept))
        problem = (ctypes.c_int64 * len(kept)).from_buffer_copy(packed)
        self.library.handle.set_poison_scratch(self.poison)
        self.library.call(name, ctypes.addressof(problem), len(packed), DTYPE_CODES[like.dtype])

    def lattice(
        self, px: Tensor, py: Tensor, begin: Tensor | None, boundary: Tensor, S: int, regular: bool, output: Output
    ) -> tuple[Tensor, Tensor, Tensor]:
        B, rows, T = py.shape
        px_out, py_out = (self.empty((0,) if output == Output.TOTAL else x.shape, py) for x in (px, py))
        total, scratch = self.empty((B,), py, torch.float64), self.empty((B, 4, S + 3), py, torch.float64)
        settings = (B, S, T, *px.shape[1:], rows, regular, output, torch.finfo(py.dtype).tiny)
        self._run("lattice", py, px, py, begin, boundary, *settings, total, px_out, py_out, scratch)
        return total, px_out, py_out

    def duration_lattice(
        self, scores: Tensor, boundary: Tensor, durations: Sequence[int], sigma: float, output: NodeOutput
    ) -> tuple[Tensor, Tensor]:
        B, T, positions, _ = scores.shape
        shapes = {NodeOutput.TOTAL: (0,), NodeOutput.GRADIENT: scores.shape, NodeOutput.PRIORITY: (B, T, positions)}
        total, out = self.empty((B,), scores, torch.float64), self.empty(shapes[output], scores)
        states = self.empty((B, T, positions, 4), scores, torch.float64)
        listed = (len(durations), *durations, *[0] * (MOST_DURATIONS - len(durations)))
        settings = (B, positions - 1, T, *listed, float(sigma), output, negligible(scores.dtype))
        self._run("duration_lattice", scores, scores, boundary, *settings, states, total, out)
        return total, out

    def simple_arcs(
        self, joiner: SimpleJoiner, token_offset: Tensor, blank_offset: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        am, (B, positions), T = joiner.am, joiner.tokens.shape, joiner.am.shape[1]
        px, py = self.empty((B, positions - 1, T + joiner.regular), am), self.empty((B, positions, T), am)
        normalizer = self.empty((B, positions, T, 2), am)
        self._run("simple_arcs", am, *joiner_fields(joiner), normalizer, token_offset, blank_offset, px, py)
        return px, py, normalizer

    def simple_arcs_grad(
        self, joiner: SimpleJoiner, normalizer: Tensor, px_grad: Tensor, py_grad: Tensor
    ) -> tuple[Tensor, ...]:
        grads = [self.empty(x.shape, joiner.am) for x in (joiner.am, joiner.lm, joiner.tokens, joiner.tokens)]
        self._run("simple_arcs_grad", joiner.am, *joiner_fields(joiner), normalizer, px_grad, py_grad, *grads)
        return tuple(grads)

    def band_nodes(
        self, begin: Tensor, tokens: Tensor, boundary: Tensor, starts: Tensor, widths: Tensor, max_width: int, N: int
    ) -> tuple[Tensor, ...]:
        (B, T), outputs = begin.shape, self.empty((5, N), begin).unbind()
        sizes = (B, tokens.shape[1] - 1, T, max_width)
        self._run("band_nodes", begin, begin, tokens, boundary, starts, widths, *sizes, *outputs)
        return outputs

    def row_arcs(self, logits: Tensor, tokens: Tensor, blank: int) -> tuple[Tensor, Tensor, Tensor]:
        if self._lacks(logits.dtype):
            logits = logits.float()
        (N, V), wide = logits.shape, torch.float32 if logits.dtype in HALF_DTYPES else logits.dtype
        outputs = self.empty((N,), logits, wide), self.empty((N,), logits, wide), self.empty((N, 2), logits, wide)
        self._run("row_arcs", logits, logits, tokens, N, V, blank, *outputs)
        return outputs

    def row_arcs_grad(
        self,
        logits: Tensor,
        normalizer: Tensor,
        source: Tensor | None,
        tokens: Tensor,
        blank: int,
        token_grad: Tensor,
        blank_grad: Tensor,
        out: Tensor,
        sums: Tensor | None = None,
    ) -> None:
        if self._lacks(out.dtype):
            super().row_arcs_grad(logits, normalizer, source, tokens, blank, token_grad, blank_grad, out)
        else:
            inputs = (logits, normalizer, source, tokens, token_grad, blank_grad)
            self._run("row_arcs_grad", out, *inputs, *out.shape, blank, out)
        if sums is not None:
            sums += out.sum(0, dtype=sums.dtype)

    def joiner_hidden(
        self, am: Tensor, lm: Tensor, am_rows: Tensor, lm_rows: Tensor, out: Tensor, activation: str
    ) -> None:
        if self._lacks(out.dtype):
            super().joiner_hidden(am, lm, am_rows, lm_rows, out, activation)
        else:
            self._run("joiner_hidden", out, am, lm, am_rows, lm_rows, *out.shape, ACTIVATIONS.index(activation), out)

    def joiner_hidden_grad(
        self,
        hidden: Tensor,
        hidden_grad: Tensor,
        am_rows: Tensor,
        lm_rows: Tensor,
        am_grad: Tensor,
        lm_grad: Tensor,
        activation: str,
    ) -> None:
        inputs = (hidden, hidden_grad, am_rows, lm_rows)
        if self._lacks(hidden.dtype):
            super().joiner_hidden_grad(*inputs, am_grad, lm_grad, activation)
        else:
            settings = (*hidden.shape, ACTIVATIONS.index(activation))
            self._run("joiner_hidden_grad", hidden, *inputs, *settings, am_grad, lm_grad)

    def window_bounds(
        self, px_grad: Tensor, py_grad: Tensor, boundary: Tensor, widths: Tensor, max_width: int, legacy: bool
    ) -> Tensor:
        (B, S, px_columns), T = px_grad.shape, py_grad.shape[2]
        begin = self.empty((B, T), boundary)
        settings = (B, S, T, px_columns, legacy, rounding_noise(py_grad.dtype))
        self._run("window_bounds", py_grad, px_grad, py_grad, boundary, widths, *settings, begin)
        return begin

    def search_bounds(
        self, token_share: Tensor, blank_share: Tensor, boundary: Tensor, widths: Tensor, max_width: int, rnnt_type: str
    ) -> Tensor:
        (B, S, px_columns), T = token_share.shape, blank_share.shape[2]
        survivors = self.empty((B, 2, S + 1, max_width + 2), boundary, torch.float64)
        parents, begin = self.empty((B, T, S + 1), boundary, torch.int32), self.empty((B, T), boundary)
        settings = (B, S, T, px_columns, max_width, RNNT_TYPES.index(rnnt_type), LEAST_SHARE)
        inputs = (token_share, blank_share, boundary, widths)
        self._run("search_bounds", blank_share, *inputs, *settings, survivors, parents, begin)
        return begin

    def ctc(self, emissions: Tensor, labels: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
        B, T, L = emissions.shape
        total, alpha = self.empty((B,), labels, torch.float64), self.empty((B, T + 2, L), labels, torch.float64)
        occupancy = self.empty((B, T, L), emissions)
        self._run("ctc", emissions, emissions, labels, boundary, B, T, L, total, occupancy, alpha)
        return total, occupancy


def contiguous(fields: Sequence[Field]) -> list[Field]:
    """Inputs may have any strides. Outputs are contiguous already."""
    return [field if field is None or isinstance(field, (int, float)) else field.contiguous() for field in fields]


def as_number(field: Field) -> int | float:
    if isinstance(field, Tensor):
        return field.data_ptr() or _EMPTY_ADDRESS
    return 0 if field is None else field


def joiner_fields(joiner: SimpleJoiner) -> tuple[Field, ...]:
    B, T, V = joiner.am.shape
    sizes = (B, joiner.lm.shape[1] - 1, T, V, T + joiner.regular)
    return joiner.am, joiner.lm, joiner.tokens, joiner.boundary, *sizes, joiner.blank, float(joiner.scale)
