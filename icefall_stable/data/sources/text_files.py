"""Reading text however it was saved: any usual encoding, any line ending."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 1 << 22

_MARKS = [
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
]
_UNDECODED = re.compile("[\udc80-\udcff]")
_UTF8_LETTER = re.compile("[^\x00-\x7f\udc80-\udcff]")


def read_text_lines(path: Path) -> Iterator[str]:
    """Each line of a plain or gzipped text file, with "\\n" at its end where it has an ending."""
    try:
        with _open_bytes(path) as raw:
            encoding = _guess_encoding(path, raw.read(4096))
            raw.seek(0)
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            yield from _checked_lines(path, io.TextIOWrapper(raw, encoding, errors))
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Save or copy it again.") from error


def _open_bytes(path: Path) -> IO[bytes]:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]


def _guess_encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive, not text. Save it as CSV (UTF-8), or unpack it.")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= len(head) / 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    if sum(byte < 9 for byte in head) > max(8, len(head) / 100):
        raise UserError(f"{path} is not a text file. Give a table, a manifest or a folder; see `--help`.")
    return "utf-8"


def _checked_lines(path: Path, file: IO[str]) -> Iterator[str]:
    """A line that is not UTF-8 is Windows-1252. Deciding line by line also reads files that were joined from both."""
    announced = False
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), start=1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise UserError(
                f"{path}, line {number}, has over {MAX_LINE_CHARACTERS} characters. Put one record on a line."
            )
        line = line.lstrip("\ufeff").rstrip("\x1a\0")
        if not line.isascii() and _UNDECODED.search(line):
            line = _as_windows_1252(line, f"{path}, line {number},")
            if not announced and path.suffix != ".txt":
                logger.info("%s is not UTF-8 in line %d, and is read as Windows-1252.", path, number)
                announced = True
        yield line


def _as_windows_1252(line: str, place: str) -> str:
    try:
        # Some pairs of Windows-1252 characters, such as ß“, happen to be valid UTF-8; real UTF-8 has more than a few.
        if len(_UTF8_LETTER.findall(line)) <= len(_UNDECODED.findall(line)):
            return line.encode(errors="surrogateescape").decode("cp1252")
    except UnicodeDecodeError:
        pass
    raise UserError(f"{place} is neither UTF-8 nor Windows-1252. Save the file as UTF-8.")
