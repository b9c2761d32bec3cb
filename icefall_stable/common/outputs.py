"""Writing where a user points, without harm: a command replaces only what it wrote itself, and never its input.

Each folder keeps a hidden list of what was written there, by which command, and with which contents. So a file that
somebody has edited since is theirs.
"""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from icefall_stable.common.files import PARTIAL_PREFIX, atomic_path, file_digest
from icefall_stable.errors import UserError

WRITTEN_LIST = ".icefall-stable-written"
OVERWRITE_HELP = "also replace files that this command did not write, or that were changed since"


class Outputs:
    """The files that one run of `command` writes. `overwrite` lets it replace any but its `inputs`."""

    def __init__(self, command: str, inputs: Iterable[Path] = (), overwrite: bool = False) -> None:
        self._command, self._overwrite = command, overwrite
        self._inputs: set[tuple[int, int]] = set()
        self._lists: dict[Path, dict[str, set[str]]] = {}
        self.protect(inputs)

    def protect(self, inputs: Iterable[Path]) -> None:
        """Add inputs, which are known under any of their names."""
        self._inputs.update(filter(None, map(_identity, inputs)))

    def check(self, *paths: Path) -> None:
        """Raise `UserError` unless they may be replaced. Writing checks too; call this before long work."""
        for path in paths:
            if (identity := _identity(path)) is None:
                continue
            if not path.is_file():
                raise UserError(f"{path} is a folder or a device. Give the name of a new file.")
            if identity in self._inputs:
                raise UserError(f"The output would replace {path}, which is an input. Give the name of a new file.")
            if not (self._overwrite or not path.stat().st_size or self.is_own(path)):
                why = "has changed since `{}` wrote it" if path.name in self._list(path.parent) else "is not from `{}`"
                remedy = "Move it away, write elsewhere, or add --overwrite true"
                raise UserError(f"{path} exists and {why.format(self._command)}, so it is kept. {remedy}.")

    def is_own(self, path: Path) -> bool:
        """Whether it is just as this command once wrote it."""
        digests = self._list(path.parent).get(path.name)
        return bool(digests and path.is_file() and file_digest(path) in digests)

    def own_files(self, folder: Path) -> list[Path]:
        return [path for name in sorted(self._list(folder)) if self.is_own(path := folder / name)]

    def adopt(self, path: Path) -> None:
        """Count a file as this command's, which is known by other means to have written it."""
        self._record(path, file_digest(path))

    @contextmanager
    def path(self, path: Path) -> Iterator[Path]:
        """`atomic_path`, for a file that may be replaced both before the block and after it."""
        self.check(path)
        with atomic_path(path) as partial:
            yield partial
            self._claim(path, partial)

    @contextmanager
    def reserving(self, *paths: Path) -> Iterator[None]:
        """For a block that may write these files by its own means."""
        self.check(*paths)
        before = list(map(_identity, paths))
        try:
            yield
        finally:
            for path, identity in zip(paths, before, strict=True):
                if _identity(path) not in (None, identity):
                    self.adopt(path)

    def write_text(self, path: Path, text: str) -> None:
        with atomic_path(path) as partial:
            partial.write_text(text, encoding="utf-8")
            self._claim(path, partial)

    def move(self, finished: Path, path: Path) -> Path:
        """Rename a file that was written on the same disk."""
        self._claim(path, finished)
        return finished.replace(path)

    def _claim(self, path: Path, finished: Path) -> None:
        """It is listed before it takes its name, so that a crash between the two leaves no stranger."""
        digest = file_digest(finished)
        if _identity(path) in self._inputs or not (_size(path) == _size(finished) and file_digest(path) == digest):
            self.check(path)
        with suppress(OSError):  # a file that its owner has made private stays so
            shutil.copymode(path, finished)
        self._record(path, digest)

    def _record(self, path: Path, digest: str) -> None:
        if digest not in (digests := self._list(path.parent).setdefault(path.name, set())):
            digests.add(digest)
            # In a folder that is shared, the list may be another user's. The file then just counts as a stranger.
            with suppress(PermissionError), (path.parent / WRITTEN_LIST).open("a", encoding="ascii") as file:
                file.write(json.dumps([self._command, path.name, digest]) + "\n")

    def _list(self, folder: Path) -> dict[str, set[str]]:
        if folder not in self._lists:
            found = self._lists.setdefault(folder, {})
            with suppress(OSError), (folder / WRITTEN_LIST).open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError):  # a line that was cut off
                        command, name, digest = json.loads(line)
                        if command == self._command and name == Path(name).name:
                            found.setdefault(name, set()).add(digest)
        return self._lists[folder]


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for files that are moved to `parent` together. Those that killed runs left there are removed."""
    parent.mkdir(parents=True, exist_ok=True)
    for folder in filter(Path.is_dir, parent.glob(f"{PARTIAL_PREFIX}*")):
        with suppress(OSError), _held(folder):
            shutil.rmtree(folder)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent) as name, ExitStack() as stack:
        with suppress(OSError):  # where nothing can be locked, nothing is removed either
            stack.enter_context(_held(Path(name)))
        yield Path(name)


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """A lock that ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _size(path: Path) -> int | None:
    return path.stat().st_size if _identity(path) and path.is_file() else None
