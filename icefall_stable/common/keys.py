"""64-bit keys, which stand for utterances where millions of them have to be remembered."""

import bisect
import hashlib
import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_FEWEST_TO_MERGE = 1 << 16
_KEYS_AT_ONCE, _ENDINGS = 1 << 19, 1 << 18


def fingerprint(*values: object) -> int:
    """An unsigned hash that is the same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(ascii(values).encode(), digest_size=8).digest(), "big")


def among(keys: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """`np.isin` for integers and a sorted second array, which it neither copies nor sorts."""
    found = np.zeros(keys.shape, bool)
    if not len(ordered):
        return found
    # Most keys differ from all of a few others in their last bits, which is far quicker to see than by a search.
    endings = np.full(_ENDINGS, len(ordered) > _ENDINGS // 4)
    if len(ordered) <= _ENDINGS // 4:
        endings[ordered & (_ENDINGS - 1)] = True
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        part = keys[first : first + _KEYS_AT_ONCE].ravel()
        places = np.flatnonzero(endings[part & (_ENDINGS - 1)])
        places = places[part[places].argsort()]  # searches in order find what they read in the cache
        wanted = part[places]
        is_there = ordered[ordered.searchsorted(wanted).clip(max=len(ordered) - 1)] == wanted
        found[first : first + _KEYS_AT_ONCE].reshape(-1)[places] = is_there
    return found


def in_order(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The keys of all parts, sorted, without ever holding them twice."""
    gathered = bytearray()
    for part in parts:
        gathered += part.astype(np.int64, copy=False).tobytes()
    (keys := np.frombuffer(gathered, np.int64)).sort()
    return keys


def distinct(keys: np.ndarray) -> np.ndarray:
    """`np.unique`, in a fraction of its time and memory. It sorts `keys` in place."""
    keys.sort()
    return keys[np.append(True, keys[1:] != keys[:-1])[: len(keys)]]


class KeyTable:
    """A dictionary of signed 64-bit integers, such as `hash` gives, in 16 bytes an entry instead of over 100."""

    def __init__(self) -> None:
        self._recent: dict[int, int] = {}
        self._keys = self._values = np.zeros(0, np.int64).data  # sorted by key

    def get(self, key: int) -> int | None:
        if (value := self._recent.get(key)) is not None:
            return value
        place = bisect.bisect_left(self._keys, key)
        return self._values[place] if place < len(self._keys) and self._keys[place] == key else None

    def __setitem__(self, key: int, value: int) -> None:
        self._recent[key] = value
        if len(self._recent) >= max(_FEWEST_TO_MERGE, len(self._keys) // 16):
            new = np.array(sorted(self._recent.items()), np.int64)
            places = np.searchsorted(self._keys, new[:, 0])  # before an older value, which is then never found
            self._keys = np.insert(self._keys, places, new[:, 0]).data
            self._values = np.insert(self._values, places, new[:, 1]).data
            self._recent = {}

    def setdefault(self, key: int, value: int) -> int:
        if (known := self.get(key)) is None:
            self[key] = known = value
        return known


class DiskTable:
    """A dictionary of JSON values by name, in a temporary file. Only a `KeyTable` of their places is in memory."""

    def __init__(self) -> None:
        self._file, self._places, self._end = tempfile.TemporaryFile(), KeyTable(), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def __bool__(self) -> bool:
        return self._end > 0

    def get(self, name: str, default: Any = None) -> Any:
        if (place := self._places.get(hash(name))) is None:
            return default
        self._file.seek(place)
        return json.loads(self._file.readline())[1]

    def setdefault(self, name: str, value: Any) -> Any:
        if self._places.setdefault(hash(name), self._end) != self._end:
            return self.get(name)
        if self._file.tell() != self._end:  # a seek empties the buffer
            self._file.seek(self._end)
        self._end += self._file.write(json.dumps([name, value]).encode() + b"\n")
        return value

    def items(self) -> Iterator[tuple[str, Any]]:
        """In the order in which they came."""
        place = 0
        while place < self._end:
            self._file.seek(place)
            place += len(line := self._file.readline())
            yield tuple(json.loads(line))
