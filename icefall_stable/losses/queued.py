"""The fused joiner and loss for a GPU, which wants few launches and no look at a result.

The nodes go through the joiner in as few pieces as the working memory allows, usually one. The last piece's logits wait
for the backward pass, which turns them into their gradient in place. Those of the others are computed again.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses import joiner
from icefall_stable.losses.inputs import reduce_losses, without_autocast
from icefall_stable.losses.joiner import ROW_MULTIPLE, Gradients, Plan, join


def _pieces(weight: Tensor, *per_node: Tensor) -> list[Sequence[Tensor]]:
    """Tensors (N, ...), cut alike. Only the first piece may be short, so that the most logits are kept."""
    (V, J), N = weight.shape, per_node[0].shape[0]
    most = joiner.chunk_nodes(V + 2 * J, weight.dtype, weight.device)  # the logits, the activation and its gradient
    if most >= N:
        return [per_node]
    whole, rest = divmod(N - 1, most)
    return list(zip(*(x.split([rest + 1] + [most] * whole) for x in per_node), strict=True))


def _hidden(plan: Plan, inputs: Sequence[Tensor], am_rows: Tensor, lm_rows: Tensor) -> Tensor:
    (am, lm, weight, *_), kernels = inputs, plan.lattices.kernels
    hidden = kernels.empty((am_rows.shape[0], weight.shape[1]), weight)
    kernels.joiner_hidden(am.flatten(0, 1), lm.flatten(0, 1), am_rows, lm_rows, hidden, plan.activation)
    return hidden


def _forward_piece(
    ctx: Any, inputs: Sequence[Tensor], am_rows: Tensor, lm_rows: Tensor, tokens: Tensor
) -> list[Tensor]:
    """The arcs that a `Recursion` takes, and then the normalizers. The logits are left in `ctx`."""
    (_, _, weight, bias, *duration_layer), lattices = inputs, ctx.plan.lattices
    ctx.logits = None
    hidden = _hidden(ctx.plan, inputs, am_rows, lm_rows)
    ctx.logits = F.linear(hidden, weight, bias)
    *arcs, normalizer = lattices.kernels.row_arcs(ctx.logits, tokens, lattices.blank)
    if duration_layer:
        arcs.append(F.linear(hidden, *duration_layer).to(normalizer.dtype))
    return [*arcs, normalizer]


def _backward_piece(ctx: Any, inputs: Sequence[Tensor], gradients: Gradients, piece: Sequence[Tensor]) -> None:
    """Add to `gradients`, which has zeros for am, lm and bias if they need one, and None for the rest."""
    am_rows, lm_rows, tokens, normalizer, token_grad, blank_grad, *duration_grad = piece
    (_, _, weight, bias, *duration_layer), plan, kernels = inputs, ctx.plan, ctx.plan.lattices.kernels

    def add(index: int, term: Tensor) -> None:
        before = gradients[index]
        gradients[index] = term if before is None else before.to(normalizer.dtype).add_(term)

    hidden = _hidden(plan, inputs, am_rows, lm_rows)  # 0 at a node without a gradient, which may hold NaN
    grad, ctx.logits = F.linear(hidden, weight, bias) if ctx.logits is None else ctx.logits, None
    kernels.row_arcs_grad(
        grad, normalizer, None, tokens, plan.lattices.blank, token_grad, blank_grad, grad, gradients[3]
    )
    (_, _, weight_needed, _, *durations_needed), (am_grad, lm_grad, *_) = ctx.needs_input_grad[1:], gradients
    if weight_needed:
        add(2, torch.mm(grad.t(), hidden))
    duration_grad = [x.to(hidden.dtype, memory_format=torch.contiguous_format) for x in duration_grad]
    if any(durations_needed):
        add(4, torch.mm(duration_grad[0].t(), hidden))
        add(5, duration_grad[0].sum(0, dtype=normalizer.dtype))
    if am_grad is None or lm_grad is None:
        return
    hidden_grad = torch.mm(grad, weight)
    if duration_layer:
        hidden_grad.addmm_(duration_grad[0], duration_layer[0])
    kernels.joiner_hidden_grad(
        hidden, hidden_grad, am_rows, lm_rows, am_grad.flatten(0, 1), lm_grad.flatten(0, 1), plan.activation
    )


class QueuedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, am: Tensor, lm: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Tensor:
        nodes, dtype, (V,) = plan.nodes, plan.product_dtype, bias.shape
        ctx.plan, ctx.vocab_size = plan, V
        token_layer = plan.lattices.kernels.output_layer(weight, bias, V + -V % ROW_MULTIPLE, dtype)
        inputs = (am, lm, *token_layer, *(x.to(dtype) for x in rest))
        pieces = _pieces(token_layer[0], nodes.am_rows, nodes.lm_rows, nodes.tokens)
        *arcs, normalizer = map(join, zip(*[_forward_piece(ctx, inputs, *piece) for piece in pieces], strict=True))
        if not plan.expects_backward:
            ctx.logits = None
        losses, arc_grads = plan.recursion(arcs, nodes.slots, slice(0, len(plan.lattices.spans)), plan.needs_grad)
        ctx.save_for_backward(arc_grads, normalizer, *inputs)
        return reduce_losses(losses, plan.reduction)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, loss_grad: Tensor) -> Any:
        plan, nodes, (arc_grads, normalizer, *inputs) = ctx.plan, ctx.plan.nodes, ctx.saved_tensors
        # Leaving out the nodes that no path uses would mean waiting for their number.
        arc_grads, am_rows = plan.lattices.kernels.weigh_nodes(
            arc_grads, plan.weights(loss_grad), nodes.utterances, nodes.am_rows
        )
        per_node = [am_rows, nodes.lm_rows, nodes.tokens, normalizer, arc_grads[0], arc_grads[1]]
        per_node += [arc_grads[2:].t()] if inputs[4:] else []

        gradients: Gradients = [None] * len(inputs)
        _, am_needed, lm_needed, _, bias_needed, *_ = ctx.needs_input_grad
        for index in [0, 1] * (am_needed or lm_needed) + [3] * bias_needed:
            gradients[index] = normalizer.new_zeros(inputs[index].shape)
        for piece in reversed(_pieces(inputs[2], *per_node)):
            _backward_piece(ctx, inputs, gradients, piece)
        gradients[2:4] = (x if x is None else x[: ctx.vocab_size] for x in gradients[2:4])
        return None, *gradients  # autograd gives each its input's dtype
