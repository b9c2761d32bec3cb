"""Flags in files: a run's `train-flags.json`, the file of --config, and the flags in a checkpoint."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import batch_checkpoints, epoch_checkpoints
from icefall_stable.checkpoint.contents import DamagedCheckpoint, model_config, read_checkpoint
from icefall_stable.checkpoint.training_data import TrainingData, find_moved_data
from icefall_stable.data.prepared import MANIFEST_FOLDER
from icefall_stable.errors import UserError
from icefall_stable.files import write_json
from icefall_stable.model.families import family_of
from icefall_stable.options import Flags, config_from_values, config_values
from icefall_stable.training.config import MACHINE_FLAGS, TrainConfig

logger = logging.getLogger(__name__)

FLAGS_FILE = "train-flags.json"
FLAGS_VERSION = 1

# These describe one start of the program rather than the run, so a later start does not inherit them.
_NOT_INHERITED = ("exp_dir", "max_steps", "max_time", "start_epoch", "start_batch", "print_diagnostics", "device")
# A checkpoint that comes without its folder was written on other machines, and perhaps with other parts prepared.
_NOT_TAKEN_FROM_CHECKPOINTS = (
    *_NOT_INHERITED,
    *(name for name in MACHINE_FLAGS if name not in ("add_data", "exclude")),  # dropping these would change the data
    "world_size",
    "master_port",
    "full_libri",
    "enable_musan",
)
_DATA_FOLDERS = ("data_dir", "manifest_dir")


def store_flags(config: TrainConfig) -> None:
    """Record the flags, so that the run can be continued without them from any folder, or repeated with --config."""
    path = config.exp_dir / FLAGS_FILE
    flags = {name: value for name, value in config_values(config).items() if name not in _NOT_INHERITED}
    flags.update(
        {name: str(Path(flags[name]).resolve()) for name in (*_DATA_FOLDERS, "init_from", "exclude") if flags[name]}
    )
    flags["add_data"] = [str(folder.resolve()) for folder in config.data.add_data]
    flags["bpe_model"] = None  # the checkpoints carry the tokenizer
    if _checkpoints(config.exp_dir) and path.is_file():  # a resumed run leaves its sizes to the checkpoint
        earlier = read_flags_file(path)
        flags.update({name: earlier.get(name) for name in config.model.shape_flags() if flags[name] is None})
    write_json(path, {"format_version": FLAGS_VERSION, "flags": flags})


def read_flags_file(path: Path, remedy: str = f"Give a file like an experiment's {FLAGS_FILE}.") -> Flags:
    """A JSON object of flags, by itself or as a run stores it. Names may be written as on the command line."""
    try:
        stored = dict(json.loads(path.read_bytes()))
        if stored.pop("format_version", 0) > FLAGS_VERSION:
            raise UserError(f"{path} was written by a later release. Upgrade icefall_stable.")
        return {name.lstrip("-").replace("-", "_"): value for name, value in stored.get("flags", stored).items()}
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). {remedy}") from None


def flags_of_run(exp_dir: Path) -> Flags | None:
    """The flags that the run in `exp_dir` hands on to its next start, or None if it has no checkpoint."""
    if not (checkpoints := _checkpoints(exp_dir)):
        return None
    if (exp_dir / FLAGS_FILE).is_file():
        flags = {"encoder": TrainConfig().encoder}  # of the files that name none
        stored = read_flags_file(exp_dir / FLAGS_FILE, "Delete it; the checkpoints have the flags too.")
        return {**flags, **stored}
    for path in reversed(checkpoints):
        with suppress(DamagedCheckpoint):
            return {name: value for name, value in flags_in(path).items() if name not in _NOT_TAKEN_FROM_CHECKPOINTS}
    return {}


def locate_data(exp_dir: Path, stored: Flags, asked: Collection[str], usual: Path) -> Flags:
    """The flags for a run's data folders, apart from those `asked` for anew. One that has moved is looked for."""
    found: Flags = {}

    def locate(old: object) -> Path:
        if Path(str(old)).exists():
            return Path(str(old))
        if (new := find_moved_data(Path(str(old)), exp_dir, _newest_contents(exp_dir), usual)) is None:
            raise UserError(
                f"The data of {exp_dir} is no longer in {old}. Say where it is now with --data-dir or --add-data."
            )
        logger.info("The run's data has moved from %s to %s.", old, new)
        return new

    if any(name in asked for name in _DATA_FOLDERS):
        found |= {} if "manifest_dir" in asked else {"manifest_dir": None}
    elif name := next((name for name in reversed(_DATA_FOLDERS) if stored.get(name)), None):
        found[name] = locate(stored[name])
    elif record := TrainingData.in_checkpoint(_newest_contents(exp_dir)):  # a checkpoint without its folder
        folder = Path(record.folder)
        found["data_dir"] = locate(folder.parent if folder.name == MANIFEST_FOLDER else folder)
    if "add_data" not in asked and isinstance(added := stored.get("add_data"), list):
        found["add_data"] = [locate(folder) for folder in added]
    return found


def data_of_run(exp_dir: Path, asked: Collection[str], usual: Path) -> Flags:
    """`locate_data` for reading a run's results. It is empty for icefall's, which has no file of flags."""
    path = exp_dir / FLAGS_FILE
    return locate_data(exp_dir, read_flags_file(path), asked, usual) if path.is_file() else {}


def flags_in(path: Path) -> Flags:
    """Our checkpoints and icefall's both hold flags at the top level."""
    contents = read_checkpoint(path)
    try:
        model = model_config(contents)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    defaults = config_from_values(TrainConfig, {"encoder": model.family})
    renamed = {} if "model_config" in contents else family_of(model).flags_from_icefall(contents)
    recorded = {**vars(model), **contents, **renamed, **dict.fromkeys(defaults.model.shape_flags())}
    return {name: recorded.get(name, default) for name, default in config_values(defaults).items()}


def _checkpoints(exp_dir: Path) -> list[Path]:
    return [*batch_checkpoints(exp_dir).values(), *epoch_checkpoints(exp_dir).values()]


def _newest_contents(exp_dir: Path) -> dict[str, Any]:
    for path in reversed(_checkpoints(exp_dir)):
        with suppress(DamagedCheckpoint):
            return read_checkpoint(path)
    return {}
