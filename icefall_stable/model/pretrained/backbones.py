"""transformers' encoders as a row of stages, so that a run can freeze, cache or train any part of the row.

Stage 0 is the stem, which makes frames of the features, and stage i is the i-th layer. The layers are transformers'
own. The stems are run here, because theirs let padding into the result, and Whisper's insists on 30 seconds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from icefall_stable.errors import UserError
from icefall_stable.features.frames import Frames
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.fast_paths import can_rewrite, can_run_natively
from icefall_stable.model.pretrained import front_ends, whisper_gpu
from icefall_stable.model.pretrained.convolutions import convolve_in_groups, make_plan_free, wants_no_plans
from icefall_stable.model.pretrained.source import import_transformers
from icefall_stable.model.products import ONE_DNN_HELPS, with_tf32

_SAMPLES_AT_ONCE = 320_000
_MASKED = -1e4  # added to attention scores; finite in float16


class Backbone(nn.Module, ABC):
    """Built from transformers' model, of which it keeps the encoder's modules."""

    front_end_class: ClassVar[type[front_ends.Recipe]]
    overrides: ClassVar[Mapping[str, Any]] = {}  # settings that leave out what is never used here
    weights_prefix = ""
    attention = "sdpa"
    has_gpu_kernels = False  # for its whole layers

    width: int
    stride: int  # feature frames for each of its frames
    stem: nn.ModuleDict
    layers: nn.ModuleList
    norm: nn.Module  # belongs to the last stage

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config: Any = getattr(model, "config", None)
        self.norm = nn.Identity()
        if model is not None:
            make_plan_free(model)

    @property
    def num_stages(self) -> int:
        return len(self.layers) + 1

    def stage_modules(self, first: int) -> dict[str, nn.Module]:
        """The modules of the stages from `first` on, under the names that checkpoints use."""
        stages = [("stem", self.stem), *((f"layer{i}", layer) for i, layer in enumerate(self.layers, start=1))]
        return dict([*stages[first:], ("norm", self.norm)]) if stages[first:] else {}

    @with_tf32
    def forward(
        self, x: Tensor, lengths: Tensor, stages: range, keep: Collection[int], recompute: bool = False
    ) -> dict[int, Tensor]:
        """The outputs (N, T, width) of the `stages` that are in `keep`.

        `x` is the input of the first of them, and `lengths` (N,) counts feature frames. With `recompute`, a layer's
        activations are made again in the backward pass.
        """
        outputs = {}
        if 0 in stages:
            outputs[0] = x = self.embed(_zero_padding(x, lengths, axis=1), lengths)
        arguments = self.layer_arguments(x, padding_mask(self.frames(lengths), x.size(1)))
        for stage in range(max(stages.start, 1), stages.stop):
            x = recomputed(self._run_layer, stage, x, arguments) if recompute else self._run_layer(stage, x, arguments)
            if stage in keep:
                outputs[stage] = x
        return {stage: output for stage, output in outputs.items() if stage in keep}

    def frames(self, feature_frames: Frames) -> Frames:
        return divide_up(feature_frames, self.stride)

    @abstractmethod
    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        """(N, T0, dim), padded with zeros, to (N, T, width)."""

    def set_language(self, language: str | None) -> None:
        """For a model that can be told it."""

    def layer_arguments(self, x: Tensor, padding: Tensor) -> dict[str, Any]:
        return {"attention_mask": padding[:, None, None].to(x.dtype) * _MASKED}

    def _run_layer(self, stage: int, x: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        x = self._call_layer(self.layers[stage - 1], x, arguments)
        return self.norm(x) if stage == len(self.layers) else x

    def _call_layer(self, layer: nn.Module, x: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        with fast_products(x):
            output = layer(x, **arguments)
        return output[0] if isinstance(output, tuple) else output


class Whisper(Backbone):
    """It has positions for 30 seconds. A longer utterance is heard in windows of that length."""

    front_end_class, weights_prefix = front_ends.WhisperMel, "encoder."
    overrides: ClassVar = {"decoder_layers": 0}
    has_gpu_kernels = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        encoder = model.encoder
        self.width, self.stride, self.layers, self.norm = self.config.d_model, 2, encoder.layers, encoder.layer_norm
        self.stem = nn.ModuleDict({"conv1": encoder.conv1, "conv2": encoder.conv2})
        self.stem.register_buffer("positions", encoder.embed_positions.weight.detach())

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        x = _zero_padding(F.gelu(self.stem["conv1"](features.transpose(1, 2))), lengths, axis=2)
        x = F.gelu(self.stem["conv2"](x)).transpose(1, 2)
        places = torch.arange(x.size(1), device=x.device) % self.config.max_source_positions
        return x + self.stem.get_buffer("positions")[places]

    def layer_arguments(self, x: Tensor, padding: Tensor) -> dict[str, Any]:
        hidden = padding[:, None, None]
        if torch.jit.is_tracing() or x.size(1) > self.config.max_source_positions:
            window = torch.arange(x.size(1), device=x.device) // self.config.max_source_positions
            hidden = hidden | (window[:, None] != window)
        arguments = {"attention_mask": hidden.to(x.dtype) * _MASKED}
        if whisper_gpu.suits_flash_attention(self.layers[-1], x):
            arguments["starts"] = whisper_gpu.segment_starts(padding, self.config.max_source_positions)
        return arguments

    def _call_layer(self, layer: nn.Module, x: Tensor, arguments: Mapping[str, Any]) -> Tensor:
        if whisper_gpu.suits_layer(layer, x):
            return whisper_gpu.run_layer(layer, x, arguments["attention_mask"], arguments.get("starts"))
        return super()._call_layer(layer, x, arguments)


class Parakeet(Backbone):
    front_end_class, weights_prefix = front_ends.ParakeetMel, "encoder."

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        encoder = model.encoder
        self.config, self.layers, self.input_scale = encoder.config, encoder.layers, encoder.input_scale
        self.width, self.stride = self.config.hidden_size, self.config.subsampling_factor
        self.stem, self.positions = nn.ModuleDict({"subsampling": encoder.subsampling}), encoder.encode_positions

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self.stem["subsampling"](features, ~padding_mask(lengths, features.size(1))) * self.input_scale

    def layer_arguments(self, x: Tensor, padding: Tensor) -> dict[str, Any]:
        return {"attention_mask": ~padding[:, None, None], "position_embeddings": self.positions(x)}


class Wav2Vec2(Backbone):
    """Also XLS-R and HuBERT."""

    front_end_class = front_ends.Waveform
    overrides: ClassVar = {"mask_time_prob": 0.0, "mask_feature_prob": 0.0, "add_adapter": False}

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        encoder = model.encoder
        self.width, self.stride = self.config.hidden_size, math.prod(self.config.conv_stride)
        stem = {
            "convolutions": model.feature_extractor.conv_layers,
            "projection": model.feature_projection,
            "positions": encoder.pos_conv_embed,
            "norm": nn.Identity() if self.config.do_stable_layer_norm else encoder.layer_norm,
        }
        self.stem, self.layers = nn.ModuleDict(stem), encoder.layers
        if self.config.do_stable_layer_norm:
            self.norm = encoder.layer_norm

    def frames(self, feature_frames: Frames) -> Frames:
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            feature_frames = _convolved(feature_frames, kernel, stride)
        return feature_frames

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        """Its first convolutions take 20 MB for each second, so a CPU runs a large batch one utterance at a time."""
        if not (features.is_cpu and can_rewrite(features) and features.numel() > _SAMPLES_AT_ONCE and lengths.all()):
            return self._embed(features, lengths)
        rows = [self._embed(row[None, :count], count[None])[0] for row, count in zip(features, lengths, strict=True)]
        return torch.stack([F.pad(row, (0, 0, 0, self.frames(features.size(1)) - len(row))) for row in rows])

    def _embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        stem: Any = self.stem
        x = features.transpose(1, 2)
        for layer in stem.convolutions:
            lengths = _convolved(lengths, layer.conv.kernel_size[0], layer.conv.stride[0])
            if isinstance(norm := getattr(layer, "layer_norm", None), nn.GroupNorm):
                x = layer.activation(_normalise_over_time(layer.conv(x), lengths, norm))
            else:
                x = layer(x)
        projected = stem.projection(x.transpose(1, 2))
        x = projected[0] if isinstance(projected, tuple) else projected
        positions, y = stem.positions, x.transpose(1, 2)
        if getattr(positions, "batch_norm", None) is not None:
            y = positions.batch_norm(y)
        y = convolve_in_groups(_zero_padding(y, lengths, axis=2), positions.conv)
        y = positions.activation(positions.padding(y))
        return stem.norm(x + y.transpose(1, 2))


class WavLM(Wav2Vec2):
    attention = "eager"

    def layer_arguments(self, x: Tensor, padding: Tensor) -> dict[str, Any]:
        """All layers use the first one's bias for relative positions."""
        first: Any = self.layers[0]
        bias = first.attention.compute_bias(x.size(1), x.size(1))
        return {"attention_mask": ~padding, "position_bias": bias.repeat(x.size(0), 1, 1)}


