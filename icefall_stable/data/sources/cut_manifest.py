"""A lhotse cut manifest as a source. Each supervision becomes an utterance."""

import logging
from collections.abc import Iterator
from pathlib import Path

from icefall_stable.data.cuts import Cut, audio_source, describe_failure, require_plain_cut, speed_factor
from icefall_stable.data.manifest import SPEED_COPY
from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.sources.json_lines import read_objects

logger = logging.getLogger(__name__)


def is_cut(value: object) -> bool:
    return isinstance(value, dict) and ("supervisions" in value or str(value.get("type")).endswith("Cut"))


def read_cuts(path: Path, split: str | None, as_stored: bool) -> Iterator[Record]:
    """With `as_stored`, as training would see them: with their stored features and their speed-perturbed copies."""
    copies = 0
    for place, cut in read_objects(path):
        if isinstance(cut, Problem):
            yield cut
        elif SPEED_COPY.search(str(cut.get("id"))) and not as_stored:
            copies += 1
        else:
            try:
                yield from list(_utterances(cut, path.parent.absolute(), split, as_stored))
            except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
                yield Problem(str(cut.get("id", place)), "bad-record", f"{place}: {describe_failure(error)}")
    if copies:
        logger.info("%d speed-perturbed cuts in %s are left out; --perturb-speed makes them anew.", copies, path)


def _utterances(cut: Cut, folder: Path, split: str | None, as_stored: bool) -> Iterator[Record]:
    require_plain_cut(cut)
    audio, channel = _plain_audio(cut, folder)
    supervisions = cut.get("supervisions") or []
    if not supervisions:
        yield Problem(str(cut["id"]), "no-text", "the cut has no supervision")
    for supervision in supervisions:
        name = str(cut["id"] if len(supervisions) == 1 else supervision["id"])
        start, duration = float(cut["start"]) + float(supervision["start"]), float(supervision["duration"])
        if not isinstance(supervision.get("text"), str):
            yield Problem(name, "no-text", "its supervision has no text")
        elif not (0 <= start < 1e7 and 0 < duration < 1e7):
            yield Problem(name, "wrong-duration", f"it starts at {start} s and lasts {duration} s")
        else:
            stored = {"features": cut.get("features"), "custom": cut.get("custom"), "manifest_dir": str(folder)}
            stored |= {"start": start, "duration": duration}
            yield Utterance(
                name,
                audio,
                supervision["text"],
                speaker=str(supervision.get("speaker") or "") or None,
                split=split,
                start=start,
                duration=duration,
                channel=channel,
                stored_cut=stored if cut.get("features") and (as_stored or audio is None) else None,
            )


def _plain_audio(cut: Cut, folder: Path) -> tuple[str | None, int | None]:
    """The file that holds the cut's audio as it is, and the channel. Stored features stand in where there is none."""
    try:
        path, channel = audio_source(cut, folder)
        if speed_factor(cut) != 1:
            raise ValueError("its speed is changed and it has no stored features; give the original cuts")
    except ValueError:
        if cut.get("features"):
            return None, None
        raise
    return (None, None) if cut.get("features") and not path.is_file() else (str(path), channel)
