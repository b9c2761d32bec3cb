"""From the flags that a user gave to the whole configuration of a run."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from icefall_stable.data.config import DataConfig
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError
from icefall_stable.files import write_json
from icefall_stable.model.averaging import batch_checkpoints, epoch_checkpoints
from icefall_stable.options import config_from_values, config_values, flag_name
from icefall_stable.training.config import TrainConfig
from icefall_stable.training.corpus_defaults import corpus_defaults

logger = logging.getLogger(__name__)

FLAGS_FILE = "train-flags.json"
FLAGS_VERSION = 1
# These describe one start of the program rather than the run, so a later start does not inherit them.
_NOT_INHERITED = ("exp_dir", "max_steps", "start_epoch", "start_batch", "init_from", "print_diagnostics", "device")
_PATHS = ("data_dir", "manifest_dir")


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
    _log_changes(stored, given)
    values = {**values, **stored, **given}

    data = PreparedData(config_from_values(DataConfig, values))
    values = {**corpus_defaults(data.original_train_seconds, data.train_seconds), **values}
    if (resumes or values.get("init_from")) and "model_size" not in given:
        values["model_size"] = None
    if values.get("init_from") and "warm_step" not in {**stored, **given}:
        values["warm_step"] = 0  # the warm-up would all but bypass the layers that are to be fine-tuned
    return config_from_values(TrainConfig, values)


def store_flags(config: TrainConfig) -> None:
    """Record the flags, so that the run can be continued without them, from any folder."""
    flags = {name: value for name, value in config_values(config).items() if name not in _NOT_INHERITED}
    flags.update({name: str(Path(flags[name]).resolve()) for name in _PATHS if flags[name]})
    flags["bpe_model"] = None  # the checkpoints carry the tokenizer
    write_json(config.exp_dir / FLAGS_FILE, {"format_version": FLAGS_VERSION, "flags": flags})


def _stored_flags(exp_dir: Path) -> dict[str, Any]:
    path = exp_dir / FLAGS_FILE
    if not path.is_file():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FLAGS_VERSION:
            raise UserError(f"{path} was written by a later release. Upgrade icefall_stable.")
        flags = dict(stored["flags"])
        config_from_values(TrainConfig, flags)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and give the run's flags again.") from None
    # A data folder that has moved is looked for where the flags or the recipe say.
    return {name: value for name, value in flags.items() if name not in _PATHS or (value and Path(value).exists())}


def _log_changes(stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if stored.get(name) not in (None, str(value.resolve()) if isinstance(value, Path) else value):
            logger.info("%s changes from %s to %s.", flag_name(name), stored[name], value)
