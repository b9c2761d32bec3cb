"""Decode and score test sets, and write icefall's files."""

import logging
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.onnx_encoder import ONNX_HELP, ONNX_KINDS
from icefall_stable.checkpoint.run_flags import FLAGS_FILE, data_of_run
from icefall_stable.checkpoint.trained import TrainedModel, open_any
from icefall_stable.common.console import first_few, log_to_file
from icefall_stable.data.config import BatchConfig, CorpusConfig
from icefall_stable.data.loading.batch import Batch, track_batches
from icefall_stable.data.prepared import PreparedData
from icefall_stable.data.sources.source import SourceConfig
from icefall_stable.decoding.delay import DelayMeter, read_ctm
from icefall_stable.decoding.recognizer import NOT_FINITE, Recognizer, StreamingRecognizer, streaming_encoder
from icefall_stable.decoding.scoring.comparable import differ_in_style
from icefall_stable.decoding.scoring.rates import Result, Score, score_results
from icefall_stable.decoding.scoring.reports import write_reports
from icefall_stable.decoding.search.config import Hypothesis, SearchConfig
from icefall_stable.decoding.search.weights import files_of, load_fusion
from icefall_stable.decoding.test_sets import (
    ANY_LANGUAGE,
    TestSet,
    choose_splits,
    prepared_set,
    source_set,
    split_names,
    sure_reference,
)
from icefall_stable.decoding.transcribe.joining import rejoined
from icefall_stable.decoding.transcribe.transcript import are_sure
from icefall_stable.decoding.transcribe.words import timed_words
from icefall_stable.decoding.tune import tune
from icefall_stable.errors import UserError
from icefall_stable.features.front_end import FrontEnd
from icefall_stable.features.sound import Sound
from icefall_stable.features.speech import SegmentConfig, split_at_pauses
from icefall_stable.icefall.result_names import result_names
from icefall_stable.model.published import WhisperText, needs_lattice
from icefall_stable.options import Flags, Options, config_from_values, config_values, option
from icefall_stable.text.normalization import check_language, normalize_text, uncased, without_style
from icefall_stable.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Attention's memory grows with the square of the length, so longer utterances are decoded in pieces.
_MAX_WHOLE_SECONDS = 60.0

_NOT_DECODED = "could not be decoded, and their words count as deletions"
_NOT_READ = "have no sure transcript, and are left out of the score"
_TOO_SHORT = "are too short for the encoder, and give empty text"
_IN_PIECES = f"are longer than {_MAX_WHOLE_SECONDS:.0f} s, and were cut at pauses"
_OUT_OF_REACH = (
    "have more tokens than this search can emit; a model of --rnnt-type regular can reach them with "
    "--decoding-method beam_search, or with greedy_search and a larger --max-sym-per-frame"
)


Splits = Mapping[str, tuple[PreparedData, str]]


@dataclass(frozen=True)
class StreamConfig(Options):
    """Causal models and their delay."""

    stream: bool = False  # run the encoder chunk by chunk, instead of once with a mask
    num_decode_streams: int = option(2000, "the most streams in a batch, within --max-duration", minimum=1)
    word_times: Path | None = option(None, "a CTM file of the utterances' true word times, to measure the delay by")


@dataclass(frozen=True)
class DecodeConfig(Options):
    """Decoding."""

    splits: str | None = option(None, "prepared splits to decode, separated by commas (default: the test splits)")
    checkpoints: CheckpointChoice = field(default_factory=CheckpointChoice)
    onnx: str | None = option(None, ONNX_HELP, choices=ONNX_KINDS)
    search: SearchConfig = field(default_factory=SearchConfig)
    corpus: CorpusConfig = field(default_factory=CorpusConfig)
    batches: BatchConfig = field(default_factory=BatchConfig)
    source: Path | None = None  # a table or any other source of `prepare`, to decode instead of prepared splits
    language: str | None = option(None, "of the speech; it normalises both sides (default: as in training)")
    encoding: str | None = option(None, "of SOURCE's text, such as gb2312 (default: detected)")
    tune: bool = False  # first choose the search's weights on the dev splits, or on `source`
    streams: StreamConfig = field(default_factory=StreamConfig)


