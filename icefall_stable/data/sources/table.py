"""CSV and TSV files as people and spreadsheets save them."""

import contextlib
import csv
import functools
import itertools
import logging
import math
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.audio import AUDIO_SUFFIXES
from icefall_stable.data.records import Problem, Record, Utterance
from icefall_stable.data.sources.fields import Columns, RowReader, match_columns
from icefall_stable.data.sources.paths import NAMES_TRIED, choose_audio_folder, has_any_audio
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

DELIMITERS = "\t;|,"
LINES_BEFORE_HEADER = 100
LINES_IN_A_CELL = 50

_TOTALS = ("total", "totals", "sum", "summe", "gesamt")
_AFTER_ID = re.compile(rf'[ "]*[\w-]+[ "]*([{re.escape(DELIMITERS)}])')
_HEADER_REMEDY = "Add a header row with the columns audio and text, separated by commas, semicolons, tabs or |."

Line = tuple[int, str]


class NotATable(UserError):
    """It has no columns of audio and text."""


def read_table(
    path: Path,
    audio_folder: Path | None = None,
    encoding: str | None = None,
    text: Callable[[], Iterable[str]] | None = None,
) -> Iterator[Record]:
    """`text` gives lines to read in place of the file's. With a column of channels, they are read twice."""
    text = text or functools.partial(read_text_lines, path, encoding)
    lines = enumerate(text(), start=1)
    head = list(itertools.islice((line for line in lines if line[1].strip()), 1))
    head += itertools.islice(lines, LINES_BEFORE_HEADER)
    first_row, delimiter, header, columns = _find_header(path, head) or _guess_columns(path, head)
    rows = read_rows(itertools.chain(head[first_row:], lines), delimiter, len(header), columns["audio"][0])
    first_rows = list(itertools.islice(rows, NAMES_TRIED))
    names = [cells[columns["audio"][0]] for _, cells in first_rows if len(cells) > columns["audio"][0]]
    reader = RowReader(audio_folder or choose_audio_folder(path.parent, names))
    if "channel" in columns:
        below = itertools.islice(enumerate(text(), start=1), head[0][0] - 1 + first_row, None)
        again = read_rows(below, delimiter, len(header), columns["audio"][0])
        reader.survey_channels((dict(enumerate(cells)), columns) for _, cells in again)
    widest = _widest_row([cells for _, cells in first_rows], header, columns)
    for number, cells in itertools.chain(first_rows, rows):
        if (filled := _trimmed(cells)) in ([], header):
            continue
        if other_columns := _header_columns(filled, f"{path}, line {number},"):  # of a table that was appended
            header, columns, widest = filled, other_columns, math.inf
        elif is_remark(filled, columns):
            logger.info("%s, line %d, is passed over as a remark: %r", path, number, delimiter.join(filled)[:80])
        else:
            cells = cells if len(cells) > widest else cells[: max(len(header), len(filled))]
            yield from _read_row(reader, cells, header, columns, delimiter, f"{path}, line {number}")


def read_ids_and_texts(path: Path, usual_delimiter: str) -> Iterator[tuple[str, str] | Problem]:
    """A corpus's list with no header and two cells in a row, also after a spreadsheet has saved it in its own way."""
    lines = enumerate(read_text_lines(path), start=1)
    head = list(itertools.islice(lines, LINES_BEFORE_HEADER))
    after_ids = [match[1] for _, line in head if (match := _AFTER_ID.match(line))]
    delimiter = max(usual_delimiter + DELIMITERS, key=after_ids.count)
    for number, cells in read_rows(itertools.chain(head, lines), delimiter, 2, 0):
        if not (filled := _trimmed(cells)):
            continue
        if filled[0] and len(set(filled[1:])) == 1:
            yield filled[0], filled[1]
        else:
            place = f"{path}, line {number}"
            remedy = "remove further columns, and put double quotes around a text that contains the delimiter"
            detail = f"{place} is not an id, {delimiter!r} and a text" + f"; {remedy}" * (len(filled) > 2)
            yield Problem(filled[0] or place, "bad-record", detail)


def is_remark(cells: list[str], columns: Columns) -> bool:
    """A comment, a footer, or a row of totals or units."""
    audio, text = (dict(enumerate(cells)).get(columns[field][0], "") for field in ("audio", "text"))
    if any(map(_looks_like_audio, cells)):
        return False
    if cells[0].startswith(("#", "```")) or (not text and cells[0].casefold().rstrip(":") in _TOTALS):
        return True
    return not (text or _could_name_audio(audio) or (len(cells) > 1 and audio))


def _read_row(
    reader: RowReader, cells: list[str], header: list[str], columns: Columns, delimiter: str, place: str
) -> Iterator[Record]:
    width = len(header)
    if len(cells) <= width:
        yield reader.record(dict(enumerate(cells)), columns, place)
        return
    # Extra cells can only be the rest of the text if that comes last and no decimal comma could have made them.
    joinable = columns["text"][0] == width - 1 and not columns.keys() & {"start", "end", "duration"}
    # Punctuation has a space after it, or digits around it. Any other cell may be a column that the header lacks.
    breaks = (f"{before[-1:]}|{after[:3]}" for before, after in itertools.pairwise(cells[width - 1 :]))
    joinable = joinable and delimiter in ",;" and all(re.fullmatch(r".?\| .*|\d\|\d{3}", one) for one in breaks)
    record = reader.record(dict(enumerate([*cells[: width - 1], delimiter.join(cells[width - 1 :])])), columns, place)
    name = record.id or (Path(record.audio or "").stem if isinstance(record, Utterance) else place)
    detail = f"{place} has {len(cells)} cells for {width} columns"
    if joinable:
        yield record
        yield Problem(name, "extra-cells", f"{detail}; the extra ones are taken as part of the text", unusable=False)
    else:
        yield Problem(name, "bad-record", f"{detail}; put double quotes around each cell that contains {delimiter!r}")


