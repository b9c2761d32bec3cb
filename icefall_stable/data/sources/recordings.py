"""lhotse's recordings with their supervisions, as its recipes write them before there are any cuts."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from icefall_stable.common.files import naming_tmpdir
from icefall_stable.common.keys import DiskTable
from icefall_stable.data.records import Problem, Record
from icefall_stable.data.sources.cut_manifest import cut_records
from icefall_stable.data.sources.json_lines import read_objects
from icefall_stable.errors import UserError

_NAME = re.compile(r"(?!\.)(?P<corpus>.*)(?:recordings|supervisions)(?P<part>.*?)(?P<suffix>\.jsonl?(?:\.gz)?)")


def is_recordings(value: object) -> bool:
    """Whether a line is a recording or a supervision."""
    return isinstance(value, dict) and ({"sources", "sampling_rate"} <= value.keys() or _is_supervision(value))


def find_supervisions(folder: Path) -> dict[str, list[Path]]:
    """The supervisions that have recordings beside them, by the part of the corpus that their names give."""
    parts: dict[str, list[Path]] = {}
    for path in sorted(folder.glob("*supervisions*")):
        if (match := _NAME.fullmatch(path.name)) and _partner(path, "recordings").is_file():
            parts.setdefault(match["part"].strip("_-.") or match["corpus"].strip("_-."), []).append(path)
    return parts


def read_recordings(path: Path, audio_dir: Path) -> Iterator[Record]:
    """`path` is either of the two files. The recordings wait on the disk, as there may be millions."""
    recordings, supervisions = _partner(path, "recordings"), _partner(path, "supervisions")
    if not (recordings.is_file() and supervisions.is_file()) or recordings == supervisions:
        raise UserError(
            f"{path} is one half of a lhotse corpus. Put the other beside it, named alike, as in "
            "recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
        )
    with naming_tmpdir():
        kept = DiskTable()

        def cuts() -> Iterator[tuple[str, dict[str, Any] | Problem]]:
            for place, recording in read_objects(recordings):
                if isinstance(recording, Problem):
                    yield place, recording
                else:
                    kept.setdefault(str(recording.get("id")), recording)
            for place, one in read_objects(supervisions):
                if isinstance(one, Problem):
                    yield place, one
                elif (own := kept.get(str(one.get("recording_id")))) is None:
                    yield place, Problem(str(one.get("id")), "unreadable", f"{place}: {recordings} lacks its recording")
                else:
                    span = {key: one[key] for key in ("id", "start", "duration", "channel") if key in one}
                    yield place, span | {"supervisions": [one | {"start": 0.0}], "recording": own}

        yield from cut_records(cuts(), recordings, None, False, audio_dir)


def _is_supervision(value: dict[str, Any]) -> bool:
    return {"recording_id", "start", "duration"} <= value.keys() and not any("audio" in key.lower() for key in value)


def _partner(path: Path, kind: str) -> Path:
    match = _NAME.fullmatch(path.name)
    return path.with_name(match["corpus"] + kind + match["part"] + match["suffix"]) if match else path
