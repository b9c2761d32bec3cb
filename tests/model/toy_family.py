"""A whole family of models, defined outside the package: one convolution over magnitude spectra."""

from dataclasses import dataclass

import torch
from torch import nn

from icefall_stable.features.front_end import FrontEnd
from icefall_stable.model.encoder import Encoder, padding_mask
from icefall_stable.model.family import Family, FamilyOptions
from icefall_stable.model.transducer import TransducerConfig
from icefall_stable.options import option


class Spectrum(FrontEnd):
    name, dim, frames_per_second = "spectrum", 161, 50

    def __call__(self, samples):
        frames = torch.tensor(samples[: len(samples) // 320 * 320]).view(-1, 320)
        return torch.fft.rfft(frames).abs().log1p() if len(frames) else torch.zeros(0, self.dim)


class ToyEncoder(Encoder):
    front_end, subsampling_factor = Spectrum(), 2

    def __init__(self, width):
        super().__init__()
        self.output_dim, self.conv = width, nn.Conv1d(Spectrum.dim, width, 5, stride=2, padding=2)
        self.register_buffer("order", torch.arange(Spectrum.dim))  # an integer buffer, which has no average

    def output_frames(self, feature_frames):
        return (feature_frames + 1) // 2

    def forward(self, features, lengths):
        x = features.masked_fill(padding_mask(lengths, features.size(1))[..., None], 0)
        return self.conv(x[:, :, self.order].mT).mT.relu(), self.output_frames(lengths)


@dataclass(frozen=True)
class ToyConfig(TransducerConfig):
    family, decoder_dim, joiner_dim, context_size = "toy", 32, 32, 1
    vocab_size: int
    ctc_head: bool
    encoder_dim: str = "wide"
    output_dim = property(lambda self: {"narrow": 8, "wide": 48}[self.encoder_dim])

    def build_encoder(self):
        return ToyEncoder(self.output_dim)


@dataclass(frozen=True)
class ToyOptions(FamilyOptions):
    config_class = ToyConfig
    encoder_dim: str | None = option(None, "a word, where the Conformer's is a number", choices=("narrow", "wide"))


class ToyFamily(Family):
    options_class = ToyOptions
