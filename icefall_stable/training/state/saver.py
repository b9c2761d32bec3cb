"""Writing a run's checkpoints, with the weight average and the healthy states that go into them."""

import dataclasses
import logging
import os
import platform
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from icefall_stable import __version__
from icefall_stable.checkpoint.averaging import batch_checkpoints
from icefall_stable.checkpoint.contents import model_contents, write_checkpoint
from icefall_stable.constants import BLANK
from icefall_stable.errors import UserError
from icefall_stable.files import atomic_path
from icefall_stable.options import config_values
from icefall_stable.training.guard.incidents import Incident
from icefall_stable.training.state.average import RunningAverage
from icefall_stable.training.state.position import Position
from icefall_stable.training.state.snapshots import Snapshot, Snapshots
from icefall_stable.training.training_step import TrainingStep

logger = logging.getLogger(__name__)

_MAX_FAILED_SAVES = 3


@dataclasses.dataclass
class Saver:
    """All ranks call it together, and rank 0, which alone has an `average`, writes."""

    step: TrainingStep
    position: Position
    average: RunningAverage | None
    snapshots: Snapshots
    batches_per_epoch: int
    tokenizer: bytes
    language: str
    record: Callable[[list[Incident]], None]
    saved_step: int
    failed_saves: int = 0

    @property
    def has_unsaved_steps(self) -> bool:
        return self.position.step > self.saved_step

    def save(self, name: str, also_as: Iterable[str] = (), last_chance: bool = False) -> None:
        """A failed save is tried again at the next one. A run that keeps failing stops, as its work would be lost."""
        failure = self.step.ranks.from_leader(lambda: self._write(name, also_as))
        self.failed_saves = self.failed_saves + 1 if failure else 0
        if not failure:
            self.saved_step = self.position.step
        elif last_chance or self.failed_saves >= _MAX_FAILED_SAVES:
            raise UserError(f"{failure}. Free some space; the same command then resumes from step {self.saved_step}.")

    def save_alone(self) -> None:
        """After a crash, here or on another rank. A GPU that has failed gives no weights, and that error is no news."""
        with suppress(RuntimeError):
            if self.average and self.has_unsaved_steps and not self.step.weights_fault():
                self._write(f"checkpoint-{self.position.step}.pt", [])

    def _write(self, name: str, also_as: Iterable[str]) -> str | None:
        """Returns why it failed, if it did."""
        assert self.average is not None
        config, model, unhealthy_steps = self.step.config, self.step.model, self.step.guard.unhealthy_steps
        path = config.exp_dir / name
        if not unhealthy_steps:
            self.average.update(model, self.position.step)
        contents = run_contents(self.step, self.position, self.average, self.batches_per_epoch)
        contents.update(model_contents(model, self.tokenizer, self.language))
        if unhealthy_steps:
            healthy = self.snapshots.newest_before(self.position.step - unhealthy_steps)
            put_healthy_state_first(contents, healthy)
            detail = f"{name} has the weights of step {healthy.step}, as {unhealthy_steps} in a row were unhealthy"
            self.record([Incident("unhealthy-at-save", "warn", detail)])
        try:
            save_checkpoint(path, contents, also_as, config.keep_last_k)
        except OSError as error:
            failure = f"could not write {path}: {error.strerror}"
            self.record([Incident("save-failed", "warn", failure)])
            return failure
        logger.info("Saved %s", path)
        return None


def run_contents(step: TrainingStep, position: Position, average: RunningAverage, batches: int) -> dict[str, Any]:
    """All of a checkpoint but the model. Flags and counters are at the top level, under icefall's names."""
    return {
        **config_values(step.config),
        **vars(step.model.config),
        **step.state_dict(),
        **position.state_dict(),
        **average.state_dict(),
        "batches_per_epoch": batches,
        "blank_id": BLANK,
        "env_info": environment(),
        "sampler": None,
    }


def put_healthy_state_first(contents: dict[str, Any], healthy: Snapshot) -> None:
    """For a save while the guard is in doubt. Readers get healthy weights; only a resumed run takes up the others."""
    contents["in_doubt"] = {
        "healthy_step": healthy.step,
        "model": contents["model"],
        "optimizer": contents["optimizer"],
    }
    contents.update(model=healthy.weights, optimizer=healthy.optimizer)


def environment() -> dict[str, str]:
    return {
        "icefall_stable": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
    }


def save_checkpoint(path: Path, contents: Mapping[str, Any], also_as: Iterable[str], keep_last_k: int) -> None:
    """Old batch checkpoints are deleted only once the new file is whole."""
    write_checkpoint(path, contents)
    for name in also_as:
        with atomic_path(path.with_name(name)) as partial:
            try:
                os.link(path, partial)
            except OSError:  # some file systems have no hard links
                shutil.copyfile(path, partial)
    for old in list(batch_checkpoints(path.parent).values())[:-keep_last_k]:
        old.unlink()
