"""What has happened to a run, read from its folder: each start with its changes and its end, and the incidents."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import newest_checkpoint
from icefall_stable.checkpoint.outcome import Outcome, read_outcome
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.errors import UserError
from icefall_stable.training.cluster.placement import slurm_job
from icefall_stable.training.folder_lock import is_locked, lock_owner, moment_reached
from icefall_stable.training.guard.incidents import INCIDENTS_FILE, read_records

_INTERRUPTIONS = ("signal", "max-time", "stalled", "lost-rank", "rank-died", "killed", "")


@dataclass
class Stretch:
    """From one start of the program to its end. `end` is the kind of the end's record, or "" if there is none."""

    started: str
    process: str
    first_step: int = 0
    last_step: int = 0
    ended: str = ""
    end: str = ""
    reasons: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)

    def add(self, record: dict[str, Any]) -> None:
        self.last_step = max(self.last_step, record["step"])
        if record["action"] == "resume":
            self.first_step = record["step"]
        elif record["action"] == "change" or record["kind"] == "data-changed":
            self.changes.append(record["detail"])
        elif record["action"] == "end":  # a survivor and the launcher may both have something to say
            self.end = self.end or record["kind"]
            self.ended = record["time"] if record["kind"] != "killed" else ""
            self.reasons.append(record["detail"])
        elif record["kind"] == "no-improvement":
            self.reasons.append(record["detail"])


@dataclass
class IncidentCount:
    kind: str
    action: str
    count: int
    last_step: int


@dataclass
class History:
    """`state` is running, killed (it recorded no end), the kind of the last end, or unknown (it recorded no start)."""

    state: str
    running_as: str | None
    stretches: list[Stretch]
    incidents: list[IncidentCount]  # the most frequent first
    blamed: dict[str, int]  # how often each utterance was, the most often first
    newest_checkpoint: str | None
    damaged_checkpoints: list[str]
    progress: dict[str, float]  # of the newest checkpoint
    outcome: Outcome | None


def read_history(exp_dir: Path) -> tuple[History, Checkpoint | None]:
    """Also returns the newest whole checkpoint."""
    has_records = (exp_dir / INCIDENTS_FILE).is_file()
    records = read_records(exp_dir) if has_records else []
    newest, damaged = newest_checkpoint(exp_dir)
    if not (has_records or newest or damaged):
        raise UserError(f"{exp_dir} has neither checkpoints nor {INCIDENTS_FILE}. Give a run's --exp-dir, or one file.")
    stretches: list[Stretch] = []
    for record in records:
        if record["action"] == "start":
            stretches.append(Stretch(record["time"], record["detail"]))
        elif stretches:
            stretches[-1].add(record)
    if stretches and not stretches[-1].end:
        stretches[-1].last_step = max(stretches[-1].last_step, moment_reached(exp_dir).step)
    running = is_locked(exp_dir)
    state = "running" if running else (stretches[-1].end or "killed") if stretches else "unknown"
    blamed = Counter(
        str(cut_id) for record in records if record.get("blamed") for cut_id in record.get("cut_ids") or ()
    )
    owner = lock_owner(exp_dir) if running else None
    name, progress = (newest.path.name, _progress(newest)) if newest and newest.path else (None, {})
    passed_over = [path.name for path in damaged]
    incidents = _count(records), dict(blamed.most_common())
    return History(state, owner, stretches, *incidents, name, passed_over, progress, read_outcome(exp_dir)), newest


def reason_not_to_requeue(history: History) -> str | None:
    """None if the last start, which under SLURM must be this job's, was interrupted after it had saved new steps."""
    if not history.stretches or not (last := history.stretches[-1]).process.endswith(slurm_job()):
        return "this job has not started the run"
    if last.end not in _INTERRUPTIONS:
        return f"the run has ended by itself ({'; '.join(last.reasons)})"
    # A start that was interrupted before it had resumed has no record of its first step. A killed one saved no last.
    saved = (one.first_step if one.end in ("killed", "rank-died") else one.last_step for one in history.stretches[:-1])
    earlier = max(saved, default=0)
    if history.progress.get("batch_idx_train", 0) <= (last.first_step or earlier):
        return "its last start saved no new step, and another would do no better"
    return None


def _count(records: list[dict[str, Any]]) -> list[IncidentCount]:
    unusual = [record for record in records if record["action"] not in ("start", "change", "end", "resume")]
    last_steps = {(record["kind"], record["action"]): record["step"] for record in unusual}
    counts = Counter((record["kind"], record["action"]) for record in unusual)
    return [IncidentCount(*key, count, last_steps[key]) for key, count in counts.most_common()]


def _progress(checkpoint: Checkpoint) -> dict[str, float]:
    names = ["batch_idx_train", "cur_epoch", "num_epochs", "lr_factor", "best_train_loss", "best_train_epoch"]
    names += ["best_valid_loss", "best_valid_epoch", "best_valid_wer", "best_valid_wer_epoch"]
    values = {name: checkpoint.entries.get(name) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}
