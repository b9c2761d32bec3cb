"""A pruned loss for models that have no simple joiner, such as Parakeet and Nemotron.

The joiner itself scores the whole lattice, without gradients, and with its softmax over blank and the utterance's own
tokens alone. That sketch costs (S + 1) / V of the whole lattice's product. Its likeliest nodes are the band, and only
they get the whole vocabulary. So frames that paths jump over, or agree on, leave their share to the doubtful ones.

A jump needs both of its ends, so a band of windows could lose every path. This band is a set of nodes, and the first
to go in are those of one whole path of the sketch. An arc is possible in the sketch exactly if it is in the real
lattice, so an utterance that has a path keeps one, whatever the weights are.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.losses import joiner
from icefall_stable.losses.bounds import band_widths
from icefall_stable.losses.durations import Moves, check_moves
from icefall_stable.losses.fused import check_joiner, check_products, loss_at_nodes
from icefall_stable.losses.inputs import (
    HOST,
    Lattices,
    check_lattices,
    check_shape,
    move_together,
    to_device,
    without_autocast,
)
from icefall_stable.losses.joiner import Nodes
from icefall_stable.losses.kernels.layout import NEVER, PADDING, NodeOutput


def _own_tokens(symbols: Tensor, lattices: Lattices) -> tuple[Tensor, Tensor, list[int]]:
    """Each utterance's vocabulary (B, U), with blank first and -1 for padding; `lattices.tokens` in it; its size."""
    vocabularies, indices = [], []
    for row, span in zip(symbols.tolist(), lattices.spans, strict=True):
        index = {token: i for i, token in enumerate(dict.fromkeys([lattices.blank, *row[span.s0 : span.s1]]))}
        vocabularies.append(list(index))
        indices.append([index.get(token, 0) for token in row] + [0])
    sizes = list(map(len, vocabularies))
    U = max(sizes)
    rows = [own + [-1] * (U - len(own)) + row for own, row in zip(vocabularies, indices, strict=True)]
    table = to_device(rows, lattices.tokens.device)
    return table[:, :U], torch.where(lattices.tokens < 0, lattices.tokens, table[:, U:]), sizes


def _blocks(lattices: Lattices, most_nodes: int) -> Iterator[tuple[slice, int, int]]:
    """Runs of utterances, with their frames and positions: up to `most_nodes` nodes with padding, or one utterance."""
    first = frames = positions = 0
    for b, span in enumerate(lattices.spans):
        if b > first and (b + 1 - first) * max(frames, span.t1) * max(positions, span.s1 + 1) > most_nodes:
            yield slice(first, b), frames, positions
            first, frames, positions = b, 0, 0
        frames, positions = max(frames, span.t1), max(positions, span.s1 + 1)
    yield slice(first, len(lattices.spans)), frames, positions


