"""DoubleSwish and BasicNorm for a GPU, with derivatives that take half the passes over memory that autograd's do."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class LeanDoubleSwish(torch.autograd.Function):
    """y = x · s with s = sigmoid(x − 1). The derivative is y + s · (1 − y)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        s = (x - 1.0).sigmoid_()
        y = x * s
        ctx.save_for_backward(y, s)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        y, s = ctx.saved_tensors
        return torch.lerp(y, _one(y.dtype, y.device), s).mul_(grad)


class LeanBasicNorm(torch.autograd.Function):
    """y = x · r with r = (mean(x²) + eps)^-½ over D channels, from log(eps).

    With d = Σ dy · y in each frame, dx = r · (dy − y · d / D) and d log(eps) = −eps / 2 · Σ d · r².
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, log_eps: Tensor) -> Tensor:
        eps, norm = log_eps.exp(), torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        r = torch.addcmul(eps, norm, norm, value=1 / x.size(-1)).rsqrt_()
        y = x * r
        ctx.save_for_backward(y, r, eps)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        y, r, eps = ctx.saved_tensors
        x_grad, d = grad * r, (grad * y).sum(dim=-1, keepdim=True).mul_(r)
        return x_grad.addcmul_(y, d, value=-1 / y.size(-1)), d.mul_(r).sum().mul_(eps).mul_(-0.5)


@functools.cache
def _one(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones((), dtype=dtype, device=device)
