"""Faults to inject into a real run. They wrap the trainer's loader and objective, which know nothing of them."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from icefall_stable.common.files import write_json
from icefall_stable.data.loading.batch import Batch, Rejected
from icefall_stable.data.loading.loader import TrainLoader
from icefall_stable.training.step.objective import Examples, Objective, UtteranceLosses
from icefall_stable.training.trainer import Trainer
from tools.drill.process_faults import PROCESS_FAULTS, SIGNALS, ProcessFaults
from tools.drill.shard_faults import SHARD_FAULTS, Shards


@dataclass(frozen=True)
class Expected:
    """The incident that a fault must cause, and whether that should name the utterance that was given the fault.

    `says` are words that its detail must have.
    """

    kind: str
    action: str
    names_victim: bool = True
    says: str = ""


FAULTS = {
    "nan-feature": Expected("non-finite-features", "drop"),
    "huge-feature": Expected("implausible-features", "drop"),
    "nan-padding": Expected("bad-padding", "keep"),
    "unreadable": Expected("unreadable", "drop"),
    "five-frames": Expected("too-short", "drop"),
    "more-tokens-than-frames": Expected("t-less-than-s", "drop"),
    "infinite-loss": Expected("non-finite-loss", "drop"),
    "nan-gradient": Expected("non-finite-gradient", "skip"),
    "huge-gradient": Expected("gradient-spike", "limit"),
    "exception": Expected("exception", "drop"),
    "utterance-out-of-memory": Expected("out-of-memory", "drop"),
    "batch-out-of-memory": Expected("out-of-memory", "split", names_victim=False),
    "weights-times-1e4": Expected("diverged", "rollback", names_victim=False),
    "weights-negated": Expected("diverged", "rollback", names_victim=False),
    **{name: Expected("signal", "end", False, says=name.upper()) for name in SIGNALS},
    "sigkill": Expected("rank-died", "end", False, says="SIGKILL"),
    "sigkill-all": Expected("rank-died", "end", False, says="SIGKILL"),
    "sigkill-and-cut-checkpoint": Expected("damaged-checkpoint", "set-aside", False),
    "crashed-rank": Expected("rank-died", "end", False, says="crashed"),
    "stopped-rank": Expected("lost-rank", "end", False, says="does not answer"),
    "hung-rank": Expected("stall", "wait", False, says="process_faults.py"),
    "paused-rank": Expected("stall", "wait", False, says="process_faults.py"),
    "killed-worker": Expected("lost-worker", "warn", False),
    "stopped-worker": Expected("stalled-worker", "warn", False, says="stopped"),
    "failed-write": Expected("save-failed", "warn", False, says="checkpoint-"),
    "failed-epoch-write": Expected("save-retried", "save", False, says="epoch-"),
    "deleted-folder": Expected("folder-deleted", "warn", False),
}


@dataclass(frozen=True)
class Fault:
    """One of FAULTS, at one step of one rank. Its victim is that batch's utterance number `victim`, modulo its size."""

    name: str
    step: int
    rank: int = 0
    victim: int = 0


@dataclass(frozen=True)
class Injector:
    """Pass it to `train` as `adapt`. Each fault that fires leaves a file in `record_dir`, with its victim's id.

    A fault in a batch fires whenever its step runs. One in a process fires once, and its victim is that start's rank 0.
    One in `shards` lasts for the epoch of its step.
    """

    faults: Sequence[Fault]
    record_dir: Path
    shards: Shards | None = None

    def __call__(self, trainer: Trainer) -> None:
        self.record_dir.mkdir(parents=True, exist_ok=True)
        objective = _FaultyObjective(trainer.step.passes.objective)
        trainer.step.passes.objective = objective
        trainer.loader = _FaultyLoader(trainer, objective, self)  # type: ignore[assignment]

    def record_path(self, fault: Fault) -> Path:
        return self.record_dir / f"step-{fault.step}-rank-{fault.rank}-{fault.name}.json"

    def victim_of(self, fault: Fault) -> str | None:
        """The victim's cut id, or None if the fault has not fired."""
        path = self.record_path(fault)
        return json.loads(path.read_text()) if path.exists() else None


