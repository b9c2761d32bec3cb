"""Train with a seeded mix of faults, and check the run's own record against what was injected."""

import logging
import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import batch_checkpoints, epoch_checkpoints
from icefall_stable.checkpoint.contents import model_weights, read_checkpoint
from icefall_stable.console import format_table
from icefall_stable.data.loader import TrainLoader
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.experiments.faults import FAULTS, Fault, Injector
from icefall_stable.experiments.runs import free_port, refuse_other_settings, score_run
from icefall_stable.options import check_options, option
from icefall_stable.training.config import TrainConfig
from icefall_stable.training.guard.incidents import Incident, read_incidents
from icefall_stable.training.launch import train
from icefall_stable.training.plan import plan_run
from icefall_stable.training.step.ranks import RankLost

logger = logging.getLogger(__name__)

# Each of these costs a rollback or a restart, so a drill has a fixed few, late enough for the loss to have fallen.
_HEAVY = ("sigkill", "weights-times-1e4", "sigkill-and-cut-checkpoint", "sigkill", "weights-negated")
_LIGHT = tuple(name for name in FAULTS if name not in _HEAVY)
_FIRST_STEP = 10


@dataclass(frozen=True)
class DrillConfig:
    """Drill."""

    work_dir: Path = option(Path("drill"), "the folder for the runs; finished runs in it are reused")
    faults: int = option(120, "how many faults to inject", minimum=len(_HEAVY))
    fault_seed: int = option(0, "decides when the faults fall, on which rank and on which utterance")
    clean_runs: int = option(3, "fault-free runs, with successive seeds, that give the spread of the WER", minimum=0)
    unguarded_run: bool = option(True, "repeat the drill with --guard false")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True)
class Verdict:
    """`blamed_correctly` means that the incident names the victim and nobody else, or nobody if there is no victim."""

    fault: Fault
    injected: bool
    detected: bool
    blamed_correctly: bool
    survived: bool


@dataclass(frozen=True)
class Outcome:
    finished: bool
    finite: bool
    wer: float | None
    last_step: int

    def __str__(self) -> str:
        ending = "finished" if self.finished else f"died, last checkpoint at step {self.last_step}"
        wer = "no WER" if self.wer is None else f"WER {self.wer:.2f}%"
        return f"{ending}; weights {'finite' if self.finite else 'not finite'}; {wer}"


@dataclass(frozen=True)
class DrillReport:
    verdicts: list[Verdict]
    wrongly_blamed: list[str]
    guarded: Outcome
    clean: list[Outcome]
    unguarded: Outcome | None

    @property
    def passed(self) -> bool:
        accounted_for = all(v.injected and v.detected and v.blamed_correctly and v.survived for v in self.verdicts)
        return accounted_for and not self.wrongly_blamed

    def __str__(self) -> str:
        columns = ("injected", "detected", "blamed_correctly", "survived")
        groups = {name: [v for v in self.verdicts if v.fault.name == name] for name in FAULTS} | {"all": self.verdicts}
        rows = [
            [name, *(sum(getattr(v, c) for v in group) for c in columns)] for name, group in groups.items() if group
        ]
        lines = [format_table(["fault", *(column.replace("_", " ") for column in columns)], rows), ""]
        lines.append(f"Healthy utterances blamed: {', '.join(self.wrongly_blamed) or 'none'}")
        lines.append(f"With faults and the guard: {self.guarded}")
        lines += [f"Without faults, run {number}: {outcome}" for number, outcome in enumerate(self.clean, start=1)]
        lines += [f"With faults and no guard: {self.unguarded}"] if self.unguarded else []
        return "\n".join(lines)


def run_drill(drill: DrillConfig, flags: Mapping[str, Any], recipe: Mapping[str, Any]) -> DrillReport:
    """`flags` and `recipe` are the training flags of every run, as for `plan_run`."""

    def planned(name: str, **changes: Any) -> TrainConfig:
        return plan_run({**flags, "exp_dir": drill.work_dir / name, "master_port": free_port(), **changes}, recipe)

    config = planned("guarded")
    refuse_other_settings(drill.work_dir, {**flags, "faults": drill.faults, "fault_seed": drill.fault_seed})
    faults = schedule_faults(drill, config)
    injector = Injector(faults, config.exp_dir / "injected")
    guarded = _run(config, injector)
    incidents = read_incidents(config.exp_dir)
    verdicts = [_verdict(fault, injector, incidents, config, guarded) for fault in faults]
    clean = [_run(planned(f"clean-{number}", seed=config.seed + number)) for number in range(drill.clean_runs)]
    unguarded = None
    if drill.unguarded_run:
        bare = planned("unguarded", guard=False)
        unguarded = _run(bare, Injector(faults, bare.exp_dir / "injected"))
    natural = read_incidents(drill.work_dir / "clean-0") if clean else []
    return DrillReport(verdicts, _wrongly_blamed(incidents, injector, natural), guarded, clean, unguarded)


