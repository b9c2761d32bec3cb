"""The splits that a source's flags, tables and folders name, and those that they only seem to name."""

import dataclasses
import functools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from icefall_stable.data.records import Record, Utterance, split_role
from icefall_stable.data.sources.folder import folder_split, split_and_speaker

logger = logging.getLogger(__name__)

_HELD_OUT_WORD = re.compile(r"(?<![a-z])(?:dev|val(?:id(?:ation)?)?|test|eval)(?:set|data)?(?![a-z])", re.IGNORECASE)


def in_split(split: str, records: Iterable[Record], overrule: bool = True) -> Iterator[Record]:
    for one in records:
        yield (
            dataclasses.replace(one, split=split) if isinstance(one, Utterance) and (overrule or not one.split) else one
        )


def without_held_out(records: Iterable[Record], held_out: Iterable[Record]) -> Iterator[Record]:
    """For a list of a whole corpus that comes with lists of its dev and test parts."""
    keys = {_identity(one) for one in held_out if isinstance(one, Utterance) and _is_held_out(one)}
    count, first = 0, ""
    for one in records:
        if keys and isinstance(one, Utterance) and _identity(one) in keys:
            count, first = count + 1, first or one.id or one.default_id
        else:
            yield one
    if count:
        logger.warning(
            "%d utterance(s), such as %s, are also listed for dev or test, and are only there.", count, first
        )


def splits_from_folders(records: Iterable[Record], table: Path, root: Path) -> Iterator[Record]:
    """Beside a metadata file, the audio's folders name the splits. Elsewhere they may be a corpus's old ones."""
    prefix, unheeded = _as_prefix(root), Counter[str]()
    split_of = functools.lru_cache(maxsize=1024)(lambda folders: split_and_speaker(folders.split("/"))[0])
    for record in records:
        if (folders := _folders_without_split(record, prefix)) is not None and isinstance(record, Utterance):
            split = split_of(folders)
            if table.stem == "metadata":
                record = dataclasses.replace(record, split=split)
            elif split:
                unheeded[split] += 1
        yield record
    if {split_role(split) for split in unheeded} > {"train"}:
        counts = ", ".join(f"{count} in {split}/" for split, count in unheeded.items())
        logger.warning("%s names no splits, so its clips (%s) are pooled. Add a column `split`.", table, counts)


def noting_pooled_folders(records: Iterable[Record], root: Path) -> Iterator[Record]:
    """Warn of folders such as de_test/ and testset/, whose names are too free to be taken for splits."""
    prefix, counts = _as_prefix(root), Counter[str | None]()
    for record in records:
        counts[_folders_without_split(record, prefix)] += 1
        yield record
    names = {name for folders in filter(None, counts) for name in folders.split("/")}
    if pooled := sorted(name for name in names if _HELD_OUT_WORD.search(name) and not folder_split(name)):
        notice = (
            "The clips in %s/ are pooled with the training data. To keep them apart, name the folders dev and test."
        )
        logger.warning(notice, "/, ".join(pooled[:5]))


def _is_held_out(utterance: Utterance) -> bool:
    return split_role(utterance.split or "train") != "train"


def _identity(one: Utterance) -> tuple[object, ...]:
    return one.id, one.audio, one.start, one.duration, str(one.channel)


def _as_prefix(root: Path) -> str:
    return os.path.join(os.path.abspath(root), "")  # noqa: PTH100, PTH118


def _folders_without_split(record: Record, prefix: str) -> str | None:
    """The folders between `prefix` and the audio of an utterance that has no split yet."""
    if isinstance(record, Utterance) and not record.split and record.audio and record.audio.startswith(prefix):
        return record.audio[len(prefix) :].rpartition("/")[0]
    return None
