"""What a page says of the run behind a model: its outcome, its curves and its incidents."""

import math
import re
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import has_checkpoints
from icefall_stable.checkpoint.onnx_encoder import RECORD_NAME
from icefall_stable.checkpoint.outcome import START, Outcome
from icefall_stable.review.page import without_folders
from icefall_stable.training.guard.incidents import INCIDENTS_FILE
from icefall_stable.training.report.history import read_history

_MOST_POINTS, _MOST_BLAMED = 400, 10
_LOSSES = {"train/tot_loss": "training", "train/valid_loss": "dev"}
_RATE = re.compile(r"valid/(.+)/(wer|cer)")


def describe_run(folder: Path) -> dict[str, Any] | None:
    """None for a folder that holds no run. An export belongs to the run in whose folder it lies."""
    if (folder / RECORD_NAME).is_file() and not has_checkpoints(folder):
        folder = folder.resolve().parent
    if not (has_checkpoints(folder) or (folder / INCIDENTS_FILE).is_file()):
        return None
    history, _ = read_history(folder)
    outcome = history.outcome
    start = outcome.candidate(START) if outcome else None
    return {
        "state": history.state,
        "starts": len(history.stretches),
        "reasons": [without_folders(one) for stretch in history.stretches[-1:] for one in stretch.reasons],
        "incidents": list(map(asdict, history.incidents)),
        "blamed": list(islice(history.blamed.items(), _MOST_BLAMED)),
        "outcome": _describe_outcome(outcome) if outcome else None,
        "curves": read_curves(folder / "tensorboard", start.sets if start else {}),
    }


def _describe_outcome(outcome: Outcome) -> dict[str, Any]:
    candidates = [
        {"kind": one.kind, "name": Path(one.name).name, "rate": one.rate, "is_chosen": one.kind == outcome.chosen}
        for one in outcome.candidates
    ]
    return {"measure": outcome.measure, "candidates": candidates, "change": outcome.change and asdict(outcome.change)}


def read_curves(folder: Path, at_start: dict[str, dict[str, float]]) -> list[dict[str, Any]]:
    """Each has its chart (loss, wer or cer), a name, and points of step and value. Rates begin `at_start`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    if not folder.is_dir():
        return []
    events, curves = EventAccumulator(str(folder), size_guidance={"scalars": _MOST_POINTS}).Reload(), []
    for tag in events.Tags()["scalars"]:
        if (rate := _RATE.fullmatch(tag)) or tag in _LOSSES:
            points = {one.step: float(f"{one.value:.4g}") for one in events.Scalars(tag) if math.isfinite(one.value)}
            chart, name = (rate[2], rate[1]) if rate else ("loss", _LOSSES[tag])
            if rate and name in at_start:
                points[0] = round(at_start[name][chart], 2)
            curves.append({"chart": chart, "name": name, "points": sorted(points.items())})
    return curves
