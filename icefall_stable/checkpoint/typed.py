"""A checkpoint, ours or icefall's, as typed attributes over the flat dictionary in its file."""

import copy
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from icefall_stable.checkpoint.contents import read_checkpoint, write_checkpoint
from icefall_stable.checkpoint.migrations import FORMAT_VERSION, is_state_dict, upgraded
from icefall_stable.checkpoint.moved_model import locate_model
from icefall_stable.errors import UserError
from icefall_stable.icefall import checkpoint_keys as keys
from icefall_stable.model.families import FAMILIES, family_named
from icefall_stable.model.topology import REGULAR, RNNT_TYPES, topology_named
from icefall_stable.model.transducer import Transducer, TransducerConfig

Weights = dict[str, Tensor]
State = dict[str, Any]
T = TypeVar("T")


class _Entry(Generic[T]):
    """One key of the file. It reads as `default` where the file lacks it, or has None."""

    def __init__(self, key: str, default: T) -> None:
        self.key, self.default = key, default

    def __get__(self, checkpoint: "Checkpoint", owner: type) -> T:
        value = checkpoint.entries.get(self.key)
        return copy.copy(self.default) if value is None else value

    def __set__(self, checkpoint: "Checkpoint", value: T) -> None:
        checkpoint.entries[self.key] = value


