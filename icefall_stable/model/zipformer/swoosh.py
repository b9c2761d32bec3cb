"""The Zipformer's activation. In training only its input is kept for the backward pass."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import can_rewrite, can_run_natively, column_sums
from icefall_stable.model.zipformer import gpu, native
from icefall_stable.model.zipformer.pieces import piece
from icefall_stable.model.zipformer.tape import Tape

_SLOPE = 0.08


@dataclass(frozen=True)
class Swoosh:
    """softplus(x - shift) - 0.08 x - offset."""

    shift: float
    offset: float

    def __call__(self, x: Tensor) -> Tensor:
        return _Lean.apply(self, x, None, None, None) if can_rewrite(x) else self.plain(x)

    def then_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None = None) -> Tensor:
        """The activation, a dropout mask (N, 1, C) and a linear layer."""
        if can_rewrite(x):
            return _Lean.apply(self, x, mask, weight, bias)
        x = self.plain(x)
        return F.linear(x if mask is None else x * mask, weight, bias)

    def record(
        self, tape: Tape, x: Tensor, layer: nn.Linear, mask: Tensor | None = None, x_bias: Tensor | None = None
    ) -> Tensor:
        """`then_linear`. x's gradient is summed for `x_bias`."""
        weight, width = tape.cast(layer.weight), x.size(1)
        inputs = tape.rows, width, tape.frames, self.shift, self.offset, x, mask

        def back(grad: Tensor) -> Tensor:
            x_grad, again = torch.mm(grad, weight), tape.matrix(width)
            sums = None if x_bias is None else tape.sums(x_bias)
            tape.run("zipformer_swoosh_gradient", *inputs, x_grad, x_grad, again, tape.spare, sums)
            tape.learn(layer, grad, again)
            return x_grad

        tape.note(back)
        y = tape.matrix(width)
        tape.run("zipformer_swoosh", *inputs, y)
        return F.linear(y, weight, tape.cast(layer.bias))

    def plain(self, x: Tensor) -> Tensor:
        return F.softplus(x - self.shift) - _SLOPE * x - self.offset


SWOOSH_L = Swoosh(4.0, 0.035)
SWOOSH_R = Swoosh(1.0, 0.313261687)


def _value(x: Tensor, mask: Tensor | None, shift: float, offset: float) -> Tensor:
    return _from_shifted(x, x - shift, mask, offset)


def _from_shifted(x: Tensor, shifted: Tensor, mask: Tensor | None, offset: float) -> Tensor:
    y = F.softplus(shifted).sub_(x, alpha=_SLOPE).sub_(offset)
    return y if mask is None else y.mul_(mask)


def _gradient(
    x: Tensor, mask: Tensor | None, shift: float, offset: float, grad: Tensor, with_output: bool
) -> tuple[Tensor, Tensor | None]:
    """x's gradient, and `with_output` the value again."""
    shifted = x - shift
    y = _from_shifted(x, shifted, mask, offset) if with_output else None
    x_grad = shifted.sigmoid_().sub_(_SLOPE).mul_(grad)
    return x_grad if mask is None else x_grad.mul_(mask), y


class _Lean(torch.autograd.Function):
    """Swoosh, and optionally a mask and a linear layer, whose input the backward pass computes again."""

    @staticmethod
    def forward(
        ctx: Any, swoosh: Swoosh, x: Tensor, mask: Tensor | None, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        kernels = native if can_run_natively(x) else gpu if gpu.suits(x, mask) else None
        value, ctx.gradient = (
            (kernels.swoosh, kernels.swoosh_backward) if kernels else (piece(_value), piece(_gradient))
        )
        x, ctx.sums_on_gpu = x.detach().contiguous(), kernels is gpu and bias is not None and gpu.suits(bias)
        ctx.constants = swoosh.shift, swoosh.offset
        # Autocast would make three float32 copies of the widest tensors in the model.
        with torch.autocast(x.device.type, enabled=False):
            y = value(x, mask, *ctx.constants)
        weight = None if weight is None else weight.to(x.dtype)
        ctx.save_for_backward(x, mask, weight)
        return y if weight is None else F.linear(y, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, weight = ctx.saved_tensors
        rows = None if weight is None else grad.reshape(-1, len(weight)).to(x.dtype)
        y_grad = grad if rows is None else (rows @ weight).view(x.shape)
        learns = rows is not None and any(ctx.needs_input_grad[3:])
        x_grad, y = ctx.gradient(x, mask, *ctx.constants, y_grad.contiguous(), learns)
        if rows is None or y is None:
            return None, x_grad, None, None, None
        bias_grad = column_sums(rows.contiguous()) if ctx.sums_on_gpu else rows.sum(0)
        return None, x_grad, None, rows.T @ y.reshape(len(rows), -1), bias_grad
