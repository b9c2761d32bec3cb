"""The guard: from all ranks' reports on a step, one decision. It sees nothing else, so all ranks decide alike."""

import enum
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from icefall_stable.options import Options, option
from icefall_stable.training.guard.triage import RankReport
from icefall_stable.training.step.metrics import Totals

_HISTORY = 100
_STEPS_FOR_A_BASELINE = 5
_GROWTH_WITH_PRUNED_LOSS = 4.0
# A watched loss counts as diverged at this multiple of its best level, and at least this far above it, per frame.
_DIVERGED_LOSS_FACTOR = 3.0
_DIVERGED_LOSS_MARGIN = 0.3


@dataclass(frozen=True)
class GuardConfig(Options):
    """Guard."""

    guard: bool = option(True, "check features, losses, gradients and weights; false trains on whatever comes")
    t_less_than_s: str = option(
        "drop", "for an utterance with more tokens than encoder frames", choices=("keep", "drop", "skip-batch", "error")
    )
    spike_factor: float = option(10.0, "limit a gradient whose norm is this many times the recent median", above=1)
    patience: int = option(8, "roll back after this many unhealthy steps in a row", minimum=1)
    snapshot_period: int = option(100, "steps between the in-memory states that a rollback returns to", minimum=1)
    rollback_lr_factor: float = option(0.5, "each rollback multiplies the learning rate by this", above=0, maximum=1)
    max_rollbacks: int = option(5, "stop instead of rolling back more often than this", minimum=0)
    max_skips: int = option(50, "stop when more than this many of the last 100 steps were skipped", minimum=0)
    max_skips_in_a_row: int = option(15, "stop when more than this many steps in a row were skipped", minimum=0)
    max_dump_mb: float = option(2000.0, "disk space for each rank's dumps in bad-batches/; 0 writes none", minimum=0)


class Action(enum.Enum):
    APPLY = "apply"
    SKIP = "skip"
    ROLL_BACK = "rollback"
    STOP = "stop"


@dataclass(frozen=True)
class Decision:
    """`kind` and `reason` explain a rollback or a stop."""

    action: Action
    kind: str = ""
    reason: str = ""


