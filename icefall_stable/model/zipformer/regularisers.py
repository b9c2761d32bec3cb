"""Changes to the gradient that keep activations and parameters in range. All are the identity going forward.

Each takes `count`, the clock of the schedules, which is None outside training. Whether one acts is drawn on the host,
and what it does is decided on the device. None keeps state, so a step depends only on its seed.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from icefall_stable.model.fast_paths import can_run_natively
from icefall_stable.model.zipformer import gpu, native


class Schedule:
    """Piecewise linear through (count, value) points, and constant outside them."""

    def __init__(self, *points: tuple[float, float]) -> None:
        self.points = points

    def at(self, count: float) -> float:
        for (start, first), (end, last) in pairwise(self.points):
            if count < end:
                return first + (last - first) * max(0.0, count - start) / (end - start)
        return self.points[-1][1]


def ramp(first: float, last: float, end: float = 20000) -> Schedule:
    return Schedule((0, first), (end, last))


Value = float | Schedule


def value_at(value: Value, count: float) -> float:
    return value.at(count) if isinstance(value, Schedule) else value


def happens(probability: Value, count: float | None) -> bool:
    return count is not None and random.random() < value_at(probability, count)


class _ChangeGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.change = change
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.change(*ctx.saved_tensors, grad).to(grad.dtype), None


def _changing_gradient(x: Tensor, change: Callable[..., Tensor], **settings: Any) -> Tensor:
    """`x`, whose gradient g becomes change(x, g, **settings)."""
    return _ChangeGradient.apply(x, partial(change, **settings)) if x.requires_grad else x


def _in_place(kernel: Callable[..., None], x: Tensor, grad: Tensor, **settings: Any) -> Tensor:
    """A copy of `grad` as a CUDA kernel changes it. Autograd may have given the original to others too."""
    changed, width = grad.clone(memory_format=torch.contiguous_format), x.size(-1)
    kernel(x.contiguous().view(-1, width), changed.view(-1, width), **settings)
    return changed


def _excess(x: Tensor, limits: tuple[float, float]) -> Tensor:
    return x - x.clamp(*limits)


@dataclass(frozen=True)
class Balancer:
    """Limits on each channel's share of positive values and on its mean magnitude. Channels are the last axis."""

    positive: tuple[Value, Value]
    magnitude: tuple[Value, Value]
    probability: Value = ramp(0.5, 0.125, 8000)  # noqa: RUF009
    strength: float = 0.04

    def __call__(self, x: Tensor, count: float | None) -> Tensor:
        if not (settings := self.draw(count)):
            return x
        return _changing_gradient(x, partial(_in_place, gpu.balance) if gpu.suits(x) else _balance, **settings)

    def draw(self, count: float | None) -> dict[str, Any] | None:
        """Its settings, if it acts this time."""
        if count is None or not happens(self.probability, count):
            return None
        # Both are turned into limits on moments, as if the values were Gaussian.
        shares = [value_at(share, count) for share in self.positive]
        ratio = tuple(0.8139535143 / 2 * math.log((2 * p + 1e-10) / (2 - 2 * p + 1e-10)) for p in shares)
        rms = tuple(math.sqrt(math.pi / 2) * value_at(magnitude, count) for magnitude in self.magnitude)
        return {"ratio_limits": ratio, "rms_limits": rms, "strength": self.strength}


def _balance(
    x: Tensor, grad: Tensor, ratio_limits: tuple[float, float], rms_limits: tuple[float, float], strength: float
) -> Tensor:
    """g + strength |g| h / rms(h), where h is the gradient of the violations of mean / std and of log rms.

    With a and b the signs of the two violations and z = (x - mean) / std, h is proportional to
    (a + b mean std / rms²) + (b std² / rms² - a mean / std) z, so its RMS needs no second pass over x.
    """
    if on_kernels := can_run_natively(x):
        x = x.contiguous()
        variance, mean = native.column_moments(x)
    else:
        x = x.float()
        variance, mean = torch.var_mean(x, tuple(range(x.dim() - 1)), unbiased=False)
    true_std = variance.sqrt()
    std = true_std.clamp(min=1e-10)
    ratio, rms = mean / std, torch.hypot(mean, std)
    skewed, pull = _excess(ratio, ratio_limits).sign(), _excess(rms, rms_limits).sign() * std / rms.square()
    offset, slope = torch.addcmul(skewed, pull, mean), pull - skewed * ratio / std
    scale = strength / torch.hypot(offset, slope * true_std).clamp(min=1e-20)
    if on_kernels:
        return native.balance(x, grad, mean, offset * scale, slope * scale)
    return torch.addcmul(grad, grad.abs(), torch.addcmul(offset * scale, x - mean, slope * scale))


