"""The CUDA kernels that work by themselves, in the front end and between the stacks. The layers' `tape` calls them too.

Activations are contiguous, and parameters and masks are float32. A kernel adds to its `sums`, unless they are None.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import GPU_ALIGNMENT, aligned, can_run_on_gpu, column_sums, run_on_gpu

Gradients = tuple[Tensor | None, ...]

_WHITEN_ROWS = 6  # as in csrc/cuda/regularisers.cu


def suits(x: Tensor, *in_float32: Tensor | None) -> bool:
    """Whether the kernels can take the rows of `x`, with these parameters and masks.

    Even a contiguous view may start where they cannot load, as a mask does that follows one of an odd width.
    """
    others = [one for one in in_float32 if one is not None]
    return (
        can_run_on_gpu(x, x.size(-1))
        and all(one.dtype == torch.float32 for one in others)
        and not any(one.data_ptr() % GPU_ALIGNMENT for one in (x, *others))
    )


def product_type() -> torch.dtype:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else torch.float32


def rows_of(x: Tensor) -> tuple[int, int]:
    width = x.size(-1)
    return x.numel() // width, width


def rounded(rows: int) -> int:
    """Up to one of 16 sizes in each octave. cuBLAS takes half a millisecond to choose its kernel for a new size."""
    step = 1 << max(0, rows.bit_length() - 5)
    return -(-rows // step) * step


def _swoosh_rows(x: Tensor, mask: Tensor | None) -> tuple[int, int, int]:
    rows, width = rows_of(x)
    return rows, width, rows if mask is None else rows // mask.size(0)


def swoosh(x: Tensor, mask: Tensor | None, shift: float, offset: float) -> Tensor:
    y = torch.empty_like(x)
    run_on_gpu("zipformer_swoosh", x, *_swoosh_rows(x, mask), shift, offset, x, mask, y)
    return y


def swoosh_backward(
    x: Tensor, mask: Tensor | None, shift: float, offset: float, grad: Tensor, with_output: bool
) -> tuple[Tensor, Tensor | None]:
    """x's gradient. `with_output`, it takes the place of `grad`, and the output is computed again."""
    x_grad, y = (grad, torch.empty_like(x)) if with_output else (torch.empty_like(x), None)
    run_on_gpu("zipformer_swoosh_gradient", x, *_swoosh_rows(x, mask), shift, offset, x, mask, grad, x_grad, y, 0, None)
    return x_grad, y


def balance(
    x: Tensor,
    grad: Tensor,
    ratio_limits: tuple[float, float],
    rms_limits: tuple[float, float],
    strength: float,
    sums: Tensor | None = None,
) -> None:
    """Change `grad` in place. It and `x` may be the same columns of two wider matrices. `sums` get the change."""
    work, places = x.new_empty(3, x.size(1), dtype=torch.float32), (x.stride(0), x.data_ptr(), grad.data_ptr())
    run_on_gpu("zipformer_balance", x, *x.shape, *places, *ratio_limits, *rms_limits, float(strength), work, sums)


def whiten(x: Tensor, grad: Tensor, groups: int, limit: float, strength: float) -> None:
    """As `balance`. One product gives the covariances of all groups."""
    (rows, width), stride = x.shape, x.stride(0)
    centred, work = x.new_empty(rounded(rows), width), (width, x.new_empty(_WHITEN_ROWS, width, dtype=torch.float32))
    run_on_gpu("zipformer_centre", x, rows, width, stride, x.data_ptr(), centred, centred.size(0) - rows, *work)
    covariance = torch.mm(centred.t(), centred)
    run_on_gpu("zipformer_shift_covariance", x, width // groups, covariance, *work)
    direction, limits = torch.mm(centred, covariance), (float(limit), float(strength))
    run_on_gpu("zipformer_whiten", x, rows, width, stride, grad.data_ptr(), direction, *limits, *work)


def bias_norm(x: Tensor, bias: Tensor, log_scale: Tensor) -> Tensor:
    """In float32, whatever `x` is."""
    y = torch.empty_like(x, dtype=torch.float32)
    run_on_gpu("zipformer_bias_norm", x, *rows_of(x), x, bias, log_scale, y)
    return y


def bias_norm_backward(x: Tensor, bias: Tensor, log_scale: Tensor, grad: Tensor, *sums: Tensor) -> Tensor:
    """x's gradient. The `sums` are the bias's and the log-scale's."""
    x_grad, work = torch.empty_like(x), grad.new_empty(3, rows_of(x)[0])
    run_on_gpu("zipformer_bias_norm_gradient", x, *rows_of(x), x, bias, log_scale, grad, work, x_grad, *sums)
    return x_grad


class BiasNorm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, log_scale: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, bias, log_scale)
        return bias_norm(x, bias, log_scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, bias, log_scale = ctx.saved_tensors
        sums = torch.zeros_like(bias), torch.zeros_like(log_scale)
        return bias_norm_backward(x, bias, log_scale, aligned(grad), *sums), *sums


class Downsample(Function):
    """(N, T, C) to the sum of each group of frames with its `weights`, all in float32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor) -> Tensor:
        x, factor = x.contiguous(), len(weights)
        y = x.new_empty(x.size(0), -(-x.size(1) // factor), x.size(2))
        ctx.save_for_backward(x, weights)
        run_on_gpu("zipformer_downsample", x, *rows_of(y), x.size(1), factor, x, weights, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weights = ctx.saved_tensors
        x_grad, sums = torch.empty_like(x), x.new_zeros(len(weights), x.size(2))
        sizes = rows_of(grad)[0], sums.numel(), x.size(1), len(weights)
        run_on_gpu("zipformer_downsample_gradient", x, *sizes, x, weights, aligned(grad), x_grad, sums)
        return x_grad, sums.sum(1)


class UpsampledBypass(Function):
    """The mix of `before` (N, T, C) with `after`, each of whose frames stands for `factor`, all in float32."""

    @staticmethod
    def forward(ctx: Any, before: Tensor, after: Tensor, share: Tensor, factor: int) -> Tensor:
        inputs = before.contiguous(), after.contiguous(), share
        ctx.sizes, y = (*rows_of(after), before.size(1), factor), torch.empty_like(inputs[0])
        ctx.save_for_backward(*inputs)
        run_on_gpu("zipformer_bypass", y, *ctx.sizes, *inputs, None, y, None, 0)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        before, after, share = inputs = ctx.saved_tensors
        grads = torch.empty_like(before), torch.empty_like(after), torch.zeros_like(share)
        run_on_gpu("zipformer_bypass_gradient", grad, *ctx.sizes, *inputs, None, aligned(grad), None, None, *grads)
        return *grads, None


class AddBias(Function):
    """torch is slow to add a bias to an image with its channels last, and slower still to sum its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        y = x.new_empty(x.shape)
        run_on_gpu("zipformer_add_bias", x, *rows_of(x), x.contiguous(), bias, y)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        grad = aligned(grad)
        return grad, column_sums(grad) if ctx.needs_input_grad[1] else None
