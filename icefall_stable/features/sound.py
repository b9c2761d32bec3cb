"""What a front end is given: an utterance or a piece of a recording."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from icefall_stable.features.fbank import SHIFT_SAMPLES, compute_fbank, count_frames
from icefall_stable.features.front_end import FrontEnd


class Sound:
    """Mono samples (n,) at 16 kHz, their fbank features (T0, 80), or both. Places in it are counted in fbank frames.

    Features that are at hand are not computed again, and stand in for the samples where only they were stored.
    """

    def __init__(self, samples: np.ndarray | None = None, fbank: np.ndarray | None = None) -> None:
        self._samples, self._fbank = samples, fbank

    @classmethod
    def joined(cls, parts: Sequence["Sound"]) -> "Sound":
        samples = [part._samples for part in parts if part._samples is not None]
        return cls(np.concatenate(samples) if samples else None, np.concatenate([part.fbank for part in parts]))

    @property
    def samples(self) -> np.ndarray:
        if self._samples is None:
            raise ValueError("only its features are at hand")
        return self._samples

    @property
    def has_samples(self) -> bool:
        return self._samples is not None

    @property
    def fbank(self) -> np.ndarray:
        if self._fbank is None:
            self._fbank = compute_fbank(self.samples).numpy()
        return self._fbank

    def __len__(self) -> int:
        return count_frames(len(self.samples)) if self._fbank is None else len(self._fbank)

    def part(self, first: int, end: int) -> "Sound":
        samples = None if self._samples is None else self._samples[first * SHIFT_SAMPLES : end * SHIFT_SAMPLES]
        return Sound(samples, self.fbank[first:end])

    def features(self, front_end: FrontEnd) -> np.ndarray:
        """The model's input (T0, dim)."""
        return self.fbank if front_end.is_stored else front_end(self.samples).numpy()


class ModelInput(Sound):
    """What is left of a sound once it has been cut: its length, and what one front end makes of it."""

    def __init__(self, sound: Sound, front_end: FrontEnd) -> None:
        super().__init__()
        self._length, self._features = len(sound), sound.features(front_end).copy()  # a view would keep its recording

    def __len__(self) -> int:
        return self._length

    def features(self, front_end: FrontEnd) -> np.ndarray:
        return self._features


def stream_sounds(blocks: Iterable[np.ndarray]) -> Iterator[Sound]:
    """The joined blocks of samples piece by piece, with the fbank features that they have as a whole."""
    # A frame's window reaches less than one shift beyond its own, so only a piece's first and last frames are wrong.
    held, done = np.zeros(0, np.float32), 0
    for block in blocks:
        if (whole := len(held) // SHIFT_SAMPLES) > 100:
            yield Sound(held).part(done, whole - 2)
            held, done = held[(whole - 3) * SHIFT_SAMPLES :], 1
        held = np.concatenate([held, block])
    yield Sound(held).part(done, count_frames(len(held)))
