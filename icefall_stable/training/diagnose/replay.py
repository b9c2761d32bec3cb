"""Run a dumped batch again, and say where it first goes wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from icefall_stable.data.loading.batch import Batch
from icefall_stable.model.scaled import Scaled, ScaledEmbedding
from icefall_stable.model.scales import log_scales
from icefall_stable.model.speed import tune_gpu
from icefall_stable.optim.lists import tensor_norms
from icefall_stable.training.config import screen_for
from icefall_stable.training.device import check_device_can_run, choose_device
from icefall_stable.training.diagnose.dumps import Dump, read_dump
from icefall_stable.training.diagnose.pictures import draw_utterances
from icefall_stable.training.diagnose.tracing import OUTPUT, traced
from icefall_stable.training.guard.screening import describe_bad_features
from icefall_stable.training.guard.triage import RankReport, Triage, describe_error, outliers
from icefall_stable.training.guard.weights import ScaleWatch
from icefall_stable.training.step.objective import Examples, Objective
from icefall_stable.training.step.optimizer import LossScale
from icefall_stable.training.step.passes import Accumulation, Pass, Passes, seed_everything

_UTTERANCES_DRAWN = 4
_CHECK_AUDIO = "Listen to the recording, run `icefall-stable check-data`, and compute its features again."
_INSPECT = "Run `icefall-stable inspect` on the dump, and repair a checkpoint with `inspect --repair`."


@dataclass(frozen=True)
class Finding:
    """`stage` is input, parameter, forward, loss, backward, exception or memory. `place` names the tensor or module."""

    stage: str
    place: str
    explanation: str
    cut_ids: list[str] = field(default_factory=list)


class Replay:
    """A dumped batch, ready to run again. The precision and the loss's back end are the run's, unless given."""

    def __init__(
        self, path: Path, device: str = "auto", precision: str | None = None, backend: str | None = None
    ) -> None:
        self.dump, self.device = read_dump(path), choose_device(device)
        self.precision, loss = precision or self.dump.config.optim.precision, self.dump.config.loss
        self._loss = replace(loss, loss_backend=backend or loss.loss_backend)
        check_device_can_run(self.device, self._loss.loss_backend, self.precision)
        self.dump.model.to(self.device)

    def findings(self, precision: str | None = None) -> list[Finding]:
        with tune_gpu():  # as in training
            return replay(self.dump, Objective(self.dump.model.train(), self._loss, precision or self.precision))

    def draw(self, findings: list[Finding], path: Path) -> list[str]:
        """Draw the first few utterances that the findings or training blame, and return their ids."""
        dump = self.dump
        named = [cut_id for source in (findings, dump.incidents) for item in source for cut_id in item.cut_ids]
        if shown := (list(dict.fromkeys(named)) or dump.examples.cut_ids)[:_UTTERANCES_DRAWN]:
            draw_utterances(Objective(dump.model.eval(), self._loss), dump.examples, shown, path)
        return shown


def replay(dump: Dump, objective: Objective) -> list[Finding]:
    """The causes, earliest first. Empty when the fault does not recur."""
    findings = list(_bad_inputs(dump.examples.batch, dump.model.encoder.front_end.frames_per_second))
    if broken := _bad_parameter(objective.model):
        return [*findings, broken]
    examples, _ = screen_for(dump.model, dump.config).lenient()(dump.examples)
    return findings + _Replayer(dump, objective, examples).findings() if len(examples) else findings


def _bad_inputs(batch: Batch, frames_per_second: float) -> Iterator[Finding]:
    for cut_id, row, length in zip(batch.cut_ids, batch.features, batch.lengths, strict=True):
        if fault := describe_bad_features(row[:length], frames_per_second):
            problem = f"The features are bad before the model sees them: {fault}. {_CHECK_AUDIO}"
            yield Finding("input", "features", problem, [cut_id])


@torch.no_grad()
def _bad_parameter(model: torch.nn.Module) -> Finding | None:
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            return Finding("parameter", name, f"The parameter {name} is not finite. Use an earlier checkpoint.")
    for name, module in model.named_modules():
        if isinstance(module, Scaled | ScaledEmbedding) and not module.get_weight().isfinite().all():
            scale = module.weight_scale if isinstance(module, Scaled) else module.scale
            problem = f"The weight of {name} overflows float32 once its log-scale of {float(scale):.2f} is applied."
            return Finding("parameter", f"{name}.weight", f"{problem} No utterance is to blame. {_INSPECT}")
    return None


class _Replayer:
    def __init__(self, dump: Dump, objective: Objective, examples: Examples) -> None:
        self.dump, self.objective, self.examples = dump, objective, examples
        accumulation = Accumulation(dump.config.optim.accum_grad, dump.config.batches.max_duration)
        self.passes = Passes(objective, accumulation=accumulation)
        self.loss_scale = dump.loss_scale if objective.precision == "fp16" else 1.0

    def findings(self) -> list[Finding]:
        try:
            result = self._run_without_routine_overflow()
        except Exception as error:
            guilty = [cut for cut, alone in self._each_alone().items() if alone is None]
            return [Finding("exception", type(error).__name__, f"The pass raises {describe_error(error)}.", guilty)]
        if result.out_of_memory:
            cut_ids = [self.examples.cut_ids[index] for index in result.out_of_memory]
            return [Finding("memory", "memory", "It does not fit even alone. Cut it into shorter pieces.", cut_ids)]
        if result.non_finite or not math.isfinite(result.gradient_norm):
            return [self._first_non_finite(result)]
        return [self._spike(result.gradient_norm)] if result.gradient_norm > self.dump.norm_limit else []

    def _run_without_routine_overflow(self) -> Pass:
        """The stored loss scale suited what training kept of the batch. The whole of it may need a lower one."""
        scale = LossScale(enabled=self.objective.precision == "fp16")
        triage = Triage(self.passes, scale, self.dump.step, self.dump.seed, RankReport())
        result = triage.run(self.examples, self.loss_scale)
        self.loss_scale = triage.report.loss_scale
        return result

    def _each_alone(self) -> dict[str, float | None]:
        norms = self.passes.norms_alone(self.examples, self.dump.step, self.dump.seed, self.loss_scale)
        return dict(zip(self.examples.cut_ids, norms, strict=True))

    def _first_non_finite(self, result: Pass) -> Finding:
        forward, backward = self._trace()
        if forward:
            scales = ScaleWatch(log_scales(self.objective.model), None)
            drift = scales.drift(scales.values())
            return replace(forward, explanation=f"{forward.explanation} The {drift.detail}.") if drift else forward
        if result.non_finite:
            cut_ids = [self.examples.cut_ids[index] for index in result.non_finite]
            reason = next(iter(result.non_finite.values()))
            return Finding("loss", "loss", f"Every module's output is finite, but {reason}.", cut_ids)
        guilty = [cut for cut, norm in self._each_alone().items() if norm is None or not math.isfinite(norm)]
        if backward:
            return replace(backward, cut_ids=guilty)
        self.passes.run(self.examples, self.dump.step, self.dump.seed, self.loss_scale)
        name = self._largest_gradient()
        return Finding("backward", name, f"The losses are finite, but the gradient of {name} overflows.", guilty)

    def _trace(self) -> tuple[Finding | None, Finding | None]:
        """The first non-finite output, and the first non-finite gradient of an output."""
        first: dict[str, Finding] = {}
        before = f"Just before, the features reached {float(self.examples.batch.features.abs().max()):.3g}."

        def observe(name: str, direction: str, tensor: Tensor) -> None:
            nonlocal before
            if direction in first:
                return
            if tensor.isfinite().all():
                before = f"Just before, {name} reached {float(tensor.detach().abs().max()):.3g}."
            elif direction == OUTPUT:
                problem = f"Going forward, the output of {name} is the first that is not finite. {before}"
                first[direction] = Finding("forward", name, problem, self._bad_rows(tensor))
            else:
                problem = f"The losses are finite. Going backward, the gradient that reaches {name} is the first that "
                first[direction] = Finding("backward", name, problem + "is not, so what reads its output is the cause.")

        seed_everything(self.dump.seed)
        with traced(self.objective.model, observe):
            (self.objective(self.examples, self.dump.step).total.sum() * self.loss_scale).backward()
        return first.pop(OUTPUT, None), next(iter(first.values()), None)

    def _bad_rows(self, tensor: Tensor) -> list[str]:
        if tensor.ndim < 3 or len(tensor) != len(self.examples):
            return []
        finite = tensor.isfinite().flatten(1).all(dim=1).tolist()
        return [cut for cut, good in zip(self.examples.cut_ids, finite, strict=True) if not good]

    def _spike(self, norm: float) -> Finding:
        name = self._largest_gradient()
        guilty = [self.examples.cut_ids[n] for n in outliers(list(self._each_alone().values()), self.dump.norm_limit)]
        problem = f"The gradient is finite, but its norm is {norm:.3g} where the limit was {self.dump.norm_limit:.3g}."
        advice = "Check that the transcript matches the audio." if guilty else "No single utterance explains it."
        return Finding("backward", name, f"{problem} The largest part belongs to {name}. {advice}", guilty)

    def _largest_gradient(self) -> str:
        gradients = {name: p.grad for name, p in self.objective.model.named_parameters() if p.grad is not None}
        norms = tensor_norms(list(gradients.values()))
        return list(gradients)[int(norms.nan_to_num(nan=math.inf).argmax())]
