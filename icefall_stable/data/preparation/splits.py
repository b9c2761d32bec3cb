"""Holding out dev and test data where a corpus has none, and finding what splits have in common."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from icefall_stable.data.preparation.listing import fingerprint
from icefall_stable.data.preparation.shards import Entry
from icefall_stable.data.records import Problem, split_role

logger = logging.getLogger(__name__)

MAX_HELD_OUT = 3000  # utterances in a split that is made here; LibriSpeech's have about as many

_GROUPINGS = ("speaker", "text", "id")


class HoldOut:
    """Moves whole speakers from training into the missing splits; sentences, if there are too few speakers.

    The choice depends on names only, so it is the same on every machine.
    """

    def __init__(self, entries: Iterable[Entry], share: float) -> None:
        roles = set()
        groups: dict[str, Counter[int]] = {key: Counter() for key in _GROUPINGS}
        for entry in entries:
            roles.add(role := split_role(entry["split"] or "train"))
            for key in _GROUPINGS if role == "train" else ():
                if entry[key]:
                    groups[key][_group(entry, key)] += 1
        self._splits: dict[int, str] = {}
        missing = [role for role in ("dev", "test") if role not in roles and share > 0]
        total = len(groups["id"])
        self.grouping = _choose_grouping(groups, len(missing))
        sizes = groups[self.grouping]
        for split in missing:
            if len(sizes) < 2:
                logger.warning("There is too little data to hold out a %s split.", split)
                continue
            chosen = _choose_groups(sizes, min(max(1.0, share * total), MAX_HELD_OUT))
            self._splits |= dict.fromkeys(chosen, split)
            count = sum(sizes.pop(group) for group in chosen)
            what = {"speaker": f"{len(chosen)} speaker(s)", "text": f"{len(chosen)} sentence(s)", "id": "random choice"}
            logger.info("There is no %s split, so %d utterances (%s) are held out.", split, count, what[self.grouping])
        self.shares_speakers = bool(self._splits) and self.grouping != "speaker"
        if self.shares_speakers:
            logger.warning("Too few speakers are named to hold any out, so scores will not show how new voices fare.")

    def split_of(self, entry: Entry) -> str:
        given = entry["split"] or "train"
        return self._splits.get(_group(entry, self.grouping), given) if split_role(given) == "train" else given


def _group(entry: Entry, key: str) -> int:
    """The same for every spelling of a speaker's name or a sentence that differs only in case, form or spacing."""
    value = entry[key] or ""
    if key in ("speaker", "text"):
        value = unicodedata.normalize("NFKC", value).lower().strip(" .")
    return fingerprint(value)


def _choose_grouping(groups: dict[str, Counter[int]], num_missing: int) -> str:
    total = len(groups["id"])
    if len(groups["speaker"]) > num_missing and 2 * groups["speaker"].total() > total:
        return "speaker"
    # Holding out one of a few commands, such as the ten digits, would keep the model from ever learning it.
    return "text" if 2 * len(groups["text"]) > total and len(groups["text"]) > num_missing else "id"


def _choose_groups(sizes: Counter[int], target: float) -> list[int]:
    """Groups, in the order of their hashes, whose sizes add up to about `target`; at least one."""
    chosen, count = [], 0
    for group in sorted(sizes):
        if count + sizes[group] / 2 <= target:
            chosen.append(group)
            count += sizes[group]
        if count >= 0.95 * target:
            break
    return chosen[: len(sizes) - 1] or [min(sizes, key=lambda group: (sizes[group], group))]


class Overlaps:
    """Finds repeated audio, and the audio, sentences and speakers that dev or test shares with training.

    `add` must see every utterance before `problems` is asked.
    """

    def __init__(self, report_sentences: bool = True, report_speakers: bool = True) -> None:
        self._keys = ["digest", *["text"] * report_sentences, *["speaker"] * report_speakers]
        self._first_with_sound: dict[str, str] = {}
        self._in_training: dict[str, set[int]] = {key: set() for key in self._keys}
        self._held_out: list[Entry] = []
        self._repeats: list[Problem] = []

    def add(self, entry: Entry, split: str) -> None:
        first = self._first_with_sound.setdefault(entry["digest"], entry["id"])
        if first != entry["id"]:
            self._repeats.append(Problem(entry["id"], "duplicate-audio", f"{first} has the same audio", unusable=False))
        if split_role(split) == "train":
            for key in filter(entry.get, self._keys):
                self._in_training[key].add(_group(entry, key))
        else:
            self._held_out.append({key: entry[key] for key in ("id", *self._keys)} | {"split": split})

    def problems(self) -> Iterator[Problem]:
        yield from self._repeats
        for entry in self._held_out:
            names = {"digest": "audio", "text": "sentence", "speaker": f"speaker {entry.get('speaker')}"}
            shared = [names[key] for key in self._keys if _group(entry, key) in self._in_training[key]]
            if shared:
                detail = f"it is in {entry['split']}, and training has the same {' and the same '.join(shared)}"
                yield Problem(entry["id"], "leakage", detail, unusable=False)
