"""The encoders of Parakeet and Nemotron. They give transformers' outputs from the same weights, without its code."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from icefall_stable.errors import UserError
from icefall_stable.features.frames import Frames
from icefall_stable.model.depthwise import depthwise, plain_depthwise
from icefall_stable.model.encoder import padding_mask
from icefall_stable.model.fast_paths import can_rewrite
from icefall_stable.model.pretrained import front_ends
from icefall_stable.model.pretrained.backbones import Backbone, recomputed
from icefall_stable.model.pretrained.convolutions import convolve_features, wants_no_plans
from icefall_stable.model.pretrained.fastconformer_layers import Block, Layer, Past, Sizes
from icefall_stable.model.products import Product, with_tf32

_KERNEL, _STRIDE = 3, 2  # of each step of subsampling
_FIXED = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_conv_kernel_size": _KERNEL,
    "subsampling_conv_stride": _STRIDE,
}
_MAY_BE_ZERO = ("attention_bias", "convolution_bias", "scale_input", "default_num_lookahead_tokens")
_MAX_SIZE, _MAX_LAYERS = 1 << 16, 256


def sizes_in(name: str, settings: Mapping[str, Any]) -> Sizes:
    """From the contents of a config.json."""
    encoder = settings.get("encoder_config")
    encoder = encoder if isinstance(encoder, dict) else {}
    sizes = Sizes(**{field.name: encoder[field.name] for field in fields(Sizes) if field.name in encoder})
    fixed = {**_FIXED, "num_key_value_heads": sizes.num_attention_heads}
    odd = [key for key, value in vars(sizes).items() if not isinstance(value, int) or not 0 <= value <= _MAX_SIZE]
    if not odd:
        odd = [key for key, value in vars(sizes).items() if not value and key not in _MAY_BE_ZERO]
        odd += ["num_hidden_layers"] * (sizes.num_hidden_layers > _MAX_LAYERS)
        odd += ["conv_kernel_size"] * (sizes.conv_kernel_size % 2 == 0)
        odd += ["num_attention_heads"] * bool(sizes.hidden_size % max(sizes.num_attention_heads, 1))
    odd += [key for key, value in fixed.items() if encoder.get(key, value) != value]
    if odd:
        raise UserError(
            f"The config.json of {name} has {encoder.get(odd[0])!r} as its encoder's {odd[0]}, which is not supported. "
            "Copy the model again, or choose another."
        )
    return sizes


class Subsampling(nn.Module):
    """Strided convolutions over time and frequency. All but the first are depthwise, and followed by a pointwise."""

    margins = (1, 1)  # the zeros before and after, on both axes

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        channels, self.depth = sizes.subsampling_conv_channels, round(math.log2(sizes.subsampling_factor))
        self.steps: list[tuple[nn.Conv2d, nn.Module]] = [(nn.Conv2d(1, channels, _KERNEL, _STRIDE), nn.Identity())]
        self.steps += [
            (nn.Conv2d(channels, channels, _KERNEL, _STRIDE, groups=channels), Product(channels, channels, True, 2))
            for _ in range(self.depth - 1)
        ]
        self._name_steps()
        self.linear = Product(channels * self.shortened(sizes.num_mel_bins, self.depth), sizes.hidden_size)

    def _name_steps(self) -> None:
        first, *later = self.steps
        self.layers = nn.ModuleList([first[0], *(module for step in later for module in (nn.Identity(), *step))])

    def shortened(self, size: Frames, steps: int = 1) -> Frames:
        is_empty = size == 0
        for _ in range(steps):
            size = (size + (sum(self.margins) - _KERNEL + _STRIDE)) // _STRIDE
        return size * ~is_empty if isinstance(is_empty, Tensor) else size * (not is_empty)

    def convolve(self, features: Tensor, lengths: Tensor | None = None, past: list[Tensor] | None = None) -> Tensor:
        """(N, T0, bins) to the input of `linear`, (N, T, C F). A stream's `past` is replaced, step by step."""
        x = features[..., None]  # (N, T, F, C)
        margins, is_masked = (*((0, 0) if past else self.margins), *self.margins), False
        for index, (strided, pointwise) in enumerate(self.steps):
            if lengths is not None:
                x = x if is_masked else x.masked_fill(padding_mask(lengths, x.size(1))[..., None, None], 0.0)
                lengths = self.shortened(lengths)
            if past:
                x = torch.cat([past[index], x], dim=1)
                past[index] = x[:, -self.margins[0] :]
            if is_masked := not index and wants_no_plans(x):
                padding = None if lengths is None else padding_mask(lengths, self.shortened(x.size(1)))
                x = convolve_features(x[..., 0], strided, margins, padding)
            else:
                convolve = depthwise if index else plain_depthwise  # the first makes all its channels of one
                x = pointwise(convolve(x, strided.weight, strided.bias, margins, _STRIDE))
            x = F.relu(x, inplace=not x.requires_grad)
        return x.transpose(2, 3).flatten(2)


