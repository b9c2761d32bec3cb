"""AN4, from Carnegie Mellon University: spoken letters, numbers and commands. BSD-style licence."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.corpora.download import Archive, DownloadConfig, fetch
from icefall_stable.data.corpora.recipe import Recipe
from icefall_stable.data.preparation.pipeline import prepare
from icefall_stable.data.records import Corpus, Problem, Record, Utterance
from icefall_stable.data.sources.paths import find_audio, warn_of_unlisted

_ARCHIVE = Archive("https://github.com/cmusphinx/an4/archive", "b567d132f433.tar.gz", "an4", "*", saved_as="an4.tar.gz")
_TRANSCRIPT = re.compile(r"(?:<s>)?(.*?)(?:</s>)?\s*\((\S+)\)")


def an4(config: DownloadConfig) -> Corpus:
    def read() -> Iterator[Record]:
        return warn_of_unlisted(_read(config.dl_dir / "an4"), config.dl_dir / "an4" / "wav")

    return Corpus("an4", "en", read, lambda: fetch(_ARCHIVE, config), has_few_sentences=True)


def _read(folder: Path) -> Iterator[Record]:
    for split in ("train", "test"):
        transcription = folder / "etc" / f"an4_{split}.transcription"
        texts = defaultdict(set)
        for line in read_text_lines(transcription):
            if match := _TRANSCRIPT.fullmatch(line.strip()):
                texts[match[2]].add(" ".join(match[1].split()))
        for file_id in filter(None, map(str.strip, read_text_lines(transcription.with_suffix(".fileids")))):
            path = Path(file_id.replace("\\", "/"))
            if len(found := texts[path.stem]) == 1:
                audio = find_audio(folder / "wav", file_id)
                yield Utterance(path.stem, audio, min(found), speaker=path.parent.name, split=split)
            elif found:
                yield Problem(path.stem, "duplicate-id", f"{transcription} has {len(found)} different texts for it")
            else:
                yield Problem(path.stem, "no-text", f"{transcription} has no line that ends in ({path.stem})")


RECIPE = Recipe(
    DownloadConfig,
    lambda options, config: prepare(an4(options), config),
    lambda _: {"vocab_size": 100, "held_out_share": 0.108},
)
