"""Transcribing audio as it arrives. A chunk takes the same time and memory however long the stream has run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.decoding.recognizer import NOT_FINITE, Recognizer, streaming_encoder
from icefall_stable.decoding.search.config import Candidate, Hypothesis
from icefall_stable.decoding.transcribe.chunks import Chunker, Inlet, PauseCutter
from icefall_stable.decoding.transcribe.recordings import MOST_CHANNELS, Source, mono_samples
from icefall_stable.decoding.transcribe.times import fit_to_speech
from icefall_stable.decoding.transcribe.transcript import Failure, Transcript, are_sure, nbest_lists, passage_of
from icefall_stable.decoding.transcribe.words import LAST_TOKEN_SECONDS, timed_words, word_edges
from icefall_stable.errors import UserError
from icefall_stable.features.speech import Kind, Segment, SegmentConfig
from icefall_stable.text.tokenizer import Tokenizer

_DOUBT_SECONDS = 5.0  # a beam search may change its mind about so much of the past

# It is called after each piece and at the end, so it gets the last words after an error or Ctrl-C too.
Watcher = Callable[["Stream"], None]
MakeWatcher = Callable[[Source], Watcher]

_PIECE_SAMPLES = 3200


class Stream(ABC):
    """From `Transcriber.stream`. Its text comes in lines, which end at pauses."""

    _inlet: Inlet

    def __init__(self, recognizer: Recognizer, tokenizer: Tokenizer, config: SegmentConfig) -> None:
        self._recognizer, self._tokenizer, self._config = recognizer, tokenizer, config
        self._lines: list[Transcript] = []
        self._silence = 0.0  # seconds that were left out

    def accept(self, samples: np.ndarray | Tensor, sample_rate: int = SAMPLE_RATE) -> None:
        """Decode the next samples, any number of them: (n,) or (n, channels), floats in [-1, 1] or int16."""
        accept_together([self], [samples], sample_rate)

    @property
    def partial(self) -> str:
        """The present line, from a causal model. A beam search may still change its last words."""
        return ""

    @property
    def settled(self) -> str:
        """The words of the present line that can no longer change, nor move to the next line."""
        return ""

    @property
    def text(self) -> str:
        """All so far, without the lines that were taken."""
        return " ".join([*(line.segments[0].text for line in self._lines), self.partial]).rstrip()

    def take_lines(self) -> list[Transcript]:
        """Return and forget the lines that have ended, so that an endless stream keeps nothing."""
        lines, self._lines = self._lines, []
        return lines

    def finish(self) -> Transcript:
        """Decode what is left, and return all the lines that were not taken as one transcript."""
        if not self._inlet.has_ended:
            self._inlet.end()
            self._run([self])
            self._end_sentence()
        return Transcript(None, self.seconds, min(round(self._silence, 2), self.seconds)).holding(self._lines)

    @property
    def seconds(self) -> float:
        """Of audio so far."""
        return round(float(self._inlet.seconds), 2)

    @staticmethod
    @abstractmethod
    def _run(streams: Sequence[Any]) -> None:
        """Decode, in batches, what these streams of its own kind have ready."""

    def _end_sentence(self) -> None:  # noqa: B027
        """End the present line, if there is one."""


def open_stream(recognizer: Recognizer, tokenizer: Tokenizer, config: SegmentConfig) -> Stream:
    return (ChunkStream if recognizer.model.encoder.can_stream else PauseStream)(recognizer, tokenizer, config)


class PauseStream(Stream):
    """For a model that is not causal. Each line comes whole, after the pause that ends it."""

    _inlet: PauseCutter

    def __init__(self, recognizer: Recognizer, tokenizer: Tokenizer, config: SegmentConfig) -> None:
        super().__init__(recognizer, tokenizer, config)
        self._inlet, self._spoken = PauseCutter(config), 0.0

    def _end_sentence(self) -> None:
        self._silence = max(self.seconds - self._spoken, 0.0)

    @staticmethod
    def _run(streams: Sequence["PauseStream"]) -> None:
        if ready := [(stream, segment) for stream in streams for segment in stream._inlet.take()]:
            recognizer = streams[0]._recognizer
            inputs = (segment.model_input(recognizer.front_end) for _, segment in ready)
            found = recognizer.nbest(list(map(recognizer.with_last_word, inputs)))
            for (stream, segment), paths in zip(ready, found, strict=True):
                stream._add_line(segment, paths)

    def _add_line(self, segment: Segment, paths: Sequence[Candidate]) -> None:
        start, end = segment.seconds
        if not paths:
            raise UserError(f"The stream, at {start:.2f} s: {NOT_FINITE}.")
        recognizer, tokenizer = self._recognizer, self._tokenizer
        words = tuple(timed_words(paths[0].hypothesis, tokenizer, start, end, recognizer.frame_seconds))
        if segment.voiceless and not are_sure(words):
            return
        self._spoken += end - start
        if words:
            words = tuple(fit_to_speech(words, segment.speech))
            nbest = nbest_lists(paths, tokenizer, recognizer.searcher.config.nbest, start, end)
            passage = passage_of(words, start, end)
            self._lines.append(Transcript(None, round(end, 2), 0.0, words, (passage,), nbest=nbest))


class ChunkStream(Stream):
    """For a causal model, which keeps its own caches. Words come as they are spoken.

    A line also ends where speech does, or begins. One without speech is not shown, and kept only as a segment would be.
    """

    _inlet: Chunker

    def __init__(self, recognizer: Recognizer, tokenizer: Tokenizer, config: SegmentConfig) -> None:
        super().__init__(recognizer, tokenizer, config)
        self._encoder = streaming_encoder(recognizer.model.encoder)
        self._frame_seconds = recognizer.frame_seconds
        self._inlet, self._state = Chunker(self._encoder), self._encoder.initial_state(1)
        self._earlier_frames = 0  # before the present search
        self._search = recognizer.searcher.start()
        self._settled = self._line = Hypothesis([], [], [])
        self._kind: Kind = "speech"  # of the present line

    @property
    def partial(self) -> str:
        tokens = self._line.tokens if self._kind == "speech" else []
        return self._tokenizer.decode(tokens).rstrip("\ufffd")  # a character may lack its last bytes

    @property
    def settled(self) -> str:
        return self._tokenizer.decode(self._settled.tokens[: self._last_word()]) if self._kind == "speech" else ""

    @staticmethod
    @torch.no_grad()
    def _run(streams: Sequence["ChunkStream"]) -> None:
        """Those that have a chunk go through the encoder and the search as one batch, until none has."""
        while streams := [stream for stream in streams if stream._frames_due()]:
            recognizer, lengths = streams[0]._recognizer, torch.tensor([stream._frames_due() for stream in streams])
            chunks = torch.stack([stream._inlet.take() for stream in streams])
            for stream, length in zip(streams, lengths.tolist(), strict=True):
                stream._begin_chunk(length)
            state = [torch.cat(parts) for parts in zip(*(stream._state for stream in streams), strict=True)]
            encoder_out, state = streams[0]._encoder.step(chunks.to(recognizer.device), state)
            recognizer.searcher.advance([stream._search for stream in streams], encoder_out, lengths)
            for stream, *own in zip(streams, *(part.split(1) for part in state), strict=True):
                stream._state = own
            for stream in streams:
                stream._read_search()

    def _frames_due(self) -> int:
        """How many frames of the next chunk are to be searched; 0 if there is none yet."""
        whole = round(self._encoder.chunk_shift / self._encoder.subsampling_factor) * self._inlet.has_chunk
        if (total := self._inlet.num_frames) is None:
            return whole
        return max(min(whole, self._recognizer.num_frames(total) - self._earlier_frames - self._search.num_frames), 0)

    def _begin_chunk(self, frames: int) -> None:
        if self._inlet.kind != self._kind:
            self._start_anew()
            self._kind = self._inlet.kind
        self._silence += frames * self._frame_seconds * (self._kind != "speech")

    def _start_anew(self) -> None:
        if frames := self._search.num_frames:
            self._end_sentence()
            self._earlier_frames, self._search = self._earlier_frames + frames, self._recognizer.searcher.start()

    def _read_search(self) -> None:
        now = self._search.num_frames
        self._settled = self._settled.joined(self._search.settle(now - round(_DOUBT_SECONDS / self._frame_seconds)))
        if (rest := self._search.best(ended=False)) is None:
            raise UserError(f"The stream, at {(self._earlier_frames + now) * self._frame_seconds:.2f} s: {NOT_FINITE}.")
        self._line = line = self._settled.joined(rest)
        if not line.tokens:
            return
        if (now - line.frames[-1]) * self._frame_seconds >= LAST_TOKEN_SECONDS + self._config.min_pause:
            self._start_anew()
        elif (now - line.frames[0]) * self._frame_seconds > self._config.max_segment:
            self._end_line(self._last_word())

    def _last_word(self) -> int:
        """Where among the settled tokens the last word begins. It may still grow."""
        return max(word_edges(self._settled.tokens, self._tokenizer), default=0)

    def _end_sentence(self) -> None:
        """Only now are the paths ranked with the sentence's end and by the CTC head."""
        if paths := self._search.nbest():
            self._line = self._settled.joined(paths[0].hypothesis)
        self._end_line(len(self._line.tokens), paths)

    def _end_line(self, num_tokens: int, paths: Sequence[Candidate] = ()) -> None:
        line, settled = self._line.part(0, num_tokens), self._settled.tokens
        self._settled, self._line = self._settled.part(num_tokens), self._line.part(num_tokens)
        start = self._earlier_frames * self._frame_seconds
        end = start + (self._line.frames or [self._search.num_frames])[0] * self._frame_seconds
        if self._inlet.num_frames is not None:
            start, end = min(start, self.seconds), min(end, self.seconds)
        if words := tuple(timed_words(line, self._tokenizer, start, end, self._frame_seconds)):
            passage = passage_of(words, words[0].start, words[-1].end)
            if self._kind == "silent" or (self._kind == "voiceless" and not are_sure(words)):
                return
            self._silence -= (passage.end - passage.start) * (self._kind == "voiceless")
            count = self._recognizer.searcher.config.nbest
            nbest = nbest_lists(paths, self._tokenizer, count, passage.start, passage.end, settled)
            self._lines.append(Transcript(None, round(end, 2), 0.0, words, (passage,), nbest=nbest))


