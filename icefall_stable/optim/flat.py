"""The work of ScaledAdam that touches every element, for all tensors of a group at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from icefall_stable.native.library import load_library
from icefall_stable.optim.lists import TensorTable, addresses, suit_table
from icefall_stable.optim.rows import layout_of


@dataclass(frozen=True)
class Sums:
    """The first three are sums over each tensor. The others are what `measure` gathered, for `update` to use again."""

    param_squares: Tensor
    grad_squares: Tensor
    products: Tensor
    gathered: tuple[Tensor, ...] | TensorTable


class FlatTensors:
    """Parameters with two running averages, each of which is one matrix in a `RowLayout`.

    The tensors are sorted by shape. The native kernels read them where they are.
    """

    def __init__(self, params: list[Tensor]) -> None:
        def kind(index: int) -> tuple[str, tuple[int, ...]]:
            return str(params[index].dtype), tuple(params[index].shape)

        order = sorted(range(len(params)), key=kind)
        self.given, self.params = params, [params[index] for index in order]
        self.device, self.dtype = params[0].device, torch.promote_types(params[0].dtype, torch.float32)
        self.alike: dict[int, slice] = {}  # from the given index of the first tensor of each shape, to all of them
        for _, run in groupby(range(len(order)), key=lambda place: kind(order[place])):
            places = list(run)
            self.alike[order[places[0]]] = slice(places[0], places[-1] + 1)

        self.layout = layout_of(tuple(param.shape for param in self.params), self.device)
        self.sizes, self.is_scalar = self.layout.sizes.clamp(min=1), self.layout.sizes == 1
        self.squares = self._gather([None] * len(params))
        self.delta = torch.zeros_like(self.squares)
        self.deltas = self.layout.unpack(self.delta)
        self.starts = [*(int(view.storage_offset()) for view in self.deltas), self.delta.numel()]
        self.scalars = [param for param in self.params if param.numel() == 1]

    def __len__(self) -> int:
        return len(self.params)

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, device=self.device, dtype=self.dtype)

    def stack_in(self, flat: Tensor, members: slice) -> Tensor:
        """A view (tensors, *shape) of neighbours that have one shape."""
        param, count = self.params[members.start], members.stop - members.start
        rows = flat.view(-1)[self.starts[members.start] : self.starts[members.stop]]
        return rows.view(count, rows.numel() // count)[:, : param.numel()].view(count, *param.shape)

    def measure(self) -> Sums:
        grads = [param.grad for param in self.params]
        if any(grad is not None and grad.is_sparse for grad in grads):
            raise RuntimeError("ScaledAdam does not support sparse gradients")
        if self._suits_kernel(grads) and (library := load_library("optim")):
            rows = zip(self.params, grads, self.starts, strict=False)
            table = torch.tensor([(p.data_ptr(), 0 if g is None else g.data_ptr(), s, p.numel()) for p, g, s in rows])
            sums = self.zeros(3, len(self))
            library.call("scaled_adam_measure", table, len(self), sums)
            return Sums(sums[0], sums[1], sums[2], (table,))
        if suit_table([*self.params, *(grad for grad in grads if grad is not None)]):
            on_gpu = TensorTable(self.params, addresses(grads), self.starts[:-1])
            sums = on_gpu.sums(with_second=True)
            return Sums(sums[0], sums[1], sums[2], on_gpu)
        param, grad = self._gather(self.params), self._gather(grads)
        squares = [self.layout.sums(rows.norm(dim=1, keepdim=True).square_()) for rows in (param, grad)]
        return Sums(squares[0], squares[1], self.layout.sums(param * grad), (param, grad))

    def update(
        self,
        sums: Sums,
        clip: Tensor,
        rates: Tensor,
        growth: Tensor | None,
        betas: tuple[float, float],
        eps: float,
        scalar_max: float,
    ) -> None:
        """With g = clip * gradient: v follows g², delta follows rate * g / (√v + eps) + growth * θ, and θ += delta."""
        beta1, beta2 = betas
        if isinstance(sums.gathered, TensorTable):
            limits = map(float, (beta1, beta2, eps, scalar_max))
            sums.gathered.run("scaled_adam_update", self.squares, self.delta, rates, growth, clip, *limits)
            return
        if len(sums.gathered) == 1 and (library := load_library("optim")):
            settings = float(clip), *map(float, (beta1, beta2, eps, scalar_max))
            library.call(
                "scaled_adam_update", *sums.gathered, len(self), self.squares, self.delta, rates, growth, *settings
            )
            return
        param, grad = sums.gathered
        grad.mul_(clip).masked_fill_(clip == 0, 0.0)
        self.squares.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        self.delta.mul_(beta1).addcmul_(
            grad.div_(self.squares.sqrt().add_(eps)), self.layout.spread(rates), value=1 - beta1
        )
        if growth is not None:
            self.delta.addcmul_(param, self.layout.spread(growth), value=1 - beta1)
        torch._foreach_add_(self.params, self.deltas)
        if self.scalars:
            clamped = torch.cat([scalar.view(1) for scalar in self.scalars]).clamp_(-scalar_max, scalar_max)
            torch._foreach_zero_(self.scalars)  # old versions of torch have no batched copy or clamp
            torch._foreach_add_(
                self.scalars, [value.view_as(s) for value, s in zip(clamped, self.scalars, strict=True)]
            )

    def _suits_kernel(self, grads: list[Tensor | None]) -> bool:
        tensors = (*self.params, *(grad for grad in grads if grad is not None))
        return all(tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors)

    def _gather(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """None counts as zeros."""
        zeros = self.zeros(max(param.numel() for param in self.params))
        pairs = zip(tensors, self.params, strict=True)
        return self.layout.pack([zeros[: p.numel()].view_as(p) if t is None else t for t, p in pairs]).to(self.dtype)
