"""Audio files or samples to transcripts, in bounded memory whatever their length."""

import copy
import io
import logging
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace
from itertools import starmap
from pathlib import Path
from typing import Any, overload

import numpy as np
from torch import Tensor

from icefall_stable.checkpoint.averaging import CheckpointChoice, ModelName
from icefall_stable.checkpoint.trained import TrainedModel, open_any, open_model
from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.common.workers import loaders_for
from icefall_stable.data.audio import AudioError
from icefall_stable.decoding.recognizer import NOT_FINITE, Recognizer, batch_seconds
from icefall_stable.decoding.search.config import Candidate, SearchConfig
from icefall_stable.decoding.search.weights import Ngrams, load_fusion
from icefall_stable.decoding.transcribe import recordings
from icefall_stable.decoding.transcribe.ahead import read_ahead
from icefall_stable.decoding.transcribe.outputs import one_line
from icefall_stable.decoding.transcribe.recordings import Channel, Clip, PathLike, Source
from icefall_stable.decoding.transcribe.streams import MakeWatcher, Stream, accept_together, follow, open_stream
from icefall_stable.decoding.transcribe.times import fit_to_speech
from icefall_stable.decoding.transcribe.transcript import (
    Failure,
    Passage,
    Transcript,
    are_sure,
    nbest_lists,
    passage_of,
)
from icefall_stable.decoding.transcribe.words import timed_words
from icefall_stable.errors import UserError
from icefall_stable.features.frames import MIN_FEATURE_FRAMES
from icefall_stable.features.speech import FRAMES_PER_SECOND, Segment, SegmentConfig
from icefall_stable.model.published import WhisperText, needs_lattice
from icefall_stable.model.speed import keep_few_plans, one_thread, release_freed_memory
from icefall_stable.text.normalization import uncased

logger = logging.getLogger(__name__)

_KEPT_LANGUAGES = 32


