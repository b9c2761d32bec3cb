"""The layouts in which sherpa-onnx gives a published encoder its own features."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from icefall_stable.model.onnx_format import BATCH, Axes, OnnxFormat, Tensors
from icefall_stable.model.pretrained.encoder import PretrainedEncoder
from icefall_stable.model.pretrained.fastconformer import LanguagePrompt
from icefall_stable.model.pretrained.front_ends import NemotronMel, ParakeetMel, StackedFbank, Waveform

_NEMO_FEATURES = (160, 400, 512, 0.97)  # the hop, window, transform and pre-emphasis that sherpa-onnx assumes
_CACHES = ("cache_last_channel", "cache_last_time", "cache_last_channel_len")
_PER_LAYER = 3  # keys, values, and the convolution's inputs


def format_of(
    encoder: PretrainedEncoder, vocab_size: int, metadata: Mapping[str, object], streaming: bool, ctc: bool
) -> OnnxFormat:
    layout, has_prompt = (
        _layout(encoder, vocab_size, metadata, streaming, ctc),
        isinstance(encoder.backbone.norm, LanguagePrompt),
    )
    return replace(layout, lacks_prompt=has_prompt and not isinstance(layout, NemoStream))


def _layout(
    encoder: PretrainedEncoder, vocab_size: int, metadata: Mapping[str, object], streaming: bool, ctc: bool
) -> OnnxFormat:
    front_end = encoder.front_end
    sizes = {"vocab_size": vocab_size, "subsampling_factor": round(encoder.subsampling_factor)}
    if isinstance(front_end, NemotronMel) and _has_usual_settings(front_end):
        normalised = "per_feature" if isinstance(front_end, ParakeetMel) else ""
        metadata = {**metadata, **sizes, "feat_dim": front_end.dim, "normalize_type": normalised}
        if ctc:
            hint = f"OfflineRecognizer.from_nemo_ctc and feature_dim={front_end.dim}"
            return Nemo({**metadata, "model_type": "EncDecCTCModelBPE"}, sherpa_hint=hint, ctc=True)
        if streaming:
            return NemoStream.of(encoder, metadata)
        return Nemo(metadata, sherpa_hint='OfflineRecognizer.from_transducer and model_type="nemo_transducer"')
    if ctc and isinstance(front_end, Waveform) and front_end.extractor.do_normalize:
        return Samples(metadata, sherpa_hint="OfflineRecognizer.from_omnilingual_asr_ctc")
    if ctc and isinstance(front_end, StackedFbank) and (front_end.dim, front_end.stacked) == (160, 2):
        metadata = {**metadata, **sizes, "subsampling_factor": front_end.stacked * sizes["subsampling_factor"]}
        metadata |= {"model_type": "w2v-bert-ctc", "version": 2}
        return OnnxFormat(metadata, sherpa_hint="OfflineRecognizer.from_w2v_bert_ctc")
    return OnnxFormat(metadata, suits_sherpa=False)


def _has_usual_settings(front_end: NemotronMel) -> bool:
    return (front_end.hop, len(front_end.window), front_end.fft_size, front_end.preemphasis) == _NEMO_FEATURES


@dataclass(frozen=True)
class Nemo(OnnxFormat):
    """Channels come before time, but for a CTC model's output, where blank is the last token."""

    ctc: bool = False
    nemo_layout = True

    def inputs(self) -> Axes:
        return {"audio_signal": {0: "N", 2: "T0"}, "length": BATCH}

    def outputs(self, ctc: bool) -> Axes:
        return {"logprobs": {0: "N", 1: "T"}} if ctc else {"outputs": {0: "N", 2: "T"}, "encoded_lengths": BATCH}

    def feed(self, features: Tensor, *others: Tensor) -> Tensors:
        return features.mT.contiguous(), *others

    def encode(self, encoder: Any, *inputs: Tensor) -> Tensors:
        hidden, lengths = encoder.forward_each(inputs[0].transpose(1, 2), inputs[1])
        return (hidden,) if self.ctc else (hidden, lengths)

    def arranged(self, frames: Tensor, ctc: bool) -> Tensor:
        return torch.cat([frames[..., 1:], frames[..., :1]], dim=2) if ctc else frames.transpose(1, 2)


