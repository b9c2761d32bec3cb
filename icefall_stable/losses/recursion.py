"""The sum over a lattice's paths, as a differentiable function of its arcs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.inputs import Lattices, as_floats, check_arcs, check_delay_penalty, check_shape
from icefall_stable.losses.kernels.layout import Output, penalize_delay
from icefall_stable.losses.kernels.reference import Kernels


def sweep(px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, output: Output) -> tuple[Tensor, ...]:
    return lattices.kernels.lattice(px, py, begin, lattices.boundary, lattices.S, lattices.regular, output)


class _LogSumOfPaths(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, output: Output, sign: float
    ) -> Any:
        total, px_grad, py_grad = sweep(px.detach(), py.detach(), begin, lattices, output)
        ctx.kernels, ctx.sign = lattices.kernels, sign
        ctx.save_for_backward(px_grad, py_grad)
        ctx.mark_non_differentiable(px_grad, py_grad)
        ctx.set_materialize_grads(False)
        return torch.mul(total, sign, out=py.new_empty(total.shape)), px_grad, py_grad

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, total_grad: Tensor | None, *_: None) -> Any:
        if total_grad is None:
            return (None,) * 6
        return *(ctx.kernels.weigh(x, total_grad, ctx.sign) for x in ctx.saved_tensors), None, None, None, None


def log_sum_of_paths(
    px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, occupancy: bool, sign: float = 1.0
) -> tuple[Tensor, Tensor, Tensor]:
    """`sign` times the total (B,), and the arcs' occupancies, which mean nothing unless asked for."""
    occupancy = occupancy or (torch.is_grad_enabled() and (px.requires_grad or py.requires_grad))
    return _LogSumOfPaths.apply(px, py, begin, lattices, Output.OCCUPANCY if occupancy else Output.TOTAL, sign)


def lattice_losses(
    px: Tensor, py: Tensor, begin: Tensor | None, lattices: Lattices, delay_penalty: float, occupancy: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Each utterance's loss (B,), with `log_sum_of_paths`'s occupancies."""
    px = penalize_delay(px, lattices.boundary, check_delay_penalty(delay_penalty))
    losses, px_grad, py_grad = log_sum_of_paths(px, py, begin, lattices, occupancy, sign=-1.0)
    if any(span.t0 == span.t1 for span in lattices.spans):  # without frames there is no path, even without tokens
        losses = losses.masked_fill(lattices.boundary[:, 1] == lattices.boundary[:, 3], math.inf)
    return losses, px_grad, py_grad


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


class _Contribution(torch.autograd.Function):
    """`value` (B,), as a function of one term's arcs whose derivatives are the occupancies."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, value: Tensor, px: Tensor, py: Tensor, *occupancies: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(*occupancies)
        return value.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, *(ctx.kernels.weigh(occupancy, grad) for occupancy in ctx.saved_tensors), None, None


def joint_mutual_information_recursion(
    px: Sequence[Tensor], py: Sequence[Tensor], boundary: Tensor | None = None
) -> Tensor:
    """`mutual_information_recursion(sum(px), sum(py), boundary)`, split into (len(px), B) by the term it comes from.

    Row n > 0 is term n's expected score over the paths. Row 0 is the rest: its own term's, plus the paths' entropy, so
    put the main term first. Each row's gradient goes to its own term alone, and is the occupancies. So the sum of the
    rows has the true gradient, and a weight on a row scales that term's.
    """
    if len(px) != len(py) or len(px) == 0:
        raise ValueError(f"px and py must hold the same number of terms, at least one, not {len(px)} and {len(py)}")
    named = {f"{name}[{n}]": term for name, terms in (("px", px), ("py", py)) for n, term in enumerate(terms)}
    for name, term in named.items():
        shape, first = check_shape(name, term, B=None, S=None, T=None), named[name[:2] + "[0]"].shape
        if shape != first:
            raise ValueError(f"{name} must have the first term's shape {tuple(first)}, not {tuple(shape)}")
    floats = as_floats(**named)
    px, py = floats[: len(px)], floats[len(px) :]

    with torch.no_grad():
        px_sum, py_sum, lattices = check_arcs(boundary, px=sum(px[1:], px[0]), py=sum(py[1:], py[0]))
        total, px_grad, py_grad = sweep(px_sum, py_sum, None, lattices, Output.OCCUPANCY)
        rest = [_expectation(x, px_grad) + _expectation(y, py_grad) for x, y in zip(px[1:], py[1:], strict=True)]
        values = [total.to(py_sum.dtype) - sum(rest), *rest]
    terms = zip(values, px, py, strict=True)
    return torch.stack([_Contribution.apply(lattices.kernels, *term, px_grad, py_grad) for term in terms])


def _expectation(arcs: Tensor, occupancy: Tensor) -> Tensor:
    """(B,). An arc that no path uses may be -inf or padding, and counts as 0."""
    return (arcs * occupancy).masked_fill_(occupancy == 0, 0.0).sum((1, 2))
