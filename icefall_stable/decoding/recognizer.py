"""From feature matrices to hypotheses, so that an utterance's result does not depend on what it is batched with."""

import math
import sys
from collections.abc import Iterator, Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from icefall_stable.common.console import note_audio
from icefall_stable.common.transfer import to_device
from icefall_stable.decoding.scorers.fusion import Fusion
from icefall_stable.decoding.search.config import Candidate, Hypothesis, SearchConfig
from icefall_stable.decoding.search.searcher import Searcher
from icefall_stable.errors import UserError
from icefall_stable.model.encoder import Encoder, StreamingEncoder
from icefall_stable.model.transducer import Transducer

NOT_FINITE = "the model's output is not finite; `icefall-stable inspect` checks its weights"
BATCH_SECONDS = 40  # suits the segments of long recordings
_FEWEST_ROWS, _FEWEST_GPU_ROWS = 1000, 3000
_BATCHES_PER_SEARCH = 6
_LAST_WORD_FRAMES = 30
_SPEECH_LEVEL = 0.25  # of the way from an utterance's quiet frames to its loud ones


class Recognizer:
    """Runs the encoder and a search on the model's device. A padded batch has at most `max_duration` seconds."""

    def __init__(
        self,
        model: Transducer,
        config: SearchConfig,
        max_duration: float = 200.0,
        fusion: Fusion | None = None,
        max_utterances: int = sys.maxsize,
    ) -> None:
        self.model = model.eval()
        self.searcher = Searcher(model, config, fusion)
        self.front_end = model.encoder.front_end
        self.device = next(model.parameters()).device
        self.frame_seconds = model.encoder.subsampling_factor / self.front_end.frames_per_second  # of an encoder frame
        self._tail_frames = max(
            round(config.tail_padding * self.front_end.frames_per_second), model.encoder.tail_frames
        )
        self._batch_frames, self._max_utterances = max_duration * self.front_end.frames_per_second, max_utterances

    def num_frames(self, feature_frames: int) -> int:
        """Encoder frames that the search gets for an utterance."""
        padded = feature_frames + self._tail_frames if feature_frames else 0
        return self.model.encoder.output_frames(padded)

    def with_last_word(self, features: Tensor) -> Tensor:
        """(T0, dim), and some quiet if it ends in speech. A model trained from scratch may emit a word after it."""
        if not (self.front_end.is_stored and len(features) and self._tail_frames == 0):
            return features
        loudness = self.front_end.loudness(features)
        quiet, loud = loudness.quantile(0.1), loudness.quantile(0.95)
        ends_in_speech = loudness[-3:].max() > quiet.lerp(loud, _SPEECH_LEVEL)
        return self.front_end.with_tail(features, _LAST_WORD_FRAMES) if ends_in_speech else features

    def recognize(self, utterances: Sequence[Tensor]) -> list[Hypothesis | None]:
        """Each utterance is (T0, dim). One too short for the encoder has no tokens; None means non-finite scores."""
        return [paths[0].hypothesis if paths else None for paths in self.nbest(utterances, 1)]

    def nbest(self, utterances: Sequence[Tensor], count: int | None = None) -> list[list[Candidate]]:
        """All paths for each utterance, or the first `count`, best first. One with non-finite scores has none."""
        results = [[Candidate(Hypothesis([], [], []), 0.0)] for _ in utterances]
        for indices, encoder_out, lengths in self._encoded(utterances):
            searches = self.searcher.run(encoder_out, lengths)
            found = self.searcher.nbest(searches, count or self.searcher.config.width)
            for index, paths in zip(indices, found, strict=True):
                results[index] = paths
        return results

    def _encoded(self, utterances: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Several of the encoder's batches as one. A step of a search reads all weights, however few its rows."""

        def encoded(batch: list[Tensor]) -> tuple[Tensor, Tensor]:
            result = self.encode(batch)
            note_audio(sum(map(len, batch)) / self.front_end.frames_per_second, is_part=True)
            return result

        batches = self.batches([len(features) for features in utterances])
        while group := list(islice(batches, _BATCHES_PER_SEARCH)):
            outputs, lengths = zip(*(encoded([utterances[index] for index in batch]) for batch in group), strict=True)
            frames = max(output.size(1) for output in outputs)
            padded = [F.pad(output, (0, 0, 0, frames - output.size(1))) for output in outputs]
            yield [index for batch in group for index in batch], torch.cat(padded), torch.cat(lengths)

    @torch.no_grad()
    def encode(self, utterances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The encoder's output (N, T, D) and lengths (N,)."""
        padded = [self.front_end.with_tail(features, self._tail_frames) for features in utterances]
        lengths = torch.tensor([len(features) for features in padded])
        return self.model.encoder.forward_each(to_device(pad_sequence(padded, batch_first=True), self.device), lengths)

    def batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Indices of the utterances that the encoder can take, longest first."""
        usable = (index for index, length in enumerate(lengths) if self.num_frames(length))
        order = sorted(usable, key=lambda index: -lengths[index])
        while order:
            size = min(max(1, int(self._batch_frames / (lengths[order[0]] + self._tail_frames))), self._max_utterances)
            yield order[:size]
            order = order[size:]


def batch_seconds(model: Transducer) -> float:
    """For the segments of long recordings. With fewer rows, much of the time goes to reading weights or launching."""
    encoder, rows = model.encoder, _FEWEST_GPU_ROWS if next(model.parameters()).is_cuda else _FEWEST_ROWS
    return max(BATCH_SECONDS, rows * encoder.subsampling_factor / encoder.front_end.frames_per_second)


def streaming_encoder(encoder: Encoder) -> StreamingEncoder:
    """`encoder` itself, or `UserError` if it cannot stream."""
    if not (isinstance(encoder, StreamingEncoder) and encoder.can_stream):
        raise UserError(
            "This model is not causal, so it cannot run chunk by chunk. Leave --stream out, or train a model with "
            "--encoder zipformer --causal true."
        )
    encoder.initial_state(1)  # refuses sizes that suit only whole recordings
    return encoder


class StreamingRecognizer(Recognizer):
    """Runs the encoder chunk by chunk, with each utterance of a batch as a stream."""

    @torch.no_grad()
    def encode(self, utterances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        encoder, device = streaming_encoder(self.model.encoder), self.device
        lengths = [self.num_frames(len(features)) for features in utterances]
        chunk_output = round(encoder.chunk_shift / encoder.subsampling_factor)
        num_chunks = math.ceil(max(lengths) / chunk_output)
        width = (num_chunks - 1) * encoder.chunk_shift + encoder.chunk_frames
        padded = torch.stack([self.front_end.with_tail(each, max(width - len(each), 0))[:width] for each in utterances])
        encoder_out = torch.zeros(len(utterances), num_chunks * chunk_output, encoder.output_dim, device=device)
        state = encoder.initial_state(len(utterances))
        chunks = padded.to(device).unfold(1, encoder.chunk_frames, encoder.chunk_shift).unbind(1)
        for number, chunk in enumerate(chunks):
            first = number * chunk_output
            live = max(place for place, length in enumerate(lengths, start=1) if length > first)
            output, state = encoder.step(chunk[:live].transpose(1, 2), [part[:live] for part in state])
            encoder_out[:live, first : first + chunk_output] = output
        return encoder_out, torch.tensor(lengths, device=device)
