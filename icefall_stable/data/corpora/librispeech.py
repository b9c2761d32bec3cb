"""LibriSpeech (Panayotov et al., CC BY 4.0) and Mini LibriSpeech, from openslr.org."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from icefall_stable.data.corpora.download import Archive, DownloadConfig, fetch
from icefall_stable.data.corpora.recipe import Recipe
from icefall_stable.data.preparation.config import PrepareConfig
from icefall_stable.data.preparation.pipeline import prepare
from icefall_stable.data.prepared import LIBRISPEECH_MINI, LIBRISPEECH_TRAIN
from icefall_stable.data.records import Corpus, Record, split_role
from icefall_stable.data.sources.librispeech import TRANSCRIPTS, read_chapter
from icefall_stable.data.sources.paths import warn_of_unlisted
from icefall_stable.errors import UserError
from icefall_stable.options import Options, option

logger = logging.getLogger(__name__)

_OPENSLR = "https://www.openslr.org/resources"
_HELD_OUT = ("dev-clean", "dev-other", "test-clean", "test-other")
_MUSAN = Archive(f"{_OPENSLR}/17", "musan.tar.gz", "musan", "musan")


@dataclass(frozen=True)
class LibriSpeechConfig(Options):
    """LibriSpeech."""

    download: DownloadConfig = field(default_factory=DownloadConfig)
    full_libri: bool | None = option(None, "960 h, or else 100 h (default: what is in --dl-dir, or else 960 h)")
    mini_libri: bool = option(False, "the 5 h of Mini LibriSpeech")
    musan: bool | None = option(None, "prepare MUSAN, downloading its 11 GB if need be (default: if it is in --dl-dir)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mini_libri and self.full_libri:
            raise UserError("--mini-libri and --full-libri are both true. Choose one.")

    @property
    def musan_dir(self) -> Path | None:
        folder = self.download.dl_dir / _MUSAN.folder
        return folder if self.musan or (self.musan is None and folder.is_dir()) else None


def librispeech(config: LibriSpeechConfig) -> Corpus:
    root = config.download.dl_dir / "LibriSpeech"
    parts = _choose_parts(config, root)

    def fetch_parts() -> None:
        # The training parts come last, because finding them is taken to mean that the corpus is there.
        missing = [part for part in parts if not _is_there(root / part)]
        for part in sorted(missing, key=lambda part: (split_role(part) == "train", part)):
            resource = 31 if part in LIBRISPEECH_MINI else 12
            folder = f"LibriSpeech/{part}"
            fetch(Archive(f"{_OPENSLR}/{resource}", f"{part}.tar.gz", folder, folder, "md5sum.txt"), config.download)
        logger.info("Using these parts of %s: %s.", root, ", ".join(parts))
        if config.musan:
            fetch(_MUSAN, config.download)

    def read_parts() -> Iterator[Record]:
        for part in parts:
            yield from warn_of_unlisted(_read(root / part), root / part)

    # The transcripts are normalised already, and scores must stay comparable with published ones.
    return Corpus("librispeech", "none", read_parts, fetch_parts)


def _is_there(folder: Path) -> bool:
    return folder.is_dir() and any(folder.iterdir())


def _choose_parts(config: LibriSpeechConfig, root: Path) -> list[str]:
    """The parts to prepare. Where the training audio is on the disk already, nothing is downloaded."""
    found = [part for part in (*LIBRISPEECH_TRAIN, *_HELD_OUT, *LIBRISPEECH_MINI) if _is_there(root / part)]
    large = [part for part in LIBRISPEECH_TRAIN if part in found]
    pending = [part for part in LIBRISPEECH_TRAIN if part not in found and any(root.parent.glob(f"{part}.tar.gz*"))]
    unchosen = config.full_libri is None and not config.mini_libri
    if config.mini_libri or (unchosen and not large and LIBRISPEECH_MINI[0] in found):
        train = [LIBRISPEECH_MINI[0]]
    elif unchosen and large and not pending:
        train = large
    else:
        train = list(LIBRISPEECH_TRAIN[:1] if config.full_libri is False else LIBRISPEECH_TRAIN)
    held_out = [part for part in _HELD_OUT if part in found]
    if train == [LIBRISPEECH_MINI[0]]:
        mini_dev = [LIBRISPEECH_MINI[1]] if LIBRISPEECH_MINI[1] in found or train[0] not in found else []
        return train + mini_dev + [part for part in held_out if not (mini_dev and split_role(part) == "dev")]
    return train + (held_out if set(train) <= set(found) else list(_HELD_OUT))


def _read(folder: Path) -> Iterator[Record]:
    transcripts = sorted(folder.glob(f"*/*/{TRANSCRIPTS}"))
    if not transcripts:
        raise UserError(f"{folder} has no <speaker>/<chapter>/*.trans.txt. Remove it if it is there, and run stage 0.")
    for path in transcripts:
        yield from read_chapter(path, folder.name)


def _prepare(options: LibriSpeechConfig, config: PrepareConfig) -> None:
    prepare(librispeech(options), replace(config, musan_dir=config.musan_dir or options.musan_dir))


RECIPE = Recipe(LibriSpeechConfig, _prepare, lambda _: {"vocab_size": 500})
