"""A run's `outcome.json`: which model its folder hands back, and the dev error rates behind that choice."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from icefall_stable.common.console import printable
from icefall_stable.common.files import write_json
from icefall_stable.errors import UserError

OUTCOME_NAME = "outcome.json"
START_NAME = "start.pt"
BEST_WER_NAME = "best-valid-wer.pt"
FORMAT_VERSION = 1

START, AVERAGE, EPOCH = "start", "average", "epoch"


@dataclass(frozen=True)
class Candidate:
    """A model that was scored on the dev sets."""

    kind: str  # START, AVERAGE or EPOCH
    name: str
    rate: float  # in percent, the mean over the dev sets
    sets: dict[str, dict[str, float]]  # each dev set's wer, cer, utterances and words
    epoch: int | None = None

    def __str__(self) -> str:
        names = {START: "the starting model ({})", AVERAGE: "the averaged weights ({})", EPOCH: "{}"}
        return names[self.kind].format(printable(self.name))


@dataclass(frozen=True)
class Change:
    """From the start to the `trained` kind of candidate, in points, over the utterances of all dev sets."""

    trained: str
    difference: float
    interval: tuple[float, float]  # 95%
    p_value: float
    significant: bool


@dataclass(frozen=True)
class PublishedStart:
    """A starting model that is not in the run's folder."""

    name: str
    revision: str
    is_trained_on: bool  # whether the run began with all of it, and not with a new head
    language: str  # how the run's texts are normalised
    spoken: str = ""  # this and `own_letters` are as in a model's configuration
    own_letters: str = ""

    @property
    def address(self) -> str:
        """What opens exactly this model."""
        return self.name if Path(self.name).is_absolute() else f"{self.name}@{self.revision}"


@dataclass(frozen=True)
class Outcome:
    """Until a run has `finished`, the averaged weights have not been scored. They may be `chosen` all the same."""

    chosen: str
    finished: bool
    step: int
    measure: str  # WER, or CER where words say little
    candidates: list[Candidate]
    change: Change | None = None
    published: PublishedStart | None = None  # otherwise the start, if there is one, is START_NAME
    averaged_files: Sequence[str] = ()  # without all of these, the average is not the one that was scored
    next_best: str = AVERAGE  # what is then chosen

    def candidate(self, kind: str) -> Candidate | None:
        return next((one for one in self.candidates if one.kind == kind), None)

    def lines(self) -> list[str]:
        """What the run's last lines and `inspect` say."""
        start, chosen = self.candidate(START), self.candidate(self.chosen)
        if chosen is None:
            return []
        rates = ", ".join(f"{one.rate:.2f}% with {one}" for one in self.candidates)
        lines = [f"Dev {self.measure}{'' if self.finished else ' so far'}: {rates}."]
        if start and self.change and (after := self.candidate(self.change.trained)):
            lines.append(self._before_and_after(start, after, self.change))
        use = f"decode, transcribe and export use {chosen}"
        if chosen is not start:
            return [*lines, f"{use}."]
        count = sum(int(one["utterances"]) for one in chosen.sets.values())
        nothing = f"Training has gained nothing that {count} dev utterance{'s' * (count > 1)} can show"
        why = nothing if self.change else "No epoch has been scored yet"
        return [*lines, f"{why}, so {use}. --epoch or --avg gives the trained weights all the same."]

    def _before_and_after(self, start: Candidate, after: Candidate, change: Change) -> str:
        word = "gain" if change.difference < 0 else "loss"
        verdict = f"a significant {word}" if change.significant else "no significant difference"
        low, high = change.interval
        return (
            f"Dev {self.measure} before training {start.rate:.2f}%, after {after.rate:.2f}%: {verdict} "
            f"({change.difference:+.2f} points, 95% interval [{low:+.2f}, {high:+.2f}], p = {change.p_value:.2g})."
        )


def write_outcome(exp_dir: Path, outcome: Outcome) -> None:
    write_json(exp_dir / OUTCOME_NAME, {"format_version": FORMAT_VERSION, **asdict(outcome)})


def read_outcome(exp_dir: Path) -> Outcome | None:
    """None for a run without a dev set, and for those of icefall and of earlier releases."""
    path = Path(exp_dir) / OUTCOME_NAME
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{path} was written by a later release. Upgrade icefall_stable.")
        stored["candidates"] = [Candidate(**one) for one in stored["candidates"]]
        stored["change"] = stored["change"] and Change(**stored["change"])
        stored["published"] = stored["published"] and PublishedStart(**stored["published"])
        outcome = Outcome(**stored)
        if outcome.chosen != AVERAGE and not outcome.lines():
            raise ValueError("it chooses a model that it does not list")
        return outcome
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Run `train` there again to rewrite it, or choose weights with --epoch."
        ) from None
