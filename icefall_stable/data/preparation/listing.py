"""From a reader's records to utterances with normalised texts and unique ids."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from icefall_stable.data.records import USE_ALIGN, Problem, Record, Utterance
from icefall_stable.data.text import normalize_text, uncertain_parts

MAX_TEXT_CHARACTERS = 50_000

_SUBTITLE_TIMES = re.compile(r"\d[.,]\d{3} *--> *\d")
# A replacement character; only question marks; or UTF-8's Latin, Cyrillic, Arabic or Han letters read as Windows-1252.
_SECOND_BYTE = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", errors="ignore") + "]"
_GARBLED = re.compile(
    rf"\ufffd|^\?[? ]+$|[a-z]Ã{_SECOND_BYTE}|Ã{_SECOND_BYTE}[a-z]|â€|(?:[ÐÑØÙä-é]{_SECOND_BYTE}+){{3}}"
)


def fingerprint(*values: object) -> int:
    """A 64-bit hash that is the same in every process, unlike `hash`. Sets of them stay small for millions of cuts."""
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "big")


def list_utterances(records: Iterable[Record], language: str, drop_uncertain: bool = False) -> Iterator[Record]:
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
        else:
            speech_by_id[fingerprint(name)] = speech
            if problem := _text_problem(name, record.text, language, drop_uncertain):
                yield problem
            if not (problem and problem.unusable):
                yield dataclasses.replace(record, id=name, text=normalize_text(record.text, language))


def _text_problem(name: str, text: str, language: str, drop_uncertain: bool) -> Problem | None:
    if len(text) > MAX_TEXT_CHARACTERS:
        return Problem(name, "too-long", f"the text has over {MAX_TEXT_CHARACTERS} characters; {USE_ALIGN}")
    if _SUBTITLE_TIMES.search(text):
        return Problem(name, "bad-record", f"the text is subtitles, with their times; {USE_ALIGN}")
    if _GARBLED.search(text):
        detail = f"{text[:80]!r} was saved or read in a wrong encoding; give --encoding, or restore the text"
        return Problem(name, "garbled-text", detail)
    if parts := uncertain_parts(text, language):
        guess = normalize_text(text, language)[:300]
        detail = f"how {', '.join(map(repr, parts[:5]))} is spoken cannot be known, and {guess!r} is a guess"
        return Problem(name, "uncertain-text", f"{detail}; write what is said", unusable=drop_uncertain)
    return None


def _names(utterance: Utterance) -> Iterator[str]:
    """Ids for an utterance that has none: its file's stem, and then with more and more of the folders above."""
    folders = Path(utterance.audio or "").parts[1:-1]
    for depth in range(min(len(folders), 3) + 1):
        yield "-".join([*folders[len(folders) - depth :], utterance.default_id])
    yield from (f"{utterance.default_id}-{number}" for number in itertools.count(2))
