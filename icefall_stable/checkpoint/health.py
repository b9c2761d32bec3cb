"""The health of a checkpoint's scales and weights, and the repair of one whose scales have drifted."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from icefall_stable.checkpoint.contents import model_config, model_from_checkpoint, model_weights
from icefall_stable.errors import UserError
from icefall_stable.model.conformer.config import ModelConfig
from icefall_stable.model.scales import (
    DECODER_SCALES,
    PROJECTION_SCALES,
    ScaleChange,
    apply_changes,
    log_scales,
    move_scales_inside,
    rescale_moments,
    scaled_tensor_name,
)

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


@dataclass(frozen=True)
class HealthReport:
    config: ModelConfig
    num_parameters: int
    step: int | None
    epoch: int | None
    scales: list[ScaleHealth]
    problems: list[Problem]  # worst first; none in a healthy checkpoint


def check_health(contents: Mapping[str, Any], scalar_min: float = -10.0, scalar_max: float = 2.0) -> HealthReport:
    model = model_from_checkpoint(contents)
    weights = model.state_dict()
    scales = [_scale_health(name, weights, scalar_min, scalar_max) for name in log_scales(model)]
    problems = _problems(scales, list(_non_finite(contents)), scalar_min, scalar_max)
    return HealthReport(
        config=model.config,
        num_parameters=sum(parameter.numel() for parameter in model.parameters()),
        step=contents.get("batch_idx_train"),
        epoch=contents.get("cur_epoch"),
        scales=scales,
        problems=[problem for problem in problems if problem.names],
    )


def repair(contents: dict[str, Any], scalar_min: float = -10.0, scalar_max: float = 2.0) -> list[ScaleChange]:
    """Move a checkpoint's log-scales inside the clamp, in place. Its running average and optimizer state follow."""
    model_config(contents)  # refuses other kinds of model
    if broken := list(_non_finite(contents)):
        raise UserError(
            f"The checkpoint has NaN or infinity in {broken[0]} ({len(broken)} tensors in all), and the values that "
            "were there are lost. Repair an earlier checkpoint, from before the loss became NaN."
        )
    if "model" not in contents:
        weights = dict(contents)
        contents.clear()
        contents["model"] = weights
    for key in _stored_models(contents):  # copied, because a file can share tensors between the two
        contents[key] = {name: value.float().clone() for name, value in contents[key].items()}
    changes = move_scales_inside(model_weights(contents), scalar_min, scalar_max)
    if "model_avg" in _stored_models(contents):
        apply_changes(model_weights(contents, "model_avg"), changes)
    rescale_moments(_optimizer_states(contents), changes)
    if broken := list(_non_finite(contents)):
        raise UserError(f"{broken[0]} is too large for float32 inside this clamp. Repair an earlier checkpoint.")
    contents.pop("in_doubt", None)  # the trainer's other state, which has not been moved
    contents["scale_changes"] = [*contents.get("scale_changes", []), *map(dataclasses.asdict, changes)]
    return changes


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


def _problems(scales: list[ScaleHealth], non_finite: list[str], low: float, high: float) -> list[Problem]:
    outside = [scale for scale in scales if scale.status == "outside"]
    linked = [scale for scale in outside if scale.name in DECODER_SCALES + PROJECTION_SCALES]
    drifted = [scale.name for scale in linked if not low - _DRIFT <= scale.value <= high + _DRIFT]
    headroom = {scale.name: scale.headroom for scale in scales if scale.headroom is not None}
    fp16_margin = _LOG_LARGEST_FLOAT32 - _LOG_LARGEST_FLOAT16
    return [
        Problem("not-finite", non_finite, "NaN or infinity is stored. Go back to an earlier checkpoint."),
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


def _stored_models(contents: Mapping[str, Any]) -> list[str]:
    return ["model", "model_avg"] if contents.get("model_avg") is not None else ["model"]


def _non_finite(contents: Mapping[str, Any]) -> Iterator[str]:
    for key in _stored_models(contents):
        for name, value in model_weights(contents, key).items():
            if not value.isfinite().all():
                yield name if key == "model" else f"{name} (running average)"
    for name, state in _optimizer_states(contents).items():
        if any(isinstance(value, Tensor) and not value.isfinite().all() for value in state.values()):
            yield f"{name} (optimizer state)"


def _optimizer_states(contents: Mapping[str, Any]) -> dict[str, dict[str, Tensor]]:
    """The saved optimizer numbers the parameters in the state dict's order, which also has one buffer."""
    states = (contents.get("optimizer") or {}).get("state", {})
    names = [name.removeprefix("module.") for name in contents.get("model", ()) if not name.endswith("out_norm.eps")]
    return {name: states[index] for index, name in enumerate(names) if index in states}
