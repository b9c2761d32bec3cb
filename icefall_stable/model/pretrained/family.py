"""The flags and defaults of a run on a pretrained encoder, and what the trainer and the export ask of the family."""

import copy
import json
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from icefall_stable.errors import UserError
from icefall_stable.features.config import NO_AUGMENTATION
from icefall_stable.model.family import Corpus, Family, FamilyOptions, Run
from icefall_stable.model.onnx_format import OnnxFormat
from icefall_stable.model.pretrained.adaptation import adaptation_defaults
from icefall_stable.model.pretrained.adapters import merge_adapters, take_back
from icefall_stable.model.pretrained.cache import OutputCache
from icefall_stable.model.pretrained.config import Outline, PretrainedConfig, published_facts
from icefall_stable.model.pretrained.encoder import PretrainedEncoder
from icefall_stable.model.pretrained.merged import write_merged
from icefall_stable.model.pretrained.onnx_formats import format_of
from icefall_stable.model.pretrained.source import Source
from icefall_stable.model.pretrained.vocabulary import extended_tokenizer
from icefall_stable.model.pretrained.whole import FASTCONFORMERS, output_layer, published_top, start_new_tokens
from icefall_stable.model.transducer import Transducer, TransducerConfig
from icefall_stable.options import Flags, Scope, flag_name, option
from icefall_stable.text.labels import Labels
from icefall_stable.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

CACHE_FOLDER = "encoder-cache"
_SIZES_OF_NEW_PARTS = {"head_dim", "head_layers", "decoder_dim", "joiner_dim", "context_size"}
# As shares of --initial-lr, which suits a new head, or else a whole model's adapters or layers.
_KEPT_DECODER_RATE, _LAYERS_SLOWER_BY = 0.15, 8
# The output layer's share for each unit of its weights' spread, if all tokens are new, and its least share if any are.
_NEW_TOKENS_RATE, _LEAST_NEW_TOKENS_RATE = 40.0, 2.0
_NEVER_REACHED = 1e9  # Eve shrinks a tensor whose RMS is above its target, which would wipe out what was learnt
_HOUR = 3600.0
_SMALL_RUN_SECONDS = 15 * _HOUR  # what a run on a small corpus hears in all
_EPOCHS = {"medium": 12, "large": 8}
# Layers × width² × seconds that a CPU encodes in about ten minutes: whisper-base on six hours.
_CHEAP_PASS = 6 * 512**2 * 6 * _HOUR
_DECIDED_BY_MODEL = ("keep_decoder", "speed_copies", "train_encoder_layers")


