"""Flags in files: a run's `train-flags.json`, the file of --config, and the flags in a checkpoint."""

import json
from contextlib import suppress
from pathlib import Path

from icefall_stable.checkpoint.averaging import batch_checkpoints, epoch_checkpoints
from icefall_stable.checkpoint.contents import DamagedCheckpoint, model_config, read_checkpoint
from icefall_stable.errors import UserError
from icefall_stable.files import write_json
from icefall_stable.options import Flags, config_from_values, config_values
from icefall_stable.training.config import MACHINE_FLAGS, TrainConfig

FLAGS_FILE = "train-flags.json"
FLAGS_VERSION = 1

# These describe one start of the program rather than the run, so a later start does not inherit them.
_NOT_INHERITED = ("exp_dir", "max_steps", "start_epoch", "start_batch", "print_diagnostics", "device")
# A checkpoint that comes without its folder was written on other machines, and perhaps with other parts prepared.
_NOT_TAKEN_FROM_CHECKPOINTS = (
    *_NOT_INHERITED,
    *MACHINE_FLAGS,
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
    flags.update({name: str(Path(flags[name]).resolve()) for name in (*_DATA_FOLDERS, "init_from") if flags[name]})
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
        # A data folder that has moved is looked for where the flags or the recipe say.
        gone = [name for name in _DATA_FOLDERS if not stored.get(name) or not Path(str(stored[name])).exists()]
        return {**flags, **{name: value for name, value in stored.items() if name not in gone}}
    for path in reversed(checkpoints):
        with suppress(DamagedCheckpoint):
            return {name: value for name, value in flags_in(path).items() if name not in _NOT_TAKEN_FROM_CHECKPOINTS}
    return {}


def flags_in(path: Path) -> Flags:
    """Our checkpoints and icefall's both hold flags at the top level."""
    contents = read_checkpoint(path)
    try:
        model = model_config(contents)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    defaults = config_from_values(TrainConfig, {"encoder": model.family})
    recorded = {**vars(model), **contents, **dict.fromkeys(defaults.model.shape_flags())}
    return {name: recorded.get(name, default) for name, default in config_values(defaults).items()}


def _checkpoints(exp_dir: Path) -> list[Path]:
    return [*batch_checkpoints(exp_dir).values(), *epoch_checkpoints(exp_dir).values()]
