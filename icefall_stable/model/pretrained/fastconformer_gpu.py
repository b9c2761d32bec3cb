"""A FastConformer's layer on a GPU: eight products, torch's attention, and our kernels for all that lies between.

It computes what `fastconformer_layers.Layer` defines, for R = N T padded rows of width D, in H heads of width d.
What follows a norm has spare rows, so that the products have few shapes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from icefall_stable.model.depthwise import (
    Margins,
    depthwise_forward,
    depthwise_input_gradient,
    depthwise_weight_gradients,
    suits_depthwise_kernels,
)
from icefall_stable.model.fast_paths import aligned, can_run_on_gpu, run_on_gpu
from icefall_stable.model.pretrained.residual_norm import add_and_norm, rounded_rows
from icefall_stable.model.pretrained.working_weights import working_dtype, working_weights

MASKED = -1e4  # an attention score; finite in float16

_ALIGNMENT = 16  # torch's attention copies a bias unless its rows are aligned to this
_REACH_STEP = 64  # a batched product with a new shape takes cuBLAS several milliseconds


def suits_layer(layer: Any, x: Tensor) -> bool:
    attention, conv = layer.self_attn, layer.conv
    weight = conv.depthwise_conv.weight
    return (
        can_run_on_gpu(x, attention.width // attention.heads, layer.feed_forward1.linear1.weight.size(0))
        and weight.dtype == torch.float32
        and suits_depthwise_kernels(x, weight)
        and not (isinstance(conv.norm, nn.BatchNorm1d) and conv.norm.training)
    )


def run_layer(layer: Any, x: Tensor, padding: Tensor, hidden: Tensor) -> Tensor:
    """Rows (R, D) to the same in float32. `padding` is (N, T, 1), and `hidden` is (N, 1, 1 or T, T)."""
    first, attention, conv, last = layer.feed_forward1, layer.self_attn, layer.conv, layer.feed_forward2
    projections = attention.q_proj, attention.k_proj, attention.v_proj
    alone = first.linear1, first.linear2, attention.o_proj, conv.pointwise_conv1, conv.pointwise_conv2
    groups, dtype = [projections, *([one] for one in (*alone, last.linear1, last.linear2))], working_dtype()
    qkv, first_in, first_out, mix, conv_in, conv_out, last_in, last_out = working_weights(groups, dtype)
    rows = rounded_rows(x.size(0))

    x, y = add_and_norm(x.float().contiguous(), None, layer.norm_feed_forward1, dtype, rows=rows)
    y = F.linear(F.silu(F.linear(y, *first_in)), *first_out)
    x, y = add_and_norm(x, y, layer.norm_self_att, dtype, 0.5, rows)
    y = F.linear(_attend(attention, F.linear(y, *qkv), hidden), *mix)
    x, y = add_and_norm(x, y, layer.norm_conv, dtype, rows=rows)
    y = F.linear(_convolve(conv, F.linear(y, *conv_in), padding), *conv_out)
    x, y = add_and_norm(x, y, layer.norm_feed_forward2, dtype, rows=rows)
    y = F.linear(F.silu(F.linear(y, *last_in)), *last_out)
    return add_and_norm(x, y, layer.norm_out, torch.float32, 0.5)[1]


def _attend(attention: Any, qkv: Tensor, hidden: Tensor) -> Tensor:
    frames = hidden.size(3)
    table = attention.positions(frames + -frames % _REACH_STEP, qkv)
    mixed = F.scaled_dot_product_attention(*_Scores.apply(qkv, table, attention.bias_u, attention.bias_v, hidden))
    return mixed.transpose(1, 2).reshape(-1, attention.width)


def _convolve(conv: Any, x: Tensor, padding: Tensor) -> Tensor:
    taps, norm = conv.depthwise_conv, conv.norm
    inputs = x, taps.weight, taps.bias, padding, conv.margins
    if isinstance(norm, nn.BatchNorm1d):
        return _Convolve.apply(*inputs, float(norm.eps), norm.running_mean, norm.running_var, norm.weight, norm.bias)
    return F.silu(add_and_norm(_Convolve.apply(*inputs).float(), None, norm, x.dtype)[1])


class _Scores(torch.autograd.Function):
    """(R, 3 D) and the positions (2 reach, D), to queries, keys and values (N, H, T, d) and a bias (N, H, T, T)."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, table: Tensor, u: Tensor, v: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        (heads, size), (count, _, _, frames), (offsets, width) = u.shape, hidden.shape, table.shape
        rows = count * frames
        by_head = (count, heads, frames, size)
        for_keys = qkv.new_empty_strided(by_head, (frames * width, size, width, 1))
        for_positions = qkv.new_empty_strided((heads, qkv.size(0), size), (size, width, 1))
        addresses = for_keys.data_ptr(), for_positions.data_ptr()
        run_on_gpu("fastconformer_queries", qkv, rows, width, size**-0.5, qkv, u, v, *addresses)
        scores = torch.bmm(for_positions, table.view(offsets, heads, size).permute(1, 2, 0))
        bias = qkv.new_empty(count, heads, frames, frames + -frames % _ALIGNMENT)
        _shift(scores, bias, hidden, is_backward=False)
        ctx.save_for_backward(table, hidden, for_positions[:, :rows] if ctx.needs_input_grad[1] else None)
        ctx.all_rows, strides = qkv.size(0), (frames * 3 * width, size, 3 * width, 1)
        keys, values = (qkv.as_strided(by_head, strides, qkv.storage_offset() + part * width) for part in (1, 2))
        return for_keys, keys, values, bias.narrow(3, 0, frames)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (table, hidden, for_positions), (count, heads, frames, size) = ctx.saved_tensors, grads[0].shape
        (offsets, width), rows = table.shape, count * frames
        of_scores = table.new_empty(heads, ctx.all_rows, offsets)
        _shift(of_scores, grads[3] if grads[3].stride(3) == 1 else grads[3].contiguous(), hidden, is_backward=True)
        of_positions = torch.bmm(of_scores, table.view(offsets, heads, size).transpose(0, 1))
        of_queries, of_keys, of_values = (grad.transpose(1, 2).contiguous() for grad in grads[:3])
        of_qkv, of_table = table.new_empty(ctx.all_rows, 3 * width), None
        sums = table.new_zeros(2, heads, size, dtype=torch.float32) if any(ctx.needs_input_grad[2:4]) else None
        tensors = of_queries, of_positions, of_keys, of_values, of_qkv, sums
        run_on_gpu("fastconformer_join", table, ctx.all_rows, width, rows, size, size**-0.5, *tensors)
        if for_positions is not None:
            of_table = torch.bmm(of_scores[:, :rows].transpose(1, 2), for_positions).transpose(0, 1).flatten(1)
        return of_qkv, of_table, *((None, None) if sums is None else sums.unbind()), None


