"""What the trainer, the searches and the export need of an encoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from icefall_stable.errors import UserError
from icefall_stable.features.fbank import FBANK
from icefall_stable.features.frames import Frames
from icefall_stable.features.front_end import FrontEnd


@dataclass(frozen=True)
class Progress:
    """How far training has come. `step` counts from 1, and None stands for a fully trained model."""

    step: int | None = None
    warmup: float = 2.0  # the step as a multiple of --warm-step, up to 2


class Encoder(nn.Module, ABC):
    """Draw random numbers only from torch and `random`. Each step seeds those, which makes a resumed run exact."""

    output_dim: int
    subsampling_factor: float  # feature frames for each output frame
    front_end: FrontEnd = FBANK
    progress = Progress()
    tail_frames = 0  # the quiet feature frames that decoding appends at least, for a model that emits late
    recompute: bool | None = None  # activation checkpointing, if it has that; None decides for each batch
    can_stream = False  # whether it is a `StreamingEncoder` that was built to be causal

    @abstractmethod
    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(N, T0, front_end.dim) and (N,) to (N, T, output_dim) and (N,). The padding may hold anything, even NaN."""

    def forward_each(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """For decoding: `forward`, where each utterance comes out as it does alone."""
        return self(features, lengths)

    @abstractmethod
    def output_frames(self, feature_frames: Frames) -> Frames:
        """The output length for an input length; 0 when there are too few frames."""

    def set_progress(self, progress: Progress) -> None:
        """Called before each pass, for warm-ups and schedules."""
        self.progress = progress

    def repeated_layers(self) -> list[nn.Module]:
        """The layers of the stack, from the input upwards."""
        return []

    def layers_to_compile(self) -> list[nn.Module]:
        return self.repeated_layers()

    def train_top_layers(self, count: int | None) -> None:
        """Freeze all that comes before the top `count` layers. 0 freezes the whole encoder, and None nothing."""
        if count is None:
            return
        layers = self.repeated_layers()
        check_layer_count(count, len(layers))
        # Modules are registered in the order in which they run, so what follows the layers is trained with them.
        trained = {id(parameter) for layer in layers[len(layers) - count :] for parameter in layer.parameters()}
        in_layers = {id(parameter) for layer in layers for parameter in layer.parameters()}
        reached = False
        for parameter in self.parameters():
            reached |= id(parameter) in trained
            parameter.requires_grad_(id(parameter) in trained if id(parameter) in in_layers else reached)

    def start_gently(self) -> None:
        """Change the initial weights to suit a short run."""
        raise UserError("This encoder has no --gentle-start. Leave the flag out.")

    def set_chunking(self, chunk_size: int | None, left_context_frames: int | None) -> None:
        """Choose icefall's two sizes for decoding, both whole and streamed. None keeps the default; -1 is no limit."""
        if {chunk_size, left_context_frames} - {None, -1}:
            reason = "has fixed chunks" if self.can_stream else "is not causal"
            raise UserError(
                f"This model {reason}, so --chunk-size and --left-context-frames do not apply. "
                "Leave them out, or train a model with --encoder zipformer --causal true."
            )

    def set_language(self, language: str | None) -> None:
        """Tell a multilingual encoder which language it hears, if it can be told. None leaves that to the model."""

    def chunk_flags(self) -> dict[str, int]:
        """The sizes in force, for the record of a result."""
        return {}


class StreamingEncoder(Encoder):
    """An encoder that can also run chunk by chunk. Each state tensor has the batch as its first axis."""

    can_stream = True
    chunk_frames: int  # the feature frames that one step reads, its look-ahead included
    chunk_shift: int  # the feature frames between the starts of two steps

    @abstractmethod
    def initial_state(self, batch_size: int) -> list[Tensor]: ...

    @abstractmethod
    def step(self, chunk: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """(N, chunk_frames, front_end.dim) to (N, chunk_shift / subsampling_factor, output_dim), and the next state."""


def padding_mask(lengths: Tensor, num_frames: int) -> Tensor:
    """(N, T), true on the frames past each utterance's end."""
    return torch.arange(num_frames, device=lengths.device) >= lengths.unsqueeze(1)


def relative_shift(scores: Tensor) -> Tensor:
    """Scores (N, H, T, T + S) by offset to (N, H, T, S) by key: entry (i, j) is column T - 1 - i + j of row i.

    Reading the rows back as one column shorter starts each one a place further left. The last column is not used.
    """
    batch, heads, frames, width = scores.shape
    return scores.flatten(2)[:, :, frames - 1 : -1].reshape(batch, heads, frames, width - 1)[..., : width - frames]


def parse_layer_count(text: str) -> int | None:
    """The value of --train-encoder-layers, where None stands for all."""
    if text != "all" and not (text.isascii() and text.isdigit() and len(text) < 10):
        raise UserError(f"--train-encoder-layers must be a whole number from 0, or all, not {text!r}.")
    return None if text == "all" else int(text)


def check_layer_count(count: int, available: int) -> None:
    if count > available:
        raise UserError(
            f"--train-encoder-layers is {count}, but this encoder has {available} layers. Give fewer, or all."
        )
