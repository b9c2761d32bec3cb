"""Utterances whose transcripts do not fit their audio, by a model's probability for them."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from rapidfuzz.distance import Indel, Levenshtein
from torch import Tensor

from icefall_stable.checkpoint.averaging import CheckpointChoice, ModelName, epoch_checkpoints
from icefall_stable.checkpoint.trained import TrainedModel, open_model
from icefall_stable.common.keys import among
from icefall_stable.data.fingerprint import unprepared_marks
from icefall_stable.data.loading.batch import Batch, track_batches
from icefall_stable.data.loading.unprepared import source_batches
from icefall_stable.data.preparation.check import CheckConfig, CheckResult, check_data
from icefall_stable.data.preparation.examine import Examination
from icefall_stable.data.records import Problem
from icefall_stable.data.sources.source import SourceConfig
from icefall_stable.decoding.align.lattice import Encode, Heard, Listener, text_symbols
from icefall_stable.decoding.align.styled import styled_tokens
from icefall_stable.decoding.recognizer import NOT_FINITE
from icefall_stable.decoding.scorers.spelling import Speller
from icefall_stable.decoding.search.weights import ruled_out
from icefall_stable.decoding.transcribe.recordings import POOL_SECONDS
from icefall_stable.errors import UserError
from icefall_stable.losses import ctc_loss, mutual_information_recursion, tdt_loss
from icefall_stable.options import Options, option
from icefall_stable.text.normalization import split_words, uncertain_parts, without_style

logger = logging.getLogger(__name__)

MISMATCH, NOT_COMPARED = "transcript_mismatch", "not-compared"

_RUNS_FILE = re.compile(r"(?:epoch|checkpoint|best)-.*\.pt")
_LONGEST_SECONDS = 60
_LEAST_THRESHOLD = 2.5
# Longer training shrinks the misfits of what it saw, so their least threshold follows the upper quartile.
_LEARNT_FACTOR, _LEARNT_LIMITS = 8.0, (0.2, 0.85)
_FENCE = 2.0  # interquartile ranges above the upper quartile
_FEWEST_FOR_QUARTILES = 20
_MOSTLY_WRONG = 0.75  # above this share, the rest say too little about the model
_LACKING_WORDS, _LACKING_LETTERS = 3, 6
_GUESSED = "how the text is spoken would be a guess"
_CANNOT_SPELL = "the model cannot spell the text; check --language, or give a model of this language"


@dataclass(frozen=True)
class MismatchConfig(Options):
    """Wrong labels."""

    max_misfit: float | None = option(None, "report a higher misfit (default: by the model and the data)", minimum=0)


class Fit(NamedTuple):
    """`misfit` is the transcript's loss over the root of its number of tokens."""

    id: str
    misfit: float
    text: str
    heard: str

    def __str__(self) -> str:
        return f'misfit {self.misfit:.2f}; written "{self.text}"; heard "{self.heard}"'

    @property
    def is_heard_as_written(self) -> bool:
        return _letters(self.text) == _letters(self.heard)

    @property
    def lacks_words(self) -> bool:
        """Whether several more were heard in one place. A model seldom invents them, but skips them at little loss."""
        written, heard = (split_words(without_style(text)) for text in (self.text, self.heard))
        if re.search(r"\d", self.text) and re.findall(r"\d+", self.text) != re.findall(r"\d+", self.heard):
            return False  # a number may be heard as many words
        first = first_heard = 0
        for same in Levenshtein.editops(written, heard).as_matching_blocks():
            own, other = written[first : same.a], heard[first_heard : same.b]
            if len(other) - len(own) >= _LACKING_WORDS and len("".join(other)) - len("".join(own)) >= _LACKING_LETTERS:
                return True
            if same.size > 1 or len(other) <= len(own):  # amid the lacking words, one may agree by chance
                first, first_heard = same.a + same.size, same.b + same.size
        return False


class Verdict(NamedTuple):
    fits: list[Fit]
    suspects: list[Fit]  # the worst first
    not_compared: list[Problem]


def check_with_model(source: Path, config: CheckConfig, model: ModelName, max_misfit: float | None) -> CheckResult:
    """`check_data`, and then the mismatches among the utterances that it finds usable."""
    mismatches = find_mismatches(source, config.source, model, max_misfit)
    result = check_data(source, config)
    unusable = {problem.id for problem in result.problems if problem.unusable}
    result.problems.extend(problem for problem in mismatches if problem.id not in unusable)
    return result


