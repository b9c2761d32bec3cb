"""The Conformer's small parts: DoubleSwish, BasicNorm, dropout and the activation balancer."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from icefall_stable.model.conformer.functions import NO_DROPOUT, AddDropout, Mask
from icefall_stable.model.conformer.gpu_kernels import GpuDropout, Limits
from icefall_stable.model.fast_paths import suits_gpu_kernels, suits_kernels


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
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # the square of 256 already overflows float16
        return (x * (x.square().mean(dim=-1, keepdim=True) + self.eps.exp()).rsqrt()).to(self.eps.dtype)


class Dropout(nn.Dropout):
    """In our kernels the mask is a hash of one seed and is never stored."""

    def draw(self, row_ids: Tensor | None = None) -> Mask:
        if not self.training or self.p == 0:
            return NO_DROPOUT
        return Mask(float(self.p), int(torch.randint(2**62, ())), row_ids)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.p > 0:
            if suits_kernels(x):
                return AddDropout.apply(x.contiguous(), None, None, self.draw())
            if suits_gpu_kernels(x, x.size(-1)):
                return GpuDropout.apply(x, self.draw())
        return super().forward(x)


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

    def draw_limits(self) -> Limits | None:
        """For the CUDA kernels, if it acts on this call."""
        limits = self.min_positive, self.max_positive, self.MIN_ABS, self.max_abs
        return Limits(*limits, self.FACTOR) if self.draw() else None

    def factors(self, positive: Tensor, magnitude: Tensor) -> Tensor:
        """From p and m, a + b stacked on a - b."""
        low, high = self.min_positive, self.max_positive
        # From 1 where no value is positive, through 0 within the range, to -1 where all are.
        a = F.leaky_relu(positive.clamp(low, high) - positive, low / (1.0 - high) if high < 1.0 else 0.0) / low
        b = (magnitude.clamp(self.MIN_ABS, self.max_abs) - magnitude).sign()
        return self.FACTOR * torch.stack([a + b, a - b])

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        """`padding` broadcasts to `x`, and is true on the frames that do not count."""
        if not (self.training if is_compiling() else self.draw()):
            return x
        axes = [axis for axis in range(x.ndim) if axis != self.channel_dim % x.ndim]
        # A GPU widens 16 bits as it sums them, so it needs no float32 copy.
        values, dtype = x.detach(), torch.promote_types(x.dtype, torch.float32)
        real: Tensor | float = 1.0
        if padding is not None:
            values, real = values.masked_fill(padding, 0.0), (~padding).mean(dtype=dtype).clamp(min=1e-9)
        positive = values > 0
        share, magnitude = (one.mean(axes, True, dtype=dtype) / real for one in (positive, values.abs()))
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
