"""The health of a model's log-scales and of the weights that they multiply."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from icefall_stable.model.scales import DECODER_SCALES, PROJECTION_SCALES, log_scales, scaled_tensor_name

_LOG_LARGEST_FLOAT32 = math.log(torch.finfo(torch.float32).max)
_LOG_LARGEST_FLOAT16 = math.log(torch.finfo(torch.float16).max)
_AT_CLAMP = 1e-3
_DRIFT = 5.0  # this far outside the clamp, a scale has left every healthy model behind
_LARGE_RMS = 10.0  # a hundred times what Eve aims for


@dataclass(frozen=True)
class ScaleHealth:
    name: str
    value: float
    status: str  # inside, at the clamp, outside, or not finite
    rms: float | None  # of the tensor that it multiplies, as stored
    headroom: float | None  # how much the log-scale can grow before float32 overflows


@dataclass(frozen=True)
class Problem:
    kind: str  # not-finite, overflow, fp16-overflow, drift, outside-clamp, epsilon-outside-clamp or large-weights
    names: list[str]
    detail: str


def check_scales(model: nn.Module, low: float, high: float) -> tuple[list[ScaleHealth], list[Problem]]:
    """Each log-scale against the clamp [low, high], and what is wrong with them, worst first."""
    weights = model.state_dict()
    scales = [_scale_health(name, weights, low, high) for name in log_scales(model)]
    return scales, [problem for problem in _problems(scales, low, high) if problem.names]


def _scale_health(name: str, weights: Mapping[str, Tensor], low: float, high: float) -> ScaleHealth:
    value = weights[name].item()
    if not math.isfinite(value):
        status = "not finite"
    elif min(abs(value - low), abs(value - high)) <= _AT_CLAMP:
        status = "at the clamp"
    else:
        status = "inside" if low < value < high else "outside"
    if (tensor_name := scaled_tensor_name(name)) is None:
        return ScaleHealth(name, value, status, None, None)
    tensor = weights[tensor_name].double()
    log_peak = tensor.abs().max().clamp(min=1.0).log().item()  # exp(scale) itself must not overflow either
    rms = tensor.square().mean().sqrt().item()
    return ScaleHealth(name, value, status, rms, _LOG_LARGEST_FLOAT32 - value - log_peak)


def _problems(scales: list[ScaleHealth], low: float, high: float) -> list[Problem]:
    outside = [scale for scale in scales if scale.status == "outside"]
    linked = [scale for scale in outside if scale.name in DECODER_SCALES + PROJECTION_SCALES]
    drifted = [scale.name for scale in linked if not low - _DRIFT <= scale.value <= high + _DRIFT]
    headroom = {scale.name: scale.headroom for scale in scales if scale.headroom is not None}
    fp16_margin = _LOG_LARGEST_FLOAT32 - _LOG_LARGEST_FLOAT16
    return [
        Problem(
            "overflow",
            [name for name, room in headroom.items() if room <= 0],
            "weight × exp(scale) overflows float32, so the model gives NaN. The stored values are whole: use --repair.",
        ),
        Problem(
            "drift",
            drifted,
            "The decoder and its projections have drifted in opposite directions, which ends in overflow. "
            "Use --repair, and train with the clamp on.",
        ),
        Problem(
            "fp16-overflow",
            [name for name, room in headroom.items() if 0 < room <= fp16_margin],
            "weight × exp(scale) overflows float16, so only fp32 and bf16 can run this model as it is.",
        ),
        Problem(
            "outside-clamp",
            [scale.name for scale in outside if scale.rms is not None and scale.name not in drifted],
            "Outside the clamp. That is harmless for decoding, but a clamping optimizer would change the model at "
            "its first step. `train` moves the excess into the weights by itself, and so does --repair.",
        ),
        Problem(
            "epsilon-outside-clamp",
            [scale.name for scale in outside if scale.rms is None],
            "This multiplies no weights, so it cannot be moved. To train on unchanged, widen the clamp with "
            "--scalar-min and --scalar-max.",
        ),
        Problem(
            "large-weights",
            [scaled_tensor_name(scale.name) or "" for scale in scales if _LARGE_RMS < (scale.rms or 0) < math.inf],
            f"The RMS is above {_LARGE_RMS:g}, where Eve aims for 0.1. Training may have diverged: compare an "
            "earlier checkpoint.",
        ),
    ]
