"""A run's `train-flags.json`, and the data folders that it names."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import newest_checkpoint
from icefall_stable.checkpoint.migrations import unapplied_flags
from icefall_stable.checkpoint.moved_model import FLAGS_FILE
from icefall_stable.checkpoint.training_data import TrainingData, find_moved_data
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.common.files import write_json
from icefall_stable.common.text_files import read_text_lines
from icefall_stable.data.prepared import MANIFEST_FOLDER
from icefall_stable.data.sources.json_lines import COMMENTS, without_last_commas
from icefall_stable.errors import UserError
from icefall_stable.options import Flags, flag_name

logger = logging.getLogger(__name__)

FLAGS_VERSION = 2

_DATA_FOLDERS = ("data_dir", "manifest_dir")
_MAX_FLAGS_BYTES = 1 << 20


def read_flags_file(path: Path, remedy: str = f"Give a file like an experiment's {FLAGS_FILE}.") -> Flags:
    """A JSON object of flags, by itself or as a run stores it. Names may be written as on the command line."""
    if path.is_file() and path.stat().st_size > _MAX_FLAGS_BYTES:
        raise UserError(f"{path} is too large to be a file of flags. {remedy}")
    try:
        text = "".join("\n" if line.lstrip().startswith(COMMENTS) else line for line in read_text_lines(path))
        stored = dict(json.loads(without_last_commas(text), object_pairs_hook=_by_field_name))
        if stored.pop("format_version", 0) > FLAGS_VERSION:
            raise UserError(f"{path} was written by a later release. Upgrade icefall_stable.")
        return {**stored.pop("flags", {}), **stored}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None


def write_flags_file(path: Path, flags: Flags) -> None:
    write_json(path, {"format_version": FLAGS_VERSION, "flags": flags})


def corrected_flags(exp_dir: Path) -> Flags:
    """Those that a run of an earlier release needs in place of its stored ones, to go on as it was trained."""
    with suppress(OSError, ValueError, TypeError, KeyError):  # with no such file of ours, the checkpoint decides
        if json.loads((exp_dir / FLAGS_FILE).read_bytes())["format_version"] == FLAGS_VERSION:
            return {}
    if flags := unapplied_flags(_newest(exp_dir).entries):
        logger.info("This run has had no SpecAugment, noise or changes of voice, and gets none unless you ask anew.")
    return flags


def locate_data(exp_dir: Path, stored: Flags, asked: Collection[str], usual: Path) -> Flags:
    """The flags for a run's data folders, apart from those `asked` for anew. One that has moved is looked for."""
    found: Flags = {}

    def locate(old: object, number: int = 0, name: str = "data_dir") -> Path:
        if (place := Path(str(old))).exists():
            return place
        if (data := find_moved_data(place, number, exp_dir, _newest(exp_dir), usual)) is None:
            flag = "--add-data" if number else flag_name(name)
            raise UserError(f"The data of {exp_dir} is no longer in {old}. Say where it is now with {flag}.")
        logger.info("The run's data has moved from %s to %s.", old, new := getattr(data, name))
        return new

    if any(name in asked for name in _DATA_FOLDERS):
        found |= {} if "manifest_dir" in asked else {"manifest_dir": None}
    elif name := next((name for name in reversed(_DATA_FOLDERS) if stored.get(name)), None):
        found[name] = locate(stored[name], name=name)
    elif (record := TrainingData.in_checkpoint(_newest(exp_dir))) and record.corpora:  # without its folder
        folders = [Path(corpus["folder"]) for corpus in record.corpora]
        first, *others = (folder.parent if folder.name == MANIFEST_FOLDER else folder for folder in folders)
        found["data_dir"], stored = locate(first), {**stored, "add_data": others}
    if "add_data" not in asked and isinstance(added := stored.get("add_data"), list):
        found["add_data"] = [locate(folder, number) for number, folder in enumerate(added, start=1)]
    return found


def data_of_run(exp_dir: Path, asked: Collection[str], usual: Path) -> Flags:
    """`locate_data` for reading a run's results. It is empty for icefall's, which has no file of flags."""
    path = exp_dir / FLAGS_FILE
    return locate_data(exp_dir, read_flags_file(path), asked, usual) if path.is_file() else {}


def _by_field_name(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for written, value in pairs:
        name = written.strip().lstrip("-").replace("-", "_")
        if repr(flags.setdefault(name, value)) != repr(value):  # NaN is unequal
            raise ValueError(f"it has two values for {flag_name(name)}")
    return flags


def _newest(exp_dir: Path) -> Checkpoint:
    return newest_checkpoint(exp_dir)[0] or Checkpoint()