@dataclass(frozen=True)
class PretrainedOptions(FamilyOptions):
    """Pretrained encoder."""

    config_class = PretrainedConfig

    pretrained: str | None = option(None, "a hub id such as nvidia/parakeet-tdt-0.6b-v3, or a folder with such a model")
    pretrained_revision: str | None = option(None, "its branch, tag or commit on the hub (default: main)")
    keep_decoder: bool | None = option(None, "start from all of it, not with a new head (default: unless it has none)")
    lora_rank: int | None = option(
        None,
        "of the adapters; 0 trains the layers themselves (default: 16; 0 under a new head)",
        minimum=0,
        maximum=1024,
    )
    train_decoder: bool | None = option(
        None, "train its own decoder and joiner too (default: for new tokens, cased text or --lora-rank 0)"
    )
    head_dim: int | None = option(None, "width of the new layers on top of it (default: 192)", minimum=2)
    head_layers: int | None = option(None, "how many of those there are (default: 3)", minimum=0)
    decoder_dim: int | None = option(None, "width of the decoder", minimum=1)
    joiner_dim: int | None = option(None, "width of the joiner", minimum=1)
    context_size: int | None = option(None, "tokens that the decoder sees (default: 2)", minimum=1)
    dropout: float = option(
        PretrainedConfig.dropout, "in its new layers", minimum=0, maximum=0.9, scope=Scope.FINE_TUNING
    )
    pretrained_lr_factor: float = option(
        PretrainedConfig.pretrained_lr_factor, "its layers' share of --initial-lr", minimum=0, scope=Scope.FINE_TUNING
    )
    encoder_cache: str = option(
        "auto",
        f"the folder for the frozen layers' outputs, or off; auto is DATA_DIR/{CACHE_FOLDER} on a CPU",
        scope=Scope.MACHINE,
    )
    activation_checkpointing: bool | None = option(
        None, "save memory by computing twice (default: when a batch needs it)", scope=Scope.RUN
    )

    def source(self) -> Source:
        if not self.pretrained:
            raise UserError("--encoder pretrained needs a model. Give one, such as --pretrained openai/whisper-base.")
        return Source.find(self.pretrained, self.pretrained_revision)

    def new_model(self, vocab_size: int, ctc_head: bool) -> TransducerConfig:
        if not self.keep_decoder:
            sizes = {name: value for name, value in self._sizes().items() if name != "train_decoder"}
            values = {**sizes, **self._regularisation(), **published_facts(self.source())}
            return PretrainedConfig(**values, vocab_size=vocab_size, ctc_head=ctc_head)
        published = PretrainedConfig.as_published(self.source())
        unused = sorted(self._sizes().keys() & _SIZES_OF_NEW_PARTS) + ["ctc_loss_scale"] * (
            ctc_head > published.ctc_head
        )
        if unused:
            raise UserError(
                f"{flag_name(unused[0])} does not apply to the model's own decoder. Leave it out, or give "
                "--keep-decoder false."
            )
        is_frozen = vocab_size == published.vocab_size and not self.train_decoder
        rank = self.lora_rank or 0
        return replace(published, vocab_size=vocab_size, keep_decoder=True, lora_rank=rank, frozen_top=is_frozen)

    def stored_model(self, stored: Any, source: Path) -> TransducerConfig:
        """The same weights may now have another name, as when their folder has moved."""
        options = replace(self, pretrained_revision=None)  # a branch stands for the commit that the run began with
        if isinstance(stored, PretrainedConfig) and stored.whole and stored.self_contained:
            raise UserError(
                f"{source} is an export of a published model. Train on from one of the run's checkpoints, or give the "
                "export's folder transformers/ as --pretrained."
            )
        if isinstance(stored, PretrainedConfig) and self.pretrained and Path(self.pretrained).expanduser().is_dir():
            found = Source.find(self.pretrained)
            if found.name == stored.pretrained or found.revision() == stored.pretrained_revision:
                options, stored = replace(options, pretrained=None), replace(stored, pretrained=found.name)
        return FamilyOptions.stored_model(options, stored, source)


