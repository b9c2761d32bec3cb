"""Audio files or samples to transcripts, in bounded memory whatever their length."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.trained import load_trained
from icefall_stable.data.audio import SAMPLE_RATE, AudioError
from icefall_stable.data.records import printable
from icefall_stable.decoding.recognizer import NOT_FINITE, Recognizer
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.decoding.segments import FRAMES_PER_SECOND, Segment, SegmentConfig, split_at_pauses
from icefall_stable.decoding.transcribe.recordings import (
    SampleQueue,
    array_samples,
    file_samples,
    find_recordings,
    stream_features,
)
from icefall_stable.decoding.transcribe.transcript import Failure, Transcript, Word, timed_words
from icefall_stable.errors import UserError
from icefall_stable.features.fbank import Fbank

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

# Segments wait until there is enough audio to batch those of like length together.
_POOL_SECONDS = 300
_BATCH_SECONDS = 40


@dataclass
class _Recording:
    """One whose segments are being read or decoded."""

    path: str | None
    words: list[Word] = field(default_factory=list)
    frames: int = 0
    silent_frames: int = 0
    error: str | None = None

    def result(self) -> Transcript | Failure:
        if self.error is not None:
            return Failure(self.path, self.error)
        seconds = self.frames / FRAMES_PER_SECOND, self.silent_frames / FRAMES_PER_SECOND
        return Transcript(self.path, *seconds, tuple(self.words))


class Transcriber:
    """Transcribes with a checkpoint file, or with the average that `decode` would take from an experiment folder.

    Further keywords are the search's flags, as in `decoding_method="modified_beam_search"`.
    """

    def __init__(
        self,
        checkpoint: PathLike | CheckpointChoice,
        *,
        bpe_model: PathLike | None = None,
        device: str = "auto",
        max_segment: float = SegmentConfig.max_segment,
        min_pause: float = SegmentConfig.min_pause,
        **search: Any,
    ) -> None:
        search_config, self._segment_config = SearchConfig(**search), SegmentConfig(max_segment, min_pause)
        if not isinstance(checkpoint, CheckpointChoice) and Path(checkpoint).is_dir():
            checkpoint = CheckpointChoice(exp_dir=Path(checkpoint))
        source = checkpoint if isinstance(checkpoint, CheckpointChoice) else Path(checkpoint)
        trained = load_trained(source, None if bpe_model is None else Path(bpe_model), device)
        self._recognizer = Recognizer(trained.model, search_config, trained.rnnt_type, _BATCH_SECONDS)
        self._tokenizer = trained.tokenizer
        self._frame_seconds = trained.model.encoder.subsampling_factor / self._recognizer.front_end.frames_per_second

    def transcribe(self, audio: PathLike | np.ndarray | Tensor, sample_rate: int = SAMPLE_RATE) -> Transcript:
        """One file, or an array of samples at `sample_rate`. Raises `UserError` if it cannot be transcribed."""
        if isinstance(audio, str | os.PathLike):
            (result,) = self._run([(_Recording(os.fspath(audio)), file_samples(Path(audio)))])
        else:
            (result,) = self._run([(_Recording(None), array_samples(audio, sample_rate))])
        if isinstance(result, Failure):
            raise UserError(result.error)
        return result

    def transcribe_files(self, paths: PathLike | Iterable[PathLike]) -> Iterator[Transcript | Failure]:
        """A result for each file, and for each audio file in each folder, in order. A bad file stops nothing."""
        return self._run(_open_all([paths] if isinstance(paths, str | os.PathLike) else paths))

    def _run(self, sources: Iterable[tuple[_Recording, Iterable[np.ndarray]]]) -> Iterator[Transcript | Failure]:
        waiting: deque[_Recording] = deque()
        pool: list[tuple[_Recording, Segment, Tensor]] = []
        pooled_frames = 0
        for recording, samples in sources:
            for segment, model_input in self._segments(recording, samples):
                pool.append((recording, segment, model_input))
                pooled_frames += len(segment.features)
                if pooled_frames > _POOL_SECONDS * FRAMES_PER_SECOND:
                    self._decode(pool)
                    pool, pooled_frames = [], 0
                    while waiting:
                        yield waiting.popleft().result()
                    if (seconds := recording.frames // FRAMES_PER_SECOND) >= _POOL_SECONDS:
                        logger.info("%s: %d minutes done", printable(recording.path or "The audio"), seconds // 60)
            waiting.append(recording)
        self._decode(pool)
        yield from (recording.result() for recording in waiting)

    def _segments(self, recording: _Recording, samples: Iterable[np.ndarray]) -> Iterator[tuple[Segment, Tensor]]:
        """Those that may hold speech, each with the model's input. Pauses are always found in log-mel energies."""
        front_end, queue = self._recognizer.front_end, SampleQueue()
        try:
            features = stream_features(queue.filled_from(samples), recording.path or "The audio")
            for segment in split_at_pauses(features, self._segment_config):
                recording.frames += len(segment.features)
                own_samples = queue.take(len(segment.features))
                if segment.silent:
                    recording.silent_frames += len(segment.features)
                else:
                    yield segment, segment.features if isinstance(front_end, Fbank) else front_end(own_samples)
        except AudioError as error:
            recording.error = str(error)
        except OSError as error:
            recording.error = f"{recording.path} cannot be read ({error.strerror}). Check the path and its permissions."

    def _decode(self, pool: list[tuple[_Recording, Segment, Tensor]]) -> None:
        hypotheses = self._recognizer.recognize([model_input for *_, model_input in pool])
        for (recording, segment, _), hypothesis in zip(pool, hypotheses, strict=True):
            start, end = segment.start / FRAMES_PER_SECOND, (segment.start + len(segment.features)) / FRAMES_PER_SECOND
            if hypothesis is None:
                recording.error = f"{recording.path or 'The audio'}, from {start:.2f} s: {NOT_FINITE}."
            else:
                recording.words += timed_words(hypothesis, self._tokenizer, start, end, self._frame_seconds)


def _open_all(paths: Iterable[PathLike]) -> Iterator[tuple[_Recording, Iterable[np.ndarray]]]:
    for path in paths:
        try:
            files = find_recordings(Path(path))
        except (AudioError, OSError) as error:
            yield _Recording(os.fspath(path), error=str(error)), []
        else:
            yield from ((_Recording(str(file)), file_samples(file)) for file in files)
