"""Excel workbooks. Each sheet with an audio column and a text column is read as a table."""

import datetime
import functools
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from icefall_stable.data.records import Record, in_split
from icefall_stable.data.sources.folder import folder_split
from icefall_stable.data.sources.table import NotATable, read_table
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")

_MAX_UNPACKED_BYTES = 4 << 30


def read_workbook(path: Path) -> Iterator[Record]:
    """A sheet named train, dev or test is that split. Formulas count with the values that were saved."""
    failures = []
    with closing(_open(path)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some programs write wrong ones
            try:
                if sheet.sheet_state != "visible":
                    raise NotATable(f"{path} has only hidden sheets. Show the one that lists the utterances.")
                name = path.with_name(f"{path.name}, sheet {sheet.title}")
                records = read_table(name, text=functools.partial(_lines, sheet, path))
                yield from in_split(split, records, overrule=False) if (split := folder_split(sheet.title)) else records
            except NotATable as error:
                failures.append((sheet.title, error))
        if failures and len(failures) == len(workbook.worksheets):
            raise failures[0][1]
    if failures:
        names = ", ".join(name for name, _ in failures)
        logger.warning("In %s, these sheets are hidden or list no audio and text, and are not read: %s.", path, names)


def _open(path: Path) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise UserError(f"{path} needs the package openpyxl. Run `pip install 'icefall_stable[excel]'`.") from None
    try:
        with zipfile.ZipFile(path) as archive, warnings.catch_warnings():
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {_MAX_UNPACKED_BYTES >> 30} GB")
            warnings.simplefilter("ignore")  # about styles
            return openpyxl.load_workbook(path, read_only=True, data_only=True)
    except Exception as error:  # zip and XML fail in too many ways to list
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} cannot be read as a workbook ({error}). Save it again, without a password, or as CSV.")


def _lines(sheet: Any, path: Path) -> Iterator[str]:
    """As a TSV. Empty cells beyond a row's last are not stored, so they are left out."""
    try:
        for row in sheet.iter_rows(values_only=True):
            cells = [" ".join(_text(value).split()) for value in row]
            quoted = ('"' + cell.replace('"', '""') + '"' if '"' in cell else cell for cell in cells)
            yield "\t".join(quoted).rstrip("\t") + "\n"
    except Exception as error:
        raise _unreadable(path, error) from error


def _text(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        return str(value.total_seconds())
    return "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value)
