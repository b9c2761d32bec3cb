"""An ordered map over worker processes that neither hangs nor leaves processes behind.

torch's DataLoader and `concurrent.futures` stop their workers with SIGTERM. These workers must ignore it, because a
scheduler sends it to every process, and the trainer still needs them while it finishes a step and saves.
"""

import logging
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from multiprocessing.connection import Connection, wait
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
    """`map(function, tasks)`, reading only a little ahead. If a worker dies, this process does its task."""
    if num_workers == 0 or multiprocessing.current_process().daemon:
        yield from map(function, tasks)
        return
    pool = _Pool(function, tasks, num_workers)
    try:
        yield from pool.results()
    finally:
        pool.close()


class _Pool:
    def __init__(self, function: Callable[[Any], Any], tasks: Iterable[Any], num_workers: int) -> None:
        self._function = function
        self._tasks = enumerate(tasks)
        self._num_workers = num_workers
        self._processes: list[Any] = []
        self._idle: list[Connection] = []
        self._busy: dict[Connection, tuple[int, Any]] = {}
        self._finished: dict[int, tuple[Any, Exception | None]] = {}
        # At exit, multiprocessing would send SIGTERM and then wait for ever; this runs first.
        self.close = multiprocessing.util.Finalize(self, _kill, args=(self._processes,), exitpriority=10)

    def results(self) -> Generator[Any, None, None]:
        wanted = 0
        self._hand_out()
        while self._busy or self._finished:
            if self._busy:
                self._collect(timeout=0 if wanted in self._finished else None)
            outcome = self._finished.pop(wanted, None)
            self._hand_out()
            if outcome is not None:
                if outcome[1] is not None:
                    raise outcome[1]
                wanted += 1
                yield outcome[0]

    def _hand_out(self) -> None:
        most_ahead = _RESULTS_AHEAD_PER_WORKER * self._num_workers
        while len(self._busy) < self._num_workers and len(self._busy) + len(self._finished) < most_ahead:
            numbered = next(self._tasks, None)
            if numbered is None:
                return
            pipe = self._idle.pop() if self._idle else self._start_worker()
            self._busy[pipe] = numbered
            try:
                pipe.send(numbered[1])
            except OSError:
                self._take_over(pipe)

    def _collect(self, timeout: float | None) -> None:
        ready: Any = wait(list(self._busy), timeout)
        for pipe in ready:
            try:
                self._finished[self._busy[pipe][0]] = pipe.recv()
            except (EOFError, OSError):
                self._take_over(pipe)
            else:
                del self._busy[pipe]
                self._idle.append(pipe)

    def _take_over(self, pipe: Connection) -> None:
        logger.warning("A worker process died, perhaps for lack of memory. Its work is done again; nothing is lost.")
        number, task = self._busy.pop(pipe)
        pipe.close()
        self._finished[number] = self._function(task), None

    def _start_worker(self) -> Connection:
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(self._function, theirs, [ours, *self._busy]), daemon=True)
        process.start()
        theirs.close()
        self._processes.append(process)
        return ours


def _work(function: Callable[[Any], Any], pipe: Connection, parents_pipes: Sequence[Connection]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.set_num_threads(1)
    # With no other copy of the parent's end left open, the parent's death ends the loop.
    for inherited in parents_pipes:
        inherited.close()
    try:
        while True:
            task = pipe.recv()
            try:
                outcome = function(task), None
            except Exception as error:
                outcome = None, error  # type: ignore[assignment]
            pipe.send(outcome)
    except (EOFError, OSError):
        return


def _kill(processes: Sequence[Any]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
