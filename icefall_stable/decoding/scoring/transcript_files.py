"""Reading references and hypotheses from files."""

import ast
import itertools
import logging
import os
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from icefall_stable.common.console import printable
from icefall_stable.common.files import naming_tmpdir
from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.audio import AUDIO_SUFFIXES
from icefall_stable.data.preparation.listing import with_unique_ids
from icefall_stable.data.records import Problem, Utterance
from icefall_stable.data.sources.fields import Columns, column_key, match_columns
from icefall_stable.data.sources.json_lines import read_objects
from icefall_stable.data.sources.source import SourceConfig, is_packed, read_sources
from icefall_stable.data.sources.table import DELIMITERS, LINES_BEFORE_HEADER, is_remark, read_rows
from icefall_stable.decoding.scoring.timed import Timed, is_ctm, is_stm, read_ctm, read_stm
from icefall_stable.errors import UserError
from icefall_stable.text.normalization import join_words
from icefall_stable.text.transcripts import is_subtitles, read_transcript

logger = logging.getLogger(__name__)

Side = Literal["ref", "hyp"]

MAX_CHARACTERS = 500_000  # in one transcript, some 9 hours: the edit distance takes its length times its errors
_ROWS_SEARCHED = 100
_RECOGS_LINE = re.compile(r"(.*):\t(ref|hyp|timestamp_\w+)=(\[.*\])\s*")
_TRN_LINE = re.compile(r"(.*)\(([^\s()]+)\)\s*")  # sclite's: the words, and then the id
_CHANNEL_FIRST = re.compile(r"(\d\d?)\t(.*)")
_JSON_START = re.compile(r'\[$|\[? *\{ *(?:"|$)')  # and not a mark such as [noise]
# Where a file holds both sides, as NeMo's output does, `text` is the reference.
_SIDE_NAMES = {
    "ref": re.compile(r"(?:ref|references?|groundtruth|truth|true|gold|target|expected)(?:text|transcript(?:ion)?s?)?"),
    "hyp": re.compile(
        r"(?:text|transcript(?:ion)?|model)?(?:hyps?|hypothes[ie]s|preds?|predict(?:ions?|ed)|asr|recogni[sz]ed|decoded)"
        r"(?:text|transcript(?:ion)?s?|sentence|str|output|result)?|modeloutput"
    ),
}


class Entry(NamedTuple):
    id: str
    text: str
    speaker: str | None = None
    audio: str | None = None
    channel: int | None = None
    span: tuple[float, float] | None = None  # its start and end, if it is a part of a recording
    recording: str | None = None  # the name of that, where no file is known
    words: Sequence[Timed] = ()  # of a CTM file
    is_trn: bool = False
    split: str | None = None


def read_transcripts(path: Path, side: Side, encoding: str | None = None) -> list[Entry]:
    """Kaldi text, a table, trn, CTM, STM, subtitles, a source of `prepare`, or our commands' output."""
    entries = [one._replace(id=unicodedata.normalize("NFC", one.id)) for one in _read(path, side, encoding)]
    if not entries:
        raise UserError(f"{path} has no transcripts. Give a file with an id and a text on each line.")
    name, count = Counter(entry.id for entry in entries).most_common(1)[0]
    if count > 1:
        raise UserError(f"{path} has {count} transcripts for {printable(name)}. Give each utterance its own id.")
    if long := next((entry for entry in entries if len(entry.text) > MAX_CHARACTERS), None):
        raise UserError(f"{path}: {printable(long.id)} has over {MAX_CHARACTERS:,} characters. Score it in parts.")
    if side == "ref" and not any(entry.text.strip() for entry in entries):
        raise UserError(f"{path} has no words to score against. Put a space between each id and its text.")
    return entries


def refuse_copied_references(path: Path, is_the_reference: bool, encoding: str | None) -> None:
    """For hypotheses that all equal their references. The real ones may stand in a column of an unknown name."""
    for row in itertools.islice(_named_cells(path, encoding), _ROWS_SEARCHED):
        usual, own = (
            match_columns(zip(row, row, strict=True), str(path)),
            _side_column(zip(row, row, strict=True), "hyp", path),
        )
        if own or "text" not in usual or "format_version" in row:
            return
        read = {key for key, _ in usual.values()}
        words = set(re.findall(r"\w+", str(row[usual["text"][0]]).casefold()))
        others = [
            key
            for key, cell in row.items()
            if key not in read and words & set(re.findall(r"\w+", str(cell).casefold()))
        ]
        if others or is_the_reference:
            raise UserError(
                f"In {path}, the column {usual['text'][0]!r} holds the references, and none is named for the "
                f"hypotheses. Rename {' or '.join(map(repr, others)) or 'their column'} to hyp."
            )


