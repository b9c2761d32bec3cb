"""A folder of shards: which splits their names give, which are missing, and listing them on many workers."""

import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from icefall_stable.common.console import first_few, track
from icefall_stable.common.pool import Pool
from icefall_stable.data.prepared import named_splits
from icefall_stable.data.records import Problem, Record, Utterance, split_role
from icefall_stable.data.sources.folder import folder_split
from icefall_stable.data.sources.parquet import list_parquet, parquet_parts
from icefall_stable.data.sources.tars import (
    SHAR_CUTS,
    TAR_SUFFIXES,
    TarLister,
    is_nemo_manifest,
    nemo_shards,
)

logger = logging.getLogger(__name__)

_NUMBERED = re.compile(r"(?P<series>.*?)[-_.]?(?P<number>\d+)(?:-of-(?P<count>\d+)(?:-\w+)?)?")
_SUFFIX = re.compile(r"(?:\.(?:parquet|tar|tgz|jsonl?|gz))+$", re.IGNORECASE)
_MOST_TRAINING_SPLITS = 20  # more are shards with names of their own, and each split costs a run an open file
_NEMO_MANIFESTS = ("tarred_audio_manifest.json*", "sharded_manifests/manifest_*.json*", "*.json", "*.jsonl*")


def is_shard(path: Path) -> bool:
    return path.name.lower().endswith((".parquet", *TAR_SUFFIXES)) or SHAR_CUTS.fullmatch(path.name) is not None


@dataclass(frozen=True)
class ShardReader:
    """`lists_dir` keeps what was found in each tar, so that an interrupted preparation does not scan it again."""

    pool: Pool
    lists_dir: Path | None = None
    encoding: str | None = None

    def read_folder(self, root: Path, shards: Sequence[Path], subset: str | None) -> Iterator[Record]:
        parts: dict[str, list[Path]] = defaultdict(list)
        for shard in shards:
            parts[_part_name(shard.relative_to(root))].append(shard.absolute())
        for name, split in choose_parts(list(parts), subset, root).items():
            folders = itertools.groupby(parts[name], key=lambda shard: shard.parent)
            groups = [(folder, list(group)) for folder, group in folders]
            if len(groups) > 1:
                names = first_few([str(folder) for folder, _ in groups])
                logger.info("The shards of %s are pooled from %s.", split or "train", names)
            for folder, group in groups:
                records = self._read_group(root.absolute(), folder, group)
                yield from _in_named_split(split, records, name) if split else records

    def read_file(self, path: Path) -> Iterator[Record]:
        """One shard, or NeMo's manifest of several."""
        path, lister = path.absolute(), TarLister(self.lists_dir, self.encoding)
        if path.suffix.lower() == ".parquet":
            return self._list(list_parquet, parquet_parts([path], path.parent), path.parent)
        if is_shard(path):
            return iter(lister.shar(path) if SHAR_CUTS.fullmatch(path.name) else lister.web_dataset(path))
        folder = path.parent.parent if path.parent.name == "sharded_manifests" else path.parent
        return self._list(lister.nemo, nemo_shards([path], folder, self.encoding), folder)

    def _read_group(self, root: Path, folder: Path, shards: list[Path]) -> Iterator[Record]:
        lister = TarLister(self.lists_dir, self.encoding)
        tars = [shard for shard in shards if shard.name.lower().endswith(TAR_SUFFIXES)]
        if cuts := [shard for shard in shards if SHAR_CUTS.fullmatch(shard.name)]:
            numbers = {shard.name.split(".")[-2] for shard in tars if shard.name.startswith("recording.")}
            lost = numbers - {shard.name.split(".")[1] for shard in cuts}
            cuts = sorted([*cuts, *(folder / f"cuts.{number}.jsonl.gz" for number in lost)])
            yield from _missing_shards(cuts)
            yield from self._list(lister.shar, cuts, folder)
        elif tars and (manifests := _nemo_manifests(folder, self.encoding)):
            yield from self._list(lister.nemo, nemo_shards(manifests, folder, self.encoding, tars), folder)
        else:
            yield from _missing_shards(shards)
            yield from self._list(lister.web_dataset, tars, folder)
            yield from self._list(list_parquet, parquet_parts(sorted(set(shards) - set(tars)), root), folder)

    def _list(self, function: Callable[[Any], list[Record]], tasks: Iterable[Any], folder: Path) -> Iterator[Record]:
        return itertools.chain.from_iterable(track(self.pool.map(function, tasks), f"Listing shards in {folder.name}"))


