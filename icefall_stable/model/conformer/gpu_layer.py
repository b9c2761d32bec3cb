"""A Conformer layer on a GPU, as one autograd function: the host's time for each operator is what limits a step.

Each branch mirrors one plain module, with the same random draws, on the M = N T rows of a padded batch. It returns its
output without the last bias, and its backward pass, which gives the input's gradient and fills in its weights'.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.model import depthwise
from icefall_stable.model.conformer import gpu_kernels as kernels
from icefall_stable.model.conformer.functions import NO_DROPOUT
from icefall_stable.model.conformer.gpu_kernels import RealRows
from icefall_stable.model.fast_paths import aligned, run_on_gpu

# In the order of scales.cu. The matrices are rounded for the products, and the other weights stay float32.
_MATRICES = ("expand1", "contract1", "qkv", "positions", "attended", "gate", "convolved", "expand2", "contract2")
_BIASED = (*(name for name in _MATRICES if name != "positions"), "depthwise")
_WEIGHTS = (*_MATRICES, *(f"{name}_bias" for name in _BIASED), "depthwise", "u", "v")

Weights = dict[str, Tensor]  # or their gradients
Backward = Callable[[Tensor, Weights], Tensor]


class Context(NamedTuple):
    """What all layers share."""

    positions: Tensor  # (2T, D) in the products' dtype; the last row only aligns the others for the tensor cores
    real: RealRows


def run_layer(layer: Any, x: Tensor, context: Context, alpha: float) -> Tensor:
    """alpha * layer(x) + (1 - alpha) * x, for float32 (N, T, D) with a T that is a multiple of 8."""
    attention, convolution = layer.self_attn, layer.conv_module
    expand1, *_, contract1 = layer.feed_forward_macaron
    expand2, *_, contract2 = layer.feed_forward
    around = attention.in_proj, attention.linear_pos, attention.out_proj
    maps = (expand1, contract1, *around, convolution.pointwise_conv1, convolution.pointwise_conv2, expand2, contract2)
    own = [module._parameters for module in (*maps, convolution.depthwise_conv)]  # an attribute takes 1 µs
    pairs = [(one["weight"], one["weight_scale"]) for one in own]
    pairs[-1:-1] = [(one["bias"], one["bias_scale"]) for one in own if one["bias"] is not None]
    pairs += [(attention.pos_bias_u, attention.pos_bias_u_scale), (attention.pos_bias_v, attention.pos_bias_v_scale)]
    weights, log_scales = zip(*pairs, strict=True)
    return _Layer.apply(layer, context, float(alpha), x, layer.norm_final.eps, *weights, *log_scales)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Any, context: Context, alpha: float, source: Tensor, log_eps: Tensor, *parameters: Tensor
    ) -> Tensor:
        dtype, dropout, x = context.positions.dtype, layer.dropout, source.view(-1, source.size(2))
        w, rounded, passes = _scaled(parameters, dtype), x.to(dtype), []
        branches: list[tuple[Callable[[Tensor], tuple[Tensor, Backward]], str]] = [
            (lambda x: _feed_forward(layer.feed_forward_macaron, x, w, context, "expand1", "contract1"), "contract1"),
            (lambda x: _attention(x, w, context), "attended"),
            (lambda x: _convolution(layer.conv_module, x, w, context), "convolved"),
            (lambda x: _feed_forward(layer.feed_forward, x, w, context, "expand2", "contract2"), "contract2"),
        ]
        for branch, last in branches:
            (output, backward), mask = branch(rounded), dropout.draw()
            x, rounded = kernels.add_dropout(x, output, w[f"{last}_bias"], mask, is_last=last == "contract2")
            passes.append((backward, mask, f"{last}_bias"))
        ctx.passes, ctx.limits, ctx.context, ctx.alpha = passes, layer.balancer.draw_limits(), context, alpha
        ctx.save_for_backward(x, log_eps, *parameters)
        return kernels.norm(x, log_eps, alpha, source)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, log_eps, *parameters), output_grad = ctx.saved_tensors, aligned(output_grad)
        if not ctx.passes:
            raise RuntimeError("a second backward pass through a Conformer layer on a GPU needs plain_layers()")
        factors = kernels.balancer_factors(ctx.limits, x, None, ctx.context.real)
        grad, eps_grad = kernels.norm_grad(x, log_eps, ctx.alpha, factors, output_grad)
        grads: Weights = {}
        rounded_grad = None
        while ctx.passes:  # each frees what it has kept
            backward, mask, bias = ctx.passes.pop()
            branch_grad, grads[bias] = kernels.add_dropout_grad(grad, rounded_grad, mask, ctx.context.positions.dtype)
            rounded_grad = backward(branch_grad, grads)
        assert rounded_grad is not None
        grad = grad.add_(rounded_grad).view_as(output_grad)
        if ctx.alpha != 1:
            grad.add_(output_grad, alpha=1 - ctx.alpha)
        return None, None, None, grad, eps_grad, *_scaled_grad(parameters, grads)


def _scaled(parameters: tuple[Tensor, ...], dtype: torch.dtype) -> Weights:
    """From the weights, followed by their log-scales."""
    weights = parameters[: len(_WEIGHTS)]
    results = [one.new_empty(one.shape[:2], dtype=dtype) for one in weights[: len(_MATRICES)]]
    results += [torch.empty_like(one) for one in weights[len(_MATRICES) :]]
    run_on_gpu("conformer_scale_weights", results[0], *(one.numel() for one in weights), *parameters, *results)
    return dict(zip(_WEIGHTS, results, strict=True))


def _scaled_grad(parameters: list[Tensor], grads: Weights) -> tuple[Tensor, ...]:
    weights, given = parameters[: len(_WEIGHTS)], [grads[name] for name in _WEIGHTS]
    results, sums = [torch.empty_like(one) for one in weights], weights[0].new_empty(len(weights))
    sizes = [one.numel() for one in weights]
    run_on_gpu("conformer_scale_weights_grad", given[0], *sizes, *parameters, *given, *results, sums)
    return *results, *sums.unbind()


def _feed_forward(
    module: Any, x: Tensor, w: Weights, context: Context, expand: str, contract: str
) -> tuple[Tensor, Backward]:
    _, balancer, _, dropout, _ = module
    limits, mask, bias = balancer.draw_limits(), dropout.draw(), w[f"{expand}_bias"]
    hidden = x.mm(w[expand].t())

    def backward(grad: Tensor, grads: Weights) -> Tensor:
        factors = kernels.balancer_factors(limits, hidden, bias, context.real)
        y, hidden_grad, grads[f"{expand}_bias"] = kernels.swish_grad(hidden, bias, mask, factors, grad.mm(w[contract]))
        grads[contract], grads[expand] = grad.t().mm(y), hidden_grad.t().mm(x)
        return hidden_grad.mm(w[expand])

    return kernels.swish(hidden, bias, mask).mm(w[contract].t()), backward


def _attention(x: Tensor, w: Weights, context: Context) -> tuple[Tensor, Backward]:
    (M, D), (H, d), (lengths, T) = x.shape, w["u"].shape, context.real
    qkv, heads = x.mm(w["qkv"].t()), x.new_empty(4, H * M // T, T, d)
    run_on_gpu("conformer_split_heads", x, M, 3 * D, qkv, w["qkv_bias"], w["u"], w["v"], heads, d)
    content_queries, position_queries, keys, values = heads.unbind()
    position_queries = position_queries.view(H, M, d)
    offsets = w["positions"].mm(context.positions.t()).view(H, d, 2 * T)
    weights = content_queries.bmm(keys.mT)
    run_on_gpu("conformer_softmax", x, H * M, M // T, T, lengths, position_queries.bmm(offsets), weights)
    attended = weights.bmm(values).view(H, M, d).transpose(0, 1).reshape(M, D)

    def backward(grad: Tensor, grads: Weights) -> Tensor:
        grads["attended"] = grad.t().mm(attended)
        by_head = grad.expand(H, M, D).bmm(w["attended"].view(D, H, d).transpose(0, 1)).view(-1, T, d)
        scores_grad, by_offset_grad = torch.empty_like(weights), x.new_empty(H, M, 2 * T)
        results = scores_grad, by_offset_grad
        run_on_gpu("conformer_softmax_grad", x, H * M, T, weights, by_head.bmm(values.mT), *results)
        heads_grad = torch.empty_like(heads)
        content_grad, position_grad, keys_grad, values_grad = heads_grad.unbind()
        torch.bmm(scores_grad, keys, out=content_grad)
        torch.bmm(by_offset_grad, offsets.mT, out=position_grad.view(H, M, d))
        torch.bmm(scores_grad.mT, content_queries, out=keys_grad)
        torch.bmm(weights.mT, by_head, out=values_grad)
        grads["positions"] = position_queries.mT.bmm(by_offset_grad).view(D, 2 * T).mm(context.positions)
        qkv_grad, sums = x.new_empty(M, 3 * D), x.new_empty(3, 3 * D, dtype=torch.float32)
        run_on_gpu("conformer_split_heads_grad", x, M, 3 * D, heads_grad, d, qkv_grad, sums)
        grads["qkv"], (grads["qkv_bias"], grads["u"], grads["v"]) = qkv_grad.t().mm(x), sums.unbind()
        return qkv_grad.mm(w["qkv"])

    return attended.mm(w["attended"].t()), backward


def _convolution(module: Any, x: Tensor, w: Weights, context: Context) -> tuple[Tensor, Backward]:
    gate_limits, limits = module.gate_balancer.draw_limits(), module.depthwise_balancer.draw_limits()
    real, taps, gate_bias, bias = context.real, w["depthwise"], w["gate_bias"], w["depthwise_bias"]
    gate, margins = x.mm(w["gate"].t()), (taps.size(2) // 2,) * 2
    gated = kernels.glu(gate, gate_bias, real).view(-1, real.each, x.size(1))
    hidden = depthwise.depthwise_forward(gated, taps, None, margins).view_as(x)

    def backward(grad: Tensor, grads: Weights) -> Tensor:
        factors, y_grad = kernels.balancer_factors(limits, hidden, bias, real), grad.mm(w["convolved"])
        y, hidden_grad, grads["depthwise_bias"] = kernels.swish_grad(hidden, bias, NO_DROPOUT, factors, y_grad)
        hidden_grad = hidden_grad.view_as(gated)
        grads["depthwise"], _ = depthwise.depthwise_weight_gradients(hidden_grad, gated, taps, margins)
        gated_grad = depthwise.depthwise_input_gradient(hidden_grad, taps, gated.shape, margins)
        factors = kernels.balancer_factors(gate_limits, gate, gate_bias, real)
        gate_grad, grads["gate_bias"] = kernels.glu_grad(gate, gate_bias, real, factors, gated_grad)
        grads["convolved"], grads["gate"] = grad.t().mm(y), gate_grad.t().mm(x)
        return gate_grad.mm(w["gate"])

    return kernels.swish(hidden, bias, NO_DROPOUT).mm(w["convolved"].t()), backward