def plan_decode(flags: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> DecodeConfig:
    """From the flags of `decode`, with underscores, over a recipe's `defaults`. The rest is as the command fills it."""
    values = {**(defaults or {}), **flags}
    if values.get("tune") and not values.get("decoding_method"):
        values["decoding_method"] = "modified_beam_search"
    return config_from_values(DecodeConfig, values | _data_flags(config_from_values(DecodeConfig, values), flags))


def _data_flags(config: DecodeConfig, asked: Mapping[str, Any]) -> Flags:
    """Without a word on the data, a run is decoded on its own."""
    model, data_dir = CheckpointChoice.of(config.checkpoints), config.corpus.data_dir
    if data_dir.is_file():
        return {"source": data_dir}
    if config.source or {"data_dir", "manifest_dir"} & asked.keys():
        return {}
    # A file belongs to the run in whose folder it lies, or whose export it is.
    runs = list(model.checkpoint.absolute().parents[:2]) if isinstance(model.checkpoint, Path) else []
    runs += [model.exp_dir] if "exp_dir" in asked or not model.checkpoint else []
    return next((data_of_run(run, asked, data_dir) for run in runs if (run / FLAGS_FILE).is_file()), {})


def decode(config: DecodeConfig, sizes: Mapping[str, object] | None = None) -> dict[str, Score]:
    """Score each split. `sizes` are as for `open_model`.

    A model of cased text has a second score for each, named like test-uncased.
    """
    choice, streams = CheckpointChoice.of(config.checkpoints), config.streams
    data = None if config.source else PreparedData(config.corpus)
    splits = choose_splits(config.splits, data) if data else {}
    trained = open_any(choice, sizes=sizes, data=data, language=config.language, onnx=config.onnx)
    if isinstance(trained, WhisperText):
        return _decode_text(config, splits, trained)
    if config.language:
        trained = replace(trained, language=check_language(config.language))
    if streams.stream:
        streaming_encoder(trained.model.encoder)  # refuses one that is not causal before any tuning
    waits = trained.language is not None  # icefall's checkpoints must give icefall's texts
    sets_of = partial(
        open_test_sets, config, trained.model.encoder.front_end, trained.language, trained.tokenizer.is_published
    )
    test_sets = sets_of(splits)
    word_times = read_ctm(streams.word_times) if streams.word_times else {}
    if config.tune:
        if config.source:
            logger.warning("The weights are tuned on %s, so its score is too good.", config.source)
        dev_sets = sets_of(data.sets("dev")) if data else test_sets
        search, fusion = tune(config.search, trained, dev_sets, data, waits)
    else:
        search, fusion = load_fusion(config.search, trained, test_sets[0].language)
    make = partial(StreamingRecognizer, max_utterances=streams.num_decode_streams) if streams.stream else Recognizer
    recognizer = make(trained.model, search, config.batches.max_duration, fusion)
    context_size = getattr(trained.model.config, "context_size", "all")  # a recurrent decoder has none
    flags = vars(search) | vars(choice) | {"stream": streams.stream, "context_size": context_size}
    label = _with_language(trained.name, config) if trained.tokenizer.is_published else trained.name
    subfolder, suffix, settings = result_names(label, trained.used_running_average, flags)
    folder = choice.exp_dir / subfolder
    # The names follow the flags. The search that ran differs from them if the model does not suit it.
    provenance: dict[str, object] = {"model": trained.provenance, "search": config_values(recognizer.searcher.config)}
    provenance |= (chunking := trained.model.encoder.chunk_flags())
    scores = {}
    with log_to_file(folder / f"log-decode-{suffix}-{time.strftime('%Y-%m-%d-%H-%M-%S')}"):
        weights = trained.name if trained.as_published else ", ".join(map(str, trained.sources))
        logger.info("Decoding %s with %s", weights, recognizer.searcher)
        if chunking:
            logger.info("The chunk size is %(chunk_size)d, and the left context %(left_context_frames)d.", chunking)
        for test_set in test_sets:
            delay = DelayMeter(recognizer, trained.tokenizer, test_set.language, word_times)
            decoder = SplitDecoder(trained.tokenizer, recognizer, test_set.language, delay, waits)
            scored = score_set(test_set, decoder)
            _comment(test_set, trained, delay, len(scored[test_set.name].results))
            for name, score in scored.items():
                inputs = {"weights": trained.sources[-1], "data": test_set.origin, **files_of(search)}
                facts = provenance | ({"delay": delay.summary()} if delay.summary() else {})
                write_reports(folder, f"{name.replace('/', '-')}-{suffix}", settings, score, facts, inputs)
                scores[name] = score
        logger.info("The transcripts and errors are in %s", folder)
    return scores


def _with_language(name: str, config: DecodeConfig) -> str:
    """It changes a published model's texts, so the results with and without it must not replace each other."""
    return f"{name}-{config.language}" if config.language else name


def _decode_text(config: DecodeConfig, splits: Splits, model: WhisperText) -> dict[str, Score]:
    """Whisper's own greedy search. It is told the language of prepared data, if it knows that."""
    if config.tune or config.streams.stream or config.streams.word_times or config.search != SearchConfig():
        raise needs_lattice(model.name, "other searches, tuning, streams and word times")
    folder, suffix, scores = (
        config.checkpoints.exp_dir / "greedy_search",
        _with_language(Path(model.name).name, config),
        {},
    )
    for test_set in open_test_sets(config, model.front_end, config.language, True, splits):
        with suppress(UserError):
            model.set_language(None)
            model.set_language(uncased(test_set.language))
        for name, score in score_set(test_set, TextDecoder(model, test_set.language)).items():
            inputs, facts = {"weights": model.folder, "data": test_set.origin}, {"model": {"name": model.name}}
            write_reports(folder, f"{name.replace('/', '-')}-{suffix}", "greedy_search", score, {**facts}, inputs)
            scores[name] = score
    logger.info("The transcripts and errors are in %s", folder)
    return scores


def open_test_sets(
    config: DecodeConfig, front_end: FrontEnd, language: str | None, own_style: bool, splits: Splits
) -> list[TestSet]:
    """The prepared `splits`, unless the configuration names a source. `language` is the model's."""
    if config.source is None:
        found = [prepared_set(name, *split, config.batches, front_end, language) for name, split in splits.items()]
    else:
        reading, names = SourceConfig(language or "none", encoding=config.encoding), split_names(config.splits)
        found = [source_set(config.source, name or None, reading, config.batches, front_end) for name in names or [""]]
    if own_style and not language and any(each.language == "none" for each in found):
        logger.info("Case and punctuation are not scored. With --language, 5 and five would count as one word too.")
        found = [replace(each, language=ANY_LANGUAGE) if each.language == "none" else each for each in found]
    return [replace(test_set, both_sides=bool(config.language), own_style=own_style) for test_set in found]


def score_set(test_set: TestSet, decoder: "BatchDecoder") -> dict[str, Score]:
    name = test_set.name
    batches = track_batches(test_set.batches(), f"Decoding {name}", decoder.front_end, test_set.seconds)
    logger.info("%s is in %s.", name, test_set.origin.resolve())
    score = score_results(test_set.as_scored(result) for batch in batches for result in decoder.results(batch))
    score = score.with_speakers(test_set.speakers())
    sides = (one.reference for one in score.results), (one.hypothesis for one in score.results)
    if test_set.language == "none" and not test_set.both_sides and differ_in_style(*sides):
        logger.info(
            "%s differs from the model in case or punctuation, so neither counts without --language none.", name
        )
        score = score.rescored(without_style)
    decoder.report(name, score)
    if score.failures and not any(score.word_counts):
        raise UserError(f"{name} has no transcript that can be read, so there is no score. Run `check-data` on it.")
    if (plain := uncased(test_set.language)) != test_set.language:
        return {name: score, f"{name}-uncased": score.rescored(lambda text: normalize_text(text, plain))}
    return {name: score}


def _comment(test_set: TestSet, trained: TrainedModel, delay: DelayMeter, count: int) -> None:
    if words := str(delay):
        logger.info("%s: %s.", test_set.name, words)
    if trained.training_data and (heard := int(trained.training_data.was_heard(test_set.marks()).sum())):
        message = "%s: the model was trained on %d of its %d utterances, so this score is too good."
        logger.warning(message, test_set.name, heard, count)


class _Usable(NamedTuple):
    cut_id: str
    reference: str
    features: Tensor
    sound: Sound


class BatchDecoder(ABC):
    """Gives every cut of a split a result, and keeps note of those that need a word in the log."""

    def __init__(self, front_end: FrontEnd, language: str) -> None:
        self.front_end, self.language = front_end, language
        self._notes: dict[str, list[str]] = defaultdict(list)  # the utterances that have each problem
        self._seconds, self._started = 0.0, time.monotonic()

    def results(self, batch: Batch) -> Iterator[Result]:
        for cut in batch.rejected:
            yield Result(cut.cut_id, sure_reference(cut.text, self.language)[0], "", f"{cut.kind}: {cut.detail}")
        usable = []
        for (cut_id, text, features), sound in zip(batch.utterances(), batch.sounds, strict=True):
            reference, doubt = sure_reference(text, self.language)
            if doubt:
                yield Result(cut_id, "", "", doubt)
            elif features.isfinite().all():
                usable.append(_Usable(cut_id, reference, features, sound))
                self._seconds += len(features) / self.front_end.frames_per_second
            else:
                yield Result(cut_id, reference, "", "its features are not finite")
        for (cut_id, reference, *_), heard in zip(usable, self._texts(usable), strict=True):
            yield Result(cut_id, reference, heard or "", NOT_FINITE if heard is None else None)

    def report(self, split: str, score: Score) -> None:
        for one in filter(lambda result: result.failure, score.results):
            self._notes[_NOT_DECODED if one.reference else _NOT_READ].append(f"{one.cut_id} ({one.failure})")
        for problem, names in self._notes.items():
            logger.warning("%s: %d utterance(s) %s: %s", split, len(names), problem, first_few(names))
        logger.info("%s: %s; %.0f s of audio in %.1f s", split, score, self._seconds, time.monotonic() - self._started)

    @abstractmethod
    def _texts(self, cuts: Sequence[_Usable]) -> Iterable[str | None]:
        """None where the model's output is not finite."""


class TextDecoder(BatchDecoder):
    def __init__(self, model: WhisperText, language: str) -> None:
        super().__init__(model.front_end, language)
        self._model = model

    def _texts(self, cuts: Sequence[_Usable]) -> Iterable[str]:
        return self._model.texts([cut.features[:, 0].numpy() for cut in cuts])


class SplitDecoder(BatchDecoder):
    def __init__(
        self,
        tokenizer: Tokenizer,
        recognizer: Recognizer,
        language: str,
        delay: DelayMeter | None = None,
        waits_for_last_word: bool = False,
    ) -> None:
        super().__init__(recognizer.front_end, language)
        self.tokenizer, self.recognizer, self.delay = tokenizer, recognizer, delay
        self._finished = recognizer.with_last_word if waits_for_last_word else lambda features: features

    def _texts(self, cuts: Sequence[_Usable]) -> Iterator[str | None]:
        inputs = [self._pieces(*cut) for cut in cuts]
        found = iter(self.recognizer.recognize([self._finished(piece) for pieces in inputs for piece, _ in pieces]))
        for cut, pieces in zip(cuts, inputs, strict=True):
            hypotheses = [each for _ in pieces if (each := next(found)) is not None]
            if len(hypotheses) < len(pieces):
                yield None
                continue
            if self.delay and len(pieces) == 1 and pieces[0][0] is cut.features:
                self.delay.add(cut.cut_id, cut.sound, hypotheses[0])
            pairs = zip(hypotheses, pieces, strict=True)
            kept = (each for each, (_, voiceless) in pairs if not voiceless or self._is_sure(each))
            yield " ".join(self.tokenizer.decode(each.tokens) for each in kept)

    def _is_sure(self, hypothesis: Hypothesis) -> bool:
        return are_sure(list(timed_words(hypothesis, self.tokenizer, 0, 0, 0)))

    def _pieces(self, cut_id: str, reference: str, features: Tensor, sound: Sound) -> list[tuple[Tensor, bool]]:
        """What the encoder gets of an utterance, and whether that is voiceless. Notes what may spoil its result."""
        if not (num_frames := self.recognizer.num_frames(len(features))):
            self._notes[_TOO_SHORT].append(cut_id)
        elif not self.recognizer.searcher.can_reach(self.tokenizer.encode(reference), num_frames):
            self._notes[_OUT_OF_REACH].append(cut_id)
        if len(features) / self.front_end.frames_per_second <= _MAX_WHOLE_SECONDS:
            return [(features, False)]
        self._notes[_IN_PIECES].append(cut_id)
        segments = split_at_pauses([sound], config := SegmentConfig())  # as in `transcribe`
        segments = rejoined(segments, config) if self.tokenizer.is_published else segments
        return [(one.model_input(self.front_end), one.voiceless) for one in segments if not one.silent]
