"""An ordered map over worker processes that neither hangs nor leaves processes behind.

torch's DataLoader and ProcessPoolExecutor give up when one worker dies, and stop their workers with SIGTERM. Ours must
ignore it: a scheduler sends it to every process, and the trainer still needs them while it finishes a step and saves.
"""

import faulthandler
import logging
import math
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import cycle, pairwise
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import numpy as np
import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

logger = logging.getLogger(__name__)

# Ctrl-C, a closed terminal, and what schedulers send at a job's limit or to warn of it.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)

_SECONDS_PER_WAIT = 0.25
_CALLS_SHOWN = 8
_SHARED_BYTES = 2**28  # an hour of samples; only what is used takes memory
_MOST_LOADERS = 12  # each reads about 2,000 s of audio a second


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def loaders_for(ranks: int) -> int:
    """The workers that each of so many ranks can have on these cores, beside a core for itself."""
    return min(_MOST_LOADERS, max(1, usable_cores() // ranks - 1))


def parallel_map(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    num_workers: int,
    timeout: float = math.inf,
    ahead: int = 4,
) -> Generator[Result, None, None]:
    """`map(function, tasks)`, with at most `ahead` tasks under way for each worker.

    If a worker dies, or keeps the caller waiting for `timeout` seconds, it is replaced and this process does its tasks.
    """
    if num_workers == 0 or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    workers: dict[int, _Worker] = {}
    pending: deque[Callable[[], Result]] = deque()
    with ExitStack() as started:
        for task, slot in zip(tasks, cycle(range(num_workers))):
            if slot not in workers or workers[slot].lost:
                workers[slot] = _Worker(function, timeout)
                started.callback(workers[slot].close)
            pending.append(workers[slot].submit(task))
            if len(pending) >= ahead * num_workers:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


class _Parcels:
    """Sends a result's arrays through memory that a forked worker shares, as a pipe would copy them four times.

    One result is under way at a time. What does not fit goes through the pipe.
    """

    def __init__(self, is_shared: bool) -> None:
        self._memory = mmap.mmap(-1, _SHARED_BYTES) if is_shared else bytearray()

    def send(self, pipe: Connection, value: Any) -> None:
        edges, memory = [0], memoryview(self._memory)

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (end := edges[-1] + buffer.raw().nbytes) >= len(memory):
                return True
            memory[edges[-1] : end] = buffer.raw()
            edges.append(end)
            return False

        pipe.send_bytes(pickle.dumps(value, protocol=5, buffer_callback=stays_inside))
        pipe.send(edges)

    def receive(self, pipe: Connection) -> Any:
        pickled, edges, memory = pipe.recv_bytes(), pipe.recv(), np.frombuffer(self._memory, np.uint8)
        return pickle.loads(pickled, buffers=[memory[first:end].copy() for first, end in pairwise(edges)])


class _Worker:
    """A process, and a thread that sends it tasks and reads its results while the caller computes."""

    def __init__(self, function: Callable[[Any], Any], timeout: float) -> None:
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._function, self._timeout, self._thread, self.lost = function, timeout, ThreadPoolExecutor(1), False
        self._pipe, theirs = context.Pipe()
        self._stacks, their_stacks = context.Pipe(duplex=False)
        self._parcels = _Parcels(is_shared=sys.platform == "linux")
        arguments = function, theirs, their_stacks, self._pipe, self._parcels
        self._process = context.Process(target=_work, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        their_stacks.close()
        # At exit, multiprocessing would send SIGTERM and then wait for ever; this runs first.
        self._kill = Finalize(self, self._process.kill, exitpriority=10)

    def submit(self, task: Any) -> Callable[[], Any]:
        """Queue the task, and return a function that waits for its result."""
        answer = self._thread.submit(self._ask, task)
        return lambda: self._result(task, answer)

    def close(self) -> None:
        self._kill()
        self._process.join(timeout=1)  # one that is blocked in the kernel may not die
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _ask(self, task: Any) -> tuple[Any, Exception | None]:
        self._pipe.send(task)
        return self._parcels.receive(self._pipe)

    def _result(self, task: Any, answer: Future[tuple[Any, Exception | None]]) -> Any:
        waited = 0.0  # counted, not read from a clock, which would run on while the whole job is suspended
        while not self.lost and not wait([answer], _SECONDS_PER_WAIT).done:
            if (waited := waited + _SECONDS_PER_WAIT) >= self._timeout:
                self._give_up("stalled-worker", f"has stalled for {self._timeout:g} s {self._place()}")
        if not self.lost and isinstance(answer.exception(), EOFError | OSError):
            self._give_up("lost-worker", "died, perhaps for lack of memory")
        if self.lost and (not answer.done() or answer.exception()):
            return self._function(task)
        result, error = answer.result()
        if error is not None:
            raise error
        return result

    def _give_up(self, kind: str, what: str) -> None:
        """A training run turns a log record that has an `incident` into one."""
        self.lost = True
        self._kill()
        detail = f"A worker process {what} (process {self._process.pid})"
        logger.warning("%s. Its work is done again; nothing is lost.", detail, extra={"incident": (kind, detail)})

    def _place(self) -> str:
        with suppress(ProcessLookupError):
            os.kill(self._process.pid, signal.SIGQUIT)
        if not self._stacks.poll(2 * _SECONDS_PER_WAIT):
            return "and gives no stack, so it is stopped or blocked in the kernel"
        time.sleep(0.05)  # the stack is written in many pieces
        calls = os.read(self._stacks.fileno(), 2**16).decode(errors="replace").splitlines()[1:]
        return "at " + " < ".join(call.strip() for call in calls[:_CALLS_SHOWN])


def _work(
    function: Callable[[Any], Any], pipe: Connection, stacks: Connection, parents_end: Connection, parcels: _Parcels
) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    faulthandler.register(signal.SIGQUIT, stacks.fileno(), all_threads=False)
    torch.set_num_threads(1)
    parents_end.close()  # so that the parent's death ends the loop
    with suppress(EOFError, OSError):
        while True:
            task = pipe.recv()
            try:
                outcome = function(task), None
            except Exception as error:
                outcome = None, error  # type: ignore[assignment]
            parcels.send(pipe, outcome)