def accept_together(streams: Sequence[Stream], pieces: Sequence[np.ndarray | Tensor], sample_rate: int) -> None:
    """`Stream.accept` for each, in one batch. If a piece is refused, no stream takes its own."""
    if len(set(streams)) != len(pieces) or len(streams) != len(pieces) or len({s._recognizer for s in streams}) > 1:
        raise UserError("Give one piece of audio for each stream, and each stream of one Transcriber only once.")
    if any(stream._inlet.has_ended for stream in streams):
        raise UserError("A stream that has finished takes no more audio. Start a new one.")
    monos = [_mono(piece) for piece in pieces]
    for stream, samples in zip(streams, monos, strict=True):
        stream._inlet.check(samples, sample_rate)
    for stream, samples in zip(streams, monos, strict=True):
        stream._inlet.add(samples, sample_rate)
    if streams:
        streams[0]._run(streams)


def _mono(piece: np.ndarray | Tensor) -> np.ndarray:
    """A piece may be shorter than it has channels, so their axis cannot be told by its length."""
    shape = np.shape(piece)
    if len(shape) == 2 and shape[1] > MOST_CHANNELS:
        if shape[0] > 1:
            raise UserError(f"A stream takes samples as (n,) or (n, channels), not {tuple(shape)}. Transpose them.")
        return mono_samples(piece)
    return mono_samples(piece, channels_last=True)


def follow(stream: Stream, source: Source, sample_rate: int, watcher: MakeWatcher | None) -> Transcript | Failure:
    """Decode all of `source`. The result lacks the lines that the watcher takes from the stream."""
    watch = watcher(source) if watcher else lambda _: None
    try:
        try:
            for block in source.samples:
                for start in range(0, len(block), _PIECE_SAMPLES):
                    stream.accept(block[start : start + _PIECE_SAMPLES], sample_rate)
                    watch(stream)
        finally:
            transcript = stream.finish()
            watch(stream)
    except UserError as error:
        return Failure(source.path, str(error) if source.name in str(error) else f"{source.name}: {error}")
    return replace(transcript, path=source.path, channel=source.channel)
