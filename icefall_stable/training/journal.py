"""A run's hold on its folder: the lock, the log and `incidents.jsonl`, with every start, change and end."""

import errno
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from icefall_stable.errors import Interrupted, UserError
from icefall_stable.training.cluster.signals import TIME_IS_UP
from icefall_stable.training.cluster.watchdog import RankLost, Stalled
from icefall_stable.training.folder_lock import LOCK_FILE, FolderLock, Moment, lock_owner, this_process
from icefall_stable.training.guard.incidents import INCIDENTS_FILE, Incident, open_incident_file, read_records

logger = logging.getLogger(__name__)

_LOG_FORMAT = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_ROUTINE_ACTIONS = ("keep", "drop-ctc", "resume", "start", "change", "end", "save")


class Journal(logging.Handler):
    """One rank's record. Every incident comes through `record`, also one that a lower layer logs as `incident`."""

    def __init__(self, exp_dir: Path, rank: int = 0, log_suffix: str = "") -> None:
        super().__init__()
        self.exp_dir, self.rank = exp_dir, rank
        self.now = lambda: (0, 1)  # the step and the epoch, once there is a trainer
        self.leaders_lock = ""
        self.on_incident: list[Callable[[Incident], None]] = []
        self.on_restore: list[Callable[[], None]] = []
        self._log = _AppendedFile(f"log/log-train-{time.strftime('%Y-%m-%d-%H-%M-%S')}{log_suffix}")
        self._incidents = _AppendedFile(INCIDENTS_FILE)
        self._lock: FolderLock | None = None

    @contextmanager
    def opened(self) -> Iterator["Journal"]:
        """Copy the package's log to the folder while the block runs."""
        package = logging.getLogger("icefall_stable")
        package.addHandler(self)
        package.setLevel(logging.INFO)
        try:
            yield self
        finally:
            package.removeHandler(self)
            self._log.close()
            self._incidents.close()

    def lock_folder(self) -> str:
        """Returns what the lock says, by which other ranks can tell whether they share the folder."""
        self.unlock_folder()
        self._lock = FolderLock(self.exp_dir)
        return this_process()

    def unlock_folder(self) -> None:
        if self._lock:
            self._lock.file.close()

    def note_step(self) -> None:
        """So that a start which is killed leaves word of how far it came."""
        if self._lock:
            self._lock.note(Moment(*self.now()))

    def shares_leaders_folder(self) -> bool:
        return self.rank == 0 or lock_owner(self.exp_dir) == self.leaders_lock != ""

    def emit(self, record: logging.LogRecord) -> None:
        self._log.write(self.exp_dir, _LOG_FORMAT.format(record) + "\n")
        if event := getattr(record, "incident", None):
            self.record(Incident(event[0], "warn", event[1], rank=self.rank), alone=True, quietly=True)

    def record(
        self, *incidents: Incident, alone: bool = False, quietly: bool = False, error: BaseException | None = None
    ) -> None:
        """Rank 0 writes what all ranks record, and another rank only what it knows `alone`.

        `quietly` is for what the console is told in other words. It goes into each rank's log, with `error`'s
        traceback. An incident that does not say when it happened, happened now.
        """
        step, epoch = self.now()
        for incident in incidents:
            incident.step, incident.epoch = incident.step or step, incident.epoch or epoch
            level = logging.INFO if incident.action in _ROUTINE_ACTIONS else logging.WARNING
            if is_mine := self.rank == 0 or alone:
                self._incidents.write(self.exp_dir, incident.line())
            if quietly:
                trace = (type(error), error, error.__traceback__) if error else None
                self.emit(logging.LogRecord(logger.name, level, "", 0, incident.describe(), None, trace))
            elif is_mine:  # the console shows only the errors of the other ranks
                logger.log(logging.ERROR if self.rank else level, incident.describe())
                for callback in self.on_incident:
                    callback(incident)

    def record_start(self, detail: str) -> None:
        """A process that is killed cannot record its end, so the next start does."""
        open_incident_file(self.exp_dir)
        records = read_records(self.exp_dir)
        milestones = [record for record in records if record["action"] in ("start", "end")]
        if milestones and milestones[-1]["action"] == "start":
            cause = "was killed without warning, as by SIGKILL, lack of memory or the loss of its machine"
            moments = [Moment(one["step"], one["epoch"]) for one in records[records.index(milestones[-1]) :]]
            step, epoch = max(*moments, self._lock.reached_by_last_owner if self._lock else Moment())
            ending = f"the start of {milestones[-1]['time']} {cause}"
            self.record(Incident("killed", "end", ending, step=step, epoch=epoch))
        self.record(Incident("start", "start", detail), quietly=True)

    def record_failure(self, error: BaseException, alone: bool) -> None:
        expected = isinstance(error, Interrupted | UserError)
        detail = str(getattr(error, "message", error)) if expected else f"{type(error).__name__}: {error}"
        rank = next(iter(getattr(error, "lost", ())), self.rank)
        incident = Incident(_kind_of_end(error), "end", detail.rstrip("."), rank=rank)
        self.record(incident, alone=alone, quietly=True, error=None if expected else error)

    def restore_if_deleted(self) -> None:
        """Take the lock again, and put back the log and the incidents. If another run has come first, leave it be."""
        lost_lock = self._lock is not None and _is_gone(self.exp_dir / LOCK_FILE, self._lock.file)
        taken = self._retake_folder() if lost_lock else None
        if self.rank:  # rank 0 puts back the incidents of all
            self._incidents.close()
        restored = [file.restore(self.exp_dir) for file in (self._log, self._incidents)]
        if self.rank == 0 and (lost_lock or any(restored)):
            detail = f"files of this run were deleted or moved; its lock, log and incidents are back in {self.exp_dir}"
            self.record(Incident("folder-deleted", "warn", detail))
            for callback in self.on_restore:
                callback()
        if taken:
            raise taken

    def _retake_folder(self) -> UserError | None:
        owner, old = lock_owner(self.exp_dir), self.exp_dir
        with suppress(UserError):
            if owner in ("", this_process()):
                self.lock_folder()
                return None
        self.exp_dir = old.resolve().with_name(f"{old.resolve().name}-displaced-{os.getpid()}")
        self.lock_folder()
        return UserError(
            f"{old} was deleted or moved, and another run ({owner or 'unknown'}) has taken its place. "
            f"This one is saved in {self.exp_dir}; continue it with that --exp-dir."
        )


