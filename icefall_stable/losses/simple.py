"""Losses of the simple joiner, am[t] + lm[s], which is cheap enough to cover the whole lattice."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.inputs import (
    Lattices,
    check_lattices,
    check_shape,
    reduce_losses,
    wide_dtype,
    without_autocast,
)
from icefall_stable.losses.kernels.layout import HALF_DTYPES, PADDING, constrain
from icefall_stable.losses.kernels.reference import SimpleJoiner
from icefall_stable.losses.recursion import lattice_losses

LEAST_SCALE = 1e-20  # stands for 0, which would turn an impossible arc's -inf into NaN


class _SmoothedArcs(torch.autograd.Function):
    """lm comes twice, once for each term of its gradient."""

    @staticmethod
    def forward(ctx: Any, am: Tensor, lm: Tensor, _: Tensor, lattices: Lattices, scale: float, lm_scale: float) -> Any:
        ctx.kernels, ctx.lm_scale, am, lm = lattices.kernels, lm_scale, am.contiguous(), lm.contiguous()
        ctx.settings = (lattices.tokens, lattices.boundary, lattices.blank, lattices.regular, scale)
        px, py, *saved = ctx.kernels.smoothed_arcs(SimpleJoiner(am, lm, *ctx.settings), lm_scale)
        ctx.save_for_backward(am, lm, *saved)
        return px, py

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, px_grad: Tensor, py_grad: Tensor) -> Any:
        am, lm, *saved = ctx.saved_tensors
        joiner = SimpleJoiner(am, lm, *ctx.settings)
        return *ctx.kernels.smoothed_arcs_grad(joiner, ctx.lm_scale, saved, px_grad, py_grad), None, None, None


def check_simple(
    lm: Tensor, am: Tensor, symbols: Tensor, blank: int, boundary: Tensor | None, rnnt_type: str, prefix: str = ""
) -> tuple[Tensor, Tensor, Lattices]:
    """Return lm and am in a dtype that the kernels read, and the batch. Errors put `prefix` before their names."""
    B, T, V = check_shape(prefix + "am", am, B=None, T=None, V=None)
    S = check_shape("symbols", symbols, B=B, S=None)[1]
    check_shape(prefix + "lm", lm, B=B, S1=S + 1, V=V)
    dtype = wide_dtype(**{prefix + "am": am, prefix + "lm": lm})
    lattices = check_lattices((B, S, T), am.device, boundary, rnnt_type, symbols=symbols, blank=blank, vocab_size=V)
    if lattices.kernels.reads_half and am.dtype == lm.dtype and am.dtype in HALF_DTYPES:
        return lm, am, lattices
    return lm.to(dtype), am.to(dtype), lattices


@without_autocast
def smoothed_arcs(
    lm: Tensor, am: Tensor, lattices: Lattices, lm_only_scale: float, am_only_scale: float
) -> tuple[Tensor, Tensor]:
    """(1 - l - a) log_softmax(am[t] + lm[s]) + l log_softmax(lm[s]) + a log_softmax(am[t] + log unigram)"""
    if not (lm_only_scale >= 0 and am_only_scale >= 0 and lm_only_scale + am_only_scale <= 1 + 1e-9):
        raise ValueError(
            "lm_only_scale and am_only_scale must not be negative, and must sum to at most 1, "
            f"not {lm_only_scale} and {am_only_scale}"
        )
    if am_only_scale > 0 and am.dtype in HALF_DTYPES:  # each then has several gradients, whose sum is rounded once
        am, lm = am.float(), lm.float()
    am, scale = am.contiguous(), max(1 - lm_only_scale - am_only_scale, LEAST_SCALE)
    px, py = _SmoothedArcs.apply(am, lm, lm, lattices, scale, lm_only_scale)
    if am_only_scale > 0:
        unigram = _log_unigram(lm, lattices).expand_as(lm)
        am_only_px, am_only_py = _SmoothedArcs.apply(am, unigram, unigram, lattices, am_only_scale, 0.0)
        px, py = px + am_only_px, py + am_only_py
    return constrain(px, py, lattices.rnnt_type), py


def _log_unigram(lm: Tensor, lattices: Lattices) -> Tensor:
    """The log-sum (V,) of softmax(lm) over real positions. One that holds NaN spoils only its own utterance."""
    left_out = ((lattices.tokens == PADDING) | ~lm.detach().amax(2).isfinite())[:, :, None]
    log_probs = lm.masked_fill(left_out, 0.0).log_softmax(2).masked_fill(left_out, -math.inf)
    # With a finite floor, the gradient is defined even for a token that no position allows.
    return log_probs.clamp(min=-1e30).flatten(0, 1).logsumexp(0)


def get_rnnt_logprobs_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """The arcs of `rnnt_loss_smoothed`, with -inf outside the boundary.

    px is (B, S, T + 1) for the regular type and (B, S, T) for the others; py is (B, S + 1, T).
    """
    checked = check_simple(lm, am, symbols, termination_symbol, boundary, rnnt_type)
    return smoothed_arcs(*checked, lm_only_scale, am_only_scale)


def get_rnnt_logprobs(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    rnnt_type: str = "regular",
    boundary: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`get_rnnt_logprobs_smoothed` without smoothing."""
    return get_rnnt_logprobs_smoothed(lm, am, symbols, termination_symbol, 0.0, 0.0, boundary, rnnt_type)


def rnnt_loss_smoothed(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    lm_only_scale: float = 0.1,
    am_only_scale: float = 0.1,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Any:
    """The transducer loss of the joiner am[t] + lm[s], mixed with what each side predicts alone.

    Args:
        lm: the decoder's logits (B, S + 1, V).
        am: the encoder's logits (B, T, V).
        symbols: the transcripts (B, S).
        termination_symbol: blank.
        lm_only_scale: the weight of log_softmax(lm[s]).
        am_only_scale: the weight of log_softmax(am[t] + log u), where u is the mean of softmax(lm) over the batch.
        boundary: (B, 4), each row (0, 0, tokens, frames). Whatever lies outside it is ignored. None means no padding.
        rnnt_type: "regular"; "modified", with at most one token per frame; or "constrained", which is modified
            with each token also paying for the blank after it.
        delay_penalty: rewards early tokens by adding delay_penalty * ((frames - 1) / 2 - t) to their arcs.
        reduction: "none", "mean" or "sum" over utterances. One without a path has an infinite loss and no gradient.
        return_grad: return `(loss, (px_grad, py_grad))`, with the occupancies that `get_rnnt_prune_ranges` takes.
    """
    lm, am, lattices = check_simple(lm, am, symbols, termination_symbol, boundary, rnnt_type)
    px, py = smoothed_arcs(lm, am, lattices, lm_only_scale, am_only_scale)
    losses, px_grad, py_grad = lattice_losses(px, py, None, lattices, delay_penalty, return_grad)
    loss = reduce_losses(losses, reduction)
    return (loss, (px_grad, py_grad)) if return_grad else loss


def rnnt_loss_simple(
    lm: Tensor,
    am: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    return_grad: bool = False,
) -> Any:
    """`rnnt_loss_smoothed` without smoothing."""
    rest = (boundary, rnnt_type, delay_penalty, reduction, return_grad)
    return rnnt_loss_smoothed(lm, am, symbols, termination_symbol, 0.0, 0.0, *rest)
