"""Counting what code asks of a GPU, real or simulated: launches, host waits and the arithmetic of its products.

A launch is an operator of torch that computes on the GPU, or a call of our CUDA library. Operators on lists count as
often as torch would launch them. Kernels inside an operator, such as cuDNN's changes of layout, are not seen.
"""

import math
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from icefall_stable.native import build
from icefall_stable.native.library import Library

aten = torch.ops.aten
NO_TENSOR_CORES = "float32"
EXACT = "exact float32"  # without tensor cores on purpose

_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.resize_),
    *(aten._unsafe_view, aten.unsafe_split, aten.lift_fresh, aten.set_, aten.record_stream, aten.is_pinned),
    aten._local_scalar_dense,
}
_READS_RESULT = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)  # of ATen's multi_tensor_apply, by the number of lists
_BLOCKS_PER_LAUNCH, _BLOCK_ELEMENTS, _CAT_TENSORS_PER_LAUNCH = 320, 65536, 64
_PACKAGE = str(build.PACKAGE) + "/"
# The innermost caller that is listed here names the part.
_PARTS = {
    "optim/eve.py": "optimizer",
    "optim/scaled_adam": "optimizer",
    "losses/": "losses",
    "training/guard/weights.py": "guard",
    "training/step/exchange.py": "exchange",
    "training/step/objective.py": "decoder, heads and sums",
    "training/step/passes.py": "guard",
    "training/state/": "snapshots and average",
}


@dataclass
class Counts:
    launches: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # part, operator
    waits: Counter[str] = field(default_factory=Counter)  # by the line that waits
    flops: Counter[tuple[str, str]] = field(default_factory=Counter)  # by part and type of arithmetic

    @property
    def total_launches(self) -> int:
        return sum(operators.total() for operators in self.launches.values())


