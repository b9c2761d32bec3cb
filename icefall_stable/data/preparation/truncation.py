"""Audio files that have lost their end. libsndfile reads what is left of these formats without complaint.

A header that is merely wrong is not a truncation, so each test asks whether bytes are missing, not samples.
"""

import struct
from pathlib import Path

_HEAD_BYTES = 4096
_UNKNOWN_WAV_SIZE = 0x7FFF0000  # programs that write to a pipe put this or more in the header
_LARGEST_OGG_PAGE = 65307
_OGG_HEADER_BYTES = 27
_XING_FRAMES_AND_BYTES = 0b11


def is_cut_short(path: Path, decoded_seconds: float, tolerance: float) -> bool:
    """Whether a WAV or MP3 file lacks more than `tolerance` seconds, or an Ogg file stops in the middle of a page."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        if head.startswith(b"OggS"):
            file.seek(max(0, size - _LARGEST_OGG_PAGE))
            return not _has_whole_last_page(file.read())
        if head.startswith(b"ID3") and len(head) >= 10:
            tag_bytes = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
            file.seek(tag_bytes)
            head, size = file.read(_HEAD_BYTES), size - tag_bytes
    promised = _wav_bytes(head) if head.startswith(b"RIFF") else _mp3_bytes(head)
    return promised > size > 0 and (decoded_seconds == 0 or decoded_seconds * (promised / size - 1) > tolerance)


def _wav_bytes(head: bytes) -> int:
    """The file's size according to its header, if both sizes there agree; else 0."""
    at = head.find(b"data")
    if not 0 < at <= len(head) - 8:
        return 0
    (riff_size,), (data_size,) = struct.unpack_from("<I", head, 4), struct.unpack_from("<I", head, at + 4)
    return at + 8 + data_size if data_size < _UNKNOWN_WAV_SIZE and riff_size >= at + data_size else 0


def _mp3_bytes(head: bytes) -> int:
    """The size in the Xing header that most encoders put in the first frame; else 0."""
    at = max(head.find(b"Xing", 0, 48), head.find(b"Info", 0, 48))
    if not head.startswith(b"\xff") or not 0 < at <= len(head) - 16:
        return 0
    flags, _, size = struct.unpack_from(">III", head, at + 4)
    return size if flags & _XING_FRAMES_AND_BYTES == _XING_FRAMES_AND_BYTES else 0


def _has_whole_last_page(tail: bytes) -> bool:
    at = tail.rfind(b"OggS\0")
    table = at + _OGG_HEADER_BYTES
    if at < 0 or table > len(tail):
        return at < 0
    segments = tail[table - 1]
    return table + segments + sum(tail[table : table + segments]) <= len(tail)