def schedule_faults(drill: DrillConfig, config: TrainConfig) -> list[Fault]:
    """One fault at a step at most, and none while a divergence is still to be noticed."""
    loader = TrainLoader(PreparedData(config.data), config.data, seed=config.seed, world_size=config.world_size)
    last = min(loader.num_batches * config.num_epochs, config.max_steps or 2**62)
    generator = random.Random(drill.fault_seed)
    # In an epoch's last step a rank may have no batch.
    steps = [step for step in range(_FIRST_STEP, last) if step % loader.num_batches]
    if len(steps) < drill.faults + 15 * config.safety.patience:
        raise UserError(f"{last} steps are too few for {drill.faults} faults. Lower --faults or raise --num-epochs.")
    heavy = {steps[round(len(steps) * (0.4 + 0.11 * number))]: name for number, name in enumerate(_HEAVY)}
    free = [step for step in steps if not any(0 <= step - start <= config.safety.patience for start in heavy)]
    light = zip(generator.sample(free, drill.faults - len(heavy)), islice(cycle(_LIGHT), drill.faults), strict=False)
    return [
        Fault(name, step, generator.randrange(config.world_size), generator.randrange(1000))
        for step, name in sorted([*heavy.items(), *light])
    ]


def _run(config: TrainConfig, injector: Injector | None = None) -> Outcome:
    """Train, and start again after each injected SIGKILL, as a scheduler would."""
    while True:
        pending = [fault for fault in injector.faults if injector.victim_of(fault) is None] if injector else []
        try:
            train(config, injector)
        except UserError as error:
            kills = [f for f in pending if f.name.startswith("sigkill") and injector and injector.victim_of(f)]
            if not kills or not isinstance(error, RankLost):
                logger.error("The run in %s died: %s", config.exp_dir, error)
                return _outcome(config, finished=False)
            if kills[-1].name == "sigkill-and-cut-checkpoint" and (newest := _newest_checkpoint(config.exp_dir)):
                os.truncate(newest, newest.stat().st_size // 2)
        else:
            return _outcome(config, finished=True)


def _newest_checkpoint(exp_dir: Path) -> Path | None:
    files = [*epoch_checkpoints(exp_dir).values(), *batch_checkpoints(exp_dir).values()]
    return max(files, key=lambda path: path.stat().st_mtime, default=None)


def _outcome(config: TrainConfig, finished: bool) -> Outcome:
    if (newest := _newest_checkpoint(config.exp_dir)) is None:
        return Outcome(finished, finite=False, wer=None, last_step=0)
    contents = read_checkpoint(newest)
    tensors = [*model_weights(contents).values(), *model_weights(contents, "model_avg").values()]
    tensors += [state[key] for state in contents["optimizer"]["state"].values() for key in ("exp_avg", "exp_avg_sq")]
    finite = all(tensor.isfinite().all() for tensor in tensors)
    try:
        wer = score_run(config.data.data_dir, config.exp_dir).wer
    except UserError as error:
        logger.error("%s cannot be decoded: %s", config.exp_dir, error)
        wer = None
    return Outcome(finished, finite, wer, contents["batch_idx_train"])


def _verdict(
    fault: Fault, injector: Injector, incidents: Sequence[Incident], config: TrainConfig, outcome: Outcome
) -> Verdict:
    expected, victim = FAULTS[fault.name], injector.victim_of(fault)
    found = [one for one in incidents if (one.kind, one.action) == (expected.kind, expected.action)]
    if expected.action == "rollback":
        found = [one for one in found if 0 <= one.step - fault.step <= config.safety.patience]
    elif fault.name.startswith("sigkill"):
        # Restarts are recorded at the step that they go back to, so they are matched to the kills by their order.
        alike = [other for other in injector.faults if other.name.startswith(fault.name)]
        found = found[alike.index(fault) :][:1]
    else:
        found = [one for one in found if (one.step, one.rank) == (fault.step, fault.rank)]
    blamed = {cut_id for one in found if one.blamed for cut_id in one.cut_ids}
    correct = bool(found) and blamed == ({victim} if expected.names_victim else set())
    return Verdict(fault, victim is not None, bool(found), correct, outcome.finished and outcome.finite)


def _wrongly_blamed(incidents: Sequence[Incident], injector: Injector, natural: Sequence[Incident]) -> list[str]:
    """An utterance that is also dropped or marked in a run without faults has one of its own, and is not healthy."""
    faulty = {(cut_id, one.kind) for one in natural if one.blamed and one.action != "limit" for cut_id in one.cut_ids}
    victims = {(fault.step, injector.victim_of(fault)) for fault in injector.faults if FAULTS[fault.name].names_victim}
    accused = {(one.step, cut_id, one.kind) for one in incidents if one.blamed for cut_id in one.cut_ids}
    return [
        f"{cut_id} ({kind}, step {step})"
        for step, cut_id, kind in sorted(accused)
        if (step, cut_id) not in victims and (cut_id, kind) not in faulty
    ]
