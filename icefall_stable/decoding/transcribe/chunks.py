"""From samples that arrive in any pieces to what an encoder reads."""

from fractions import Fraction

import numpy as np
import soxr
import torch
from torch import Tensor

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.data.audio import AudioError
from icefall_stable.decoding.transcribe.recordings import check_sample_rate
from icefall_stable.features.fbank import SHIFT_SAMPLES
from icefall_stable.features.sound import Sound
from icefall_stable.features.speech import (
    FRAMES_PER_SECOND,
    Kind,
    LiveSound,
    Segment,
    SegmentConfig,
    Voice,
    find_pauses,
    split_at_pauses,
    split_part,
)
from icefall_stable.model.encoder import StreamingEncoder

_FRAMES_BEFORE = 2  # whose samples a frame of the front end may depend on
_LOOK_EVERY = 20 * SHIFT_SAMPLES
_KEPT_PAUSE = 0.6  # the share of --min-pause that stays with the speech before it
_LONGEST_LEAD, _KEPT_LEAD = 2.0, 0.5  # seconds of quiet before speech


class Inlet:
    """Holds a stream's samples at 16 kHz."""

    def __init__(self) -> None:
        self._rate: int | None = None
        self._resampler: soxr.ResampleStream | None = None
        self._held, self._held_from = np.zeros(0, np.float32), 0  # from this frame on
        self.seconds, self.has_ended = Fraction(0), False

    def check(self, samples: np.ndarray, sample_rate: int) -> None:
        check_sample_rate(sample_rate)
        if not (np.abs(samples) < 1e6).all():
            raise AudioError(
                "The stream was given samples that are huge, infinite or not a number. Check their source."
            )
        if self._rate not in (None, sample_rate):
            raise AudioError(
                f"The stream began at {self._rate} Hz, and cannot go on at {sample_rate}. Start a new one."
            )

    def add(self, samples: np.ndarray, sample_rate: int) -> None:
        """Mono floats (n,) that have passed `check`."""
        if self._rate is None and sample_rate != SAMPLE_RATE:
            self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, num_channels=1)
        self._rate, self.seconds = sample_rate, self.seconds + Fraction(len(samples), int(sample_rate))
        self._hold(samples)

    def end(self) -> None:
        self._hold(np.zeros(0, np.float32), last=True)
        self.has_ended = True

    def _hold(self, samples: np.ndarray, last: bool = False) -> None:
        if self._resampler:
            samples = self._resampler.resample_chunk(np.ascontiguousarray(samples, np.float32), last=last)
        self._held = np.concatenate([self._held, samples])


class Chunker(Inlet):
    """A causal encoder's chunks of features.

    Each chunk comes from its own fixed span of samples, so how those were cut up cannot change a bit of it. A frame of
    the front end may depend on the samples of the two frames before it and the one after it, and on no others.
    """

    def __init__(self, encoder: StreamingEncoder) -> None:
        super().__init__()
        self._front_end, self._width, self._shift = encoder.front_end, encoder.chunk_frames, encoder.chunk_shift
        self._hop = round(SAMPLE_RATE / self._front_end.frames_per_second)
        self._next = 0  # the next chunk's first frame
        self._quiet = torch.zeros(0, self._front_end.dim)  # the frame that the front end would pad with
        self.num_frames: int | None = None  # known once the audio has ended
        self._sound, self._judged = LiveSound(), 0  # samples
        self.kind: Kind = "speech"  # of the chunk that was last taken

    def end(self) -> None:
        super().end()
        self.num_frames = self._held_from + len(self._front_end(self._held))

    @property
    def has_chunk(self) -> bool:
        """After the end there always is one, filled up with quiet."""
        return self.num_frames is not None or len(self._held) >= self._needed

    def take(self) -> Tensor:
        """The next chunk (chunk_frames, dim)."""
        features = self._front_end(self._held[: self._needed])[self._next - self._held_from :][: self._width]
        self._quiet = self._front_end.with_tail(torch.cat([self._quiet, features]), 1)[-1:]
        if len(new := self._held[self._judged - self._held_from * self._hop : self._needed]):
            self.kind, self._judged = self._sound.accept(new), self._judged + len(new)
        self._next += self._shift
        first = max(self._next - _FRAMES_BEFORE, 0)
        self._held, self._held_from = self._held[(first - self._held_from) * self._hop :], first
        return torch.cat([features, self._quiet.expand(self._width - len(features), -1)])

    @property
    def _needed(self) -> int:
        return (self._next + self._width + 1 - self._held_from) * self._hop


class PauseCutter(Inlet):
    """The speech between pauses, as soon as each pause has lasted `min_pause`.

    It looks at fixed moments, so how the samples were cut up changes nothing.
    """

    def __init__(self, config: SegmentConfig) -> None:
        super().__init__()
        self._config, self._seen = config, 0  # of the held samples
        self._voice, self._is_all_pause = Voice(), False

    def take(self) -> list[Segment]:
        """The segments with speech that have ended since the last call."""
        segments = []
        while self._seen + _LOOK_EVERY <= len(self._held):
            self._voice.accept(self._held[self._seen : self._seen + _LOOK_EVERY])
            self._seen += _LOOK_EVERY
            if cut := self._cut(Sound(self._held[: self._seen])):
                segments += self._release(cut * SHIFT_SAMPLES)
        if self.has_ended:
            self._voice.accept(self._held[self._seen :])
            segments += self._release(len(self._held))
        return segments

    def _cut(self, sound: Sound) -> int:
        """The frame at which to cut, or 0 to wait."""
        config = self._config
        if len(sound) > config.max_segment * FRAMES_PER_SECOND:
            return len(next(split_at_pauses([sound], config)).sound)
        self._voice.forget(self._held_from)
        held = Segment(self._held_from, sound, False)
        for start, end in np.array(find_pauses(held, config.min_pause, self._voice)).reshape(-1, 2) - held.seconds[0]:
            if start > 0 or end > _LONGEST_LEAD:
                moment = start + _KEPT_PAUSE * config.min_pause if start else end - _KEPT_LEAD
                self._is_all_pause = not start
                return round(moment * FRAMES_PER_SECOND)
        return 0

    def _release(self, count: int) -> list[Segment]:
        sound, start = Sound(self._held[:count]), self._held_from
        self._held, self._held_from, self._seen = self._held[count:], start + len(sound), max(self._seen - count, 0)
        is_pause, self._is_all_pause = self._is_all_pause, False
        segments = [one for one in split_part(sound, start, self._voice, self._config, is_pause) if not one.silent]
        # Between two cuts, a word would have a whole pause around it. This is a breath, or the last word's echo.
        is_scrap = start > 0 and len(self._held) > 0 and len(sound) < self._config.min_pause * FRAMES_PER_SECOND
        return [one._replace(voiceless=True) for one in segments] if is_scrap else segments
