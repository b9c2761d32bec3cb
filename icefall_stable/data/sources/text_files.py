"""Reading text however it was saved: any usual encoding, any line ending, gzipped or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet

from icefall_stable.errors import UserError

MAX_LINE_CHARACTERS = 1 << 22

_SAMPLE_BYTES = 1 << 26


def read_text_lines(path: Path) -> Iterator[str]:
    """Each line, with "\\n" at its end where it has an ending."""
    if not path.is_file():
        raise UserError(f"There is no file {path}. Check the path.")
    try:
        with path.open("rb") as file, gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file as raw:
            encoding = chardet.detect(raw.read(_SAMPLE_BYTES), max_bytes=_SAMPLE_BYTES, compat_names=False)["encoding"]
            if encoding is None:
                raise UserError(f"{path} is not a text file. Save a workbook as CSV (UTF-8), and unpack an archive.")
            raw.seek(0)
            text = io.TextIOWrapper(raw, encoding)
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), start=1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise UserError(f"{path}, line {number}, has over {len(line)} characters. Give each record a line.")
                yield line.lstrip("\ufeff").rstrip("\x1a\0")
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}). Save or copy it again, as UTF-8.") from error
