"""The one trainer: epochs of steps, with validation, checkpoints and rollbacks."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile

import torch

from icefall_stable import losses
from icefall_stable.checkpoint.contents import model_contents
from icefall_stable.data.batch import Batch
from icefall_stable.data.loader import TrainLoader, eval_batches
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import Interrupted, UserError
from icefall_stable.model.scales import log_scales
from icefall_stable.model.speed import compile_layers
from icefall_stable.training import preflight
from icefall_stable.training.config import TrainConfig
from icefall_stable.training.diagnose.dumps import DumpWriter
from icefall_stable.training.guard.decisions import Action, Decision
from icefall_stable.training.guard.incidents import Incident
from icefall_stable.training.guard.triage import Report
from icefall_stable.training.guard.weights import ScaleWatch
from icefall_stable.training.plan import store_flags
from icefall_stable.training.process import StopSignal
from icefall_stable.training.reporter import Reporter
from icefall_stable.training.state import restore
from icefall_stable.training.state.position import Snapshots
from icefall_stable.training.state.start import Start, clear_the_way, save_checkpoint
from icefall_stable.training.step.objective import Examples
from icefall_stable.training.step.ranks import RankLost, Ranks
from icefall_stable.training.training_step import RefusedBatch, StepResult, TrainingStep
from icefall_stable.training.validation import validate

logger = logging.getLogger(__name__)

_MAX_FAILED_SAVES = 3


class TrainingStopped(UserError):
    """The guard has given up. The message has the diagnosis and names a usable checkpoint."""

    exit_status = 3


class Trainer:
    """One rank's part of a run. All ranks go through the same calls in the same order."""

    def __init__(self, config: TrainConfig, start: Start, ranks: Ranks, device: torch.device) -> None:
        self.config, self.start, self.ranks, self.device = config, start, ranks, device
        self.data = PreparedData(config.data)
        self.tokenizer = restore.choose_tokenizer(config, self.data, start)
        self.loader = TrainLoader(
            self.data, config.data, seed=config.seed, rank=ranks.rank, world_size=ranks.world_size
        )
        self.model = restore.build_model(config, self.tokenizer, start).to(device).train()
        if config.compile:
            compile_layers(self.model)
        dump_bytes = config.safety.max_dump_mb * 1e6
        dumps = DumpWriter(config.exp_dir, ranks.rank, dump_bytes, self.tokenizer.to_bytes(), self.data.language)
        self.step = TrainingStep(self.model, config, ranks, dumps)
        restore.restore_step(self.step, start, self.loader.num_batches)
        self.position = restore.restore_position(start, self.loader.num_batches)
        self.step.last_step = self.position.last_step(config.num_epochs, self.loader.num_batches)
        self.average = restore.restore_average(self.model, start) if ranks.is_leader else None
        self.repairs = restore.fit_scales_to_clamp(self.step, start, self.average)
        self.snapshots = Snapshots(self.model, self.step.optimizer)
        restore.restore_snapshots(self.snapshots, start, repaired=bool(self.repairs))
        self.scale_watch = ScaleWatch(log_scales(self.model), config.optim.clamp)
        self.reporter = Reporter(config, self.position, self.loader.num_batches, active=ranks.is_leader)
        self.stop_signal = StopSignal()
        self.saved_step, self.failed_saves = self.position.step, 0
        start.contents = {}  # everything in it has been copied

    def run(self) -> None:
        with self.reporter.opened(), self.stop_signal.caught():
            self._begin()
            try:
                while self.position.epoch <= self.config.num_epochs and not self._out_of_steps():
                    self._train_epoch()
            except Exception as error:
                if isinstance(error, RankLost) or not isinstance(error, UserError | Interrupted):
                    self._save_alone()
                raise
            self._save_unsaved_steps()
            self._stop_on(self.ranks.gather(self.stop_signal.number))
        logger.info("Done after %d steps. The checkpoints are in %s.", self.position.step, self.config.exp_dir)

    def diagnostics(self) -> str:
        return preflight.diagnostics(self.step, map(self.examples, islice(self.loader.batches(self.position.epoch), 5)))

    def examples(self, batch: Batch) -> Examples:
        return Examples(batch, [self.tokenizer.encode(text) for text in batch.texts])

    def _begin(self) -> None:
        self._describe_run()
        if self.ranks.is_leader:
            self.reporter.incidents(clear_the_way(self.config.exp_dir, self.start))
        if self.start.resumes:
            self.reporter.incidents([Incident("restart", "resume", f"from {self.start.path}")])
        self.reporter.incidents(self.repairs)
        if any(incident.kind == "diverged" for incident in self.start.unusable.values()):
            self._lower_learning_rate("the newest checkpoint had diverged", self.position.step)
        if self.ranks.is_leader:
            store_flags(self.config)
        self._watch_scales()
        if self.config.scan_memory or (self.config.scan_memory is None and self.device.type == "cuda"):
            preflight.scan_memory(self.step, map(self.examples, self.loader.largest_batches()))

    def _describe_run(self) -> None:
        with losses.use_backend(self.config.loss.loss_backend):
            backend = losses.backend_name(self.device)
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        logger.info("Model: %s parameters, %s", f"{parameters:,}", self.model.config)
        logger.info("Device: %s; ranks: %d; loss back end: %s", self.device, self.ranks.world_size, backend)
        logger.info("An epoch has %d steps and %.2f hours.", self.loader.num_batches, self.data.train_seconds / 3600)
        for group in self.loader.excluded:
            logger.warning("%s", group)
        if self.position.epoch > self.config.num_epochs:
            logger.info("All %d epochs are done already. Raise --num-epochs to train on.", self.position.epoch - 1)
        elif self.reporter.last_step < 2 * self.config.loss.warm_step and not self.config.max_steps:
            logger.warning("The run ends before its warm-up does. Lower --warm-step, or raise --num-epochs.")
        if not self.data.dev_splits:
            logger.warning("%s has no dev set, so there is no validation.", self.config.data.data_dir)

    def _train_epoch(self) -> None:
        position = self.position
        for batch in self.loader.batches(position.epoch, start=position.batch):
            result = self._train_on(self.examples(batch))
            self._follow(result.decision)
            self._keep_house(result)
            self._stop_on([report.signal for report in result.reports])
            if self._out_of_steps() and position.batch < self.loader.num_batches:
                self.reporter.epoch("so far")
                return
        self._finish_epoch()

    def _train_on(self, examples: Examples) -> StepResult:
        tokens = list(chain.from_iterable(examples.tokens))
        unknown = tokens.count(self.tokenizer.unk_id)
        report = Report(tokens=len(tokens), unknown_tokens=unknown, signal=self.stop_signal.number)
        try:
            result = self.step.run(examples, self.position.step + 1, self.position.epoch, report)
        except RefusedBatch as error:
            self.reporter.incidents([Incident("t-less-than-s", "stop", str(error), step=self.position.step + 1)])
            self._save_unsaved_steps()
            raise
        self.position.advance(result.totals)
        self.position.count(result.counts())
        self.reporter.incidents(result.incidents)
        self.reporter.progress()
        return result

    def _stop_on(self, signals: list[int]) -> None:
        if number := max(signals):
            self._save_unsaved_steps()
            raise Interrupted(number, f"Stopped after step {self.position.step}. The same command continues the run.")

    def _follow(self, decision: Decision) -> None:
        if decision.action in (Action.APPLY, Action.SKIP):
            return
        if decision.kind == "diverged":
            # The first unhealthy step ran on the weights of the step before it, which are therefore suspect too.
            healthy_step = self.snapshots.restore(before_step=self.position.step - self.config.safety.patience)
        if decision.action is Action.ROLL_BACK:
            self._lower_learning_rate(decision.reason, healthy_step)
            return
        self.reporter.incidents([Incident(decision.kind, "stop", decision.reason)])
        if self.position.epoch_totals.utterances == 0:  # once the cause is mended, none of the epoch is missed
            self.position.start_epoch(self.position.epoch)
            self.saved_step = min(self.saved_step, self.position.step - 1)
        self._save_unsaved_steps()
        raise TrainingStopped(
            f"Training stopped at step {self.position.step}: {decision.reason}. The newest checkpoint in "
            f"{self.config.exp_dir} has the last healthy weights, and incidents.jsonl there has every event."
        )

    def _lower_learning_rate(self, reason: str, healthy_step: int) -> None:
        self.step.lr_factor *= self.config.safety.rollback_lr_factor
        outcome = f"going on from the weights of step {healthy_step}, at {self.step.lr_factor:.3g} times the rate"
        incident = Incident("diverged", "rollback", f"{reason}; {outcome}")
        self.position.count(incident.tally())
        self.reporter.incidents([incident])

    def _keep_house(self, result: StepResult) -> None:
        config, step = self.config, self.position.step
        if step % config.log_interval == 0 or step == 1:
            self.reporter.step(result.totals, self.step.curves(result))
            self._watch_scales()
        snapshot_due = config.safety.guard and step % config.safety.snapshot_period == 0
        if (snapshot_due or step % config.average_period == 0) and self._is_healthy():
            if snapshot_due:
                self.snapshots.take(step)
            if self.average and step % config.average_period == 0:
                self.average.update(self.model, step)
        if step % config.valid_interval == 0 and self.position.batch < self.loader.num_batches:
            self._validate()
        if step % config.save_every_n == 0:
            self._ensure_sound_weights()
            self._save(f"checkpoint-{step}.pt")

    def _finish_epoch(self) -> None:
        position, finished = self.position, self.position.epoch
        self.reporter.epoch()
        if position.epoch_totals.utterances == 0:
            self._follow(self.step.guard.out_of_skips())
        self._ensure_sound_weights()
        best = position.note_losses(valid=self._validate())
        position.start_epoch(finished + 1)
        self._save(f"epoch-{finished}.pt", also_as=[f"best-{kind}-loss.pt" for kind in best])

    def _validate(self) -> float | None:
        if not self.data.dev_splits:
            return None
        # A scheduler's SIGKILL follows its SIGTERM too soon to wait for the end of a validation.
        batches = takewhile(lambda _: not self.stop_signal.number, self._dev_batches())
        totals, incidents = validate(self.step, map(self.examples, batches))
        self._stop_on(self.ranks.gather(self.stop_signal.number))
        self.reporter.incidents(incidents)
        self.reporter.validation(totals)
        return totals.per_frame().get("loss")

    def _dev_batches(self) -> Iterator[Batch]:
        rank, world_size = self.ranks.rank, self.ranks.world_size
        for split in self.data.dev_splits:
            yield from eval_batches(self.data, split, self.config.data, rank=rank, world_size=world_size)

    def _watch_scales(self) -> None:
        values = self.scale_watch.values()
        self.reporter.scales(values, self.scale_watch.at_clamp(values))
        self.reporter.incidents(filter(None, [self.scale_watch.drift(values)]))

    def _out_of_steps(self) -> bool:
        return self.config.max_steps is not None and self.position.step >= self.config.max_steps

    def _is_healthy(self) -> bool:
        return self.step.guard.unhealthy_steps == 0 and not any(self.ranks.gather(self.step.weights_fault()))

    def _ensure_sound_weights(self) -> None:
        """A step checks the weights before its update, so the newest update has not been checked yet."""
        if fault := next(filter(None, self.ranks.gather(self.step.weights_fault())), None):
            self._follow(self.step.guard.diverged(fault))

    def _save_unsaved_steps(self) -> None:
        if self.position.step > self.saved_step:
            self._ensure_sound_weights()
            self._save(f"checkpoint-{self.position.step}.pt", last_chance=True)

    def _save_alone(self) -> None:
        """After a crash, here or on another rank. A GPU that has failed gives no weights, and that error is no news."""
        with suppress(RuntimeError):
            if self.ranks.is_leader and self.position.step > self.saved_step and not self.step.weights_fault():
                self._write(f"checkpoint-{self.position.step}.pt", [])

    def _save(self, name: str, also_as: list[str] | None = None, last_chance: bool = False) -> None:
        """A failed save is tried again at the next one. A run that keeps failing stops, as its work would be lost."""
        failure = self.ranks.from_leader(lambda: self._write(name, also_as or []))
        self.failed_saves = self.failed_saves + 1 if failure else 0
        if not failure:
            self.saved_step = self.position.step
        elif last_chance or self.failed_saves >= _MAX_FAILED_SAVES:
            raise UserError(f"{failure}. Free some space; the same command then resumes from step {self.saved_step}.")

    def _write(self, name: str, also_as: list[str]) -> str | None:
        assert self.average is not None
        path = self.config.exp_dir / name
        unhealthy_steps = self.step.guard.unhealthy_steps
        if not unhealthy_steps:
            self.average.update(self.model, self.position.step)
        contents = restore.run_contents(self.step, self.position, self.average, self.loader.num_batches)
        contents.update(model_contents(self.model, self.tokenizer.to_bytes(), self.data.language))
        if unhealthy_steps:
            healthy = self.snapshots.newest_before(self.position.step - unhealthy_steps)
            restore.put_healthy_state_first(contents, healthy)
            detail = f"{name} has the weights of step {healthy.step}, as {unhealthy_steps} in a row were unhealthy"
            self.reporter.incidents([Incident("unhealthy-at-save", "warn", detail)])
        try:
            save_checkpoint(path, contents, also_as, self.config.keep_last_k)
        except OSError as error:
            failure = f"could not write {path}: {error.strerror}"
            self.reporter.incidents([Incident("save-failed", "warn", failure)])
            return failure
        logger.info("Saved %s", path)
        return None
