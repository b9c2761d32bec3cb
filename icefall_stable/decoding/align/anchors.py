"""Which part of a transcript a stretch of audio may hold, judged by what the model heard. This takes linear time."""

import bisect
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

_DRIFT = 0.25  # how much the transcript and the heard tokens may differ in length, along the same speech
_REACH = 400  # tokens from an anchor, beyond which it says nothing


class Anchors:
    """Runs of heard tokens that occur just once in the transcript, as far as they are in the same order in both."""

    def __init__(self, heard: Sequence[int], written: Sequence[int]) -> None:
        size = _telling_length(written)
        places: dict[tuple[int, ...], int | None] = {}
        for place in range(len(written) - size + 1):
            run = tuple(written[place : place + size])
            places[run] = None if run in places else place
        found = ((index, places.get(tuple(heard[index : index + size]))) for index in range(len(heard) - size + 1))
        self.pairs = _longest_chain([(index, place) for index, place in found if place is not None])

    def ranges(self, first: int, stop: int) -> list[tuple[int, int]]:
        """Where the heard tokens from `first` to `stop` lie in the transcript, by each anchor in or near them."""
        low, high = (bisect.bisect_left(self.pairs, (index, 0)) for index in (first, stop))
        ranges = []
        for index, place in self.pairs[max(low - 1, 0) : high + 1]:
            before, after = index - first, stop - index
            if min(before, after) > -_REACH:
                ranges.append(
                    (round(place - before - _DRIFT * abs(before)), round(place + after + _DRIFT * abs(after)))
                )
        return ranges


def _telling_length(tokens: Sequence[int]) -> int:
    """How long a run must be, for chance alone seldom to put it anywhere in `tokens`."""
    shares = np.array(list(Counter(tokens).values())) / len(tokens)
    entropy = max(-float(shares @ np.log(shares)), 0.5)
    return math.ceil(math.log(10 * len(tokens)) / entropy)


def _longest_chain(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The most of these pairs, which are in order of their first number, whose second numbers rise too."""
    lowest_ends: list[int] = []  # for each length of chain
    lengths = []
    for _, place in pairs:
        lengths.append(bisect.bisect_left(lowest_ends, place))
        lowest_ends[lengths[-1] : lengths[-1] + 1] = [place]
    chain: list[tuple[int, int]] = []
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == len(lowest_ends) - len(chain) - 1:
            chain.append(pair)
    return chain[::-1]
