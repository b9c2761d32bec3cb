"""The joiner, its softmax and the pruned loss in one pass, over real nodes only and a few thousand at a time.

A node's gradient needs its utterance's whole recursion. On the CPU, a few utterances at a time go through the joiner,
the recursion and straight back through the joiner, while their logits are still in the cache. That assumes that all
losses will get the same weight. When they do not, the backward pass computes the logits again: four matrix products,
not three. queued.py has the form for a GPU.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.backends import kernels_for
from icefall_stable.losses.bounds import Band
from icefall_stable.losses.inputs import (
    Lattices,
    check_band,
    check_choice,
    check_delay_penalty,
    check_shape,
    reduce_losses,
    wide_dtype,
    without_autocast,
)
from icefall_stable.losses.joiner import Joiner, Nodes, Plan, Recursion, join, list_nodes
from icefall_stable.losses.kernels.layout import ACTIVATIONS, HALF_DTYPES, NodeBand
from icefall_stable.losses.queued import QueuedLoss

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
    whole: Band,
    lattices: Lattices,
    delay_penalty: float,
    arcs: list[Tensor],
    slots: Tensor,
    group: slice,
    with_gradients: bool,
) -> tuple[Tensor, Tensor]:
    """See `Recursion`."""
    begin, boundary, rows = whole.begin, lattices.boundary, whole.max_width
    if group != slice(0, len(lattices.spans)):
        begin, boundary, slots = begin[group], boundary[group], slots - group.start * rows * lattices.T
    band = NodeBand(slots, begin, boundary, lattices.S, rows, lattices.rnnt_type, delay_penalty)
    return lattices.kernels.node_lattice(arcs[0], arcs[1], band, with_gradients)


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, am: Tensor, lm: Tensor, *layers: Tensor) -> Tensor:
        nodes, inputs = plan.nodes, (am, lm, *(x.to(plan.product_dtype) for x in layers))
        joiner = Joiner(inputs, nodes, plan.lattices, plan.activation)
        gradients = joiner.zero_gradients(ctx.needs_input_grad[1:]) if plan.expects_backward else None
        most_bytes = KEPT_LOGITS_BYTES if plan.expects_backward else -1
        results = []
        for group in _groups(nodes.starts, nodes.starts[-1] if gradients is None else joiner.chunk_nodes):
            part = slice(nodes.starts[group.start], nodes.starts[group.stop])
            shape = (part.stop - part.start, len(joiner.bias))
            keep = shape[0] * shape[1] * joiner.bias.element_size() <= most_bytes
            kept_logits = joiner.buffer("kept_logits", *shape) if keep else None
            *arcs, normalizer = joiner.arcs(part, kept_logits)
            losses, arc_grads = plan.recursion(arcs, nodes.slots[part], group, plan.needs_grad)
            if gradients is not None:
                joiner.add_gradients(gradients, part, arc_grads, normalizer, kept_logits)
            results.append((losses, arc_grads, normalizer))

        all_losses, all_arc_grads, normalizers = zip(*results, strict=True)
        ctx.plan, ctx.gradients = plan, gradients
        ctx.save_for_backward(join(all_arc_grads, 1), join(normalizers), *inputs)
        return reduce_losses(join(all_losses), plan.reduction)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        plan, nodes, weights = ctx.plan, ctx.plan.nodes, ctx.plan.weights(loss_grad)
        gradients, ctx.gradients = ctx.gradients, None  # they are handed over, so a second pass computes its own
        if gradients is not None and len(weights) and bool((weights == weights[0]).all()):
            return None, *(x if x is None else _scale(x, weights[0]) for x in gradients)

        del gradients
        arc_grads, normalizer, *inputs = ctx.saved_tensors
        joiner = Joiner(tuple(inputs), nodes, plan.lattices, plan.activation)
        gradients = joiner.zero_gradients(ctx.needs_input_grad[1:])
        arc_grads, _ = joiner.kernels.weigh_nodes(arc_grads, weights, nodes.utterances, nodes.am_rows)
        joiner.add_gradients(gradients, slice(0, nodes.starts[-1]), arc_grads, normalizer, None)
        return None, *gradients


def _scale(gradient: Tensor, weight: Tensor) -> Tensor:
    """In place. A weight of 0 leaves the loss out, so it gives 0 even for NaN."""
    return gradient if weight == 1 else gradient.zero_() if weight == 0 else gradient.mul_(weight)


def check_joiner(
    am: Tensor, lm: Tensor, weight: Tensor, bias: Tensor | None, symbols: Tensor, product_dtype: torch.dtype | None
) -> list[Tensor]:
    """The joiner's four inputs in the dtype to compute in, but am and lm in the products' if the kernels read that."""
    B, _, J = check_shape("am", am, B=None, T=None, J=None)
    check_shape("lm", lm, B=B, S1=check_shape("symbols", symbols, B=B, S=None)[1] + 1, J=J)
    V = check_shape("weight", weight, V=None, J=J)[0]
    bias = weight.new_zeros(V) if bias is None else bias
    check_shape("bias", bias, V=V)
    dtype = wide_dtype(am=am, lm=lm, weight=weight, bias=bias)
    if not (am.dtype == lm.dtype == product_dtype and kernels_for(am.device).reads_half):
        am, lm = am.to(dtype), lm.to(dtype)
    return [x.contiguous() for x in (am, lm, weight.to(dtype), bias.to(dtype))]


def check_products(inputs: list[Tensor], activation: str, product_dtype: torch.dtype | None) -> torch.dtype:
    """The dtype of the matrix products, for `check_joiner`'s inputs."""
    check_choice("activation", activation, ACTIVATIONS)
    dtype = inputs[2].dtype
    if product_dtype not in (None, dtype, *(HALF_DTYPES if dtype == torch.float32 else ())):
        raise ValueError(
            "product_dtype must be None, or torch.float16 or torch.bfloat16 if no input is float64, "
            f"not {product_dtype!r}"
        )
    if product_dtype in HALF_DTYPES and inputs[0].device.type == "cpu" and torch.__version__ < "2.2":
        raise ValueError("product_dtype needs a GPU, or torch 2.2 or later: older ones also sum in half precision")
    return product_dtype or dtype


