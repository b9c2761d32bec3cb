"""Cutting a recording's features at pauses, as they arrive."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.options import check_options, option

FRAMES_PER_SECOND = 100

# Loudness is a natural logarithm of power, so 1 is 4.3 dB. Lengths are in feature frames.
_SPEECH_BINS = slice(5, 60)  # about 150 to 4,000 Hz: clear of mains hum, and present in telephone speech
_SMOOTHING = 11
_NEIGHBOURHOOD = 150  # quiet is judged against this much on each side, since speakers and rooms change
_QUIET_FRACTION = 0.25  # of the way from the neighbourhood's quietest to its loudest
_MAX_RANGE = 10.0  # digital silence must not make room noise look loud
_STEADY_RANGE = 1.0  # speech always varies more than this; silence and steady noise do not
_MARGIN = 30  # quiet kept on each side of speech when a pause is longer than both
_LOOKAHEAD = 3000


@dataclass(frozen=True)
class SegmentConfig:
    """Long recordings."""

    max_segment: float = option(15.0, "recordings of more seconds than this are cut up", minimum=1, maximum=120)
    min_pause: float = option(0.3, "they are cut at every pause of this many seconds", minimum=0.05, maximum=10)

    def __post_init__(self) -> None:
        check_options(self)


class Segment(NamedTuple):
    start: int  # feature frame
    features: Tensor  # (T0, 80)


def loudness(features: Tensor) -> Tensor:
    """(T0, 80) log-mel energies to (T0,)."""
    return features[:, _SPEECH_BINS].mean(dim=1)


def is_silent(features: Tensor) -> bool:
    """True for digital silence and steady noise, in which models that never heard any would invent words."""
    if not len(features):
        return True
    level = _smoothed_loudness(features)
    return bool(level.max() - level.min() < _STEADY_RANGE)


def split_at_pauses(blocks: Iterable[Tensor], config: SegmentConfig) -> Iterator[Segment]:
    """Segments of at most `max_segment` that together hold every frame once. A recording that fits stays whole.

    A longer one is cut at every pause of `min_pause`, and where that is not enough, at the quietest moment.
    """
    max_frames, min_pause = round(config.max_segment * FRAMES_PER_SECOND), round(config.min_pause * FRAMES_PER_SECOND)
    start, held = 0, torch.empty(0)
    for block in blocks:
        for part in block.split(_LOOKAHEAD):
            held = torch.cat([held, part])
            if len(held) > 2 * max_frames + _LOOKAHEAD:
                # Cuts near the end are judged again once more of the recording is known.
                settled = [cut for cut in _cuts(held, max_frames, min_pause) if cut < len(held) - 2 * _NEIGHBOURHOOD]
                yield from _pieces(held[: settled[-1]], settled[:-1], start)
                start, held = start + settled[-1], held[settled[-1] :]
    if len(held):
        yield from _pieces(held, _cuts(held, max_frames, min_pause) if start + len(held) > max_frames else [], start)


def _pieces(features: Tensor, cuts: list[int], start: int) -> Iterator[Segment]:
    for begin, piece in zip([0, *cuts], features.tensor_split(cuts), strict=True):
        yield Segment(start + begin, piece)


def _cuts(features: Tensor, max_frames: int, min_pause: int) -> list[int]:
    level = _smoothed_loudness(features)
    cuts = [0]
    for cut in [*_pause_cuts(level, min_pause), len(level)]:
        while cut - cuts[-1] > max_frames:
            # The quietest moment that leaves no scrap on either side.
            first, last = cuts[-1] + max_frames // 3, min(cuts[-1] + max_frames, cut - max_frames // 3)
            cuts.append(first + int(level[first : last + 1].argmin()))
        cuts.append(cut)
    return cuts[1:-1]


def _pause_cuts(level: Tensor, min_pause: int) -> Iterator[int]:
    """The middle of each short pause. A long one becomes a segment of its own."""
    for begin, end in _pauses(level):
        if end - begin > 3 * _MARGIN and end - begin >= min_pause:
            yield from [begin + _MARGIN] if begin else []
            yield from [end - _MARGIN] if end < len(level) else []
        elif end - begin >= min_pause and begin and end < len(level):
            yield (begin + end) // 2


def _pauses(level: Tensor) -> list[list[int]]:
    """[begin, end) of each run of quiet frames."""
    loudest, quietest = _running_max(level), -_running_max(-level)
    quietest = torch.maximum(quietest, loudest - _MAX_RANGE)
    quiet = level < quietest + (_QUIET_FRACTION * (loudest - quietest)).clamp(min=_STEADY_RANGE)
    return np.flatnonzero(np.diff(quiet.numpy(), prepend=False, append=False)).reshape(-1, 2).tolist()


def _smoothed_loudness(features: Tensor) -> Tensor:
    level = loudness(features)[None]
    return F.avg_pool1d(level, _SMOOTHING, stride=1, padding=_SMOOTHING // 2, count_include_pad=False)[0]


def _running_max(level: Tensor) -> Tensor:
    return F.max_pool1d(level[None], 2 * _NEIGHBOURHOOD + 1, stride=1, padding=_NEIGHBOURHOOD)[0]
