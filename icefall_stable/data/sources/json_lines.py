"""JSON Lines manifests as NeMo writes them: audio_filepath, text, duration and perhaps offset."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.records import Problem, Record
from icefall_stable.data.sources.fields import Columns, RowReader, columns_of_keys
from icefall_stable.data.sources.paths import NAMES_TRIED, choose_audio_folder
from icefall_stable.errors import UserError

MAX_DOCUMENT_CHARACTERS = 200_000_000  # for JSON that is not one object to a line, and so must be read whole

COMMENTS = ("#", "//", "/*", "```")

_DECODER = json.JSONDecoder(strict=False)
_SPACE_AND_BRACKETS = re.compile(r"(?:[\s,\[\]]+|(?:#|//|```).*)*")


def without_last_commas(text: str) -> str:
    """JSON without the commas that people leave before a closing bracket."""
    if not re.search(r",\s*[\]}]", text):
        return text
    return re.sub(r'("(?:[^"\\\n]|\\.)*")|,(?=\s*[\]}])', lambda match: match[1] or "", text)


def parse_json(text: str) -> Any:
    """One value, with the comments and last commas that people leave."""
    lines = (line for line in text.split("\n") if not line.lstrip().startswith(COMMENTS))
    return _DECODER.decode(without_last_commas("\n".join(lines)))


def read_objects(path: Path, encoding: str | None = None) -> Iterator[tuple[str, dict[str, Any] | Problem]]:
    """Each object with its place. An array, or objects that are spread over lines, are read as well."""
    lines = (
        (f"{path}, line {number}", line)
        for number, line in enumerate(map(str.strip, read_text_lines(path, encoding)), start=1)
        if line and not line.startswith(COMMENTS)
    )
    first = next(lines, None)
    if first and (first[1] == "{" or first[1].startswith("[")):
        yield from _read_document(path, encoding)
        return
    for place, line in itertools.chain([first] if first else [], lines):
        try:
            value, end = _DECODER.raw_decode(line := without_last_commas(line))
            if (rest := line[end:].lstrip(", \t")) and not rest.startswith(COMMENTS):
                raise ValueError(f"{rest[:40]!r} follows its end")
        except (ValueError, RecursionError) as error:
            yield place, Problem(place, "bad-record", f"{place} is not JSON: {getattr(error, 'msg', error)}")
        else:
            yield place, _object(value, place)


def _read_document(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any] | Problem]]:
    text = io.StringIO()
    for line in read_text_lines(path, encoding):
        if text.write(line) and text.tell() > MAX_DOCUMENT_CHARACTERS:
            raise UserError(f"{path} is too large to read as one JSON document. Write one object on each line.")
    document, position, line_number = without_last_commas(text.getvalue()), 0, 1
    while (start := _SPACE_AND_BRACKETS.match(document, position).end()) < len(document):  # type: ignore[union-attr]
        line_number += document.count("\n", position, start)
        place = f"{path}, line {line_number}"
        try:
            value, position = _DECODER.raw_decode(document, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON ({error}). Put that right.") from error
        line_number += document.count("\n", start, position)
        yield place, _object(value, place)


def _object(value: Any, place: str) -> dict[str, Any] | Problem:
    return value if isinstance(value, dict) else Problem(place, "bad-record", f"{place} is not a JSON object")


def read_json_lines(path: Path, encoding: str | None = None) -> Iterator[Record]:
    def columns_of(keys: tuple[str, ...]) -> Columns:
        return columns_of_keys(keys, str(path))

    objects = read_objects(path, encoding)
    head = list(itertools.islice(objects, NAMES_TRIED))
    rows = [(row, columns_of(tuple(row))) for _, row in head if isinstance(row, dict)]
    if rows and not any("audio" in columns and "text" in columns for _, columns in rows):
        raise UserError(
            f"{head[0][0]}, has the keys {', '.join(map(repr, rows[0][0]))}. Each line needs audio_filepath and text, "
            "or must be a lhotse cut, recording or supervision."
        )
    names = [str(row[columns["audio"][0]]) for row, columns in rows if "audio" in columns]
    reader = RowReader(choose_audio_folder(path.parent, names))
    if any("channel" in columns for _, columns in rows):
        again = (row for _, row in read_objects(path, encoding) if isinstance(row, dict))
        reader.survey_channels((row, columns_of(tuple(row))) for row in again)
    for place, row in itertools.chain(head, objects):
        yield row if isinstance(row, Problem) else reader.record(row, columns_of(tuple(row)), place)
