"""The building blocks: layers with learned log-scales, DoubleSwish, BasicNorm and the activation balancer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.conformer.functions import NO_DROPOUT, AddDropout, Mask
from icefall_stable.model.fast_paths import can_drop_natively, is_compiling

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


class DoubleSwish(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(x - 1.0)


class BasicNorm(nn.Module):
    """x / sqrt(mean(x²) + exp(eps)) over the last axis, with no centring, gain or bias."""

    eps: Tensor

    def __init__(self, learn_eps: bool = True) -> None:
        super().__init__()
        log_eps = torch.tensor(math.log(0.25))
        if learn_eps:
            self.eps = nn.Parameter(log_eps)
        else:
            self.register_buffer("eps", log_eps)

    def forward(self, x: Tensor) -> Tensor:
        x = _at_least_float32(x)  # the square of 256 already overflows float16
        return (x * (x.square().mean(dim=-1, keepdim=True) + self.eps.exp()).rsqrt()).to(self.eps.dtype)


class Dropout(nn.Dropout):
    """On the CPU, where torch draws masks slowly, the mask is a hash of one seed and is never stored."""

    def draw(self, row_ids: Tensor | None = None) -> Mask:
        if not self.training or self.p == 0:
            return NO_DROPOUT
        return Mask(float(self.p), int(torch.randint(2**62, ())), row_ids)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p > 0 and can_drop_natively(x)):
            return super().forward(x)
        return AddDropout.apply(x.contiguous(), None, None, self.draw())


class ActivationBalancer(nn.Module):
    """The identity, whose gradient nudges each channel's sign and size back into a range.

    With p the share of a channel's values that are positive and m their mean magnitude, the gradient g becomes
    g - |g| * (a + b * sign(x)): a is positive when p is too low and negative when too high, and b likewise for m.
    Padded frames do not count towards p and m.
    """

    PROBABILITY = 0.25  # of acting on a call
    FACTOR = 0.01 / PROBABILITY
    MIN_ABS = 0.2

    def __init__(
        self, channel_dim: int = -1, min_positive: float = 0.05, max_positive: float = 0.95, max_abs: float = 100.0
    ) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.min_positive = min_positive
        self.max_positive = max_positive
        self.max_abs = max_abs

    def draw(self) -> bool:
        """Whether to act on this call. The draw is made on the host, so a GPU is never waited for."""
        return self.training and torch.rand(()).item() < self.PROBABILITY

    def factors(self, positive: Tensor, magnitude: Tensor) -> Tensor:
        """From p and m, a + b stacked on a - b."""
        a = (self.min_positive - positive).relu() / self.min_positive
        if self.max_positive < 1.0:
            a = a - (positive - self.max_positive).relu() / (1.0 - self.max_positive)
        b = (magnitude < self.MIN_ABS).to(a.dtype) - (magnitude > self.max_abs).to(a.dtype)
        return self.FACTOR * torch.stack([a + b, a - b])

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """`padding` broadcasts to `x`, and is true on the frames that do not count."""
        if not (self.training if is_compiling() else self.draw()):
            return x
        axes = [axis for axis in range(x.ndim) if axis != self.channel_dim % x.ndim]
        values = _at_least_float32(x.detach())
        real: Tensor | float = 1.0
        if padding is not None:
            values, real = values.masked_fill(padding, 0.0), (~padding).to(values.dtype).mean().clamp(min=1e-9)
        positive = values > 0
        share, magnitude = positive.to(values.dtype).mean(axes, True) / real, values.abs().mean(axes, True) / real
        factors = self.factors(share, magnitude)
        if is_compiling():  # a branch on the draw would split the graph
            factors = factors * (torch.rand((), device=x.device) < self.PROBABILITY)
        return _BalanceGradient.apply(x, positive, *factors.to(x.dtype))


class _BalanceGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positive: Tensor, if_positive: Tensor, if_not: Tensor) -> Tensor:
        ctx.save_for_backward(positive, if_positive, if_not)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return torch.addcmul(grad, grad.abs(), torch.where(*ctx.saved_tensors), value=-1.0), None, None, None


def _at_least_float32(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def padding_mask(lengths: Tensor, num_frames: int) -> Tensor:
    """(N, T), true on the frames past each utterance's end."""
    return torch.arange(num_frames, device=lengths.device) >= lengths.unsqueeze(1)
