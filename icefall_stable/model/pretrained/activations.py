"""How much memory a backbone's layers keep for the backward pass.

It is measured on one layer, since it depends on the architecture, the precision, the attention kernel and which weights
are trained.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from icefall_stable.model.pretrained.backbones import Backbone
from icefall_stable.model.size_limits import memory_bytes

_TRIED_FRAMES = 32, 64
_COPIES_WHILE_TRAINED = 6  # a weight's gradient, the optimizer's state, and flat copies while it works
_SHARE_OF_GPU, _SHARE_OF_HOST = 0.5, 0.25  # too much for a GPU only splits the batch, but on the host it ends the run


class LayerCost(NamedTuple):
    """The bytes that a layer keeps of one utterance, for each frame and for each pair of frames."""

    per_frame: float
    per_pair: float

    @classmethod
    def measure(cls, backbone: Backbone, features: Tensor) -> "LayerCost":
        """With the current autocast, for `features` (N, T0, dim) of this kind. No random number is used up."""
        with torch.random.fork_rng([features.device] if features.is_cuda else []):
            (short, low), (long, high) = (_bytes_per_frame(backbone, features, frames) for frames in _TRIED_FRAMES)
        torch.clear_autocast_cache()  # older torch would reuse the weights that it rounded without a gradient
        per_pair = max(0.0, (high - low) / (long - short))
        return cls(high - per_pair * long, per_pair)

    def of(self, frames: int) -> float:
        return frames * (self.per_frame + self.per_pair * frames)


def room_for_activations(backbone: Backbone, device: torch.device) -> float:
    weights = sum(one.nbytes * (1 + _COPIES_WHILE_TRAINED * one.requires_grad) for one in backbone.parameters())
    return (_SHARE_OF_GPU if device.type == "cuda" else _SHARE_OF_HOST) * (memory_bytes(device) - weights)


def _bytes_per_frame(backbone: Backbone, like: Tensor, frames: int) -> tuple[int, float]:
    """For an utterance of about so many frames: their exact number, and the bytes that one more utterance adds."""
    length, last = frames * backbone.stride, backbone.num_stages - 1
    lengths = torch.full((3,), length, device=like.device)
    with torch.no_grad():
        x = backbone(like.new_zeros(3, length, like.size(2)), lengths, range(1), [0])[0]

    def kept_bytes(count: int) -> int:
        kept: dict[int, Tensor] = {}

        def keep(tensor: Tensor) -> None:
            whole = tensor if tensor._base is None else tensor._base
            kept[id(whole)] = whole

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda nothing: nothing):
            backbone(x[:count].clone().requires_grad_(), lengths[:count], range(last, last + 1), [last])
        size = sum(tensor.nbytes for tensor in kept.values())
        kept.clear()  # the graph refers to it, in a circle that Python cannot see
        return size

    return x.size(1), (kept_bytes(3) - kept_bytes(2)) / x.size(1)
