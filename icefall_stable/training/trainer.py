"""The one trainer: epochs of steps, with validation, checkpoints and rollbacks."""

import logging
from dataclasses import dataclass
from itertools import chain

from icefall_stable.checkpoint.training_data import TrainingData
from icefall_stable.data.loading.loader import TrainLoader
from icefall_stable.data.prepared import PreparedData
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.errors import Interrupted, UserError
from icefall_stable.text.labels import Labels
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.training.choice import Chooser
from icefall_stable.training.cluster.signals import signal_name
from icefall_stable.training.context import RunContext
from icefall_stable.training.evaluation import Evaluation, Evaluator
from icefall_stable.training.guard.decisions import Action, Decision
from icefall_stable.training.guard.incidents import Incident
from icefall_stable.training.guard.triage import RankReport
from icefall_stable.training.report.reporter import Reporter
from icefall_stable.training.state.copies import RunningAverage, Snapshots
from icefall_stable.training.state.progress import BestEpochs, Position
from icefall_stable.training.state.saver import SaveFailed, Saver
from icefall_stable.training.step.objective import Examples
from icefall_stable.training.styling import style_labels
from icefall_stable.training.training_step import RefusedBatch, StepResult, TrainingStep

logger = logging.getLogger(__name__)


class TrainingStopped(UserError):
    """The guard has given up. The message has the diagnosis and names a usable checkpoint."""

    exit_status = 3


