"""MP3 and Ogg files of which libsndfile would read only the first part, without complaint."""

import os
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import soundfile

LARGEST_OGG_PAGE = 65307

_HARMLESS_SECONDS = 0.1
_XING_FRAMES_AND_BYTES = 0b11
_OGG_SERIAL = slice(14, 18)
_ID3V1_BYTES = 128
_NOT_AUDIO = (b"APETAGEX", b"LYRICSBEGIN", bytes(8))
_REDIRECTING = threading.Lock()


def is_joined(path: Path, sound: soundfile.SoundFile) -> bool:
    """Whether it is several files end to end, as `cat` or a recorded radio stream makes them."""
    if sound.format not in ("MP3", "OGG"):
        return False
    with path.open("rb") as file:
        if sound.format == "OGG":
            first_page = file.read(_OGG_SERIAL.stop)
            file.seek(max(0, path.stat().st_size - LARGEST_OGG_PAGE))
            tail = file.read()
            last_serial = tail[tail.rfind(b"OggS\0") :][_OGG_SERIAL]
            return len(last_serial) == 4 and last_serial != first_page[_OGG_SERIAL]
        start, size = skip_id3(file), xing_bytes(file.read(64))
        return size > 0 and _has_audio_after(file, start + size, sound)


def outlasts_estimate(path: Path, sound: soundfile.SoundFile) -> bool:
    """Without a Xing header, an MP3's length is estimated from its first frame's bit rate, and reading stops there."""
    with path.open("rb", buffering=0) as file:
        skip_id3(file)
        if xing_bytes(file.read(64)):
            return False
        file.seek(0)
        with quiet_decoder(), soundfile.SoundFile(file.fileno(), closefd=False) as probe:
            probe.seek(max(0, probe.frames - 1))
            return len(probe.read(1)) > 0 and _has_audio_after(file, file.tell(), sound)


@contextmanager
def quiet_decoder() -> Iterator[None]:
    """An MP3 frame may keep its bits in earlier ones, so after a seek the decoder prints errors for the first few."""
    if not sys.__stderr__:
        yield
        return
    with _REDIRECTING, os.fdopen(os.dup(2), "wb") as kept, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 2)


def skip_id3(file: BinaryIO) -> int:
    """Go from the start of a file past its ID3 tag, if it has one. Returns the position."""
    head = file.read(10)
    size = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    return file.seek(size if head.startswith(b"ID3") else 0)


def xing_bytes(head: bytes) -> int:
    """The size in the Xing header that most MP3 encoders put in the first frame; else 0."""
    at = max(head.find(b"Xing", 0, 48), head.find(b"Info", 0, 48))
    if not head.startswith(b"\xff") or not 0 < at <= len(head) - 16:
        return 0
    flags, _, size = struct.unpack_from(">III", head, at + 4)
    return size if flags & _XING_FRAMES_AND_BYTES == _XING_FRAMES_AND_BYTES else 0


def _has_audio_after(file: BinaryIO, position: int, sound: soundfile.SoundFile) -> bool:
    """`sound` has the length of the part before `position`."""
    left = file.seek(0, os.SEEK_END) - position - _ID3V1_BYTES
    file.seek(position)
    if file.read(16).startswith(_NOT_AUDIO):
        return False
    return left * sound.frames / sound.samplerate > _HARMLESS_SECONDS * position
