"""Telling which form a source has, and which splits its flags, tables and folders name."""

import dataclasses
import functools
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from icefall_stable.common.pool import Pool
from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.prepared import MANIFEST_FOLDER, PreparedData, find_manifests, named_splits, without_copies
from icefall_stable.data.records import Corpus, Problem, Record, Utterance, in_split, split_role
from icefall_stable.data.sources.cut_manifest import is_cut, read_cuts
from icefall_stable.data.sources.folder import folder_split, read_folder, split_and_speaker
from icefall_stable.data.sources.json_lines import COMMENTS, read_json_lines, read_objects
from icefall_stable.data.sources.kaldi import read_kaldi
from icefall_stable.data.sources.librispeech import TRANSCRIPTS, read_librispeech
from icefall_stable.data.sources.paths import walk_audio, walk_files
from icefall_stable.data.sources.recordings import find_supervisions, is_recordings, read_recordings
from icefall_stable.data.sources.shards import ShardReader, choose_parts, is_shard, split_in_name
from icefall_stable.data.sources.table import read_table
from icefall_stable.data.sources.tars import is_nemo_manifest
from icefall_stable.data.sources.workbook import WORKBOOK_SUFFIXES, read_workbook
from icefall_stable.errors import UserError
from icefall_stable.options import Options, option
from icefall_stable.text.normalization import CASED, check_language, uncased

logger = logging.getLogger(__name__)

