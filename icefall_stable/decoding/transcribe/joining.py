"""Longer segments for published models. They need whole sentences for their punctuation, and mishear a lone scrap."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, takewhile

from icefall_stable.features.sound import Sound
from icefall_stable.features.speech import FRAMES_PER_SECOND, Segment, SegmentConfig

_LONGEST_SILENCE = FRAMES_PER_SECOND  # between two segments that are joined
_SCRAP = 2 * FRAMES_PER_SECOND


def rejoined(segments: Iterable[Segment], config: SegmentConfig) -> Iterator[Segment]:
    """The same frames, with neighbours joined up to `max_segment`. A recording that fits and has speech stays whole."""
    held, longest = list[Segment](), config.max_segment * FRAMES_PER_SECOND
    for segment in segments:
        held.append(segment)
        while _frames(held) > longest + _SCRAP + _LONGEST_SILENCE:
            yield _take_first(held, longest)
    if held and not held[0].start and _frames(held) <= longest and any(map(_has_speech, held)):
        yield _joined(held)
        return
    while held:
        yield _take_first(held, longest)


def _take_first(held: list[Segment], longest: float) -> Segment:
    """Remove the first segment, with the speech that follows it closely: all, or else up to the longest pause."""
    if not _has_speech(held[0]):
        return held.pop(0)
    close = list(takewhile(lambda segment: _has_speech(segment) or len(segment.sound) <= _LONGEST_SILENCE, held))
    ends = list(accumulate(len(segment.sound) for segment in close))
    spoken = [place for place, segment in enumerate(close) if _has_speech(segment)]

    def merit(last: int, following: int) -> tuple[float, ...]:
        before, after = close[last].speech, close[following].speech
        pause = after[0][0] - before[-1][1] if before and after else 0.0  # beside a soft word, it only seems one
        scrap = min(ends[last], ends[spoken[-1]] - ends[following - 1], _SCRAP)
        return ends[last] <= longest, scrap, min(ends[last], longest / 3), pause, last

    fits = ends[spoken[-1]] <= longest or len(spoken) == 1
    count = 1 + (spoken[-1] if fits else int(max(map(merit, spoken, spoken[1:]))[-1]))
    first, held[:count] = held[:count], []
    return _joined(first)


def _joined(parts: Sequence[Segment]) -> Segment:
    if len(parts) == 1:
        return parts[0]
    is_known = all(part.speech for part in filter(_has_speech, parts))
    speech = tuple(stretch for part in parts for stretch in part.speech if is_known)
    return Segment(parts[0].start, Sound.joined([part.sound for part in parts]), silent=False, speech=speech)


def _has_speech(segment: Segment) -> bool:
    return not (segment.silent or segment.voiceless)


def _frames(segments: Sequence[Segment]) -> int:
    return sum(len(segment.sound) for segment in segments)