@contextmanager
def counting(encoder: torch.nn.Module | None = None) -> Iterator[Counts]:
    """Count this thread's work in the block, and its backward passes'. What `encoder` runs is a part of its own."""
    counter = _Counter()
    with ExitStack() as stack:
        if encoder is not None:
            stack.enter_context(patch.object(encoder, "forward", counter.as_encoder(encoder.forward)))
        for name in ("call", "call_packed"):
            stack.enter_context(patch.object(Library, name, counter.as_launch(getattr(Library, name))))
        for owner in (torch.cuda, torch.cuda.Stream):
            stack.enter_context(patch.object(owner, "synchronize", counter.as_wait(owner.synchronize)))
        for name in ("record", "synchronize"):
            stack.enter_context(patch.object(torch.cuda.Event, name, counter.on_event(name)))
        with _MarkNodes(counter), counter:
            yield counter.counts


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.in_encoder = False

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [value for value in tree_leaves((args, result)) if isinstance(value, Tensor)]
        op = func.overloadpacket
        if not any(tensor.is_cuda for tensor in tensors):
            return result
        if _waits(op, args, kwargs or {}, result):
            self._wait()
        if not (func.is_view or op in _NO_KERNEL or torch.Tag.inplace_view in func.tags):
            part = self.part()
            self.counts.launches[part][op.__name__] += _launches(func, args)
            if flops := _flops(op, args, result):
                self.counts.flops[part.removesuffix(", backward"), _arithmetic(op, args)] += flops
        return result

    def part(self) -> str:
        node: Any = torch._C._current_autograd_node()
        listed = (part for file, _ in _callers() for start, part in _PARTS.items() if file.startswith(start))
        part = next(listed, "other")
        if node is not None:
            return (part if part == "losses" else node.metadata.get("part", "other")) + ", backward"
        return "encoder" if self.in_encoder else part

    def as_encoder(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **options: Any) -> Any:
            with patch.object(self, "in_encoder", True):
                return forward(*args, **options)

        return marked

    def as_launch(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def counted(library: Library, name: str, *args: Any) -> Any:
            if library.level == build.CUDA:
                self.counts.launches[self.part()][name] += 1
            return call(library, name, *args)

        return counted

    def as_wait(self, synchronize: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **options: Any) -> Any:
            self._wait()
            return synchronize(*args, **options)

        return counted

    def on_event(self, name: str) -> Callable[..., Any]:
        """An event that was recorded before the host's last wait has passed, so waiting for it is free."""
        method = getattr(torch.cuda.Event, name)

        def counted(event: Any, *args: Any) -> Any:
            if name == "record":
                event.waits_before = self.counts.waits.total()
            elif getattr(event, "waits_before", 0) == self.counts.waits.total():
                self._wait()
            return method(event, *args)

        return counted

    def _wait(self) -> None:
        self.counts.waits[next((f"{file}:{line}" for file, line in _callers()), "outside the package")] += 1


class _MarkNodes(TorchFunctionMode):
    """Writes into autograd's nodes which part made them, so that the backward pass can be divided too."""

    def __init__(self, counter: _Counter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else [result]
        nodes: list[Any] = [value.grad_fn for value in outputs if isinstance(value, Tensor) and value.grad_fn]
        part = self.counter.part() if nodes else None
        while nodes:
            if (node := nodes.pop()) is not None and "part" not in node.metadata:
                node.metadata["part"] = part
                nodes += [earlier for earlier, _ in node.next_functions]
        return result


def _callers() -> Iterator[tuple[str, int]]:
    """The package's files and lines on the stack, innermost first."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file.startswith(_PACKAGE) and Path(file).name != "launch_count.py":
            yield file.removeprefix(_PACKAGE), line


def _waits(op: Any, args: Sequence[Any], options: dict[str, Any], result: Any) -> bool:
    """A copy from memory that is not pinned counts too, as CUDA may finish the queue before it."""
    if op in (aten.copy_, aten._to_copy):
        source = args[1] if op is aten.copy_ else args[0]
        non_blocking = options.get("non_blocking") or any(args[2:])
        on_host = result if source.is_cuda else source
        return not on_host.is_cuda and not (non_blocking and on_host.is_pinned())
    if op in _INDEXING:
        return any(index is not None and (index.dtype == torch.bool or not index.is_cuda) for index in args[1])
    return op in _READS_RESULT or (op is aten.repeat_interleave and options.get("output_size") is None)


def _launches(func: Any, args: Sequence[Any]) -> int:
    name = func.overloadpacket.__name__
    lists: list[Sequence[Tensor]] = [
        arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], Tensor)
    ]
    if name in ("cat", "stack"):
        alike = len({tensor.dtype for tensor in lists[0]}) == 1
        return math.ceil(len(lists[0]) / _CAT_TENSORS_PER_LAUNCH) if alike else len(lists[0])
    if name.startswith("_fused_adam"):
        return _multi_tensor_launches(lists[:4], 4)
    if name.startswith("_foreach_norm"):
        return _multi_tensor_launches(lists, 1) + 2  # scratch is zeroed before, and summed after
    if name.startswith("_foreach"):
        return _multi_tensor_launches(lists, len(lists) + (not func._schema.is_mutable))
    return 2 if name == "constant_pad_nd" or name.endswith(("slice_backward", "select_backward")) else 1


def _multi_tensor_launches(lists: list[Sequence[Tensor]], depth: int) -> int:
    kinds = {(tensor.dtype, tensor.device) for tensors in lists for tensor in tensors}
    if len(kinds) > 1 or any(len(set(map(_layout, row))) > 1 for row in zip(*lists, strict=True)):
        return len(lists[0])  # torch falls back to one operator for each
    launches = tensors = blocks = 0
    for tensor in lists[0]:
        full, blocks = divmod(blocks + math.ceil(tensor.numel() / _BLOCK_ELEMENTS), _BLOCKS_PER_LAUNCH)
        launches, tensors = launches + full, 1 if full else tensors + 1
        if tensors == _TENSORS_PER_LAUNCH[depth - 1]:
            launches, tensors, blocks = launches + 1, 0, 0
    return launches + bool(blocks)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, *(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _flops(op: Any, args: Sequence[Any], result: Any) -> int:
    if op is aten.convolution_backward:  # torch's formula ignores groups
        return 2 * args[0].numel() * math.prod(args[2].shape[1:]) * sum(args[10][:2])
    formula = flop_registry.get({aten.addmm_: aten.addmm, aten.baddbmm_: aten.baddbmm}.get(op, op))
    return formula(*(arg for arg in args if not isinstance(arg, torch.dtype)), out_val=result) if formula else 0


def _arithmetic(op: Any, args: Sequence[Any]) -> str:
    dtype = args[1].dtype
    if dtype != torch.float32:
        return str(dtype).removeprefix("torch.")
    if any(file == "native/precision.py" for file, _ in _callers()):
        return EXACT
    allowed = torch.backends.cudnn.allow_tf32 if "conv" in op.__name__ else torch.backends.cuda.matmul.allow_tf32
    return "TF32" if allowed else NO_TENSOR_CORES
