"""Low-rank adapters (Hu et al., 2021) on frozen linear layers, and keeping frozen weights out of a state dict."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icefall_stable.model.fast_paths import can_run_on_gpu
from icefall_stable.model.pretrained.working_weights import working_dtype, working_weights
from icefall_stable.model.products import Product, linear

_ALPHA = 32  # an update is scaled by this over the rank, so that one learning rate suits every rank


class LowRank(nn.Module):
    """The change `scale * up @ down` of a weight. It starts at exactly zero."""

    def __init__(self, in_features: int, out_features: int, rank: int) -> None:
        super().__init__()
        bound, self.scale = 1 / math.sqrt(in_features), _ALPHA / rank
        self.down = nn.Parameter(torch.empty(rank, in_features).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(out_features, rank))


class Adapted(nn.Module):
    """Stands in for a frozen linear layer. The `change` is not one of its modules: the encoder owns it."""

    change: LowRank

    def __init__(self, layer: nn.Linear, change: LowRank) -> None:
        super().__init__()
        self.weight, self.bias, self._rounded = layer.weight, layer.bias, torch.empty(0)
        vars(self)["change"] = change

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and can_run_on_gpu(x, *self.weight.shape[:2]) and self.weight.dtype == torch.float32:
            return F.linear(x, *working_weights([[self]], working_dtype())[0])
        rows, weight, device = x.reshape(-1, x.size(-1)), self.weight.flatten(1), x.device.type
        if torch.is_autocast_enabled(device):
            weight = self._rounded_weight(torch.get_autocast_dtype(device))
            rows = rows.to(weight.dtype)  # once for both products, and the only tensor that the backward pass keeps
        up = self.change.up.to(weight.dtype)
        y = linear(rows, weight, self.bias).addmm_(F.linear(rows, self.change.down), up.T, alpha=self.change.scale)
        return y.unflatten(0, x.shape[:-1])

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        """A plain layer that gives the same outputs."""
        layer = Product(self.weight.size(1), self.weight.size(0), bias=False)
        weight = self.weight.flatten(1).addmm(self.change.up, self.change.down, alpha=self.change.scale)
        layer.weight, layer.bias = nn.Parameter(weight.view_as(self.weight), requires_grad=False), self.bias
        return layer

    def _rounded_weight(self, dtype: torch.dtype) -> Tensor:
        """Autocast would round a frozen weight anew in each pass, and keep that copy until the backward pass."""
        if (self._rounded.dtype, self._rounded.device) != (dtype, self.weight.device):
            self._rounded = self.weight.flatten(1).to(dtype)
        return self._rounded


def adapt(layer: nn.Module, rank: int) -> nn.ModuleDict:
    """Put an adapter on each linear layer in `layer` that reads its frames, and return them."""
    changes = nn.ModuleDict()
    for path, parent, name, child in _children(layer):
        is_for_positions = "pos" in name or "relative" in name
        is_never_called = hasattr(parent, "gru_rel_pos_linear")  # WavLM's attention reads the weights themselves
        if isinstance(child, nn.Linear) and not (is_for_positions or is_never_called):
            change = changes[path.replace(".", "_")] = LowRank(child.in_features, child.out_features, rank)
            setattr(parent, name, Adapted(child, change))
    return changes


def merge_adapters(module: nn.Module) -> None:
    for _, parent, name, child in _children(module):
        if isinstance(child, Adapted):
            setattr(parent, name, child.merged())


def leave_out(module: nn.Module) -> None:
    """Freeze its weights as buffers, which move with the model but are in no state dict or optimizer."""
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            delattr(part, name)
            part.register_buffer(name, weight.detach(), persistent=False)


def take_back(module: nn.Module) -> None:
    """Undo `leave_out`, for a module that has no buffers of its own."""
    for part in module.modules():
        for name, weight in list(part.named_buffers(recurse=False)):
            setattr(part, name, nn.Parameter(weight))


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, nn.Module]]:
    """The path, parent and name of each module inside. They may be replaced meanwhile."""
    for path, child in list(module.named_modules())[1:]:
        parent, _, name = path.rpartition(".")
        yield path, module.get_submodule(parent), name, child
