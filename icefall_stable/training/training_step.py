"""One training step: screen the batch, get a gradient, let the guard decide, and update the weights."""

import hashlib
import logging
import math
from collections import Counter
from dataclasses import dataclass

from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.errors import UserError
from icefall_stable.model.scales import log_scales
from icefall_stable.model.transducer import Transducer
from icefall_stable.options import config_values, per_rank_flags
from icefall_stable.training.cluster.ranks import Ranks
from icefall_stable.training.config import TrainConfig, screen_for
from icefall_stable.training.diagnose.dumps import Dump, DumpWriter, needs_dump
from icefall_stable.training.guard.decisions import Action, Decision, Guard
from icefall_stable.training.guard.incidents import Incident
from icefall_stable.training.guard.triage import RankReport, Triage
from icefall_stable.training.guard.weights import ScaleWatch, WeightCheck
from icefall_stable.training.step.exchange import GradientExchange
from icefall_stable.training.step.metrics import Totals
from icefall_stable.training.step.objective import Examples, Objective
from icefall_stable.training.step.optimizer import LossScale, make_optimizer, set_schedule
from icefall_stable.training.step.passes import Accumulation, Passes

logger = logging.getLogger(__name__)


class RefusedBatch(UserError):
    """`--t-less-than-s error` has met such an utterance. All ranks raise this together."""


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    decision: Decision
    reports: list[RankReport]

    @property
    def totals(self) -> Totals:
        """What was trained on: nothing, if the step was not applied."""
        applied = self.decision.action is Action.APPLY
        return sum((report.totals for report in self.reports if applied), Totals())

    @property
    def incidents(self) -> list[Incident]:
        return [incident for report in self.reports for incident in report.incidents]

    def counts(self) -> Counter[str]:
        """What this step adds to its epoch's summary."""
        counts = sum((incident.tally() for incident in self.incidents), Counter[str]())
        counts["steps skipped"] += self.decision.action is not Action.APPLY
        counts["tokens"] += sum(report.tokens for report in self.reports)
        counts["unknown tokens"] += sum(report.unknown_tokens for report in self.reports)
        return counts


def step_seed(seed: int, step: int, rank: int) -> int:
    """Each step draws from a seed of its own, so a resumed run needs no stored random state."""
    return int.from_bytes(hashlib.sha256(f"{seed} {step} {rank}".encode()).digest()[:7], "little")


def compiler_incidents(passes: Passes) -> list[Incident]:
    """The compiler's failure, if it has not been reported yet."""
    failure, passes.compiler_failure = passes.compiler_failure, None
    return [Incident("compiler-failure", "warn", f"{failure}, so the layers now run without it")] if failure else []


