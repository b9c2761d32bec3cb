"""What a checkpoint records of a model on a pretrained encoder, and how the model is built from that."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from icefall_stable.errors import UserError
from icefall_stable.model.encoder import check_layer_count
from icefall_stable.model.predictor import Predictor
from icefall_stable.model.pretrained.adapters import leave_out
from icefall_stable.model.pretrained.backbones import Backbone, architecture
from icefall_stable.model.pretrained.encoder import PretrainedEncoder, StreamingPretrainedEncoder
from icefall_stable.model.pretrained.fastconformer import CausalFastConformer, sizes_in
from icefall_stable.model.pretrained.head import Head
from icefall_stable.model.pretrained.kept_decoder import LstmDecoder, context_free_joiner
from icefall_stable.model.pretrained.source import Source, plain_settings
from icefall_stable.model.pretrained.whole import (
    FASTCONFORMERS,
    JOINER_ACTIVATION,
    LstmPredictor,
    Top,
    load_modules,
    published_top,
    top_weights,
)
from icefall_stable.model.scaled import UnscaledLinear
from icefall_stable.model.topology import CTC, REGULAR_LONG_FRAMES, Topology, with_durations
from icefall_stable.model.transducer import Base, Joiner, Transducer, TransducerConfig


@dataclass(frozen=True)
class PretrainedConfig(TransducerConfig):
    family = "pretrained"

    pretrained: str  # a hub id or an absolute path; in an export, only that path's last part
    pretrained_revision: str
    licence: str | None
    model_settings: str = field(repr=False)  # its config.json
    extractor_settings: str = field(repr=False)  # and its feature extractor's
    backbone_dim: int
    backbone_layers: int
    vocab_size: int
    ctc_head: bool = False
    tuned_stages: int = 0  # the top stages, whose weights may differ from the published ones
    self_contained: bool = False  # whether the state dict has the other stages too
    keep_decoder: bool = False
    whole: bool = False  # whether the decoder and joiner, or the CTC head, are the published ones, with its tokens
    durations: tuple[int, ...] = ()  # of a whole token-and-duration transducer
    lora_rank: int = 0  # of the adapters on the tuned stages; without any, their own weights are trained
    frozen_top: bool = False  # whether a whole model's decoder and joiner, or CTC head, are left as published
    output_rate: float = 0.0  # with new tokens, the output layer's learning rate over that of the adapters
    lstm_layers: int = 0  # of its own decoder; a whole model without any is a CTC model
    head_dim: int = 192
    head_layers: int = 3
    decoder_dim: int = 192
    joiner_dim: int = 192
    context_size: int = 2
    dropout: float = 0.15
    pretrained_lr_factor: float = 0.03
    spoken: str = ""
    own_letters: str = ""

    @classmethod
    def as_published(cls, source: Source) -> "PretrainedConfig":
        top = Outline.of(source).whole_top(source)
        return cls(
            **published_facts(source),
            whole=True,
            vocab_size=top.vocab_size,
            ctc_head=not top.lstm_layers,
            durations=top.durations,
            lstm_layers=top.lstm_layers,
            decoder_dim=top.width,
            joiner_dim=top.width,
        )

    @property
    def settings(self) -> dict[str, Any]:
        return plain_settings(json.loads(self.model_settings))

    @property
    def has_head(self) -> bool:
        """Whether new layers follow the published encoder."""
        return not (self.whole or self.keep_decoder)

    @property
    def has_simple_joiner(self) -> bool:
        return not self.whole

    @property
    def train_decoder(self) -> bool:
        return not self.frozen_top

    @property
    def top(self) -> Top | None:
        return Top.of(self.pretrained, self.settings)

    @property
    def published_tokens(self) -> int:
        return top.vocab_size if self.whole and (top := self.top) else 0

    @property
    def new_tokens(self) -> int:
        return self.vocab_size - self.published_tokens if self.whole else 0

    @property
    def origin(self) -> tuple[str, str] | None:
        gives_text = self.top or self.settings["model_type"] == "whisper"
        return (self.pretrained, self.pretrained_revision) if gives_text else None

    @property
    def base(self) -> Base:
        return Base(self.pretrained, self.pretrained_revision, self.licence)

    @property
    def own_topology(self) -> Topology | None:
        if not self.whole:
            return None
        return with_durations(self.durations) if self.durations else REGULAR_LONG_FRAMES if self.lstm_layers else CTC

    @property
    def output_dim(self) -> int:
        return self.head_dim if self.has_head else self.backbone_dim

    @property
    def heard_stages(self) -> list[int]:
        """A new head also hears two earlier layers, as the last suits the task that it was trained for, not ours."""
        shares = (2 / 3, 5 / 6, 1) if self.has_head else (1,)
        return sorted({round(self.backbone_layers * share) for share in shares})

    def describe(self) -> str:
        tuned = min(self.tuned_stages, self.backbone_layers)
        return (
            f"{self.pretrained} (revision {self.pretrained_revision[:12]}, licence {self.licence or 'not stated'}) "
            f"with {tuned} of its {self.backbone_layers} layers trained"
            + f" through adapters of rank {self.lora_rank}" * bool(self.lora_rank and tuned)
            + f", and {self.new_tokens} new tokens" * bool(self.new_tokens)
        )

    def for_run(self, trained_layers: int | None, seconds_per_step: float) -> "PretrainedConfig":
        check_layer_count(trained_layers or 0, self.backbone_layers)
        stages = self.backbone_layers + 1 if trained_layers is None else trained_layers
        return replace(self, tuned_stages=max(self.tuned_stages, stages), frozen_top=self.frozen_top and stages > 0)

    def for_language(self, spoken: str, own_letters: str) -> "PretrainedConfig":
        return replace(self, spoken=spoken, own_letters=own_letters) if self.whole else self

    def build_encoder(self) -> PretrainedEncoder:
        backbone = self._build_backbone()
        front_end, heard = backbone.front_end_class(json.loads(self.extractor_settings)), self.heard_stages
        rate, sizes = front_end.frames_per_second / backbone.stride, (self.head_dim, self.head_layers)
        head = Head(len(heard), backbone.width, rate, *sizes, self.dropout) if self.has_head else None
        streams = isinstance(backbone, CausalFastConformer) and head is None
        encoder_class = StreamingPretrainedEncoder if streams else PretrainedEncoder
        return encoder_class(front_end, backbone, head, heard, self.tuned_stages, self.self_contained, self.lora_rank)

    def build_decoder(self) -> Predictor:
        if self.whole:
            return LstmPredictor(self.vocab_size, self.decoder_dim, self.lstm_layers)
        return LstmDecoder(self, self.lstm_layers) if self.keep_decoder else super().build_decoder()

    def build_joiner(self) -> Joiner:
        if self.has_head:
            return super().build_joiner()
        return Joiner([UnscaledLinear(*shape) for shape in self.joiner_shapes()], JOINER_ACTIVATION)

    def build_head(self, name: str, input_dim: int) -> nn.Module:
        if self.whole:
            return UnscaledLinear(input_dim, self.vocab_size)
        is_copy = self.keep_decoder and name == "simple_am_proj"
        return context_free_joiner(self) if is_copy else super().build_head(name, input_dim)

    def source(self) -> Source:
        """The published files, at the recorded revision."""
        source = Source.find(self.pretrained, self.pretrained_revision)
        if source.revision() != self.pretrained_revision:
            raise UserError(
                f"The weights in {self.pretrained} are not those that this model was trained on, and its checkpoints "
                "do not repeat them. Put the earlier ones back, or use the pretrained.pt that `export` wrote."
            )
        return source

    def complete(self, model: Transducer) -> None:
        """Give a whole model the published decoder and joiner, or CTC head."""
        if not self.whole or self.self_contained:
            return
        source, top, modules = self.source(), self.top, published_top(model)
        assert top is not None
        load_modules(source, top_weights(source.tensors(), top, self.new_tokens), modules, share=False)
        for module in modules.values() if self.frozen_top else ():
            leave_out(module)

    def load_published(self, *needed: str) -> Any:
        """transformers' model. The weights that start with `needed` must all be there."""
        return self.source().load(*self._architecture()[1:], needed)

    def _build_backbone(self) -> Backbone:
        """With the published weights, unless the state dict has them all."""
        settings = self.settings
        own_class = FASTCONFORMERS.get(settings["model_type"])
        if own_class is None or not (self.whole or own_class.causal):
            if self.self_contained:
                return self._empty_backbone()
            backbone_class = self._architecture()[0]
            return backbone_class(self.load_published(backbone_class.weights_prefix))
        backbone = own_class(self.pretrained, settings)
        if not self.self_contained:
            source = self.source()
            load_modules(source, source.tensors(), backbone.published_modules(), share=True)
        return backbone

    def _empty_backbone(self) -> Backbone:
        backbone_class, model_class, config = self._architecture()
        from transformers.initialization import no_init_weights

        with no_init_weights():
            return backbone_class(model_class(config))

    def _architecture(self) -> tuple[type[Backbone], Any, Any]:
        return architecture(self.pretrained, self.settings)


