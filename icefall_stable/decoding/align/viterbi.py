"""The best path through a whole recording and its transcript, where either may hold what the other lacks.

A path follows the text through the transducer's lattice, or is in a gap, where it passes over frames and words freely.
Scores are log-probabilities less those of what the model heard by itself, so a gap scores 0. Following the text earns

    log P(text) - log P(heard) + TEXT_REWARD * tokens of the text + HEARD_REWARD * heard tokens in its frames,

which is positive unless the text fits far worse than recognition errors would explain. Each end of a gap has a price,
which is higher inside a sentence and away from a pause. So one misheard word opens no gap.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from icefall_stable.common.constants import BLANK
from icefall_stable.decoding.align.lattice import Heard, Listener
from icefall_stable.decoding.align.moves import Moves, running_best
from icefall_stable.decoding.align.script import Script
from icefall_stable.decoding.search.config import Hypothesis

TEXT_REWARD = 2.5
HEARD_REWARD = 0.5  # any more, and a stray word would lay claim to a whole aside
GAP_EDGE = 1.0
INSIDE_SENTENCE = 5.0
AWAY_FROM_PAUSE = 5.0
WORST_ARC = -12.0  # models are too sure of their errors, and some words they cannot spell

_GAPS_KEPT = 5000
_FROM_TEXT, _FROM_GAP, _FROM_LAST_SEGMENT = range(3)


@dataclass(frozen=True, eq=False)
class Run:
    """Whole words that a path followed within one segment, from frame `begin` to before `end`."""

    segment: int
    position: int  # of its first token in the transcript
    emitted: Hypothesis
    begin: int
    end: int
    misfits: list[float]  # from each token to the next, how much likelier what was heard is, as a logarithm
    previous: "Run | None"

    @property
    def misfit(self) -> float:
        return sum(self.misfits)

    @property
    def stop(self) -> int:
        return self.position + len(self.emitted.tokens)

    def part(self, first: int, stop: int) -> "Run":
        """Of these tokens."""
        moments = [self.begin, *self.emitted.frames[1:], self.end]
        own = self.emitted.part(first, stop), moments[first], moments[stop], self.misfits[first:stop]
        return Run(self.segment, self.position + first, *own, None)


class Path(NamedTuple):
    position: int
    score: float
    last: Run | None


class Viterbi:
    """Takes a recording segment by segment. No word reaches across two."""

    def __init__(self, script: Script, listener: Listener) -> None:
        self.script, self.listener = script, listener
        self.following = {0: Path(0, 0.0, None)}
        self._gaps = [Path(0, -GAP_EDGE, None)]  # each is further on and better than the one before

    @property
    def position(self) -> int:
        """How far the best path has come."""
        return max([self._gaps[-1], *self.following.values()], key=lambda path: path.score).position

    def gap_before(self, position: int) -> Path:
        return self._gaps[bisect.bisect_right(self._gaps, position, key=lambda path: path.position) - 1]

    def advance(self, segment: int, heard: Heard, positions: list[int], at_pause: np.ndarray) -> None:
        """Search the transcript's `positions`, in order. `at_pause` (T + 1,) marks the moments at a pause."""
        trellis = _Trellis(self, segment, heard, positions, at_pause)
        following = {path.position: path for path in trellis.paths_to_the_end()}
        gaps: list[Path] = []
        for path in sorted([*self._gaps, *trellis.paths_into_gaps()], key=lambda path: (path.position, -path.score)):
            if not gaps or path.score > gaps[-1].score:
                gaps.append(path)
        self.following, self._gaps = following, [gaps[0], *gaps[1:][-_GAPS_KEPT:]]

    def runs(self) -> list[Run]:
        """Those of the best path."""
        ends = [self._gaps[-1], self.following.get(len(self.script.tokens), self._gaps[-1])]
        runs, run = [], max(ends, key=lambda path: path.score).last
        while run is not None:
            runs.append(run)
            run = run.previous
        return runs[::-1]


