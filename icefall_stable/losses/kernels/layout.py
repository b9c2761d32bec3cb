"""How lattices are stored, for all back ends.

A whole lattice is px (B, S, T + 1 or T) and py (B, S + 1, T). A band is px (B, R or R - 1, T) and py (B, R, T), where
row r of frame t is position `begin[b, t] + r`. A `boundary` row is (s0, t0, s1, t1): the first node and the last.
"""

import enum
import math
from typing import NamedTuple

import torch
from torch import Tensor

NEVER = -math.inf
RNNT_TYPES = ("regular", "modified", "constrained")
ACTIVATIONS = ("tanh", "relu")
HALF_DTYPES = (torch.float16, torch.bfloat16)
MOST_DURATIONS = 32

# In `tokens`, which holds the token that each position emits next:
NO_TOKEN = -1  # the last position
PADDING = -2  # no position at all

# The search raises each arc's probability to this, so that even hopeless windows can be ranked.
LEAST_SHARE = 1e-30


class Output(enum.IntEnum):
    """What the recursion returns for each arc, beside the total."""

    TOTAL = 0  # nothing
    SHARES = 1  # the probability that a path at the arc's node takes it
    OCCUPANCY = 2  # the probability that a path uses it


class NodeOutput(enum.IntEnum):
    """What the recursion with durations returns for each node, beside the total."""

    TOTAL = 0  # nothing
    GRADIENT = 1  # the total's, for each of the node's scores; 0 if its occupancy is negligible
    PRIORITY = 2  # its log-occupancy, but +inf along one whole path, or at the broken nodes if there are any


class NodeBand(NamedTuple):
    """A band of `rows` rows, whose arcs are listed node by node."""

    slots: Tensor  # (N,): each node's index into (B, rows, T), in the order utterance, frame, position
    begin: Tensor
    boundary: Tensor
    S: int
    rows: int
    rnnt_type: str
    delay_penalty: float


def negligible(dtype: torch.dtype) -> float:
    """Gradients treat occupancies below this as 0: they are lost in any sum, and their nodes need no backward pass."""
    return torch.finfo(dtype).eps / 1024


def rounding_noise(dtype: torch.dtype) -> float:
    """The paper scores a window by a difference of occupancies, which says nothing once it is this small.

    That happens where every path crosses more than a window in one frame. The largest score could then be anywhere,
    and making the band monotonic would drag all earlier frames there. Such a frame takes the legacy window.
    """
    return 8 * torch.finfo(dtype).eps


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def between(first: Tensor, stop: Tensor, size: int) -> Tensor:
    """(B, size), true from `first[b]` up to but not including `stop[b]`."""
    index = torch.arange(size, device=first.device)
    return (index >= first[:, None]) & (index < stop[:, None])


def real_frames(boundary: Tensor, num_frames: int) -> Tensor:
    return between(boundary[:, 1], boundary[:, 3], num_frames)


def real_arcs(px: Tensor, py: Tensor, boundary: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the token and blank arcs of a whole lattice that are not padding."""
    s0, t0, s1, t1 = boundary.unbind(1)
    regular = px.shape[2] - py.shape[2]
    tokens = between(s0, s1, px.shape[1])[:, :, None] & between(t0, t1 + regular, px.shape[2])[:, None]
    return tokens, between(s0, s1 + 1, py.shape[1])[:, :, None] & real_frames(boundary, py.shape[2])[:, None]


def constrain(px: Tensor, py: Tensor, rnnt_type: str) -> Tensor:
    """In the constrained type a token also pays for the blank after it. A band's top row has no such blank."""
    return px[:, : py.shape[1] - 1] + py[:, 1:] if rnnt_type == "constrained" else px


def penalize_delay(px: Tensor, boundary: Tensor, delay_penalty: float) -> Tensor:
    """Add delay_penalty * ((T_b - 1) / 2 - t) to the token arcs."""
    if delay_penalty == 0:
        return px
    middle = (boundary[:, 3, None, None].to(px.dtype) - 1) / 2
    return px + delay_penalty * (middle - torch.arange(px.shape[2], device=px.device))


def take(values: Tensor, dim: int, index: Tensor, fill: float) -> Tensor:
    """`gather`, with `fill` wherever the index is out of range."""
    if values.shape[dim] == 0:
        return values.sum(dim, keepdim=True).expand(index.shape) + fill  # keeps the autograd graph
    inside = index.clamp(0, values.shape[dim] - 1)
    return values.gather(dim, inside).masked_fill(inside != index, fill)


def to_band(arcs: Tensor, begin: Tensor, rows: int, fill: float) -> Tensor:
    positions = begin[:, None] + torch.arange(rows, device=begin.device)[:, None]
    return take(arcs[:, :, : begin.shape[1]], 1, positions, fill)


def from_band(px: Tensor, py: Tensor, begin: Tensor, boundary: Tensor, num_tokens: int, regular: bool) -> list[Tensor]:
    """The whole lattice of a band, with -inf outside it."""
    rows = torch.arange(num_tokens + 1, device=begin.device)[:, None] - begin[:, None]
    rows = rows.masked_fill(~real_frames(boundary, begin.shape[1])[:, None], -1)
    px = take(px, 1, rows[:, :-1], NEVER)
    return [torch.cat([px, px.new_full((*px.shape[:2], int(regular)), NEVER)], dim=2), take(py, 1, rows, NEVER)]
