"""The real joiner at the nodes of a band, forwards and backwards, a few thousand nodes at a time."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from icefall_stable.losses.bounds import Band
from icefall_stable.losses.inputs import Lattices, to_device
from icefall_stable.losses.kernels.layout import PADDING

# The size of a working buffer. On the CPU it should stay in the cache; a GPU wants few, large launches.
CHUNK_BYTES = {"cpu": 8 << 20, "other": 64 << 20}
LEAST_CHUNK_NODES = 512  # smaller matrix products are slow


class Nodes(NamedTuple):
    """The band's N nodes, in the order utterance, frame, position."""

    starts: list[int]  # each utterance's first node, and N
    utterances: Tensor
    am_rows: Tensor  # into am as (B T, J); -1 for a position beyond the transcript
    lm_rows: Tensor  # into lm as (B (S + 1), J)
    tokens: Tensor
    slots: Tensor  # into the band's arcs (B, R, T), flattened


def list_nodes(band: Band, lattices: Lattices) -> Nodes:
    device = band.begin.device
    widths = [min(width, span.s1 + 1) for width, span in zip(band.host_widths, lattices.spans, strict=True)]
    counts = [width * (span.t1 - span.t0) for width, span in zip(widths, lattices.spans, strict=True)]
    starts = [0, *itertools.accumulate(counts)]
    table = to_device([counts, starts[:-1], widths], device)
    b = torch.repeat_interleave(table[0], output_size=starts[-1]) if counts else table[0]
    index, width = torch.arange(starts[-1], device=device) - table[1][b], table[2][b]
    frames = torch.div(index, width, rounding_mode="floor")
    rows, frames = index - frames * width, frames + lattices.boundary[:, 1][b]
    am_rows = b * lattices.T + frames
    lm_rows = b * (lattices.S + 1) + band.begin.flatten()[am_rows] + rows
    tokens = lattices.tokens.flatten()[lm_rows]
    slots = (b * band.max_width + rows) * lattices.T + frames
    return Nodes(starts, b, am_rows.masked_fill(tokens == PADDING, -1), lm_rows, tokens, slots)


def _even_slices(start: int, stop: int, most: int) -> Iterator[slice]:
    pieces = -((start - stop) // most)
    for piece in range(pieces):
        yield slice(start + (stop - start) * piece // pieces, start + (stop - start) * (piece + 1) // pieces)


class Joiner:
    """logits = weight tanh(am[t] + lm[s]) + bias at chosen nodes, in reused buffers, and the gradients of all four."""

    def __init__(self, inputs: tuple[Tensor, ...], nodes: Nodes, lattices: Lattices) -> None:
        self.am, self.lm, self.weight, self.bias = inputs
        self.nodes, self.kernels, self.blank = nodes, lattices.kernels, lattices.blank
        self.on_cpu = not self.kernels.runs_ahead(self.am.device)
        self.node_bytes = max(self.weight.shape) * self.weight.element_size()
        self.chunk_nodes = max(LEAST_CHUNK_NODES, CHUNK_BYTES["cpu" if self.on_cpu else "other"] // self.node_bytes)
        self._buffers: dict[str, Tensor] = {}

    def buffer(self, name: str, rows: int, columns: int) -> Tensor:
        if name not in self._buffers or len(self._buffers[name]) < rows:
            self._buffers.pop(name, None)
            capacity = max(rows, min(self.chunk_nodes, self.nodes.starts[-1]))
            self._buffers[name] = self.kernels.empty((capacity, columns), self.weight)
        return self._buffers[name][:rows]

    def zero_gradients(self) -> list[Tensor]:
        return [self.kernels.empty(x.shape, x).zero_() for x in (self.am, self.lm, self.weight, self.bias)]

    def _hidden(self, am_rows: Tensor, lm_rows: Tensor) -> Tensor:
        hidden = self.buffer("hidden", len(am_rows), self.weight.shape[1])
        self.kernels.joiner_hidden(self.am.flatten(0, 1), self.lm.flatten(0, 1), am_rows, lm_rows, hidden)
        return hidden

    def arcs(self, part: slice, kept_logits: Tensor | None) -> list[Tensor]:
        """The token arcs, blank arcs and normalizers of the nodes in `part`, whose logits go to `kept_logits`."""
        results = []
        for chunk in _even_slices(part.start, part.stop, self.chunk_nodes):
            hidden = self._hidden(self.nodes.am_rows[chunk], self.nodes.lm_rows[chunk])
            if kept_logits is None:
                logits = self.buffer("logits", len(hidden), len(self.bias))
            else:
                logits = kept_logits[chunk.start - part.start : chunk.stop - part.start]
            torch.addmm(self.bias, hidden, self.weight.t(), out=logits)
            results.append(self.kernels.row_arcs(logits, self.nodes.tokens[chunk], self.blank))
        if not results:
            return [self.bias.new_empty(shape) for shape in (0, 0, (0, 2))]
        return [torch.cat(pieces) for pieces in zip(*results, strict=True)]

    def add_gradients(
        self, gradients: list[Tensor], part: slice, arc_grads: Tensor, normalizer: Tensor, kept_logits: Tensor | None
    ) -> None:
        """Take `arc_grads` (2, nodes in `part`), for token and blank, back to the inputs."""
        am_grad, lm_grad, weight_grad, bias_grad = gradients
        used = (arc_grads != 0).any(0)
        # Leaving out nodes that no path uses needs their number, for which a GPU should not be kept waiting.
        chosen = used.nonzero().squeeze(1) if self.on_cpu else torch.arange(len(used), device=used.device)
        am_rows = self.nodes.am_rows[part].masked_fill(~used, -1)[chosen]
        lm_rows, tokens, arc_grads = (
            self.nodes.lm_rows[part][chosen],
            self.nodes.tokens[part][chosen],
            arc_grads[:, chosen],
        )
        for chunk in _even_slices(0, len(chosen), self.chunk_nodes):
            hidden = self._hidden(am_rows[chunk], lm_rows[chunk])
            logits_grad = self.buffer("logits", len(hidden), len(self.bias))
            if kept_logits is None:
                logits = torch.addmm(self.bias, hidden, self.weight.t(), out=logits_grad)
                normalizers, source = normalizer[chosen[chunk]], None
            else:
                logits, normalizers, source = kept_logits, normalizer, chosen[chunk]
            token_grad, blank_grad = arc_grads[:, chunk]
            self.kernels.row_arcs_grad(
                logits, normalizers, source, tokens[chunk], self.blank, token_grad, blank_grad, logits_grad
            )
            weight_grad.addmm_(logits_grad.t(), hidden)
            bias_grad += logits_grad.sum(0)
            hidden_grad = torch.mm(logits_grad, self.weight, out=self.buffer("hidden_grad", *hidden.shape))
            self.kernels.joiner_hidden_grad(
                hidden, hidden_grad, am_rows[chunk], lm_rows[chunk], am_grad.flatten(0, 1), lm_grad.flatten(0, 1)
            )
