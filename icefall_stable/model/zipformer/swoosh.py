"""The Zipformer's activation. In training only its input is kept for the backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import can_rewrite, can_run_natively
from icefall_stable.model.zipformer import native

_SLOPE = 0.08


@dataclass(frozen=True)
class Swoosh:
    """softplus(x - shift) - 0.08 x - offset."""

    shift: float
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        return _Lean.apply(self, x, None, None, None) if can_rewrite(x) else self.plain(x)

    def then_linear(self, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None = None) -> Tensor:
        """The activation, a dropout mask (N, 1, C) and a linear layer."""
        if can_rewrite(x):
            return _Lean.apply(self, x, mask, weight, bias)
        x = self.plain(x)
        return F.linear(x if mask is None else x * mask, weight, bias)

    def plain(self, x: Tensor) -> Tensor:
        return F.softplus(x - self.shift) - _SLOPE * x - self.offset

    def from_shifted(self, x: Tensor, shifted: Tensor, mask: Tensor | None) -> Tensor:
        """In x's own type, where autocast would make three float32 copies of the widest tensors in the model."""
        with torch.autocast(x.device.type, enabled=False):
            y = F.softplus(shifted).sub_(x, alpha=_SLOPE).sub_(self.offset)
        return y if mask is None else y.mul_(mask)


SWOOSH_L = Swoosh(4.0, 0.035)
SWOOSH_R = Swoosh(1.0, 0.313261687)


class _Lean(torch.autograd.Function):
    """Swoosh, and optionally a mask and a linear layer, whose input the backward pass computes again."""

    @staticmethod
    def forward(
        ctx: Any, swoosh: Swoosh, x: Tensor, mask: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        ctx.swoosh, ctx.native = swoosh, can_run_natively(x)
        if ctx.native:
            x = x.contiguous()
            y = native.swoosh(x, mask, swoosh.shift, swoosh.offset)
        else:
            y = swoosh.from_shifted(x, x - swoosh.shift, mask)
        weight = None if weight is None else weight.to(x.dtype)
        ctx.save_for_backward(x, mask, weight)
        return y if weight is None else F.linear(y, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, mask, weight), swoosh = ctx.saved_tensors, ctx.swoosh
        rows = None if weight is None else grad.reshape(-1, len(weight)).to(x.dtype)
        y_grad = grad if rows is None else (rows @ weight).view(x.shape)
        learns = rows is not None and any(ctx.needs_input_grad[3:])
        if ctx.native:
            x_grad, y = native.swoosh_backward(x, mask, swoosh.shift, swoosh.offset, y_grad.contiguous(), learns)
        else:
            shifted = x - swoosh.shift
            y = swoosh.from_shifted(x, shifted, mask) if learns else None
            x_grad = shifted.sigmoid_().sub_(_SLOPE).mul_(y_grad)
            x_grad = x_grad if mask is None else x_grad.mul_(mask)
        if rows is None or y is None:
            return None, x_grad, None, None, None
        return None, x_grad, None, rows.T @ y.reshape(len(rows), -1), rows.sum(0)