class TrainingStep:
    """Owns the optimizer and the guard. It works without a trainer: `TrainingStep(model, TrainConfig()).run(...)`."""

    def __init__(
        self, model: Transducer, config: TrainConfig, ranks: Ranks | None = None, dumps: DumpWriter | None = None
    ) -> None:
        self.model, self.config, self.ranks, self.dumps = model, config, ranks or Ranks(), dumps
        self.optimizer, self.scheduler = make_optimizer(model, config.optim)
        self.lr_factor = 1.0  # lowered by each rollback
        self.last_step = math.inf  # where --lr-fade ends
        self.loss_scale = LossScale(enabled=config.optim.precision == "fp16")
        self.guard = Guard(config.safety)
        self.weight_check = WeightCheck(dict(model.named_parameters()))
        self.scale_watch = ScaleWatch(log_scales(model), config.optim.clamp)
        self.screen = screen_for(model, config)
        self.passes = Passes(
            Objective(model, config.loss, config.optim.precision),
            measure_gradient=config.safety.guard or self.loss_scale.enabled,
            accumulation=Accumulation(config.optim.accum_grad, config.batches.max_duration),
        )
        if self.ranks.world_size > 1:
            self.passes.exchange = GradientExchange(self.passes.parameters, self.ranks)

    def run(self, examples: Examples, step: int, epoch: int, report: RankReport | None = None) -> StepResult:
        """`step` and `epoch` count from 1. Whatever `report` already holds reaches the other ranks."""
        report = report or RankReport()
        self._set_schedule(step, epoch)
        if exchange := self.passes.exchange:
            exchange.begin()
        self._compute_gradient(examples, step, report)
        report.sent_outdated_gradient = exchange is not None and exchange.send_rest()
        self._record(examples, step, epoch, report)

        reports = self.ranks.gather(report)
        if exchange:
            exchange.finish(any(report.sent_outdated_gradient for report in reports))
        if error := next((report.user_error for report in reports if report.user_error), None):
            raise RefusedBatch(error)
        decision = self.guard.decide(reports)
        if decision.action is Action.APPLY:
            self.optimizer.step()
            # The scale that one outsized gradient needed would make thousands of ordinary ones underflow.
            usual = [report for report in reports if all(one.kind != "gradient-spike" for one in report.incidents)]
            self.loss_scale.update(min((report.loss_scale for report in usual), default=math.inf))
        self.passes.clear_gradients()
        return StepResult(decision, reports)

    def weights_fault(self) -> str | None:
        return self.weight_check.fault() if self.config.safety.guard else None

    def curves(self, result: StepResult) -> dict[str, float]:
        rates = zip(self.scheduler.get_last_lr(), self.optimizer.param_groups, strict=True)
        curves = {"learning_rate": max(rate / max(1.0, group.get("rate_factor", 1.0)) for rate, group in rates)}
        curves["grad_norm"] = max(report.gradient_norm for report in result.reports)
        return {**curves, "grad_scale": self.loss_scale.value} if self.loss_scale.enabled else curves

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.optimizer, checkpoint.scheduler = self.optimizer.state_dict(), self.scheduler.state_dict()
        checkpoint.loss_scale, checkpoint.guard = self.loss_scale.state_dict(), self.guard.state_dict()
        checkpoint.lr_factor = self.lr_factor

    def restore(self, checkpoint: Checkpoint) -> None:
        """The schedule is not loaded: it follows from the flags and the step."""
        config = self.config
        try:
            if checkpoint.optimizer:
                self.optimizer.load_state_dict(checkpoint.optimizer)
            else:
                logger.warning("%s has no optimizer state, so the optimizer starts afresh.", checkpoint.path)
            self.loss_scale.load_state_dict(checkpoint.loss_scale)
            self.guard.load_state_dict(checkpoint.guard)
        except (ValueError, KeyError) as error:
            raise UserError(
                f"The optimizer state in {checkpoint.path} does not fit its model ({error}). "
                "Use the weights alone, with --init-from in a new --exp-dir."
            ) from None
        # A rate that is chosen anew is meant as it stands.
        if checkpoint.lr_factor != 1 and checkpoint.flags.get("initial_lr") == config.optim.initial_lr:
            self.lr_factor = checkpoint.lr_factor
            logger.info("After earlier rollbacks, the learning rate is %.3g times what the flags say.", self.lr_factor)
        for part in (config.loss, config.corpus, config.sampling, config.batches, config.augment):
            shared = {name: value for name, value in config_values(part).items() if name not in per_rank_flags(part)}
            if any(checkpoint.flags.get(name, value) != value for name, value in shared.items()):
                self.guard.forget_baselines()

    def _set_schedule(self, step: int, epoch: int) -> None:
        fade = self.config.optim.fade(step, self.last_step)
        set_schedule(self.scheduler, self.config.optim.initial_lr * self.lr_factor * fade, step, epoch)
        loss = self.config.loss
        if loss.loss_warmup == "stages" and loss.pruned_loss_scale(step) != loss.pruned_loss_scale(step - 1):
            self.guard.expect_larger_gradients()
        if self.model.topology.has_joiner and self.model.ctc_output is not None:
            if loss.follows_ctc(step):
                self.model.simple_am_proj.load_state_dict(self.model.ctc_output.state_dict())
            if loss.follows_ctc(step) != loss.follows_ctc(step - 1):
                self.guard.forget_baselines()

    def _compute_gradient(self, examples: Examples, step: int, report: RankReport) -> None:
        try:
            examples, report.incidents = self.screen(examples)
        except UserError as error:
            report.user_error = str(error)  # raised on all ranks together
            return
        triage = Triage(self.passes, self.loss_scale, step, self._seed(step), report)
        if not self.config.safety.guard:
            triage.compute_unchecked_gradient(examples)
            return
        triage.weights_fault = self.weight_check.start()
        triage.compute_gradient(examples, self.guard.usual_norm, self.guard.norm_limit)
        report.weights_fault = triage.weights_fault()

    def _record(self, examples: Examples, step: int, epoch: int, report: RankReport) -> None:
        report.incidents[:0] = compiler_incidents(self.passes)
        for incident in report.incidents:
            incident.step, incident.epoch, incident.rank = step, epoch, self.ranks.rank
        if self.dumps and (serious := list(filter(needs_dump, report.incidents))):
            scale, limit = min(report.loss_scale, self.loss_scale.value), self.guard.norm_limit
            self.dumps.write(Dump(examples, self.model, self.config, step, self._seed(step), scale, limit, serious))

    def _seed(self, step: int) -> int:
        return step_seed(self.config.seed, step, self.ranks.rank)
