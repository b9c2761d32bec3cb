"""icefall's features: 80 log-mel bins every 10 ms, as lhotse computes them."""

import functools
import math
from typing import Any

import numpy as np
import torch

from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.features.front_end import FrontEnd

FEATURE_DIM = 80
FRAME_SHIFT = 0.01
PADDING_VALUE = math.log(1e-10)
SHIFT_SAMPLES = round(FRAME_SHIFT * SAMPLE_RATE)
VOICE_BINS = slice(5, 60)  # about 150 to 4,000 Hz: no mains hum, and no hiss of "s" to outshine the vowels
# The mel scale is log(1 + f / 700), up to a factor. The bins' centres lie evenly on it, between 20 and 7,600 Hz.
_LOWEST_MEL = math.log1p(20 / 700)
BIN_WIDTH = (math.log1p(7600 / 700) - _LOWEST_MEL) / (FEATURE_DIM + 1)

_WINDOW_SAMPLES, _FFT_SAMPLES, _PREEMPHASIS = 400, 512, 0.97
_FRAMES_AT_ONCE = 256  # whose spectra fit in the processor's cache
_FFT_STEP = 4096


class Fbank(FrontEnd):
    """The features that `prepare` stores."""

    name, dim, frames_per_second, padding_value = "kaldi-fbank", FEATURE_DIM, 100, PADDING_VALUE
    is_stored = True

    def __call__(self, samples: np.ndarray) -> torch.Tensor:
        return compute_fbank(samples)

    def loudness(self, features: torch.Tensor) -> torch.Tensor:
        """The natural logarithm of the voice's power."""
        return features[:, VOICE_BINS].logsumexp(dim=1)


FBANK = Fbank()


def count_frames(num_samples: int) -> int:
    return (num_samples + SHIFT_SAMPLES // 2) // SHIFT_SAMPLES


def lhotse_fbank(samples: np.ndarray | torch.Tensor) -> torch.Tensor:
    """The definition of `compute_fbank`. These are the ones to store, as utterances are known again by their bits."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _extractor().extract(_filling_a_window(samples)[None], SAMPLE_RATE)[: count_frames(len(samples))]


def compute_fbank(samples: np.ndarray | torch.Tensor) -> torch.Tensor:
    """Features (T0, 80) of mono 16 kHz samples (n,) in [-1, 1], with T0 = round(n / 160). n may be 0.

    Frame t is centred on sample 160 t + 80, with the audio mirrored at its ends. It loses its mean, is pre-emphasised
    and windowed, and gives log(max(filters @ |FFT|^2, eps)).
    """
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        waveform, before = _filling_a_window(samples), (_WINDOW_SAMPLES - SHIFT_SAMPLES) // 2
        mirrored = torch.cat([waveform[:before].flip(0), waveform, waveform[-_WINDOW_SAMPLES:].flip(0)])
        frames = mirrored.unfold(0, _WINDOW_SAMPLES, SHIFT_SAMPLES)[: count_frames(len(samples))]
        energies, (window, filters) = frames.new_empty(len(frames), FEATURE_DIM), _window_and_filters()
        padded = frames.new_zeros(min(len(frames), _FRAMES_AT_ONCE), _FFT_SAMPLES)
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            block = frames[first : first + _FRAMES_AT_ONCE]
            block, own = block - block.mean(dim=1, keepdim=True), padded[: len(block)]
            # The window is 0 at a frame's first sample, which has none before it.
            torch.sub(block[:, 1:], _PREEMPHASIS * block[:, :-1], out=own[:, 1:_WINDOW_SAMPLES]).mul_(window[1:])
            spectra = torch.fft.rfft(own)
            powers = spectra.real.square().addcmul_(spectra.imag, spectra.imag)
            torch.mm(powers, filters, out=energies[first : first + _FRAMES_AT_ONCE])
        return energies.clamp_min_(torch.finfo(torch.float32).eps).log_()


def filter_bins(samples: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """Samples (..., n) with the amplitude in each mel bin multiplied by its gain (..., 80), and no delay."""
    size = (samples.size(-1) // _FFT_STEP + 2) * _FFT_STEP  # a quick length, with room so that the ends do not meet
    hertz = torch.fft.rfftfreq(size, 1 / SAMPLE_RATE, device=samples.device)
    bins = _in_bins(hertz).round().long().clamp(0, FEATURE_DIM - 1)
    return torch.fft.irfft(torch.fft.rfft(samples, size) * gains[..., bins], size)[..., : samples.size(-1)]


def _in_bins(hertz: torch.Tensor) -> torch.Tensor:
    """Whole numbers at the bins' centres."""
    return ((hertz / 700).log1p() - _LOWEST_MEL) / BIN_WIDTH - 1


def _filling_a_window(samples: np.ndarray | torch.Tensor) -> torch.Tensor:
    """With less than that, there is too little to mirror."""
    waveform = torch.as_tensor(samples, dtype=torch.float32)
    return torch.nn.functional.pad(waveform, (0, lack)) if (lack := _WINDOW_SAMPLES - len(waveform)) > 0 else waveform


@functools.cache
def _window_and_filters() -> tuple[torch.Tensor, torch.Tensor]:
    """Kaldi's "povey" window (400,), and the triangular filters (257, 80)."""
    bins = _in_bins(torch.fft.rfftfreq(_FFT_SAMPLES, 1 / SAMPLE_RATE, dtype=torch.float64))
    filters = (1 - (bins[:, None] - torch.arange(FEATURE_DIM)).abs()).clamp(min=0)
    return torch.hann_window(_WINDOW_SAMPLES, periodic=False, dtype=torch.float32).pow(0.85), filters.float()


@functools.cache
def _extractor() -> Any:
    import lhotse

    return lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=FEATURE_DIM))
