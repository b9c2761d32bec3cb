"""The utterances that --exclude keeps out of training."""

import json
from pathlib import Path

import numpy as np

from icefall_stable.data.manifest import SPEED_COPY
from icefall_stable.data.prepared import CutList
from icefall_stable.data.sources.text_files import read_text_lines
from icefall_stable.errors import UserError


def read_exclusions(path: Path) -> set[str]:
    """An id on each line, or what `check-data --json` printed. Of that, mere warnings do not count."""
    lines = [line.strip() for line in read_text_lines(path) if line.strip()]
    if not lines or not lines[0].startswith("{"):
        return {line for line in lines if not line.startswith("# ")}
    try:
        problems = json.loads("".join(lines))["problems"]
        return {str(one["id"]) for one in problems if one["unusable"] or one["kind"] == "transcript_mismatch"}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"--exclude {path} is not what `check-data --json` prints ({error}). Give that, or an id on each line."
        ) from None


def find_excluded(cuts: CutList, ids: set[str]) -> tuple[np.ndarray, set[str]]:
    """Which cuts have one of the ids or are a speed-perturbed copy of such a cut, and the ids that were found."""
    excluded, found = np.zeros(len(cuts), bool), set()
    for number in range(len(cuts)) if ids else ():
        cut_id = cuts.cut_id(number)
        if matches := ids & {cut_id, SPEED_COPY.sub("", cut_id)}:
            excluded[number] = True
            found |= matches
    return excluded, found
