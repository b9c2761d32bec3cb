"""Choosing the model that a run hands back: the one it started from, its averaged weights or its best epoch.

They come in that order of trust. The best of many epochs is partly the luckiest, so a later candidate replaces an
earlier one only if its gain on the dev sets is more than their noise explains.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain, dropwhile
from statistics import fmean

from icefall_stable.checkpoint.averaging import CheckpointChoice, averaged_weights, epoch_checkpoints, has_checkpoints
from icefall_stable.checkpoint.outcome import (
    AVERAGE,
    EPOCH,
    OUTCOME_NAME,
    START,
    START_NAME,
    Candidate,
    Change,
    Outcome,
    PublishedStart,
    write_outcome,
)
from icefall_stable.checkpoint.trained import open_any
from icefall_stable.checkpoint.typed import Checkpoint, State, Weights
from icefall_stable.common.console import printable
from icefall_stable.decoding.scoring.rates import Score, compare_errors
from icefall_stable.errors import UserError
from icefall_stable.model.published import WhisperText
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.normalization import uncased
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.training.context import RunContext
from icefall_stable.training.evaluation import Evaluator
from icefall_stable.training.state.copies import on_cpu
from icefall_stable.training.state.progress import LEARNING_BELOW, Position
from icefall_stable.training.state.start import StartingModel

logger = logging.getLogger(__name__)

_SIGNIFICANT = 0.05
_ONE_STANDARD_ERROR = 0.32  # the chance that decides between two trained candidates, where less is at stake
_FEWEST_FOR_A_TEST = 6  # no test over fewer utterances is significant, so their single errors are counted


@dataclass(frozen=True)
class Scored:
    """A candidate's errors and counts for each dev utterance, by "wer" and "cer". It holds no text."""

    kind: str
    name: str
    epoch: int | None
    by_characters: bool
    sets: dict[str, dict[str, float]]
    errors: dict[str, list[int]]
    counts: dict[str, list[int]]
    failed: Sequence[int] = ()  # the places of the utterances that could not be decoded

    @classmethod
    def of(cls, scores: Mapping[str, Score], kind: str, name: str, epoch: int | None = None) -> "Scored | None":
        if not scores:
            return None
        sets = {
            name: {"wer": one.wer, "cer": one.cer, "utterances": len(one.results), "words": sum(one.word_counts)}
            for name, one in scores.items()
        }
        errors, counts = (
            {
                measure: list(chain.from_iterable(getattr(one, f"{unit}_{what}") for one in scores.values()))
                for measure, unit in (("wer", "word"), ("cer", "char"))
            }
            for what in ("errors", "counts")
        )
        results = chain.from_iterable(one.results for one in scores.values())
        failed = [place for place, result in enumerate(results) if result.failure and result.reference]
        by_characters = any(one.counts_characters for one in scores.values())
        return cls(kind, name, epoch, by_characters, sets, errors, counts, failed)

    def rate(self, measure: str) -> float:
        return fmean(one[measure] for one in self.sets.values())

    def candidate(self, measure: str) -> Candidate:
        return Candidate(self.kind, self.name, self.rate(measure), self.sets, self.epoch)


def measure_for(*candidates: Scored) -> str:
    """Characters still tell models apart that get nearly every word wrong."""
    by_words = min(one.rate("wer") for one in candidates) < LEARNING_BELOW
    return "wer" if by_words and not any(one.by_characters for one in candidates) else "cer"


def change_between(first: Scored, second: Scored, measure: str, level: float = _SIGNIFICANT) -> Change:
    """An utterance that `first` could not decode, as when memory ran out or its file was away, is no gain."""
    before, after = first.errors[measure], list(second.errors[measure])
    for place in first.failed:
        after[place] = before[place]
    found = compare_errors(before, after, first.counts[measure])
    p_value = found.p_value
    if len(before) < _FEWEST_FOR_A_TEST and all(new < old for old, new in zip(before, after, strict=True)):
        p_value = _sign_test(sum(after), sum(before))
    return Change(second.kind, found.difference, found.interval, p_value, p_value < level)


def _sign_test(fewer: int, more: int) -> float:
    """The chance that two equal models share their errors so unevenly."""
    return min(1.0, 2 * sum(math.comb(fewer + more, count) for count in range(fewer + 1)) / 2 ** (fewer + more))


def decide(start: Scored | None, trained: list[Scored], measure: str) -> tuple[Scored, Change | None]:
    """The winner, and how the better of the `trained`, which come in the order of trust, differs from the start."""

    def gains(first: Scored, second: Scored, level: float) -> bool:
        if second.rate(measure) >= first.rate(measure):
            return False
        change = change_between(first, second, measure, level)
        return change.significant and change.difference < 0

    finalists = [one for one in trained if start and gains(start, one, _SIGNIFICANT)]
    field = finalists or trained or ([start] if start else [])
    best = field[-1] if gains(field[0], field[-1], _ONE_STANDARD_ERROR) else field[0]
    if start is None or best is start:
        return best, None
    return best if finalists else start, change_between(start, best, measure)