def choose_parts(names: Sequence[str], subset: str | None, folder: Path) -> dict[str, str | None]:
    """The parts to read, each with its split. Parts that name no split are the training data unless others are."""
    splits = {name: folder_split(name) for name in names}
    held_out = [name for name, split in splits.items() if split and split_role(split) != "train"]
    train = named_splits(subset, names) if subset else [name for name in names if splits[name] and name not in held_out]
    if not train:
        return splits
    if unused := [name for name in names if name not in train + held_out]:
        logger.warning("In %s, these splits are not read: %s; --subset names others.", folder, first_few(unused, 20))
    chosen = {name: splits[name] for name in held_out}
    keep_names = len(train) <= _MOST_TRAINING_SPLITS
    return chosen | {name: (keep_names and name not in held_out and splits[name]) or "train" for name in train}


def _in_named_split(split: str, records: Iterable[Record], part: str) -> Iterator[Record]:
    """Whole corpora are published under the name train, with a column that says which rows are held out."""
    heeds_rows = split_role(split) == split_role(folder_split(part)) == "train"
    for one in records:
        if isinstance(one, Utterance) and not (heeds_rows and split_role(one.split) != "train"):
            one = replace(one, split=split)
        yield one


def split_in_name(name: str) -> str | None:
    """test-clean for test.clean or librispeech_test_clean."""
    words = re.split(r"[-_.]", name)
    return next(filter(None, (folder_split("-".join(words[first:])) for first in range(len(words)))), None)


def _part_name(shard: Path) -> str:
    """The split that a shard's folders or name give, or else a name by which --subset can choose it."""
    stem, folders = _SUFFIX.sub("", shard.name), shard.parts[:-1]
    series = match["series"] if (match := _NUMBERED.fullmatch(stem)) else stem
    # The hub converts the first 5 GB of a large corpus to parquet as partial-train, partial-test and so on.
    of_folders = (folder_split(name.replace(".", "-").removeprefix("partial-")) for name in reversed(folders))
    named = [*of_folders, split_in_name(series)]
    return next(filter(None, named), None) or (series if match and match["count"] else "/".join(folders)) or "."


def _missing_shards(shards: Iterable[Path]) -> Iterator[Problem]:
    """Gaps in their numbers. How many utterances those held is not known."""
    series: dict[tuple[Path, int], dict[int, Path]] = defaultdict(dict)
    for shard in shards:
        if match := _NUMBERED.fullmatch(_SUFFIX.sub("", shard.name)):
            series[shard.parent / match["series"], int(match["count"] or 0)][int(match["number"])] = shard
    for (_, count), found in series.items():
        numbers = sorted(found)
        stride = math.gcd(*numbers) if len(numbers) > 3 and not count else 1  # as when named after their first row
        for number, following in zip(numbers, [*numbers[1:], count], strict=True):
            if (missing := (following - number) // stride - 1) > 0:
                detail = f"{missing} shard(s) after {found[number]} are missing, and their utterances"
                yield Problem(f"after-{found[number].name}", "missing-shard", detail)
        if count and numbers[0] > 0 and len(numbers) < count:
            detail = f"the shards before {found[numbers[0]]} are missing, and their utterances"
            yield Problem(f"before-{found[numbers[0]].name}", "missing-shard", detail)


def _nemo_manifests(folder: Path, encoding: str | None) -> list[Path]:
    for pattern in _NEMO_MANIFESTS:
        if found := [path for path in sorted(folder.glob(pattern)) if is_nemo_manifest(path, encoding)]:
            return found
    return []
