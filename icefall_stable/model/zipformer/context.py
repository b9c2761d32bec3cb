"""What the layers of a stack share in one pass, and what they remember between the chunks of a stream."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Context:
    """T is the number of frames at the stack's rate, and S that of keys, which includes a stream's remembered ones."""

    positions: Tensor  # (T + S, P): the encodings of the offsets from 1 - S to T
    hidden: Tensor  # (N, 1, T or 1, S): true for the keys that a query must not see
    padding: Tensor | None  # (N, T, 1): true past an utterance's end
    chunk: int | None  # frames in a chunk, where the frames are more than one chunk
    count: float | None  # the clock of the schedules; None outside training
    lengths: Tensor | None = None  # (N,) at 50 frames a second, if each utterance must come out as it does alone
    own_lengths: Tensor | None = None  # the same at the stack's rate


class Past:
    """The latest frames (N, frames, C) of one sequence inside a stream."""

    def __init__(self, frames: Tensor) -> None:
        self.frames = frames

    def joined(self, x: Tensor) -> Tensor:
        """The remembered frames followed by `x`. The end of that is remembered in their place."""
        joined = torch.cat([self.frames, x], dim=1)
        self.frames = joined[:, x.size(1) :]
        return joined


def after(past: Past | None, x: Tensor) -> Tensor:
    return x if past is None else past.joined(x)
