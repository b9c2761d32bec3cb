"""Autograd functions around the CPU kernels. Each stands in for a few lines of plain torch in one layer."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import run_kernel

Gradients = tuple[Tensor | None, ...]


def _rows(x: Tensor) -> tuple[int, int]:
    return x.numel() // x.size(-1), x.size(-1)


def _swoosh_rows(x: Tensor, mask: Tensor | None) -> tuple[int, int, int]:
    """Without a mask, an image's bins join the row, as short rows are slow."""
    return (*_rows(x.flatten(2) if mask is None and x.dim() > 2 else x), x.size(1))


def swoosh(x: Tensor, mask: Tensor | None, shift: float, offset: float) -> Tensor:
    y = torch.empty_like(x)
    run_kernel("swoosh_forward", x, mask, *_swoosh_rows(x, mask), shift, offset, y)
    return y


def swoosh_backward(
    x: Tensor, mask: Tensor | None, shift: float, offset: float, grad: Tensor, with_output: bool
) -> tuple[Tensor, Tensor | None]:
    """x's gradient. `with_output`, it takes the place of `grad`, and the output is computed again."""
    x_grad, y = (grad, torch.empty_like(x)) if with_output else (torch.empty_like(x), None)
    run_kernel("swoosh_backward", x, mask, *_swoosh_rows(x, mask), shift, offset, grad, x_grad, y)
    return x_grad, y


def column_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's variance and mean."""
    sums = x.new_empty(2, x.size(-1))
    run_kernel("shifted_moments", x, *_rows(x), sums)
    shift, square = sums / _rows(x)[0]
    return (square - shift.square()).clamp_(min=0.0), x.view(_rows(x))[0] + shift


def balance(x: Tensor, grad: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> Tensor:
    out = torch.empty_like(x)
    run_kernel("balance_gradient", x, grad.contiguous(), *_rows(x), mean, offset, slope, out)
    return out


class BiasNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, log_scale: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.gain, y = float(log_scale.exp()), torch.empty_like(x)
        ctx.save_for_backward(x, bias)
        run_kernel("bias_norm_forward", x, bias, *_rows(x), ctx.gain, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, bias = ctx.saved_tensors
        x_grad, others = torch.empty_like(x), x.new_empty(len(bias) + 1)
        run_kernel("bias_norm_backward", x, bias, *_rows(x), ctx.gain, grad.contiguous(), x_grad, others)
        return x_grad, others[:-1], others[-1]


class AttentionWeights(Function):
    """From `scores` (N, H, T, S), which it overwrites, `askers` (N, T, H * d) and `positions` (T + S, H * d)."""

    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        askers: Tensor,
        positions: Tensor | None,
        hidden: Tensor,
        hidden_score: float,
        penalty: tuple[float, float] | None,
    ) -> Tensor:
        askers, hidden = askers.contiguous(), hidden.contiguous()
        table = askers.new_empty(0, 0) if positions is None else positions.T.contiguous()
        weights = torch.empty_like(scores) if penalty else scores
        ctx.sizes, ctx.penalty = (*scores.shape, len(table) // scores.size(1), hidden.size(2)), penalty or (0.0, 0.0)
        run_kernel("attention_weights_forward", *ctx.sizes, askers, table, hidden, hidden_score, scores, weights)
        if weights is scores:
            ctx.mark_dirty(scores)
        ctx.save_for_backward(askers, table, hidden, weights, scores if penalty else None)
        return weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        askers, table, hidden, weights, scores = ctx.saved_tensors
        grads = torch.empty_like(weights), torch.empty_like(askers), torch.empty_like(table)
        inputs = askers, table, hidden, weights, grad.contiguous(), scores
        run_kernel("attention_weights_backward", *ctx.sizes, *inputs, *ctx.penalty, *grads)
        return grads[0], *((grads[1], grads[2].T) if len(table) else (None, None)), None, None, None


class Depthwise(Function):
    """(N, T, bins, C) by a weight (C, frames, bins), with `zeros` frames of padding before and after."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, zeros: tuple[int, int]) -> Tensor:
        x, taps, ctx.before = x.contiguous(), weight.permute(2, 1, 0).contiguous(), zeros[0]
        ctx.save_for_backward(x, taps)
        y = x.new_empty(x.size(0), x.size(1) + sum(zeros) + 1 - taps.size(1), *x.shape[2:])
        run_kernel("padded_depthwise_forward", *_depthwise_sizes(x, y, taps), ctx.before, x, taps, bias, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, taps), grad = ctx.saved_tensors, grad.contiguous()
        x_grad, others = torch.empty_like(x), x.new_empty(math.prod(taps.shape[:2]) + 1, x.size(3))
        mirrored = taps.size(1) - 1 - ctx.before, grad, taps.flip(0, 1)
        run_kernel("padded_depthwise_forward", *_depthwise_sizes(grad, x, taps), *mirrored, None, x_grad)
        run_kernel("padded_depthwise_weight_grad", *_depthwise_sizes(x, grad, taps), ctx.before, x, grad, others)
        return x_grad, others[:-1].view_as(taps).permute(2, 1, 0), others[-1], None


def _depthwise_sizes(source: Tensor, target: Tensor, taps: Tensor) -> tuple[int, ...]:
    return *source.shape[:2], *target.shape[1:], taps.size(1), taps.size(0)


class Conv3x3(Function):
    """(N, T, bins, C) by a weight as nn.Conv2d holds it, without padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: tuple[int, int]) -> Tensor:
        x = x.contiguous()
        batch, frames, bins, channels = x.shape
        first = torch.arange(batch).unsqueeze(1) * frames + torch.arange(0, frames - 2, stride[0])
        y = x.new_empty(*first.shape, (bins - 3) // stride[1] + 1, len(weight))
        ctx.sizes = first, first.numel(), bins, y.size(2), stride[1], channels, len(weight)
        ctx.save_for_backward(x, weight)
        run_kernel("conv3x3_forward", *ctx.sizes, x, weight.permute(2, 3, 1, 0).contiguous(), y)
        y.flatten(2).add_(bias.tile(y.size(2)))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous()
        x_grad, weight_grad = None, x.new_empty(3, 3, x.size(3), len(weight))
        run_kernel("conv3x3_weight_grad", *ctx.sizes, x, grad, weight_grad)
        if ctx.needs_input_grad[0]:
            x_grad = torch.zeros_like(x)  # a stride may leave an utterance's last frame unread
            run_kernel("conv3x3_input_grad", *ctx.sizes, grad, weight.permute(0, 2, 3, 1).contiguous(), x_grad)
        return x_grad, weight_grad.permute(3, 2, 0, 1), grad.sum((0, 1)).sum(0), None
