"""The whole model. An encoder of any family, a decoder and a joiner; the losses live elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.errors import UserError
from icefall_stable.model.encoder import Encoder
from icefall_stable.model.predictor import Predictor, WindowedPredictor
from icefall_stable.model.scaled import ScaledDepthwiseConv, ScaledEmbedding, ScaledLinear
from icefall_stable.model.topology import Topology


class Base(NamedTuple):
    """A published model that another is built from."""

    name: str
    revision: str
    licence: str | None


class TransducerConfig(ABC):
    """Everything needed to build a model. Each family derives a frozen dataclass of plain values, which is stored.

    The default decoder, joiner and heads are those of icefall's stateless5. Others must offer `get_weight()` and
    `get_bias()` on their linear layers, as the losses and the native searches read the weights themselves.
    """

    family: ClassVar[str]
    vocab_size: int
    decoder_dim: int
    joiner_dim: int
    context_size: int  # of the default decoder
    ctc_head: bool

    @property
    @abstractmethod
    def output_dim(self) -> int:
        """The width of the encoder's output."""

    @property
    def own_topology(self) -> Topology | None:
        """One that its layers leave no choice about, such as CTC. Otherwise a run's --rnnt-type decides."""
        return None

    @property
    def has_simple_joiner(self) -> bool:
        """Without one, training finds the band for pruning with the joiner itself."""
        return True

    @property
    def published_tokens(self) -> int:
        """How many of the first tokens are those of a published model, which writes in a style of its own."""
        return 0

    @property
    def origin(self) -> tuple[str, str] | None:
        """The name and revision of a published model that gives text, if this one is built from one."""
        return None

    @property
    def spoken(self) -> str:
        """The language that a published model was told in training, and is told unless the user names another."""
        return ""

    @property
    def own_letters(self) -> str:
        """Those of its training texts that are not in that language's alphabet. It may still write them."""
        return ""

    @property
    def base(self) -> Base | None:
        return None

    @abstractmethod
    def build_encoder(self) -> Encoder: ...

    def build_decoder(self) -> Predictor:
        return Decoder(self)

    def build_joiner(self) -> "Joiner":
        return Joiner([ScaledLinear(*shape) for shape in self.joiner_shapes()])

    def build_head(self, name: str, input_dim: int) -> nn.Module:
        """The layer to the vocabulary that is called `simple_am_proj`, `simple_lm_proj` or `ctc_output`."""
        return ScaledLinear(input_dim, self.vocab_size, initial_speed=0.5 if name == "simple_am_proj" else 1.0)

    def complete(self, model: "Transducer") -> None:  # noqa: B027
        """Called once the model has all its modules."""

    def joiner_shapes(self) -> list[tuple[int, int]]:
        """The widths of the input and the output of each of `Joiner`'s layers. Durations follow the tokens."""
        durations = self.own_topology.durations if self.own_topology else ()
        return [
            (self.output_dim, self.joiner_dim),
            (self.decoder_dim, self.joiner_dim),
            (self.joiner_dim, self.vocab_size + len(durations)),
        ]

    def for_run(self, trained_layers: int | None, seconds_per_step: float) -> "TransducerConfig":
        """For a model built to suit --train-encoder-layers (None is all), or the audio in all ranks' batches."""
        return self

    def for_language(self, spoken: str, own_letters: str) -> "TransducerConfig":
        """For a model that can be told its language."""
        return self

    def describe(self) -> str:
        return f"a {self.family} encoder of width {self.output_dim}"


class Decoder(WindowedPredictor):
    """icefall's stateless decoder: an embedding, a depthwise convolution over `context_size` tokens, and a ReLU."""

    def __init__(self, config: TransducerConfig) -> None:
        super().__init__(config.context_size)
        self.embedding = ScaledEmbedding(config.vocab_size, config.decoder_dim)
        self.conv = ScaledDepthwiseConv(config.decoder_dim, self.window, bias=False) if self.window > 1 else None

    def forward(self, tokens: Tensor, need_pad: bool = True) -> Tensor:
        x = self.embedding(tokens)
        if self.conv is not None:
            x = self.conv(F.pad(x, (0, 0, self.window - 1, 0)) if need_pad else x)
        return x.relu()

    def token_tables(self) -> Tensor | None:
        embedding = self.embedding.get_weight()
        return embedding[None] if self.conv is None else self.conv.get_weight().permute(2, 1, 0) * embedding