class Checkpoint:
    """Entries that it has no attribute for are kept, so a file that is read and written loses nothing.

    `Checkpoint()` is empty, and reads like that of a run before its first step.
    """

    # The model. Use `weights` and `average` to read them: these two may have icefall's names.
    stored_weights = _Entry[Weights](keys.WEIGHTS, {})
    stored_average = _Entry[Weights](keys.AVERAGE, {})
    average_steps = _Entry[int]("average_steps", 0)  # the running average is the mean over steps 1 to this
    scale_changes = _Entry[list[State]]("scale_changes", [])  # averaging repeats these moves in older checkpoints
    rnnt_type = _Entry[str]("rnnt_type", REGULAR.name)  # its topology, unless its configuration decides that
    language = _Entry[str | None]("language", None)
    training_data = _Entry[State]("training_data", {})  # a `TrainingData`
    fence = _Entry[str | None]("fence", None)  # a weight that is stored with one more axis, so that icefall refuses it
    export = _Entry[State]("export", {})  # what went into an exported model

    # Where the run stands.
    step = _Entry[int](keys.STEP, 0)
    epoch = _Entry[int](keys.EPOCH, 0)  # the one of that step
    position = _Entry[State]("position", {})  # a `Position`; icefall's have none
    batches_per_epoch = _Entry[int]("batches_per_epoch", 0)
    best_train_loss = _Entry[float](keys.BEST_TRAIN_LOSS, math.inf)
    best_train_epoch = _Entry[int](keys.BEST_TRAIN_EPOCH, -1)
    best_valid_loss = _Entry[float](keys.BEST_VALID_LOSS, math.inf)
    best_valid_epoch = _Entry[int](keys.BEST_VALID_EPOCH, -1)
    best_valid_wer = _Entry[float]("best_valid_wer", math.inf)
    best_valid_wer_epoch = _Entry[int]("best_valid_wer_epoch", 0)
    dev_sets = _Entry[list[str] | None]("dev_sets", None)  # digests of those on which the best were measured
    candidates = _Entry[State]("candidates", {})  # the dev errors of the models that the run may hand back

    # What only a resumed run needs.
    optimizer = _Entry[State](keys.OPTIMIZER, {})
    scheduler = _Entry[State](keys.SCHEDULER, {})
    loss_scale = _Entry[State](keys.LOSS_SCALE, {})
    guard = _Entry[State]("guard_state", {})
    lr_factor = _Entry[float]("lr_factor", 1.0)  # lowered by each rollback
    in_doubt = _Entry[State]("in_doubt", {})  # the state that training had reached, if the weights are earlier ones
    environment = _Entry[State](keys.ENVIRONMENT, {})
    num_ranks = _Entry[int | None]("num_ranks", None)

    def __init__(self, entries: Mapping[str, Any] | None = None, path: Path | None = None) -> None:
        self.entries, self.path = dict(entries or {}), path

    @classmethod
    def read(cls, path: str | os.PathLike[str], mapped: bool = False) -> "Checkpoint":
        """Never runs code. Raises `DamagedCheckpoint` for a file that is cut short or corrupt."""
        checkpoint = cls(read_checkpoint(path, mapped), Path(path))
        with checkpoint.named_in_errors():
            checkpoint.entries = upgraded(checkpoint.entries)
        return checkpoint

    @classmethod
    def of_model(cls, model: Transducer, tokenizer: bytes | None, language: str | None) -> "Checkpoint":
        """Enough to transcribe with. It shares the model's tensors."""
        checkpoint = cls(
            {
                "format_version": FORMAT_VERSION,
                "encoder": model.config.family,
                "front_end": model.encoder.front_end.description,
                "model_config": dataclasses.asdict(model.config),  # type: ignore[call-overload]
            }
        )
        checkpoint.stored_weights = dict(model.state_dict())
        checkpoint.tokenizer, checkpoint.language = tokenizer, language
        if model.topology.name in RNNT_TYPES:
            checkpoint.rnnt_type = model.topology.name
        return checkpoint

    def write(self, path: str | os.PathLike[str]) -> None:
        write_checkpoint(path, self.entries)

    @property
    def flags(self) -> Mapping[str, Any]:
        """Those of the run that wrote it, by their fields' names. The file does not keep them apart from the rest."""
        return self.entries

    def add_flags(self, flags: Mapping[str, Any]) -> None:
        """They replace nothing that it has."""
        self.entries = {**flags, **self.entries}

    @property
    def is_icefalls(self) -> bool:
        return "model_config" not in self.entries

    @property
    def tokenizer(self) -> bytes | None:
        """The SentencePiece model, stored as a tensor. icefall's checkpoints have none."""
        stored = self.entries.get("tokenizer")
        return stored.numpy().tobytes() if isinstance(stored, Tensor) else None

    @tokenizer.setter
    def tokenizer(self, model: bytes | None) -> None:
        self.entries["tokenizer"] = torch.frombuffer(bytearray(model), dtype=torch.uint8) if model else None

    @property
    def weights(self) -> Weights:
        """The stored tensors themselves, under the names that the model has."""
        with self.named_in_errors():
            weights = _checked(self.stored_weights)
            return self._renamed({name: one[0] if name == self.fence else one for name, one in weights.items()})

    @property
    def average(self) -> Weights | None:
        """The running average, like `weights`."""
        with self.named_in_errors():
            return self._renamed(self.stored_average) if self.stored_average else None

    @property
    def model_config(self) -> TransducerConfig:
        """The recorded one, or for icefall's files the one that the weights' shapes and the flags imply."""
        with self.named_in_errors():
            try:
                if not self.is_icefalls:
                    config_class = family_named(self.entries.get("encoder")).options_class.config_class
                    values = {**self.entries["model_config"]}
                    if self.path and "pretrained" in values:
                        values["pretrained"] = locate_model(values["pretrained"], self.path.parent)
                    return config_class(**values)
                for family in FAMILIES.values():
                    if config := family.recognise(_checked(self.stored_weights), self.flags):
                        return config
            except KeyError as error:
                raise _foreign_model(f"lacks {error}") from None
            except (IndexError, TypeError) as error:
                raise _foreign_model(f"is unusual ({error})") from None
            raise _foreign_model("lacks the layers of every encoder known here")

    def build_model(
        self, weights: Weights | None = None, config: TransducerConfig | None = None, share: bool = False
    ) -> Transducer:
        """The model with its own weights and configuration, or these: in eval mode, loaded strictly and never clamped.

        With `share` it takes those very tensors. The caller's random state is left alone.
        """
        weights, config = weights or self.weights, config or self.model_config
        with self.named_in_errors(), torch.random.fork_rng(devices=[]):
            model = Transducer(config, topology_named(self.rnnt_type))
            _check_weights_fit(weights, model.state_dict())
            now = model.encoder.front_end.description
            if (before := self.entries.get("front_end", now)) != now:
                raise UserError(f"The model was trained on {before}, but would get {now}. Use its own release.")
        model.load_state_dict(weights, assign=share)
        return model.eval()

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            if self.path is None or str(error).startswith(str(self.path)):
                raise
            raise UserError(f"{self.path}: {error}") from None

    def _renamed(self, weights: Weights) -> Weights:
        weights = _checked(weights)
        for family in FAMILIES.values() if self.is_icefalls else [family_named(self.entries.get("encoder"))]:
            weights = family.import_weights(weights)  # each renames only what icefall wrote for it
        return weights


def _checked(weights: Weights) -> Weights:
    if not is_state_dict(weights):
        raise UserError("The checkpoint has no weights. Give a file that training or export wrote.")
    return dict(weights)


def _check_weights_fit(weights: Weights, expected: Weights) -> None:
    for problem, names in {
        "lacks": [name for name in expected if name not in weights],
        "has the unknown": [name for name in weights if name not in expected],
        "has the wrong shape for": [n for n in weights if n in expected and weights[n].shape != expected[n].shape],
    }.items():
        if names:
            raise _foreign_model(f"{problem} {names[0]}" + (f" and {len(names) - 1} more" if names[1:] else ""))


def _foreign_model(problem: str) -> UserError:
    recipes = ", or ".join(family.icefall_recipes for family in FAMILIES.values() if family.icefall_recipes)
    return UserError(
        f"The checkpoint's model {problem}. Use a checkpoint from icefall_stable, or from icefall's {recipes}."
    )
