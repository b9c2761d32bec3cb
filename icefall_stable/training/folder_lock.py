"""The lock on a run's folder. Its file names the owner and, on a second line, the owner's last step and its epoch."""

import errno
import fcntl
import logging
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

LOCK_FILE = ".lock"

_MOST_BYTES = 400


class Moment(NamedTuple):
    """The last step that was finished, or 0."""

    step: int = 0
    epoch: int = 1


class FolderLock:
    """Keeps other runs out until `file` is closed. It ends with this process, and workers do not inherit it."""

    def __init__(self, exp_dir: Path) -> None:
        try:
            exp_dir.mkdir(parents=True, exist_ok=True)
            self.file = os.fdopen(os.open(exp_dir / LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o666), "r+b", buffering=0)
        except OSError as error:
            raise UserError(f"Cannot write to {exp_dir}: {error.strerror}. Choose another --exp-dir.") from None
        try:
            fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self.file.close()
            owner = lock_owner(exp_dir)
            raise UserError(f"Another run ({owner}) is using {exp_dir}. Stop it, or use another --exp-dir.") from None
        except OSError:
            logger.warning("The file system of %s has no locks, so a second run there would not be noticed.", exp_dir)
        self.reached_by_last_owner = _parse(self.file.read(_MOST_BYTES))[1]
        self.file.truncate(0)
        self._owner_bytes = os.pwrite(self.file.fileno(), f"{this_process()}\n".encode(), 0)

    def note(self, moment: Moment) -> None:
        with suppress(OSError):
            os.pwrite(self.file.fileno(), b"%-12d %-12d\n" % moment, self._owner_bytes)


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def lock_owner(exp_dir: Path) -> str:
    """Who took the lock last, or "". The owner must not ask, as closing the file would release its lock."""
    return _read(exp_dir)[0]


def moment_reached(exp_dir: Path) -> Moment:
    """By who took the lock last, who must not ask either."""
    return _read(exp_dir)[1]


def is_locked(exp_dir: Path) -> bool:
    """Whether another process has the lock."""
    try:
        with (exp_dir / LOCK_FILE).open("rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN) and error.filename is None
    return False


def _read(exp_dir: Path) -> tuple[str, Moment]:
    try:
        with (exp_dir / LOCK_FILE).open("rb") as file:
            return _parse(file.read(_MOST_BYTES))
    except OSError:
        return "", Moment()


def _parse(contents: bytes) -> tuple[str, Moment]:
    owner, _, moment = contents.partition(b"\n")
    return owner.decode(errors="replace").strip(), Moment(*map(int, filter(bytes.isdigit, moment.split()[:2])))
