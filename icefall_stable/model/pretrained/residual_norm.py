"""A step of a float32 residual stream and the LayerNorm after it, in one pass on a GPU."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import aligned, run_on_gpu

_EXACT_ROWS = 512
_ROW_STEP = 128


def rounded_rows(rows: int) -> int:
    """cuBLAS chooses, and often loads, a kernel for each new shape. Its tiles leave these spare rows nearly free."""
    return rows if rows <= _EXACT_ROWS else rows + -rows % max(_ROW_STEP, 1 << max(0, rows.bit_length() - 6))


def add_and_norm(
    x: Tensor, branch: Tensor | None, norm: nn.LayerNorm, dtype: torch.dtype, weight: float = 1.0, rows: int = 0
) -> tuple[Tensor, Tensor]:
    """`x + weight * branch` (R, D), and its norm in `dtype`, which is the branch's or float32. All are contiguous.

    Zeros fill the norm up to `rows`. The branch may have such spare rows too, and their gradient is 0.
    """
    return _AddAndNorm.apply(x, branch, norm.weight, norm.bias, (float(norm.eps), weight, dtype, rows))


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, branch: Tensor | None, gain: Tensor, shift: Tensor, options: Any
    ) -> tuple[Tensor, Tensor]:
        (eps, weight, dtype, all_rows), (rows, width) = options, x.shape
        total, y = x if branch is None else torch.empty_like(x), x.new_empty(all_rows or rows, width, dtype=dtype)
        like, statistics = y if branch is None else branch, x.new_empty(2 * rows)
        tensors = x, gain, shift, branch, total, statistics, dtype == torch.float32, y
        run_on_gpu("residual_norm_forward", like, all_rows or rows, rows, width, weight, eps, *tensors)
        ctx.save_for_backward(total, statistics, gain)
        ctx.branch = weight, like.shape, like.dtype
        ctx.set_materialize_grads(False)
        return total, y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_total: Tensor | None, of_y: Tensor) -> tuple[Tensor | None, ...]:
        (total, statistics, gain), needs, of_y = ctx.saved_tensors, ctx.needs_input_grad, aligned(of_y)
        (weight, shape, dtype), (rows, width) = ctx.branch, total.shape
        of_x, of_branch = torch.empty_like(total), total.new_empty(shape, dtype=dtype) if needs[1] else None
        like, all_rows = (of_y, rows) if of_branch is None else (of_branch, shape[0])
        shared = rows, width, total, statistics, of_y.dtype == torch.float32, of_y
        of_total = of_total if of_total is None else aligned(of_total)
        run_on_gpu("residual_norm_backward", like, all_rows, *shared, weight, gain, of_total, of_x, of_branch)
        of_gain = of_shift = None
        if needs[2] or needs[3]:
            run_on_gpu("residual_norm_sums", like, *shared, sums := total.new_empty(2, width))
            of_gain, of_shift = sums.unbind()
        return of_x, of_branch, of_gain, of_shift, None
