"""The running average of the weights, which decoding uses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from icefall_stable.training.state.snapshots import on_cpu


class RunningAverage:
    """The mean of the weights over steps 1 to `steps`, kept on the CPU.

    Each update stands for all the steps since the one before, so that (n₂·A₂ − n₁·A₁)/(n₂ − n₁) is the mean over the
    steps between any two checkpoints, wherever they fall.
    """

    def __init__(self, weights: Mapping[str, Tensor], steps: int = 0, scale_changes: Sequence[Any] = ()) -> None:
        self.weights: dict[str, Tensor] = on_cpu(weights)
        self.steps = steps
        self.scale_changes = list(scale_changes)  # averaging repeats these moves in the run's older checkpoints

    @torch.no_grad()
    def update(self, model: nn.Module, step: int) -> None:
        if step > self.steps:
            weights = model.state_dict()
            if any(value.is_cuda for value in weights.values()):
                weights = on_cpu(weights)  # in a few large copies
            for name, value in weights.items():
                if value.is_floating_point():
                    self.weights[name].lerp_(value, (step - self.steps) / step)
                else:  # a counter or an index has no mean
                    self.weights[name].copy_(value)
            self.steps = step

    def state_dict(self) -> dict[str, Any]:
        return {"model_avg": self.weights, "average_steps": self.steps, "scale_changes": self.scale_changes}
