"""A folder of audio files with a .txt beside each. Subfolders name splits (train, dev, test) and speakers."""

import itertools
import logging
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from icefall_stable.data.audio import AUDIO_SUFFIXES
from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.sources.fields import split_name
from icefall_stable.data.sources.paths import walk_files
from icefall_stable.data.sources.text_files import read_text_lines
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

MAX_TRANSCRIPT_BYTES = 1 << 20

_NOT_TRANSCRIPTS = ("readme", "license", "licence", "notes", "copying")


def folder_split(name: str) -> str | None:
    try:
        return split_name(name)
    except ValueError:
        return None


def read_folder(root: Path) -> Iterator[Record]:
    for folder, group in itertools.groupby(walk_files(root), key=lambda path: path.parent):
        files = list(group)
        parts = folder.relative_to(root).parts
        split = folder_split(parts[0]) if parts else None
        speaker = next(iter(parts[1:] if split else parts), None)
        texts = {_key(path.stem): path for path in files if path.suffix.lower() == ".txt"}
        recordings = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
        if texts and not recordings:
            # Such as a data or experiment folder that was made inside the source.
            logger.info("%s has %d .txt file(s) and no audio, and is passed over.", folder, len(texts))
            continue
        unused = dict(texts)
        for audio in recordings:
            key = _key(audio.name) if _key(audio.name) in texts else _key(audio.stem)
            if key not in texts:
                yield Problem(audio.stem, "no-text", f"there is no {audio.stem}.txt beside {audio}")
            elif unused.pop(key, None) is None:
                yield Problem(audio.stem, "duplicate-id", f"{audio} shares {texts[key].name} with another audio file")
            else:
                yield _read_pair(audio, texts[key], speaker, split)
        for path in unused.values():
            if not path.stem.lower().startswith(_NOT_TRANSCRIPTS):
                yield Problem(path.stem, "unreadable", f"there is no audio file beside {path}")


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _read_pair(audio: Path, transcript: Path, speaker: str | None, split: str | None) -> Record:
    try:
        if transcript.stat().st_size > MAX_TRANSCRIPT_BYTES:
            return Problem(audio.stem, "too-long", f"{transcript} is over 1 MB; cut the recording into sentences")
        return Utterance("", str(audio.absolute()), " ".join(read_text_lines(transcript)), speaker, split)
    except (UserError, OSError) as error:
        return Problem(audio.stem, "no-text", str(error))
