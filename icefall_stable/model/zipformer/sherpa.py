"""The metadata and the states of a stream, as sherpa-onnx expects them. It builds the states from the metadata."""

import torch.nn.functional as F
from torch import Tensor

from icefall_stable.model.onnx_format import OnnxFormat, OnnxState
from icefall_stable.model.zipformer.config import EMBED_CHANNELS
from icefall_stable.model.zipformer.encoder import Zipformer

_PER_STACK = {
    "num_encoder_layers": "num_encoder_layers",
    "encoder_dims": "encoder_dim",
    "cnn_module_kernels": "cnn_module_kernel",
    "query_head_dims": "query_head_dim",
    "value_head_dims": "value_head_dim",
    "num_heads": "num_heads",
}


def offline_format(ctc: bool) -> OnnxFormat:
    return OnnxFormat({"model_type": "zipformer2_ctc" if ctc else "zipformer2", "version": 1})


def streaming_format(encoder: Zipformer) -> OnnxFormat:
    config, chunking, channels = encoder.config, encoder.chunking, encoder.config.embed_channels
    lists = {key: config.per_stack(name) for key, name in _PER_STACK.items()}
    lists["left_context_len"] = [chunking.left_frames // stack.factor for stack in config.stacks]
    metadata = {
        **offline_format(ctc=False).metadata,
        "decode_chunk_len": encoder.chunk_shift,
        "T": encoder.chunk_frames,
        **{key: ",".join(map(str, values)) for key, values in lists.items()},
    }
    embed = OnnxState(  # always with icefall's number of channels
        "embed_states",
        outward=lambda x: F.pad(x, (0, EMBED_CHANNELS - channels)).permute(0, 3, 1, 2),
        inward=lambda x: x[:, :channels].permute(0, 2, 3, 1),
    )
    states = [state for layer in range(len(encoder.repeated_layers())) for state in _layer_states(layer)]
    suffix = f"-chunk-{chunking.size}-left-{chunking.left_context}"
    return OnnxFormat(metadata, [*states, embed, OnnxState("processed_lens")], suffix)


def _layer_states(layer: int) -> list[OnnxState]:
    return [
        OnnxState(f"cached_key_{layer}", 1, _time_first, _time_first),
        OnnxState(f"cached_nonlin_attn_{layer}", 1, lambda x: x.unsqueeze(0), lambda x: x[0]),
        *(OnnxState(f"cached_val{number}_{layer}", 1, _time_first, _time_first) for number in (1, 2)),
        *(OnnxState(f"cached_conv{number}_{layer}", 0, _time_last, _time_last) for number in (1, 2)),
    ]


def _time_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1)


def _time_last(x: Tensor) -> Tensor:
    return x.transpose(1, 2)
