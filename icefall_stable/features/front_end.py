"""The interface between audio and an encoder."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor


class FrontEnd(ABC):
    """Turns a waveform into the frames that one kind of encoder reads."""

    name: str
    dim: int
    frames_per_second: float
    padding_value = 0.0

    @abstractmethod
    def __call__(self, samples: np.ndarray) -> Tensor:
        """Features (T0, dim) of mono 16 kHz samples (n,) in [-1, 1]. n may be 0."""

    @property
    def description(self) -> dict[str, Any]:
        """What is stored with a model, so that it is never run on other features than it was trained on."""
        return {"name": self.name, "dim": self.dim, "frames_per_second": self.frames_per_second}

    def with_tail(self, features: Tensor, frames: int) -> Tensor:
        """(T0, dim) followed by `frames` frames of quiet."""
        return torch.cat([features, features[-1].expand(frames, -1)])
