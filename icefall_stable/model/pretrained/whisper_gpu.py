"""A layer of Whisper's encoder on a GPU, with stacked weights, fused norms and, where it can run, flash attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from icefall_stable.model.fast_paths import can_run_on_gpu
from icefall_stable.model.pretrained.residual_norm import add_and_norm
from icefall_stable.model.pretrained.working_weights import working_dtype, working_weights

_WIDEST_FLASH_HEAD = 128


def suits_layer(layer: Any, x: Tensor) -> bool:
    """Not if it has dropout, which the published models lack."""
    if layer.training and (layer.dropout or layer.activation_dropout or layer.self_attn.dropout):
        return False
    weight = layer.fc1.weight
    return can_run_on_gpu(x, layer.self_attn.head_dim, weight.size(0)) and weight.dtype == torch.float32


def suits_flash_attention(layer: Any, x: Tensor) -> bool:
    return (
        suits_layer(layer, x)
        and working_dtype() != torch.float32
        and layer.self_attn.head_dim <= _WIDEST_FLASH_HEAD
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


def segment_starts(padding: Tensor, window: int) -> Tensor:
    """Flash attention takes no mask, but keeps segments of the N T rows apart. Their bounds, for `padding` (N, T).

    Each window of each utterance is two segments: its real frames and its padding. Either may be empty.
    """
    (count, frames), device = padding.shape, padding.device
    windows = torch.arange(0, frames, window, device=device).expand(count, -1)
    real_ends = (frames - padding.sum(dim=1, keepdim=True)).clamp(windows, windows + window)
    firsts = torch.arange(0, count * frames, frames, device=device)[:, None, None]
    return F.pad((torch.stack([windows, real_ends], dim=2) + firsts).flatten(), (0, 1), value=count * frames).int()


def run_layer(layer: Any, x: Tensor, mask: Tensor, starts: Tensor | None) -> Tensor:
    """(N, T, D) to the same in float32. With the `starts` of segments, the additive `mask` is not needed."""
    attention, dtype, (count, frames, width) = layer.self_attn, working_dtype(), x.shape
    groups = [attention.q_proj, attention.k_proj, attention.v_proj], [attention.out_proj], [layer.fc1], [layer.fc2]
    qkv, mix, expand, reduce = working_weights(groups, dtype)
    x, y = add_and_norm(x.float().contiguous().view(-1, width), None, layer.self_attn_layer_norm, dtype)
    parts = F.linear(y, *qkv).view(count * frames, 3, -1, attention.head_dim).unbind(1)
    if starts is None:
        by_head = (part.unflatten(0, (count, frames)).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(*by_head, mask.to(dtype)).transpose(1, 2)  # type: ignore[call-arg]
    else:
        y = torch.ops.aten._flash_attention_forward(*parts, starts, starts, frames, frames, 0.0, False, False)[0]
    x, y = add_and_norm(x, F.linear(y.reshape(-1, width), *mix), layer.final_layer_norm, dtype)
    return (x + F.linear(layer.activation_fn(F.linear(y, *expand)), *reduce)).view(count, frames, width)