def loss_at_nodes(
    inputs: list[Tensor],
    nodes: Nodes,
    lattices: Lattices,
    recursion: Recursion,
    reduction: str | None,
    eager: bool,
    activation: str,
    product_dtype: torch.dtype,
) -> Tensor:
    """The loss of a `Plan`'s inputs at `nodes`. Without `eager`, nothing is prepared for a backward pass."""
    needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    settings = (reduction, needs_grad, eager and needs_grad, activation, product_dtype)
    function = QueuedLoss if lattices.kernels.runs_ahead(inputs[0].device) else _FusedLoss
    return function.apply(Plan(nodes, lattices, recursion, *settings), *inputs)


@without_autocast
def band_loss(
    inputs: list[Tensor],
    band: Band,
    lattices: Lattices,
    delay_penalty: float,
    reduction: str | None,
    eager: bool,
    activation: str,
    product_dtype: torch.dtype | None,
) -> Tensor:
    """The pruned loss of `check_joiner`'s inputs."""
    dtype = check_products(inputs, activation, product_dtype)
    recursion = partial(_band_recursion, band, lattices, check_delay_penalty(delay_penalty))
    return loss_at_nodes(inputs, list_nodes(band, lattices), lattices, recursion, reduction, eager, activation, dtype)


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
    activation: str = "tanh",
    product_dtype: torch.dtype | None = None,
) -> Tensor:
    """`rnnt_loss_pruned(linear(tanh(am_pruned + lm_pruned), weight, bias), ...)`, without those large tensors.

    Args:
        am, lm: the joiner's projected inputs, (B, T, J) and (B, S + 1, J).
        weight, bias: its output layer, (V, J) and (V,).
        activation: "tanh", or "relu" in its place.
        product_dtype: torch.bfloat16 or torch.float16 runs the output layer's matrix products in that dtype, forwards
            and backwards, for a GPU's tensor cores. Otherwise they are float32, and follow torch's TF32 setting.

    The other arguments are `rnnt_loss_pruned`'s.
    """
    inputs = check_joiner(am, lm, weight, bias, symbols, product_dtype)
    B, T, _ = am.shape
    rest = {"boundary": boundary, "rnnt_type": rnnt_type, "blank": termination_symbol, "vocab_size": len(weight)}
    begin, lattices = check_band(ranges, (B, T, None), am.device, symbols, **rest)
    band = Band(begin, begin.new_full((B,), ranges.shape[2]), [ranges.shape[2]] * B)
    return band_loss(inputs, band, lattices, delay_penalty, reduction, True, activation, product_dtype)