class CausalSubsampling(Subsampling):
    margins = (_KERNEL - 1, _STRIDE - 1)

    def _name_steps(self) -> None:
        (self.conv_in, _), *later = self.steps
        self.layers = nn.ModuleList(nn.ModuleDict({"depthwise_conv": a, "pointwise_conv": b}) for a, b in later)


class FastConformer(Backbone):
    """Parakeet's encoder. Its weights are left empty, for `published_modules` to be given the published ones."""

    front_end_class: ClassVar[type[front_ends.Recipe]] = front_ends.ParakeetMel
    causal, has_gpu_kernels = False, True

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.sizes = sizes = sizes_in(name, settings)
        super().__init__(None)
        self.width, self.stride = sizes.hidden_size, sizes.subsampling_factor
        self.input_scale = math.sqrt(self.width) if sizes.scale_input else 1.0
        self.stem = nn.ModuleDict({"subsampling": (CausalSubsampling if self.causal else Subsampling)(sizes)})
        self.layers = nn.ModuleList(Layer(sizes, self.causal) for _ in range(sizes.num_hidden_layers))

    @property
    def subsampling(self) -> Any:
        return self.stem["subsampling"]

    def published_modules(self) -> dict[str, nn.Module]:
        """By how their weights' names begin in the published file."""
        return {"encoder.subsampling.": self.subsampling, "encoder.layers.": self.layers}

    def frames(self, feature_frames: Frames) -> Frames:
        return self.subsampling.shortened(feature_frames, self.subsampling.depth)

    def embed(self, features: Tensor, lengths: Tensor) -> Tensor:
        return self._projected(self.subsampling.convolve(features, lengths))

    @with_tf32
    def forward(
        self, x: Tensor, lengths: Tensor, stages: range, keep: Collection[int], recompute: bool = False
    ) -> dict[int, Tensor]:
        """A GPU would have to wait for the lengths, and gains less, so it runs on padded rows. So does an export."""
        frames, width = self.frames(lengths), self.frames(x.size(1)) if 0 in stages else x.size(1)
        if is_packed := x.is_cpu and can_rewrite(x) and bool(lengths.all()):
            counts = frames.tolist()
            blocks = [Block(1, count, hidden=self.out_of_reach(count, x.device)) for count in counts]
            x = self._packed(x, lengths.tolist(), with_stem=True) if 0 in stages else self._packed(x, counts)
        else:
            x = self.embed(x, lengths) if 0 in stages else x
            padding, unreached = padding_mask(frames, x.size(1)), self.out_of_reach(x.size(1), x.device)
            hidden = padding[:, None, None] if unreached is None else padding[:, None, None] | unreached
            blocks = [Block(x.size(0), x.size(1), padding[..., None], hidden)]
            x = x.masked_fill(padding[..., None], 0.0).flatten(0, 1)
        outputs = {}
        for stage in stages:
            if stage:
                layer = self.layers[stage - 1]
                x = recomputed(layer, x, blocks) if recompute else layer(x, blocks)
                x = self.norm(x) if stage == len(self.layers) else x
            if stage in keep and is_packed:
                outputs[stage] = F.pad(pad_sequence(list(x.split(counts)), True), (0, 0, 0, width - max(counts)))
            elif stage in keep:
                outputs[stage] = x.reshape(blocks[0].count, -1, self.width)
        return outputs

    def out_of_reach(self, frames: int, device: torch.device) -> Tensor | None:
        """(T, T), true where a frame may not attend to another of its utterance."""
        return None

    def _packed(self, padded: Tensor, lengths: list[int], with_stem: bool = False) -> Tensor:
        parts = [row[:length] for row, length in zip(padded, lengths, strict=True)]
        if not with_stem:
            return torch.cat(parts)
        return self._projected(torch.cat([self.subsampling.convolve(part[None])[0] for part in parts]))

    def _projected(self, x: Tensor) -> Tensor:
        return self.subsampling.linear(x) * self.input_scale


