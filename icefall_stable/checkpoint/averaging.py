"""Choosing a model's checkpoints, and averaging their weights."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from icefall_stable.checkpoint.contents import DamagedCheckpoint
from icefall_stable.checkpoint.moved_model import locate_model
from icefall_stable.checkpoint.outcome import AVERAGE, BEST_WER_NAME, START, START_NAME, PublishedStart, read_outcome
from icefall_stable.checkpoint.typed import Checkpoint, Weights
from icefall_stable.errors import UserError
from icefall_stable.model.published import RECOMMENDED, is_published
from icefall_stable.model.scales import ScaleChange, apply_changes
from icefall_stable.model.transducer import Transducer
from icefall_stable.options import Options, option

logger = logging.getLogger(__name__)

EXPORTED_NAME = "pretrained.pt"


@dataclass(frozen=True)
class CheckpointChoice(Options):
    """The model."""

    exp_dir: Path = option(Path("exp"), "the experiment folder")
    epoch: int | None = option(None, "the last epoch to use (default: the run's choice on dev)", minimum=0)
    iter: int = option(0, "if positive, use checkpoint-<n>.pt files up to this step instead of epochs", minimum=0)
    avg: int | None = option(None, "how many checkpoints to average (default: what training suggests)", minimum=1)
    use_averaged_model: bool = option(True, "average over every step in that span, not only over the saved weights")
    checkpoint: str | Path | None = option(None, "a hub id, a model's or experiment's folder, or a checkpoint file")
    bpe_model: Path | None = option(None, "the tokenizer, for icefall's checkpoints (default: bpe.model beside them)")
    device: str = option("auto", "cpu, cuda, cuda:1, ...; auto takes a GPU if there is one")
    chunk_size: int | None = option(
        None, "a causal model's chunk, in 20 ms; -1 is all (default: a middle trained size)", minimum=-1, maximum=4096
    )
    left_context_frames: int | None = option(None, "its left context, in the same way", minimum=-1, maximum=65536)

    @classmethod
    def of(cls, name: "ModelName", **flags: Any) -> "CheckpointChoice":
        """The choice for any name of a model.

        Its `checkpoint` is one file, a published model's name, or None for an average from `exp_dir`.
        """
        choice = (
            name
            if isinstance(name, CheckpointChoice)
            else cls(checkpoint=name if isinstance(name, str) else Path(name))
        )
        choice = replace(choice, **{flag: value for flag, value in flags.items() if value is not None})
        if choice.checkpoint is None or is_published(choice.checkpoint):
            return choice
        if (path := Path(choice.checkpoint)).is_dir():
            if has_checkpoints(path) or not (path / EXPORTED_NAME).exists():
                return replace(choice, checkpoint=None, exp_dir=path)
            path /= EXPORTED_NAME
        if choice.names_span:
            raise UserError(f"{path} is one file, so --epoch, --iter and --avg do not apply. Leave them out.")
        return replace(choice, checkpoint=path)

    @property
    def names_span(self) -> bool:
        """Whether it says which of a run's checkpoints to take, or leaves that to the run."""
        return self.epoch is not None or self.iter > 0 or self.avg is not None


ModelName = str | os.PathLike[str] | CheckpointChoice


class ChosenWeights(NamedTuple):
    model: Transducer
    newest: Checkpoint
    name: str  # as in "epoch-30-avg-5"
    sources: tuple[Path, ...]  # oldest first
    used_running_average: bool


class Average(NamedTuple):
    weights: Weights
    newest: Checkpoint
    name: str
    sources: tuple[Path, ...]
    used_running_average: bool