class W2vBert(Backbone):
    front_end_class = front_ends.StackedFbank
    overrides: ClassVar = {**Wav2Vec2.overrides, "use_intermediate_ffn_before_adapter": False}

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.width, self.stride, self.layers = self.config.hidden_size, 1, model.encoder.layers
        self.stem = nn.ModuleDict({"projection": model.feature_projection})
        self.positions = model.encoder.embed_positions

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self.stem["projection"](features)[0]

    def layer_arguments(self, x: Tensor, padding: Tensor) -> dict[str, Any]:
        positions = None if self.positions is None else self.positions(x)
        extra = {"relative_position_embeddings": positions, "conv_attention_mask": ~padding}
        return super().layer_arguments(x, padding) | extra


# By the `model_type` of config.json: the backbone, and transformers' class for the weights.
ARCHITECTURES: dict[str, tuple[type[Backbone], str]] = {
    "whisper": (Whisper, "WhisperModel"),
    "parakeet_tdt": (Parakeet, "ParakeetForTDT"),
    "parakeet_rnnt": (Parakeet, "ParakeetForRNNT"),
    "parakeet_ctc": (Parakeet, "ParakeetForCTC"),
    "wav2vec2": (Wav2Vec2, "Wav2Vec2Model"),
    "hubert": (Wav2Vec2, "HubertModel"),
    "wavlm": (WavLM, "WavLMModel"),
    "wav2vec2-bert": (W2vBert, "Wav2Vec2BertModel"),
}