def find_mismatches(
    source: Path, source_config: SourceConfig, model: ModelName, max_misfit: float | None = None
) -> list[Problem]:
    """The worst first, and then those that could not be compared."""
    language = None if source_config.language == "none" else source_config.language
    trained = open_model(choice := CheckpointChoice.of(model), language=language)
    keys: dict[str, tuple[int, ...]] = {}

    def note(found: Examination) -> None:
        if trained.training_data and found.features is not None:
            keys[found.utterance.id] = unprepared_marks(found)[0]

    judge, front_end = LabelJudge(trained, keys, choice), trained.model.encoder.front_end
    batches = source_batches(source, source_config, None, front_end, POOL_SECONDS, note)
    for batch in track_batches(batches, "Comparing transcripts", front_end, None):
        judge.add(batch)
    fits, suspects, others = judge.verdict(max_misfit)
    if others and not fits:
        raise UserError(f"The model can judge nothing in {source}. In {others[0].id}, {others[0].detail}.")
    return [Problem(fit.id, MISMATCH, str(fit), unusable=False) for fit in suspects] + others


class LabelJudge:
    """Early weights judge what the run was trained on, and its final model the rest.

    `keys` are those of each utterance's marks, which tell if it was trained on. They may grow with the batches.
    `encode` stands for the final model's encoder, where a caller has its outputs already.
    """

    def __init__(
        self,
        trained: TrainedModel,
        keys: dict[str, tuple[int, ...]],
        choice: CheckpointChoice,
        encode: Encode | None = None,
    ) -> None:
        self._trained, self._keys, self._span = trained, keys, early_span(choice)
        self._final, self._results = _Judge(trained, encode), list[Fit | Problem]()
        self._early: _Judge | None = None

    def add(self, batch: Batch) -> None:
        keys = {name: self._keys[name] for name in batch.cut_ids if self._span and name in self._keys}
        if (learnt := _trained_on(keys, self._trained)) and self._span:
            if self._early is None:
                self._early = _Judge(opened := open_model(self._span, language=self._trained.spoken))
                logger.info("What the model was trained on is judged by its weights of %s.", opened.name)
            self._results += self._early.fits(batch, learnt)
        self._results += (_not_compared(cut.cut_id, cut.detail) for cut in batch.rejected)
        self._results += self._final.fits(batch, set(batch.cut_ids) - learnt)

    def verdict(self, max_misfit: float | None = None) -> Verdict:
        fits = [fit for fit in self._results if isinstance(fit, Fit)]
        suspects = _over_limit(fits, _trained_on(self._keys, self._trained), max_misfit)
        problems = [problem for problem in self._results if isinstance(problem, Problem)]
        return Verdict(fits, sorted(suspects, key=lambda fit: -fit.misfit), problems)