def as_run_chose(choice: CheckpointChoice) -> tuple[CheckpointChoice, PublishedStart | None]:
    """Where `choice` leaves the weights to a run, those of the run's outcome. That may be a published model."""
    is_left = choice.checkpoint is None and not choice.names_span and choice.use_averaged_model
    outcome = read_outcome(choice.exp_dir) if is_left else None
    needed = outcome.averaged_files if outcome and outcome.chosen == AVERAGE else ()
    if outcome and (gone := [name for name in needed if not (choice.exp_dir / name).is_file()]):
        logger.warning("%s is gone, and with it the average that was best on dev.", choice.exp_dir / gone[0])
        outcome = replace(outcome, chosen=outcome.next_best)
    if outcome is None or outcome.chosen == AVERAGE or (chosen := outcome.candidate(outcome.chosen)) is None:
        return choice, None
    logger.info(
        "%s hands back %s, by its dev %s. --epoch or --avg gives others.", choice.exp_dir, chosen, outcome.measure
    )
    if chosen.epoch in epoch_checkpoints(choice.exp_dir):
        return replace(choice, epoch=chosen.epoch, avg=1, use_averaged_model=False), None
    if outcome.chosen == START and outcome.published:
        published = replace(outcome.published, name=locate_model(outcome.published.name, choice.exp_dir))
        return replace(choice, checkpoint=published.address), published
    path = choice.exp_dir / (START_NAME if outcome.chosen == START else BEST_WER_NAME)
    if not path.is_file() or (chosen.epoch and Checkpoint.read(path).epoch != chosen.epoch):
        raise UserError(f"{choice.exp_dir} hands back {chosen}, but its file is gone. Give --checkpoint or --epoch.")
    return replace(choice, checkpoint=path), None


def epoch_checkpoints(exp_dir: Path) -> dict[int, Path]:
    """The files `epoch-<e>.pt`, in order."""
    return _numbered(exp_dir, "epoch")


def batch_checkpoints(exp_dir: Path) -> dict[int, Path]:
    """The files `checkpoint-<n>.pt`, in order."""
    return _numbered(exp_dir, "checkpoint")


def has_checkpoints(exp_dir: Path) -> bool:
    return bool(epoch_checkpoints(exp_dir) or batch_checkpoints(exp_dir))


def newest_checkpoint(
    exp_dir: Path, read: Callable[[Path], Checkpoint] = Checkpoint.read
) -> tuple[Checkpoint | None, dict[Path, DamagedCheckpoint]]:
    """A run's newest whole checkpoint, and the damaged ones that were passed over. Of a step's two, the epoch's."""
    damaged = {}

    def newest_of(paths: Iterable[Path]) -> Checkpoint | None:
        for path in reversed(list(paths)):
            try:
                return read(path)
            except DamagedCheckpoint as error:
                damaged[path] = error
        return None

    of_epoch = newest_of(epoch_checkpoints(exp_dir).values())
    later = (path for step, path in batch_checkpoints(exp_dir).items() if not of_epoch or step > of_epoch.step)
    return newest_of(later) or of_epoch, damaged


def load_averaged(choice: CheckpointChoice) -> ChosenWeights:
    """The chosen average, in eval mode."""
    found = averaged_weights(choice)
    return ChosenWeights(found.newest.build_model(found.weights), *found[1:])


def averaged_weights(choice: CheckpointChoice) -> Average:
    """Weights and log-scales are averaged separately, as in icefall."""
    label, series, newest = _find_series(choice)
    running = choice.use_averaged_model and bool(newest.stored_average)
    if choice.use_averaged_model and not running:
        logger.info("%s has no running average, so the saved weights are used.", series[-1])
    available = max(1, len(series) - running)  # the running average also needs the file before the span
    count = choice.avg or min(int(newest.flags.get("suggested_avg") or 1), available)
    start = _span_start(choice, label, series, count) if running else None
    if count > available and start is None:
        remedy = f", or up to {len(series)} with --use-averaged-model false" if len(series) > available else ""
        raise UserError(
            f"--avg {count} needs {count + running} checkpoints in a row, but {choice.exp_dir} has {len(series)}: "
            f"{_span(series)}. Use --avg {available} or less{remedy}."
        )
    weights = _mean_over_steps(Checkpoint.read(start), newest) if start else None
    used_running = weights is not None
    sources = [start, series[-1]] if start and used_running else series[-count:]
    if weights is None:
        if running and (choice.avg or count > 1):
            logger.info("No span of the running average ends at %s, so the saved weights are used.", series[-1])
        weights, count = _mean_over_files(sources, newest), len(sources)
    return Average(weights, newest, f"{label}-avg-{count}", tuple(sources), used_running)


def _span_start(choice: CheckpointChoice, label: str, series: list[Path], count: int) -> Path | None:
    """The file `count` places before the last. The running average needs none of those between, so they may be gone."""
    if len(series) > count:
        return series[-count - 1]
    kind, _, number = label.partition("-")
    return epoch_checkpoints(choice.exp_dir).get(int(number) - count) if kind == "epoch" else None