def architecture(name: str, settings: Mapping[str, Any]) -> tuple[type[Backbone], Any, Any]:
    """The backbone's class, transformers' class and its configuration, for the contents of a config.json."""
    kind = str(settings.get("model_type"))
    if kind not in ARCHITECTURES:
        raise UserError(
            f"The pretrained model {name} is of the type {kind}, which is not supported. Choose a Whisper, Parakeet, "
            f"wav2vec2, XLS-R, HuBERT, WavLM or w2v-BERT model (the types {', '.join(ARCHITECTURES)})."
        )
    backbone_class, class_name = ARCHITECTURES[kind]
    if (model_class := getattr(import_transformers(), class_name, None)) is None:
        raise UserError(f"This release of transformers has no {class_name}. Run `pip install -U transformers`.")
    try:
        config = model_class.config_class.from_dict(
            {**settings, **backbone_class.overrides}, attn_implementation=backbone_class.attention
        )
    except Exception as error:  # its validators raise classes of their own
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"The config.json of {name} is not valid ({cause}). Copy the model again.") from error
    return backbone_class, model_class, config


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Activation checkpointing. A GPU's backward pass has a thread of its own, which `plain_layers` would not reach."""
    return checkpoint(copy_context().run, function, *arguments, use_reentrant=False)


def divide_up(frames: Frames, divisor: int) -> Frames:
    return (frames + (divisor - 1)) // divisor


def _convolved(frames: Frames, kernel: int, stride: int) -> Frames:
    spare = frames + (stride - kernel)
    return (spare.clamp(min=0) if isinstance(spare, Tensor) else max(spare, 0)) // stride


def _zero_padding(x: Tensor, lengths: Tensor, axis: int) -> Tensor:
    """`x` has three axes, with the batch first and time at `axis`. On a GPU it keeps its order in memory."""
    if axis == 2 and wants_no_plans(x) and x.stride(1) == 1:
        return _zero_padding(x.transpose(1, 2), lengths, axis=1).transpose(1, 2)
    return x.masked_fill(padding_mask(lengths, x.size(axis)).unsqueeze(3 - axis), 0.0)


def _normalise_over_time(x: Tensor, lengths: Tensor, norm: nn.GroupNorm) -> Tensor:
    """GroupNorm of (N, C, T) with a group for each channel, over each utterance's own frames."""
    if x.size(0) == 1 and x.is_cpu and not torch.jit.is_tracing() and int(lengths) == x.size(2):
        return norm(x)
    x, count = _zero_padding(x.float(), lengths, axis=2), lengths[:, None, None]
    x = _zero_padding(x - x.sum(dim=2, keepdim=True) / count, lengths, axis=2)
    scale = ((x * x).sum(dim=2, keepdim=True) / count + norm.eps).rsqrt()
    return x * (scale * norm.weight[:, None]) + norm.bias[:, None]


class OneDnnProducts(TorchFunctionMode):
    """Faster linear layers and convolutions on a CPU, without gradients. The arithmetic stays float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (F.linear, F.conv1d) and args and args[0].dim() > 1:
            return func(args[0].contiguous().to_mkldnn(), *args[1:], **kwargs or {}).to_dense()
        return func(*args, **kwargs or {})


def fast_products(x: Tensor) -> AbstractContextManager[Any]:
    """The context in which to run layers on `x`."""
    return OneDnnProducts() if ONE_DNN_HELPS and not torch.is_grad_enabled() and can_run_natively(x) else nullcontext()
