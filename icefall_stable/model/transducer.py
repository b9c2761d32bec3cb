"""The whole model. Its state dict has icefall's keys in icefall's order; the losses live elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.conformer.config import ModelConfig
from icefall_stable.model.conformer.encoder import Conformer
from icefall_stable.model.conformer.layers import ScaledDepthwiseConv, ScaledEmbedding, ScaledLinear


class Decoder(nn.Module):
    """The stateless prediction network: it sees only the last `context_size` tokens."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.blank_id = 0
        self.vocab_size = config.vocab_size
        self.context_size = config.context_size
        self.embedding = ScaledEmbedding(config.vocab_size, config.decoder_dim)
        self.conv = None
        if config.context_size > 1:
            self.conv = ScaledDepthwiseConv(config.decoder_dim, config.context_size, bias=False)

    def forward(self, y: Tensor, need_pad: bool = True) -> Tensor:
        """Token ids (N, U) to (N, U, E); without `need_pad`, to (N, U - context_size + 1, E).

        Negative ids count as no token, so a search starts from (-1, ..., -1, blank).
        """
        x = self.embedding(y)
        if self.conv is not None:
            x = self.conv(F.pad(x, (0, 0, self.context_size - 1, 0)) if need_pad else x)
        return x.relu()


class Joiner(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.encoder_proj = ScaledLinear(config.encoder_dim, config.joiner_dim)
        self.decoder_proj = ScaledLinear(config.decoder_dim, config.joiner_dim)
        self.output_linear = ScaledLinear(config.joiner_dim, config.vocab_size)

    def forward(self, encoder_out: Tensor, decoder_out: Tensor, project_input: bool = True) -> Tensor:
        """(..., D) and (..., E), which broadcast, to logits (..., V). Without `project_input` both are (..., J)."""
        if project_input:
            encoder_out, decoder_out = self.encoder_proj(encoder_out), self.decoder_proj(decoder_out)
        return self.output_linear(torch.tanh(encoder_out + decoder_out))


class Transducer(nn.Module):
    """Encoder, decoder and joiner, with the heads that only training uses: the simple loss's two, and CTC's."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Conformer(config)
        self.decoder = Decoder(config)
        self.joiner = Joiner(config)
        self.simple_am_proj = ScaledLinear(config.encoder_dim, config.vocab_size, initial_speed=0.5)
        self.simple_lm_proj = ScaledLinear(config.decoder_dim, config.vocab_size)
        self.ctc_output = ScaledLinear(config.encoder_dim, config.vocab_size) if config.ctc_head else None
