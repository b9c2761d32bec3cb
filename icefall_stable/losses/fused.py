"""The joiner, its softmax and the pruned loss in one pass, over real nodes only and a few thousand at a time.

A node's gradient needs its utterance's whole recursion, so a few utterances at a time go through the joiner, the
recursion and straight back through the joiner, while their logits are still at hand. That assumes that all losses will
get the same weight. When they do not, the backward pass computes the logits again: four matrix products, not three.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.bounds import Band
from icefall_stable.losses.inputs import (
    Lattices,
    as_floats,
    check_band,
    check_shape,
    reduce_losses,
    to_device,
    without_autocast,
)
from icefall_stable.losses.kernels.layout import NEVER, PADDING, Output, negligible
from icefall_stable.losses.recursion import constrain, negate, penalize_delay, sweep

# The size of a working buffer. On the CPU it should stay in the cache; a GPU wants few, large launches.
CHUNK_BYTES = {"cpu": 8 << 20, "other": 64 << 20}
LEAST_CHUNK_NODES = 512  # smaller matrix products are slow
KEPT_LOGITS_BYTES = 128 << 20  # an utterance with more logits than this has them computed twice


class _Nodes(NamedTuple):
    """The band's N nodes, in the order utterance, frame, position."""

    starts: list[int]  # each utterance's first node, and N
    utterances: Tensor
    am_rows: Tensor  # into am as (B T, J); -1 for a position beyond the transcript
    lm_rows: Tensor  # into lm as (B (S + 1), J)
    tokens: Tensor
    slots: Tensor  # into the band's arcs (B, R, T), flattened


def _list_nodes(band: Band, lattices: Lattices) -> _Nodes:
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
    return _Nodes(starts, b, am_rows.masked_fill(tokens == PADDING, -1), lm_rows, tokens, slots)


