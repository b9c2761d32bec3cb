"""A stack's layers on a GPU as one autograd function, because the GPU would otherwise wait for the host.

Beside its `forward`, which is the definition, each module has a `record`. That runs fused kernels on matrices
(N * T, C), makes the host's random draws in the same order, and notes on the tape the steps of its way back.
The matrices that products read and write have some spare rows at their end, so that their sizes are few.
A step takes the gradient of what was made last, which it may overwrite, and returns that of what came before.
The kernel that writes the gradient of a linear layer's output also sums it, for the bias.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._utils import _unflatten_dense_tensors
from torch.autograd.function import once_differentiable

from icefall_stable.model.fast_paths import aligned, run_on_gpu
from icefall_stable.model.zipformer import gpu
from icefall_stable.model.zipformer.regularisers import Balancer, Value, Whiten, draw_limits
from icefall_stable.native.gpu import Field

Step = Callable[[Tensor], Tensor]


class Stream(NamedTuple):
    """What the modules of a layer add to: in float32, and as the next one reads it."""

    exact: Tensor
    copy: Tensor


class Tape:
    # On the way back, a module's steps run while the stream's gradient is `_aside`. The module's share of that is then
    # `_pending`, and the bypasses' share of the layer's input is `_bypassed`, until a kernel adds them in passing.
    _aside: Tensor
    _pending: Tensor | None = None
    _bypassed: Tensor | None = None

    def __init__(self, x: Tensor, count: float | None, factors: list[Tensor]) -> None:
        """`factors` are the parameters that products read."""
        self.batch, self.frames, self.width = x.shape
        self.rows, self.count, self.dtype = self.batch * self.frames, count, gpu.product_type()
        self.spare = gpu.rounded(self.rows) - self.rows
        self.steps: list[Step] | None = None  # None where no gradient is wanted
        self.gradients: dict[int, Tensor] = {}  # by the parameter's id
        self._cast = dict(zip(map(id, factors), _cast_all(factors, self.dtype), strict=True))
        self._like = x.new_empty(0, dtype=self.dtype)

    def run(self, kernel: str, *fields: Field) -> None:
        """Queue a kernel for the type of the products."""
        run_on_gpu(kernel, self._like, *fields)

    def matrix(self, width: int) -> Tensor:
        """A new factor of a product."""
        return self._like.new_empty(self.rows + self.spare, width)

    def note(self, step: Step) -> None:
        if self.steps is not None:
            self.steps.append(step)

    def cast(self, parameter: Tensor) -> Tensor:
        return self._cast[id(parameter)]

    def sums(self, parameter: Tensor) -> Tensor:
        """On the way back, what kernels add a vector's gradient to."""
        return self.gradients[id(parameter)]

    def learn(self, layer: nn.Linear, grad: Tensor, x: Tensor) -> None:
        """Keep the gradient of the weight that `x` went through."""
        if (weight := layer.weight).requires_grad:
            self.gradients[id(weight)] = torch.mm(grad.t(), x)

    def branch_off(self, layer: nn.Linear, x: Stream) -> Tensor:
        """A module's first projection."""
        weight, copy = self.cast(layer.weight), x.copy

        def back(grad: Tensor) -> Tensor:
            self.learn(layer, grad, copy)
            self._pending = torch.mm(grad, weight) if self._pending is None else self._pending.addmm_(grad, weight)
            stream = self._aside
            del self._aside
            return stream

        self.note(back)
        return F.linear(copy, weight, self.cast(layer.bias))

    def leave_branch(self, gradient: Callable[[], Tensor]) -> None:
        """For a module that adds nothing to the stream. `gradient` gives that of its first projection's output."""

        def back(grad: Tensor) -> Tensor:
            self._aside = grad
            return gradient()

        self.note(back)

    def linear(self, layer: nn.Linear, x: Tensor) -> Tensor:
        weight = self.cast(layer.weight)

        def back(grad: Tensor) -> Tensor:
            self.learn(layer, grad, x)
            return torch.mm(grad, weight)

        self.note(back)
        return F.linear(x, weight, self.cast(layer.bias))

    def add_branch(self, x: Stream, branch: Tensor, bias: Tensor, keep: Tensor | None, read: bool = True) -> Stream:
        """x + branch * keep, where `bias` is the last that went into `branch`. Unless it is `read`, it has no copy."""

        def back(grad: Tensor) -> Tensor:
            branch_grad = self.matrix(self.width)
            fields = grad, None, keep, None, self._pending, grad, branch_grad, self.spare, self.sums(bias)
            self.run("zipformer_add_branch_gradient", self.rows, self.width, self.frames, *fields)
            self._aside, self._pending = grad, None
            return branch_grad

        self.note(back)
        return self._new_stream("zipformer_add_branch", read, x.exact, keep, None, branch)

    def enter(self, x: Tensor, channels: Tensor | None, read: bool = True) -> Stream:
        """x * channels, with which a layer starts and a stack ends."""

        def back(grad: Tensor) -> Tensor:
            x_grad = grad.new_empty(self.rows, self.width)
            fields = grad, self._bypassed, None, channels, self._pending, x_grad, None, 0, None
            self.run("zipformer_add_branch_gradient", self.rows, self.width, self.frames, *fields)
            self._pending = self._bypassed = None
            return x_grad

        self.note(back)
        return self._new_stream("zipformer_add_branch", read, x, None, channels, None)

    def bypass(self, start: Stream, x: Tensor, share: Tensor, keep: Tensor | None, read: bool) -> Stream:
        """The mix of a layer's input and `x`."""
        inputs = 1, start.exact, x, share, keep

        def back(grad: Tensor) -> Tensor:
            around = torch.empty_like(grad)
            fields = *inputs, grad, self._bypassed, self._pending, around, grad, self.sums(share)
            self.run("zipformer_bypass_gradient", self.rows, self.width, self.frames, *fields)
            self._pending, self._bypassed = None, around
            return grad

        self.note(back)
        return self._new_stream("zipformer_bypass", read, *inputs)

    def _new_stream(self, kernel: str, read: bool, *inputs: Field) -> Stream:
        copy = self.matrix(self.width) if read else None
        if copy is not None and self.dtype == torch.float32:
            exact = copy[: self.rows]
        else:
            exact = self._like.new_empty(self.rows, self.width, dtype=torch.float32)
        self.run(kernel, self.rows, self.width, self.frames, *inputs, exact, copy, self.spare)
        return Stream(exact, exact if copy is None else copy)

    def balance(self, balancer: Balancer, x: Tensor, bias: Tensor | None = None, columns: slice = slice(None)) -> None:
        """Of some `columns` of what was made last. `bias` is one whose gradient has been summed before the change."""
        if settings := balancer.draw(self.count):

            def back(grad: Tensor) -> Tensor:
                sums = None if bias is None else self.sums(bias)[columns]
                gpu.balance(x[: self.rows, columns], grad[:, columns], sums=sums, **settings)
                return grad

            self.note(back)

    def whiten(self, whitening: Whiten, x: Tensor, columns: slice = slice(None), groups: int = 1) -> None:
        if settings := whitening.draw(self.count, groups):

            def back(grad: Tensor) -> Tensor:
                gpu.whiten(x[: self.rows, columns], grad[:, columns], **settings)
                return grad

            self.note(back)

    def keep_within(self, parameter: Tensor, low: Value, high: Value) -> None:
        """Before the step that uses `parameter`."""
        if limits := draw_limits(low, high, self.count):

            def back(grad: Tensor) -> Tensor:
                fields = parameter.numel(), parameter, self.sums(parameter), float(limits[0]), float(limits[1])
                run_on_gpu("zipformer_turn_back", parameter, *fields)
                return grad

            self.note(back)