class Transcriber:
    """Transcribes with whatever `open_model` opens or has opened, or with Whisper, whose transcripts have no `words`.

    The keywords are the flags of the model, of the segments and of the search, as in `device="cpu", beam_size=8`.
    `onnx="int8"` or `"float32"` runs the encoder of an export from its ONNX file.
    """

    def __init__(
        self,
        checkpoint: ModelName | TrainedModel | WhisperText,
        language: str | None = None,
        onnx: str | None = None,
        **flags: Any,
    ) -> None:
        of_model, of_segments = _take(flags, CheckpointChoice), _take(flags, SegmentConfig)
        search_config, self._segment_config = SearchConfig(**flags), SegmentConfig(**of_segments)
        opened = open_any(checkpoint, language=language, onnx=onnx, **of_model)
        self._whisper = opened if isinstance(opened, WhisperText) else None
        self._is_published = isinstance(opened, WhisperText) or opened.tokenizer.is_published
        self._opened, self._search_config, self._ngrams = opened, search_config, Ngrams()
        self.name, self.language = Path(opened.name).name, language
        if isinstance(opened, TrainedModel):
            self._recognizer, self._tokenizer = self._recognizer_of(opened), opened.tokenizer
            self._by_language: dict[str | None, tuple[Recognizer, str | None]] = {}
            self._usual, self.language = (self._recognizer, opened.spoken), opened.spoken or _language_of(opened)
        elif search_config != SearchConfig():
            self.check_lattice("hotwords, language models and other searches")

    def _recognizer_of(self, opened: TrainedModel) -> Recognizer:
        config, fusion = load_fusion(self._search_config, opened, ngrams=self._ngrams)
        return Recognizer(opened.model, config, batch_seconds(opened.model), fusion)

    def set_language(self, language: str | None) -> None:
        """Decode from now on as if opened with this `language`. None goes back to the one that it was opened with."""
        if isinstance(opened := self._opened, WhisperText):
            self._whisper = copy.copy(opened)  # which shares the weights
            open_any(self._whisper, language=language)
            return
        if language and language not in self._by_language:
            told = open_model(replace(opened, spoken=None), language=language)
            if len(self._by_language) == _KEPT_LANGUAGES:
                self._by_language.popitem()
            self._by_language[language] = self._recognizer_of(told), told.spoken
        self._recognizer, spoken = self._by_language.get(language, self._usual)
        opened.model.set_language(spoken)

    def check_lattice(self, wanted: str) -> None:
        """Raises `UserError` if the model gives only plain text, and so not what is `wanted`."""
        if self._whisper:
            raise needs_lattice(self._whisper.name, wanted)

    @overload
    def transcribe(
        self, audio: Clip, sample_rate: int = ..., channel: Channel = ..., track: int | None = ...
    ) -> Transcript: ...

    @overload
    def transcribe(
        self, audio: list[Any], sample_rate: int = ..., channel: Channel = ..., track: int | None = ...
    ) -> list[Transcript]: ...

    def transcribe(
        self, audio: Any, sample_rate: int = SAMPLE_RATE, channel: Channel = "mix", track: int | None = None
    ) -> Any:
        """One file, or an array of samples at `sample_rate`. A list of them gives a list of transcripts.

        `channel` is a number from 0, or "mix", and `track` is a file's audio track, from 0. Raises `UserError` if
        anything cannot be transcribed. A file that has lost some of its sound gives the rest, and says so in `damage`.
        """
        if channel == "each":
            raise UserError('Only transcribe_files takes channel="each". Here, give a number from 0, or "mix".')
        several, number = _is_list_of_clips(audio), recordings.channel_number(channel)
        results = list(
            self._run(
                recordings.open_clip(clip, number, sample_rate, track) for clip in (audio if several else [audio])
            )
        )
        for result in results:
            if isinstance(result, Failure):
                raise UserError(result.error)
            if result.damage:
                logger.warning("%s", one_line(result.damage))
        return results if several else results[0]

    def transcribe_files(
        self, paths: PathLike | Iterable[PathLike], channel: Channel = "mix", track: int | None = None
    ) -> Iterator[Transcript | Failure]:
        """A result for each file, and for each audio file in each folder, in order. A bad file stops nothing.

        With `channel="each"`, there is a result for each channel of each file.
        """
        return map(_mention_undecoded, self._run(recordings.open_recordings(paths, channel, track)))

    def stream_files(
        self,
        paths: PathLike | Iterable[PathLike],
        channel: Channel = "mix",
        watcher: MakeWatcher | None = None,
        track: int | None = None,
    ) -> Iterator[Transcript | Failure]:
        """`transcribe_files` as streams. `watcher(source)` gives a function to show each one's stream."""
        self.stream()  # a model that cannot stream is refused at once
        sources = recordings.open_recordings(paths, channel, track)
        results = ((follow(self.stream(), source, SAMPLE_RATE, watcher), source) for source in sources)
        return (
            _mention_undecoded(replace(result, damage=source.damage) if isinstance(result, Transcript) else result)
            for result, source in results
        )

    def stream_pcm(
        self, pipe: io.BufferedIOBase, sample_rate: int = SAMPLE_RATE, watcher: MakeWatcher | None = None
    ) -> Transcript | Failure:
        """The same for 16-bit mono samples, until the pipe closes."""
        recordings.check_sample_rate(sample_rate)
        source = Source("-", None, recordings.pcm_samples(pipe))
        return _mention_undecoded(follow(self.stream(), source, sample_rate, watcher))

    def stream(self) -> Stream:
        """A stream that takes audio as it arrives. A model that is not causal decodes it from pause to pause."""
        self.check_lattice("streams")
        return open_stream(self._recognizer, self._tokenizer, self._segment_config)

    def accept(
        self, streams: Sequence[Stream], pieces: Sequence[np.ndarray | Tensor], sample_rate: int = SAMPLE_RATE
    ) -> None:
        """Give each stream its next samples, and decode them in one batch. The pieces may differ in length."""
        accept_together(streams, pieces, sample_rate)

    def _run(self, sources: Iterable[Source]) -> Iterator[Transcript | Failure]:
        parts: dict[Source, list[Transcript | Failure]] = {}  # of those that have no result yet

        def speech() -> Iterator[tuple[Source, Segment]]:
            for source, segments in self._with_speech(sources):
                parts[source] = []
                try:
                    yield from segments
                except AudioError as error:
                    parts[source].append(Failure(source.path, str(error)))

        keep_few_plans()
        for number, pool in enumerate(recordings.in_pools(speech(), self._is_on_gpu)):
            if number:  # batches of ever new sizes leave gaps, which would add up over a long recording
                release_freed_memory()
            with one_thread() if self._is_on_gpu else nullcontext():
                found = self.parts(pool)
            for (source, _), part in zip(pool, found, strict=True):
                parts[source].append(part)
            yield from (whole(source, parts.pop(source)) for source in list(parts)[:-1])  # the last may go on
        yield from starmap(whole, parts.items())

    @property
    def _is_on_gpu(self) -> bool:
        return not self._whisper and self._recognizer.device.type == "cuda"

    def _with_speech(self, sources: Iterable[Source]) -> Iterator[tuple[Source, Iterable[tuple[Source, Segment]]]]:
        config, rejoin = self._segment_config, self._is_published
        if not self._is_on_gpu:
            return ((source, source.speech(config, rejoin)) for source in sources)
        return read_ahead(sources, config, rejoin, self._recognizer.front_end, loaders_for(1))

    def segments(self, source: Source) -> Iterator[Segment]:
        """`parts` takes those that are not silent. The source is read as they are asked for."""
        return source.segments(self._segment_config, self._is_published)

    def parts(self, pool: Sequence[tuple[Source, Segment]]) -> list[Transcript | Failure]:
        """Decode segments of any sources, in batches."""
        if self._whisper:
            texts = self._whisper.texts([each.sound.samples[: 0 if each.voiceless else None] for _, each in pool])
            return [_plain_part(*each, text) for each, text in zip(pool, texts, strict=True)]
        recognizer = self._recognizer
        found = recognizer.nbest([recognizer.with_last_word(one.model_input(recognizer.front_end)) for _, one in pool])
        return [self._part(*each, paths) for each, paths in zip(pool, found, strict=True)]

    def _part(self, source: Source, segment: Segment, paths: list[Candidate]) -> Transcript | Failure:
        start, end = segment.seconds
        if not paths:
            return Failure(source.path, f"{source.name}, from {start:.2f} s: {NOT_FINITE}.")
        words = tuple(timed_words(paths[0].hypothesis, self._tokenizer, start, end, self._recognizer.frame_seconds))
        if segment.voiceless and not are_sure(words):
            source.silence = round(source.silence + end - start, 2)
            return Transcript(source.path, end, 0.0)
        words = tuple(fit_to_speech(words, segment.speech))
        nbest = nbest_lists(paths, self._tokenizer, self._recognizer.searcher.config.nbest, start, end)
        return Transcript(source.path, end, 0.0, words, (passage_of(words, start, end),) if words else (), nbest=nbest)