class Chooser:
    """Keeps the candidates' dev errors, and the run's outcome in its folder. All ranks call it together."""

    def __init__(self, context: RunContext, evaluator: Evaluator, model: Transducer, position: Position) -> None:
        self.config, self.ranks, self.journal, self.device = (
            context.config,
            context.ranks,
            context.journal,
            context.device,
        )
        self.evaluator, self.model, self.position = evaluator, model, position
        self.given: StartingModel | None = None
        self.scored: dict[str, Scored] = {}  # "start", and the "best" and the "last" epoch
        self.outcome: Outcome | None = None
        self.averaged_files: list[str] = []

    @property
    def start(self) -> Scored | None:
        return self.scored.get("start")

    def score_start(self, tokenizer: Tokenizer) -> Scored | None:
        """Before the first step, or again once the dev sets have changed. `keep_start` takes the result."""
        if self.given is None or self.start or not self.evaluator.sets:
            return None
        if published := self.given.published:
            logger.info("Scoring %s as it comes on the dev sets.", published.name)
            return Scored.of(self._score_published(published, tokenizer), START, self.given.name)
        checkpoint = self.given.checkpoint or self.ranks.from_leader(self._read_start)
        if checkpoint is None or checkpoint.tokenizer is None:
            return None
        logger.info("Scoring the starting model on the dev sets.")
        model = self.ranks.on_each(checkpoint.build_model).to(self.device)
        return Scored.of(self.evaluator.score(model, Tokenizer(checkpoint.tokenizer)), START, self.given.name)

    def keep_start(self, start: Scored | None) -> None:
        if start:
            self.scored["start"] = start
            for name, one in start.sets.items():
                logger.info("Before training, %s: WER %.2f%%, CER %.2f%%", name, one["wer"], one["cer"])
            if start.failed:
                notice = "The starting model could not decode %d dev utterance(s), so no gain on those will count."
                logger.warning(notice, len(start.failed))

    def note_epoch(self, epoch: int, scores: Mapping[str, Score]) -> None:
        if scored := Scored.of(scores, EPOCH, f"epoch-{epoch}", epoch):
            best = self.scored.get("best", scored)
            measure = measure_for(best, scored)
            self.scored |= {"last": scored, "best": min(best, scored, key=lambda one: one.rate(measure))}

    def reason_to_stop(self, finished_epochs: int) -> str | None:
        """A run that has not overtaken its start, and is not getting better either, is not worth the wait."""
        start, best, last = self.start, self.scored.get("best"), self.scored.get("last")
        if not (self.given and start and best and last and best.epoch):
            return None
        measure = measure_for(start, best)
        patience = self.config.early_stop_patience or max(2, self.config.num_epochs // 3)
        # A run with new layers, or one that has been ahead, if only by luck, gets its time from its best epoch on.
        has_never_led = self.given.is_trained_on and best.rate(measure) >= start.rate(measure)
        if finished_epochs - (0 if has_never_led else best.epoch) < patience or best.epoch == finished_epochs:
            return None
        is_ahead = last.rate(measure) < start.rate(measure) or decide(start, [best], measure)[0] is best
        if is_ahead or start.rate(measure) >= LEARNING_BELOW:
            return None
        return (
            f"none of {finished_epochs} epochs has clearly improved on the starting model's dev {measure.upper()} of "
            f"{start.rate(measure):.2f}%. Check the labels with `check-data --checkpoint`, or try a lower "
            "--initial-lr in a new --exp-dir; a higher --early-stop-patience trains on"
        )

    def score_average(self, tokenizer: Tokenizer) -> Scored | None:
        """Of the weights that `decode` averages, once the last checkpoint is written."""
        found = self.ranks.from_leader(self._read_average) if self.evaluator.sets else None
        if found is None:
            return None
        (name, weights, self.averaged_files), last = found, self.scored.get("last")
        is_scored = last and self.position.batch == 0 and last.epoch == self.position.epoch - 1
        if last and is_scored and all(one.cpu().equal(weights[key]) for key, one in self.model.state_dict().items()):
            return replace(last, kind=AVERAGE, name=name, epoch=None)
        with _holding(self.model, weights):
            return Scored.of(self.evaluator.score(self.model, tokenizer), AVERAGE, name)

    def choose(self, average: Scored | None = None) -> None:
        """Without the `average` the run has not finished, and only what has been scored can replace the start."""
        start, best, last = self.start, self.scored.get("best"), self.scored.get("last")
        # With no start to protect, the last epoch stands for the average, which is what such a run is decoded with.
        stand_in = replace(last, kind=AVERAGE) if last and not (average or start) else None
        trained = [one for one in (average or stand_in, best) if one]
        listed = [one for one in (start, average, best) if one]
        if listed:
            measure = measure_for(*listed)
            winner, change = decide(start, trained, measure)
            facts = [one.candidate(measure) for one in listed], change, self.given.published if self.given else None
            self.outcome = Outcome(winner.kind, average is not None, self.position.step, measure.upper(), *facts)
            if start and average:
                next_best = decide(start, [best] if best else [], measure)[0].kind
                self.outcome = replace(self.outcome, averaged_files=self.averaged_files, next_best=next_best)
        self.write()

    def write(self) -> None:
        """A record that cannot be renewed still names a model that is no worse than the start."""
        if not self.ranks.is_leader:
            return
        folder = self.journal.exp_dir
        try:
            if self.given and self.given.checkpoint and not (folder / START_NAME).exists():
                self.given.checkpoint.write(folder / START_NAME)
            if self.outcome:
                write_outcome(folder, self.outcome)
            else:
                (folder / OUTCOME_NAME).unlink(missing_ok=True)
        except OSError as error:
            if not (folder / OUTCOME_NAME).exists() and self.start and self.position.step == 0:
                raise UserError(f"{error.filename} cannot be written ({error.strerror}). Free some space.") from None
            logger.warning("%s could not be written (%s).", error.filename, error.strerror)

    def report(self) -> None:
        for line in self.outcome.lines() if self.outcome else ():
            logger.log(logging.WARNING if line.startswith("Training has gained") else logging.INFO, "%s", line)
        if self.outcome and self.outcome.finished and self.outcome.measure == "CER":
            lowest = min(one.rate for one in self.outcome.candidates)
            if lowest >= LEARNING_BELOW:
                logger.warning("The model does not recognise this speech yet. It needs more speech or more epochs.")
        self.warn_if_unchecked()

    def warn_if_unchecked(self) -> None:
        if self.given and not self.start:
            remedy = "Compare the two with `decode`" + ", or prepare with --dev-source" * (not self.evaluator.sets)
            logger.warning(
                "No dev set compares this run with %s, so the model that it hands back may be worse. %s.",
                *(printable(self.given.name), remedy),
            )

    def save(self, checkpoint: Checkpoint) -> None:
        given: State | None = self.given and asdict(replace(self.given, checkpoint=None))  # type: ignore[assignment]
        checkpoint.candidates = {"given": given, "scored": {role: asdict(one) for role, one in self.scored.items()}}

    def restore(self, checkpoint: Checkpoint) -> None:
        if given := checkpoint.candidates.get("given"):
            self.given = StartingModel(
                **given | {"published": given["published"] and PublishedStart(**given["published"])}
            )
        if self.given and self.given.published and (origin := self.model.config.origin):  # its folder may have moved
            self.given = replace(self.given, published=replace(self.given.published, name=origin[0]))
        if checkpoint.dev_sets == self.evaluator.digests:
            self.scored = {role: Scored(**one) for role, one in checkpoint.candidates.get("scored", {}).items()}

    def _score_published(self, published: PublishedStart, tokenizer: Tokenizer) -> dict[str, Score]:
        # With a language that rules out the known tokens, new ones would be written before they were trained.
        has_no_new_tokens = self.model.config.published_tokens == tokenizer.vocab_size
        if published.is_trained_on and has_no_new_tokens and self.position.step == 0:
            return self.evaluator.score(self.model, tokenizer)
        try:
            opened = self.ranks.on_each(lambda: open_any(published.address, device=str(self.device)))
            if isinstance(opened, WhisperText):
                opened.set_language(uncased(published.language))
        except UserError as error:
            logger.warning("The run cannot be compared with %s as it comes. %s", published.name, error)
            return {}
        if isinstance(opened, WhisperText):
            return self.evaluator.score_texts(opened)
        opened.model.keep_language(published.spoken, published.own_letters)
        return self.evaluator.score(opened.model, opened.tokenizer)

    def _read_start(self) -> Checkpoint | None:
        if (path := self.config.exp_dir / START_NAME).is_file():
            return Checkpoint.read(path)
        logger.warning("%s is gone, so the run cannot be compared with its start on these dev sets.", path)
        return None

    def _read_average(self) -> tuple[str, Weights, list[str]] | None:
        """Its name, its weights, and the files that decide its span."""
        if not has_checkpoints(self.journal.exp_dir):
            return None
        try:
            found = averaged_weights(CheckpointChoice(self.journal.exp_dir))
        except UserError as error:
            logger.warning("The averaged weights cannot be scored. %s", error)
            return None
        epochs = epoch_checkpoints(self.journal.exp_dir).values()
        span = dropwhile(lambda path: path != found.sources[0], epochs)
        return found.name, found.weights, sorted({path.name for path in (*found.sources, *span)})


@contextmanager
def _holding(model: Transducer, weights: Weights) -> Iterator[None]:
    """Other weights for a while, which spares a second copy of the frozen ones."""
    own = on_cpu(model.state_dict())
    try:
        model.load_state_dict(weights)
        yield
    finally:
        model.load_state_dict(own)