@dataclass(frozen=True)
class NemoStream(Nemo):
    """sherpa-onnx carries three caches along, of the shapes that the metadata gives, and starts them at zero.

    The first holds each layer's keys and values, the second all convolutions' last inputs as one row, and the third
    how much of the first is filled. So chunks do not overlap, and no frame is projected twice.
    """

    shapes: Sequence[torch.Size] = ()  # of the parts of the second, for one stream
    stem_steps: int = 0  # the first of those parts are the subsampling's
    prompt: LanguagePrompt | None = None

    @classmethod
    def of(cls, encoder: Any, metadata: Mapping[str, object]) -> "NemoStream":
        backbone, steps = encoder.backbone, encoder.backbone.subsampling.depth
        state = encoder.initial_state(1)
        prompt = backbone.norm if isinstance(backbone.norm, LanguagePrompt) else None
        metadata = {**metadata, "window_size": encoder.chunk_frames, "chunk_shift": encoder.chunk_shift}
        for name, cache in zip(_CACHES[:2], _packed(state, steps), strict=False):
            metadata |= {f"{name}_dim{axis}": cache.size(axis) for axis in (1, 2, 3)}
        if prompt:  # a stream that names no language gets the prompt of training
            metadata |= {"prompt_dictionary": json.dumps(prompt.languages), "auto_prompt_id": prompt.prompt}
        suffix = "-chunk-{chunk_size}-left-{left_context_frames}".format_map(encoder.chunk_flags())
        shapes, hint = [part.shape[1:] for part in _convolved(state, steps)], "OnlineRecognizer.from_transducer"
        return cls(metadata, suffix=suffix, sherpa_hint=hint, shapes=shapes, stem_steps=steps, prompt=prompt)

    def inputs(self) -> Axes:
        return dict.fromkeys(["audio_signal", "length", *_CACHES, *["prompt_index"] * bool(self.prompt)], BATCH)

    def outputs(self, ctc: bool) -> Axes:
        caches = "cache_last_channel_next", "cache_last_time_next", "cache_last_channel_next_len"
        return dict.fromkeys(["outputs", "encoded_lengths", *caches], BATCH)

    def feed(self, features: Tensor, *others: Tensor) -> Tensors:
        count, frames, _ = features.shape
        prompts = [torch.full((count,), self.prompt.prompt)] if self.prompt else []
        return features.mT.contiguous(), torch.full((count,), frames), *_packed(others, self.stem_steps), *prompts

    def encode(self, encoder: Any, *inputs: Tensor) -> Tensors:
        prompt: Any = self.prompt
        if prompt:
            chosen, prompt.prompt = prompt.prompt, inputs[5][:, None].expand(-1, encoder.backbone.chunk).reshape(-1, 1)
        hidden, state = encoder.step(inputs[0].transpose(1, 2), self.state_in(inputs[1:5]))
        if prompt:
            prompt.prompt = chosen
        return hidden, inputs[1] // encoder.backbone.stride, *_packed(state, self.stem_steps)

    def state_in(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        _, attended, row, heard = outputs
        parts = row[:, 0, 0].split([shape.numel() for shape in self.shapes], dim=1)
        convolved = [part.reshape(-1, *shape) for part, shape in zip(parts, self.shapes, strict=True)]
        state = [heard, *convolved[: self.stem_steps]]
        for layer, own in enumerate(convolved[self.stem_steps :]):
            state += [attended[:, 2 * layer], attended[:, 2 * layer + 1], own]
        return state


def _convolved(state: Sequence[Tensor], stem_steps: int) -> list[Tensor]:
    return [*state[1 : 1 + stem_steps], *state[stem_steps + _PER_LAYER :: _PER_LAYER]]


def _packed(state: Sequence[Tensor], stem_steps: int) -> Tensors:
    attended = [part for place, part in enumerate(state[1 + stem_steps :], start=1) if place % _PER_LAYER]
    row = torch.cat([part.flatten(1) for part in _convolved(state, stem_steps)], dim=1)
    return torch.stack(attended, dim=1), row[:, None, None], state[0]


class Samples(OnnxFormat):
    """A CTC model on one utterance's samples (1, n). sherpa-onnx leaves quiet audio too quiet, so they are rescaled."""

    takes_batches = False

    def inputs(self) -> Axes:
        return {"x": {0: "N", 1: "T0"}}

    def outputs(self, ctc: bool) -> Axes:
        return {"logits": {0: "N", 1: "T"}}

    def feed(self, features: Tensor, *others: Tensor) -> Tensors:
        return (features[..., 0].contiguous(),)

    def encode(self, encoder: Any, *inputs: Tensor) -> Tensors:
        (x,) = inputs
        x = x / ((x * x).mean(dim=1, keepdim=True) + 1e-7).sqrt()
        return encoder.forward_each(x[..., None], torch.ones_like(x, dtype=torch.long).sum(dim=1))[:1]