FORMS = (
    "a CSV, TSV or Excel table with audio and text columns, a NeMo manifest, a Kaldi data folder, lhotse's manifests, "
    "a folder of shards (parquet, WebDataset, NeMo's or Shar), or a folder of audio files with their transcripts"
)

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".xlsx")
_METADATA_SUFFIXES = (*_TABLE_SUFFIXES, ".parquet")
_TABLE_DEPTH = 3
_ESPNET_DEV = "train_dev"
_OTHER_SPLITS = "; --subset names others"
_HELD_OUT_WORD = re.compile(r"(?<![a-z])(?:dev|val(?:id(?:ation)?)?|test|eval)(?:set|data)?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class SourceConfig(Options):
    """Source."""

    language: str = option("none", "an ISO code such as en or zh, to normalise the texts; none keeps them as written")
    dev_source: Path | None = option(None, "another source, all of which is the dev split")
    test_source: Path | None = option(None, "another source, all of which is the test split")
    allow_commands: bool = option(False, "run the shell commands in a Kaldi wav.scp")
    cased: bool = option(False, "keep case and punctuation, so that the model learns to write them")
    encoding: str | None = option(None, "of the text files, such as gb18030 or cp1251 (default: detected)")
    subset: str | None = option(None, "of a folder with several splits, those to train on, such as XL or a,b")
    min_score: float | None = option(None, "set aside the rows of `align`'s table that score less")
    min_confidence: float | None = option(None, "set aside the rows of `transcribe`'s table with less confidence")
    track: int | None = option(
        None, "of files with several audio tracks, from 0 (default: all in the main language)", minimum=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_language(self.language)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--encoding must be a name such as gb18030 or cp1251, not {self.encoding!r}.") from None

    @property
    def normalization(self) -> str:
        """The language as `normalize_text` takes it."""
        return check_language(uncased(self.language) + CASED if self.cased else self.language)


def read_sources(
    source: Path,
    config: SourceConfig,
    scratch_dir: Path,
    as_stored: bool = False,
    pool: Pool | None = None,
    lists_dir: Path | None = None,
) -> Iterator[Record]:
    """The records of `source` and of the dev and test sources. `scratch_dir` gets the audio that has to be computed."""
    reader = _SourceReader(config, scratch_dir, as_stored, ShardReader(pool or Pool(), lists_dir, config.encoding))
    if config.subset and not _has_subsets(source):
        logger.warning("--subset has no effect, as %s is not a folder of manifests, shards or Kaldi folders.", source)
    records = _noting_pooled_folders(reader.read(source), source if source.is_dir() else source.parent)
    for field, least in (("score", config.min_score), ("confidence", config.min_confidence)):
        records = records if least is None else _at_least(least, field, records, source)
    parts = (("dev", config.dev_source), ("test", config.test_source))
    held_out = [record for split, path in parts if path for record in reader.read_as(split, path)]
    for record in itertools.chain(_without_held_out(records, held_out), held_out):
        if isinstance(record, Utterance) and record.model_labelled and split_role(record.split) != "train":
            detail = f"a model wrote its text, so it cannot be in {record.split}; check it, and clear its labelled_by"
            yield Problem(record.id or record.default_id, "model-labelled", detail)
        elif isinstance(record, Utterance) and record.track is None and config.track is not None:
            yield dataclasses.replace(record, track=config.track)
        else:
            yield record


def own_corpus(source: Path, config: SourceConfig, data_dir: Path, pool: Pool | None = None) -> Corpus:
    for path in filter(None, (source, config.dev_source, config.test_source)):
        _require_source(path)
    lists_dir = data_dir.absolute() / "stages" / "tars"
    read = functools.partial(read_sources, source, config, data_dir / "command-output", False, pool, lists_dir)
    return Corpus("corpus", config.normalization, read, source=str(source.resolve()))


def open_prepared(folder: Path) -> PreparedData | None:
    """`folder` as prepared data, if it has cut manifests."""
    if find_manifests(folder / MANIFEST_FOLDER) or find_manifests(folder):
        return PreparedData(CorpusConfig(data_dir=folder))
    return None


def is_packed(path: Path) -> bool:
    """Whether it is a source that cannot be looked at as lines of text."""
    return is_shard(path) or path.suffix.lower() in WORKBOOK_SUFFIXES


def _require_source(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give {FORMS}.")


@dataclass(frozen=True)
class _SourceReader:
    config: SourceConfig
    scratch_dir: Path
    as_stored: bool
    shards: ShardReader

    def read(self, path: Path) -> Iterator[Record]:
        _require_source(path)
        if path.is_dir():
            return self._read_folder(path)
        if path.name in ("wav.scp", "text") and (path.parent / "wav.scp").is_file():
            return self._read_kaldi(path.parent, None)
        return _splits_from_folders(self._read_file(path), path, path.parent)

    def read_as(self, split: str, path: Path) -> list[Record]:
        if not (records := list(in_split(split, self.read(path)))):
            raise UserError(f"--{split}-source {path} has no utterances. Check the path, or leave the flag out.")
        return records

    def _read_file(self, path: Path) -> Iterator[Record]:
        encoding = self.config.encoding
        if is_packed(path):
            return self.shards.read_file(path) if is_shard(path) else read_workbook(path)
        lines = map(str.strip, read_text_lines(path, encoding))
        first_line = next((line for line in lines if line and not line.startswith(COMMENTS)), "")
        if not first_line.startswith("{") and not {".json", ".jsonl", ".ndjson"} & set(path.suffixes[-2:]):
            return read_table(path, encoding=encoding)
        head = [value for _, value in itertools.islice(read_objects(path, encoding), 5)]
        if any(map(is_cut, head)):
            return read_cuts(path, None, self.as_stored, self.scratch_dir)
        if any(map(is_recordings, head)):
            return read_recordings(path, self.scratch_dir)
        if any(isinstance(row, dict) and "shard_id" in row for row in head) and is_nemo_manifest(path, encoding):
            return self.shards.read_file(path)
        return read_json_lines(path, encoding)

    def _read_kaldi(self, folder: Path, split: str | None) -> Iterator[Record]:
        return read_kaldi(folder, split, self.scratch_dir if self.config.allow_commands else None, self.config.encoding)

    def _read_folder(self, folder: Path) -> Iterator[Record]:
        kaldi_parts = [path.parent.name for path in sorted(folder.glob("*/wav.scp"))]
        if (folder / "wav.scp").is_file():
            return self._read_kaldi(folder, None)
        if any(map(folder_split, kaldi_parts)):
            return self._read_kaldi_parts(folder, kaldi_parts)
        if data := open_prepared(folder):
            return self._read_manifests(folder, data)
        if parts := find_supervisions(folder):
            return self._read_recordings(folder, parts)
        audio = next(walk_audio(folder), None)
        if audio and any(audio.parent.glob(TRANSCRIPTS)):
            return read_librispeech(folder, self.config.encoding)
        tables, others = _find_tables(folder) if audio else ([], [])
        if not tables and (shards := _find_shards(folder)):
            return self.shards.read_folder(folder, shards, self.config.subset)
        if audio is None and any(path.suffix == ".arrow" for path in walk_files(folder)):
            raise UserError(f"{folder} has the Arrow files of `save_to_disk`. Write each split with `to_parquet`.")
        if audio is None:
            raise UserError(f"{folder} has no audio files. Give {FORMS}.")
        if tables and not audio.with_suffix(".txt").exists():
            _warn_of_unused("tables", [path.name for path in others], folder)
            return self._read_tables(folder, tables)
        _warn_of_unused("tables", [path.name for path in tables], folder, ", as the clips have .txt files")
        return read_folder(folder, self.config.encoding)

    def _read_kaldi_parts(self, folder: Path, parts: list[str]) -> Iterator[Record]:
        splits = {part: "dev" if part == _ESPNET_DEV else folder_split(part) for part in parts}
        roles = {part: split and split_role(split) for part, split in splits.items()}
        train = [part for part in parts if roles[part] == "train"]
        train = named_splits(self.config.subset, parts) if self.config.subset else train
        held_out = [part for part in parts if roles[part] and roles[part] != "train" and part not in train]
        _warn_of_unused("splits", [part for part in parts if part not in train + held_out], folder, _OTHER_SPLITS)
        kept = [one for part in held_out for one in self._read_kaldi(folder / part, splits[part])]
        yield from kept
        for part in train:
            records = self._read_kaldi(folder / part, splits[part] if roles[part] == "train" else "train")
            yield from _without_held_out(records, kept)

    def _read_manifests(self, folder: Path, data: PreparedData) -> Iterator[Record]:
        subset = self.config.subset
        train = named_splits(subset, data.splits) if subset else without_copies(data.train_splits)
        used = list(dict.fromkeys([*train, *without_copies([*data.dev_splits, *data.test_splits])]))
        _warn_of_unused("splits", [split for split in data.splits if split not in used], folder, _OTHER_SPLITS)
        for split in used:
            name = "train" if split in train and split_role(split) != "train" else split
            for manifest in data.manifests[split]:
                yield from read_cuts(manifest, name, self.as_stored, self.scratch_dir)

    def _read_recordings(self, folder: Path, parts: dict[str, list[Path]]) -> Iterator[Record]:
        named: dict[str, list[Path]] = {}
        for part, paths in parts.items():
            named.setdefault(split_in_name(part) or part, []).extend(paths)
        for part, split in choose_parts(list(named), self.config.subset, folder).items():
            for path in named[part]:
                yield from in_split(split or "train", read_recordings(path, self.scratch_dir))

    def _read_tables(self, folder: Path, tables: list[Path]) -> Iterator[Record]:
        named = [folder_split(table.stem) for table in tables if table.stem != "metadata"]
        if len(set(named)) < len(named):
            raise UserError(f"{folder} has several tables for one split: {', '.join(map(str, tables))}. Give just one.")
        logger.info("Reading %s.", ", ".join(str(table) for table in tables[:10]) + ", ..." * (len(tables) > 10))
        held_out: list[Record] = []
        for table in tables:
            records, split = self._read_file(table), folder_split(table.stem)
            if split in ("dev", "test"):
                held_out += (part := list(in_split(split, records, overrule=False)))
                yield from part
            elif split:
                yield from _without_held_out(in_split(split, records, overrule=False), held_out)
            else:
                yield from _without_held_out(_splits_from_folders(records, table, folder), held_out)


def _warn_of_unused(what: str, names: list[str], folder: Path, remedy: str = "") -> None:
    if names:
        logger.warning("In %s, these %s are not read: %s%s.", folder, what, ", ".join(names[:20]), remedy)


def _has_subsets(source: Path) -> bool:
    if not source.is_dir():
        return False
    return any(source.glob("*/wav.scp")) or bool(
        open_prepared(source) or find_supervisions(source) or _find_shards(source)
    )


def _find_shards(folder: Path) -> list[Path]:
    """Among clips that have their transcripts, a tar is a backup and no shard."""
    if any(audio.with_suffix(".txt").exists() for audio in walk_audio(folder)):
        return []
    return list(filter(is_shard, walk_files(folder)))


def _find_tables(folder: Path) -> tuple[list[Path], list[Path]]:
    """The highest tables of a Hugging Face folder (metadata.csv) or of Common Voice, and the others beside them."""
    for depth in range(_TABLE_DEPTH):
        found = [path for suffix in _TABLE_SUFFIXES for path in sorted(folder.glob(f"{'*/' * depth}[!.]*{suffix}"))]
        metadata = [path for suffix in _METADATA_SUFFIXES for path in folder.glob(f"{'*/' * depth}metadata{suffix}")]
        tables = sorted({path.parent: path for path in reversed(metadata)}.values())
        if not tables:
            tables = [path for path in found if path.stem.isalpha() and folder_split(path.stem)]
            if "train" not in (folder_split(path.stem) for path in tables):
                tables += [path for path in found if path.name == "validated.tsv"]
        if tables:
            return tables, [path for path in found if path not in tables]
    return [], []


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


def _without_held_out(records: Iterable[Record], held_out: Iterable[Record]) -> Iterator[Record]:
    """For a list of a whole corpus that comes with lists of its dev and test parts."""
    keys = {_identity(one) for one in held_out if isinstance(one, Utterance) and split_role(one.split) != "train"}
    count, first = 0, ""
    for one in records:
        if keys and isinstance(one, Utterance) and _identity(one) in keys:
            count, first = count + 1, first or one.id or one.default_id
        else:
            yield one
    if count:
        notice = "%d utterance(s), such as %s, are also listed for dev or test, and are only there."
        logger.warning(notice, count, first)


def _splits_from_folders(records: Iterable[Record], table: Path, root: Path) -> Iterator[Record]:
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


def _noting_pooled_folders(records: Iterable[Record], root: Path) -> Iterator[Record]:
    """Warn of folders such as de_test/ and testset/, whose names are too free to be taken for splits."""
    prefix, counts = _as_prefix(root), Counter[str | None]()
    for record in records:
        counts[_folders_without_split(record, prefix)] += 1
        yield record
    names = {name for folders in filter(None, counts) for name in folders.split("/")}
    if pooled := sorted(name for name in names if _HELD_OUT_WORD.search(name) and not folder_split(name)):
        remedy = "To keep them apart, name the folders dev and test"
        logger.warning("The clips in %s/ are pooled with the training data. %s.", "/, ".join(pooled[:5]), remedy)


def _identity(one: Utterance) -> tuple[object, ...]:
    return one.id, one.origin, one.start, one.duration, str(one.channel), one.track


def _as_prefix(root: Path) -> str:
    return os.path.join(os.path.abspath(root), "")  # noqa: PTH100, PTH118


def _folders_without_split(record: Record, prefix: str) -> str | None:
    """The folders between `prefix` and the audio of an utterance that has no split yet."""
    if isinstance(record, Utterance) and not record.split and record.audio and record.audio.startswith(prefix):
        return record.audio[len(prefix) :].rpartition("/")[0]
    return None
