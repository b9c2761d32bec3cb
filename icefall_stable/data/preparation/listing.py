"""From a reader's records to utterances with normalised texts and unique ids."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from icefall_stable.common.console import first_few
from icefall_stable.common.keys import KeyTable
from icefall_stable.common.pool import Pool, in_chunks
from icefall_stable.data.records import USE_ALIGN, Problem, Record, Utterance
from icefall_stable.text.normalization import normalize_text, uncertain_parts
from icefall_stable.text.unspoken import Spoken, recurring_speakers, spoken_part

logger = logging.getLogger(__name__)

MAX_TEXT_CHARACTERS = 50_000
UNCERTAIN = "uncertain-text"

ChooseIds = Callable[[list[str], str | None], list[str]]  # among the possible ids for a part of this audio file

_SUBTITLE_TIMES = re.compile(r"\d[.,]\d{3} *--> *\d|^(?:\d+[.,]\d{6}\t){2}")  # or those of Audacity's labels
_NEIGHBOURS = 2000  # the records among which a speaker's name is seen to recur
_MAYBE_MISSING = ("NA", "NULL")  # what R and SQL write for no value, but also words
# A replacement character; only question marks; or UTF-8's Latin, Cyrillic, Arabic or Han letters read as Windows-1252,
# or its Cyrillic ones as Windows-1251.
_SECOND_BYTE = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", errors="ignore") + "]"
_GARBLED = re.compile(
    rf"\ufffd|^\?[? ]+$|[a-z]Ã{_SECOND_BYTE}|Ã{_SECOND_BYTE}[a-z]|â€|(?:[ÐÑØÙä-é]{_SECOND_BYTE}+){{3}}"
    rf"|(?:[РС][{bytes(range(0x80, 0xC0)).decode('cp1251', errors='ignore')}]){{2}}"
)


def list_utterances(
    records: Iterable[Record],
    language: str,
    drop_uncertain: bool = True,
    choose_ids: ChooseIds | None = None,
    pool: Pool | None = None,
) -> Iterator[Record]:
    """With unique ids, and with the words that are spoken as their texts."""
    return spoken_texts(with_unique_ids(records, choose_ids), language, drop_uncertain, pool)


def with_unique_ids(records: Iterable[Record], choose_ids: ChooseIds | None = None) -> Iterator[Record]:
    """Of several records with one id, the first is kept, unless they are other speech in another split or a shard."""
    speech_by_id, split_by_id = KeyTable(), KeyTable()
    for record in records:
        if isinstance(record, Problem):
            yield record
            continue
        speech, split = (
            hash((record.origin, record.start, record.duration, str(record.channel), record.track)),
            record.split or "train",
        )
        name = record.id or next(
            one for one in _names(record, choose_ids) if speech_by_id.get(hash(one)) in (None, speech)
        )
        earlier = speech_by_id.get(hash(name))
        if earlier not in (None, speech) and (split_by_id.get(hash(name)) or hash("train")) != hash(split):
            earlier = speech_by_id.get(hash(name := f"{split}-{name}"))  # as when each split numbers its rows from 0
        if earlier not in (None, speech) and record.member:  # the column may number sentences, and cannot be renamed
            longer = (f"{name}-{one}" for one in _names(record, None))
            earlier = speech_by_id.get(
                hash(name := next(x for x in longer if speech_by_id.get(hash(x)) in (None, speech)))
            )
        if earlier is not None:
            yield Problem(name, "duplicate-id", f"an earlier record has the same id; this one is for {record.origin}")
            continue
        speech_by_id[hash(name)] = speech
        if split != "train":
            split_by_id[hash(name)] = hash(split)
        yield unreadable_text(name, record.text) or (
            record if name == record.id else dataclasses.replace(record, id=name)
        )


def spoken_texts(
    records: Iterable[Record], language: str, drop_uncertain: bool = True, pool: Pool | None = None
) -> Iterator[Record]:
    """Without speakers' names and sounds, and normalised. With no language, and the uncertain kept, all stays."""
    changed, examples = 0, dict[str, None]()
    speak = functools.partial(_spoken_block, language, drop_uncertain)
    for block, removed in (pool or Pool()).map(speak, in_chunks(records, _NEIGHBOURS)):
        yield from block
        changed, examples = changed + len(removed), dict.fromkeys(list(examples | dict.fromkeys(removed))[:5])
    if changed:
        logger.info("What nobody said is taken out of %d text(s), such as %s.", changed, first_few(list(examples)))


