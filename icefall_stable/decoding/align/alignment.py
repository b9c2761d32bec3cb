"""From the best path to word times, utterances, and an account of everything that is in none."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise

from icefall_stable.decoding.align.script import Script
from icefall_stable.decoding.align.viterbi import Run
from icefall_stable.decoding.search.config import Hypothesis
from icefall_stable.decoding.transcribe.transcript import Passage, Transcript, are_sure
from icefall_stable.decoding.transcribe.words import Word, has_sound, place_words, spoken_part, text_of, timed_words
from icefall_stable.text.tokenizer import Tokenizer

NOT_WRITTEN, NOT_SPOKEN, DIFFERENT, NO_PAUSE = "not-in-transcript", "not-spoken", "differs", "no-pause"

_KEPT_QUIET = 0.3  # seconds, at a cut inside a segment
_LONGEST_JOINED_SILENCE = 1.0
_BRIEF_PAUSE = 0.5


@dataclass(frozen=True)
class HeardSegment:
    """A segment as the model hears it by itself. Times are seconds into the recording."""

    start: float
    end: float
    pauses: list[tuple[float, float]]
    hypothesis: Hypothesis
    offset: int  # of its frames and scores, in the scratch file
    voiceless: bool


@dataclass(frozen=True)
class LeftOut:
    """Speech or text that is in no utterance. `line` is where `text` begins in the transcript."""

    kind: str
    start: float
    end: float
    line: int | None
    text: str
    heard: str


@dataclass(frozen=True)
class Alignment:
    """`transcript` holds the words that were found, as they were written, and the utterances as its `segments`."""

    transcript: Transcript
    left_out: tuple[LeftOut, ...]
    found: tuple[bool, ...]  # for each word of the text, whether it is among them


@dataclass
class Piece:
    """A run as seconds and words. It is `cut_free` if it has a pause at each end."""

    run: Run
    start: float
    end: float
    cut_free: bool
    words: list[Word]
    heard_before: list[Word]  # since the piece before, and not in the transcript


Group = list[Piece]


class Layout:
    """The best path in seconds. Segments that were heard together are parted again, at pauses of `min_pause`."""

    def __init__(
        self,
        script: Script,
        tokenizer: Tokenizer,
        frame_seconds: float,
        segments: list[HeardSegment],
        runs: list[Run],
        min_pause: float,
    ) -> None:
        self.script, self.tokenizer, self.frame_seconds, self._min_pause = script, tokenizer, frame_seconds, min_pause
        self.pieces: list[Piece] = []
        self._heard: list[Word] = []
        by_segment = {number: list(own) for number, own in groupby(runs, key=lambda run: run.segment)}
        for number, segment in enumerate(segments):
            self._add_segment(
                segment, [part for run in by_segment.get(number, []) for part in self._parts(segment, run)]
            )

    def utterances(self, shortest: float, longest: float) -> Iterator[Passage]:
        """Pieces are joined where a sentence goes on after a brief pause, and then where one is too short."""
        groups = [[piece] for piece in self.pieces if piece.cut_free]
        groups = _joined(groups, longest, lambda before, after: self._goes_on(before[-1], after[0]))
        groups = _joined(groups, longest, lambda *both: min(map(_seconds, both)) < shortest)
        return map(_utterance, groups)

    def left_out(self, duration: float) -> Iterator[LeftOut]:
        position, time = 0, 0.0
        for piece in self.pieces:
            yield from self._gap(position, piece.run.position, time, piece.start, piece.heard_before)
            if not piece.cut_free:
                line = self.script.words[piece.run.position].line
                yield LeftOut(NO_PAUSE, piece.start, piece.end, line, text_of(piece.words), "")
            position, time = piece.run.stop, piece.end
        yield from self._gap(position, len(self.script.tokens), time, duration, self._heard)

    def _goes_on(self, before: Piece, piece: Piece) -> bool:
        brief = piece.words[0].start - before.words[-1].end < _BRIEF_PAUSE
        return brief and piece.run.position not in self.script.sentence_starts

    def _gap(self, first: int, stop: int, start: float, end: float, heard: list[Word]) -> Iterator[LeftOut]:
        written = self.script.between(first, stop).values()
        if written or heard:
            kind = DIFFERENT if written and heard else NOT_SPOKEN if written else NOT_WRITTEN
            line = self.script.words[first].line if written else None
            yield LeftOut(kind, start, max(start, end), line, text_of(written), text_of(heard))

    def _parts(self, segment: HeardSegment, run: Run) -> list[Run]:
        """Parted where the sound has a pause, and the model has no word."""
        edges = [*self.script.between(run.position, run.stop), len(run.emitted.tokens)]
        spans = [self._sounding(run.emitted.part(*word)) for word in pairwise(edges)]
        cuts = [
            edge
            for edge, ((_, last), (first, _)) in zip(edges[1:], pairwise(spans), strict=False)
            if self._pause(segment, last, first, self._min_pause)
        ]
        return [run.part(*part) for part in pairwise([0, *cuts, edges[-1]])]

    def _sounding(self, emitted: Hypothesis) -> tuple[int, int]:
        """The frames of its first and last tokens that have a sound."""
        first, last = spoken_part(emitted.tokens, 0, len(emitted.tokens), self.tokenizer)
        return emitted.frames[first], emitted.frames[last]

    def _add_segment(self, segment: HeardSegment, runs: list[Run]) -> None:
        reached = 0
        for run in runs:
            self._note_heard(segment, reached, run.begin)
            start, end, cut_free = self._span(segment, run, runs)
            written = self.script.between(run.position, run.stop)
            texts = {place: (word.text, word.attached) for place, word in written.items()}
            words = list(place_words(texts, run.emitted, self.tokenizer, segment.start, end, self.frame_seconds))
            self.pieces.append(Piece(run, round(start, 2), round(end, 2), cut_free, words, self._heard))
            reached, self._heard = run.end, []
        self._note_heard(segment, reached, math.inf)

    def _span(self, segment: HeardSegment, run: Run, runs: list[Run]) -> tuple[float, float, bool]:
        """The run's start and end, and whether pauses part it from all other tokens in the segment."""
        (first, last), heard = self._sounding(run.emitted), segment.hypothesis
        others = [
            frame
            for token, frame in zip(heard.tokens, heard.frames, strict=True)
            if has_sound(token, self.tokenizer) and not any(x.begin <= frame < x.end for x in runs)
        ]
        others += [frame for other in runs if other is not run for frame in self._sounding(other.emitted)]
        before = self._pause(segment, max((frame for frame in others if frame <= first), default=None), first)
        after = self._pause(segment, last, min((frame for frame in others if frame > first), default=None))
        start = before[1] if before else self._time(segment, first)
        return start, after[0] if after else self._time(segment, last + 1), bool(before and after)

    def _note_heard(self, segment: HeardSegment, begin: int, end: float) -> None:
        first, stop = (sum(frame < limit for frame in segment.hypothesis.frames) for limit in (begin, end))
        part = segment.hypothesis.part(first, stop)
        words = list(timed_words(part, self.tokenizer, segment.start, segment.end, self.frame_seconds))
        if any(has_sound(token, self.tokenizer) for token in part.tokens) and (
            are_sure(words) or not segment.voiceless
        ):
            self._heard += words

    def _pause(
        self, segment: HeardSegment, after: int | None, before: int | None, shortest: float = 0.0
    ) -> tuple[float, float] | None:
        """Where the speech before the longest pause between two frames ends, and where that after it starts."""
        if after is None or before is None:
            return (segment.start,) * 2 if after is None else (segment.end,) * 2
        low, high = self._time(segment, after), self._time(segment, before)
        pauses = [(start, end) for start, end in segment.pauses if low < (start + end) / 2 <= high]
        if not any(min(end, high) - max(start, low) >= shortest for start, end in pauses):
            return None
        start, end = max(pauses, key=lambda pause: pause[1] - pause[0])
        middle = (start + end) / 2
        return min(middle, max(start, low) + _KEPT_QUIET), max(middle, min(end, high) - _KEPT_QUIET)

    def _time(self, segment: HeardSegment, frame: int) -> float:
        return min(segment.start + frame * self.frame_seconds, segment.end)


def _joined(groups: list[Group], longest: float, should_join: Callable[[Group, Group], bool]) -> list[Group]:
    joined = groups[:1]
    for group in groups[1:]:
        last = joined[-1]
        if _follows(group[0], last[-1]) and _seconds(last + group) <= longest and should_join(last, group):
            joined[-1] = last + group
        else:
            joined.append(group)
    return joined


def _seconds(group: Group) -> float:
    return group[-1].end - group[0].start


def _follows(piece: Piece, before: Piece) -> bool:
    """Whether nothing lies between the two but a little silence."""
    adjacent = piece.run.position == before.run.stop
    return adjacent and not piece.heard_before and piece.start - before.end <= _LONGEST_JOINED_SILENCE


def _utterance(pieces: Group) -> Passage:
    """The score is the text's probability over that of what the model heard, per token, and at most 1."""
    misfit = sum(max(piece.run.misfit, 0) for piece in pieces) / (pieces[-1].run.stop - pieces[0].run.position)
    text = text_of(word for piece in pieces for word in piece.words)
    return Passage(pieces[0].start, pieces[-1].end, text, round(math.exp(-misfit), 4))