@dataclass(frozen=True)
class Whiten:
    """A limit on how unevenly the variance is spread over directions, in each group of channels.

    icefall looks less often at a module that was last found within its limit. That needs the result on the host, and
    state that no checkpoint holds, so here every module is looked at as often as one that is over its limit.
    """

    limit: Value
    strength: float = 0.01
    probability: float = 0.25

    def __call__(self, x: Tensor, count: float | None, groups: int = 1) -> Tensor:
        if not (settings := self.draw(count, groups)):
            return x
        return _changing_gradient(x, partial(_in_place, gpu.whiten) if gpu.suits(x) else _whiten, **settings)

    def draw(self, count: float | None, groups: int) -> dict[str, Any] | None:
        """Its settings, if it acts this time."""
        if count is None or not happens(self.probability, count):
            return None
        return {"groups": groups, "limit": value_at(self.limit, count), "strength": self.strength}


_NORM = 32.0  # rows scaled to this total norm keep both products below within float16's range


def whitening_metric(x: Tensor, groups: int) -> tuple[Tensor, Tensor, Tensor]:
    """channels * sum |C|² / (sum trace C)², which is 1 for white features; the centred rows X; and each C = XᵀX."""
    rows = x.reshape(-1, x.size(-1))
    rows = rows - rows.mean(0, dtype=torch.float32)
    rows = rows.mul_(_NORM / _norm(rows).clamp(min=1e-20)).to(x.dtype)
    rows = rows.unflatten(1, (groups, -1)).transpose(0, 1)
    covariance = (rows.mT @ rows).float()
    return covariance.square().sum() * (x.size(-1) / _NORM**4), rows, covariance


def _whiten(x: Tensor, grad: Tensor, groups: int, limit: float, strength: float) -> Tensor:
    """g + strength |g| h / |h| over the limit. The metric's gradient h is proportional to X (C - |C|² / trace C)."""
    metric, rows, covariance = whitening_metric(x, groups)
    if x.is_cpu and metric < limit:  # elsewhere, asking would wait for the device
        return grad
    covariance.diagonal(dim1=1, dim2=2).sub_(metric, alpha=_NORM**2 / x.size(-1))
    direction = (rows @ covariance.to(rows.dtype)).transpose(0, 1).reshape(x.shape)
    scale = (metric >= limit) * _norm(grad) / _norm(direction).clamp(min=1e-20)
    return torch.addcmul(grad, direction.float(), scale, value=strength)


def _norm(x: Tensor) -> Tensor:
    """On the CPU row by row, as one long sum in float32 loses digits there."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(x, dim=-1) if x.is_cpu else x, dtype=torch.float32)


def keep_within(parameter: Tensor, low: Value, high: Value, count: float | None) -> Tensor:
    """Mostly reverses the gradient of elements that it would push further out of range."""
    limits = draw_limits(low, high, count)
    return _changing_gradient(parameter, _turn_back, limits=limits) if limits else parameter


def draw_limits(low: Value, high: Value, count: float | None) -> tuple[float, float] | None:
    """Those of `keep_within`, if it acts this time."""
    return None if count is None or not happens(0.6, count) else (value_at(low, count), value_at(high, count))


def _turn_back(x: Tensor, grad: Tensor, limits: tuple[float, float]) -> Tensor:
    return torch.where(_excess(x, limits) * grad < 0, -grad, grad)


def penalise_beyond(x: Tensor, limit: float, penalty: float) -> Tensor:
    """The gradient of penalty * (|x| - limit), where that is positive."""
    return _changing_gradient(x, lambda x, grad: grad.add(_excess(x, (-limit, limit)).sign_(), alpha=penalty))


def scale_gradient(x: Tensor, factor: float, count: float | None) -> Tensor:
    return x if count is None else _changing_gradient(x, lambda _, grad: grad * factor)
