"""A step of a float32 residual stream and the LayerNorm after it, in one pass on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import run_on_gpu


def add_and_norm(
    x: Tensor, branch: Tensor | None, norm: nn.LayerNorm, dtype: torch.dtype, weight: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`x + weight * branch`, and its norm in `dtype`, which is the branch's or float32. All are contiguous."""
    return _AddAndNorm.apply(x, branch, norm.weight, norm.bias, norm.eps, weight, dtype)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, gain: Tensor, shift: Tensor, eps: float, weight: float, dtype: Any
    ) -> tuple[Tensor, Tensor]:
        total, y, width = x if branch is None else torch.empty_like(x), torch.empty_like(x, dtype=dtype), x.size(-1)
        rows, like = x.numel() // width, y if branch is None else branch
        statistics = x.new_empty(2 * rows)
        tensors = x, gain, shift, branch, total, statistics
        run_on_gpu("residual_norm_forward", like, rows, width, weight, float(eps), *tensors, dtype == torch.float32, y)
        ctx.save_for_backward(total, statistics, gain)
        ctx.weight, ctx.dtype = weight, like.dtype
        ctx.set_materialize_grads(False)
        return total, y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_total: Tensor | None, of_y: Tensor) -> tuple[Tensor | None, ...]:
        (total, statistics, gain), needs, of_y = ctx.saved_tensors, ctx.needs_input_grad, of_y.contiguous()
        of_x, of_branch = torch.empty_like(total), torch.empty_like(total, dtype=ctx.dtype) if needs[1] else None
        width, like = total.size(-1), of_y if of_branch is None else of_branch
        shared = total.numel() // width, width, total, statistics, of_y.dtype == torch.float32, of_y
        of_total = of_total if of_total is None else of_total.contiguous()
        run_on_gpu("residual_norm_backward", like, *shared, ctx.weight, gain, of_total, of_x, of_branch)
        of_gain = of_shift = None
        if needs[2] or needs[3]:
            run_on_gpu("residual_norm_sums", like, *shared, sums := total.new_empty(2, width))
            of_gain, of_shift = sums.unbind()
        return of_x, of_branch, of_gain, of_shift, None, None, None
