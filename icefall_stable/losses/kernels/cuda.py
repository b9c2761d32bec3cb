"""The kernels of the CUDA library, whose interface is the structs in csrc/cuda/*.h.

A GPU finishes most of them sooner than the host can queue the next, so each also does the small work around it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from icefall_stable.losses.kernels.layout import ACTIVATIONS, HALF_DTYPES, NodeBand, Output, negligible
from icefall_stable.losses.kernels.native import NativeKernels, contiguous, joiner_fields
from icefall_stable.losses.kernels.reference import Kernels, SimpleJoiner
from icefall_stable.native import gpu
from icefall_stable.native.gpu import Field
from icefall_stable.native.precision import write_exact_products

_STEPS_PER_RUN = 8  # as in lattice.h


class CudaKernels(NativeKernels):
    """Outputs and scratch come from torch's allocator, so they are ordered on the caller's stream."""

    reads_half = True
    empty = Kernels.empty

    def runs_ahead(self, device: torch.device) -> bool:
        return True

    def launch(self, name: str, like: Tensor, *fields: Field) -> None:
        """`_run`, for tensors that are contiguous."""
        gpu.launch("losses", name, like, *fields)

    def _run(self, name: str, like: Tensor, *fields: Field) -> None:
        self.launch(name, like, *contiguous(fields))

    def _sweep_memory(self, like: Tensor, B: int, S: int, T: int, regular: bool) -> tuple[Tensor, Tensor, Tensor]:
        """A SortedLattice's total, scratch and runs."""
        total, scratch = self.empty((B,), like, torch.float64), self.empty((B, 4, S + 3), like, torch.float64)
        return total, scratch, self.empty((B, -(-(T + regular * S) // _STEPS_PER_RUN), S + 1, _STEPS_PER_RUN, 2), like)

    def lattice(
        self, px: Tensor, py: Tensor, begin: Tensor | None, boundary: Tensor, S: int, regular: bool, output: Output
    ) -> tuple[Tensor, Tensor, Tensor]:
        B, rows, T = py.shape
        px_out, py_out = (self.empty((0,) if output == Output.TOTAL else x.shape, py) for x in (px, py))
        total, *scratch = self._sweep_memory(py, B, S, T, regular)
        if begin is not None and T == 0:
            begin = boundary  # never read; an empty tensor's address is null, which would mean a whole lattice
        settings = (B, S, T, *px.shape[1:], rows, regular, output, torch.finfo(py.dtype).tiny)
        self._run("lattice", py, px, py, begin, boundary, *settings, total, px_out, py_out, *scratch)
        return total, px_out, py_out

    def node_lattice(
        self, token_arcs: Tensor, blank_arcs: Tensor, band: NodeBand, with_gradients: bool
    ) -> tuple[Tensor, Tensor]:
        (B, T), (N,), dtype = band.begin.shape, token_arcs.shape, token_arcs.dtype
        regular, constrained = band.rnnt_type == "regular", band.rnnt_type == "constrained"
        losses, grads = self.empty((B,), token_arcs), self.empty((2, N * with_gradients), token_arcs)
        total, *scratch = self._sweep_memory(token_arcs, B, band.S, T, regular)
        output = Output.OCCUPANCY if with_gradients else Output.TOTAL
        settings = (B, band.S, T, band.rows - constrained, T, band.rows, regular, output, torch.finfo(dtype).tiny)
        arcs, outputs = (token_arcs, blank_arcs, band.begin, band.boundary), (total, *grads.unbind(), *scratch)
        nodes = (band.slots, N, constrained, float(band.delay_penalty), negligible(dtype))
        self._run("node_lattice", losses, *arcs, *settings, *outputs, *nodes, losses)
        return losses, grads

    def weigh(self, occupancy: Tensor, weights: Tensor, sign: float = 1.0) -> Tensor:
        (B, rows, columns), out = occupancy.shape, self.empty(occupancy.shape, occupancy)
        settings = (B, rows * columns, float(sign), negligible(out.dtype))
        self._run("weigh", out, occupancy, weights.data_ptr(), weights.stride(0), *settings, out)
        return out

    def weigh_nodes(
        self, arc_grads: Tensor, weights: Tensor, utterances: Tensor, am_rows: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs = self.empty(arc_grads.shape, arc_grads), self.empty(am_rows.shape, am_rows)
        inputs = (arc_grads, weights.data_ptr(), weights.stride(0), utterances, am_rows)
        self._run("weigh_nodes", arc_grads, *inputs, *arc_grads.shape, *outputs)
        return outputs

    def smoothed_arcs(self, joiner: SimpleJoiner, lm_scale: float) -> tuple[Tensor, ...]:
        am, lm, (B, T, _), positions = joiner.am, joiner.lm, joiner.am.shape, joiner.lm.shape[1]
        wide = torch.float32 if am.dtype in HALF_DTYPES else am.dtype
        shapes = (am.shape, lm.shape, (B, T + positions, 2), (B, positions, T, 2))
        am_exp, lm_exp, *_ = saved = [self.empty(shape, am, wide) for shape in shapes]
        fields = (*joiner_fields(joiner), float(lm_scale), *saved)
        self._run("simple_factors", am, *fields)
        px, py = self.empty((B, positions - 1, T + joiner.regular), am_exp), self.empty((B, positions, T), am_exp)
        write_exact_products((lm_exp, am_exp.mT, py))
        self._run("simple_arcs", am, *fields, px, py)
        return px, py, *saved

    def smoothed_arcs_grad(
        self, joiner: SimpleJoiner, lm_scale: float, saved: Sequence[Tensor], px_grad: Tensor, py_grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        am, (am_exp, lm_exp, *_) = joiner.am, saved
        weights, repeats = self.empty(py_grad.shape, py_grad), self.empty(joiner.tokens.shape, joiner.tokens)
        arc_grads = px_grad.contiguous(), py_grad.contiguous()
        fields = (*joiner_fields(joiner), float(lm_scale), *saved, *arc_grads, weights, repeats)
        self._run("simple_weights", am, *fields)
        products = [self.empty(x.shape, x) for x in (am_exp, lm_exp)]
        write_exact_products((weights.mT, lm_exp, products[0]), (weights, am_exp, products[1]))
        am_grad, lm_grad = products if am.dtype == weights.dtype else [self.empty(x.shape, am) for x in products]
        self._run("simple_arcs_grad", am, *fields, *products, am_grad, lm_grad)
        return am_grad, lm_grad, None

    def output_layer(self, weight: Tensor, bias: Tensor, rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        V, J = weight.shape
        if (V, weight.dtype) == (rows, dtype):
            return weight, bias
        padded = self.empty((rows, J), weight, dtype), self.empty((rows,), weight, dtype)
        self._run("output_layer", padded[0], weight, bias, V, J, rows, *padded)
        return padded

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
        in_order = torch.are_deterministic_algorithms_enabled()  # the kernel adds atomically
        inputs = (logits, normalizer, source, tokens, token_grad, blank_grad)
        self._run("row_arcs_grad", out, *inputs, *out.shape, blank, out, None if in_order else sums)
        if in_order and sums is not None:
            sums += out.sum(0, dtype=sums.dtype)

    def joiner_hidden(
        self, am: Tensor, lm: Tensor, am_rows: Tensor, lm_rows: Tensor, out: Tensor, activation: str
    ) -> None:
        settings = (*out.shape, ACTIVATIONS.index(activation))
        self._run("joiner_hidden", out, am, lm, am_rows, lm_rows, *settings, out, am.dtype == out.dtype)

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
        owner = Kernels if torch.are_deterministic_algorithms_enabled() else NativeKernels  # ours adds atomically
        owner.joiner_hidden_grad(self, hidden, hidden_grad, am_rows, lm_rows, am_grad, lm_grad, activation)
