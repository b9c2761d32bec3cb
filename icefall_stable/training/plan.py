"""From the flags that a user gave to the whole configuration of a run."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from icefall_stable.checkpoint.averaging import batch_checkpoints, epoch_checkpoints
from icefall_stable.checkpoint.contents import DamagedCheckpoint, model_config, read_checkpoint
from icefall_stable.data.config import DataConfig
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.files import write_json
from icefall_stable.model.conformer.config import MODEL_SIZES
from icefall_stable.options import config_from_values, config_values, flag_name
from icefall_stable.training.config import MACHINE_FLAGS, SHAPE_FLAGS, TrainConfig
from icefall_stable.training.corpus_defaults import corpus_defaults

logger = logging.getLogger(__name__)

FLAGS_FILE = "train-flags.json"
FLAGS_VERSION = 1
# These describe one start of the program rather than the run, so a later start does not inherit them.
_NOT_INHERITED = ("exp_dir", "max_steps", "start_epoch", "start_batch", "print_diagnostics", "device")
_OF_THE_OLD_SITE = ("world_size", "master_port", "full_libri", "enable_musan")
_PATHS = ("data_dir", "manifest_dir")
_KEPT_IN_FINE_TUNING = ("rnnt_type", "ctc_loss_scale", "layer_dropout", "aux_layer_period")


def plan_run(given: Mapping[str, Any], recipe: Mapping[str, Any] | None = None) -> TrainConfig:
    """Each flag's value is the first there is of: given, the interrupted run's, the recipe's, the corpus's, icefall's.

    The mappings are flat and keyed like `max_duration`.
    """
    if unknown := ({**given, **(recipe or {})}.keys() - config_values(TrainConfig()).keys()):
        raise UserError(f"There is no training flag {flag_name(min(unknown))}. See `icefall-stable train --help`.")
    values = {**(recipe or {}), **given}
    exp_dir = Path(values.get("exp_dir", TrainConfig.exp_dir))
    resumes = bool(epoch_checkpoints(exp_dir) or batch_checkpoints(exp_dir))
    stored = _stored_flags(exp_dir) if resumes else {}
    if resumes:
        _refuse_another_origin(exp_dir, stored, given)
    _log_changes(stored, given)
    values = {**values, **stored, **given}

    data = PreparedData(config_from_values(DataConfig, values))
    chosen = stored.keys() | given.keys()
    defaults = corpus_defaults(data.original_train_seconds, data.train_seconds, values.get("num_epochs"))
    if not resumes and values.get("init_from"):
        defaults |= _flags_for_fine_tuning(Path(values["init_from"]))
    values = {**_defaults_that_fit(defaults, values), **values}
    if resumes or values.get("init_from"):
        values |= dict.fromkeys(set(SHAPE_FLAGS) - given.keys())  # the checkpoint has the last word on these
    if values.get("init_from") and "warm_step" not in chosen:
        values["warm_step"] = 0  # the warm-up would all but bypass the layers that are to be fine-tuned
    if values.get("model_size") == "stateless4":
        values.setdefault("aux_layer_period", 0)  # RandomCombine came with stateless5
    return config_from_values(TrainConfig, values)


def _defaults_that_fit(defaults: dict[str, Any], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """A corpus's defaults, less those that would undo or contradict a choice."""
    published = str(chosen.get("model_size")).startswith("stateless")
    unwanted = {*SHAPE_FLAGS, "layer_dropout", "aux_layer_period"} if published else set()
    if chosen.get("init_from"):
        unwanted |= {"clean_steps"}
    if chosen.get("t_less_than_s") == "keep":
        unwanted |= {"rnnt_type", "context_size"}
    return {name: value for name, value in defaults.items() if name not in unwanted}


def store_flags(config: TrainConfig) -> None:
    """Record the flags, so that the run can be continued without them, from any folder."""
    flags = {name: value for name, value in config_values(config).items() if name not in _NOT_INHERITED}
    flags.update({name: str(Path(flags[name]).resolve()) for name in (*_PATHS, "init_from") if flags[name]})
    flags["bpe_model"] = None  # the checkpoints carry the tokenizer
    write_json(config.exp_dir / FLAGS_FILE, {"format_version": FLAGS_VERSION, "flags": flags})


def _stored_flags(exp_dir: Path) -> dict[str, Any]:
    path = exp_dir / FLAGS_FILE
    if not path.is_file():
        return _flags_in_newest_checkpoint(exp_dir)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FLAGS_VERSION:
            raise UserError(f"{path} was written by a later release. Upgrade icefall_stable.")
        flags = dict(stored["flags"])
        config_from_values(TrainConfig, flags)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it; the checkpoints have the flags too.") from None
    # A data folder that has moved is looked for where the flags or the recipe say.
    return {name: value for name, value in flags.items() if name not in _PATHS or (value and Path(value).exists())}


def _flags_in_newest_checkpoint(exp_dir: Path) -> dict[str, Any]:
    """For a checkpoint that was copied without its folder, or that icefall wrote. Both hold flags at the top level."""
    for path in reversed([*batch_checkpoints(exp_dir).values(), *epoch_checkpoints(exp_dir).values()]):
        with suppress(DamagedCheckpoint):
            flags = _flags_in(path)
            return {name: flags[name] for name in flags.keys() - {*_NOT_INHERITED, *MACHINE_FLAGS, *_OF_THE_OLD_SITE}}
    return {}


def _flags_in(path: Path) -> dict[str, Any]:
    contents = read_checkpoint(path)
    try:
        sizes = model_config(contents)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    defaults = config_values(TrainConfig())
    if all(getattr(sizes, name) == size for name, size in MODEL_SIZES["stateless4"].items()):
        defaults["aux_layer_period"] = 0
    recorded = {**contents.get("model_config", {}), **contents}
    return {name: recorded.get(name, default) for name, default in defaults.items()}


def _flags_for_fine_tuning(path: Path) -> dict[str, Any]:
    """The objective and the regularisation that the weights are used to. Only rank 0's machine need have the file."""
    flags = _flags_in(path) if path.is_file() else {}
    return {name: value for name, value in flags.items() if name in _KEPT_IN_FINE_TUNING}


def _refuse_another_origin(exp_dir: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if given.get("init_from") and str(Path(given["init_from"]).resolve()) != stored.get("init_from"):
        raise UserError(
            f"{exp_dir} already has a run, which did not start from --init-from {given['init_from']}. "
            "Fine-tune in a new --exp-dir, or leave the flag out to continue that run."
        )


def _log_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if stored.get(name) not in (None, str(value.resolve()) if isinstance(value, Path) else value):
            logger.info("%s changes from %s to %s.", flag_name(name), stored[name], value)
