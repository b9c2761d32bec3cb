"""The health of a checkpoint's scales and weights, and the repair of one whose scales have drifted."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from icefall_stable.checkpoint.contents import model_from_checkpoint, model_weights
from icefall_stable.errors import UserError
from icefall_stable.model.families import family_of
from icefall_stable.model.health import Problem, ScaleHealth
from icefall_stable.model.scales import (
    ScaleChange,
    apply_changes,
    move_scales_inside,
    rescale_moments,
)
from icefall_stable.model.transducer import Transducer, TransducerConfig


@dataclass(frozen=True)
class HealthReport:
    config: TransducerConfig
    num_parameters: int
    step: int | None
    epoch: int | None
    scales: list[ScaleHealth]
    problems: list[Problem]  # worst first; none in a healthy checkpoint
    limits: tuple[float, float] | None = None  # the model's own, which the statuses then refer to instead of the clamp


def check_health(contents: Mapping[str, Any], scalar_min: float = -10.0, scalar_max: float = 2.0) -> HealthReport:
    model = model_from_checkpoint(contents)
    scales, problems = family_of(model.config).check_weights(model, scalar_min, scalar_max)
    if broken := list(_non_finite(contents, model)):
        problems.insert(
            0, Problem("not-finite", broken, "NaN or infinity is stored. Go back to an earlier checkpoint.")
        )
    return HealthReport(
        config=model.config,
        num_parameters=sum(parameter.numel() for parameter in model.parameters()),
        step=contents.get("batch_idx_train"),
        epoch=contents.get("cur_epoch"),
        scales=scales,
        problems=problems,
        limits=family_of(model.config).scale_limits,
    )


def repair(contents: dict[str, Any], scalar_min: float = -10.0, scalar_max: float = 2.0) -> list[ScaleChange]:
    """Move a checkpoint's log-scales inside the clamp, in place. Its running average and optimizer state follow."""
    model = model_from_checkpoint(contents)
    if broken := list(_non_finite(contents, model)):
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
    rescale_moments(_optimizer_states(contents, model), changes)
    if broken := list(_non_finite(contents, model)):
        raise UserError(f"{broken[0]} is too large for float32 inside this clamp. Repair an earlier checkpoint.")
    contents.pop("in_doubt", None)  # the trainer's other state, which has not been moved
    contents["scale_changes"] = [*contents.get("scale_changes", []), *map(dataclasses.asdict, changes)]
    return changes


def _stored_models(contents: Mapping[str, Any]) -> list[str]:
    return ["model", "model_avg"] if contents.get("model_avg") is not None else ["model"]


def _non_finite(contents: Mapping[str, Any], model: Transducer) -> Iterator[str]:
    for key in _stored_models(contents):
        for name, value in model_weights(contents, key).items():
            if not value.isfinite().all():
                yield name if key == "model" else f"{name} (running average)"
    for name, state in _optimizer_states(contents, model).items():
        if any(isinstance(value, Tensor) and not value.isfinite().all() for value in state.values()):
            yield f"{name} (optimizer state)"


def _optimizer_states(contents: Mapping[str, Any], model: Transducer) -> dict[str, dict[str, Tensor]]:
    """The saved optimizer numbers the parameters in the state dict's order, which also has the buffers."""
    states = (contents.get("optimizer") or {}).get("state", {})
    stored, buffers = (name.removeprefix("module.") for name in contents.get("model", ())), dict(model.named_buffers())
    names = [name for name in stored if name not in buffers]
    return {name: states[index] for index, name in enumerate(names) if index in states}