def early_span(choice: CheckpointChoice) -> CheckpointChoice | None:
    """The run's second quarter, where it has enough epochs. Wrong labels are learnt later, and unsteadily at first."""
    if isinstance(choice.checkpoint, Path) and _RUNS_FILE.fullmatch(choice.checkpoint.name):
        choice = replace(choice, checkpoint=None, exp_dir=choice.checkpoint.parent)
    epochs = [] if choice.checkpoint or choice.names_span else list(epoch_checkpoints(choice.exp_dir))
    middle = max(epochs, default=0) // 2
    starts = [epoch for epoch in epochs if middle // 2 <= epoch < middle]
    return replace(choice, epoch=middle, avg=middle - starts[0]) if starts and middle in epochs else None


def _trained_on(keys: dict[str, tuple[int, ...]], trained: TrainedModel) -> set[str]:
    if not (trained.training_data and keys):
        return set()
    known = among(np.array(list(keys.values())), trained.training_data.all_keys)
    return {name for name, own in zip(keys, known, strict=True) if own.any()}


def _over_limit(fits: list[Fit], trained_on: set[str], max_misfit: float | None) -> Iterator[Fit]:
    """A model fits what it was trained on far better, wrong labels too, so that has a limit of its own."""
    for learnt, which in ((True, "that it was trained on"), (False, "that it has no record of training on")):
        if own := [fit for fit in fits if (fit.id in trained_on) == learnt]:
            wrong = share_of_wrong_labels(own)
            limit = threshold([fit.misfit for fit in own], learnt, wrong) if max_misfit is None else max_misfit
            bad = [
                fit
                for fit in own
                if (fit.misfit > limit and not (limit and fit.is_heard_as_written))
                or (max_misfit is None and fit.lacks_words)
            ]
            if wrong > _MOSTLY_WRONG:
                logger.warning(
                    "Most texts %s fit their audio no better than other rows' do. They may be shifted by a row or "
                    "sorted otherwise, or the model does not know this speech.",
                    which,
                )
            found = f"a misfit over {limit:.2f}" + ", or words that the text lacks," * (max_misfit is None)
            logger.info("The model finds %s in %d of %d utterances %s.", found, len(bad), len(own), which)
            yield from bad


def share_of_wrong_labels(fits: Sequence[Fit]) -> float:
    """What was heard is nearer to a right label than to another row's, and to a wrong one only half of the time.

    This needs no misfit of a right label to go by, so it holds even when there is none.
    """
    if len(fits) < _FEWEST_FOR_QUARTILES:
        return 0.0
    texts, farther = [_letters(fit.text) for fit in fits], []
    for text, fit, other in zip(
        texts, fits, np.random.default_rng(0).integers(len(fits), size=(len(fits), 8)), strict=True
    ):
        own = Indel.normalized_distance(heard := _letters(fit.heard), text)
        rivals = (Indel.normalized_distance(heard, texts[number]) for number in other if texts[number] != text)
        farther += [(own > rival) + (own == rival) / 2 for rival in rivals if heard]
    return min(1.0, 2 * float(np.mean(farther))) if farther else 0.0


def _letters(text: str) -> str:
    return without_style(text).replace(" ", "")


def threshold(misfits: Sequence[float], learnt: bool = False, wrong: float = 0.0) -> float:
    """The right labels, which are the best but for the share `wrong`, show how much misfit is the model's own."""
    right = sorted(misfits)[: round((1 - wrong) * len(misfits))] if wrong <= _MOSTLY_WRONG else []
    finite = [misfit for misfit in right if misfit < math.inf]
    if len(finite) < _FEWEST_FOR_QUARTILES:
        return _LEARNT_LIMITS[1] if learnt else _LEAST_THRESHOLD
    lower, upper = np.percentile(finite, [25, 75])
    least = np.clip(_LEARNT_FACTOR * upper, *_LEARNT_LIMITS) if learnt else _LEAST_THRESHOLD
    return float(max(least, upper + _FENCE * (upper - lower)))


class _Judge:
    def __init__(self, trained: TrainedModel, encode: Encode | None = None) -> None:
        spoken = trained.spoken if trained.tokenizer.is_published else None
        self._speller = Speller(trained.tokenizer, trained.language or spoken)
        self._listener = Listener(trained.model, ruled_out(self._speller, trained.model.config, spoken), encode)

    def fits(self, batch: Batch, names: set[str]) -> Iterator[Fit | Problem]:
        """Of those utterances of the batch that have one of the `names`."""
        recognizer, tokenizer, waiting = self._listener.recognizer, self._speller.tokenizer, []
        longest = _LONGEST_SECONDS * recognizer.front_end.frames_per_second
        for name, written, features in batch.utterances():
            if name not in names:
                continue
            if tokenizer.unk_id in tokenizer.encode(text := self._speller.normalize(written)):
                yield _not_compared(name, _CANNOT_SPELL)
            elif not self._speller.has_own_style and uncertain_parts(written, self._speller.language):
                yield _not_compared(name, _GUESSED)
            elif len(features) > longest or not recognizer.num_frames(len(features)):
                yield _not_compared(name, f"the audio is too short for the model, or over {_LONGEST_SECONDS} s")
            else:
                waiting.append((name, text, features))
        for index, heard in self._listener.hear([features for *_, features in waiting]):
            name, text, _ = waiting[index]
            if heard is None:
                yield _not_compared(name, NOT_FINITE)
            else:
                tokens = styled_tokens(text, heard.hypothesis.tokens, self._speller)
                misfit = _mean_loss(self._listener, heard, tokens) / math.sqrt(max(len(tokens), 1))
                yield Fit(name, misfit, text, tokenizer.decode(heard.hypothesis.tokens))


def _not_compared(name: str, reason: str) -> Problem:
    return Problem(name, NOT_COMPARED, reason, unusable=False)


@torch.no_grad()
def _mean_loss(listener: Listener, heard: Heard, tokens: list[int]) -> float:
    """Of the transducer and the CTC head. The head has no decoder to help it learn a wrong label by heart."""
    loss, head = text_loss(listener, heard.frames, tokens), listener.recognizer.model.ctc_output
    if head is None:
        return loss
    log_probs = head(heard.encoder_out).float().log_softmax(-1).cpu()
    targets = torch.tensor([tokens], dtype=torch.int64)
    second = float(ctc_loss(log_probs[:, None], targets, [len(log_probs)], [len(tokens)], reduction="sum"))
    return (loss + second) / 2 if second < math.inf else loss  # CTC needs more frames than the transducer


def text_loss(listener: Listener, frames: Tensor, tokens: list[int]) -> float:
    """-log P(tokens), summed over all alignments with no pruning. It is infinite if there is none."""
    blanks, emitted, *jumps = torch.from_numpy(listener.arcs(frames, listener.predict(tokens), text_symbols(tokens)))
    if jumps:  # as logits of three symbols: blank, the text's next token, and all others
        emitted[-1] = -1e4
        others = (1 - blanks.exp() - emitted.exp()).clamp(min=1e-30).log()
        symbols, durations = (torch.stack(each).permute(2, 1, 0)[None] for each in ([blanks, emitted, others], jumps))
        targets, sizes = torch.ones(1, len(tokens)).long(), (torch.tensor([len(frames)]), torch.tensor([len(tokens)]))
        return float(tdt_loss(symbols, durations, targets, *sizes, 0, listener.topology.durations))
    emitted = torch.nn.functional.pad(emitted[:-1], (0, 1 - listener.topology.token_frames), value=-math.inf)
    return -float(mutual_information_recursion(emitted[None], blanks[None].contiguous()))