class PretrainedFamily(Family):
    options_class = PretrainedOptions
    kept_in_fine_tuning = ("train_encoder_layers",)

    def is_implied_by(self, flags: Mapping[str, Any]) -> bool:
        return bool(flags.get("pretrained"))

    def default_flags(self, corpus: Corpus, chosen: Mapping[str, Any]) -> Flags:
        """They suit the model, the device and the size of the corpus."""
        on_gpu = chosen.get("device") != "cpu" and torch.cuda.is_available()
        flags: Flags = {"train_encoder_layers": "0", "encoder_cache": "off" if on_gpu else "auto"}
        # A resumed run has all its flags, and must not need the model's name to be found again.
        if chosen.get("pretrained") and not all(name in chosen for name in _DECIDED_BY_MODEL):
            outline = Outline.of(Source.find(chosen["pretrained"], chosen.get("pretrained_revision")))
            flags["keep_decoder"] = outline.top is not None and not any(map(chosen.get, _SIZES_OF_NEW_PARTS))
            if outline.top and {**flags, **chosen}["keep_decoder"] is not False:
                return _whole_defaults(outline, corpus, chosen, on_gpu)
            if on_gpu:
                flags["train_encoder_layers"] = str(outline.layers // 3 if corpus.size == "small" else outline.layers)
            else:
                flags["speed_copies"] = outline.layers * outline.width**2 * corpus.epoch_seconds <= _CHEAP_PASS
        settled = {**flags, **chosen}
        # A cache is of use only if each epoch hears the same audio. Augmentation that was asked for comes first.
        asked = {"enable_spec_aug": any(name.startswith("spec_aug_") for name in chosen), **chosen}
        may_cache = settled["encoder_cache"] != "off" and settled["train_encoder_layers"] != "all"
        if may_cache and not _augmenting_flags(asked):
            flags |= NO_AUGMENTATION
        seconds = corpus.epoch_seconds if settled.get("speed_copies", True) else corpus.recorded_seconds
        return flags | _schedule(corpus, seconds, chosen.get("num_epochs"))

    def flags_of_model(self, config: TransducerConfig) -> Flags:
        assert isinstance(config, PretrainedConfig)
        names = ("pretrained", "pretrained_revision", "lora_rank") if config.whole and not config.self_contained else ()
        return {name: getattr(config, name) for name in names}

    def tokenizer_for(
        self, options: FamilyOptions, texts: Callable[[], list[str]], has_own_style: Callable[[], bool]
    ) -> bytes | None:
        assert isinstance(options, PretrainedOptions)
        if not options.keep_decoder:
            return None
        outline = Outline.of(source := options.source())
        published = outline.tokenizer(source)
        labels = texts() if has_own_style() else list(map(Labels(published).written, texts()))
        return extended_tokenizer(published, labels, by_letters=outline.settings["model_type"] not in FASTCONFORMERS)

    def start_training(self, model: Transducer, run: Run) -> None:
        config, encoder = _parts(model)
        logger.info("Pretrained encoder: %s.", config.describe())
        if run.is_new and config.new_tokens:
            start_new_tokens(model, Tokenizer(run.tokenizer))
            model.config = replace(config, output_rate=_output_rate(model, run))
        encoder.recompute = run.flags["activation_checkpointing"]
        encoder.cache = _open_cache(config, encoder, run)
        encoder.front_end.stays_on_host = encoder.cache is not None  # it finds outputs by a digest of the features

    def parameter_groups(self, model: Transducer) -> list[dict[str, Any]]:
        """In the order of the state dict, by which the repair of a checkpoint finds each weight's moments."""
        config, encoder = _parts(model)
        top = ("decoder.", "joiner.", "ctc_output." if config.whole else "simple_am_proj.")
        pretrained = [*encoder.pretrained.parameters(), *encoder.adapters.parameters()]
        kept = [weight for name, weight in model.named_parameters() if not config.has_head and name.startswith(top)]
        known, (encoder_rate, kept_rate) = set(map(id, pretrained + kept)), _rate_factors(config)
        output = list(output_layer(model).parameters()) if config.new_tokens else []  # the last of those kept
        output_rate = config.output_rate * kept_rate / _KEPT_DECODER_RATE
        groups: list[dict[str, Any]] = [
            {"params": pretrained, "rate_factor": encoder_rate, "target_rms": _NEVER_REACHED},
            {"params": kept[: len(kept) - len(output)], "rate_factor": kept_rate, "target_rms": _NEVER_REACHED},
            {"params": output, "rate_factor": output_rate, "target_rms": _NEVER_REACHED},
            {"params": [parameter for parameter in model.parameters() if id(parameter) not in known]},
        ]
        return [group for group in groups if group["params"]]

    def self_contained(self, model: Transducer) -> Transducer:
        config, encoder = _parts(model)
        merge_adapters(encoder.backbone)
        for module in published_top(model).values() if config.frozen_top else ():
            take_back(module)
        whole = copy.copy(model)
        whole._modules = dict(model._modules)
        name = Path(config.pretrained).name if Path(config.pretrained).is_absolute() else config.pretrained
        whole.config = replace(config, pretrained=name, self_contained=True, lora_rank=0, frozen_top=False)
        parts = encoder.front_end, encoder.backbone, encoder.head, encoder.heard
        whole.encoder = type(encoder)(*parts, config.tuned_stages, self_contained=True)
        if encoder.backbone.config:
            encoder.backbone.config._attn_implementation = "eager"  # the same sums, in operators that ONNX has
        return whole.eval()

    def export_for_transformers(
        self, model: Transducer, trained: TransducerConfig, tokenizer: Tokenizer, folder: Path
    ) -> None:
        assert isinstance(trained, PretrainedConfig)
        if trained.whole and not trained.self_contained:
            write_merged(model, trained, tokenizer, folder)

    def onnx_format(self, model: Transducer, streaming: bool, ctc: bool) -> OnnxFormat:
        config, encoder = _parts(model)
        metadata = {
            **super().onnx_format(model, False, ctc and not config.whole).metadata,
            "pretrained": config.describe(),
            "feature_extractor": json.dumps(encoder.front_end.recipe),
            "frames_per_second": encoder.front_end.frames_per_second / encoder.subsampling_factor,
        }
        layout = format_of(encoder, config.vocab_size, metadata, streaming, ctc)
        if streaming and not layout.suits_sherpa:
            raise UserError("sherpa-onnx cannot make this model's features for a stream. Give --streaming false.")
        return layout


def _rate_factors(config: PretrainedConfig) -> tuple[float, float]:
    """Of the encoder's trained weights, and of the model's own decoder and joiner."""
    if not config.whole:
        return _KEPT_DECODER_RATE if config.lora_rank else config.pretrained_lr_factor, _KEPT_DECODER_RATE
    return 1.0, _KEPT_DECODER_RATE * (1 if config.lora_rank else _LAYERS_SLOWER_BY)


def _output_rate(model: Transducer, run: Run) -> float:
    """Adam's steps ignore the size of the weights, and Parakeet's are large. A model that needs few new tokens already
    knows most of the language, which large steps would cost it."""
    known, labels = model.config.published_tokens, Labels(run.tokenizer)
    are_new = [token >= known for text in run.texts() for token in labels.encode(text)]
    spread = output_layer(model).get_parameter("weight").detach()[:known].std().item()
    return round(max(_LEAST_NEW_TOKENS_RATE, _NEW_TOKENS_RATE * spread * sum(are_new) / max(1, len(are_new))), 1)


def _augmenting_flags(flags: Mapping[str, Any]) -> list[str]:
    """Those that make an utterance's features differ from epoch to epoch, or may."""
    return [name for name in (*NO_AUGMENTATION, "use_cr_ctc") if flags.get(name, 0) != 0]


def _whole_defaults(outline: Outline, corpus: Corpus, chosen: Mapping[str, Any], on_gpu: bool) -> Flags:
    for name in filter(chosen.get, ("bpe_model", "new_token_layers")):
        raise UserError(
            f"{flag_name(name)} does not apply to a published model, which keeps its own tokens. Leave it out: a run "
            "from --pretrained adds those that are missing. --keep-decoder false trains a new head instead."
        )
    flags = adaptation_defaults(outline, corpus, chosen, on_gpu)
    return flags | {
        "train_decoder": corpus.has_own_style or not flags["lora_rank"],
        "encoder_cache": "off" if on_gpu else "auto",
    }


def _schedule(corpus: Corpus, epoch_seconds: float, epochs: int | None) -> Flags:
    flags: Flags = {"rnnt_type": "modified", "ctc_loss_scale": 0.5, "lr_fade": 0.7, "clean_steps": 0}
    if corpus.size == "small":
        fitting = round(_SMALL_RUN_SECONDS / max(epoch_seconds, 1))
        epochs = epochs or min(40, max(3, fitting))
    else:
        epochs, flags["warm_step"] = epochs or _EPOCHS[corpus.size], 500
    return flags | {"num_epochs": epochs, "suggested_avg": max(1, round(epochs / 5))}


def _parts(model: Transducer) -> tuple[PretrainedConfig, PretrainedEncoder]:
    assert isinstance(model.config, PretrainedConfig) and isinstance(model.encoder, PretrainedEncoder)
    return model.config, model.encoder


def _open_cache(config: PretrainedConfig, encoder: PretrainedEncoder, run: Run) -> OutputCache | None:
    stages, place = encoder.frozen_outputs, run.flags["encoder_cache"]
    if place == "off" or not stages:
        return None
    if names := _augmenting_flags(run.flags):
        message = "The audio differs in each epoch (%s), so the frozen layers' outputs are not cached."
        if any(stages):  # and not only the layer that subsamples
            logger.info(message, ", ".join(map(flag_name, names)))
        return None
    logger.info(
        "The audio is not augmented, so that the frozen layers' outputs can be cached. Any augmentation that you ask "
        "for, such as --enable-spec-aug true, turns the cache off."
    )
    if place == "auto":
        homes = [run.flags["data_dir"], run.flags["exp_dir"]]
        place = Path(next((home for home in homes if os.access(home, os.W_OK)), homes[-1]), CACHE_FOLDER)
    prompt = config.spoken if "prompt_dictionary" in config.settings else ""
    cache = OutputCache(Path(place), config.pretrained_revision + config.model_settings + prompt)
    frames = run.epoch_seconds * encoder.front_end.frames_per_second / encoder.backbone.stride
    needed = 2 * frames * config.backbone_dim * len(stages)
    try:
        room = cache.room(stages)
    except OSError as error:
        raise UserError(f"--encoder-cache {place} cannot be used ({error.strerror}). Give another, or off.") from None
    if needed > room:
        logger.warning(
            "The frozen layers' outputs would take %.1f GB, and %s has room for %.1f GB, so they are computed in each "
            "epoch. Give a larger disk with --encoder-cache to train faster.",
            *(needed / 1e9, place, room / 1e9),
        )
        return None
    logger.info(
        "The frozen layers run once for each utterance, which slows the first epoch. %s keeps their outputs (%.2f GB).",
        *(cache.folder, needed / 1e9),
    )
    return cache