def _shift(scores: Tensor, bias: Tensor, hidden: Tensor, is_backward: bool) -> None:
    count, _, queries, frames = hidden.shape
    sizes = count, scores.size(0), frames, scores.size(2) // 2
    strides = scores.stride(0), queries * frames, frames * (queries > 1), *bias.stride()[:3]
    run_on_gpu("fastconformer_shift", scores, *sizes, is_backward, MASKED, hidden, *strides, scores, bias.data_ptr())


class _Convolve(torch.autograd.Function):
    """(R, 2 D) to (R, D): the gate, the depthwise convolution, and with `norm` a BatchNorm and SiLU."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor, margins: Margins, *norm: Any
    ) -> Tensor:
        (count, frames, _), rows, width = padding.shape, padding.numel(), weight.size(0)
        gated = x.new_empty(count, frames, width)
        run_on_gpu("fastconformer_gate", x, rows, width, rows, padding, x, None, gated)
        convolved = depthwise_forward(gated, weight, bias, margins)
        ctx.margins, ctx.eps = margins, norm[:1]
        kept = gated if any(ctx.needs_input_grad[1:3]) else None
        ctx.save_for_backward(x, weight, padding, kept, convolved if norm else None, *norm[1:])
        if not norm:
            return convolved.view(rows, width)
        y = x.new_empty(rows, width)
        run_on_gpu("fastconformer_norm_silu", x, rows, width, *norm, convolved, None, y, None)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, padding, gated, convolved, *norm), needs = ctx.saved_tensors, ctx.needs_input_grad
        (rows, width), grad = grad.shape, aligned(grad)
        results: list[Tensor | None] = [None] * len(needs)
        if norm:
            sums = weight.new_zeros(2, width) if any(needs[-2:]) else None
            of_convolved = torch.empty_like(convolved)
            run_on_gpu("fastconformer_norm_silu", x, rows, width, *ctx.eps, *norm, convolved, grad, of_convolved, sums)
            results[-2:] = (None, None) if sums is None else sums.unbind()
        else:
            of_convolved = grad.view(padding.size(0), -1, width)
        of_gated = depthwise_input_gradient(of_convolved, weight, of_convolved.shape, ctx.margins)
        results[0] = torch.empty_like(x)
        run_on_gpu("fastconformer_gate", x, x.size(0), width, rows, padding, x, of_gated, results[0])
        if gated is not None:
            results[1], of_bias = depthwise_weight_gradients(of_convolved, gated, weight, ctx.margins)
            results[2] = of_bias if needs[2] else None
        return tuple(results)