def _even_slices(start: int, stop: int, most: int) -> Iterator[slice]:
    pieces = -((start - stop) // most)
    for piece in range(pieces):
        yield slice(start + (stop - start) * piece // pieces, start + (stop - start) * (piece + 1) // pieces)


class _Joiner:
    """logits = weight tanh(am[t] + lm[s]) + bias at chosen nodes, in reused buffers, and the gradients of all four."""

    def __init__(self, inputs: tuple[Tensor, ...], nodes: _Nodes, lattices: Lattices) -> None:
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
            source: tuple[Tensor, Tensor, Tensor | None]
            if kept_logits is None:
                source = (
                    torch.addmm(self.bias, hidden, self.weight.t(), out=logits_grad),
                    normalizer[chosen[chunk]],
                    None,
                )
            else:
                source = kept_logits, normalizer, chosen[chunk]
            token_grad, blank_grad = arc_grads[:, chunk]
            self.kernels.row_arcs_grad(*source, tokens[chunk], self.blank, token_grad, blank_grad, logits_grad)
            weight_grad.addmm_(logits_grad.t(), hidden)
            bias_grad += logits_grad.sum(0)
            hidden_grad = torch.mm(logits_grad, self.weight, out=self.buffer("hidden_grad", *hidden.shape))
            self.kernels.joiner_hidden_grad(
                hidden, hidden_grad, am_rows[chunk], lm_rows[chunk], am_grad.flatten(0, 1), lm_grad.flatten(0, 1)
            )


def _groups(starts: list[int], most_nodes: int) -> Iterator[slice]:
    """Runs of utterances with at most `most_nodes` nodes, or single utterances with more."""
    first = 0
    for b in range(1, len(starts) - 1):
        if starts[b + 1] - starts[first] > most_nodes:
            yield slice(first, b)
            first = b
    yield slice(first, len(starts) - 1)


def _band_recursion(
    arcs: list[Tensor],
    slots: Tensor,
    begin: Tensor,
    rows: int,
    lattices: Lattices,
    delay_penalty: float,
    output: Output,
) -> tuple[Tensor, Tensor]:
    """The losses (B,) from the nodes' token and blank `arcs`, and for OCCUPANCY their gradients (2, nodes)."""
    band = arcs[0].new_full((2, len(begin), rows, lattices.T), NEVER)
    for plane, values in zip(band, arcs, strict=True):
        plane.view(-1)[slots] = values
    px = penalize_delay(constrain(band[0], band[1], lattices), lattices, delay_penalty)
    total, px_grad, py_grad = sweep(px, band[1], begin, lattices, output)
    band.zero_()
    if output == Output.OCCUPANCY:
        band[0, :, : px.shape[1]] -= px_grad
        band[1] -= py_grad
        if lattices.rnnt_type == "constrained":
            band[1, :, 1:] -= px_grad
    arc_grads = band.flatten(1)[:, slots]
    return negate(total.to(band.dtype), lattices), arc_grads.masked_fill_(arc_grads > -negligible(band.dtype), 0.0)


class _Plan(NamedTuple):
    band: Band
    lattices: Lattices
    delay_penalty: float
    reduction: str | None
    output: Output
    eager: bool  # compute the gradients of the losses' sum in the forward pass


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: _Plan, *inputs: Tensor) -> Tensor:
        band, lattices = plan.band, plan.lattices
        nodes = _list_nodes(band, lattices)
        joiner = _Joiner(inputs, nodes, lattices)
        gradients = joiner.zero_gradients() if plan.eager else None
        results = []
        for group in _groups(nodes.starts, joiner.chunk_nodes if plan.eager else nodes.starts[-1]):
            part = slice(nodes.starts[group.start], nodes.starts[group.stop])
            shape = (part.stop - part.start, len(joiner.bias))
            keep = plan.eager and shape[0] * shape[1] * joiner.bias.element_size() <= KEPT_LOGITS_BYTES
            kept_logits = joiner.buffer("kept_logits", *shape) if keep else None
            *arcs, normalizer = joiner.arcs(part, kept_logits)
            slots = nodes.slots[part] - group.start * band.max_width * lattices.T
            losses, arc_grads = _band_recursion(
                arcs, slots, band.begin[group], band.max_width, lattices[group], plan.delay_penalty, plan.output
            )
            if gradients is not None:
                joiner.add_gradients(gradients, part, arc_grads, normalizer, kept_logits)
            results.append((losses, arc_grads.t(), normalizer))

        losses, arc_grads, normalizer = (torch.cat(pieces) for pieces in zip(*results, strict=True))
        ctx.plan, ctx.nodes, ctx.gradients = plan, nodes, gradients
        ctx.save_for_backward(arc_grads.t(), normalizer, *inputs)
        return reduce_losses(losses, plan.reduction)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        plan, nodes, B = ctx.plan, ctx.nodes, len(ctx.plan.lattices.spans)
        weights = (loss_grad / B if plan.reduction == "mean" else loss_grad).expand(B)
        gradients, ctx.gradients = ctx.gradients, None  # they are handed over, so a second pass computes its own
        if gradients is not None and B and (plan.reduction != "none" or bool((weights == weights[0]).all())):
            return None, *(_scale(gradient, weights[0]) for gradient in gradients)

        del gradients
        arc_grads, normalizer, *inputs = ctx.saved_tensors
        joiner = _Joiner(tuple(inputs), nodes, plan.lattices)
        gradients, weights = joiner.zero_gradients(), weights[nodes.utterances]
        arc_grads = (arc_grads * weights).masked_fill(weights == 0, 0.0)
        joiner.add_gradients(gradients, slice(0, nodes.starts[-1]), arc_grads, normalizer, None)
        return None, *gradients


def _scale(gradient: Tensor, weight: Tensor) -> Tensor:
    """In place. A weight of 0 leaves the loss out, so it gives 0 even for NaN."""
    if gradient.device.type != "cpu":
        return gradient.mul_(weight).masked_fill_(weight == 0, 0.0)
    return gradient if weight == 1 else gradient.zero_() if weight == 0 else gradient.mul_(weight)


def check_joiner(am: Tensor, lm: Tensor, weight: Tensor, bias: Tensor | None, symbols: Tensor) -> list[Tensor]:
    """The joiner's four inputs, in the dtype to compute in."""
    B, _, J = check_shape("am", am, B=None, T=None, J=None)
    check_shape("lm", lm, B=B, S1=check_shape("symbols", symbols, B=B, S=None)[1] + 1, J=J)
    V = check_shape("weight", weight, V=None, J=J)[0]
    bias = weight.new_zeros(V) if bias is None else bias
    check_shape("bias", bias, V=V)
    return [x.contiguous() for x in as_floats(am=am, lm=lm, weight=weight, bias=bias)]


def band_loss(
    inputs: list[Tensor],
    band: Band,
    lattices: Lattices,
    delay_penalty: float,
    reduction: str | None,
    eager: bool = True,
) -> Tensor:
    """The pruned loss of `check_joiner`'s inputs. Without `eager`, no gradient is computed until it is asked for."""
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    # Finding out whether separate losses got equal weights would mean waiting for a GPU.
    eager = eager and needs_grad and (reduction != "none" or not lattices.kernels.runs_ahead(band.begin.device))
    output = Output.OCCUPANCY if needs_grad else Output.TOTAL
    return _FusedLoss.apply(_Plan(band, lattices, delay_penalty, reduction, output, eager), *inputs)


@without_autocast
def fused_pruned_loss(
    am: Tensor,
    lm: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    reduction: str | None = "sum",
    *,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
) -> Tensor:
    """`rnnt_loss_pruned(linear(tanh(am_pruned + lm_pruned), weight, bias), ...)`, without those large tensors.

    am (B, T, J) and lm (B, S + 1, J) are the joiner's projected inputs, and weight (V, J) and bias (V,) its output
    layer. The other arguments are `rnnt_loss_pruned`'s.
    """
    inputs = check_joiner(am, lm, weight, bias, symbols)
    B, T, _ = am.shape
    rest = {"boundary": boundary, "rnnt_type": rnnt_type, "blank": termination_symbol, "vocab_size": len(weight)}
    begin, lattices = check_band(ranges, (B, T, None), am.device, symbols, **rest)
    band = Band(begin, begin.new_full((B,), ranges.shape[2]), [ranges.shape[2]] * B)
    return band_loss(inputs, band, lattices, delay_penalty, reduction)