class _FaultyLoader:
    def __init__(self, trainer: Trainer, objective: "_FaultyObjective", injector: Injector) -> None:
        self.loader: TrainLoader = trainer.loader
        self.trainer, self.objective, self.injector = trainer, objective, injector
        self.processes = ProcessFaults(trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        self.processes.free_the_disk()  # the drill has records of its own to write
        if self.injector.shards:
            self._strike_shards(self.injector.shards, epoch)
        for batch in self.loader.batches(epoch, start):
            now = (self.trainer.position.step + 1, self.trainer.ranks.rank)
            self.objective.armed = None
            self.processes.free_the_disk()
            for fault in (fault for fault in self.injector.faults if (fault.step, fault.rank) == now):
                if fault.name in PROCESS_FAULTS and self.injector.victim_of(fault) is None:
                    self.injector.record_path(fault).write_text(json.dumps(self.trainer.journal.leaders_lock))
                    self.processes.inject(fault.name)
                elif fault.name not in (*PROCESS_FAULTS, *SHARD_FAULTS) and len(batch):
                    batch = self._inject(fault, batch)
            yield batch

    def _strike_shards(self, shards: Shards, epoch: int) -> None:
        faults = (one for one in self.injector.faults if one.name in SHARD_FAULTS)
        if fault := next((one for one in faults if (one.step - 1) // self.loader.num_batches + 1 == epoch), None):
            write_json(self.injector.record_path(fault), shards.name_of(fault.victim))
        shards.strike(fault.name if fault else None, fault.victim if fault else 0)

    def _inject(self, fault: Fault, batch: Batch) -> Batch:
        row = fault.victim % len(batch)
        self.injector.record_path(fault).write_text(json.dumps(batch.cut_ids[row]))
        if fault.name.startswith("weights"):
            _spoil_weights(self.trainer, fault.name)
        self.objective.armed = (fault.name, batch.cut_ids[row], len(batch))
        return _spoil_batch(batch, fault.name, row, self.trainer.model.encoder.output_frames)


def _spoil_batch(batch: Batch, name: str, row: int, output_frames: Callable[[Any], Any]) -> Batch:
    features, lengths, texts = batch.features.clone(), batch.lengths.clone(), list(batch.texts)
    if name == "unreadable":
        rest = batch.select(index for index in range(len(batch)) if index != row)
        return dataclasses.replace(rest, rejected=[Rejected(batch.cut_ids[row], "unreadable", "injected")])
    if name in ("nan-feature", "huge-feature"):
        frame = features[row, int(lengths[row]) // 2].view(-1)  # one value, where the model reads waveforms
        frame[7 % len(frame)] = math.nan if name == "nan-feature" else 1e30
    elif name == "nan-padding":
        features = torch.cat([features, features[:, :1]], dim=1)
        features[row, lengths[row] :] = math.nan
    elif name == "five-frames":  # or fewer, for an encoder that makes a frame of five
        lengths[row] = next((frames for frames in range(5, 0, -1) if output_frames(frames) == 0), 0)
    elif name == "more-tokens-than-frames":
        texts[row] = " ".join([(texts[row].split() or ["A"])[0]] * (int(output_frames(lengths[row])) + 1))
    return dataclasses.replace(batch, features=features, lengths=lengths, texts=texts)


@torch.no_grad()
def _spoil_weights(trainer: Trainer, name: str) -> None:
    """Negated weights are of a normal size, so only the losses can give them away."""
    if name == "weights-negated":
        for head in (trainer.model.simple_am_proj, trainer.model.joiner.output_linear):
            [weight for weight in head.parameters() if weight.ndim > 1][-1].neg_()
    else:
        trained = [weight for weight in trainer.model.parameters() if weight.requires_grad and weight.ndim > 1]
        next(weight for weight in trained if weight.square().mean() > 1e-4).mul_(1e4)


class _FaultyObjective(Objective):
    def __init__(self, inner: Objective) -> None:
        super().__init__(inner.model, inner.config, inner.precision)
        self.armed: tuple[str, str, int] | None = None  # the fault, its victim and the size of its batch

    def __call__(
        self, examples: Examples, step: int | None, encoder_out: torch.Tensor | None = None
    ) -> UtteranceLosses:
        losses = super().__call__(examples, step, encoder_out)
        if self.armed is None or step is None or self.armed[1] not in examples.cut_ids:
            return losses
        name, victim, batch_size = self.armed
        is_victim = torch.tensor([cut_id == victim for cut_id in examples.cut_ids], device=self.device)
        if name == "exception":
            raise ValueError("an injected exception")
        if name == "utterance-out-of-memory" or (
            name == "batch-out-of-memory" and len(examples) > (batch_size + 1) // 2
        ):
            torch.empty(2**60, dtype=torch.uint8, device=self.device)  # the allocator's own error
        if name == "infinite-loss":
            factor = torch.where(is_victim, math.inf, 1.0)
            return dataclasses.replace(losses, terms={key: term * factor for key, term in losses.terms.items()})
        if name in ("nan-gradient", "huge-gradient"):
            factor = torch.where(is_victim, math.nan if name == "nan-gradient" else 1e6, 1.0)
            losses.total.register_hook(lambda gradient: gradient * factor)
        return losses
