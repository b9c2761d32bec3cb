"""AN4, from Carnegie Mellon University: spoken letters, numbers and commands. BSD-style licence."""

import re
from collections.abc import Iterator
from pathlib import Path

from icefall_stable.data.corpora.download import Archive, DownloadConfig, fetch
from icefall_stable.data.preparation.config import Corpus
from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.sources.paths import find_audio
from icefall_stable.data.sources.text_files import read_text_lines

_ARCHIVE = Archive("https://github.com/cmusphinx/an4/archive", "b567d132f433.tar.gz", "an4", "*", saved_as="an4.tar.gz")
_TRANSCRIPT = re.compile(r"(?:<s>)?(.*?)(?:</s>)?\s*\((\S+)\)")


def an4(config: DownloadConfig) -> Corpus:
    return Corpus(
        "an4", "en", lambda: _read(config.dl_dir / "an4"), lambda: fetch(_ARCHIVE, config), has_few_sentences=True
    )


def _read(folder: Path) -> Iterator[Record]:
    for split in ("train", "test"):
        lines = read_text_lines(folder / "etc" / f"an4_{split}.transcription")
        texts = {match[2]: match[1] for line in lines if (match := _TRANSCRIPT.fullmatch(line.strip()))}
        for file_id in filter(None, map(str.strip, read_text_lines(folder / "etc" / f"an4_{split}.fileids"))):
            path = Path(file_id)
            if path.name in texts:
                audio = find_audio(folder / "wav", file_id)
                yield Utterance(path.name, audio, texts[path.name], speaker=path.parent.name, split=split)
            else:
                yield Problem(path.name, "no-text", f"an4_{split}.transcription has no line for it")
