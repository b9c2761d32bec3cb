"""The loss and the error rates on the dev sets. The rates show a useless model where the loss may not."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icefall_stable.data.fingerprint import split_digest
from icefall_stable.data.loading.batch import Batch, track_batches
from icefall_stable.data.loading.loader import eval_batches
from icefall_stable.data.prepared import PreparedData
from icefall_stable.decoding.decode import SplitDecoder
from icefall_stable.decoding.recognizer import Recognizer
from icefall_stable.decoding.scorers.fusion import Fusion
from icefall_stable.decoding.scoring.rates import Result, Score, score_results
from icefall_stable.decoding.scoring.readings import as_read
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.decoding.search.weights import own_language_fusion
from icefall_stable.errors import UserError
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.model.encoder import Encoder
from icefall_stable.model.published import WhisperText
from icefall_stable.model.speed import is_compiler_failure
from icefall_stable.model.transducer import Transducer
from icefall_stable.text.labels import Labels, is_plain
from icefall_stable.text.normalization import normalize_text, uncased
from icefall_stable.text.style import restyle, spoken
from icefall_stable.text.tokenizer import Tokenizer
from icefall_stable.training.config import TrainConfig, screen_for
from icefall_stable.training.context import RunContext
from icefall_stable.training.guard.incidents import Incident, blame
from icefall_stable.training.guard.triage import describe_error
from icefall_stable.training.step.metrics import Totals
from icefall_stable.training.step.objective import Examples, Objective, UtteranceLosses
from icefall_stable.training.step.passes import Passes, preserved_random_state
from icefall_stable.training.training_step import compiler_incidents

logger = logging.getLogger(__name__)

_LEFT_OUT = "drop-validation"


@dataclass(frozen=True)
class Evaluation:
    """Of all ranks' utterances. The incidents name those that the loss leaves out."""

    totals: Totals = field(default_factory=Totals)
    scores: dict[str, Score] = field(default_factory=dict)  # by dev set
    incidents: list[Incident] = field(default_factory=list)

    @property
    def error_rate(self) -> float:
        """The mean over the dev sets."""
        rates = [score.headline[1] for score in self.scores.values()]
        return sum(rates) / len(rates) if rates else math.inf


class Evaluator:
    """Scores any model, at any time, and changes nothing. All ranks call it together."""

    def __init__(self, context: RunContext, data: PreparedData, tokenizer: Tokenizer) -> None:
        self.config, self.ranks, self.device = context.config, context.ranks, context.device
        self.sets, self.tokenizer = data.sets("dev"), tokenizer
        self.digests = sorted(split_digest(*one) for one in self.sets.values())
        self._fusion = functools.lru_cache(maxsize=1)(own_language_fusion)
        for corpus, split in self.sets.values():
            corpus.cuts(split)  # this writes its index, for which the disk may be too full later

    def evaluate(self, model: Transducer, search: SearchConfig | None = None) -> Evaluation:
        """With the greedy search, unless `search` is another. After a stop signal it has only part of the sets."""
        return self._evaluate(model, self.tokenizer, search or SearchConfig(), with_loss=True)

    def score(self, model: Transducer, tokenizer: Tokenizer) -> dict[str, Score]:
        """Only the error rates, of a model that may have other tokens and write in another style."""
        return self._evaluate(model, tokenizer, SearchConfig(), with_loss=False).scores

    def _evaluate(self, model: Transducer, tokenizer: Tokenizer, search: SearchConfig, with_loss: bool) -> Evaluation:
        was_training, restyles = (
            model.training,
            tokenizer.is_published or tokenizer.to_bytes() != self.tokenizer.to_bytes(),
        )
        with torch.no_grad(), preserved_random_state(self.device):
            fusion = self._fusion(model.config, tokenizer) if model.config.spoken else None
            share = _Share(model, search, fusion, self.config, tokenizer, with_loss)
            results = {
                name: [
                    _as_words(result, data.language) if restyles else result
                    for batch in self._batches(model.encoder.front_end, data, split)
                    for result in share.add(batch, data)
                ]
                for name, (data, split) in self.sets.items()
            }
        model.train(was_training)
        mine = [replace(one, rank=self.ranks.rank) for one in share.incidents]
        totals, incidents = zip(*self.ranks.gather((share.totals, mine)), strict=True)
        return Evaluation(sum(totals, Totals()), self._scores(results), [one for part in incidents for one in part])

    def score_texts(self, model: WhisperText) -> dict[str, Score]:
        results: dict[str, list[Result]] = {name: [] for name in self.sets}
        for name, (data, split) in self.sets.items():
            with suppress(UserError):  # as in `decode`, it is told each set's language if it knows that
                model.set_language(None)
                model.set_language(uncased(data.language))
            for batch in self._batches(model.front_end, data, split):
                heard = model.texts([samples.flatten().numpy() for *_, samples in batch.utterances()])
                found = [Result(cut.cut_id, cut.text, "", cut.kind) for cut in batch.rejected]
                found += map(Result, batch.cut_ids, batch.texts, heard)
                results[name] += (_as_words(result, data.language) for result in found)
        return self._scores(results)

    def _scores(self, results: dict[str, list[Result]]) -> dict[str, Score]:
        parts = self.ranks.gather(results)
        scores = {name: score_results(result for part in parts for result in part[name]) for name in self.sets}
        for name in [name for name, score in scores.items() if not any(score.word_counts)]:
            if not self.ranks.watchdog.stop.number:
                logger.warning("%s has no words that can be read, so it gives no error rate.", name)
            del scores[name]
        return scores

    def _batches(self, front_end: FrontEnd, data: PreparedData, split: str) -> Iterator[Batch]:
        ranks, config = self.ranks, self.config.batches
        batches = eval_batches(data, split, front_end, config, rank=ranks.rank, world_size=ranks.world_size)
        seconds = float(np.nansum(data.cuts(split).durations())) / ranks.world_size
        for batch in track_batches(batches, f"Scoring {split}", front_end, seconds):
            ranks.watchdog.begin_step()
            if ranks.watchdog.stop.number:  # a scheduler's SIGKILL follows its SIGTERM too soon to wait for the last
                return
            yield batch


