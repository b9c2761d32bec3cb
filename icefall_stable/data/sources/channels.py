"""The channel that a row of a table or manifest names."""

import logging
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from icefall_stable.common.keys import KeyTable
from icefall_stable.data.audio import AudioError, Channel, count_channels

logger = logging.getLogger(__name__)

_NAMES = {**{letter: number for number, letter in enumerate("abcdefgh")}, "l": 0, "left": 0, "r": 1, "right": 1}
_ALL = ("", "none", "na", "n/a", "nan", "null", "-", "mix", "average", "mean", "all", "both", "mono", "stereo")
_NUMBER = re.compile(r"(?:ch|channel)?[ _]?(\d{1,3})(?:[.,]0+)?(?:e\+?0+)?")


class ChannelReader:
    """Numbers count from 0, unless the (audio, value) pairs of all `rows` show that they count from 1."""

    def __init__(self, rows: Iterable[tuple[str, Any]] = ()) -> None:
        self._counts, first_names, self._with_several_names = KeyTable(), KeyTable(), KeyTable()
        numbered = set()
        for audio, value in rows:
            if (name := _plain(value)) not in _ALL and first_names.setdefault(hash(audio), hash(name)) != hash(name):
                self._with_several_names[hash(audio)] = 1
            matches = filter(None, map(_NUMBER.fullmatch, _words(value)))
            numbered |= {(int(match[1]), self._count(audio)) for match in matches if self._count(audio) > 1}
        lacks_zero = bool(numbered) and min(numbered)[0] > 0
        self._first = int(lacks_zero and any(number == count for number, count in numbered))
        if self._first:
            logger.info("The channels are numbered from 1.")
        elif lacks_zero:
            logger.warning("No row names channel 0, so channel 1 is the second one. Write A and B to be certain.")

    def channel(self, audio: str, value: Any) -> Channel:
        """A mono file is taken to be the channel that its rows name, as when a call's sides are saved apart."""
        if not (words := _words(value)):
            return None
        if self._count(audio) == 1 and self._with_several_names.get(hash(audio)):
            raise ValueError(f"rows name several channels of {audio}, which has only one; give the original recording")
        if self._count(audio) < 2:
            return None
        numbers = [int(match[1]) - self._first if (match := _NUMBER.fullmatch(w)) else _NAMES.get(w, -1) for w in words]
        if not all(0 <= number < self._count(audio) for number in numbers):
            raise ValueError(
                f"{value!r} is none of the {self._count(audio)} channels of {audio}; "
                "write 0 and 1, A and B, left and right, or mix; rename a column that means something else"
            )
        return numbers[0] if len(numbers) == 1 else numbers

    def _count(self, audio: str) -> int:
        if (count := self._counts.get(hash(audio))) is None:
            self._counts[hash(audio)] = count = _count_channels(audio)
        return count


def _plain(value: Any) -> str:
    return unicodedata.normalize("NFKC", str(value)).casefold().strip().rstrip(".")


def _words(value: Any) -> list[str]:
    words = [_plain(one) for one in (value if isinstance(value, list) else [value])]
    return [word for word in words if word not in _ALL]


def _count_channels(audio: str) -> int:
    try:
        return count_channels(audio)
    except AudioError:
        return 0  # the file is reported when it is read