class CausalFastConformer(FastConformer):
    """Nemotron's. A frame attends to its own chunk and to the whole chunks within `left_context` frames before it."""

    front_end_class, causal = front_ends.NemotronMel, True

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        super().__init__(name, settings)
        self.chunk, self.left_context = self.sizes.default_num_lookahead_tokens + 1, self.sizes.sliding_window - 1

    @property
    def past_frames(self) -> int:
        return self.left_context // self.chunk * self.chunk

    def out_of_reach(self, frames: int, device: torch.device) -> Tensor:
        chunks = torch.arange(frames, device=device) // self.chunk
        behind = chunks[:, None] - chunks
        return (behind < 0) | (behind > self.left_context // self.chunk)

    def initial_state(self, count: int) -> list[Tensor]:
        """The frames of the past that are real (N,), the last inputs of each step of subsampling, and each `Past`."""
        stem, sizes, zeros = self.subsampling, self.sizes, self.subsampling.linear.bias.new_zeros
        inputs = [
            zeros(count, stem.margins[0], stem.shortened(sizes.num_mel_bins, index), strided.in_channels)
            for index, (strided, _) in enumerate(stem.steps)
        ]
        lengths = (self.past_frames, self.past_frames, sizes.conv_kernel_size - 1) * len(self.layers)
        return [zeros(count, dtype=torch.long), *inputs, *(zeros(count, length, self.width) for length in lengths)]

    def step(self, features: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """(N, stride × chunk, bins) to (N, chunk, width), and the next state."""
        first = 1 + self.subsampling.depth
        heard, inputs = state[0], state[1:first]
        pasts = [Past(*state[start : start + 3]) for start in range(first, len(state), 3)]
        x = self._projected(self.subsampling.convolve(features, past=inputs)).flatten(0, 1)
        hidden = torch.arange(-self.past_frames, self.chunk, device=x.device) < -heard[:, None]
        blocks = [Block(features.size(0), self.chunk, hidden=hidden[:, None, None])]
        for layer, past in zip(self.layers, pasts, strict=True):
            x = layer(x, blocks, past)
        kept = [part for past in pasts for part in (past.keys, past.values, past.convolved)]
        heard = (heard + self.chunk).clamp(max=self.past_frames)
        return self.norm(x).reshape(features.size(0), -1, self.width), [heard, *inputs, *kept]


class LanguagePrompt(nn.Module):
    """Two layers on each frame and a one-hot vector, whose place `prompt` names a language."""

    def __init__(self, width: int, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.count, inner = settings.get("num_prompts", 128), settings.get("prompt_intermediate_size", 2048)
        self.prompt = self.any_language = settings.get("default_prompt_id", 101)
        self.languages: dict[str, int] = settings.get("prompt_dictionary", {})
        self.linear_1, self.linear_2 = Product(width + self.count, inner), Product(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        one_hot = (torch.arange(self.count, device=x.device) == self.prompt).to(x.dtype).expand(x.size(0), -1)
        return self.linear_2(self.linear_1(torch.cat([x, one_hot], dim=1)).relu())


class PromptedFastConformer(CausalFastConformer):
    """Nemotron 3.5's, which is told the language after its last layer."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        super().__init__(name, settings)
        self.norm = LanguagePrompt(self.width, settings)

    def published_modules(self) -> dict[str, nn.Module]:
        return super().published_modules() | {"prompt_projector.": self.norm}

    def set_language(self, language: str | None) -> None:
        """Its own name for it, or else the first of its regions. Without one, the model finds the language."""
        prompt: Any = self.norm
        known = {name.lower(): place for name, place in prompt.languages.items()}
        wanted = (language or "none").lower().replace("_", "-")
        related = (place for name, place in known.items() if name.partition("-")[0] == wanted.partition("-")[0])
        prompt.prompt = prompt.any_language if wanted == "none" else known.get(wanted, next(related, None))
        if prompt.prompt is None:
            prompt.prompt = prompt.any_language
            names = ", ".join(sorted(name for name in prompt.languages if "-" in name))
            raise UserError(f"This model has no prompt for --language {language}. Choose one of {names}.")
