"""A pretrained backbone, of which the top stages may be trained, under an optional head."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from icefall_stable.common.transfer import to_device
from icefall_stable.errors import UserError
from icefall_stable.features.frames import Frames
from icefall_stable.model.encoder import Encoder, StreamingEncoder, padding_mask
from icefall_stable.model.fast_paths import can_run_on_gpu
from icefall_stable.model.pretrained.activations import LayerCost, room_for_activations
from icefall_stable.model.pretrained.adapters import adapt
from icefall_stable.model.pretrained.backbones import Backbone
from icefall_stable.model.pretrained.cache import OutputCache
from icefall_stable.model.pretrained.fastconformer import CausalFastConformer
from icefall_stable.model.pretrained.front_ends import Recipe
from icefall_stable.model.pretrained.head import Head

logger = logging.getLogger(__name__)

_CHUNK_UNITS_PER_SECOND = 50  # icefall's, of --chunk-size and --left-context-frames


class PretrainedEncoder(Encoder):
    """Only the stages that a checkpoint must hold, or their adapters, are registered as its modules.

    The others are in no state dict, optimizer, average or dump, so frozen weights cost a run nothing but their pass.
    """

    backbone: Backbone
    front_end: Recipe

    def __init__(
        self,
        front_end: Recipe,
        backbone: Backbone,
        head: Head | None,
        heard: list[int],
        tuned_stages: int,
        self_contained: bool,
        lora_rank: int = 0,
    ) -> None:
        """`heard` are the stages whose outputs the head reads. Without a head, the last is the encoder's output."""
        super().__init__()
        vars(self)["backbone"] = backbone.requires_grad_(False).eval()
        self.front_end, self.heard, self.first_tuned = front_end, heard, backbone.num_stages - tuned_stages
        stored = 0 if self_contained else backbone.num_stages if lora_rank else self.first_tuned
        adapted = range(max(1, self.first_tuned), backbone.num_stages) if lora_rank else ()
        self.lora_rank, self.pretrained = lora_rank, nn.ModuleDict(backbone.stage_modules(stored))
        self.adapters = nn.ModuleDict({f"layer{i}": adapt(backbone.layers[i - 1], lora_rank) for i in adapted})
        self.head = head
        self.output_dim = head.width if head else backbone.width
        self.subsampling_factor = backbone.stride * head.joined / head.split if head else backbone.stride
        self.cache: OutputCache | None = None
        self._limits: dict[bool, tuple[LayerCost, float]] = {}  # with and without autocast
        self._has_recomputed = False
        self._train_stages_from(self.first_tuned)

    @property
    def frozen_outputs(self) -> list[int]:
        """The stages that are as published, and whose outputs the rest of the model reads."""
        return sorted({stage for stage in (*self.heard, self.first_tuned - 1) if 0 <= stage < self.first_tuned})

    def output_frames(self, feature_frames: Frames) -> Frames:
        frames = self.backbone.frames(feature_frames)
        return self.head.frames(frames) if self.head else frames

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self._run_frozen(features, lengths)
        lengths = to_device(lengths, features.device)
        if stages := range(self.first_tuned, self.backbone.num_stages):
            x = outputs.get(self.first_tuned - 1, features)
            outputs |= self.backbone(x, lengths, stages, self.heard, self._should_recompute(features))
        frames = self.backbone.frames(lengths)
        x = self.head([outputs[stage] for stage in self.heard], frames) if self.head else outputs[self.heard[-1]]
        output_lengths = self.output_frames(lengths)
        return x.masked_fill(padding_mask(output_lengths, x.size(1))[..., None], 0.0), output_lengths

    def set_language(self, language: str | None) -> None:
        """A new head has learnt from what the backbone gives when it is told nothing."""
        if self.head is None:
            self.backbone.set_language(language)

    def repeated_layers(self) -> list[nn.Module]:
        return list(self.backbone.layers)

    def layers_to_compile(self) -> list[nn.Module]:
        """A compiled layer would leave our kernels."""
        is_fused = self.backbone.has_gpu_kernels and can_run_on_gpu(next(self.backbone.parameters()))
        return [] if is_fused else self.repeated_layers()

    def train_top_layers(self, count: int | None) -> None:
        """The head is new, so it is trained whatever the count."""
        self._train_stages_from(0 if count is None else self.backbone.num_stages - count)

    def train(self, mode: bool = True) -> "PretrainedEncoder":
        """Frozen stages have no dropout, and batch statistics would make an utterance depend on its batch."""
        super().train(mode)
        self.backbone.eval()
        for stage in self.backbone.stage_modules(self._first_trained).values():
            for module in stage.modules():
                module.training = mode and not isinstance(module, nn.BatchNorm1d)
        return self

    def _apply(self, *arguments: Any, **options: Any) -> "PretrainedEncoder":
        self.backbone._apply(*arguments, **options)  # so that `to` moves the frozen stages too
        return super()._apply(*arguments, **options)

    def _train_stages_from(self, first: int) -> None:
        if first < self.first_tuned:
            raise ValueError(f"this encoder was built to train the stages from {self.first_tuned} on, not from {first}")
        self._first_trained = first
        self.backbone.requires_grad_(False)
        self.adapters.requires_grad_(False)
        for name, stage in self.backbone.stage_modules(first).items():
            if not self.lora_rank or name in self.adapters:
                (self.adapters[name] if self.lora_rank else stage).requires_grad_(True)
        self.train(self.training)

    def _run_frozen(self, features: Tensor, lengths: Tensor) -> dict[int, Tensor]:
        if not (stages := self.frozen_outputs):
            return {}
        if self.cache:
            return self.cache.outputs(self.backbone, features, lengths, stages)
        with torch.no_grad():
            lengths = to_device(lengths, features.device)
            return self.backbone(features, lengths, range(self.first_tuned), stages)

    def _should_recompute(self, features: Tensor) -> bool:
        """It changes no result, so it can be decided from the size of each batch."""
        if not (self.training and torch.is_grad_enabled()):
            return False
        if self.recompute is not None:
            return self.recompute
        if (autocasts := torch.is_autocast_enabled(features.device.type)) not in self._limits:
            room = room_for_activations(self.backbone, features.device)
            self._limits[autocasts] = LayerCost.measure(self.backbone, features), room
        (cost, room), layers = self._limits[autocasts], self.backbone.num_stages - max(1, self._first_trained)
        needed = layers * len(features) * cost.of(self.backbone.frames(features.size(1)))
        recompute = needed > room
        if recompute and not self._has_recomputed:
            logger.info("Activations would take %.1f GB, so large batches use activation checkpointing.", needed / 1e9)
            self._has_recomputed = True
        return recompute