@dataclass(kw_only=True)
class Trainer:
    """One rank's loop over the parts that `build_trainer` made. All ranks make the same calls in the same order."""

    context: RunContext
    data: PreparedData
    training_data: TrainingData
    tokenizer: Tokenizer
    loader: TrainLoader
    step: TrainingStep
    position: Position
    average: RunningAverage
    snapshots: Snapshots
    evaluator: Evaluator
    best: BestEpochs
    chooser: Chooser
    reporter: Reporter
    saver: Saver

    def __post_init__(self) -> None:
        self.config, self.ranks, self.journal = self.context.config, self.context.ranks, self.context.journal
        self.model, self.stop_signal = self.step.model, self.ranks.watchdog.stop

    def run(self) -> None:
        try:
            while self._has_epochs_left():
                self._train_epoch()
            self._save_unsaved_steps()
            average = None if self._awaits_transducer() else self.chooser.score_average(self.tokenizer)
            self._stop_on(self.ranks.gather(self.stop_signal.number))
            self.chooser.choose(average)
        except BaseException as error:
            stands_in = self.ranks.stands_in_for_leader(error) and self.journal.shares_leaders_folder()
            if (self.ranks.is_leader or stands_in) and not isinstance(error, SaveFailed):
                self.saver.save_alone()
            if isinstance(error, TrainingStopped | Interrupted):
                self.chooser.report()
            raise
        if self._awaits_transducer():
            logger.warning("The run has ended within --ctc-first-steps, so its transducer is still untrained.")
        logger.info("Done after %d steps. The checkpoints are in %s.", self.position.step, self.config.exp_dir)
        self.chooser.report()

    def score_start(self) -> None:
        start = self.chooser.score_start(self.tokenizer)
        self._stop_on(self.ranks.gather(self.stop_signal.number))
        self.chooser.keep_start(start)
        self.chooser.warn_if_unchecked()
        self.chooser.choose()

    def style_labels(self) -> None:
        if isinstance(self.tokenizer, Labels) and self.position.epoch <= self.config.num_epochs:
            texts_key = ascii(sorted(self.training_data.splits.items())).encode()
            try:
                style_labels(self.context, self.model, self.tokenizer, texts_key, self._stop_on)
            except Interrupted:
                if self.position.step == 0:  # or else the next start would lack the run's flags and the start's scores
                    self.saver.save("checkpoint-0.pt")
                raise

    def lower_learning_rate(self, reason: str, healthy_step: int) -> None:
        self.step.lr_factor *= self.config.safety.rollback_lr_factor
        outcome = f"going on from the weights of step {healthy_step}, at {self.step.lr_factor:.3g} times the rate"
        incident = Incident("diverged", "rollback", f"{reason}; {outcome}")
        self.position.epoch_counts.update(incident.tally())
        self.journal.record(incident)

    def save_epoch(self, epoch: int) -> None:
        self.journal.restore_if_deleted()
        self.saver.save(f"epoch-{epoch}.pt", also_as=self.best.files(epoch))

    def watch_scales(self) -> None:
        watch = self.step.scale_watch
        self.reporter.scales(values := watch.values(), watch.at_clamp(values))
        if drift := watch.drift(values):
            self.journal.record(drift)

    def _has_epochs_left(self) -> bool:
        if self.position.epoch > self.config.num_epochs or self._out_of_steps():
            return False
        finished, patience = self.position.epoch - 1, self.config.early_stop_patience
        if reason := self.best.reason_to_stop(finished, patience) or self.chooser.reason_to_stop(finished):
            self.journal.record(Incident("no-improvement", "stop", reason))
        return not reason

    def _train_epoch(self) -> None:
        position = self.position
        for batch in self.ranks.watchdog.steps(self.loader.batches(position.epoch, start=position.batch)):
            result = self._train_on(Examples.of(batch, self.tokenizer))
            self._follow(result.decision)
            self._run_periodic_tasks(result)
            self._stop_on([report.signal for report in result.reports])
            if self._out_of_steps() and not position.ends_epoch:
                self.reporter.epoch("so far")
                return
        self._finish_epoch()

    def _train_on(self, examples: Examples) -> StepResult:
        tokens = list(chain.from_iterable(examples.tokens))
        unknown = tokens.count(self.tokenizer.unk_id)
        report = RankReport(tokens=len(tokens), unknown_tokens=unknown, signal=self.stop_signal.number)
        try:
            result = self.step.run(examples, self.position.step + 1, self.position.epoch, report)
        except RefusedBatch as error:
            self.journal.record(Incident("t-less-than-s", "stop", str(error), step=self.position.step + 1))
            self._save_unsaved_steps()
            raise
        self.position.advance(result.totals)
        self.journal.note_step()
        self.position.epoch_counts.update(result.counts())
        self.journal.record(*result.incidents)
        self.reporter.progress()
        return result

    def _stop_on(self, signals: list[int]) -> None:
        if number := max(signals):
            self._save_unsaved_steps()
            stopped = f"Stopped by {signal_name(number)} after step {self.position.step}"
            raise Interrupted(number, f"{stopped}. The same command continues the run.")

    def _follow(self, decision: Decision) -> None:
        if decision.action in (Action.APPLY, Action.SKIP):
            return
        if decision.kind == "diverged":
            # The first unhealthy step ran on the weights of the step before it, which are therefore suspect too.
            healthy_step = self.snapshots.roll_back(before_step=self.position.step - self.config.safety.patience)
        if decision.action is Action.ROLL_BACK:
            self.lower_learning_rate(decision.reason, healthy_step)
            return
        self.journal.record(Incident(decision.kind, "stop", decision.reason))
        if self.position.epoch_totals.utterances == 0:  # once the cause is mended, none of the epoch is missed
            self.position.start_epoch(self.position.epoch)
            self.saver.saved_step = min(self.saver.saved_step, self.position.step - 1)
        self._save_unsaved_steps()
        raise TrainingStopped(
            f"Training stopped at step {self.position.step}: {decision.reason}. The newest checkpoint in "
            f"{self.config.exp_dir} has the last healthy weights, and incidents.jsonl there has every event."
        )

    def _run_periodic_tasks(self, result: StepResult) -> None:
        config, step = self.config, self.position.step
        if step % config.log_interval == 0 or step == 1:
            self.reporter.step(result.totals, self.step.curves(result))
            self.watch_scales()
        # The average follows from the step alone, so that it is the same however often the run is interrupted.
        saves = step % config.save_every_n == 0 or self.position.ends_epoch
        if (saves or step % config.average_period == 0) and self._is_healthy():
            self.average.update(step)
        snapshot_due = config.safety.guard and step % config.safety.snapshot_period == 0
        if snapshot_due and all(self.ranks.gather(self._is_healthy())):
            self.snapshots.take(step)
        self.journal.restore_if_deleted()
        self.saver.retry()
        if step % config.valid_interval == 0 and not self.position.ends_epoch:
            self._evaluate()
        if step % config.save_every_n == 0:
            self._ensure_sound_weights()
            self.saver.save(f"checkpoint-{step}.pt")

    def _finish_epoch(self) -> None:
        position, finished = self.position, self.position.epoch
        self.reporter.epoch()
        if position.epoch_totals.utterances == 0:
            self._follow(self.step.guard.out_of_skips())
        self._ensure_sound_weights()
        evaluation = self._evaluate()
        if not self._awaits_transducer():  # `decode` would use the transducer, which has learnt nothing yet
            # While the guard is in doubt, the epoch's file gets other weights than those that were scored.
            scored = Evaluation(evaluation.totals) if self.step.guard.unhealthy_steps else evaluation
            self.best.note(finished, position.epoch_totals, scored.totals, scored.error_rate)
            self.chooser.note_epoch(finished, scored.scores)
        position.start_epoch(finished + 1)
        self.save_epoch(finished)
        self.chooser.choose()

    def _evaluate(self) -> Evaluation:
        by_ctc = self._awaits_transducer()
        evaluation = self.evaluator.evaluate(self.model, SearchConfig("ctc_greedy_search") if by_ctc else None)
        self._stop_on(self.ranks.gather(self.stop_signal.number))
        self.journal.record(*evaluation.incidents)
        if self.evaluator.sets:
            self.reporter.evaluation(evaluation.totals, evaluation.scores, by_ctc)
        self.journal.restore_if_deleted()
        return evaluation

    def _awaits_transducer(self) -> bool:
        return self.config.loss.trains_ctc_alone(self.position.step) and self.model.topology.has_joiner

    def _out_of_steps(self) -> bool:
        return self.config.max_steps is not None and self.position.step >= self.config.max_steps

    def _is_healthy(self) -> bool:
        return self.step.guard.unhealthy_steps == 0 and not self.step.weights_fault()

    def _ensure_sound_weights(self) -> None:
        """A step checks the weights before its update, so the newest update has not been checked yet."""
        if fault := next(filter(None, self.ranks.gather(self.step.weights_fault())), None):
            self._follow(self.step.guard.diverged(fault))

    def _save_unsaved_steps(self) -> None:
        if self.saver.has_unsaved_steps:
            self._ensure_sound_weights()
            self.saver.save(f"checkpoint-{self.position.step}.pt", last_chance=True)
