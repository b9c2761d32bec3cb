"""The real joiner at the nodes of a band, forwards and backwards, a few thousand nodes at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.losses.bounds import Band
from icefall_stable.losses.inputs import Lattices, to_device

# Working memory. On the CPU each buffer should stay in the cache; a GPU wants few, large launches.
CHUNK_BYTES = {"cpu": 8 << 20, "other": 2 << 30}
GPU_MEMORY_SHARE = 32  # and a GPU gives at most this part of its memory
LEAST_CHUNK_NODES = 512  # smaller matrix products are slow
ROW_MULTIPLE = 8  # cuBLAS's fast kernels need rows that start at multiples of 16 bytes

Gradients = list[Tensor | None]
# From the arcs and the slots of a run of utterances: their losses, and if asked, the gradients (2 + D, nodes).
# The arcs are the tokens' (nodes,), blank's (nodes,), and any durations' logits (nodes, D).
Recursion = Callable[[list[Tensor], Tensor, slice, bool], tuple[Tensor, Tensor]]


class Nodes(NamedTuple):
    """The band's N nodes, utterance by utterance."""

    starts: list[int]  # each utterance's first node, and N
    utterances: Tensor
    am_rows: Tensor  # into am as (B T, J); -1 for a node that needs no work
    lm_rows: Tensor  # into lm as (B (S + 1), J)
    tokens: Tensor
    slots: Tensor  # into the arcs as the recursion stores them, flattened


class Plan(NamedTuple):
    """All of a loss at `nodes` but its inputs: am, lm, weight and bias, and then any durations' weight and bias."""

    nodes: Nodes
    lattices: Lattices
    recursion: Recursion
    reduction: str | None
    needs_grad: bool
    expects_backward: bool
    activation: str
    product_dtype: torch.dtype

    def weights(self, loss_grad: Tensor) -> Tensor:
        """Each utterance's (B,)."""
        B = len(self.lattices.spans)
        return (loss_grad / B if self.reduction == "mean" else loss_grad).expand(B)


def list_nodes(band: Band, lattices: Lattices) -> Nodes:
    """In the order utterance, frame, position, with slots into (B, R, T)."""
    widths = [min(width, span.s1 + 1) for width, span in zip(band.host_widths, lattices.spans, strict=True)]
    counts = [width * (span.t1 - span.t0) for width, span in zip(widths, lattices.spans, strict=True)]
    starts = [0, *itertools.accumulate(counts)]
    table = to_device([*starts, *widths], band.begin.device)
    layout = (band.begin, lattices.tokens, lattices.boundary, table[: len(starts)], table[len(starts) :])
    return Nodes(starts, *lattices.kernels.band_nodes(*layout, band.max_width, starts[-1]))


