"""Telling which form a source has."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from icefall_stable.data.config import DataConfig
from icefall_stable.data.prepared import MANIFEST_FOLDER, PreparedData, find_manifests
from icefall_stable.data.records import Corpus, Record, Utterance
from icefall_stable.data.sources.cut_manifest import is_cut, read_cuts
from icefall_stable.data.sources.folder import folder_split, read_folder
from icefall_stable.data.sources.json_lines import read_json_lines, read_objects
from icefall_stable.data.sources.kaldi import read_kaldi
from icefall_stable.data.sources.paths import walk_audio
from icefall_stable.data.sources.table import read_table
from icefall_stable.data.sources.text_files import read_text_lines
from icefall_stable.data.text import LANGUAGES
from icefall_stable.errors import UserError
from icefall_stable.options import check_options, option

FORMS = (
    "a CSV or TSV with audio and text columns, a NeMo JSON Lines manifest, a Kaldi data folder, a lhotse cut manifest, "
    "or a folder of audio files with a .txt beside each"
)

_INDEX_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")


@dataclass(frozen=True)
class SourceConfig:
    """Source."""

    language: str = option("none", "text normalisation; none keeps case, digits and punctuation", choices=LANGUAGES)
    dev_source: Path | None = option(None, "another source, all of which is the dev split")
    test_source: Path | None = option(None, "another source, all of which is the test split")
    allow_commands: bool = option(False, "run the shell commands in a Kaldi wav.scp")

    def __post_init__(self) -> None:
        check_options(self)


def read_sources(source: Path, config: SourceConfig, scratch_dir: Path, as_stored: bool = False) -> Iterator[Record]:
    """The records of `source` and of the dev and test sources. `scratch_dir` gets the audio that commands write."""
    output_dir = scratch_dir if config.allow_commands else None
    for split, path in ((None, source), ("dev", config.dev_source), ("test", config.test_source)):
        for record in _read_source(path, output_dir, as_stored) if path else ():
            yield dataclasses.replace(record, split=split) if split and isinstance(record, Utterance) else record


def own_corpus(source: Path, config: SourceConfig, data_dir: Path) -> Corpus:
    for path in filter(None, (source, config.dev_source, config.test_source)):
        _require_source(path)
    return Corpus("corpus", config.language, lambda: read_sources(source, config, data_dir / "command-output"))


def open_prepared(folder: Path) -> PreparedData | None:
    """`folder` as prepared data, if it has cut manifests."""
    if find_manifests(folder / MANIFEST_FOLDER) or find_manifests(folder):
        return PreparedData(DataConfig(data_dir=folder))
    return None


def _require_source(path: Path) -> None:
    if not path.exists():
        raise UserError(f"{path} does not exist. Give {FORMS}.")


def _read_source(path: Path, output_dir: Path | None, as_stored: bool) -> Iterator[Record]:
    _require_source(path)
    if path.is_dir():
        return _read_any_folder(path, output_dir, as_stored)
    if path.name in ("wav.scp", "text") and (path.parent / "wav.scp").is_file():
        return read_kaldi(path.parent, None, output_dir)
    first_line = next(filter(None, map(str.strip, read_text_lines(path))), "")
    if not first_line.startswith("{") and not {".json", ".jsonl", ".ndjson"} & set(path.suffixes[-2:]):
        return read_table(path)
    if any(is_cut(value) for _, value in itertools.islice(read_objects(path), 5)):
        return read_cuts(path, None, as_stored)
    return read_json_lines(path)


def _read_any_folder(folder: Path, output_dir: Path | None, as_stored: bool) -> Iterator[Record]:
    kaldi_splits = [path.parent for path in sorted(folder.glob("*/wav.scp")) if folder_split(path.parent.name)]
    index = next((folder / name for name in _INDEX_NAMES if (folder / name).is_file()), None)
    if (folder / "wav.scp").is_file():
        yield from read_kaldi(folder, None, output_dir)
    elif kaldi_splits:
        for part in kaldi_splits:
            yield from read_kaldi(part, folder_split(part.name), output_dir)
    elif data := open_prepared(folder):
        for split in (*data.train_splits, *data.dev_splits, *data.test_splits):
            for manifest in data.manifests[split]:
                yield from read_cuts(manifest, split, as_stored)
    elif (audio := next(walk_audio(folder), None)) is None:
        raise UserError(f"{folder} has no audio files. Give {FORMS}.")
    elif index and not audio.with_suffix(".txt").exists():
        yield from _read_source(index, output_dir, as_stored)
    else:
        yield from read_folder(folder)
