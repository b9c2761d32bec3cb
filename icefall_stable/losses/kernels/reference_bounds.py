"""Choosing the band, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.losses.kernels.layout import (
    LEAST_SHARE,
    NEVER,
    between,
    real_arcs,
    rounding_noise,
    take,
    widest_dtype,
)


class _Limits:
    """Where bands may lie: `begin` goes from `first` to `last` by at most `step` a frame. All three are (B, 1)."""

    def __init__(self, boundary: Tensor, widths: Tensor, regular: bool, num_frames: int) -> None:
        s0, t0, s1, t1 = boundary[:, :, None].unbind(1)
        self.frames = torch.arange(num_frames, device=boundary.device)
        self.step = widths[:, None] - 1 if regular else torch.ones_like(s0)
        self.last = (s1 - widths[:, None] + 1).clamp(min=0)
        self.first = s0.minimum(self.last)
        self.highest = self.last.minimum(self.first + (self.frames - t0).clamp(min=0) * self.step)
        self.free = between(t0[:, 0], t1[:, 0] - 1, num_frames)

    def repair(self, wishes: Tensor) -> Tensor:
        """A running minimum from the right makes `begin` monotonic; then frames before too large a step are raised."""
        monotonic = torch.where(self.free, wishes.minimum(self.last), self.last).flip(1).cummin(1).values.flip(1)
        ramp = self.frames * self.step
        return ((monotonic - ramp).flip(1).cummax(1).values.flip(1) + ramp).minimum(self.highest)


def _clean(px: Tensor, py: Tensor, boundary: Tensor, least: float, extra_rows: int) -> tuple[Tensor, Tensor]:
    """Both as (B, S + 1 + extra_rows, T), at least `least` on real arcs and 0 elsewhere."""
    B, positions, T = py.shape
    token, blank = py.new_zeros(2, B, positions + extra_rows, T)
    for out, arcs, real in zip((token, blank), (px, py), real_arcs(px, py, boundary), strict=True):
        out[:, : arcs.shape[1]] = arcs.clamp(min=least).masked_fill(~real, 0.0)[:, :, :T]
    return token, blank


def best_windows(
    px_grad: Tensor, py_grad: Tensor, boundary: Tensor, widths: Tensor, max_width: int, legacy: bool
) -> Tensor:
    """Legacy scores a window by its arcs' occupancy; the paper by its blanks', less the token from below."""
    _, positions, T = py_grad.shape
    limits = _Limits(boundary, widths, px_grad.shape[2] > T, T)
    token, blank = _clean(px_grad, py_grad, boundary, NEVER, max_width)
    allowed = between(limits.first[:, 0], positions - widths + 1, positions)[:, :, None]

    def best(counted: Tensor, from_below: Tensor | float) -> tuple[Tensor, Tensor]:
        scores = torch.zeros_like(py_grad)
        for r in range(max_width):
            scores += counted[:, r : r + positions].masked_fill((widths <= r)[:, None, None], 0.0)
        scores -= from_below
        return scores.masked_fill(~allowed | scores.isnan(), NEVER).max(1)

    _, windows = best(token + blank, 0.0)
    if not legacy:
        scores, paper_windows = best(blank, token.roll(1, dims=1)[:, :positions])
        windows = torch.where(scores < rounding_noise(scores.dtype), windows, paper_windows)
    return limits.repair(windows.maximum(limits.first))


def search(
    token_share: Tensor, blank_share: Tensor, boundary: Tensor, widths: Tensor, max_width: int, rnnt_type: str
) -> Tensor:
    """Each window keeps one survivor: the paths that have stayed inside the best band that leads to it.

    Shares have the backward scores folded in, so the forward probability of those paths is already the mass that they
    keep of the whole lattice. A survivor is that mass's logarithm, and its spread over the window and the row above.
    """
    B, positions, T = blank_share.shape
    device, dtype = boundary.device, widest_dtype(boundary.device)
    limits = _Limits(boundary, widths, rnnt_type == "regular", T)
    shares = (x.to(dtype).nan_to_num(0.0) for x in (token_share, blank_share))
    token, blank = _clean(next(shares), next(shares), boundary, LEAST_SHARE, max_width)
    windows, rows = torch.arange(positions, device=device), torch.arange(max_width + 1, device=device)
    rises = range(max_width if rnnt_type == "regular" else min(2, max_width + 1))
    too_steep = (rows[: len(rises)] > limits.step)[:, None]
    inside = (rows < widths[:, None])[:, None]
    climbable = inside if rnnt_type == "modified" else (rows + 1 < widths[:, None])[:, None]

    mass = torch.zeros(B, positions, dtype=dtype, device=device).masked_fill(windows != limits.first, NEVER)
    spread = (windows[:, None] + rows == boundary[:, :1, None]).to(dtype)
    chosen_rises = []
    for t in range(T):
        tokens, blanks = (x[:, :, t].unfold(1, max_width + 1, 1) for x in (token, blank))  # (B, window, row)
        # The candidates (B, window, rise, row): the survivor of window - rise, seen from inside this window.
        nodes = torch.stack([F.pad(spread, (0, k, k, 0))[:, :positions, k:] for k in rises], dim=2)
        before = torch.stack([F.pad(mass, (k, 0), value=NEVER)[:, :positions] for k in rises], dim=2)
        after = _advance(nodes, (tokens * climbable)[:, :, None], (blanks * inside)[:, :, None], rnnt_type)
        best, rise = (before + after.sum(3).log()).masked_fill(too_steep, NEVER).max(2)
        after = after.gather(2, rise[:, :, None, None].expand(-1, -1, 1, max_width + 1)).squeeze(2)

        started = boundary[:, 1:2] <= t
        mass = torch.where(started, best.masked_fill(windows > limits.highest[:, t, None], NEVER), mass)
        spread = torch.where(started[:, :, None], (after / after.sum(2, keepdim=True)).nan_to_num(0.0), spread)
        chosen_rises.append(rise)

    begin = limits.last.repeat(1, T)
    for t in reversed(range(T - 1)):
        window = begin[:, t + 1, None].minimum(limits.highest[:, t + 1, None])
        parent = window - take(chosen_rises[t + 1], 1, window, 0)
        begin[:, t, None] = torch.where(limits.free[:, t, None], parent, limits.last)
    return limits.repair(begin)


def _advance(nodes: Tensor, tokens: Tensor, blanks: Tensor, rnnt_type: str) -> Tensor:
    """The probability of each row (the last dimension) after one frame, from that before it."""
    if rnnt_type != "regular":
        return nodes * blanks + F.pad(nodes * tokens, (1, 0))[..., :-1]
    for r in range(1, nodes.shape[-1]):
        nodes[..., r] += nodes[..., r - 1] * tokens[..., r - 1]
    return nodes * blanks