def _own_layer(weight: Tensor, bias: Tensor, vocabularies: Tensor, D: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output layer's rows for the durations and then for `vocabularies` (B, U): (B, J, D + U) and (B, 1, D + U)."""
    durations = torch.arange(len(bias) - D, len(bias), device=bias.device).expand(len(vocabularies), D)
    rows = F.pad(
        torch.cat([durations, vocabularies], dim=1), (0, -(D + vocabularies.shape[1]) % joiner.ROW_MULTIPLE), value=-1
    )
    own_weight = weight[rows.clamp(min=0)].masked_fill_((rows < 0)[:, :, None], 0.0)
    own_bias = bias[rows.clamp(min=0)].masked_fill_(rows < 0, NEVER)
    return own_weight.to(dtype).transpose(1, 2), own_bias.to(dtype)[:, None]


@torch.no_grad()
def _sketch(
    inputs: list[Tensor], symbols: Tensor, lattices: Lattices, D: int, activation: str, dtype: torch.dtype
) -> Tensor:
    """The scores (B, T, S + 1, 2 + D) under each utterance's own vocabulary. The padding is left as it comes."""
    (am, lm, weight, bias), kernels = inputs, lattices.kernels
    (B, T, J), P, device = am.shape, lattices.S + 1, am.device
    scores = kernels.empty((B, T, P, 2 + D), weight)
    if B == 0:
        return scores
    vocabularies, tokens, sizes = _own_tokens(symbols, lattices)
    am_rows, lm_rows = (torch.arange(B * n, device=device).view(B, n) for n in (T, P))
    most_nodes = joiner.chunk_nodes(max(J, D + max(sizes)), dtype, device if kernels.runs_ahead(device) else None)
    buffer = kernels.empty((max(P, min(most_nodes, B * T * P)), J), am, dtype)
    for block, frames, positions in _blocks(lattices, most_nodes):
        own_weight, own_bias = _own_layer(weight, bias, vocabularies[block, : max(sizes[block])], D, dtype)
        for part in joiner.even_slices(0, frames, max(1, most_nodes // (len(own_bias) * positions))):
            out = scores[block, part, :positions]
            am_at, lm_at, token_at = (
                x.expand(out.shape[:3]).flatten()
                for x in (am_rows[block, part, None], lm_rows[block, None, :positions], tokens[block, None, :positions])
            )
            hidden = buffer[: len(am_at)]
            kernels.joiner_hidden(am.flatten(0, 1), lm.flatten(0, 1), am_at, lm_at, hidden, activation)
            logits = torch.baddbmm(own_bias, hidden.unflatten(0, (len(out), -1)), own_weight).flatten(0, 1)
            token_arcs, blank_arcs, _ = kernels.row_arcs(logits[:, D:], token_at, 0)
            out.copy_(torch.cat([token_arcs[:, None], blank_arcs[:, None], logits[:, :D].to(out)], dim=1).view_as(out))
    return scores


def _choose_nodes(priority: Tensor, lattices: Lattices, widths: list[int]) -> Nodes:
    """Each utterance's `widths` nodes a frame, on average, by `priority` (B, T, S + 1). Slots are indices into that.

    A path has at most as many nodes as frames and tokens together, and `band_widths` leaves room for that many.
    """
    (_, T, P), device = priority.shape, priority.device
    spans = zip(widths, lattices.spans, strict=True)
    counts = [min(width, span.s1 - span.s0 + 1) * (span.t1 - span.t0) for width, span in spans]
    starts = [0, *itertools.accumulate(counts)]
    priority, order = priority.flatten(1).sort(dim=1, descending=True, stable=True)

    nodes, first_nodes = torch.arange(starts[-1], device=device), to_device(starts, device)
    b = torch.searchsorted(first_nodes, nodes, right=True) - 1
    rank = nodes - first_nodes[b]
    slots, on_no_path = b * (T * P) + order[b, rank], priority[b, rank] == NEVER
    am_rows, lm_rows = torch.div(slots, P, rounding_mode="floor"), b * P + slots % P
    tokens = lattices.tokens.flatten()[lm_rows].masked_fill_(on_no_path, PADDING)
    return Nodes(starts, b, am_rows.masked_fill_(on_no_path, -1), lm_rows, tokens, slots)


def _band_recursion(
    moves: Moves, lattices: Lattices, arcs: list[Tensor], slots: Tensor, group: slice, with_gradients: bool
) -> tuple[Tensor, Tensor]:
    """See `joiner.Recursion`."""
    lattices, at_nodes = lattices[group], torch.column_stack(arcs)
    scores = at_nodes.new_full((len(lattices.spans), lattices.T, lattices.S + 1, at_nodes.shape[1]), NEVER)
    slots = slots - group.start * lattices.T * (lattices.S + 1)
    scores.flatten(0, 2).index_copy_(0, slots, at_nodes)
    losses, gradient = moves.sweep(scores, lattices, NodeOutput.GRADIENT if with_gradients else NodeOutput.TOTAL)
    return losses, gradient.flatten(0, 2).index_select(0, slots).neg_().t() if with_gradients else at_nodes[:0].t()


def _check(
    inputs: list[Tensor], symbols: Tensor, boundary: Tensor | None, blank: int, moves: Moves
) -> tuple[Tensor, Lattices]:
    """For `check_joiner`'s inputs: the symbols on the host, and the batch."""
    am, _, weight, _ = inputs
    (B, T, _), S, D = am.shape, symbols.shape[1], len(moves.durations)
    if len(weight) <= D:
        raise ValueError(f"weight must have a row for blank, each token and each of {D} durations, not {len(weight)}")
    boundary = to_device([0, 0, S, T], HOST).expand(B, 4) if boundary is None else boundary
    check_shape("boundary", boundary, B=B, fields=4)
    symbols, boundary = move_together(HOST, symbols=symbols, boundary=boundary)
    rest: dict[str, Any] = {"symbols": symbols, "blank": blank, "vocab_size": len(weight) - D}
    return symbols, check_lattices((B, S, T), am.device, boundary, "regular", **rest)


@without_autocast
def self_pruned_loss(
    am: Tensor,
    lm: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    symbols: Tensor,
    boundary: Tensor | None,
    termination_symbol: int,
    s_range: int = 5,
    activation: str = "relu",
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    reduction: str | None = "none",
    *,
    product_dtype: torch.dtype | None = None,
) -> Tensor:
    """The pruned loss of `linear(activation(am + lm), weight, bias)`, which finds its own band.

    It is never below the whole loss, and is finite whenever that is.

    Args:
        am, lm: the joiner's projected inputs, (B, T, J) and (B, S + 1, J).
        weight, bias: its output layer, (V + D, J) and (V + D,). The last D rows are the durations'.
        symbols, boundary: (B, S), and (B, 4) with rows (0, 0, tokens, frames). With both on the host, nothing here
            waits for a GPU.
        termination_symbol: blank, at any index below V.
        s_range: the band's nodes for each frame, on average. It grows to what an utterance needs for a path.
        activation, product_dtype: as for `fused_pruned_loss`.
        durations, sigma: as for `tdt_loss`. Without durations, this is the regular transducer.
        reduction: "none", "sum", or "mean" over the utterances.
    """
    moves = check_moves(durations, sigma)
    inputs = check_joiner(am, lm, weight, bias, symbols, product_dtype)
    symbols, lattices = _check(inputs, symbols, boundary, termination_symbol, moves)
    dtype, widths = check_products(inputs, activation, product_dtype), band_widths(lattices, s_range)
    scores = _sketch(inputs, symbols, lattices, D := len(moves.durations), activation, dtype)
    nodes = _choose_nodes(moves.sweep(scores, lattices, NodeOutput.PRIORITY)[1], lattices, widths)
    del scores
    if D:
        (token_weight, duration_weight), (token_bias, duration_bias) = (x.split([len(x) - D, D]) for x in inputs[2:])
        inputs = [*inputs[:2], token_weight, token_bias, duration_weight, duration_bias]
    recursion = partial(_band_recursion, moves, lattices)
    return loss_at_nodes(inputs, nodes, lattices, recursion, reduction, True, activation, dtype)


@without_autocast
def describe_band(
    *joiner_inputs: Tensor,
    symbols: Tensor,
    boundary: Tensor,
    termination_symbol: int,
    s_range: int,
    activation: str,
    durations: Sequence[int] | None,
    product_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """For pictures, from `self_pruned_loss`'s arguments: the sketch's occupancy (B, T, S + 1) and the band's mask."""
    moves, (am, lm, weight, bias) = check_moves(durations, 0.0), joiner_inputs
    inputs = check_joiner(am, lm, weight, bias, symbols, product_dtype)
    symbols, lattices = _check(inputs, symbols, boundary, termination_symbol, moves)
    dtype = check_products(inputs, activation, product_dtype)
    scores = _sketch(inputs, symbols, lattices, len(moves.durations), activation, dtype)
    gradient, priority = (moves.sweep(scores, lattices, x)[1] for x in (NodeOutput.GRADIENT, NodeOutput.PRIORITY))
    nodes, kept = _choose_nodes(priority, lattices, band_widths(lattices, s_range)), torch.zeros_like(priority).bool()
    kept.view(-1)[nodes.slots] = nodes.am_rows >= 0
    return gradient[..., :2].sum(3), kept
