"""The transducer and CTC recursions in plain torch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.losses.kernels.layout import NEVER, Output, real_frames, take, widest_dtype


def _from_below(scores: Tensor, distance: int = 1) -> Tensor:
    """result[..., s] = scores[..., s - distance]"""
    return F.pad(scores, (distance, 0), value=NEVER)[..., :-distance]


def _from_above(scores: Tensor, distance: int = 1) -> Tensor:
    """result[..., s] = scores[..., s + distance]"""
    return F.pad(scores, (0, distance), value=NEVER)[..., distance:]


def sweep_lattice(px: Tensor, py: Tensor, boundary: Tensor, output: Output) -> tuple[Tensor, Tensor, Tensor]:
    """alpha sums the paths from the first node to each node, and beta those from there to the last.

    Node (s, t) is stored at step d = t + s for the regular type, and d = t otherwise. Then for every type a blank leads
    from (d, s) to (d + 1, s) and a token to (d + 1, s + 1), so each step is one tensor operation.
    """
    B, positions, T = py.shape
    regular = px.shape[2] - T
    batch, s = torch.arange(B, device=py.device), torch.arange(positions, device=py.device)[:, None]
    steps = T + regular * (positions - 1) + 1
    frame = (torch.arange(steps, device=py.device) - regular * s).expand(B, -1, -1)
    token = torch.cat([take(px, 2, frame[:, :-1], NEVER), py.new_full((B, 1, steps), NEVER)], dim=1)
    token, blank = (x.permute(2, 0, 1).contiguous() for x in (token, take(py, 2, frame, NEVER)))

    s0, t0, s1, t1 = boundary.unbind(1)
    alpha, beta = (py.new_full((steps + 1, B, positions), NEVER) for _ in range(2))
    alpha[t0 + regular * s0, batch, s0] = 0.0
    beta[t1 + regular * s1, batch, s1] = 0.0
    for d in reversed(range(steps)):
        beta[d] = beta[d].maximum(torch.logaddexp(token[d] + _from_above(beta[d + 1]), blank[d] + beta[d + 1]))
    total = beta[t0 + regular * s0, batch, s0]

    if output == Output.OCCUPANCY:
        for d in range(steps):
            alpha[d + 1] = alpha[d + 1].maximum(torch.logaddexp(_from_below(alpha[d] + token[d]), alpha[d] + blank[d]))
        node = alpha[:-1] - total[:, None]
    else:
        node = (-beta[:-1]).masked_fill(beta[:-1] == NEVER, NEVER)

    def by_frame(scores: Tensor, like: Tensor) -> Tensor:
        step = torch.arange(like.shape[2], device=py.device) + regular * s
        return scores.permute(1, 2, 0).gather(2, step.expand(B, -1, -1))[:, : like.shape[1]].exp()

    return total, by_frame(node + token + _from_above(beta[1:]), px), by_frame(node + blank + beta[1:], py)


def sweep_ctc(emissions: Tensor, labels: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    """States are blank, token, blank, ..., blank. A path stays, moves on, or skips a blank between unlike tokens."""
    B, T, L = emissions.shape
    state, last_state, frames = torch.arange(L, device=labels.device), 2 * boundary[:, 2:3], boundary[:, 3:]
    real = real_frames(boundary, T)[:, :, None] & (state <= last_state)[:, None]
    scores = emissions.to(widest_dtype(emissions.device)).masked_fill(~real, NEVER)
    broken = ~(scores < math.inf).flatten(1).all(1)[:, None, None]
    scores = scores.masked_fill(broken, NEVER)
    skips = (state >= 3) & (state % 2 == 1) & (labels != labels.roll(2, dims=1))
    skip = scores.new_zeros(B, L).masked_fill(~skips, NEVER)

    alpha, beta = torch.empty_like(scores), torch.empty_like(scores)
    before = torch.zeros_like(skip).masked_fill(state > 0, NEVER)
    for t in range(T):
        before = before.logaddexp(_from_below(before)).logaddexp(_from_below(before, 2) + skip) + scores[:, t]
        alpha[:, t] = before
    after = torch.full_like(skip, NEVER)
    for t in reversed(range(T)):
        after = after.masked_fill((frames == t + 1) & (state == last_state), 0.0)
        beta[:, t] = after.logaddexp(_from_above(after)).logaddexp(_from_above(after + skip, 2))
        after = beta[:, t] + scores[:, t]

    total = after[:, :2].logsumexp(1)
    occupancy = (alpha + beta - total[:, None, None]).exp().masked_fill((total == NEVER)[:, None, None], 0.0)
    occupancy = occupancy.masked_fill(broken & real, math.nan).to(emissions.dtype)
    return total.masked_fill(broken.flatten(), math.nan), occupancy
