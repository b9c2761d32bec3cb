"""A table from texts to texts, for one that grows with a corpus."""

import hashlib
import sqlite3
import weakref
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from icefall_stable.common.files import atomic_path
from icefall_stable.errors import UserError

_MEMORY_KB = 64_000


class TextTable:
    """What outgrows a fixed amount of memory goes into a temporary file, which ends with the process."""

    def __init__(self, saved: Path | None = None) -> None:
        """A table that was `saved` is read where it lies, and cannot be changed."""
        self._saved = saved
        address = f"{saved.absolute().as_uri()}?mode=ro&immutable=1" if saved else ""
        self._database = sqlite3.connect(address, check_same_thread=False, uri=True)
        weakref.finalize(self, self._database.close)
        self._database.execute(f"PRAGMA cache_size = -{_MEMORY_KB}")
        if not saved:
            self._database.execute("PRAGMA journal_mode = OFF")
            self._database.execute("CREATE TABLE texts (digest BLOB UNIQUE, value TEXT)")

    @classmethod
    def open(cls, path: Path, stamp: str) -> "TextTable | None":
        """The table that was saved there with this stamp, if there is one."""
        try:
            table = cls(path)
            return table if table._database.execute("SELECT stamp FROM stamps").fetchall() == [(stamp,)] else None
        except sqlite3.Error:
            return None

    def save(self, path: Path, stamp: str) -> None:
        self._database.commit()
        try:
            # Only this process sees the partial file, and some network file systems have no locks.
            with (
                atomic_path(path) as partial,
                closing(sqlite3.connect(f"{partial.absolute().as_uri()}?nolock=1", uri=True)) as copy,
            ):
                copy.execute("PRAGMA journal_mode = OFF")
                self._database.backup(copy)
                copy.execute("CREATE TABLE stamps AS SELECT ? AS stamp", (stamp,))
        except sqlite3.Error as error:
            raise OSError(str(error)) from error

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM texts").fetchone()[0]

    def get(self, key: str) -> str | None:
        try:
            row = self._database.execute("SELECT value FROM texts WHERE digest = ?", (_digest(key),)).fetchone()
        except sqlite3.Error as error:
            if not self._saved:
                raise
            raise UserError(
                f"{self._saved} cannot be read ({error}). Delete it, and the next start makes it again."
            ) from None
        return row and row[0]

    def update(self, entries: Mapping[str, str]) -> None:
        try:
            rows = zip(map(_digest, entries), entries.values(), strict=True)
            self._database.executemany("INSERT OR REPLACE INTO texts VALUES (?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise UserError(f"A temporary file cannot be written ({error}). Set TMPDIR to a larger disk.") from None


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).digest()
