"""Choosing the band of the lattice on which the real joiner runs."""

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from icefall_stable.losses.inputs import Lattices, Span, check_arcs, check_choice, check_integer, check_shape, to_device
from icefall_stable.losses.kernels.layout import NEVER, Output, to_band
from icefall_stable.losses.recursion import sweep

BOUNDS = ("paper", "legacy", "search")


class Band(NamedTuple):
    """Frame t of utterance b keeps `widths[b]` positions, from `begin[b, t]` on."""

    begin: Tensor
    widths: Tensor
    host_widths: list[int]

    @property
    def max_width(self) -> int:
        return max(self.host_widths, default=1)


def band_widths(lattices: Lattices, s_range: int) -> list[int]:
    """Each utterance's width: `s_range`, or as much more as it needs to have a path, and at most every position."""
    s_range = check_integer("s_range", s_range, 1)

    def needed(span: Span) -> int:
        # A regular path climbs at most width - 1 positions in a frame. The others climb one, which takes a width of 2.
        tokens, frames = span.s1 - span.s0, span.t1 - span.t0
        return max(2, 1 - (-tokens // frames)) if lattices.regular and frames else 2

    return [min(max(s_range, needed(span)), lattices.S + 1) for span in lattices.spans]


def choose_band(
    method: str,
    arcs: tuple[Tensor, Tensor],
    occupancies: tuple[Tensor, Tensor],
    lattices: Lattices,
    host_widths: list[int],
    type_is_known: bool = True,
) -> Band:
    """Only the search reads `arcs`."""
    kernels, boundary = lattices.kernels, lattices.boundary
    widths, max_width = to_device(host_widths, boundary.device), max(host_widths, default=1)
    begin = kernels.window_bounds(*occupancies, boundary, widths, max_width, legacy=method == "legacy")
    windows = Band(begin, widths, host_widths)
    if method != "search":
        return windows

    px, py = (x.detach() for x in arcs)
    _, token_share, blank_share = sweep(px, py, None, lattices, Output.SHARES)
    searched = windows._replace(
        begin=kernels.search_bounds(token_share, blank_share, boundary, widths, max_width, lattices.rnnt_type)
    )
    # The search is not exhaustive, so the paper's band stays wherever it keeps more.
    worse = _kept(px, py, searched, lattices) < _kept(px, py, windows, lattices)
    if not (type_is_known or lattices.regular):
        constrained = dataclasses.replace(lattices, rnnt_type="constrained")
        worse |= _kept(px, py, searched, constrained) < _kept(px, py, windows, constrained)
    return windows._replace(begin=torch.where(worse[:, None], windows.begin, searched.begin))


def _kept(px: Tensor, py: Tensor, band: Band, lattices: Lattices) -> Tensor:
    """The log-sum (B,) of the paths inside the band."""
    rows, widths = torch.arange(band.max_width, device=py.device)[:, None], band.widths[:, None, None]
    px, py = (to_band(x, band.begin, band.max_width, NEVER) for x in (px, py))
    px = px.masked_fill(rows >= widths - int(lattices.rnnt_type == "constrained"), NEVER)
    return sweep(px, py.masked_fill(rows >= widths, NEVER), band.begin, lattices, Output.TOTAL)[0]


def _ranges(
    method: str,
    arcs: tuple[Tensor, Tensor],
    occupancies: tuple[Tensor, Tensor],
    lattices: Lattices,
    s_range: int,
    type_is_known: bool = True,
) -> Tensor:
    """One tensor has one width, so here the whole batch gets the widest that any utterance needs."""
    width = max(band_widths(lattices, s_range), default=min(s_range, lattices.S + 1))
    band = choose_band(method, arcs, occupancies, lattices, [width] * len(lattices.spans), type_is_known)
    return band.begin[:, :, None] + torch.arange(width, device=band.begin.device)


@torch.no_grad()
def prune_ranges(
    method: str,
    px: Tensor | None,
    py: Tensor | None,
    px_grad: Tensor,
    py_grad: Tensor,
    boundary: Tensor | None,
    s_range: int,
    rnnt_type: str | None = None,
) -> Tensor:
    """The ranges (B, T, R) that `method` chooses: "paper", "legacy" or "search". Only the last needs px and py."""
    check_choice("method", method, BOUNDS)
    px_grad, py_grad, lattices = check_arcs(boundary, rnnt_type, px_grad=px_grad, py_grad=py_grad)
    arcs = occupancies = (px_grad, py_grad)
    if method == "search":
        if px is None or py is None:
            raise ValueError("px and py are needed for the search bounds")
        for name, tensor, like in (("px", px, px_grad), ("py", py, py_grad)):
            check_shape(name, tensor, B=like.shape[0], rows=like.shape[1], columns=like.shape[2])
        arcs = (px.to(px_grad), py.to(py_grad))
    return _ranges(method, arcs, occupancies, lattices, s_range, rnnt_type is not None)


def get_rnnt_prune_ranges(px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int) -> Tensor:
    """The paper's band: in each frame, the window that most paths both enter and leave, made monotonic.

    Args:
        px_grad, py_grad: the occupancies from `rnnt_loss_smoothed(..., return_grad=True)`.
        s_range: the band's width R. It grows to 2, and to what any utterance needs for a path; it shrinks to S + 1.

    Returns:
        ranges (B, T, R): the consecutive positions that each frame keeps.
    """
    return prune_ranges("paper", None, None, px_grad, py_grad, boundary, s_range)


def get_rnnt_prune_ranges_deprecated(px_grad: Tensor, py_grad: Tensor, boundary: Tensor | None, s_range: int) -> Tensor:
    """As `get_rnnt_prune_ranges`, but with the legacy choice: in each frame, the window with the most occupancy."""
    return prune_ranges("legacy", None, None, px_grad, py_grad, boundary, s_range)


@torch.no_grad()
def search_prune_ranges(
    px: Tensor, py: Tensor, boundary: Tensor | None, s_range: int, rnnt_type: str | None = None
) -> Tensor:
    """As `get_rnnt_prune_ranges`, but chosen over all frames jointly. It never keeps less probability than that band.

    px and py are log-probabilities, as from `get_rnnt_logprobs_smoothed`. Their shapes cannot tell the constrained type
    from the modified one, so name it in `rnnt_type` for the best band.
    """
    px, py, lattices = check_arcs(boundary, rnnt_type, px=px, py=py)
    _, px_grad, py_grad = sweep(px.detach(), py.detach(), None, lattices, Output.OCCUPANCY)
    return _ranges("search", (px, py), (px_grad, py_grad), lattices, s_range, rnnt_type is not None)
