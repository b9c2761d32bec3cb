"""Word and character error rates, with bootstrap confidence intervals."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import kaldialign
import numpy as np

CONFIDENCE = 95  # percent
_RESAMPLES = 2000


@dataclass(frozen=True)
class Result:
    """One utterance. `failure` says why it could not be decoded, in which case the hypothesis is empty."""

    cut_id: str
    reference: str
    hypothesis: str
    failure: str | None = None


@dataclass(frozen=True)
class Score:
    """Rates are in percent. The tuples have one entry per utterance, sorted by cut id."""

    results: tuple[Result, ...]
    word_errors: tuple[int, ...]
    word_counts: tuple[int, ...]
    char_errors: tuple[int, ...]
    char_counts: tuple[int, ...]

    @property
    def cut_ids(self) -> tuple[str, ...]:
        return tuple(result.cut_id for result in self.results)

    @property
    def failures(self) -> dict[str, str]:
        return {result.cut_id: result.failure for result in self.results if result.failure}

    @property
    def wer(self) -> float:
        return error_rate(sum(self.word_errors), sum(self.word_counts))

    @property
    def cer(self) -> float:
        return error_rate(sum(self.char_errors), sum(self.char_counts))

    @cached_property
    def wer_interval(self) -> tuple[float, float]:
        return bootstrap_interval(self.word_errors, self.word_counts)

    @cached_property
    def cer_interval(self) -> tuple[float, float]:
        return bootstrap_interval(self.char_errors, self.char_counts)

    def __str__(self) -> str:
        wer = "WER {:.2f}% [{:.2f}, {:.2f}]".format(self.wer, *self.wer_interval)
        cer = "CER {:.2f}% [{:.2f}, {:.2f}]".format(self.cer, *self.cer_interval)
        failed = f", {len(self.failures)} not decoded" if self.failures else ""
        sizes = f"{len(self.results)} utterances, {sum(self.word_counts)} words"
        return f"{wer}, {cer} ({CONFIDENCE}% intervals; {sizes}{failed})"


def score_results(results: Iterable[Result]) -> Score:
    """Characters are counted without spaces, so a compound written as two words costs no character error."""
    ordered = tuple(sorted(results, key=lambda result: result.cut_id))
    words = [(result.reference.split(), result.hypothesis.split()) for result in ordered]
    chars = [(list("".join(reference)), list("".join(hypothesis))) for reference, hypothesis in words]
    return Score(
        results=ordered,
        word_errors=tuple(_edit_distance(*pair) for pair in words),
        word_counts=tuple(len(reference) for reference, _ in words),
        char_errors=tuple(_edit_distance(*pair) for pair in chars),
        char_counts=tuple(len(reference) for reference, _ in chars),
    )


def error_rate(errors: int, count: int) -> float:
    """Percent. Against references that are all empty, each insertion counts as 100%."""
    return 100 * errors / max(count, 1)


def bootstrap_interval(errors: Sequence[int], counts: Sequence[int]) -> tuple[float, float]:
    """The percentile interval of the pooled rate when utterances are drawn with replacement. It is seeded."""
    if not errors:
        return 0.0, 0.0
    table = np.array([errors, counts])
    generator = np.random.default_rng(0)
    draws = (generator.integers(len(errors), size=len(errors)) for _ in range(_RESAMPLES))
    rates = [error_rate(*table.take(drawn, axis=1).sum(axis=1)) for drawn in draws]
    low, high = np.percentile(rates, [50 - CONFIDENCE / 2, 50 + CONFIDENCE / 2])
    return float(low), float(high)


def _edit_distance(reference: list[str], hypothesis: list[str]) -> int:
    if not reference:  # kaldialign divides by the reference's length
        return len(hypothesis)
    return kaldialign.edit_distance(reference, hypothesis)["total"]