class _Share:
    """One rank's batches. The loss takes the encoder's outputs from the search. Nothing here stops the run."""

    def __init__(
        self,
        model: Transducer,
        search: SearchConfig,
        fusion: Fusion | None,
        config: TrainConfig,
        tokenizer: Tokenizer,
        with_loss: bool,
    ) -> None:
        self.tokenizer, self.with_loss, self.screen = tokenizer, with_loss, screen_for(model, config).lenient()
        self.recognizer = _KeepingRecognizer(model, search, config.batches.max_duration, fusion)
        self.objective = _ReusingObjective(model, config.loss, config.optim.precision)
        self.passes, self.totals = Passes(self.objective), Totals()
        self.incidents: list[Incident] = []

    def add(self, batch: Batch, data: PreparedData) -> list[Result]:
        self.recognizer.outputs, self.objective.encoded = {}, {}
        results = self._decode(batch, data.language)
        if not self.with_loss:
            return results
        if _decodes_as_it_trains(self.objective.model.encoder) and len(set(batch.cut_ids)) == len(batch):
            places = (_place(row[:length]) for row, length in zip(batch.features, batch.lengths, strict=True))
            self.objective.encoded = dict(zip(batch.cut_ids, map(self.recognizer.outputs.get, places), strict=True))
        if isinstance(self.tokenizer, Labels):  # as in training, the loss is that of labels in the model's style
            heard = {one.cut_id: one.hypothesis for one in results}
            pairs = zip(batch.texts, map(heard.__getitem__, batch.cut_ids), strict=True)
            batch = replace(
                batch, texts=[restyle(*pair, data.language) if is_plain(pair[0]) else pair[0] for pair in pairs]
            )
        self._add_loss(Examples.of(batch, self.tokenizer))
        self.incidents += compiler_incidents(self.passes)
        return results

    def _decode(self, batch: Batch, language: str) -> list[Result]:
        """The words of a batch that raises count as deletions."""
        try:
            return list(SplitDecoder(self.tokenizer, self.recognizer, language).results(batch))
        except Exception as error:
            if is_compiler_failure(error) and self.passes.give_up_compiling(error):
                return self._decode(batch, language)
            return [Result(*cut, "", describe_error(error)) for cut in zip(batch.cut_ids, batch.texts, strict=True)]

    def _add_loss(self, examples: Examples) -> None:
        examples, incidents = self.screen(examples)
        self.incidents += [replace(one, action=_LEFT_OUT) for one in incidents if one.action == "drop"]
        try:
            result = self.passes.run(examples, step=None, seed=0)
        except Exception as error:
            self.incidents.append(Incident("exception", _LEFT_OUT, describe_error(error), examples.cut_ids))
            return
        self.totals += result.totals
        for kind, failures in (("non-finite-loss", result.non_finite), ("out-of-memory", result.out_of_memory)):
            self.incidents += [blame(kind, _LEFT_OUT, examples.cut_ids[index], why) for index, why in failures.items()]


class _KeepingRecognizer(Recognizer):
    outputs: dict[tuple[int, int], Tensor]  # (T, D), by the `_place` of the features

    def encode(self, utterances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        encoded, frames = super().encode(utterances)
        for features, row, count in zip(utterances, encoded, frames.tolist(), strict=True):
            self.outputs[_place(features)] = row[:count]
        return encoded, frames


class _ReusingObjective(Objective):
    encoded: dict[str, Tensor | None]  # by cut id; None where the search took pieces, or failed

    def __call__(self, examples: Examples, step: int | None, encoder_out: Tensor | None = None) -> UtteranceLosses:
        rows = [row for cut_id in examples.cut_ids if (row := self.encoded.get(cut_id)) is not None]
        is_encoded = len(rows) == len(examples)
        return super().__call__(examples, step, pad_sequence(rows, batch_first=True) if is_encoded else encoder_out)


def _as_words(result: Result, language: str) -> Result:
    """Both sides in the corpus's style. With --language none, that is plain words if the reference is plain."""
    if language == "none" and is_plain(result.reference):
        reference, hypothesis = (" ".join(spoken(text, language)) for text in (result.reference, result.hypothesis))
        return replace(result, reference=reference, hypothesis=hypothesis)
    reference = normalize_text(result.reference, language)
    return replace(result, reference=reference, hypothesis=as_read(result.hypothesis, reference, language))


def _place(features: Tensor) -> tuple[int, int]:
    """The same for two views of one whole utterance of a batch."""
    return features.data_ptr(), len(features)


def _decodes_as_it_trains(encoder: Encoder) -> bool:
    """If not, the loss needs a pass of its own: it must be comparable with the training loss, and with icefall's."""
    return type(encoder).forward_each is Encoder.forward_each and not encoder.tail_frames
