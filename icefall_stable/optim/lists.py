"""Lists of tensors for the kernels in csrc/cuda. torch's own operators on lists cost the host far more for each."""

import functools
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

import torch
from torch import Tensor

from icefall_stable.native import gpu

_CHUNK, _WARPS = 8192, 8  # as in lists.cu


class TensorTable:
    """The addresses of K tensors on a GPU, and more columns of K numbers. The caller keeps the tensors alive."""

    def __init__(self, tensors: Sequence[Tensor], *columns: Iterable[int]) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        firsts = [0, *accumulate(-(-size // _CHUNK) for size in sizes)]
        values = array("q", chain(firsts, sizes, addresses(tensors), *columns))
        self._count, self._chunks, self._like = len(sizes), firsts[-1], tensors[0]
        self._values = torch.frombuffer(values, dtype=torch.int64).pin_memory().to(self._like.device, non_blocking=True)

    def run(self, name: str, *fields: gpu.Field) -> None:
        gpu.launch("optim", name, self._like, self._count, self._chunks, self._values, *fields)

    def sums(self, with_second: bool = False) -> Tensor:
        """(3, K): the sums of a², b² and a b, where the tensors b are the first of the other columns, or zeros."""
        sums = self._like.new_empty(3, self._count)
        self.run("list_sums", with_second, self._like.new_empty(3, self._chunks, _WARPS), sums)
        return sums


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def suit_table(tensors: Sequence[Tensor]) -> bool:
    device, float32 = tensors[0].get_device(), torch.float32
    return (
        tensors[0].is_cuda
        and all(one.dtype is float32 and one.is_contiguous() and one.get_device() == device for one in tensors)
        and _kernels_work(device)
    )


@torch.no_grad()
def tensor_norms(tensors: Sequence[Tensor]) -> Tensor:
    """The L2 norm of each tensor, from one batched call."""
    if suit_table(tensors):
        return TensorTable(tensors).sums()[0].sqrt()
    return torch.stack(torch._foreach_norm(list(tensors)))


@functools.cache
def _kernels_work(device: int) -> bool:
    def adds_up() -> bool:
        ones = torch.ones(3, device=torch.device("cuda", device), dtype=torch.float32)
        return TensorTable([ones]).sums()[0].tolist() == [3]

    return gpu.works("optim", adds_up)
