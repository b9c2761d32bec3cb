"""What a training process needs from the operating system: a device, the folder's lock and orderly stops."""

import errno
import fcntl
import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

import torch

from icefall_stable import losses
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignal:
    """Notes SIGTERM or Ctrl-C, so that the step under way can finish and be saved."""

    def __init__(self) -> None:
        self.number = 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self.number = self.number or number


def choose_device(name: str) -> torch.device:
    """This rank's device."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if needed > count:
        raise UserError(f"This run needs {needed} GPUs and torch sees {count}. Start fewer ranks, or use --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def check_device_can_run(device: torch.device, loss_backend: str, precision: str) -> None:
    """Refuse now what would otherwise fail in every step."""
    try:
        with losses.use_backend(loss_backend):
            losses.backend_name(device)
    except losses.BackendError as error:
        raise UserError(f"--loss-backend {loss_backend}: {error}") from None
    if precision == "bf16" and device.type == "cuda" and not torch.cuda.is_bf16_supported():
        raise UserError("This GPU has no bfloat16. Use --precision fp16 or fp32.")
    if precision == "fp16" and device.type == "cpu" and torch.__version__ < "2.2":
        raise UserError("--precision fp16 on a CPU needs torch 2.2 or later. Use bf16 or fp32.")


@contextmanager
def locked(exp_dir: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The lock ends with this process, and workers do not inherit it."""
    try:
        exp_dir.mkdir(parents=True, exist_ok=True)
        file = (exp_dir / ".lock").open("a+", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write to {exp_dir}: {error.strerror}. Choose another --exp-dir.") from None
    with file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                file.seek(0)
                owner = file.read(200).strip()
                raise UserError(
                    f"Another run ({owner}) is using {exp_dir}. Stop it, or use another --exp-dir."
                ) from None
            logger.warning("The file system of %s has no locks, so a second run there would not be noticed.", exp_dir)
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n")
        file.flush()
        yield