class StreamingPretrainedEncoder(PretrainedEncoder, StreamingEncoder):
    """A causal backbone without a head. Streams give what whole utterances give."""

    backbone: CausalFastConformer

    @property
    def chunk_shift(self) -> int:  # type: ignore[override]
        return self.backbone.chunk * self.backbone.stride

    chunk_frames = chunk_shift

    def initial_state(self, batch_size: int) -> list[Tensor]:
        return self.backbone.initial_state(batch_size)

    def step(self, chunk: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return self.backbone.step(chunk, state)

    def set_chunking(self, chunk_size: int | None, left_context_frames: int | None) -> None:
        backbone, unit = self.backbone, self._units_per_frame
        for flag, value, least in ("--chunk-size", chunk_size, unit), ("--left-context-frames", left_context_frames, 0):
            if value is not None and (value < least or value % unit):
                raise UserError(
                    f"{flag} is {value}, but this model has only learnt limited contexts, in frames of {20 * unit} ms. "
                    f"Give a multiple of {unit}, or leave the flag out."
                )
        sizes = backbone.sizes
        backbone.chunk = sizes.default_num_lookahead_tokens + 1 if chunk_size is None else chunk_size // unit
        backbone.left_context = sizes.sliding_window - 1 if left_context_frames is None else left_context_frames // unit

    def chunk_flags(self) -> dict[str, int]:
        unit = self._units_per_frame
        return {"chunk_size": self.backbone.chunk * unit, "left_context_frames": self.backbone.left_context * unit}

    @property
    def _units_per_frame(self) -> int:
        return max(1, round(self.backbone.stride / self.front_end.frames_per_second * _CHUNK_UNITS_PER_SECOND))