def _numbered(exp_dir: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{prefix}-([0-9]+)\.pt", path.name), path) for path in Path(exp_dir).glob("*.pt"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _find_series(choice: CheckpointChoice) -> tuple[str, list[Path], Checkpoint]:
    """The label of the chosen checkpoint, the unbroken series of files that ends with it, and its contents."""
    epochs, batches = epoch_checkpoints(choice.exp_dir), batch_checkpoints(choice.exp_dir)
    if not epochs and not batches:
        raise UserError(
            f"{choice.exp_dir} has no epoch-<e>.pt or checkpoint-<n>.pt. Train first, set --exp-dir, or give a "
            f"published model, as in --checkpoint {RECOMMENDED}."
        )
    present = " and ".join(_span(list(files.values())) for files in (epochs, batches) if files)
    if choice.iter:
        steps = [step for step in batches if step <= choice.iter]
        if not steps:
            raise UserError(f"--iter {choice.iter}: {choice.exp_dir} has only {present}. Choose one of those.")
        return f"iter-{choice.iter}", [batches[step] for step in steps], Checkpoint.read(batches[steps[-1]])
    if choice.epoch is not None:
        if choice.epoch not in epochs:
            raise UserError(f"--epoch {choice.epoch}: {choice.exp_dir} has only {present}. Choose one of those.")
        return f"epoch-{choice.epoch}", _epochs_up_to(epochs, choice.epoch), Checkpoint.read(epochs[choice.epoch])
    newest, damaged = newest_checkpoint(choice.exp_dir)
    for error in damaged.values():
        logger.warning("Passing over a checkpoint: %s", error)
    if newest is None:
        raise DamagedCheckpoint(f"Every checkpoint in {choice.exp_dir} is damaged. Copy them again, or train again.")
    epoch = max((number for number, path in epochs.items() if path not in damaged), default=-1)
    step = next((number for number, path in batches.items() if path == newest.path), None)
    if step is None:
        return f"epoch-{epoch}", _epochs_up_to(epochs, epoch), newest
    # A run that stopped within an epoch ends with a batch checkpoint, which then counts as its last epoch.
    earlier = _epochs_up_to(epochs, epoch) or [path for number, path in batches.items() if number < step]
    return f"iter-{step}", [*earlier, batches[step]], newest


def _epochs_up_to(epochs: dict[int, Path], last: int) -> list[Path]:
    first = last + 1
    while first - 1 in epochs:
        first -= 1
    return [epochs[epoch] for epoch in range(first, last + 1)]


def _span(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths) if len(paths) <= 3 else f"{paths[0].name} to {paths[-1].name}"


def _mean_over_steps(start: Checkpoint, end: Checkpoint) -> Weights | None:
    """(n2 * A2 - n1 * A1) / (n2 - n1), or None if the two running averages have no steps between them."""
    before, averaged, first, last = start.average_steps, end.average_steps, start.average, end.average
    # Stopping a run leaves its average as it is, so the saved weights stand for the steps since the last update.
    after = end.step if end.position and not end.in_doubt else averaged
    if first is None or last is None or after <= before:
        return None
    earlier = _comparable_weights(first, start, end), -before / (after - before)
    rest = [(end.weights, (after - averaged) / (after - before))] if after > averaged else []
    return _weighted_sum(last, averaged / (after - before), [earlier, *rest])


def _mean_over_files(paths: Sequence[Path], newest: Checkpoint) -> Weights:
    share = 1 / len(paths)
    others = ((_comparable_weights(older.weights, older, newest), share) for older in map(Checkpoint.read, paths[:-1]))
    return _weighted_sum(newest.weights, share, others)


def _comparable_weights(stored: Weights, older: Checkpoint, newest: Checkpoint) -> Weights:
    """Weights from the older file, after the moves of scale that the run has made since."""
    weights, expected = {name: value.double() for name, value in stored.items()}, newest.weights
    if weights.keys() != expected.keys() or any(weights[name].shape != expected[name].shape for name in weights):
        raise UserError(f"{older.path} holds a different model from the later checkpoints. Use a smaller --avg.")
    apply_changes(weights, (ScaleChange(**change) for change in newest.scale_changes[len(older.scale_changes) :]))
    return weights


def _weighted_sum(newest: Weights, share: float, others: Iterable[tuple[Weights, float]]) -> Weights:
    total = {name: value.double() * share for name, value in newest.items()}
    for weights, factor in others:
        for name, value in weights.items():
            total[name].add_(value, alpha=factor)
    # A counter or an index has no mean, so it is the newest file's.
    return {name: total[name].float() if value.is_floating_point() else value for name, value in newest.items()}
