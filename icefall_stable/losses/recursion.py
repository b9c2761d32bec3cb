"""The sum over a lattice's paths, as a differentiable function of its arcs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.inputs import Lattices, check_arcs
from icefall_stable.losses.kernels.layout import Output, negligible
from icefall_stable.losses.kernels.reference import Kernels


def weigh(kernels: Kernels, occupancy: Tensor, weights: Tensor) -> Tensor:
    """occupancy (B, ., .) times weights (B,). A weight of 0 leaves the utterance out, so it gives 0 even for NaN."""
    weights, result = weights[:, None, None], kernels.empty(occupancy.shape, occupancy)
    torch.threshold(occupancy, negligible(occupancy.dtype), 0.0, out=result).mul_(weights)
    if kernels.runs_ahead(weights.device) or not weights.all():
        result.masked_fill_(weights == 0, 0.0)
    return result


def sweep(px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, output: Output) -> tuple[Tensor, ...]:
    return lattices.kernels.lattice(px, py, begin, lattices.boundary, lattices.S, lattices.regular, output)


class _LogSumOfPaths(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, output: Output) -> Any:
        total, px_grad, py_grad = sweep(px.detach(), py.detach(), begin, lattices, output)
        ctx.kernels = lattices.kernels
        ctx.save_for_backward(px_grad, py_grad)
        ctx.mark_non_differentiable(px_grad, py_grad)
        ctx.set_materialize_grads(False)
        return total.to(py.dtype), px_grad, py_grad

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor | None, *_: None) -> Any:
        if total_grad is None:
            return (None,) * 5
        return *(weigh(ctx.kernels, occupancy, total_grad) for occupancy in ctx.saved_tensors), None, None, None


def log_sum_of_paths(
    px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, occupancy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The total (B,), and the arcs' occupancies, which mean nothing unless asked for."""
    occupancy = occupancy or (torch.is_grad_enabled() and (px.requires_grad or py.requires_grad))
    return _LogSumOfPaths.apply(px, py, begin, lattices, Output.OCCUPANCY if occupancy else Output.TOTAL)


def constrain(px: Tensor, py: Tensor, lattices: Lattices) -> Tensor:
    """In the constrained type a token also pays for the blank after it. A band's top row has no such blank."""
    return px[:, : py.shape[1] - 1] + py[:, 1:] if lattices.rnnt_type == "constrained" else px


def penalize_delay(px: Tensor, lattices: Lattices, delay_penalty: float) -> Tensor:
    """Add delay_penalty * ((T_b - 1) / 2 - t) to the token arcs."""
    if not 0 <= delay_penalty < math.inf:
        raise ValueError(f"delay_penalty must be finite and not negative, not {delay_penalty}")
    if delay_penalty == 0:
        return px
    middle = (lattices.boundary[:, 3, None, None].to(px.dtype) - 1) / 2
    return px + delay_penalty * (middle - torch.arange(px.shape[2], device=px.device))


def negate(total: Tensor, lattices: Lattices) -> Tensor:
    """The loss. An utterance without frames has no path, even if it has no tokens either."""
    return (-total).masked_fill(lattices.boundary[:, 1] == lattices.boundary[:, 3], math.inf)


def lattice_losses(
    px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, delay_penalty: float, occupancy: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each utterance's loss (B,), with `log_sum_of_paths`'s occupancies."""
    px = penalize_delay(px, lattices, delay_penalty)
    total, px_grad, py_grad = log_sum_of_paths(px, py, begin, lattices, occupancy)
    return negate(total, lattices), px_grad, py_grad


def mutual_information_recursion(
    px: Tensor, py: Tensor, boundary: Tensor | None = None, return_grad: bool = False
) -> Any:
    """The log-sum (B,) over all paths through a lattice, or -inf where there is none.

    Args:
        px: token arcs. (B, S, T + 1) lead from (s, t) to (s + 1, t); (B, S, T) lead to (s + 1, t + 1).
        py: blank arcs (B, S + 1, T), from (s, t) to (s, t + 1).
        boundary: (B, 4), each row (first token, first frame, end token, end frame). None means the whole lattice.
        return_grad: return `(total, (px_grad, py_grad))`, with the probability that a path uses each arc.
    """
    px, py, lattices = check_arcs(boundary, px=px, py=py)
    total, px_grad, py_grad = log_sum_of_paths(px, py, None, lattices, return_grad)
    return (total, (px_grad, py_grad)) if return_grad else total