class Parameters(NamedTuple):
    """Those of some layers, by how they are used and how their gradients come about."""

    matrices: list[Tensor]  # are cast for the products, as is the next kind
    biases: list[Tensor]  # kernels add up their gradients, as they do those of the next kind
    vectors: list[Tensor]
    others: list[Tensor]


def parameters_of(modules: Sequence[nn.Module]) -> Parameters:
    """The modules' own, without their children's."""
    found = Parameters([], [], [], [])
    for module in modules:
        for name, parameter in module._parameters.items():
            if parameter is None:
                continue
            if isinstance(module, nn.Linear):
                (found.matrices if name == "weight" else found.biases).append(parameter)
            else:
                (found.others if isinstance(module, nn.Conv1d) else found.vectors).append(parameter)
    return found


def run_recorded(record: Callable[[Tape, Tensor], Tensor], x: Tensor, count: float | None, used: Parameters) -> Tensor:
    """`record(tape, x)` for a float32 `x` (N, T, D), with gradients for it and for the parameters that are `used`."""
    leaves = [x, *(parameter for kind in used for parameter in kind)]
    learns = torch.is_grad_enabled() and any(leaf.requires_grad for leaf in leaves)
    return _Recorded.apply(record, count, used, learns, *leaves)


def _cast_all(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """In one launch or a few."""
    if not tensors or tensors[0].dtype == dtype:
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


@contextmanager
def _bare_operators() -> Iterator[None]:
    """Without autocast, and without autograd's records of views and versions, which take an eighth of the time."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch.autocast("cuda", enabled=False):
        yield


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, record: Callable[..., Tensor], count: float | None, used: Parameters, learns: bool, x: Tensor, *_: Any
    ) -> Tensor:
        tape = Tape(x, count, used.matrices + used.biases)
        ctx.tape, ctx.used, ctx.steps = tape, used, []
        tape.steps = ctx.steps if learns else None
        try:
            with _bare_operators():
                return record(tape, x.contiguous()).view(x.shape)
        finally:
            tape.steps = None  # they refer to the tape, and such a circle would hold on to the activations

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.steps:
            raise RuntimeError("A Zipformer on a GPU frees its activations in the first backward pass.")
        tape, used, shape, grad = ctx.tape, ctx.used, grad.shape, aligned(grad)
        ctx.tape, summed, gradients = None, used.biases + used.vectors, tape.gradients
        zeros = grad.new_zeros(sum(parameter.numel() for parameter in summed))
        gradients.update(zip(map(id, summed), _unflatten_dense_tensors(zeros, summed), strict=True))
        with _bare_operators():
            while ctx.steps:
                grad = ctx.steps.pop()(grad)
        learnt = [key for key in map(id, used.matrices) if key in gradients]
        gradients.update(zip(learnt, _cast_all([gradients[key] for key in learnt], torch.float32), strict=True))
        results = (gradients.pop(id(parameter), None) for kind in used for parameter in kind)
        return None, None, None, None, grad.view(shape), *results
