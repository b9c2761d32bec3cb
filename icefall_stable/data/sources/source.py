"""Telling which form a source has."""

import dataclasses
import functools
import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from icefall_stable.data.config import DataConfig
from icefall_stable.data.prepared import MANIFEST_FOLDER, PreparedData, find_manifests
from icefall_stable.data.records import Corpus, Problem, Record, Utterance, split_role
from icefall_stable.data.sources.cut_manifest import is_cut, read_cuts
from icefall_stable.data.sources.folder import folder_split, read_folder, split_and_speaker
from icefall_stable.data.sources.json_lines import read_json_lines, read_objects
from icefall_stable.data.sources.kaldi import read_kaldi
from icefall_stable.data.sources.paths import walk_audio
from icefall_stable.data.sources.table import read_table
from icefall_stable.data.sources.text_files import read_text_lines
from icefall_stable.data.text import CASED, check_language, uncased
from icefall_stable.data.training_splits import named_splits, without_copies
from icefall_stable.errors import UserError
from icefall_stable.options import check_options, option

logger = logging.getLogger(__name__)

FORMS = (
    "a CSV or TSV with audio and text columns, a NeMo JSON Lines manifest, a Kaldi data folder, a lhotse cut manifest, "
    "or a folder of audio files with a .txt beside each"
)

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_TABLE_DEPTH = 3


@dataclass(frozen=True)
class SourceConfig:
    """Source."""

    language: str = option("none", "an ISO code such as en or zh, to normalise the texts; none keeps them as written")
    dev_source: Path | None = option(None, "another source, all of which is the dev split")
    test_source: Path | None = option(None, "another source, all of which is the test split")
    allow_commands: bool = option(False, "run the shell commands in a Kaldi wav.scp")
    cased: bool = option(False, "keep case and punctuation, so that the model learns to write them")
    encoding: str | None = option(None, "of the text files, such as gb18030 or cp1251 (default: detected)")
    subset: str | None = option(None, "in a folder of cut manifests, the splits to train on, such as XL or a,b")
    min_score: float | None = option(None, "set aside the rows of `align`'s table that score less")
    min_confidence: float | None = option(None, "set aside the rows of `transcribe`'s table with less confidence")

    def __post_init__(self) -> None:
        check_options(self)
        check_language(self.language)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--encoding must be a name such as gb18030 or cp1251, not {self.encoding!r}.") from None

    @property
    def normalization(self) -> str:
        """The language as `normalize_text` takes it."""
        return check_language(uncased(self.language) + CASED if self.cased else self.language)


def read_sources(source: Path, config: SourceConfig, scratch_dir: Path, as_stored: bool = False) -> Iterator[Record]:
    """The records of `source` and of the dev and test sources. `scratch_dir` gets the audio that has to be computed."""
    reader = _SourceReader(config, scratch_dir, as_stored)
    records = reader.read(source)
    for field, least in (("score", config.min_score), ("confidence", config.min_confidence)):
        records = records if least is None else _at_least(least, field, records, source)
    parts = (("dev", config.dev_source), ("test", config.test_source))
    for record in itertools.chain(records, *(_in_split(split, reader.read(path)) for split, path in parts if path)):
        if isinstance(record, Utterance) and record.model_labelled and split_role(record.split or "train") != "train":
            detail = f"a model wrote its text, so it cannot be in {record.split}; have it checked, or train on it"
            yield Problem(record.id or record.default_id, "model-labelled", detail)
        else:
            yield record


def own_corpus(source: Path, config: SourceConfig, data_dir: Path) -> Corpus:
    for path in filter(None, (source, config.dev_source, config.test_source)):
        _require_source(path)
    return Corpus("corpus", config.normalization, lambda: read_sources(source, config, data_dir / "command-output"))


def open_prepared(folder: Path) -> PreparedData | None:
    """`folder` as prepared data, if it has cut manifests."""
    if find_manifests(folder / MANIFEST_FOLDER) or find_manifests(folder):
        return PreparedData(DataConfig(data_dir=folder))
    return None


