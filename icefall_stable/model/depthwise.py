"""The depthwise convolution with channels last. cuDNN compiles its own for each new shape, in up to a second.

`x` is (N, T, C) with a weight (C, 1, K), or (N, T, F, C) with a weight (C, 1, KT, KF). `margins` counts the zeros
before and after in time, and for an image then those below and above in frequency. A `stride` is for both axes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import aligned, can_run_on_gpu, run_on_gpu

Margins = tuple[int, ...]

_TAPS_IN_PART, _MOST_PARTS = 8, 8  # as in csrc/cuda/depthwise.cu


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins, stride: int = 1) -> Tensor:
    """On any device, with autograd and autocast."""
    if x.is_cuda and torch.is_autocast_enabled():
        x = x.to(torch.get_autocast_dtype("cuda"))
    if not suits_depthwise_kernels(x, weight) or min(_out_shape(x, weight, margins, stride)) < 1:
        return plain_depthwise(x, weight, bias, margins, stride)
    run = _Depthwise.apply if torch.is_grad_enabled() else depthwise_forward
    return run(x.contiguous(), weight, bias, margins, stride)


def plain_depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins, stride: int = 1) -> Tensor:
    """Here the weight may also have several rows for each channel of `x`."""
    padding = (0, 0)
    if is_sequence := x.dim() == 3:
        x, weight = (F.pad(x, (0, 0, *margins)) if any(margins) else x)[:, None], weight[:, :, None]
    elif margins[::2] == margins[1::2]:
        padding = margins[0], margins[2]
    else:
        x = F.pad(x, (0, 0, *margins[2:], *margins[:2]))
    image = x.permute(0, 3, 1, 2)
    if x.is_cuda:  # with channels first, torch has kernels of its own
        image = image.clone(memory_format=torch.contiguous_format)
    elif not is_sequence:
        weight = weight.to(memory_format=torch.channels_last)
    y = F.conv2d(image, weight, bias, stride, padding, groups=int(x.size(-1)))
    return y[:, :, 0].transpose(1, 2) if is_sequence else y.permute(0, 2, 3, 1)


def suits_depthwise_kernels(x: Tensor, weight: Tensor) -> bool:
    """Whether the three functions below can run, for a stride of 1 or 2. They also need contiguous activations."""
    if not can_run_on_gpu(x):
        return False
    time_taps, bin_taps = _on_both_axes(weight.shape[2:])
    parts = -(-time_taps // _TAPS_IN_PART) * bin_taps
    return x.size(-1) % 2 == 0 and parts <= _MOST_PARTS and weight.dtype in (torch.float32, x.dtype)


def depthwise_forward(x: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins, stride: int = 1) -> Tensor:
    y = x.new_empty(_out_shape(x, weight, margins, stride))
    _convolve(x, y, weight, bias if bias is None else bias.to(weight.dtype), margins[::2], stride, flipped=False)
    return y


def depthwise_input_gradient(
    grad: Tensor, weight: Tensor, shape: torch.Size, margins: Margins, stride: int = 1
) -> Tensor:
    """Of an `x` with this `shape`. It is the convolution of `grad` with the flipped taps."""
    if stride > 1:
        spread = grad.new_zeros(shape[0], *(stride * size for size in grad.shape[1:-1]), shape[-1])
        spread[(slice(None), *(slice(None, None, stride),) * (grad.dim() - 2))] = grad
        grad = spread
    result = grad.new_empty(shape)
    leading = tuple(taps - 1 - zeros for taps, zeros in zip(weight.shape[2:], margins[::2], strict=True))
    _convolve(grad, result, weight, None, leading, 1, flipped=True)
    return result


def depthwise_weight_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, margins: Margins, stride: int = 1
) -> tuple[Tensor, Tensor]:
    """The weight's and the bias's, in float32."""
    count = weight.numel()
    sums = x.new_empty(count + x.size(-1), dtype=torch.float32)
    run_on_gpu("depthwise_weight_gradient", x, *_sizes(x, grad, weight, margins[::2], stride), x, grad, sums)
    return sums[:count].view(weight.shape), sums[count:]


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins, stride: int) -> Tensor:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, weight)
        ctx.shape, ctx.geometry = x.shape, (margins, stride)
        return depthwise_forward(x, weight, bias, margins, stride)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad, needs = ctx.saved_tensors, aligned(grad), ctx.needs_input_grad
        of_x = depthwise_input_gradient(grad, weight, ctx.shape, *ctx.geometry) if needs[0] else None
        of_weight, of_bias = (None, None) if x is None else depthwise_weight_gradients(grad, x, weight, *ctx.geometry)
        return of_x, of_weight if needs[1] else None, of_bias if needs[2] else None, None, None


def _convolve(
    x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, leading: Margins, stride: int, flipped: bool
) -> None:
    sizes, is_float = _sizes(x, y, weight, leading, stride), weight.dtype == torch.float32
    run_on_gpu("depthwise_forward", x, *sizes, flipped, is_float, weight.contiguous(), bias, x, y)


def _out_shape(x: Tensor, weight: Tensor, margins: Margins, stride: int) -> tuple[int, ...]:
    count, *sizes, channels = x.shape
    axes = zip(sizes, weight.shape[2:], margins[::2], margins[1::2], strict=True)
    return count, *((size + before + after - taps) // stride + 1 for size, taps, before, after in axes), channels


def _sizes(x: Tensor, y: Tensor, weight: Tensor, leading: Margins, stride: int) -> tuple[int, ...]:
    """The kernels' `Shape`."""
    count, *sizes, channels = x.shape
    if weight.shape[:2] != (channels, 1) or y.dtype != x.dtype:
        raise TypeError(f"a depthwise weight {weight.shape} cannot take {x.dtype} {x.shape} to {y.dtype}")
    outputs, taps = _on_both_axes(y.shape[1:-1]), _on_both_axes(weight.shape[2:])
    return count, *_on_both_axes(sizes), channels, *outputs, *taps, *_on_both_axes(leading, 0), stride


def _on_both_axes(sizes: Any, in_frequency: int = 1) -> tuple[int, ...]:
    return (*sizes, in_frequency)[:2]