class _Trellis:
    """One segment. Row r is the transcript's position `positions[r]`; column t is the moment before frame t."""

    def __init__(
        self, viterbi: Viterbi, segment: int, heard: Heard, positions: list[int], at_pause: np.ndarray
    ) -> None:
        self._viterbi, self._segment, self._positions = viterbi, segment, positions
        self._frames = len(heard.frames)
        self._moments = np.arange(self._frames + 1)
        self._away = np.where(at_pause, 0.0, AWAY_FROM_PAUSE)
        self._heard_before = np.searchsorted(heard.hypothesis.frames, self._moments)
        self._score_arcs(heard)
        shape = (len(positions), self._frames + 1)
        self._best = np.full(shape, -np.inf)  # of the paths that follow the text
        self._arrival = np.zeros(shape, np.int64)  # when the best one arrived in the row
        self._source = np.zeros(shape, np.int64)  # where a path that arrives then comes from
        self._emitted = np.zeros(shape, np.int64)  # and the frame of its last token
        self._gap_entry = np.zeros(shape, np.int64)  # the cell where the best gap began; -1 for an earlier segment
        self._gap = np.full(shape, -np.inf)
        for row in range(len(positions)):
            if row and positions[row - 1] == positions[row] - 1:
                self._follow_text(row)
            self._extend_gap(row)

    def paths_to_the_end(self) -> Iterable[Path]:
        """Those that still follow the text when the segment ends, with or without a word in it."""
        for row, position in enumerate(self._positions):
            score, waited = self._best[row, -1], self._viterbi.following.get(position)
            if waited and waited.score + self._idle[-1] >= score:
                yield waited._replace(score=waited.score + self._idle[-1])
            elif self._edge(row) < np.inf and score > -np.inf:
                yield Path(position, score, self._trace(row, self._frames))

    def paths_into_gaps(self) -> Iterable[Path]:
        for row, position in enumerate(self._positions):
            entry_row, moment = divmod(int(self._gap_entry[row, -1]), self._frames + 1)
            if entry_row == row:
                yield Path(position, self._gap[row, -1], self._trace(row, moment))

    def _score_arcs(self, heard: Heard) -> None:
        script, listener = self._viterbi.script, self._viterbi.listener
        symbols = np.array([[BLANK, *(script.tokens[place : place + 1] or [BLANK])] for place in self._positions])
        predictions = _predictions(script, self._positions, listener)
        arcs = listener.arcs(heard.frames, predictions, symbols, heard.rivals).clip(min=WORST_ARC)
        # After a gap or a cut, the model starts afresh or remembers the text, whichever fits.
        first_symbols = np.array([[BLANK, BLANK, *symbols[:, 1]]])
        fresh = listener.arcs(heard.frames, listener.predict([]), first_symbols, heard.rivals).clip(min=WORST_ARC)
        of_tokens = slice(2, 2 + len(symbols))
        self._log_probs = arcs[1], np.maximum(arcs[1], fresh[of_tokens, 0])
        per_frame = HEARD_REWARD * np.diff(self._heard_before) - heard.scores
        self._moves = Moves.of(arcs, per_frame, listener.topology)
        self._idle, _ = Moves.of(np.delete(fresh, of_tokens, axis=0), per_frame, listener.topology).wait_from_start(0)

    def _follow_text(self, row: int) -> None:
        before, waited = row - 1, self._viterbi.following.get(self._positions[row - 1])
        leaving = {
            _FROM_TEXT: self._best[before],
            _FROM_GAP: self._gap[before] - self._edge(before) - self._away,
            _FROM_LAST_SEGMENT: self._idle + (waited.score if waited else -np.inf),
        }
        arcs = {source: self._log_probs[source != _FROM_TEXT][before] + TEXT_REWARD for source in leaving}
        emitted = (self._moves.emit(before, leaving[source], arcs[source]) for source in leaving)
        options, frames = map(np.array, zip(*emitted, strict=True))
        self._source[row] = options.argmax(axis=0)
        self._emitted[row] = frames[self._source[row], self._moments]
        self._best[row], self._arrival[row] = self._moves.wait(row, options.max(axis=0))

    def _extend_gap(self, row: int) -> None:
        entered, moments = running_best(self._best[row] - self._edge(row) - self._away)
        gap, entry = np.full_like(entered, self._viterbi.gap_before(self._positions[row]).score), np.array(-1)
        for scores, cells in [(self._gap[row - 1], self._gap_entry[row - 1]), (entered, row * len(gap) + moments)]:
            gap, entry = np.maximum(gap, scores), np.where(scores > gap, cells, entry)
        self._gap[row], self._gap_entry[row] = gap, entry

    def _edge(self, row: int) -> float:
        script, position = self._viterbi.script, self._positions[row]
        if position in script.sentence_starts:
            return GAP_EDGE
        return GAP_EDGE + INSIDE_SENTENCE if position in script.words else np.inf

    def _trace(self, row: int, end: int) -> Run:
        """The run that has come to `row` at the moment `end`."""
        moment, source, frames, log_probs = end, _FROM_TEXT, [], []
        scores = []  # the path's after each token, less the reward for heard tokens
        durations: tuple[int, ...] = ()
        while source == _FROM_TEXT:
            scores.append(self._best[row, moment] - HEARD_REWARD * self._heard_before[moment])
            arrival = int(self._arrival[row, moment])
            row, moment, source = row - 1, int(self._emitted[row, arrival]), int(self._source[row, arrival])
            if self._viterbi.listener.topology.durations:
                durations = arrival - moment, *durations
            frames.append(moment)
            log_probs.append(float(self._log_probs[source != _FROM_TEXT][row, moment]))
        position = self._positions[row]
        if source == _FROM_LAST_SEGMENT:
            begin, (_, score, previous) = 0, self._viterbi.following[position]
        else:
            begin, score = moment, self._gap[row, moment] - self._edge(row) - self._away[moment]
            cell = int(self._gap_entry[row, moment])
            previous = (
                self._viterbi.gap_before(position).last if cell < 0 else self._trace(*divmod(cell, self._frames + 1))
            )
        misfits = TEXT_REWARD - np.diff([score - HEARD_REWARD * self._heard_before[begin], *scores[::-1]])
        tokens = self._viterbi.script.tokens[position : position + len(frames)]
        emitted = Hypothesis(tokens, frames[::-1], log_probs[::-1], durations)
        return Run(self._segment, position, emitted, begin, end, misfits.tolist(), previous)


def _predictions(script: Script, positions: list[int], listener: Listener) -> torch.Tensor:
    """For each position, what follows the tokens since the last restart before it."""
    known, restarts, parts = set(positions), script.restarts or script.sentence_starts, []
    firsts = [row for row, at in enumerate(positions) if at - 1 not in known or at - 1 in restarts]
    for row, stop in pairwise([*firsts, len(positions)]):  # neighbours are read in one pass
        first, last = positions[row], positions[stop - 1]
        earliest = max(first - listener.memory, 0)
        begin = max([earliest, *restarts.intersection(range(earliest, first))])
        parts.append(listener.predict(script.tokens[begin:last])[first - begin :])
    return torch.cat(parts)
