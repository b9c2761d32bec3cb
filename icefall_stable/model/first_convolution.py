"""The 3 × 3 convolution from the features to eight channels, with which the Conformer and the Zipformer begin."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import aligned, can_run_on_gpu, run_on_gpu

_CHANNELS = 8


def suits_first_convolution(features: Tensor) -> bool:
    return can_run_on_gpu(features) and not features.requires_grad and features.numel() < 2**31


class FirstConvolution(torch.autograd.Function):
    """On a GPU, (N, T + 2, F + 2) and a weight (8, 1, 3, 3) to (N, T, F, 8) in `dtype`, without the bias."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        features = features.float().contiguous()
        y = features.new_empty(len(features), features.size(1) - 2, features.size(2) - 2, _CHANNELS, dtype=dtype)
        taps = weight.float().flatten(1).t().contiguous()
        run_on_gpu("first_convolution", y, y.numel() // _CHANNELS, _CHANNELS, features, *y.shape[1:3], taps, y)
        ctx.save_for_backward(features)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (features,), grad = ctx.saved_tensors, aligned(grad)
        sums, rows = features.new_empty(3, 3, _CHANNELS), grad.numel() // _CHANNELS
        run_on_gpu("first_convolution_grad", grad, rows, sums.numel(), features, *grad.shape[1:3], grad, sums)
        return None, sums.permute(2, 0, 1).unsqueeze(1).contiguous(), None
