"""A table from texts to texts, for one that grows with a corpus."""

import hashlib
import sqlite3
import weakref
from collections.abc import Mapping

from icefall_stable.errors import UserError

_MEMORY_KB = 64_000


class TextTable:
    """What outgrows a fixed amount of memory goes into a temporary file, which ends with the process."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute(f"PRAGMA cache_size = -{_MEMORY_KB}")
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("CREATE TABLE texts (digest BLOB UNIQUE, value TEXT)")

    def __len__(self) -> int:
        return self._database.execute("SELECT count(*) FROM texts").fetchone()[0]

    def get(self, key: str) -> str | None:
        row = self._database.execute("SELECT value FROM texts WHERE digest = ?", (_digest(key),)).fetchone()
        return row and row[0]

    def update(self, entries: Mapping[str, str]) -> None:
        try:
            rows = zip(map(_digest, entries), entries.values(), strict=True)
            self._database.executemany("INSERT OR REPLACE INTO texts VALUES (?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise UserError(f"A temporary file cannot be written ({error}). Set TMPDIR to a larger disk.") from None


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).digest()