@dataclass(frozen=True)
class Outline:
    """What a model's config.json says of it."""

    settings: dict[str, Any]
    layers: int
    width: int
    top: Top | None  # if it can be used whole

    @classmethod
    def of(cls, source: Source) -> "Outline":
        settings = plain_settings(source.read_json("config.json"))
        if str(settings.get("model_type")) in FASTCONFORMERS:
            encoder: Any = sizes_in(source.name, settings)
        else:
            encoder = architecture(source.name, settings)[2]
        if settings["model_type"] == "nemotron3_5_asr":
            settings["prompt_dictionary"] = source.read_json("processor_config.json").get("prompt_dictionary") or {}
        layers = getattr(encoder, "encoder_layers", None) or encoder.num_hidden_layers
        return cls(settings, layers, encoder.hidden_size, Top.of(source.name, settings))

    @property
    def decoder_layers(self) -> int:
        return self.top.lstm_layers if self.top else 0

    def whole_top(self, source: Source) -> Top:
        if self.top is None:
            raise UserError(
                f"{source.name} is only an encoder here: it has no transducer or CTC head that gives text. Choose a "
                "model such as nvidia/parakeet-tdt-0.6b-v3, or train a head on this one with `train --pretrained`."
            )
        return self.top

    def tokenizer(self, source: Source) -> bytes:
        """That of the whole model."""
        return self.whole_top(source).tokenizer(source, self.settings)


def published_facts(source: Source) -> dict[str, Any]:
    """The fields of `PretrainedConfig` that the model's files decide."""
    outline = Outline.of(source)
    return {
        "pretrained": source.name,
        "model_settings": json.dumps(outline.settings, sort_keys=True),
        "extractor_settings": json.dumps(plain_settings(source.extractor_settings()), sort_keys=True),
        "backbone_dim": outline.width,
        "backbone_layers": outline.layers,
        "licence": source.licence(),
        "pretrained_revision": source.revision(),
    }
