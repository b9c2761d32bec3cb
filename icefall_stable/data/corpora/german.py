"""German corpora: kerstin (Rhasspy, CC0), Multilingual LibriSpeech (CC BY 4.0) and Common Voice (Mozilla, CC0)."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from icefall_stable.data.corpora.download import Archive, DownloadConfig, fetch
from icefall_stable.data.corpora.recipe import Recipe
from icefall_stable.data.preparation.pipeline import prepare
from icefall_stable.data.records import Corpus, Problem, Record, Utterance, in_split
from icefall_stable.data.sources.paths import find_audio, warn_of_unlisted
from icefall_stable.data.sources.table import read_ids_and_texts, read_table
from icefall_stable.errors import UserError
from icefall_stable.options import Options, option

_SPLITS = ("train", "dev", "test")
_KERSTIN_URL = "https://github.com/rhasspy/dataset-voice-kerstin/archive"
_KERSTIN = Archive(_KERSTIN_URL, "f73127135cf8.tar.gz", "kerstin", "*", saved_as="kerstin.tar.gz")
_MLS = Archive("https://dl.fbaipublicfiles.com/mls", "mls_german_opus.tar.gz", "mls_german_opus", "mls_german_opus")


@dataclass(frozen=True)
class GermanConfig(Options):
    """German."""

    corpus: str = option(
        "kerstin", "kerstin (1.8 h) gets 100 tokens, others 500", choices=("kerstin", "mls", "commonvoice")
    )
    download: DownloadConfig = field(default_factory=DownloadConfig)


def german(config: GermanConfig) -> Corpus:
    dl_dir = config.download.dl_dir
    if config.corpus == "kerstin":
        return Corpus("kerstin", "de", lambda: _read_kerstin(dl_dir), lambda: fetch(_KERSTIN, config.download))
    if config.corpus == "commonvoice":
        return Corpus("commonvoice", "de", lambda: _read_common_voice(_find_common_voice(dl_dir)))
    if (dl_dir / "mls_german").is_dir():
        return Corpus("mls", "de", lambda: _read_mls(dl_dir / "mls_german", ".flac"))
    return Corpus("mls", "de", lambda: _read_mls(dl_dir / _MLS.folder, ".opus"), lambda: fetch(_MLS, config.download))


def _read_kerstin(dl_dir: Path) -> Iterator[Record]:
    audio = dl_dir / _KERSTIN.folder / "verified"
    records = (
        row if isinstance(row, Problem) else Utterance(row[0], find_audio(audio, row[0]), row[1], speaker="kerstin")
        for row in read_ids_and_texts(audio.with_name("metadata.csv"), "|")
    )
    return warn_of_unlisted(records, audio)


def _read_mls(folder: Path, suffix: str) -> Iterator[Record]:
    for split in _SPLITS:
        yield from warn_of_unlisted(_read_mls_split(folder / split, suffix), folder / split / "audio")


def _read_mls_split(folder: Path, suffix: str) -> Iterator[Record]:
    for row in read_ids_and_texts(path := folder / "transcripts.txt", "\t"):
        if isinstance(row, Problem):
            yield row
        elif (name := row[0]).count("_") == 2:
            speaker, book, _ = name.split("_")
            audio = find_audio(folder / "audio", f"{speaker}/{book}/{name}{suffix}")
            yield Utterance(name, audio, row[1], speaker=speaker, split=folder.name)
        else:
            yield Problem(name, "bad-record", f"in {path}, the id {name!r} is not <speaker>_<book>_<number>")


def _find_common_voice(dl_dir: Path) -> Path:
    """The folder with train.tsv and clips. --dl-dir may be that folder, the release's folder, or one above."""
    for pattern in ("train.tsv", "de/train.tsv", "*/de/train.tsv", "*/*/de/train.tsv", "*/train.tsv"):
        found = sorted(path.parent for path in dl_dir.glob(pattern) if (path.parent / "clips").is_dir())
        if len(found) > 1:
            raise UserError(f"There are several releases: {', '.join(map(str, found))}. Give one with --dl-dir.")
        if found:
            return found[0]
    raise UserError(
        f"{dl_dir} has no Common Voice release (de/train.tsv and de/clips). It needs an account: download German from "
        "https://mozilladatacollective.com, unpack it, and give the folder with --dl-dir."
    )


def _read_common_voice(folder: Path) -> Iterator[Record]:
    """Needs only client_id, path and sentence, which every release has. A missing split is held out later."""
    for split in _SPLITS:
        if (path := folder / f"{split}.tsv").is_file():
            yield from in_split(split, read_table(path, folder / "clips"))


RECIPE = Recipe(
    GermanConfig,
    lambda options, config: prepare(german(options), config),
    lambda options: {"vocab_size": 100 if options.corpus == "kerstin" else 500, "compare_vocab_sizes": True},
    unused=(),
)