def _named_cells(path: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    """The rows of a table or of JSON. Other files have none."""
    lines = _lines(path, encoding) if path.is_file() else []
    if _JSON_START.match(_first(lines)):
        yield from (row for _, row in read_objects(path, encoding) if isinstance(row, dict))
    elif found := _find_header(path, lines, "hyp"):
        yield from (dict(zip(found.names, row, strict=False)) for _, row in _rows(path, lines, found))


def warn_of_model_labels(path: Path, count: int) -> None:
    if count:
        logger.warning("A model wrote %d of the references in %s, so its mistakes count as right.", count, path)


class _Header(NamedTuple):
    number: int
    delimiter: str
    names: list[str]
    columns: Columns
    is_source: bool  # `prepare` would read the same columns


def _read(path: Path, side: Side, encoding: str | None) -> Iterator[Entry]:
    if path.is_dir() or is_packed(path):
        return _read_source(path, side, encoding)
    first = _first(lines := _lines(path, encoding))
    if _RECOGS_LINE.fullmatch(first):
        return _read_recogs(path, lines, side)
    if _JSON_START.match(first):
        return _read_json(path, side, encoding)
    if is_ctm(path, first):
        recordings = read_ctm(path, encoding).items()
        return (Entry(name, join_words(word.text for word in words), words=words) for name, words in recordings)
    if is_stm(path, first):
        return map(_segment, read_stm(path, encoding))
    if is_subtitles(lines):
        return iter([Entry(path.stem, join_words(cue.text for cue in read_transcript(path, encoding)))])
    if header := _find_header(path, lines, side):
        return _read_source(path, side, encoding) if header.is_source else _read_table(path, lines, header)
    filled = list(filter(_has_content, lines))
    if path.suffix.lower() == ".csv" or (filled and all(re.match(r"[^\s,;|]+[,;|]\S", line) for line in filled)):
        raise UserError(f"{path} has no header. Add a first row that names the columns id (or audio) and text.")
    ids = [match[2] for match in map(_TRN_LINE.fullmatch, filled) if match]
    if ".trn" in path.suffixes or 2 * sum(not name.isalpha() for name in set(ids)) > len(filled):
        return _read_trn(path, lines)
    return _read_kaldi_text(path, filled)


def _lines(path: Path, encoding: str | None) -> list[str]:
    return [line.rstrip("\n") for line in read_text_lines(path, encoding)]


def _first(lines: Iterable[str]) -> str:
    return next(filter(_has_content, lines), "").strip()


def _has_content(line: str) -> bool:
    return bool(line.strip()) and not line.lstrip().startswith(("# ", "// ", "```", ";;"))


def _find_header(path: Path, lines: Sequence[str], side: Side) -> _Header | None:
    for (number, line), delimiter in itertools.product(enumerate(lines[:LINES_BEFORE_HEADER], start=1), DELIMITERS):
        names = next(read_rows(iter([(number, line)]), delimiter, 1, 0))[1]
        usual = match_columns(enumerate(names), f"{path}, line {number},")
        if usual.keys() & {"id", "audio"} and "text" in (columns := usual | _side_column(enumerate(names), side, path)):
            return _Header(number, delimiter, names, columns, "audio" in columns and columns == usual)
    return None


def _side_column(names: Iterable[tuple[Any, str]], side: Side, path: Path) -> Columns:
    found = {key: name for key, name in names if _SIDE_NAMES[side].fullmatch(column_key(name))}
    if len(found) > 1:
        raise UserError(f"{path} has both {' and '.join(map(repr, found.values()))}. Rename all but the one to score.")
    return {"text": (next(iter(found)), 1.0)} if found else {}


def _read_trn(path: Path, lines: Sequence[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, start=1):
        if _has_content(line) and not line.startswith("**"):
            if not (match := _TRN_LINE.fullmatch(line)):
                raise UserError(f"{path}, line {number}, does not end in its id, such as (speaker-1). Add that.")
            yield Entry(match[2], match[1], is_trn=True)


def _segment(one: Timed) -> Entry:
    name = Utterance("", f"{one.recording}.wav", "", start=one.start, duration=0, channel=one.channel).default_id
    return Entry(name, one.text, one.speaker, None, one.channel, (one.start, one.end), one.recording, is_trn=True)


def _read_source(path: Path, side: Side, encoding: str | None) -> Iterator[Entry]:
    by_model = 0
    with naming_tmpdir(), tempfile.TemporaryDirectory() as scratch:
        for record in with_unique_ids(read_sources(path, SourceConfig(encoding=encoding), Path(scratch))):
            if not isinstance(record, Problem):
                by_model += record.model_labelled and side == "ref"
                span = None if record.duration is None else (record.start, record.start + record.duration)
                channel = record.channel if isinstance(record.channel, int) else None
                audio = None if record.member else record.audio
                yield Entry(record.id, record.text, record.speaker, audio, channel, span, split=record.split)
            elif record.unusable:
                raise UserError(printable(f"{path}: {record.id}: {record.detail}. Correct or remove it."))
    warn_of_model_labels(path, by_model)


def _read_json(path: Path, side: Side, encoding: str | None) -> Iterator[Entry]:
    first = next((value for _, value in read_objects(path, encoding) if isinstance(value, dict)), {})
    if "format_version" in first:
        yield from _read_transcribed(path)
        return
    usual = match_columns(zip(first, first, strict=True), str(path))
    columns = usual | _side_column(zip(first, first, strict=True), side, path)
    if "text" not in columns or not columns.keys() & {"id", "audio"} or ("audio" in columns and columns == usual):
        yield from _read_source(path, side, encoding)
        return
    for place, row in read_objects(path, encoding):
        if isinstance(row, Problem) or not isinstance(row.get(columns["text"][0]), str):
            raise UserError(f"{place} has no text under {columns['text'][0]!r}. Correct or remove it.")
        yield _entry({field: row.get(key) for field, (key, _) in columns.items()}, path, place)


def _entry(cells: dict[str, Any], path: Path, place: str) -> Entry:
    name, text, speaker, audio = (
        "" if cells.get(field) is None else str(cells[field]).strip() for field in ("id", "text", "speaker", "audio")
    )
    if not name and not audio:
        raise UserError(f"{place} has no id. Give it one, or remove it.")
    return Entry(name or audio, text, speaker or None, _absolute(path.parent / audio) if audio else None)


def _absolute(audio: Path | str) -> str:
    return os.path.abspath(audio)  # noqa: PTH100 (as the sources do, it drops ".." but keeps links)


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
            yield _of_file(value["path"], str(value["text"]), value.get("channel"))


def _of_file(path: str, text: str, channel: object) -> Entry:
    number = channel if isinstance(channel, int) else None
    return Entry(path + (f"-ch{number}" if number else ""), text, audio=_absolute(path), channel=number)


def _read_table(path: Path, lines: Sequence[str], header: _Header) -> Iterator[Entry]:
    for number, row in _rows(path, lines, header):
        cells = {field: row[column] for field, (column, _) in header.columns.items() if column < len(row)}
        yield _entry(cells, path, f"{path}, line {number},")


def _rows(path: Path, lines: Sequence[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    start, delimiter, names, columns, _ = header
    key = columns.get("id") or columns["audio"]
    numbered = enumerate((f"{line}\n" for line in lines[start:]), start=start + 1)
    for number, row in read_rows(numbered, delimiter, len(names), key[0]):
        if not "".join(row).strip() or row == names:
            continue
        if is_remark([cell.strip() for cell in row], columns | {"audio": key}):
            logger.info("%s, line %d, is passed over as a remark.", path, number)
        elif "".join(row[len(names) :]).strip():
            raise UserError(f"{path}, line {number}: more cells than columns. Put double quotes around the text.")
        else:
            yield number, row


def _read_kaldi_text(path: Path, lines: Sequence[str]) -> Iterator[Entry]:
    """`transcribe --names` puts a tab after each path, which may have spaces in it, and after any channel."""
    if all(line.split()[0].strip(".,'?!").isalpha() for line in lines):
        logger.warning("%s: each line's first word is taken for its id. If there are no ids, add them.", path)
    for line in map(str.lstrip, lines):
        before_tab = line.partition("\t")[0].rstrip()
        if Path(before_tab).suffix.lower() in AUDIO_SUFFIXES:
            match = _CHANNEL_FIRST.fullmatch(text := line.partition("\t")[2])
            yield _of_file(before_tab, match[2], int(match[1])) if match else _of_file(before_tab, text, None)
        else:
            yield Entry(name := line.split()[0], line.removeprefix(name))