def _widest_row(rows: list[list[str]], header: list[str], columns: Columns) -> float:
    """The cells that a row may have, counting empty ones at its end.

    Where the last column is often empty, one more is the only sign that a bare delimiter has split the text.
    """
    full = [cells for cells in rows if len(cells) >= len(header) and not is_remark(_trimmed(cells) or [""], columns)]
    ends_empty = columns["text"][0] < len(header) - 1 and any(len(_trimmed(cells)) < len(header) for cells in full)
    return min(map(len, full)) if ends_empty else math.inf


def _header_columns(cells: list[str], place: str) -> Columns | None:
    columns = {} if any(map(_looks_like_audio, cells)) else match_columns(enumerate(cells), place)
    return columns if "audio" in columns and "text" in columns else None


def _find_header(path: Path, head: Sequence[Line]) -> tuple[int, str, list[str], Columns] | None:
    """Where the rows start, the delimiter, the header's cells and their meaning."""
    for position, (number, line) in enumerate(head):
        for delimiter in DELIMITERS:
            cells = _trimmed(_parse([line], delimiter)[0])
            if columns := _header_columns(cells, f"{path}, line {number},"):
                return position + 1, delimiter, cells, columns
    return None


def _guess_columns(path: Path, head: Sequence[Line]) -> tuple[int, str, list[str], Columns]:
    """A table with no header is read if it is plainly audio|text, or LJSpeech's id|text|normalised text."""
    if not head:
        raise NotATable(f"{path} is empty. {_HEADER_REMEDY}")
    for delimiter in DELIMITERS:
        rows = [_trimmed(_parse([line], delimiter)[0]) for _, line in head]
        if any(len(row) > 1 and "audio" in match_columns(enumerate(row), str(path)) for row in rows):
            break  # there is a header, and it lacks the text
        width = max(map(len, rows), key=[len(row) for row in rows if len(row) > 1].count)
        full = [row for row in rows if len(row) == width]
        if width == 2 or (width == 3 and any(row[1] == row[2] for row in full)):
            names = [row[0] for row in full[:NAMES_TRIED]]
            if any(map(_looks_like_audio, names)) or has_any_audio(choose_audio_folder(path.parent, names), names):
                # A row with a cell too many or too few is still a row, and not a title.
                first = next(n for n, row in enumerate(rows) if row and (row in full or _could_name_audio(row[0])))
                return first, delimiter, [""] * width, {"audio": (0, 1.0), "text": (width - 1, 1.0)}
    raise NotATable(
        f"{path} has no header row that names an audio column and a text column; line {head[0][0]} is "
        f"{head[0][1].strip()[:80]!r}. {_HEADER_REMEDY}"
    )


def read_rows(lines: Iterator[Line], delimiter: str, width: int, audio_column: int) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number. With `csv` alone, a stray quote, as in Common Voice, would swallow later rows."""

    def names_audio(line: str, fewest_cells: int) -> bool:
        cells = line.split(delimiter)
        return len(cells) >= fewest_cells and _could_name_audio(cells[audio_column].strip('" \n'))

    ahead = deque(itertools.islice(lines, LINES_IN_A_CELL))
    while ahead:
        number, line = ahead[0]
        cells, count = _parse((text for _, text in ahead), delimiter)
        taken = [ahead.popleft() for _ in range(count)]
        swallows = count > 1 and names_audio(line, audio_column + 1)
        if (count > 1 and any(cells[width:])) or (swallows and any(names_audio(text, width) for _, text in taken[1:])):
            ahead.extendleft(reversed(taken[1:]))
            cells = line.rstrip("\n").split(delimiter)
        yield number, cells
        ahead.extend(itertools.islice(lines, LINES_IN_A_CELL - len(ahead)))


def _parse(lines: Iterable[str], delimiter: str) -> tuple[list[str], int]:
    """The first row's cells, and how many lines it takes. Quotes that break the rules of CSV are part of the text."""
    first = next(lines := iter(lines))
    for start in (first, re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', first)) if '"' in first else ():
        lines, rest = itertools.tee(lines)
        reader = csv.reader(itertools.chain([start], rest), delimiter=delimiter, skipinitialspace=True, strict=True)
        with contextlib.suppress(csv.Error):
            return next(reader), reader.line_num
    return first.rstrip("\n").split(delimiter), 1


def _trimmed(cells: list[str]) -> list[str]:
    """Without spaces around the cells, or empty cells at the end."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _looks_like_audio(cell: str) -> bool:
    return cell.strip().lower().endswith(AUDIO_SUFFIXES)


def _could_name_audio(cell: str) -> bool:
    """Audio may be named by its stem alone, which has a digit or a separator where a word of a sentence has none."""
    return _looks_like_audio(cell) or re.fullmatch(r"\S*[\d_/\\]\S*", cell) is not None
