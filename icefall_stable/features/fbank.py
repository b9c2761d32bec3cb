"""icefall's features: 80 log-mel bins every 10 ms, computed by lhotse."""

import functools
import math
from typing import Any

import numpy as np
import torch

from icefall_stable.data.audio import SAMPLE_RATE

FEATURE_DIM = 80
FRAME_SHIFT = 0.01
PADDING_VALUE = math.log(1e-10)

_SHIFT_SAMPLES = round(FRAME_SHIFT * SAMPLE_RATE)
_WINDOW_SAMPLES = 400


def count_frames(num_samples: int) -> int:
    return (num_samples + _SHIFT_SAMPLES // 2) // _SHIFT_SAMPLES


def compute_fbank(samples: np.ndarray | torch.Tensor) -> torch.Tensor:
    """Features (T0, 80) of mono 16 kHz samples (n,) in [-1, 1], with T0 = round(n / 160). n may be 0."""
    waveform = torch.as_tensor(samples, dtype=torch.float32)
    # lhotse mirrors the edges, and reads out of bounds when there is less than a window to mirror.
    padded = torch.nn.functional.pad(waveform, (0, max(0, _WINDOW_SAMPLES - len(waveform))))
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return _extractor().extract(padded.unsqueeze(0), SAMPLE_RATE)[: count_frames(len(waveform))]


@functools.cache
def _extractor() -> Any:
    from lhotse import Fbank, FbankConfig

    return Fbank(FbankConfig(num_mel_bins=FEATURE_DIM))
