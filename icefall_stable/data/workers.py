"""An ordered map over worker processes that neither hangs nor leaves processes behind.

torch's DataLoader and ProcessPoolExecutor give up when one worker dies, and stop their workers with SIGTERM. Ours must
ignore it: a scheduler sends it to every process, and the trainer still needs them while it finishes a step and saves.
"""

import logging
import multiprocessing
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import cycle
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

logger = logging.getLogger(__name__)

_RESULTS_AHEAD_PER_WORKER = 4


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Task], Result], tasks: Iterable[Task], num_workers: int
) -> Generator[Result, None, None]:
    """`map(function, tasks)`, reading only a little ahead. If a worker dies, this process does its tasks."""
    if num_workers == 0 or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    workers: dict[int, _Worker] = {}
    pending: deque[Callable[[], Result]] = deque()
    with ExitStack() as started:
        for task, slot in zip(tasks, cycle(range(num_workers))):
            if slot not in workers or workers[slot].lost:
                workers[slot] = _Worker(function)
                started.callback(workers[slot].close)
            pending.append(workers[slot].submit(task))
            if len(pending) >= _RESULTS_AHEAD_PER_WORKER * num_workers:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


class _Worker:
    """A process, and a thread that sends it tasks and reads its results while the caller computes."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        self._function, self._thread, self.lost = function, ThreadPoolExecutor(1), False
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(function, theirs, self._pipe), daemon=True)
        self._process.start()
        theirs.close()
        # At exit, multiprocessing would send SIGTERM and then wait for ever; this runs first.
        self._kill = Finalize(self, self._process.kill, exitpriority=10)

    def submit(self, task: Any) -> Callable[[], Any]:
        """Queue the task, and return a function that waits for its result."""
        answer = self._thread.submit(self._ask, task)
        return lambda: self._result(task, answer)

    def close(self) -> None:
        self._kill()
        self._process.join()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _ask(self, task: Any) -> tuple[Any, Exception | None]:
        self._pipe.send(task)
        return self._pipe.recv()

    def _result(self, task: Any, answer: Future[tuple[Any, Exception | None]]) -> Any:
        try:
            result, error = answer.result()
        except (EOFError, OSError):
            if not self.lost:
                logger.warning("A worker process died, perhaps for lack of memory. Its work is done again.")
            self.lost = True
            return self._function(task)
        if error is not None:
            raise error
        return result


def _work(function: Callable[[Any], Any], pipe: Connection, parents_end: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    parents_end.close()  # so that the parent's death ends the loop
    with suppress(EOFError, OSError):
        while True:
            task = pipe.recv()
            try:
                outcome = function(task), None
            except Exception as error:
                outcome = None, error  # type: ignore[assignment]
            pipe.send(outcome)
