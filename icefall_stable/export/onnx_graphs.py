"""The three ONNX graphs of sherpa-onnx's offline transducer: writing them, and checking them against PyTorch.

sherpa-onnx binds inputs and outputs by position, so their order is part of the format.
"""

import copy
import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from icefall_stable.constants import BLANK
from icefall_stable.features.frames import MIN_FEATURE_FRAMES
from icefall_stable.model.families import family_of
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.scaled import Scaled
from icefall_stable.model.transducer import Transducer

_OPSET = 13

# Feature frames of each utterance in a batch. The checks include the shortest possible, and each length modulo 4.
_TRACED_LENGTHS = (100, 80)
_CHECKED_LENGTHS = ((MIN_FEATURE_FRAMES,), (53,), (415, 202, 36))


class _Encoder(nn.Module):
    def __init__(self, model: Transducer) -> None:
        super().__init__()
        self.encoder, self.projection = model.encoder, model.joiner.encoder_proj

    def forward(self, x: Tensor, x_lens: Tensor) -> tuple[Tensor, Tensor]:
        encoder_out, lengths = self.encoder(x, x_lens)
        return self.projection(encoder_out), lengths


class _Decoder(nn.Module):
    def __init__(self, model: Transducer) -> None:
        super().__init__()
        self.decoder, self.projection = model.decoder, model.joiner.decoder_proj

    def forward(self, y: Tensor) -> tuple[Tensor]:
        return (self.projection(self.decoder(y, need_pad=False)[:, 0]),)


class _Joiner(nn.Module):
    def __init__(self, model: Transducer) -> None:
        super().__init__()
        self.joiner = model.joiner

    def forward(self, encoder_out: Tensor, decoder_out: Tensor) -> tuple[Tensor]:
        return (self.joiner(encoder_out, decoder_out, project_input=False),)


@dataclass(frozen=True)
class _Graph:
    module: type[nn.Module]
    inputs: Mapping[str, tuple[str, ...]]  # names, and the names of their leading, dynamic axes
    outputs: Mapping[str, tuple[str, ...]]


_GRAPHS = {
    "encoder": _Graph(
        _Encoder, {"x": ("N", "T0"), "x_lens": ("N",)}, {"encoder_out": ("N", "T"), "encoder_out_lens": ("N",)}
    ),
    "decoder": _Graph(_Decoder, {"y": ("N",)}, {"decoder_out": ("N",)}),
    "joiner": _Graph(_Joiner, {"encoder_out": ("N",), "decoder_out": ("N",)}, {"logit": ("N",)}),
}
PARTS = tuple(_GRAPHS)

Tensors = tuple[Tensor, ...]
Case = dict[str, tuple[Tensors, Tensors]]  # each part's inputs, and PyTorch's outputs


def write_graphs(model: Transducer, paths: Mapping[str, Path], metadata: Mapping[str, str]) -> None:
    """Write each part in float32, with `metadata` beside what sherpa-onnx reads."""
    config = model.config
    required: dict[str, dict[str, object]] = {
        "encoder": family_of(config).onnx_metadata(model),
        "decoder": {"context_size": config.context_size, "vocab_size": config.vocab_size},
        "joiner": {"joiner_dim": config.joiner_dim},
    }
    folded, example = _with_folded_scales(model), _make_case(model, _TRACED_LENGTHS)
    # The tracing exporter is the one that every supported torch has, and it needs no further package.
    tracing = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    for part, graph in _GRAPHS.items():
        with torch.no_grad(), plain_layers(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they warn of what might be baked in; `largest_error` finds out
            torch.onnx.export(
                graph.module(folded).eval(),
                example[part][0],
                str(paths[part]),
                opset_version=_OPSET,
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_axes={name: dict(enumerate(axes)) for name, axes in {**graph.inputs, **graph.outputs}.items()},
                **tracing,  # type: ignore[arg-type]
            )
        proto = onnx.load(paths[part])
        onnx.helper.set_model_props(proto, {key: str(value) for key, value in {**required[part], **metadata}.items()})
        onnx.save(proto, paths[part])


def write_int8(source: Path, target: Path) -> None:
    """Weights of matrix products become int8; activations are quantized as they come."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises a preparation step that is meant for static quantization
    try:
        # Without VNNI, x86 adds pairs of products in 16 bits. Weights of 7 bits cannot overflow that, and a scale for
        # each output makes up for the lost bit.
        quantize_dynamic(
            source,
            target,
            op_types_to_quantize=["MatMul"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,
        )
    finally:
        logging.disable(disabled)


def check_cases(model: Transducer) -> list[Case]:
    """Inputs with other batch sizes and lengths than were traced, and what PyTorch makes of them."""
    return [_make_case(model, lengths) for lengths in _CHECKED_LENGTHS]


def largest_error(part: str, path: Path, cases: list[Case]) -> float:
    """The worst of |ONNX - PyTorch| / |PyTorch| over the cases; infinite if shapes or lengths differ."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    errors: list[Tensor] = []
    for inputs, expected in (case[part] for case in cases):
        feed = {name: value.numpy() for name, value in zip(_GRAPHS[part].inputs, inputs, strict=True)}
        errors += _errors([torch.from_numpy(array) for array in session.run(None, feed)], expected)
    return float(torch.stack(errors).max())


def _errors(actual: list[Tensor], expected: Tensors) -> Iterator[Tensor]:
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape or not (wanted.is_floating_point() or torch.equal(got, wanted)):
            yield torch.tensor(torch.inf)
        elif wanted.is_floating_point():
            yield (got.double() - wanted).norm().div(wanted.double().norm().clamp(min=1e-6)).float()


@torch.no_grad()
def _make_case(model: Transducer, lengths: tuple[int, ...]) -> Case:
    """Seeded inputs. The features have the level and spread of log-mel speech, and change as slowly."""
    generator, config = torch.Generator().manual_seed(len(lengths)), model.config
    coarse = torch.randn(len(lengths), 1, max(lengths) // 8 + 2, 8, generator=generator)
    smooth = nn.functional.interpolate(coarse, (max(lengths), model.encoder.front_end.dim), mode="bilinear")[:, 0]
    features = (-9 + 4 * smooth + torch.randn(smooth.shape, generator=generator), torch.tensor(lengths))
    contexts = torch.randint(config.vocab_size, (4 * len(lengths) + 1, config.context_size), generator=generator)
    contexts[0] = torch.tensor([-1] * (config.context_size - 1) + [BLANK])

    encoded, decoded = _Encoder(model)(*features), _Decoder(model)(contexts)
    frames = encoded[0][0, torch.randint(encoded[0].size(1), (len(contexts),), generator=generator)]
    joined = _Joiner(model)(frames, *decoded)
    return {"encoder": (features, encoded), "decoder": ((contexts,), decoded), "joiner": ((frames, *decoded), joined)}


@torch.no_grad()
def _with_folded_scales(model: Transducer) -> Transducer:
    """A copy whose layers use their weights as they are. Only weights that are constants can be quantized."""
    folded = copy.deepcopy(model)
    for layer in folded.modules():
        if isinstance(layer, Scaled):
            layer.weight.copy_(layer.get_weight())
            if (bias := layer.get_bias()) is not None and layer.bias is not None:
                layer.bias.copy_(bias)
            vars(layer).update(get_weight=lambda own=layer: own.weight, get_bias=lambda own=layer: own.bias)
    return folded
