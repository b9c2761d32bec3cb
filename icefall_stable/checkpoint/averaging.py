"""Choosing checkpoints in an experiment folder, and averaging their weights."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from icefall_stable.checkpoint.contents import DamagedCheckpoint, model_from_checkpoint, model_weights, read_checkpoint
from icefall_stable.errors import UserError
from icefall_stable.model.scales import ScaleChange, apply_changes
from icefall_stable.model.transducer import Transducer
from icefall_stable.options import check_options, option

logger = logging.getLogger(__name__)

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class CheckpointChoice:
    """Which weights to use."""

    exp_dir: Path = option(Path("exp"), "the experiment folder")
    epoch: int | None = option(None, "the last epoch to use (default: the newest checkpoint)", minimum=0)
    iter: int = option(0, "if positive, use checkpoint-<n>.pt files up to this step instead of epochs", minimum=0)
    avg: int | None = option(None, "how many checkpoints to average (default: what training suggests)", minimum=1)
    use_averaged_model: bool = option(True, "average over every step in that span, not only over the saved weights")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True)
class AveragedModel:
    model: Transducer
    contents: dict[str, Any]  # of the newest file, as stored
    name: str  # as in "epoch-30-avg-5"
    used_running_average: bool
    sources: list[Path]  # oldest first


def epoch_checkpoints(exp_dir: Path) -> dict[int, Path]:
    """The files `epoch-<e>.pt`, in order."""
    return _numbered(exp_dir, "epoch")


def batch_checkpoints(exp_dir: Path) -> dict[int, Path]:
    """The files `checkpoint-<n>.pt`, in order."""
    return _numbered(exp_dir, "checkpoint")


def load_averaged(choice: CheckpointChoice) -> AveragedModel:
    """The chosen average, in eval mode. Weights and log-scales are averaged separately, as in icefall."""
    label, series, contents = _find_series(choice)
    running = choice.use_averaged_model and contents.get("model_avg") is not None
    if choice.use_averaged_model and not running:
        logger.info("%s has no running average, so the saved weights are used.", series[-1])
    available = max(1, len(series) - running)  # the running average also needs the file before the span
    count = choice.avg or min(int(contents.get("suggested_avg") or 1), available)
    start = _span_start(choice, label, series, count) if running else None
    if count > available and start is None:
        remedy = f", or up to {len(series)} with --use-averaged-model false" if len(series) > available else ""
        raise UserError(
            f"--avg {count} needs {count + running} checkpoints in a row, but {choice.exp_dir} has {len(series)}: "
            f"{_span(series)}. Use --avg {available} or less{remedy}."
        )
    weights = _mean_over_steps(start, contents) if start else None
    used_running = weights is not None
    sources = [start, series[-1]] if start and used_running else series[-count:]
    if weights is None:
        if running:
            logger.info("No span of the running average ends at %s, so the saved weights are used.", series[-1])
        weights, count = _mean_over_files(sources, contents), len(sources)
    try:
        model = model_from_checkpoint({**contents, "model": weights})
    except UserError as error:
        raise UserError(f"{series[-1]}: {error}") from None
    return AveragedModel(model, contents, f"{label}-avg-{count}", used_running, sources)


def _span_start(choice: CheckpointChoice, label: str, series: list[Path], count: int) -> Path | None:
    """The file `count` places before the last. The running average needs none of those between, so they may be gone."""
    if len(series) > count:
        return series[-count - 1]
    kind, _, number = label.partition("-")
    return epoch_checkpoints(choice.exp_dir).get(int(number) - count) if kind == "epoch" else None


def _numbered(exp_dir: Path, prefix: str) -> dict[int, Path]:
    matches = ((re.fullmatch(rf"{prefix}-([0-9]+)\.pt", path.name), path) for path in Path(exp_dir).glob("*.pt"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def _find_series(choice: CheckpointChoice) -> tuple[str, list[Path], dict[str, Any]]:
    """The label of the chosen checkpoint, the unbroken series of files that ends with it, and its contents."""
    epochs, batches = epoch_checkpoints(choice.exp_dir), batch_checkpoints(choice.exp_dir)
    if not epochs and not batches:
        raise UserError(f"{choice.exp_dir} has no epoch-<e>.pt or checkpoint-<n>.pt. Train first, or set --exp-dir.")
    present = " and ".join(_span(list(files.values())) for files in (epochs, batches) if files)
    if choice.iter:
        steps = [step for step in batches if step <= choice.iter]
        if not steps:
            raise UserError(f"--iter {choice.iter}: {choice.exp_dir} has only {present}. Choose one of those.")
        return f"iter-{choice.iter}", [batches[step] for step in steps], read_checkpoint(batches[steps[-1]])
    if choice.epoch is None:
        return _newest_series(epochs, batches)
    if choice.epoch not in epochs:
        raise UserError(f"--epoch {choice.epoch}: {choice.exp_dir} has only {present}. Choose one of those.")
    return f"epoch-{choice.epoch}", _epochs_up_to(epochs, choice.epoch), read_checkpoint(epochs[choice.epoch])


def _newest_series(epochs: dict[int, Path], batches: dict[int, Path]) -> tuple[str, list[Path], dict[str, Any]]:
    """A run that stopped within an epoch ends with a batch checkpoint, which then counts as its last epoch."""
    epoch, epoch_contents = _newest_whole(epochs)
    epoch_end = epoch_contents.get("batch_idx_train", 0) if epoch_contents else -1
    step, batch_contents = _newest_whole({step: path for step, path in batches.items() if step > epoch_end})
    if batch_contents:
        earlier = _epochs_up_to(epochs, epoch) or [path for number, path in batches.items() if number < step]
        return f"iter-{step}", [*earlier, batches[step]], batch_contents
    if not epoch_contents:
        folder = next(iter({**epochs, **batches}.values())).parent
        raise DamagedCheckpoint(f"Every checkpoint in {folder} is damaged. Copy them again, or train again.")
    return f"epoch-{epoch}", _epochs_up_to(epochs, epoch), epoch_contents


def _newest_whole(files: dict[int, Path]) -> tuple[int, dict[str, Any]]:
    for number in reversed(files):
        try:
            return number, read_checkpoint(files[number])
        except DamagedCheckpoint as error:
            logger.warning("Passing over a checkpoint: %s", error)
    return -1, {}


def _epochs_up_to(epochs: dict[int, Path], last: int) -> list[Path]:
    first = last + 1
    while first - 1 in epochs:
        first -= 1
    return [epochs[epoch] for epoch in range(first, last + 1)]


def _span(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths) if len(paths) <= 3 else f"{paths[0].name} to {paths[-1].name}"


def _averaged_steps(contents: Mapping[str, Any]) -> int:
    """How many steps `model_avg` covers. icefall updates it only at multiples of the period."""
    if "average_steps" in contents:
        return contents["average_steps"]
    period = contents.get("average_period") or 1
    return contents.get("batch_idx_train", 0) // period * period


def _mean_over_steps(start_path: Path, end: Mapping[str, Any]) -> Weights | None:
    """(n2 * A2 - n1 * A1) / (n2 - n1), or None if the two running averages have no steps between them."""
    start = read_checkpoint(start_path)
    before, averaged = _averaged_steps(start), _averaged_steps(end)
    # Stopping a run leaves its average as it is, so the saved weights stand for the steps since the last update.
    after = end["batch_idx_train"] if "position" in end and "in_doubt" not in end else averaged
    if start.get("model_avg") is None or after <= before:
        return None
    earlier = _comparable_weights(start_path, start, "model_avg", end), -before / (after - before)
    rest = [(model_weights(end), (after - averaged) / (after - before))] if after > averaged else []
    return _weighted_sum(model_weights(end, "model_avg"), averaged / (after - before), [earlier, *rest])


def _mean_over_files(paths: Sequence[Path], newest: Mapping[str, Any]) -> Weights:
    share = 1 / len(paths)
    others = ((_comparable_weights(path, read_checkpoint(path), "model", newest), share) for path in paths[:-1])
    return _weighted_sum(model_weights(newest), share, others)


def _comparable_weights(path: Path, older: Mapping[str, Any], key: str, newest: Mapping[str, Any]) -> Weights:
    """An older file's weights, after the moves of scale that the run has made since."""
    weights = {name: value.double() for name, value in model_weights(older, key).items()}
    expected = model_weights(newest, key)
    if weights.keys() != expected.keys() or any(weights[name].shape != expected[name].shape for name in weights):
        raise UserError(f"{path} holds a different model from the later checkpoints. Use a smaller --avg.")
    since = newest.get("scale_changes", [])[len(older.get("scale_changes", [])) :]
    apply_changes(weights, (ScaleChange(**change) for change in since))
    return weights


def _weighted_sum(newest: Weights, share: float, others: Iterable[tuple[Weights, float]]) -> Weights:
    total = {name: value.double() * share for name, value in newest.items()}
    for weights, factor in others:
        for name, value in weights.items():
            total[name].add_(value, alpha=factor)
    # A counter or an index has no mean, so it is the newest file's.
    return {name: total[name].float() if value.is_floating_point() else value for name, value in newest.items()}
