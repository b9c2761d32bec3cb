"""A Kaldi data folder: wav.scp and text, and perhaps segments, utt2spk, utt2dur and reco2file_and_channel."""

import functools
import hashlib
import itertools
import logging
import os
import re
import subprocess
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from icefall_stable.common.console import track
from icefall_stable.common.files import atomic_path, naming_tmpdir
from icefall_stable.common.keys import DiskTable, KeyTable
from icefall_stable.common.text_files import read_text_lines
from icefall_stable.common.workers import parallel_map, usable_cores
from icefall_stable.data.records import Problem, Record
from icefall_stable.data.sources.fields import RowReader
from icefall_stable.data.sources.paths import NAMES_TRIED, choose_audio_folder
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

_SHELL_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s|;<>&]+)""")


def read_kaldi(
    folder: Path, split: str | None, command_output_dir: Path | None, encoding: str | None = None
) -> Iterator[Record]:
    """Commands in wav.scp are run only if there is a folder for their output. The lists wait on the disk."""
    with naming_tmpdir():
        yield from _read(folder, split, command_output_dir, encoding)


def _read(folder: Path, split: str | None, command_output_dir: Path | None, encoding: str | None) -> Iterator[Record]:
    repeats: list[Problem] = []
    recordings = _mapping(folder / "wav.scp", repeats, encoding)
    segments, speakers, durations, sides = (
        _mapping(folder / name, repeats, encoding) if (folder / name).is_file() else DiskTable()
        for name in ("segments", "utt2spk", "utt2dur", "reco2file_and_channel")
    )
    recordings, failures = _with_outputs(recordings, folder, command_output_dir)
    channels, names = _channels(sides), [path for _, path in itertools.islice(recordings.items(), NAMES_TRIED)]
    reader = RowReader(choose_audio_folder(folder, names, _working_folders(folder)), has_open_ends=True)
    # The survey finds a mono file with two sides. It gets no bare numbers, as `channels` counts from 0 already.
    named = ((path, f"side {side}") for name, side in channels.items() if (path := recordings.get(name)))
    reader.survey_channels((dict(enumerate(row)), {"audio": (0, 1.0), "channel": (1, 1.0)}) for row in named)
    with_text = KeyTable()
    for place, name, text in _entries(folder / "text", encoding):
        with_text[hash(name)] = 1
        recording, *times = segments.get(name, "").split() or [name]
        if recording in failures:
            yield Problem(name, "unreadable", failures[recording])
        elif segments and len(times) < 2:
            yield Problem(name, "bad-record", f"{place}: segments has no recording, start and end for it")
        elif (audio := recordings.get(recording)) is None:
            yield Problem(name, "bad-record", f"{place}: wav.scp has no recording {recording}")
        else:
            row: dict[str, Any] = {"id": name, "audio": audio, "text": text, "split": split}
            # Kaldi names each utterance as its own speaker where the speakers are not known.
            row["speaker"] = None if (speaker := speakers.get(name)) == name else speaker
            row["channel"] = times[2] if len(times) > 2 else channels.get(recording)
            if times:
                row["start"] = times[0]
                if not re.fullmatch(r"-1(\.0*)?", times[1]):  # an end of -1 is the end of the recording
                    row["end"] = times[1]
            else:
                row["duration"] = durations.get(name)
            yield reader.record(row, {field: (field, 1.0) for field in row}, place)
    without_text = (name for name, _ in (segments or recordings).items() if not with_text.get(hash(name)))
    yield from (Problem(name, "no-text", f"{folder / 'text'} has no line for it") for name in without_text)
    yield from repeats


def _working_folders(folder: Path) -> list[Path]:
    """Where relative paths may start, the likeliest first. Kaldi's scripts run in the recipe, which holds data/."""
    above = list(folder.resolve().parents)
    recipes = [parent.parent for parent in above[:3] if parent.name == "data"]
    return [*recipes[:1], folder.absolute(), *above[1::-1], Path.cwd()]


def _channels(sides: DiskTable) -> DiskTable:
    """Each recording's channel. NIST's convention is A and B, or 1 and 2."""
    first, channels = not any(line.split()[1:] == ["0"] for _, line in sides.items()), DiskTable()
    for recording, line in sides.items():
        if len(fields := line.split()) == 2:
            channels.setdefault(recording, int(fields[1]) - first if fields[1].isdecimal() else fields[1])
    return channels


def _entries(path: Path, encoding: str | None) -> Iterator[tuple[str, str, str]]:
    """Each line's place, its key and the rest."""
    for number, line in enumerate(read_text_lines(path, encoding), start=1):
        if fields := line.split(maxsplit=1):
            yield f"{path}, line {number}", unicodedata.normalize("NFC", fields[0]), "".join(fields[1:]).strip()


def _mapping(path: Path, repeats: list[Problem], encoding: str | None) -> DiskTable:
    mapping = DiskTable()
    for place, key, value in _entries(path, encoding):
        if mapping.setdefault(key, value) != value:
            repeats.append(Problem(key, "duplicate-id", f"{place} repeats the key; the first is used", unusable=False))
    return mapping


def _with_outputs(recordings: DiskTable, folder: Path, output_dir: Path | None) -> tuple[DiskTable, dict[str, str]]:
    """With the file of its output in the place of each command; and what went wrong, by recording."""

    def commands() -> Iterator[tuple[str, str]]:
        return ((name, value[:-1].strip()) for name, value in recordings.items() if value.endswith("|"))

    if not (count := sum(1 for _ in commands())):
        return recordings, {}
    if output_dir is None:
        name, command = next(commands())
        raise UserError(
            f"{folder / 'wav.scp'} has {count} command(s), such as {command[:200]!r} for {name!r}. "
            "Commands from a manifest are not run. If you trust them, add --allow-commands true."
        )
    files, failures = DiskTable(), {}
    samples = [command for _, command in itertools.islice(commands(), NAMES_TRIED)]
    start = max(_working_folders(folder), key=lambda place: sum(len(_input_files(one, place)) for one in samples))
    logger.info("The commands of %s run in %s.", folder / "wav.scp", start)
    run = functools.partial(_run_command, start, output_dir.absolute())
    results = track(parallel_map(run, (command for _, command in commands()), usable_cores()), "Running wav.scp", count)
    for (name, _), (path, failure) in zip(commands(), results, strict=True):
        files.setdefault(name, str(path))
        if failure:
            failures[name] = failure
    for name, value in recordings.items():
        files.setdefault(name, value)
    return files, failures


def _input_files(command: str, folder: Path) -> list[tuple[int, float]]:
    """The size and time of each file that the command names."""
    paths = (folder / "".join(word) for word in _SHELL_WORD.findall(command))
    return [(path.stat().st_size, path.stat().st_mtime) for path in filter(os.path.isfile, paths)]


def _run_command(folder: Path, output_dir: Path, command: str) -> tuple[Path, str | None]:
    inputs = str(folder), command, _input_files(command, folder)
    path = output_dir / (hashlib.sha256(ascii(inputs).encode()).hexdigest()[:24] + ".wav")
    try:
        if not path.is_file():
            with atomic_path(path) as partial, partial.open("wb") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
                subprocess.run(command, shell=True, cwd=folder, check=True, **streams)  # type: ignore[call-overload]
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()[-200:]
        return path, f"the command {command!r} ended with status {error.returncode}: {said}"
    return path, None
