"""A training step's two transducer losses in one call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from icefall_stable.losses.bounds import BOUNDS, band_widths, choose_band
from icefall_stable.losses.fused import band_loss, check_joiner
from icefall_stable.losses.inputs import check_choice, check_delay_penalty, check_shape
from icefall_stable.losses.kernels.layout import penalize_delay
from icefall_stable.losses.recursion import lattice_losses
from icefall_stable.losses.simple import check_simple, smoothed_arcs
from icefall_stable.losses.whole_step import Settings, whole_step


@dataclass(frozen=True)
class TransducerLosses:
    simple: Tensor  # (B,), the smoothed loss
    pruned: Tensor  # (B,)
    px_grad: Tensor  # (B, S, T + 1 or T): the probability that a path of the simple joiner uses each token arc
    py_grad: Tensor  # (B, S + 1, T): the same for blanks
    begin: Tensor  # (B, T): the band's first position in each frame
    widths: Tensor  # (B,): the band's width


def transducer_losses(
    simple_am: Tensor,
    simple_lm: Tensor,
    am: Tensor,
    lm: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    symbols: Tensor,
    boundary: Tensor | None,
    *,
    termination_symbol: int = 0,
    s_range: int = 5,
    bounds: str = "paper",
    rnnt_type: str = "regular",
    lm_only_scale: float = 0.25,
    am_only_scale: float = 0.0,
    delay_penalty: float = 0.0,
    expect_pruned_grad: bool = True,
    activation: str = "tanh",
    product_dtype: torch.dtype | None = None,
) -> TransducerLosses:
    """`rnnt_loss_smoothed`, the band and `fused_pruned_loss`, per utterance. Only those that need it get a wider band.

    Args:
        simple_am, simple_lm: the simple joiner's logits, (B, T, V) and (B, S + 1, V).
        am, lm, weight, bias, activation, product_dtype: the real joiner, as for `fused_pruned_loss`.
        symbols, boundary: as for `rnnt_loss_smoothed`. With both on the host, nothing here waits for a GPU.
        bounds: "paper", "legacy" or "search".
        expect_pruned_grad: False saves time while the pruned loss has a weight of 0. It changes no result.
    """
    if expect_pruned_grad and am_only_scale == delay_penalty == 0:
        settings = Settings(termination_symbol, s_range, bounds, rnnt_type, lm_only_scale, activation, product_dtype)
        if results := whole_step((simple_am, simple_lm, am, lm, weight, bias), symbols, boundary, settings):
            return TransducerLosses(*results)

    check_choice("bounds", bounds, BOUNDS)
    joiner = check_joiner(am, lm, weight, bias, symbols, product_dtype)
    check_shape("simple_am", simple_am, B=len(am), T=am.shape[1], V=len(weight))
    if simple_am.device != am.device:
        raise ValueError(f"simple_am is on {simple_am.device}, but am is on {am.device}")
    simple_lm, simple_am, lattices = check_simple(
        simple_lm, simple_am, symbols, termination_symbol, boundary, rnnt_type, prefix="simple_"
    )

    px, py = smoothed_arcs(simple_lm, simple_am, lattices, lm_only_scale, am_only_scale)
    px = penalize_delay(px, lattices.boundary, check_delay_penalty(delay_penalty))
    simple, px_grad, py_grad = lattice_losses(px, py, None, lattices, 0.0, occupancy=True)
    band = choose_band(bounds, (px, py), (px_grad, py_grad), lattices, band_widths(lattices, s_range))
    del px, py
    pruned = band_loss(joiner, band, lattices, delay_penalty, "none", expect_pruned_grad, activation, product_dtype)
    return TransducerLosses(simple, pruned, px_grad, py_grad, band.begin, band.widths)
