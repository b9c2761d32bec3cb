"""Audio files that have lost their end. What is left of these formats is read without complaint.

A header that is merely wrong is not a truncation, so each test asks whether bytes are missing, not samples.
"""

import math
import re
import struct
from pathlib import Path

from icefall_stable.data.audio_ends import LARGEST_OGG_PAGE, skip_id3, xing_bytes

_HEAD_BYTES = 4096
_UNKNOWN_SIZE = 0x7F000000  # programs that write to a pipe put this or more in the header
_OGG_HEADER_BYTES = 27
_SPHERE_HEADER_BYTES = 1024
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"


def is_cut_short(path: Path, decoded_seconds: float, tolerance: float) -> bool:
    """Whether a file lacks the bytes for over `tolerance` seconds, or an Ogg file stops in the middle of a page."""
    with path.open("rb") as file:
        size, head = path.stat().st_size - skip_id3(file), file.read(_HEAD_BYTES)
        if head.startswith(b"OggS"):
            file.seek(max(0, size - LARGEST_OGG_PAGE))
            return not _has_whole_last_page(file.read())
    promised = _promised_bytes(head)
    if not _UNKNOWN_SIZE > promised > size > 0:
        return False
    return decoded_seconds == 0 or decoded_seconds * (promised / size - 1) > tolerance


def _promised_bytes(head: bytes) -> int:
    """The file's size according to its header, or 0."""
    readers = {
        b"RIFF": _wav_bytes,
        b"FORM": _aiff_bytes,
        b".snd": _au_bytes,
        b"RF64": _rf64_bytes,
        b"riff": _w64_bytes,
        b"NIST": _sphere_bytes,
        b"\x1a\x45\xdf\xa3": _matroska_bytes,
    }
    return readers.get(head[:4], xing_bytes)(head)


def _wav_bytes(head: bytes) -> int:
    """Only if both sizes in the header agree."""
    at = head.find(b"data")
    if not 0 < at <= len(head) - 8:
        return 0
    (riff_size,), (data_size,) = struct.unpack_from("<I", head, 4), struct.unpack_from("<I", head, at + 4)
    return at + 8 + data_size if riff_size >= at + data_size else 0


def _aiff_bytes(head: bytes) -> int:
    return 8 + int.from_bytes(head[4:8], "big")


def _au_bytes(head: bytes) -> int:
    return int.from_bytes(head[4:8], "big") + int.from_bytes(head[8:12], "big")


def _rf64_bytes(head: bytes) -> int:
    return 8 + int.from_bytes(head[20:28], "little")


def _w64_bytes(head: bytes) -> int:
    return int.from_bytes(head[16:24], "little")


def _sphere_bytes(head: bytes) -> int:
    numbers = dict(re.findall(rb"(\w+) -(?:i|s1) (\d+)\n", head.partition(b"end_head")[0]))
    sizes = (int(numbers.get(name, 0)) for name in (b"sample_count", b"channel_count", b"sample_n_bytes"))
    return _SPHERE_HEADER_BYTES + math.prod(sizes)


def _matroska_bytes(head: bytes) -> int:
    """The size of its segment has one byte more than it has leading zero bits. All ones stand for unknown."""
    at = head.find(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
    if not len(_MATROSKA_SEGMENT) < at < len(head):
        return 0
    length = 9 - head[at].bit_length()
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(head[at : at + length], "big") & unknown
    return 0 if size == unknown else at + length + size


def _has_whole_last_page(tail: bytes) -> bool:
    at = tail.rfind(b"OggS\0")
    table = at + _OGG_HEADER_BYTES
    if at < 0 or table > len(tail):
        return at < 0
    segments = tail[table - 1]
    return table + segments + sum(tail[table : table + segments]) <= len(tail)
