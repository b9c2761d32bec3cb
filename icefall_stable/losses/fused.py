"""The joiner, its softmax and the pruned loss in one pass, over real nodes only and a few thousand at a time.

A node's gradient needs its utterance's whole recursion, so a few utterances at a time go through the joiner, the
recursion and straight back through the joiner, while their logits are still at hand. That assumes that all losses will
get the same weight. When they do not, the backward pass computes the logits again: four matrix products, not three.
"""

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
    without_autocast,
)
from icefall_stable.losses.joiner import Joiner, list_nodes
from icefall_stable.losses.kernels.layout import NEVER, Output, negligible
from icefall_stable.losses.recursion import constrain, negate, penalize_delay, sweep

KEPT_LOGITS_BYTES = 128 << 20  # an utterance with more logits than this has them computed twice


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
        nodes = list_nodes(band, lattices)
        joiner = Joiner(inputs, nodes, lattices)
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
        joiner = Joiner(tuple(inputs), nodes, plan.lattices)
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
