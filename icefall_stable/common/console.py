"""Logging, progress bars and tables. Logs and bars go to standard error; bars appear only on a terminal."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

Item = TypeVar("Item")

logger = logging.getLogger("icefall_stable")

_LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_SECONDS_BETWEEN_PROGRESS_LINES = 30.0


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, because a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if line := _for_terminal(record) if _bars or sys.stderr.isatty() else self.format(record):
                print(line, file=sys.stderr, flush=True)
        except (OSError, ValueError):
            self.handleError(record)


def _for_terminal(record: logging.LogRecord) -> str:
    level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
    return getattr(record, "brief", level + logging.Formatter().format(record))


def log_to_console(level: int = logging.INFO) -> None:
    """Show the package's log from `level` up. Calling it again only changes the level."""
    for old in [handler for handler in logger.handlers if isinstance(handler, _StderrHandler)]:
        logger.removeHandler(old)
    handler = _StderrHandler(level)
    handler.setFormatter(_LOG_FORMAT)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    # Libraries that call `logging.info` give the root logger a handler, which would print each line again.
    logging.getLogger().addHandler(logging.NullHandler())


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Copy the package's log to `path` while the block runs."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(_LOG_FORMAT)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()


class Meter:
    """How far a job has come, and how long the rest will take. `is_audio` says that it counts seconds of audio."""

    def __init__(self, description: str, total: float | None, is_audio: bool = False, done: float = 0) -> None:
        self.description, self.total, self.is_audio, self.done = description, total, is_audio, done
        self.logs = False  # whether it writes a line now and then
        self._first: tuple[float, float] | None = None
        self._started = self._advanced = self._last_line = time.monotonic()
        self._done_before, self._parts = done, 0.0

    def advance(self, amount: float = 1, is_part: bool = False) -> None:
        """A part is of the piece in hand. The amount that is given for the whole piece then includes it."""
        amount, self._parts = (amount, self._parts + amount) if is_part else (amount - self._parts, 0.0)
        self.done, self._advanced = self.done + amount, time.monotonic()
        if amount > 0 and self._first is None:
            self._first = self._advanced, self.done
        if self.logs and self._advanced - self._last_line > _SECONDS_BETWEEN_PROGRESS_LINES:
            logger.info("%s: %s", self.description, self)
            self._last_line = self._advanced

    def time_left(self) -> timedelta | None:
        """The first piece of work also pays for starting up, so the speed is that of the later ones."""
        if not self.total or self._first is None:
            return None
        if (later := self.done - self._first[1]) < (self._first[1] - self._done_before) / 4:  # too little to go by
            return None
        pace = (self._advanced - self._first[0]) / later
        return timedelta(seconds=round(pace * max(self.total - self.done, 0)))

    def __str__(self) -> str:
        return self._amounts() + self._estimate()

    def beside_bar(self) -> str:
        """It fits 80 columns, and its clock shows that the job is alive during a long piece."""
        share = f"{min(int(100 * self.done / self.total), 100)}%" if self.total else self._amounts()
        return f"{share} after {timedelta(seconds=int(time.monotonic() - self._started))}{self._estimate()}"

    def _amounts(self) -> str:
        amounts = [round(amount) for amount in (self.done, *([self.total] if self.total else []))]
        text = " of ".join(str(timedelta(seconds=one) if self.is_audio else one) for one in amounts)
        return text + " of audio" * self.is_audio

    def _estimate(self) -> str:
        return "" if (left := self.time_left()) is None else f", {left} left"


_meters: list[Meter] = []  # of the jobs in hand, the outermost first
_bars: list[Live] = []  # the display of them all, while there is one


def _draw_bars() -> Table:
    table = Table.grid(padding=(0, 1))
    for meter in list(_meters):
        name = Text(printable(meter.description), no_wrap=True)
        table.add_row(name, ProgressBar(meter.total, meter.done, 20), Text(meter.beside_bar(), no_wrap=True))
    return table


def _bypass_bars() -> None:
    """In a forked worker, which would draw them as they once were, or wait for ever on a lock of their thread."""
    if _bars:
        sys.stdout, sys.stderr = sys.__stdout__, os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)


os.register_at_fork(after_in_child=_bypass_bars)


@contextmanager
def showing(meter: Meter, logs: bool = True) -> Iterator[Meter]:
    """A bar below those of the jobs around it. With no terminal, a log line now and then if it `logs`."""
    console = Console(stderr=True, soft_wrap=True)
    is_seen = console.file.isatty() and console.is_interactive and _console_level() <= logging.INFO
    meter.logs, is_outermost = logs and not is_seen, is_seen and not _bars
    _meters.append(meter)
    try:
        if is_outermost:
            shares_screen = sys.stdout.isatty()
            _bars.append(
                Live(console=console, get_renderable=_draw_bars, transient=True, redirect_stdout=shares_screen)
            )
            _bars[0].start(refresh=True)
            console.show_cursor()  # after Ctrl-Z or `kill`, nothing would bring it back
        yield meter
    finally:
        _meters.remove(meter)
        if is_outermost and _bars:
            _bars.pop().stop()


def _console_level() -> int:
    """Of several ranks on one terminal, only the first is not quietened."""
    return next((handler.level for handler in logger.handlers if isinstance(handler, _StderrHandler)), logging.INFO)


def note_audio(seconds: float, is_part: bool = False) -> None:
    """For work deep in a job: advance the innermost meter of audio, if one is shown."""
    if meter := next((one for one in reversed(_meters) if one.is_audio), None):
        meter.advance(seconds, is_part)


def track(
    items: Iterable[Item],
    description: str,
    total: float | None = None,
    size: Callable[[Item], float] = lambda _: 1,
    is_audio: bool = False,
) -> Iterator[Item]:
    """Yield `items` while `showing` how far they have come."""
    with showing(Meter(description, total, is_audio)) as meter:
        for item in items:
            yield item
            meter.advance(size(item))


def briefly(line: str) -> dict[str, str]:
    """A record's `extra`, with which a terminal shows this line, if it is not empty, in place of the long one."""
    return {"brief": line}


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """An aligned Markdown table, which reads well in a terminal, a log and a document."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot steer a terminal or forge a log line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def first_few(names: Sequence[str], count: int = 10) -> str:
    """The first `count` names, and how many more there are."""
    return printable(", ".join(names[:count])) + (f" and {len(names) - count} more" if names[count:] else "")
