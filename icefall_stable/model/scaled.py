"""Layers with learned log-scales, which Eve trains. The decoder and joiner of several families use them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.depthwise import depthwise

_INITIAL_STD = 0.1  # Eve holds the RMS of every weight near this; the log-scales carry the magnitudes


class Scaled(nn.Module):
    """A weight and a bias that are used as `weight * exp(weight_scale)` and `bias * exp(bias_scale)`."""

    bias: Tensor | None
    bias_scale: Tensor | None

    def __init__(self, *shape: int, bias: bool = True, initial_scale: float = 1.0, initial_speed: float = 1.0) -> None:
        super().__init__()
        std, fan_in = _INITIAL_STD / initial_speed, math.prod(shape[1:])
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-math.sqrt(3) * std, math.sqrt(3) * std))
        self.register_parameter("bias", nn.Parameter(torch.zeros(shape[0])) if bias else None)
        self.weight_scale = nn.Parameter(torch.tensor(math.log(initial_scale / (std * math.sqrt(fan_in)))))
        self.register_parameter("bias_scale", nn.Parameter(torch.tensor(math.log(initial_scale))) if bias else None)

    def get_weight(self) -> Tensor:
        return self.weight * self.weight_scale.exp()

    def get_bias(self) -> Tensor | None:
        return None if self.bias is None or self.bias_scale is None else self.bias * self.bias_scale.exp()

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, bias={self.bias is not None}"


class ScaledLinear(Scaled):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(out_features, in_features, **options)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.get_weight(), self.get_bias())


class UnscaledLinear(nn.Linear):
    """torch's layer, with the accessors through which the losses and the searches read weights."""

    def get_weight(self) -> Tensor:
        return self.weight

    def get_bias(self) -> Tensor | None:
        return self.bias


class ScaledPointwiseConv(Scaled):
    """A convolution with kernel size 1, on (N, T, C): a matrix product, stored with a convolution's shape."""

    def __init__(self, in_channels: int, out_channels: int, **options: Any) -> None:
        super().__init__(out_channels, in_channels, 1, **options)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.get_weight().squeeze(2), self.get_bias())


class ScaledDepthwiseConv(Scaled):
    """A convolution over time of each channel by itself, on (N, T, C)."""

    def __init__(self, channels: int, kernel_size: int, padding: int = 0, **options: Any) -> None:
        super().__init__(channels, 1, kernel_size, **options)
        self.channels = channels
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            return depthwise(x, self.get_weight(), self.get_bias(), (self.padding, self.padding))
        y = F.conv1d(x.transpose(1, 2), self.get_weight(), self.get_bias(), padding=self.padding, groups=self.channels)
        return y.transpose(1, 2)


class ScaledConv2d(Scaled):
    """A 3 × 3 convolution on (N, C, time, frequency)."""

    def __init__(self, in_channels: int, out_channels: int, stride: tuple[int, int], padding: int = 0) -> None:
        super().__init__(out_channels, in_channels, 3, 3)
        self.stride = stride
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.get_weight(), self.get_bias(), self.stride, self.padding)


class ScaledEmbedding(nn.Module):
    """Rows of `weight * exp(scale)`. Negative ids give the zero vector."""

    def __init__(self, num_embeddings: int, dim: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(-math.log(_INITIAL_STD)))
        self.weight = nn.Parameter(torch.randn(num_embeddings, dim) * _INITIAL_STD)

    def get_weight(self) -> Tensor:
        return self.weight * self.scale.exp()

    def forward(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids.clamp(min=0), self.weight) * self.scale.exp()
        return rows.masked_fill((ids < 0).unsqueeze(-1), 0.0)
