"""What changes during a run, apart from weights and optimizer: its position, its average and its healthy states."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from icefall_stable.training.step.metrics import Totals


@dataclass
class Position:
    """Where a run stands. `epoch` is the one under way, of which `batch` batches are done."""

    step: int = 0
    epoch: int = 1
    batch: int = 0
    recent: Totals = field(default_factory=Totals)  # icefall's tot_loss, which decays by 1/200 per step
    epoch_totals: Totals = field(default_factory=Totals)
    epoch_counts: dict[str, int] = field(default_factory=dict)
    best_train_loss: float = math.inf
    best_train_epoch: int = -1
    best_valid_loss: float = math.inf
    best_valid_epoch: int = -1

    def advance(self, totals: Totals) -> None:
        self.step += 1
        self.batch += 1
        self.recent = self.recent * (1 - 1 / 200) + totals
        self.epoch_totals += totals

    def last_step(self, num_epochs: int, batches_per_epoch: int) -> int:
        return self.step + max(0, (num_epochs - self.epoch + 1) * batches_per_epoch - self.batch)

    def count(self, counts: Mapping[str, int]) -> None:
        for name, count in counts.items():
            self.epoch_counts[name] = self.epoch_counts.get(name, 0) + count

    def note_losses(self, valid: float | None) -> list[str]:
        """Record the finished epoch's losses, and return which of "train" and "valid" are the best so far."""
        best = []
        if (train := self.epoch_totals.per_frame().get("loss", math.inf)) < self.best_train_loss:
            self.best_train_loss, self.best_train_epoch = train, self.epoch
            best.append("train")
        if valid is not None and valid < self.best_valid_loss:
            self.best_valid_loss, self.best_valid_epoch = valid, self.epoch
            best.append("valid")
        return best

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.batch, self.epoch_totals, self.epoch_counts = epoch, 0, Totals(), {}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Position":
        return cls(**{**stored, **{name: Totals(**stored[name]) for name in ("recent", "epoch_totals")}})


def on_cpu(value: Any) -> Any:
    """A deep copy of a state dict, with its tensors on the CPU."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: on_cpu(item) for key, item in value.items()}
    return [on_cpu(item) for item in value] if isinstance(value, list) else value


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
            for name, value in model.state_dict().items():
                self.weights[name].lerp_(value.cpu(), (step - self.steps) / step)
            self.steps = step


@dataclass(frozen=True)
class Snapshot:
    step: int
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]


class Snapshots:
    """The last two healthy states, in the CPU's memory. The older is for when trouble had begun before the newer."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.states: deque[Snapshot] = deque(maxlen=2)

    def take(self, step: int) -> None:
        if len(self.states) == 2:
            self.states.popleft()
        self.states.append(Snapshot(step, on_cpu(self.model.state_dict()), on_cpu(self.optimizer.state_dict())))

    def restore(self, before_step: int) -> int:
        """Go back to the newest state from before `before_step`, or else to the oldest. Returns its step."""
        snapshot = self.newest_before(before_step)
        if snapshot is not self.states[-1]:
            self.states.pop()
        self.load(snapshot.weights, snapshot.optimizer)
        return snapshot.step

    def newest_before(self, step: int) -> Snapshot:
        return self.states[-1] if self.states[-1].step < step else self.states[0]

    def load(self, weights: Mapping[str, Tensor], optimizer: Mapping[str, Any]) -> None:
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(on_cpu(optimizer))  # a copy, as the optimizer may adopt the tensors
