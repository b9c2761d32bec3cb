"""The processes of a data-parallel run, and the few things that they exchange."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from icefall_stable.errors import UserError

Value = TypeVar("Value")

_TIMEOUT = timedelta(minutes=30)
_BUCKET_ELEMENTS = 2**24


class RankLost(UserError):
    """Another process of the run has died or cannot be reached."""


@dataclass(frozen=True)
class Ranks:
    """With one process every exchange returns its argument. Messages travel over gloo, gradients over NCCL on GPUs."""

    rank: int = 0
    world_size: int = 1
    gradient_group: Any = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            with _noticing_lost_ranks():
                dist.all_gather_object(values, value)
        return values

    def from_leader(self, action: Callable[[], Value]) -> Value:
        """Run `action` on rank 0 alone. All ranks get its result, or raise its UserError."""
        if self.world_size == 1:
            return action()
        message: list[Any] = [None, None]
        if self.is_leader:
            try:
                message[0] = action()
            except UserError as error:
                message[1] = error
        with _noticing_lost_ranks():
            dist.broadcast_object_list(message, src=0)
        if message[1] is not None:
            raise message[1]
        return message[0]

    def on_each(self, action: Callable[[], Value]) -> Value:
        """Run `action` on every rank. If it raises a UserError on one, it does on all, and none is left waiting."""
        try:
            result = action()
        except UserError as error:
            self.gather(error)
            raise
        failures: list[UserError | None] = self.gather(None)
        if failure := next(filter(None, failures), None):
            raise failure
        return result

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average over all ranks, as DistributedDataParallel does. A rank that has no gradient adds zeros.

        The exchange comes after the backward pass, not inside it, so that a rank can fail or retry on its own.
        """
        if self.world_size == 1:
            return
        works = [self._start_average(bucket) for bucket in _buckets(parameters)]
        with _noticing_lost_ranks():
            for work in works:
                work.wait()

    def _start_average(self, parameters: list[Tensor]) -> Any:
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(self.world_size)
        for parameter, piece in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = piece.view(parameter.shape)
        with _noticing_lost_ranks():
            return dist.all_reduce(flat, group=self.gradient_group, async_op=True)


def launched_as_rank() -> bool:
    """Whether torchrun, or our own launcher, started this process."""
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


@contextmanager
def join_ranks(device: torch.device) -> Iterator[Ranks]:
    if not launched_as_rank() or int(os.environ["WORLD_SIZE"]) == 1:
        yield Ranks()
        return
    store, rank, world_size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    # torchrun's store outlives a restart, and would hand out the addresses of the workers that died.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
    try:
        group = dist.new_group(backend="nccl", timeout=_TIMEOUT) if device.type == "cuda" else None
        yield Ranks(rank, world_size, group)
    finally:
        dist.destroy_process_group()


@contextmanager
def _noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RankLost(
            f"Lost contact with another rank ({str(error).splitlines()[0][:200]}). See that rank's log for the cause. "
            "The same command resumes the run; `torchrun --max-restarts` does so by itself."
        ) from error


def _buckets(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Groups that are large enough to use the link well, and small enough to copy without doubling the gradients."""
    bucket, size = [], 0
    for parameter in parameters:
        bucket.append(parameter)
        size += parameter.numel()
        if size >= _BUCKET_ELEMENTS:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
