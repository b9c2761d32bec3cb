"""From features at 100 frames a second to the first stack's input at 50. Images are (N, time, frequency, channels)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.depthwise import depthwise
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.fast_paths import can_run_natively, can_run_on_gpu
from icefall_stable.model.first_convolution import FirstConvolution, suits_first_convolution
from icefall_stable.model.zipformer import gpu, native
from icefall_stable.model.zipformer.blocks import DROPOUT, BiasNorm, Past, add_branch, keep_mask, starting_at
from icefall_stable.model.zipformer.layer import BALANCE_HIDDEN
from icefall_stable.model.zipformer.regularisers import Balancer, Whiten, ramp, scale_gradient
from icefall_stable.model.zipformer.swoosh import SWOOSH_L, SWOOSH_R

BINS = 19  # what is left of the 80
LOOK_AHEAD = 3  # frames, in ConvNeXt
FRAMES_LOST = 7  # feature frames, to the three convolutions

_FEATURE_MEAN, _FEATURE_STD = -9.0, 3.0  # roughly, for speech in [-1, 1]
_BALANCE_FIRST = Balancer((0.05, 0.95), (0.2, 1.0))
_BALANCE_LATER = Balancer((0.05, 0.95), (0.2, 4.0))
_SKIP_CONVNEXT = ramp(0.2, 0.015)
_BALANCE_CONVNEXT = Balancer((0.4, 0.6), (1.0, 6.0))
_WHITEN_CONVNEXT = Whiten(5.0)
_WHITEN_OUTPUT = Whiten(ramp(4.0, 8.0), strength=0.02)


def _suits_gpu(x: Tensor, bias: Tensor) -> bool:
    return can_run_on_gpu(x, len(bias)) and bias.dtype == torch.float32


def _linear(x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    return gpu.AddBias.apply(F.linear(x, weight), bias) if _suits_gpu(x, bias) else F.linear(x, weight, bias)


class ImageConv(nn.Conv2d):
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if can_run_natively(x) and not (self.in_channels == 1 and x.requires_grad):
            bins = int(self.padding[1])
            x = F.pad(x, (0, 0, bins, bins)) if bins else x
            return native.Conv3x3.apply(x, self.weight, self.bias, self.stride)
        if not _suits_gpu(x, self.bias):
            return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        if self.in_channels == 1 and suits_first_convolution(x):
            y = FirstConvolution.apply(F.pad(x.squeeze(3), (1, 1)), self.weight, gpu.product_type())
        else:
            y = F.conv2d(x.permute(0, 3, 1, 2), self.weight, None, self.stride, self.padding).permute(0, 2, 3, 1)
        return gpu.AddBias.apply(y, self.bias)


class ImageDepthwise(nn.Conv2d):
    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 2 * LOOK_AHEAD + 1, groups=channels)

    def forward(self, x: Tensor, zero_frames: int = LOOK_AHEAD) -> Tensor:
        if can_run_natively(x):
            return native.Depthwise.apply(x, self.weight.squeeze(1), self.bias, (zero_frames, zero_frames))
        if x.is_cuda:
            return depthwise(x, self.weight, self.bias, (zero_frames, zero_frames, LOOK_AHEAD, LOOK_AHEAD))
        y = F.conv2d(
            x.permute(0, 3, 1, 2), self.weight, self.bias, padding=(zero_frames, LOOK_AHEAD), groups=self.groups
        )
        return y.permute(0, 2, 3, 1)


class ConvNeXt(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.depthwise_conv = ImageDepthwise(channels)
        self.pointwise_conv1 = nn.Conv2d(channels, 3 * channels, 1)
        self.pointwise_conv2 = starting_at(0.01, nn.Conv2d(3 * channels, channels, 1))

    def forward(self, x: Tensor, count: float | None = None, past: Past | None = None) -> Tensor:
        """In a stream the last frames are only looked at. They come again with the next chunk."""
        if past is None:
            mixed = self.depthwise_conv(x)
        else:
            x, ahead = x[:, :-LOOK_AHEAD], x[:, -LOOK_AHEAD:]
            mixed = self.depthwise_conv(torch.cat([past.joined(x), ahead], dim=1), zero_frames=0)
        first, second, channels = self.pointwise_conv1, self.pointwise_conv2, self.depthwise_conv.groups
        hidden = BALANCE_HIDDEN(_linear(mixed, first.weight.view(-1, channels), first.bias), count)
        keep = None if count is None else keep_mask(x, (x.size(0), 1, 1, 1), _SKIP_CONVNEXT.at(count))
        x = add_branch(x, SWOOSH_L.then_linear(hidden, second.weight.view(channels, -1), second.bias), keep)
        return _WHITEN_CONVNEXT(_BALANCE_CONVNEXT(x, count), count)


class Embed(nn.Module):
    def __init__(self, channels: int, dim: int) -> None:
        super().__init__()
        self.conv = nn.ModuleDict(  # under icefall's names
            {
                "0": ImageConv(1, 8, 3, padding=(0, 1)),
                "4": ImageConv(8, 32, 3, stride=2),
                "7": ImageConv(32, channels, 3, stride=(1, 2)),
            }
        )
        self.convnext = ConvNeXt(channels)
        self.out = nn.Linear(channels * BINS, dim)
        self.out_norm = BiasNorm(dim)

    @torch.no_grad()
    def centre_on_speech(self) -> None:
        """Log-mel features lie far from zero, and a small bias would take much of a short run to make up for that."""
        first: Any = self.conv["0"]
        first.weight.div_(_FEATURE_STD)
        first.bias.copy_(-_FEATURE_MEAN * first.weight.sum((1, 2, 3)))

    def forward(
        self, features: Tensor, count: float | None = None, past: Past | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """(N, T0, 80) to (N, (T0 - 7) // 2, D). Output frames past `lengths` (N,) do not affect the others."""
        first, *later = self.conv.values()
        x = SWOOSH_R(_BALANCE_FIRST(scale_gradient(first(features.unsqueeze(3)), 0.2, count), count))
        for conv in later:
            x = SWOOSH_R(_BALANCE_LATER(conv(x), count))
        if lengths is not None:
            x = x.masked_fill(padding_mask(lengths, x.size(1))[:, :, None, None], 0.0)
        x = self._project(self.convnext(x, count, past))
        x = self.out_norm(_WHITEN_OUTPUT(x, count), count)
        return x if count is None else x * keep_mask(x, (x.size(0), 1, x.size(2)), DROPOUT.at(count), rescale=True)

    def _project(self, x: Tensor) -> Tensor:
        """The weight's columns go channel by channel. A GPU reorders them, which is less work than the image."""
        if _suits_gpu(x, self.out.bias):
            return _linear(x.flatten(2), self.out.weight.unflatten(1, (-1, BINS)).mT.flatten(1), self.out.bias)
        return self.out(x.transpose(2, 3).flatten(2))
