"""What a checkpoint records of the data that it was trained on, and finding that data again after a move."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icefall_stable.checkpoint.contents import tokenizer_bytes
from icefall_stable.data.config import DataConfig
from icefall_stable.data.fingerprint import split_fingerprint, training_keys
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError

_LEVELS_SEARCHED = 3


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """`heard` has the keys of every utterance that the weights were ever trained on, also before fine-tuning."""

    folder: str
    language: str
    tokenizer: str  # a digest, as are the values of `splits`
    splits: dict[str, str]
    utterances: int
    heard: torch.Tensor

    @classmethod
    def of(cls, data: PreparedData, tokenizer: bytes, earlier: "TrainingData | None" = None) -> "TrainingData":
        sets, keys = data.sets("train") | data.sets("dev"), training_keys(data)
        return cls(
            folder=str(data.manifest_dir.resolve()),
            language=data.language,
            tokenizer=hashlib.sha256(tokenizer).hexdigest()[:16],
            splits={name: split_fingerprint(*one).digest for name, one in sets.items()},
            utterances=len(keys),
            heard=torch.from_numpy(np.union1d(keys, earlier.heard.numpy() if earlier else keys)),
        )

    @classmethod
    def in_checkpoint(cls, contents: Mapping[str, Any]) -> "TrainingData | None":
        """icefall's checkpoints and our earliest have none."""
        return cls(**stored) if (stored := contents.get("training_data")) else None

    def state_dict(self) -> dict[str, Any]:
        return {"training_data": vars(self).copy()}

    def count_heard(self, keys: np.ndarray) -> int:
        """How many of the utterances with these (N, 2) keys were trained on."""
        return int(np.isin(keys, self.heard.numpy()).any(axis=1).sum())

    def is_same_corpus(self, data: PreparedData) -> bool:
        """Whether `data` is this data, give or take corrections, additions and removals."""
        keys = training_keys(data)
        return len(keys) > 0 and 2 * self.count_heard(keys) >= min(len(keys), self.utterances)


def find_moved_data(old_place: Path, exp_dir: Path, contents: Mapping[str, Any], usual: Path) -> Path | None:
    """The folder that was at `old_place` when `contents` were saved: near the experiment, or at the `usual` place."""
    record = TrainingData.in_checkpoint(contents)
    for folder in (*_places_near(exp_dir, old_place), usual):
        with suppress(UserError):
            data = PreparedData(DataConfig(data_dir=folder))
            # Without a record, the tokenizer that was trained on the folder's texts has to stand for them.
            if record.is_same_corpus(data) if record else data.tokenizer.to_bytes() == tokenizer_bytes(contents):
                return folder
    return None


def _places_near(exp_dir: Path, old_place: Path) -> Iterator[Path]:
    for parent in [exp_dir.resolve(), *exp_dir.resolve().parents][: _LEVELS_SEARCHED + 1]:
        yield from (parent.joinpath(*old_place.parts[-depth:]) for depth in range(1, _LEVELS_SEARCHED + 1))