def join(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, without the copy of a single piece."""
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def chunk_nodes(row_size: int, dtype: torch.dtype, gpu: torch.device | None) -> int:
    """How many nodes to take at a time, with `row_size` values for each."""
    size = CHUNK_BYTES["cpu"] if gpu is None else min(CHUNK_BYTES["other"], _memory(gpu) // GPU_MEMORY_SHARE)
    return max(LEAST_CHUNK_NODES, size // (row_size * torch.finfo(dtype).bits // 8))


@functools.cache
def _memory(gpu: torch.device) -> int:
    return torch.cuda.get_device_properties(gpu).total_memory if gpu.type == "cuda" else 8 << 30


def even_slices(start: int, stop: int, most: int) -> Iterator[slice]:
    pieces = -((start - stop) // most)
    for piece in range(pieces):
        yield slice(start + (stop - start) * piece // pieces, start + (stop - start) * (piece + 1) // pieces)


class Joiner:
    """logits = weight activation(am[t] + lm[s]) + bias on the CPU, in reused buffers, and the inputs' gradients.

    The matrix products have the dtype of weight and bias. The arcs and the gradients have that of am and lm.
    """

    def __init__(self, inputs: tuple[Tensor, ...], nodes: Nodes, lattices: Lattices, activation: str) -> None:
        self.am, self.lm, self.weight, self.bias, *self.duration_layer = self.inputs = inputs
        self.activation = activation
        self.nodes, self.kernels, self.blank = nodes, lattices.kernels, lattices.blank
        self.chunk_nodes = chunk_nodes(max(self.weight.shape), self.weight.dtype, gpu=None)
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, rows: int, columns: int) -> Tensor:
        if name not in self._buffers or len(self._buffers[name]) < rows:
            self._buffers.pop(name, None)
            capacity = max(rows, min(self.chunk_nodes, self.nodes.starts[-1]))
            self._buffers[name] = self.kernels.empty((capacity, columns), self.weight)
        return self._buffers[name][:rows]

    def zero_gradients(self, needed: Sequence[bool]) -> Gradients:
        """None where an input needs none, which saves its product. Those of am and lm come from one product."""
        needed = [any(needed[:2])] * 2 + list(needed[2:])
        pairs = zip(self.inputs, needed, strict=True)
        return [self.kernels.empty(x.shape, self.am).zero_() if wanted else None for x, wanted in pairs]

    def _hidden(self, am_rows: Tensor, lm_rows: Tensor) -> Tensor:
        hidden = self.buffer("hidden", len(am_rows), self.weight.shape[1])
        self.kernels.joiner_hidden(
            self.am.flatten(0, 1), self.lm.flatten(0, 1), am_rows, lm_rows, hidden, self.activation
        )
        return hidden

    def arcs(self, part: slice, kept_logits: Tensor | None) -> list[Tensor]:
        """The token arcs, blank arcs, any durations' logits, and the normalizers of the nodes in `part`.

        The tokens' logits go to `kept_logits`.
        """
        results = []
        for chunk in even_slices(part.start, part.stop, self.chunk_nodes):
            hidden = self._hidden(self.nodes.am_rows[chunk], self.nodes.lm_rows[chunk])
            if kept_logits is None:
                logits = self.buffer("logits", len(hidden), len(self.bias))
            else:
                logits = kept_logits[chunk.start - part.start : chunk.stop - part.start]
            torch.addmm(self.bias, hidden, self.weight.t(), out=logits)
            *arcs, normalizer = self.kernels.row_arcs(logits, self.nodes.tokens[chunk], self.blank)
            if self.duration_layer:
                arcs.append(F.linear(hidden, *self.duration_layer).to(self.am.dtype))
            results.append((*arcs, normalizer))
        if not results:
            shapes = [(0,), (0,), *((0, len(bias)) for bias in self.duration_layer[1:]), (0, 2)]
            return [self.am.new_empty(shape) for shape in shapes]
        return [join(pieces) for pieces in zip(*results, strict=True)]

    def add_gradients(
        self, gradients: Gradients, part: slice, arc_grads: Tensor, normalizer: Tensor, kept_logits: Tensor | None
    ) -> None:
        """Take `arc_grads` (2 + D, nodes in `part`), for token, blank and the durations' logits, back to the inputs."""
        chosen = torch.logical_or(*arc_grads[:2]).nonzero().squeeze(1)  # the nodes that a path uses
        am_rows, lm_rows, tokens = (
            x[part][chosen] for x in (self.nodes.am_rows, self.nodes.lm_rows, self.nodes.tokens)
        )
        arc_grads = arc_grads[:, chosen]

        for chunk in even_slices(0, len(tokens), self.chunk_nodes):
            hidden = self._hidden(am_rows[chunk], lm_rows[chunk])
            logits_grad = self.buffer("logits", len(hidden), len(self.bias))
            if kept_logits is None:
                logits = torch.addmm(self.bias, hidden, self.weight.t(), out=logits_grad)
                normalizers, source = normalizer[chosen[chunk]], None
            else:
                logits, normalizers, source = kept_logits, normalizer, chosen[chunk]
            token_grad, blank_grad = arc_grads[:2, chunk]
            self.kernels.row_arcs_grad(
                logits, normalizers, source, tokens[chunk], self.blank, token_grad, blank_grad, logits_grad
            )
            layer_grads = [logits_grad, *([arc_grads[2:, chunk].t().to(hidden.dtype)] if self.duration_layer else [])]
            self._add_from_logits(gradients, layer_grads, hidden, am_rows[chunk], lm_rows[chunk])

    def _add_from_logits(
        self, gradients: Gradients, layer_grads: list[Tensor], hidden: Tensor, am_rows: Tensor, lm_rows: Tensor
    ) -> None:
        """`layer_grads` are those of the tokens' logits, and of any durations'."""
        for logits_grad, weight_grad, bias_grad in zip(layer_grads, gradients[2::2], gradients[3::2], strict=True):
            if weight_grad is not None and hidden.dtype == weight_grad.dtype:
                weight_grad.addmm_(logits_grad.t(), hidden)
            elif weight_grad is not None:
                weight_grad += logits_grad.t() @ hidden
            if bias_grad is not None:
                bias_grad += logits_grad.sum(0, dtype=bias_grad.dtype)
        am_grad, lm_grad = gradients[:2]
        if am_grad is None or lm_grad is None:
            return
        hidden_grad = torch.mm(layer_grads[0], self.weight, out=self.buffer("hidden_grad", *hidden.shape))
        if self.duration_layer:
            hidden_grad.addmm_(layer_grads[1], self.duration_layer[0])
        self.kernels.joiner_hidden_grad(
            hidden, hidden_grad, am_rows, lm_rows, am_grad.flatten(0, 1), lm_grad.flatten(0, 1), self.activation
        )
