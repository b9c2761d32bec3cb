"""Reading references and hypotheses from files, and pairing them for `score`."""

import ast
import csv
import dataclasses
import itertools
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from icefall_stable.data.audio import AUDIO_SUFFIXES
from icefall_stable.data.preparation.listing import list_utterances
from icefall_stable.data.records import Problem, printable
from icefall_stable.data.sources.fields import match_columns
from icefall_stable.data.sources.json_lines import read_objects
from icefall_stable.data.sources.source import SourceConfig, read_sources
from icefall_stable.data.sources.table import DELIMITERS, LINES_BEFORE_HEADER
from icefall_stable.data.sources.text_files import read_text_lines
from icefall_stable.data.text import normalize_text
from icefall_stable.decoding.scoring import Result
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

Side = Literal["ref", "hyp"]

MAX_WORDS = 50_000  # in one transcript, since the edit distance takes the square of that
_RECOGS_LINE = re.compile(r"(.*):\t(ref|hyp|timestamp_\w+)=(\[.*\])\s*")


class Entry(NamedTuple):
    id: str
    text: str
    speaker: str | None = None
    audio: str | None = None


def read_transcripts(path: Path, side: Side) -> list[Entry]:
    """Kaldi text, a table, any source of `prepare`, or what `decode` or `transcribe` wrote."""
    entries = list(_read(path, side))
    if not entries:
        raise UserError(f"{path} has no transcripts. Give a file with an id and a text on each line.")
    name, count = Counter(entry.id for entry in entries).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path} has {count} transcripts for {printable(name)}. Give each utterance its own id.")
    if long := next((entry for entry in entries if len(entry.text.split()) > MAX_WORDS), None):
        raise UserError(f"{path}: {printable(long.id)} has over {MAX_WORDS:,} words. Score it in parts.")
    return entries


def pair(references: Sequence[Entry], path: Path, language: str) -> list[Result]:
    """A result for each reference. A hypothesis is found by its id, or else by the name of its audio file."""
    stems = Counter(_stem(entry) for entry in references)
    known = {_stem(entry): entry.id for entry in references if stems[_stem(entry)] == 1}
    known |= {entry.audio: entry.id for entry in references if entry.audio}
    known |= {entry.id: entry.id for entry in references}
    texts, extra = {}, []
    for entry in read_transcripts(path, "hyp"):
        name = known.get(entry.id) or known.get(entry.audio or "") or known.get(_stem(entry))
        if name is None:
            extra.append(entry.id)
        elif name in texts:
            raise UserError(f"{path} has two transcripts for {printable(name)}. Give each utterance its own id.")
        else:
            texts[name] = normalize_text(entry.text, language)
    if not texts:
        examples = printable(f"{extra[0]} there, and {references[0].id} in the references")
        raise UserError(f"No id in {path} is one of the references': there is {examples}. Use the same ids in both.")
    if extra:
        logger.warning(
            "%s: %d have no reference and are not scored, such as %s.", path, len(extra), printable(extra[0])
        )
    if missing := [entry.id for entry in references if entry.id not in texts]:
        logger.warning(
            "%s lacks %d, whose words count as deletions, such as %s.", path, len(missing), printable(missing[0])
        )
    results = (Result(one.id, normalize_text(one.text, language), texts.get(one.id, "")) for one in references)
    return [one if one.cut_id in texts else dataclasses.replace(one, failure="no hypothesis") for one in results]


def _stem(entry: Entry) -> str:
    path = Path(entry.audio or entry.id)
    return path.stem if path.suffix.lower() in AUDIO_SUFFIXES else entry.id


def _read(path: Path, side: Side) -> Iterator[Entry]:
    if path.is_dir():
        return _read_source(path)
    lines = [line.rstrip("\n") for line in read_text_lines(path)]
    first = next(filter(str.strip, lines), "").strip()
    if _RECOGS_LINE.fullmatch(first):
        return _read_recogs(path, lines, side)
    if first.startswith(("{", "[")):
        return _read_transcribed(path) if '"format_version"' in first else _read_source(path)
    for (number, line), delimiter in itertools.product(enumerate(lines[:LINES_BEFORE_HEADER], start=1), DELIMITERS):
        header = next(csv.reader([line], delimiter=delimiter), [])
        columns = {
            field: key for field, (key, _) in match_columns(enumerate(header), f"{path}, line {number},").items()
        }
        if "text" in columns and "audio" in columns:
            return _read_source(path)
        if "text" in columns and "id" in columns:
            return _read_id_table(path, lines, number, delimiter, columns)
    if path.suffix.lower() == ".csv":
        raise UserError(f"{path} has no header. Add a first row that names the columns id (or audio) and text.")
    return _read_kaldi_text(lines)


def _read_source(path: Path) -> Iterator[Entry]:
    with tempfile.TemporaryDirectory() as scratch:
        for record in list_utterances(read_sources(path, SourceConfig(), Path(scratch)), "none"):
            if not isinstance(record, Problem):
                yield Entry(record.id, record.text, record.speaker, record.audio)
            elif record.unusable:
                raise UserError(printable(f"{path}: {record.id}: {record.detail}. Correct or remove it."))


def _read_recogs(path: Path, lines: Sequence[str], side: Side) -> Iterator[Entry]:
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                name, kind, words = _RECOGS_LINE.fullmatch(line).groups()  # type: ignore[union-attr]
                yield from [Entry(name, " ".join(ast.literal_eval(words)))] if kind == side else []
        except (AttributeError, SyntaxError, ValueError, TypeError, RecursionError):
            raise UserError(
                f"{path}, line {number}, is not like the lines that `decode` writes. Decode again."
            ) from None


def _read_transcribed(path: Path) -> Iterator[Entry]:
    """A file that could not be transcribed has no entry."""
    for place, value in read_objects(path):
        if isinstance(value, Problem) or not isinstance(value.get("path"), str):
            raise UserError(f"{place} is not what `transcribe --json` prints. Transcribe again.")
        if "text" in value:
            yield Entry(value["path"], str(value["text"]), audio=str(Path(value["path"]).absolute()))


def _read_id_table(
    path: Path, lines: Sequence[str], start: int, delimiter: str, columns: dict[str, int]
) -> Iterator[Entry]:
    width = len(next(csv.reader([lines[start - 1]], delimiter=delimiter)))
    quoting = csv.QUOTE_NONE if delimiter == "\t" and '"' not in lines[start - 1] else csv.QUOTE_MINIMAL
    rows = csv.reader((f"{line}\n" for line in lines[start:]), delimiter=delimiter, quoting=quoting, strict=True)
    try:
        for row in (row for row in rows if "".join(row).strip()):
            if "".join(row[width:]).strip():
                raise csv.Error("more cells than columns")
            cells = {field: row[key].strip() for field, key in columns.items() if key < len(row)}
            yield Entry(cells.get("id", ""), cells.get("text", ""), cells.get("speaker") or None)
    except csv.Error as error:
        raise UserError(f"{path}, line {start + rows.line_num}: {error}. Put double quotes around the text.") from None


def _read_kaldi_text(lines: Sequence[str]) -> Iterator[Entry]:
    """`transcribe --names` puts a tab after each path, which may have spaces in it."""
    for line in filter(str.strip, lines):
        before_tab = line.partition("\t")[0]
        name = before_tab if Path(before_tab).suffix.lower() in AUDIO_SUFFIXES else line.split()[0]
        yield Entry(name, line.partition(name)[2])
