"""The Zipformer's flags, defaults, and its exchange of checkpoints with icefall."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from icefall_stable.model.family import ICEFALL_CONTEXT, Corpus, Family, FamilyOptions
from icefall_stable.model.health import Problem, ScaleHealth
from icefall_stable.model.onnx_format import OnnxFormat
from icefall_stable.model.topology import CTC, Topology
from icefall_stable.model.transducer import Joiner, Transducer, TransducerConfig
from icefall_stable.model.zipformer import exchange
from icefall_stable.model.zipformer.blocks import LOG_SCALE_LIMITS, Linear, starting_at
from icefall_stable.model.zipformer.config import EMBED_CHANNELS, MODEL_SIZES, PER_STACK, ZipformerSettings, per_stack
from icefall_stable.model.zipformer.encoder import Zipformer
from icefall_stable.model.zipformer.heads import CtcHead, ZipformerDecoder
from icefall_stable.model.zipformer.health import check_zipformer
from icefall_stable.options import Flags, Scope, option

_PRESET_BY_CORPUS = {"small": "zipformer-small", "medium": "zipformer-S", "large": "zipformer-M"}
_ICEFALL_FLAGS: Flags = {
    "optimizer_name": "scaled-adam",
    "initial_lr": 0.045,
    "lr_batches": 7500.0,
    "lr_epochs": 3.5,
    "loss_warmup": "linear",
}
# Those of icefall's finetune.py, once the plan has taken a third of the rate. The schedules start at their ends.
_FINE_TUNING_FLAGS: Flags = {"initial_lr": 0.0135, "lr_batches": 1e5, "lr_epochs": 100.0, "initial_batch_count": 1e5}
# With wider ones, CTC may never find its alignments among a few hundred sentences by many speakers.
_SMALL_CORPUS_KERNELS = "5,5,3,5"
_LEAST_BATCH_COUNT = 50000  # where the last schedule ends
_SMALL_RUN_SECONDS, _SMALL_BATCH_SECONDS = 45 * 3600.0, 20.0  # the plan's, on a small corpus


@dataclass(frozen=True)
class ZipformerConfig(ZipformerSettings, TransducerConfig):
    family = "zipformer"

    @property
    def output_dim(self) -> int:
        return max(self.per_stack("encoder_dim"))

    @property
    def own_topology(self) -> Topology | None:
        return None if self.use_transducer else CTC

    def build_encoder(self) -> Zipformer:
        return Zipformer(self)

    def build_decoder(self) -> ZipformerDecoder:
        return ZipformerDecoder(self)

    def build_joiner(self) -> Joiner:
        *projections, output = self.joiner_shapes()
        return Joiner([*(starting_at(0.25, Linear(*shape)) for shape in projections), Linear(*output)])

    def build_head(self, name: str, input_dim: int) -> nn.Module:
        if name == "ctc_output":
            return CtcHead(input_dim, self.vocab_size)
        return starting_at(0.25, Linear(input_dim, self.vocab_size))

    def for_run(self, trained_layers: int | None, seconds_per_step: float) -> "ZipformerConfig":
        return replace(self, seconds_per_step=seconds_per_step)

    def describe(self) -> str:
        layers, kind = sum(self.per_stack("num_encoder_layers")), "causal Zipformer" if self.causal else "Zipformer"
        return f"a {kind} with {layers} layers in stacks of width {self.encoder_dim}"


@dataclass(frozen=True)
class ZipformerOptions(FamilyOptions):
    """Zipformer."""

    config_class, presets, default_preset = ZipformerConfig, MODEL_SIZES, "zipformer-M"

    model_size: str | None = option(None, "a preset, which the size flags override", choices=tuple(MODEL_SIZES))
    downsampling_factor: str | None = option(None, "one number for each stack, such as 1,2,4,8,4,2")
    num_encoder_layers: str | None = option(None, "layers in each stack; one number stands for all stacks")
    encoder_dim: str | None = option(None, "width of each stack")
    feedforward_dim: str | None = option(None, "width of each stack's feed-forward modules")
    num_heads: str | None = option(None, "attention heads in each stack")
    cnn_module_kernel: str | None = option(None, "frames that each stack's convolutions see")
    query_head_dim: str | None = option(None, "width of a head's queries and keys (default: 32)")
    value_head_dim: str | None = option(None, "width of a head's values (default: 12)")
    pos_head_dim: str | None = option(None, "width of a head's position queries (default: 4)")
    encoder_unmasked_dim: str | None = option(
        None, "each stack's channels that are never masked", scope=Scope.FINE_TUNING
    )
    pos_dim: int | None = option(None, "width of the position encodings (default: 48)", minimum=2)
    embed_channels: int | None = option(None, "channels of the front end's last convolution", minimum=8)
    decoder_dim: int | None = option(None, "width of the decoder", minimum=1)
    joiner_dim: int | None = option(None, "width of the joiner", minimum=1)
    context_size: int | None = option(None, "tokens that the decoder sees (default: 2)", minimum=1)
    use_transducer: bool | None = option(None, "false trains the CTC head alone, with a weight of 1")
    causal: bool | None = option(None, "train a model that can stream")
    chunk_size: str | None = option(
        None, "with --causal, chunks to draw from, in 20 ms (default: 16,32,64,-1)", scope=Scope.FINE_TUNING
    )
    left_context_frames: str | None = option(
        None, "and left contexts (default: 64,128,256,-1); -1 is unlimited", scope=Scope.FINE_TUNING
    )
    ref_duration: float = option(600.0, "seconds that its schedules count as one batch", above=0, scope=Scope.RUN)
    initial_batch_count: float = option(0.0, "where they start; 100000 with --init-from", minimum=0, scope=Scope.RUN)

    def stored_model(self, stored: Any, source: Path) -> TransducerConfig:
        """Sizes that are only spelt differently, like 4 and 4,4,4, are no contradiction."""
        for name, text in self._sizes().items() if isinstance(stored, ZipformerConfig) else ():
            if name in PER_STACK[1:] and per_stack(name, text, stored.downsampling_factor) == stored.per_stack(name):
                stored = replace(stored, **{name: text})
        return super().stored_model(stored, source)


class ZipformerFamily(Family):
    options_class = ZipformerOptions
    icefall_recipes = "zipformer"
    icefall_sizes = (*PER_STACK[:-1], "pos_dim", "decoder_dim", "joiner_dim", "context_size", "causal")
    scale_limits = LOG_SCALE_LIMITS

    def default_flags(self, corpus: Corpus, chosen: Mapping[str, Any]) -> Flags:
        """Size flags without a preset change icefall's default model, as they do there."""
        has_sizes = any(chosen.get(name) for name in PER_STACK)
        preset = chosen.get("model_size") or ("zipformer-M" if has_sizes else _PRESET_BY_CORPUS[corpus.size])
        flags = _ICEFALL_FLAGS | {"model_size": preset} | ({"initial_lr": 0.04} if preset == "zipformer-S" else {})
        if corpus.size == "large":
            flags |= {"warm_step": 2000, "average_period": 200}
        else:
            flags |= _short_run_flags(corpus, chosen)
        if corpus.size == "small" and preset in ("zipformer-tiny", "zipformer-small"):
            flags["context_size"] = 1
            flags |= {} if chosen.get("downsampling_factor") else {"cnn_module_kernel": _SMALL_CORPUS_KERNELS}
        flags |= _FINE_TUNING_FLAGS if chosen.get("init_from") else {}
        flags |= {"ctc_loss_scale": 1.0} if chosen.get("use_transducer") is False else {}
        other_optimizer = chosen.get("optimizer_name") not in (None, "scaled-adam")
        return {name: value for name, value in flags.items() if not (other_optimizer and name == "initial_lr")}

    def recognise(self, weights: Mapping[str, Tensor], flags: Mapping[str, Any]) -> ZipformerConfig | None:
        return ZipformerConfig(**exchange.settings_of(weights, flags)) if exchange.has_icefall_names(weights) else None

    def import_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return exchange.from_icefall(weights) if exchange.has_icefall_names(weights) else weights

    def export_for_icefall(self, model: Transducer) -> dict[str, Any]:
        config = model.config
        assert isinstance(config, ZipformerConfig)
        weights, wide = dict(model.state_dict()), _as_icefalls(config)
        if config.embed_channels != wide.embed_channels:
            weights = exchange.with_wide_embed(weights)
        if config.context_size != wide.context_size:
            weights = exchange.with_context(weights, wide.context_size)
        return {"model": exchange.to_icefall(weights)} | ({} if wide == config else {"model_config": asdict(wide)})

    def icefall_flags(self, model: Transducer) -> Flags:
        config = model.config
        assert isinstance(config, ZipformerConfig)
        config = _as_icefalls(config)
        flags: Flags = {name: ",".join(map(str, config.per_stack(name))) for name in PER_STACK}
        others = [name for name in (*self.icefall_sizes, "use_transducer") if name not in PER_STACK]
        return flags | {name: int(getattr(config, name)) for name in others} | {"use_ctc": int(config.ctc_head)}

    def flags_from_icefall(self, flags: Mapping[str, Any]) -> Flags:
        precision = "bf16" if flags.get("use_bf16") else "fp16" if flags.get("use_fp16") else "fp32"
        renamed = {"initial_lr": flags.get("base_lr", _ICEFALL_FLAGS["initial_lr"]), "precision": precision}
        kept = {name: flags.get(name, value) for name, value in _ICEFALL_FLAGS.items()}
        return kept | renamed | ({} if flags.get("use_ctc") else {"ctc_loss_scale": 0.0})

    def onnx_format(self, model: Transducer, streaming: bool, ctc: bool) -> OnnxFormat:
        assert isinstance(model.encoder, Zipformer)
        return exchange.streaming_format(model.encoder) if streaming else exchange.offline_format(ctc)

    def check_weights(self, model: Transducer, low: float, high: float) -> tuple[list[ScaleHealth], list[Problem]]:
        return check_zipformer(model)