class Guard:
    """Remembers what healthy steps look like, and how much of its budgets the run has used."""

    def __init__(self, config: GuardConfig) -> None:
        self.config = config
        self.norms: deque[float] = deque(maxlen=_HISTORY)
        self.losses: deque[float] = deque(maxlen=_HISTORY)
        self.skips: deque[str] = deque(maxlen=_HISTORY)  # the cause of each skipped step, "" for the others
        self.best_loss = math.inf
        # The joiner can diverge while the simple loss, which does not pass through it, stays as it was.
        self.pruned_losses: deque[float] = deque(maxlen=_HISTORY)
        self.best_pruned_loss = math.inf
        self.unhealthy_steps = 0
        self.skips_in_a_row = 0
        self.rollbacks = 0

    @property
    def usual_norm(self) -> float:
        if len(self.norms) >= _STEPS_FOR_A_BASELINE:
            return median(self.norms)
        return max(self.norms, default=math.inf)

    @property
    def norm_limit(self) -> float:
        return self.config.spike_factor * self.usual_norm

    def decide(self, reports: Sequence[RankReport]) -> Decision:
        totals = sum((report.totals for report in reports), Totals())
        if not self.config.guard:
            return Decision(Action.APPLY if totals.utterances else Action.SKIP)
        if fault := next((report.weights_fault for report in reports if report.weights_fault), None):
            return self.diverged(fault)
        if symptom := self._symptom(reports, totals):
            self.unhealthy_steps += 1
            if self.unhealthy_steps >= self.config.patience:
                return self.diverged(f"{self.unhealthy_steps} unhealthy steps in a row, the last with {symptom}")
        elif totals.frames:
            self._learn(reports, totals)
        self.skips.append(_skip_cause(reports, totals))
        self.skips_in_a_row = self.skips_in_a_row + 1 if self.skips[-1] else 0
        if sum(map(bool, self.skips)) > self.config.max_skips or self.skips_in_a_row > self.config.max_skips_in_a_row:
            return self.out_of_skips()
        return Decision(Action.SKIP if self.skips[-1] else Action.APPLY)

    def diverged(self, reason: str) -> Decision:
        if self.rollbacks >= self.config.max_rollbacks:
            advice = "Lower --initial-lr, raise --warm-step or try --precision fp32; --max-rollbacks allows more tries"
            decision = Decision(Action.STOP, "diverged", f"{reason}, after {self.rollbacks} rollbacks. {advice}")
            self.rollbacks = 0  # a restart has the whole budget again
        else:
            decision = Decision(Action.ROLL_BACK, "diverged", reason)
            self.rollbacks += 1
        # Going back is the remedy for the skips that led to it.
        for _ in range(min(self.unhealthy_steps, len(self.skips))):
            self.skips.pop()
        self.unhealthy_steps = self.skips_in_a_row = 0
        self.expect_larger_gradients()  # if gradients have only reached a new level, it is learnt rather than fought
        return decision

    def out_of_skips(self) -> Decision:
        causes = Counter(filter(None, self.skips))
        listed = ", ".join(f"{count} for {cause}" for cause, count in causes.most_common())
        reason = f"{causes.total()} of the last {len(self.skips)} steps were skipped: {listed}. "
        if "t-less-than-s" in causes:
            reason += "Try --t-less-than-s keep --rnnt-type regular or, in a new --exp-dir, a larger vocabulary or "
            reason += "--subsampling-factor 2"
        else:
            reason += "Run `icefall-stable check-data` on the data, and `icefall-stable replay` on a dump"
        # A restart, once the cause is mended, has the whole budget again.
        self.skips.clear()
        self.skips_in_a_row = 0
        return Decision(Action.STOP, "too-many-skips", reason)

    def expect_larger_gradients(self) -> None:
        """As when the pruned loss gains weight. The raised level gives way to the real one within a few steps."""
        raised = [_GROWTH_WITH_PRUNED_LOSS * self.usual_norm] * _STEPS_FOR_A_BASELINE
        self.norms = deque(filter(math.isfinite, raised), maxlen=_HISTORY)

    def forget_baselines(self) -> None:
        """Call when data or losses have changed, so that the usual levels no longer apply."""
        self.norms.clear()
        self.losses.clear()
        self.pruned_losses.clear()
        self.best_loss = self.best_pruned_loss = math.inf

    def _symptom(self, reports: Sequence[RankReport], totals: Totals) -> str | None:
        for report in reports:
            if report.suspects_model:
                return f"{report.incidents[-1].kind} ({report.incidents[-1].detail})"
        pruned = totals.per_frame().get("pruned_loss", -math.inf)
        for name, loss, best in ((*_watched_loss(totals), self.best_loss), ("pruned", pruned, self.best_pruned_loss)):
            if loss > max(_DIVERGED_LOSS_FACTOR * best, best + _DIVERGED_LOSS_MARGIN):
                return f"a {name} loss of {loss:.3g} per frame where {best:.3g} was usual"
        return None

    def _learn(self, reports: Sequence[RankReport], totals: Totals) -> None:
        self.unhealthy_steps = 0
        if norm := max(report.gradient_norm for report in reports):
            self.norms.append(norm)
        self.best_loss = _best_after(self.best_loss, self.losses, _watched_loss(totals)[1])
        if pruned := totals.per_frame().get("pruned_loss"):  # it is 0 while only a CTC head trains
            self.best_pruned_loss = _best_after(self.best_pruned_loss, self.pruned_losses, pruned)

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "config"}
        return {name: list(value) if isinstance(value, deque) else value for name, value in state.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, deque(value, maxlen=_HISTORY) if isinstance(value, list) else value)


def _best_after(best: float, recent: deque[float], loss: float) -> float:
    recent.append(loss)
    return min(best, median(recent)) if len(recent) >= _STEPS_FOR_A_BASELINE else best


def _watched_loss(totals: Totals) -> tuple[str, float]:
    """The loss per frame that shows divergence: one that no warm-up weighs. A model may have only a CTC head."""
    losses = totals.per_frame()
    if "simple_loss" not in losses and "pruned_loss" in losses:  # a published transducer's, which has no warm-up
        return "pruned", losses["pruned_loss"]
    if not losses.get("simple_loss") and "ctc_loss" in losses:
        return "CTC", losses["ctc_loss"]
    return "simple", losses.get("simple_loss", -math.inf)


def _skip_cause(reports: Sequence[RankReport], totals: Totals) -> str:
    """A non-finite gradient on any rank skips the step on all. Otherwise it counts if any rank has a gradient."""
    incidents = [incident for report in reports for incident in report.incidents]
    if any(incident.kind == "non-finite-gradient" for incident in incidents):
        return "non-finite-gradient"
    if totals.utterances:
        return ""
    causes = Counter(incident.kind for incident in incidents if incident.action in ("skip", "drop"))
    return causes.most_common(1)[0][0] if causes else "empty-batch"
