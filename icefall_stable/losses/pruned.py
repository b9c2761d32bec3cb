"""Losses from a joiner's logits, over the whole lattice or over a band of it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from icefall_stable.losses.inputs import (
    Lattices,
    as_floats,
    as_indices,
    check_band,
    check_lattices,
    check_shape,
    reduce_losses,
    without_autocast,
)
from icefall_stable.losses.kernels.layout import NEVER, PADDING, constrain, from_band, real_frames, take
from icefall_stable.losses.recursion import lattice_losses


class _RowArcs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, tokens: Tensor, lattices: Lattices) -> Any:
        token_arcs, blank_arcs, normalizer = lattices.kernels.row_arcs(logits, tokens, lattices.blank)
        ctx.lattices = lattices
        ctx.save_for_backward(logits, normalizer, tokens)
        return token_arcs, blank_arcs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, token_grad: Tensor, blank_grad: Tensor) -> Any:
        logits, normalizer, tokens = ctx.saved_tensors
        kernels, blank = ctx.lattices.kernels, ctx.lattices.blank
        logits_grad = kernels.empty(logits.shape, logits)
        kernels.row_arcs_grad(logits, normalizer, None, tokens, blank, token_grad, blank_grad, logits_grad)
        return logits_grad, None, None


def row_arcs(logits: Tensor, tokens: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
    """log_softmax(logits (..., V)) at `tokens` (...) and at blank, without ever storing it."""
    token_arcs, blank_arcs = _RowArcs.apply(logits.flatten(0, -2).contiguous(), tokens.flatten(), lattices)
    return token_arcs.view(tokens.shape), blank_arcs.view(tokens.shape)


def _band_arcs(logits: Tensor, begin: Tensor, lattices: Lattices, hat: bool = False) -> tuple[Tensor, Tensor]:
    """px and py of the band whose logits are (B, T, R, V)."""
    (logits,) = as_floats(logits=logits)
    positions = begin[:, :, None] + torch.arange(logits.shape[2], device=begin.device)
    tokens = take(lattices.tokens, 1, positions.flatten(1), PADDING).view(positions.shape)
    tokens = tokens.masked_fill(~real_frames(lattices.boundary, lattices.T)[:, :, None], PADDING)
    px, py = (_hat_arcs if hat else row_arcs)(logits, tokens, lattices)
    px, py = px.transpose(1, 2), py.transpose(1, 2)
    return constrain(px, py, lattices.rnnt_type), py


def _hat_arcs(logits: Tensor, tokens: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor]:
    """The hybrid autoregressive transducer: a sigmoid decides on blank, then a softmax on one of the other tokens."""
    is_blank = torch.arange(logits.shape[3], device=logits.device) == lattices.blank
    which_token, _ = row_arcs(logits.masked_fill(is_blank, NEVER), tokens, lattices)
    # A sigmoid is a softmax over two logits, one of them 0.
    choice = logits.new_zeros(*tokens.shape, lattices.blank + 2)
    choice[..., : lattices.blank], choice[..., lattices.blank] = NEVER, logits[..., lattices.blank]
    any_token, blank = row_arcs(choice, tokens.masked_fill(tokens >= 0, lattices.blank + 1), lattices)
    return any_token + which_token, blank


def _check_joint(logits: Tensor, symbols: Tensor, blank: int, boundary: Tensor | None, rnnt_type: str) -> Any:
    """The whole lattice, as a band that starts at 0 and has every position."""
    B, S = check_shape("symbols", symbols, B=None, S=None)
    _, T, _, V = check_shape("logits", logits, B=B, T=None, S1=S + 1, V=None)
    lattices = check_lattices((B, S, T), logits.device, boundary, rnnt_type, symbols=symbols, blank=blank, vocab_size=V)
    return lattices.boundary.new_zeros(B, T), lattices


def _check_pruned(logits: Tensor, symbols: Tensor, ranges: Tensor, **rest: Any) -> tuple[Tensor, Lattices]:
    B, T, R, V = check_shape("logits", logits, B=None, T=None, s_range=None, V=None)
    return check_band(ranges, (B, T, R), logits.device, symbols, vocab_size=V, **rest)


def _whole_lattice(logits: Tensor, begin: Tensor, lattices: Lattices, hat: bool = False) -> tuple[Tensor, Tensor]:
    arcs = _band_arcs(logits, begin, lattices, hat)
    px, py = from_band(*arcs, begin, lattices.boundary, lattices.S, lattices.regular)
    return px, py


@without_autocast
def get_rnnt_logprobs_joint(
    logits: Tensor, symbols: Tensor, termination_symbol: int, rnnt_type: str = "regular", boundary: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The arcs (px, py) of `rnnt_loss`, with -inf outside the boundary."""
    return _whole_lattice(logits, *_check_joint(logits, symbols, termination_symbol, boundary, rnnt_type))