def _as_icefalls(config: ZipformerConfig) -> ZipformerConfig:
    context = max(config.context_size, ICEFALL_CONTEXT) if config.use_transducer else config.context_size
    return replace(config, embed_channels=EMBED_CHANNELS, context_size=context)


def _short_run_flags(corpus: Corpus, chosen: Mapping[str, Any]) -> Flags:
    """The schedules of dropout and skipping take thousands of hours at icefall's pace. These fit them into the run."""
    usual_epochs = (
        min(60.0, max(10.0, _SMALL_RUN_SECONDS / max(corpus.epoch_seconds, 1))) if corpus.size == "small" else 40
    )
    seconds = float(chosen.get("num_epochs") or usual_epochs) * corpus.epoch_seconds
    flags: Flags = {"ref_duration": float(f"{min(600.0, max(0.01, seconds / _LEAST_BATCH_COUNT)):.2g}")}
    if corpus.size != "small":
        return flags
    flags |= {"initial_lr": 0.025, "lr_epochs": 10.0, "lr_ramp_steps": 200}
    if chosen.get("init_from"):
        return flags
    # Without CTC's alignment to start from, the transducer learns to emit its tokens in late bursts.
    steps = seconds / float(chosen.get("max_duration") or _SMALL_BATCH_SECONDS)
    return flags | {"gentle_start": True, "ctc_first_steps": min(600, int(steps / 5))}