def _spoken_block(language: str, drop_uncertain: bool, block: list[Record]) -> tuple[list[Record], list[str]]:
    """And one thing that was taken out, for each text that lost any."""
    records, removed = list[Record](), []
    speakers = recurring_speakers(one.text for one in block if isinstance(one, Utterance))
    for record in block:
        if isinstance(record, Problem):
            records.append(record)
            continue
        written = normalize_text(record.text, "none")
        spoken = spoken_part(written, speakers | {record.speaker.casefold()} if record.speaker else speakers)
        if problem := _doubt(record.id, spoken, language, drop_uncertain):
            records.append(problem)
        if problem and problem.unusable:
            continue
        if spoken.removed and (drop_uncertain or language != "none"):
            written = spoken.text
            removed.append(spoken.removed[0])
        text = normalize_text(written, language)
        kept = record.written or (written if written != text else None)
        is_same = (text, kept) == (record.text, record.written)
        records.append(record if is_same else dataclasses.replace(record, text=text, written=kept))
    return records, removed


def _doubt(name: str, spoken: Spoken, language: str, unusable: bool) -> Problem | None:
    if spoken.text in _MAYBE_MISSING:
        return Problem(name, UNCERTAIN, f"{spoken.text!r} may stand for a missing text", unusable)
    if spoken.doubts:
        parts = ", ".join(map(repr, spoken.doubts[:5]))
        return Problem(name, UNCERTAIN, f"what is said at {parts} cannot be known; write just the words", unusable)
    if guessed := uncertain_parts(spoken.text, language):
        parts, guess = ", ".join(map(repr, guessed[:5])), normalize_text(spoken.text, language)[:300]
        detail = f"how {parts} is spoken cannot be known, and {guess!r} is a guess; write what is said"
        return Problem(name, UNCERTAIN, detail, unusable)
    return None


def unreadable_text(name: str, text: str) -> Problem | None:
    if len(text) > MAX_TEXT_CHARACTERS:
        return Problem(name, "too-long", f"the text has over {MAX_TEXT_CHARACTERS} characters; {USE_ALIGN}")
    if _SUBTITLE_TIMES.search(text):
        return Problem(name, "bad-record", f"the text is subtitles, with their times; {USE_ALIGN}")
    if _GARBLED.search(text):
        detail = f"{text[:80]!r} was saved or read in a wrong encoding; give --encoding, or restore the text"
        return Problem(name, "garbled-text", detail)
    return None


def _names(utterance: Utterance, choose_ids: ChooseIds | None) -> Iterator[str]:
    """Ids for an utterance that has none: its file's stem, and then with more and more of the folders above."""
    if member := utterance.member:  # many shards number their members from 0
        yield (name := utterance.default_id)
        shard = Path(utterance.audio or "")
        yield (name := f"{shard.name.removesuffix('.gz').rpartition('.')[0]}-{name}")
        yield (name := f"{shard.parent.name}-{name}-{member['at'][0]}-{member['at'][1]}")
        yield from (f"{name}-{number}" for number in itertools.count(2))
    folders = Path(utterance.audio or "").parts[1:-1]
    depths = range(min(len(folders), 3) + 1)
    names = ["-".join([*folders[len(folders) - depth :], utterance.default_id]) for depth in depths]
    yield from choose_ids(names, utterance.audio) if choose_ids else names
    yield from (f"{utterance.default_id}-{number}" for number in itertools.count(2))