@without_autocast
def rnnt_loss(
    logits: Tensor,
    symbols: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
) -> Tensor:
    """The unpruned transducer loss of `logits` (B, T, S + 1, V). The other arguments are `rnnt_loss_smoothed`'s."""
    begin, lattices = _check_joint(logits, symbols, termination_symbol, boundary, rnnt_type)
    losses = lattice_losses(*_band_arcs(logits, begin, lattices), begin, lattices, delay_penalty)[0]
    return reduce_losses(losses, reduction)


@without_autocast
def get_rnnt_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """The arcs (px, py) of `rnnt_loss_pruned` over the whole lattice, with -inf outside the band and the boundary."""
    checked = _check_pruned(logits, symbols, ranges, blank=termination_symbol, boundary=boundary, rnnt_type=rnnt_type)
    return _whole_lattice(logits, *checked)


@without_autocast
def get_hat_logprobs_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None,
    rnnt_type: str = "regular",
) -> tuple[Tensor, Tensor]:
    """As `get_rnnt_logprobs_pruned`, for `rnnt_loss_pruned` with `use_hat_loss`."""
    checked = _check_pruned(logits, symbols, ranges, blank=termination_symbol, boundary=boundary, rnnt_type=rnnt_type)
    return _whole_lattice(logits, *checked, hat=True)


@without_autocast
def rnnt_loss_pruned(
    logits: Tensor,
    symbols: Tensor,
    ranges: Tensor,
    termination_symbol: int,
    boundary: Tensor | None = None,
    rnnt_type: str = "regular",
    delay_penalty: float = 0.0,
    reduction: str | None = "mean",
    use_hat_loss: bool = False,
) -> Tensor:
    """The transducer loss over the paths that stay inside a band.

    Args:
        logits: (B, T, R, V), the joiner's output at the band's nodes.
        ranges: (B, T, R), the consecutive positions of those nodes, as from `get_rnnt_prune_ranges`.
        use_hat_loss: take blank's probability from a sigmoid of its logit, and the tokens' from a softmax of theirs.

    The other arguments are `rnnt_loss_smoothed`'s.
    """
    begin, lattices = _check_pruned(
        logits, symbols, ranges, blank=termination_symbol, boundary=boundary, rnnt_type=rnnt_type
    )
    losses = lattice_losses(*_band_arcs(logits, begin, lattices, use_hat_loss), begin, lattices, delay_penalty)[0]
    return reduce_losses(losses, reduction)


def do_rnnt_pruning(am: Tensor, lm: Tensor, ranges: Tensor) -> tuple[Tensor, Tensor]:
    """The joiner's inputs at the band's nodes: am (B, T, C) and lm (B, S + 1, C), each as (B, T, R, C)."""
    B, T, _ = check_shape("am", am, B=None, T=None, C=None)
    _, positions, width = check_shape("lm", lm, B=B, S1=None, C=None)
    R = check_shape("ranges", ranges, B=B, T=T, s_range=None)[2]
    ranges = as_indices("ranges", ranges, ranges.device)
    if ((ranges < 0) | (ranges >= positions)).any():
        raise ValueError(f"ranges must hold positions from 0 to {positions - 1}")
    rows = as_indices("ranges", ranges, lm.device) + positions * torch.arange(B, device=lm.device)[:, None, None]
    return am[:, :, None].expand(-1, -1, R, -1), lm.flatten(0, 1).index_select(0, rows.flatten()).view(B, T, R, width)
