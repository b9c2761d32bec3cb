"""A Kaldi data folder: wav.scp and text, and perhaps segments, utt2spk and utt2dur."""

import functools
import hashlib
import itertools
import re
import subprocess
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from icefall_stable.console import track
from icefall_stable.data.records import Problem, Record
from icefall_stable.data.sources.fields import RowReader
from icefall_stable.data.sources.paths import NAMES_TRIED, choose_audio_folder
from icefall_stable.data.sources.text_files import read_text_lines
from icefall_stable.data.workers import parallel_map, usable_cores
from icefall_stable.errors import UserError
from icefall_stable.files import atomic_path


def read_kaldi(folder: Path, split: str | None, command_output_dir: Path | None) -> Iterator[Record]:
    """Commands in wav.scp are run only if there is a folder for their output."""
    repeats: list[Problem] = []
    recordings = _mapping(folder / "wav.scp", repeats)
    segments, speakers, durations = (
        _mapping(folder / name, repeats) if (folder / name).is_file() else {}
        for name in ("segments", "utt2spk", "utt2dur")
    )
    failures = _replace_commands(recordings, folder, command_output_dir)
    # Kaldi's own scripts run two folders up, in the recipe.
    others = [*list(folder.absolute().parents)[:2], Path.cwd()]
    reader = RowReader(choose_audio_folder(folder, list(itertools.islice(recordings.values(), NAMES_TRIED)), others))
    without_text = dict.fromkeys(segments or recordings)
    for place, name, text in _entries(folder / "text"):
        without_text.pop(name, None)
        recording, *times = segments.get(name, "").split() or [name]
        if recording in failures:
            yield Problem(name, "unreadable", failures[recording])
        elif segments and len(times) < 2:
            yield Problem(name, "bad-record", f"{place}: segments has no recording, start and end for it")
        elif recording not in recordings:
            yield Problem(name, "bad-record", f"{place}: wav.scp has no recording {recording}")
        else:
            row = {"id": name, "audio": recordings[recording], "text": text, "split": split}
            # Kaldi names each utterance as its own speaker where the speakers are not known.
            row["speaker"] = None if speakers.get(name) == name else speakers.get(name)
            if times:
                # An end of -1 is the end of the recording.
                row |= (
                    {"start": times[0]}
                    if re.fullmatch(r"-1(\.0*)?", times[1])
                    else {"start": times[0], "end": times[1]}
                )
            else:
                row["duration"] = durations.get(name)
            yield reader.record(row, {field: (field, 1.0) for field in row}, place)
    yield from (Problem(name, "no-text", f"{folder / 'text'} has no line for it") for name in without_text)
    yield from repeats


def _entries(path: Path) -> Iterator[tuple[str, str, str]]:
    """Each line's place, its key and the rest."""
    for number, line in enumerate(read_text_lines(path), start=1):
        if fields := line.split(maxsplit=1):
            yield f"{path}, line {number}", unicodedata.normalize("NFC", fields[0]), "".join(fields[1:]).strip()


def _mapping(path: Path, repeats: list[Problem]) -> dict[str, str]:
    mapping: dict[str, str] = {}
    for place, key, value in _entries(path):
        if mapping.setdefault(key, value) != value:
            repeats.append(Problem(key, "duplicate-id", f"{place} repeats the key; the first is used", unusable=False))
    return mapping


def _replace_commands(recordings: dict[str, str], folder: Path, output_dir: Path | None) -> dict[str, str]:
    """Put the file with its output in the place of each command. Returns what went wrong, by recording."""
    commands = {name: value[:-1].strip() for name, value in recordings.items() if value.endswith("|")}
    if not commands:
        return {}
    if output_dir is None:
        name = next(iter(commands))
        raise UserError(
            f"{folder / 'wav.scp'} has {len(commands)} command(s), such as {commands[name][:200]!r} for {name!r}. "
            "Commands from a manifest are not run. If you trust them, add --allow-commands true."
        )
    failures = {}
    run = functools.partial(_run_command, folder.absolute(), output_dir.absolute())
    results = track(parallel_map(run, commands.values(), usable_cores()), "Running wav.scp", len(commands))
    for name, (path, failure) in zip(commands, results, strict=True):
        recordings[name] = str(path)
        if failure:
            failures[name] = failure
    return failures


def _run_command(folder: Path, output_dir: Path, command: str) -> tuple[Path, str | None]:
    path = output_dir / (hashlib.sha256(ascii((str(folder), command)).encode()).hexdigest()[:24] + ".wav")
    try:
        if not path.is_file():
            with atomic_path(path) as partial, partial.open("wb") as output:
                streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE}
                subprocess.run(command, shell=True, cwd=folder, check=True, **streams)  # type: ignore[call-overload]
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip()[-200:]
        return path, f"the command {command!r} ended with status {error.returncode}: {said}"
    return path, None
