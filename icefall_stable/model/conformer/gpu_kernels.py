"""The Conformer's elementwise CUDA kernels, on contiguous tensors whose last axis has the channels. Biases are float32.

A function that ends in `_grad` may overwrite the gradient that it is given.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.model.conformer.functions import Mask
from icefall_stable.model.fast_paths import aligned, run_on_gpu


class RealRows(NamedTuple):
    """Utterance n has `each` rows, of which the first `counts[n]` are not padding."""

    counts: Tensor
    each: int


class Limits(NamedTuple):
    """Those of a balancer that acts."""

    min_positive: float
    max_positive: float
    min_abs: float
    max_abs: float
    factor: float


def balancer_factors(limits: Limits | None, x: Tensor, bias: Tensor | None, real: RealRows) -> Tensor | None:
    if limits is None:
        return None
    factors = _floats(x, 3, x.size(-1))
    run_on_gpu("conformer_balancer_factors", x, *_matrix(x), x, bias, *real, *map(float, limits), factors)
    return factors


def swish(x: Tensor, bias: Tensor | None, mask: Mask) -> Tensor:
    y = torch.empty_like(x)
    run_on_gpu("conformer_swish", x, *_matrix(x), x, bias, *mask[:2], y)
    return y


def swish_grad(
    x: Tensor, bias: Tensor | None, mask: Mask, factors: Tensor | None, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output again, and the gradients of `x` and `bias`."""
    y, sums = torch.empty_like(x), _floats(x, x.size(-1))
    run_on_gpu("conformer_swish_grad", x, *_matrix(x), x, bias, *mask[:2], factors, grad, y, grad, sums)
    return y, grad, sums


def glu(x: Tensor, bias: Tensor, real: RealRows) -> Tensor:
    y = x.new_empty(x.size(0), x.size(1) // 2)
    run_on_gpu("conformer_glu", x, *y.shape, x, bias, *real, y)
    return y


def glu_grad(x: Tensor, bias: Tensor, real: RealRows, factors: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor]:
    x_grad, sums = torch.empty_like(x), torch.empty_like(bias)
    run_on_gpu("conformer_glu_grad", x, *_matrix(grad), x, bias, *real, factors, grad, x_grad, sums)
    return x_grad, sums


def add_dropout(residual: Tensor, x: Tensor, bias: Tensor, mask: Mask, is_last: bool) -> tuple[Tensor, Tensor]:
    """residual + dropout(x + bias) in float32, and unless it `is_last`, also in the dtype of `x`, which it replaces."""
    y = torch.empty_like(residual)
    rounded = None if is_last or x.dtype == y.dtype else x
    run_on_gpu("conformer_add_dropout", x, *x.shape, x, bias, *mask[:2], residual, y, rounded)
    return y, y if rounded is None else rounded


def add_dropout_grad(
    grad: Tensor, rounded_grad: Tensor | None, mask: Mask, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Adds `rounded_grad` to `grad`, which is then the residual's. Returns the gradients of `x` and `bias`."""
    x_grad, sums = torch.empty_like(grad, dtype=dtype), grad.new_empty(grad.size(1))
    run_on_gpu("conformer_add_dropout_grad", x_grad, *grad.shape, *mask[:2], rounded_grad, grad, x_grad, sums)
    return x_grad, sums


def norm(x: Tensor, log_eps: Tensor, alpha: float, source: Tensor) -> Tensor:
    """alpha * BasicNorm(x) + (1 - alpha) * source, in float32."""
    y = torch.empty_like(source)
    run_on_gpu("conformer_norm", x, *x.shape, x, log_eps, alpha, None if alpha == 1 else source, y)
    return y


def norm_grad(x: Tensor, log_eps: Tensor, alpha: float, factors: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `log_eps`. It leaves `grad` as it is."""
    results = torch.empty_like(x), torch.empty_like(log_eps)
    run_on_gpu("conformer_norm_grad", x, *x.shape, x, log_eps, alpha, factors, grad, *results)
    return results


class GpuDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Mask) -> Tensor:
        ctx.mask, x = mask, x.contiguous()
        run_on_gpu("conformer_add_dropout", x, *_matrix(x), x, None, *mask[:2], None, None, y := torch.empty_like(x))
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return GpuDropout.forward(ctx, grad, ctx.mask), None


class BiasedSwish(torch.autograd.Function):
    """Bias, balancer and DoubleSwish."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, limits: Limits | None, real: RealRows) -> Tensor:
        ctx.limits, ctx.real = limits, real
        ctx.save_for_backward(x, bias)
        return swish(x, bias, Mask())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, bias = ctx.saved_tensors
        factors, results = (
            balancer_factors(ctx.limits, x, bias, ctx.real),
            (torch.empty_like(x), torch.empty_like(bias)),
        )
        run_on_gpu("conformer_swish_grad", x, *_matrix(x), x, bias, 0.0, 0, factors, aligned(grad), None, *results)
        return *results, None, None


def _matrix(x: Tensor) -> tuple[int, int]:
    width = x.size(-1)
    return x.numel() // width, width


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)
