"""What the ranks tell each other through the rendezvous store, which still works when a collective hangs."""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

_SECONDS_BETWEEN_QUICK_BEATS = 0.02


@dataclass(frozen=True)
class Status:
    """`activity` is working, waiting (for other ranks), saving, leaving (the run) or gone (from the store too)."""

    activity: str = "working"
    place: str = ""  # the innermost calls of the main thread
    signal: int = 0
    failure: str = ""  # why it is leaving, if the cause lies with this rank
    lost: list[int] = field(default_factory=list)  # the ranks that it has given up on
    host: str = field(default_factory=socket.gethostname)
    beat: int = 0

    @property
    def has_left(self) -> bool:
        return self.activity in ("leaving", "gone")


class Heartbeats:
    """A thread that publishes this rank's status. It reads the others' only on request, to spare the store.

    The store may stall together with rank 0. So rank 0's status is always read, and no other thread touches the store.
    Times are those of the watchdog's clock.
    """

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self.store, self.rank = store, rank
        self.others = {other: Status(host="") for other in range(world_size) if other != rank}
        self.listening = False
        self._store_is_lost = False
        self._heard_at: dict[int, float] = {}
        self._store_heard_at = 0.0
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, status: Callable[[], Status], clock: Callable[[], float], period: float) -> None:
        self._clock = clock
        if self.others:
            self._thread = threading.Thread(target=self._beat, args=(status, period), daemon=True)
            self._thread.start()

    def listen(self, on: bool) -> None:
        if on and not self.listening:
            self._heard_at = dict.fromkeys(self.others, self._clock())
            self._wake.set()
        self.listening = on

    def silent(self, seconds: float) -> list[int]:
        """The ranks that have given no sign for so long. If the store gives none, its host is rank 0 or beside it."""
        if not self.listening:
            return []
        if self.store_is_silent(seconds):
            return [0] if self.rank else list(self.others)
        quiet = [rank for rank, heard in self._heard_at.items() if self._store_heard_at - heard > seconds]
        return [rank for rank in quiet if not self.others[rank].has_left]

    def store_is_silent(self, seconds: float) -> bool:
        return self._store_is_lost or self._clock() - self._store_heard_at > seconds

    def finish(self, seconds: float) -> None:
        """Publish the status now, and wait so long for the thread to end, as it does once this rank is gone."""
        self._wake.set()
        if self._thread:
            self._thread.join(seconds)

    def _beat(self, status: Callable[[], Status], period: float) -> None:
        with suppress(RuntimeError):
            for beat in range(1, 2**62):
                mine = replace(status(), beat=beat)
                self.store.set(f"status-{self.rank}", json.dumps(asdict(mine)))
                if mine.activity == "gone":
                    return
                for rank in self.others if self.listening else self.others.keys() & {0}:
                    self._read(rank)
                self._store_heard_at = self._clock()
                # Rank 0 must be heard early, as its host cannot be asked for once the store has stalled.
                if mine.has_left or (self.rank and not self.others[0].beat):
                    time.sleep(_SECONDS_BETWEEN_QUICK_BEATS)
                elif self._wake.wait(period):
                    self._wake.clear()
        self._store_is_lost = True

    def _read(self, rank: int) -> None:
        # Unlike `get`, this does not block on a rank that has not published yet.
        text = self.store.compare_set(f"status-{rank}", "", "{}")
        status = Status(**json.loads(text))
        if status.beat != self.others[rank].beat:
            self.others[rank], self._heard_at[rank] = status, self._clock()