def _plain_part(source: Source, segment: Segment, text: str) -> Transcript:
    """Without a score, nothing can vouch for words where no voice was heard."""
    start, end = segment.seconds
    source.silence = round(source.silence + (end - start) * segment.voiceless, 2)
    return Transcript(source.path, end, 0.0, segments=(Passage(start, end, text, math.nan),) if text else ())


def whole(source: Source, parts: list[Any]) -> Transcript | Failure:
    """The result for a source, from the `Transcriber.parts` of all its segments."""
    if failures := [part for part in parts if isinstance(part, Failure)]:
        return failures[0]
    return Transcript(
        source.path, source.duration, source.silence, channel=source.channel, damage=source.damage
    ).holding(parts)


def _language_of(trained: TrainedModel) -> str | None:
    return None if trained.language in (None, "none") else uncased(str(trained.language))


def _take(flags: dict[str, Any], config_class: type) -> dict[str, Any]:
    return {each.name: flags.pop(each.name) for each in fields(config_class) if each.name in flags}


def _mention_undecoded(result: Transcript | Failure) -> Transcript | Failure:
    if isinstance(result, Transcript):
        name, seconds = one_line(str(result.path)), result.duration
        if seconds < MIN_FEATURE_FRAMES / FRAMES_PER_SECOND:
            logger.warning("%s: its %.2f s are too short to decode.", name, seconds)
        elif result.silence == seconds:
            logger.warning("%s: all %.1f s are silence, noise or music.", name, seconds)
        elif result.silence:
            logger.info("%s: %.1f of %.1f s were taken for silence, noise or music.", name, result.silence, seconds)
    return result


def _is_list_of_clips(audio: object) -> bool:
    """A list may also hold one clip's samples, as numbers or with a few numbers for each moment."""
    if not isinstance(audio, list | tuple):
        return False
    return not audio or any(
        isinstance(item, str | os.PathLike) or np.prod(np.shape(item)) > recordings.MOST_CHANNELS
        for item in audio[:100]
    )
