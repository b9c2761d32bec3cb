"""From a reader's records to utterances with normalised texts and unique ids."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.text import normalize_text

MAX_TEXT_CHARACTERS = 50_000


def fingerprint(*values: object) -> int:
    """A 64-bit hash that is the same in every process, unlike `hash`. Sets of them stay small for millions of cuts."""
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "big")


def list_utterances(records: Iterable[Record], language: str) -> Iterator[Record]:
    """Of several records with one id, the first is kept."""
    speech_by_id: dict[int, int] = {}
    for record in records:
        if isinstance(record, Problem):
            yield record
            continue
        speech = fingerprint(record.audio, record.start, record.duration, record.channel)
        name = record.id or next(
            name for name in _names(record) if speech_by_id.get(fingerprint(name), speech) == speech
        )
        if fingerprint(name) in speech_by_id:
            yield Problem(name, "duplicate-id", f"an earlier record has the same id; this one is for {record.audio}")
        elif len(record.text) > MAX_TEXT_CHARACTERS:
            yield Problem(
                name, "too-long", f"the text has over {MAX_TEXT_CHARACTERS} characters; cut it into sentences"
            )
        else:
            speech_by_id[fingerprint(name)] = speech
            yield dataclasses.replace(record, id=name, text=normalize_text(record.text, language))


def _names(utterance: Utterance) -> Iterator[str]:
    """Ids for an utterance that has none: its file's stem, and then with more and more of the folders above."""
    path = Path(utterance.audio or "")
    start = f"-{round(1000 * utterance.start):08d}" if utterance.start or utterance.duration is not None else ""
    for depth in range(min(len(path.parts) - 1, 4)):
        yield "-".join([*path.parts[len(path.parts) - 1 - depth : -1], path.stem]) + start
    yield from (f"{path.stem}{start}-{number}" for number in itertools.count(2))
