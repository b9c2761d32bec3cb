"""Each utterance with its differences marked, and what they add up to."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from icefall_stable.data.prepared import CutList
from icefall_stable.decoding.scoring.rates import Result, Score
from icefall_stable.decoding.scoring.reports import Pair, align_words
from icefall_stable.review.page import without_folders
from icefall_stable.text.normalization import split_words

_MOST_CONFUSIONS = 30

Piece = tuple[str, str]  # text, and its kind of error or ""


@dataclass
class Row:
    """`errors` and `count` are of words, or of characters in a script without spaces."""

    id: str
    split: str
    speaker: str
    label: str  # as its source has it, which is what a person edits
    errors: int
    count: int
    failure: str | None
    reference: list[Piece]
    hypothesis: list[Piece]
    pairs: list[Pair]  # the errors, with "" for a missing side
    other: dict[str, Any] | None = None  # the errors and the hypothesis of the model that is compared
    misfit: float | None = None
    suspect: bool = False
    not_judged: str | None = None
    clip: str | None = None  # base64 of an MP3 file
    no_clip: str | None = None  # why its audio could not be added
    place: tuple[CutList, int] | None = field(default=None, repr=False)

    @property
    def badness(self) -> tuple[float, ...]:
        """Sorts the worst first. An utterance that the other model gets wrong is of interest too."""
        errors = max(self.errors, self.other["errors"] if self.other else 0)
        return -errors, -self.errors / max(self.count, 1), -(self.misfit or 0)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "place" and value is not None}
        fields |= {name: without_folders(fields[name]) for name in fields.keys() & {"failure", "not_judged", "no_clip"}}
        if self.misfit is not None:  # JSON has no infinity, which is that of a text too long for its audio
            fields["misfit"] = round(self.misfit, 2) if math.isfinite(self.misfit) else "Infinity"
        return fields


def rows_of(split: str, score: Score, other: Score | None) -> list[Row]:
    """`other` is a score of the same utterances."""
    by_characters, rows = score.counts_characters, []
    errors, counts = _tallies(score, by_characters)
    for number, result in enumerate(score.results):
        speaker = score.speakers[number] if score.speakers else ""
        facts = result.cut_id, split, speaker, result.reference, errors[number], counts[number], result.failure
        rows.append(Row(*facts, *_differences(result, by_characters)))
    if other:
        for row, result, wrong in zip(rows, other.results, _tallies(other, by_characters)[0], strict=True):
            row.other = {"errors": wrong, "hypothesis": _differences(result, by_characters)[1]}
    return rows


def confusions(rows: Iterable[Row]) -> list[tuple[str, str, int]]:
    """The commonest. What was not decoded at all confuses nothing."""
    counts = Counter(pair for row in rows if not row.failure for pair in row.pairs)
    return [(*pair, count) for pair, count in counts.most_common(_MOST_CONFUSIONS)]


def speaker_rates(score: Score, other: Score | None) -> list[dict[str, Any]]:
    """The worst first."""
    measure, others = score.headline[0].lower(), other.by_speaker() if other else {}
    rates: list[dict[str, Any]] = [
        {"name": name, "utterances": len(own.results), "rate": getattr(own, measure)}
        | ({"other": getattr(others[name], measure)} if name in others else {})
        for name, own in score.by_speaker().items()
    ]
    return sorted(rates, key=lambda one: -one["rate"])


def _tallies(score: Score, by_characters: bool) -> tuple[Sequence[int], Sequence[int]]:
    return (score.char_errors, score.char_counts) if by_characters else (score.word_errors, score.word_counts)


def _differences(result: Result, by_characters: bool) -> tuple[list[Piece], list[Piece], list[Pair]]:
    units = split_words if by_characters else str.split
    pairs = [(a.strip(), b.strip()) for a, b in align_words(units(result.reference), units(result.hypothesis))]
    kinds = ["" if a == b else "substitution" if a and b else "deletion" if a else "insertion" for a, b in pairs]
    said, heard = ([(pair[side], kind) for pair, kind in zip(pairs, kinds, strict=True)] for side in (0, 1))
    return _pieces(result.reference, said), _pieces(result.hypothesis, heard), [(a, b) for a, b in pairs if a != b]


def _pieces(text: str, units: Iterable[Piece]) -> list[Piece]:
    """They join to `text`, with its own spaces. Correct stretches are one piece."""
    pieces, reached = [], 0
    for unit, kind in units:
        if unit:
            start = text.index(unit, reached)
            pieces += [(text[reached:start], ""), (unit, kind)]
            reached = start + len(unit)
    runs = groupby((piece for piece in pieces if piece[0]), key=lambda piece: piece[1])
    return [("".join(part for part, _ in run), kind) for kind, run in runs]