class _AppendedFile:
    """Text that a full disk only delays. The file stays open, so its text can be put back if it is deleted."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._file: IO[bytes] | None = None
        self._unwritten = b""
        self._mutex = threading.RLock()  # the watchdog writes too

    def write(self, folder: Path, text: str) -> None:
        with self._mutex:
            had_failed = bool(self._unwritten)
            self._unwritten += text.encode(errors="backslashreplace")
            try:
                if self._file is None:
                    (folder / self.name).parent.mkdir(parents=True, exist_ok=True)
                    self._file = (folder / self.name).open("a+b", buffering=0)
                while self._unwritten:
                    self._unwritten = self._unwritten[self._file.write(self._unwritten) :]
            except OSError as error:
                with suppress(OSError):
                    if not had_failed:
                        print(f"Cannot write {folder / self.name} for now: {error.strerror}.", file=sys.stderr)

    def restore(self, folder: Path) -> bool:
        with self._mutex:
            if self._file is None or not _is_gone(folder / self.name, self._file):
                return False
            with suppress(OSError):  # a network file system may have forgotten it
                self._file.seek(0)
                self._unwritten = self._file.read() + self._unwritten
            self.close()
            self.write(folder, "")
            return True

    def close(self) -> None:
        with self._mutex, suppress(OSError):
            file, self._file = self._file, None
            if file:
                file.close()


def _is_gone(path: Path, file: IO) -> bool:
    """Whether `path` no longer leads to the open file."""
    try:
        return not os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESTALE)


def _kind_of_end(error: BaseException) -> str:
    if isinstance(error, Interrupted):
        return "max-time" if error.args[0] == TIME_IS_UP else "signal"
    kinds = {Stalled: "stalled", RankLost: "lost-rank", UserError: "error"}
    return next((kind for cls, kind in kinds.items() if isinstance(error, cls)), "crash")