class Joiner(nn.Module):
    """output_linear(activation(encoder_proj(x) + decoder_proj(y))), where the activation is "tanh" or "relu"."""

    def __init__(self, layers: Sequence[Any], activation: str = "tanh") -> None:
        super().__init__()
        self.encoder_proj, self.decoder_proj, self.output_linear = layers
        self.activation = activation

    def forward(self, encoder_out: Tensor, decoder_out: Tensor, project_input: bool = True) -> Tensor:
        """(..., D) and (..., E), which broadcast, to logits (..., V). Without `project_input` both are (..., J)."""
        if project_input:
            encoder_out, decoder_out = self.encoder_proj(encoder_out), self.decoder_proj(decoder_out)
        return self.output_linear(getattr(torch, self.activation)(encoder_out + decoder_out))


class Outputs(NamedTuple):
    """What the losses read. Each is None where the model lacks its layers, or was not asked for it."""

    am: Tensor | None = None  # (N, T, J), the two sides of the joiner
    lm: Tensor | None = None  # (N, S + 1, J)
    simple_am: Tensor | None = None  # (N, T, V), those of the simple joiner, which adds them
    simple_lm: Tensor | None = None  # (N, S + 1, V)
    ctc_logits: Tensor | None = None  # (N, T, V)


class Transducer(nn.Module):
    """Encoder, decoder and joiner, with the heads that only training uses: the simple loss's two, and CTC's."""

    def __init__(self, config: TransducerConfig, topology: Topology) -> None:
        super().__init__()
        self.config, self.topology = config, config.own_topology or topology
        self.encoder = config.build_encoder()
        if self.topology.has_joiner:
            self.decoder = config.build_decoder()
            self.joiner = config.build_joiner()
        if self.topology.has_joiner and config.has_simple_joiner:
            self.simple_am_proj = config.build_head("simple_am_proj", config.output_dim)
            self.simple_lm_proj = config.build_head("simple_lm_proj", config.decoder_dim)
        self.ctc_output = config.build_head("ctc_output", config.output_dim) if config.ctc_head else None
        config.complete(self)
        if config.spoken:
            self.set_language(config.spoken)

    def set_language(self, language: str | None) -> None:
        """An encoder that cannot be told the model's own language has been trained on it without."""
        with suppress(*[UserError] * (language == self.config.spoken)):
            self.encoder.set_language(language)

    def keep_language(self, spoken: str, own_letters: str) -> None:
        """Make this the model's own language, which its checkpoints record. "" is none."""
        self.config = self.config.for_language(spoken, own_letters)
        self.set_language(self.config.spoken or None)

    def outputs(self, encoder_out: Tensor, tokens: Tensor | None, with_ctc: bool) -> Outputs:
        """From (N, T, D) and `tokens` (N, S + 1), which begin with a blank. Without them only the CTC head runs."""
        outputs = Outputs()
        if tokens is not None:
            decoder_out = self.decoder(tokens)
            simple: tuple[Tensor, ...] = ()
            if self.config.has_simple_joiner:
                simple = self.simple_am_proj(encoder_out), self.simple_lm_proj(decoder_out)
            outputs = Outputs(self.joiner.encoder_proj(encoder_out), self.joiner.decoder_proj(decoder_out), *simple)
        return outputs._replace(ctc_logits=self.ctc_output(encoder_out)) if with_ctc and self.ctc_output else outputs

    def predict(self, tokens: Tensor) -> Tensor:
        """Token ids (N, U), from a blank on, to the decoder's outputs as the joiner takes them (N, U, J)."""
        return self.joiner.decoder_proj(self.decoder(tokens))

    def token_layers(self) -> tuple[str, ...]:
        """How the names of the weights begin that mean nothing with another vocabulary."""
        in_decoder = [f"decoder.{name}." for name in self.decoder.token_layers] if self.topology.has_joiner else []
        return *in_decoder, "joiner.output_linear.", "simple_am_proj.", "simple_lm_proj.", "ctc_output."