def _require_source(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give {FORMS}.")


@dataclass(frozen=True)
class _SourceReader:
    config: SourceConfig
    scratch_dir: Path
    as_stored: bool

    def read(self, path: Path) -> Iterator[Record]:
        _require_source(path)
        if path.is_dir():
            return self._read_folder(path)
        if path.name in ("wav.scp", "text") and (path.parent / "wav.scp").is_file():
            return self._read_kaldi(path.parent, None)
        return _splits_from_folders(self._read_file(path), path, path.parent)

    def _read_file(self, path: Path) -> Iterator[Record]:
        encoding = self.config.encoding
        first_line = next(filter(None, map(str.strip, read_text_lines(path, encoding))), "")
        if not first_line.startswith("{") and not {".json", ".jsonl", ".ndjson"} & set(path.suffixes[-2:]):
            return read_table(path, encoding=encoding)
        if any(is_cut(value) for _, value in itertools.islice(read_objects(path, encoding), 5)):
            return read_cuts(path, None, self.as_stored, self.scratch_dir)
        return read_json_lines(path, encoding)

    def _read_kaldi(self, folder: Path, split: str | None) -> Iterator[Record]:
        return read_kaldi(folder, split, self.scratch_dir if self.config.allow_commands else None, self.config.encoding)

    def _read_folder(self, folder: Path) -> Iterator[Record]:
        kaldi_splits = {path.parent: folder_split(path.parent.name) for path in sorted(folder.glob("*/wav.scp"))}
        if (folder / "wav.scp").is_file():
            yield from self._read_kaldi(folder, None)
        elif any(kaldi_splits.values()):
            _warn_of_unused([part.name for part, split in kaldi_splits.items() if not split], folder)
            for part, split in kaldi_splits.items():
                yield from self._read_kaldi(part, split) if split else ()
        elif data := open_prepared(folder):
            subset = self.config.subset
            train = named_splits(subset, data.splits) if subset else without_copies(data.train_splits)
            used = list(dict.fromkeys([*train, *without_copies([*data.dev_splits, *data.test_splits])]))
            _warn_of_unused([split for split in data.splits if split not in used], folder, "; --subset names others")
            for split in used:
                name = "train" if split in train and split_role(split) != "train" else split
                for manifest in data.manifests[split]:
                    yield from read_cuts(manifest, name, self.as_stored, self.scratch_dir)
        elif (audio := next(walk_audio(folder), None)) is None:
            raise UserError(f"{folder} has no audio files. Give {FORMS}.")
        elif not audio.with_suffix(".txt").exists() and (tables := _find_tables(folder)):
            logger.info("Reading %s.", ", ".join(str(table) for table in tables[:10]) + ", ..." * (len(tables) > 10))
            for table in tables:
                records, split = self._read_file(table), folder_split(table.stem)
                yield from _in_split(split, records) if split else _splits_from_folders(records, table, folder)
        else:
            yield from read_folder(folder, self.config.encoding)


def _warn_of_unused(names: list[str], folder: Path, remedy: str = "") -> None:
    if names:
        logger.warning("In %s, these splits are not read: %s%s.", folder, ", ".join(names), remedy)


def _find_tables(folder: Path) -> list[Path]:
    """The highest tables of a Hugging Face folder (metadata.csv), or of Common Voice (train.tsv, or validated.tsv)."""
    for depth in range(_TABLE_DEPTH):
        found = [path for suffix in _TABLE_SUFFIXES for path in sorted(folder.glob(f"{'*/' * depth}[!.]*{suffix}"))]
        if indexes := {path.parent: path for path in reversed(found) if path.stem == "metadata"}:
            return sorted(indexes.values())
        tables = [path for path in found if path.stem.isalpha() and folder_split(path.stem)]
        tables = tables or [path for path in found if path.name == "validated.tsv"]
        if len({folder_split(path.stem) for path in tables}) < len(tables):
            raise UserError(f"{folder} has several tables for one split: {', '.join(map(str, tables))}. Give just one.")
        if tables:
            return tables
    return []


def _in_split(split: str, records: Iterator[Record]) -> Iterator[Record]:
    return (dataclasses.replace(one, split=split) if isinstance(one, Utterance) else one for one in records)


def _splits_from_folders(records: Iterator[Record], table: Path, root: Path) -> Iterator[Record]:
    """Beside a metadata file, the audio's folders name the splits. Elsewhere they may be a corpus's old ones."""
    prefix, unheeded = os.path.join(os.path.abspath(root), ""), Counter[str]()  # noqa: PTH100, PTH118
    split_of = functools.lru_cache(maxsize=1024)(lambda folders: split_and_speaker(folders.split("/"))[0])
    for record in records:
        if isinstance(record, Utterance) and not record.split and record.audio and record.audio.startswith(prefix):
            split = split_of(record.audio[len(prefix) :].rpartition("/")[0])
            if table.stem == "metadata":
                record = dataclasses.replace(record, split=split)
            elif split:
                unheeded[split] += 1
        yield record
    if {split_role(split) for split in unheeded} > {"train"}:
        counts = ", ".join(f"{count} in {split}/" for split, count in unheeded.items())
        logger.warning("%s names no splits, so its clips (%s) are pooled. Add a column `split`.", table, counts)


def _at_least(least: float, field: str, records: Iterator[Record], source: Path) -> Iterator[Record]:
    """A row with no value is kept, as in a table that was joined from a model's labels and people's."""
    any_value = False
    for record in records:
        if isinstance(record, Utterance) and (value := getattr(record, field)) is not None:
            any_value = True
            if not value >= least:
                detail = f"{record.audio} from {record.start:g} s has the {field} {value:g}, not at least {least:g}"
                record = Problem(record.id or record.default_id, f"low-{field}", detail)
        yield record
    if not any_value:
        raise UserError(f"--min-{field} needs a column `{field}`, and {source} has none. Remove the flag.")
