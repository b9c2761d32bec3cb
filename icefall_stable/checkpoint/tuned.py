"""The search weights that `decode --tune` keeps beside a model's checkpoints, and `export` takes along."""

import hashlib
import json
import logging
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from icefall_stable.checkpoint.trained import TrainedModel
from icefall_stable.checkpoint.training_data import short_digest
from icefall_stable.common.files import file_digest, write_json
from icefall_stable.common.locks import one_at_a_time
from icefall_stable.errors import UserError
from icefall_stable.model.transducer import Transducer

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
WEIGHTS_NAME = "tuned-search.json"
LODR_NAME = "tuned-lodr.arpa"
WITH_LM, WITHOUT_LM = "with_lm", "without_lm"

_WEIGHTS = {"hotwords_score", "lm_scale", "lodr_scale", "token_bonus", "ctc_weight"}


@dataclass(frozen=True)
class Tuned:
    """`weights` are fields of `SearchConfig`. The rest says how they were found."""

    weights: dict[str, float]
    model: str
    decoding_method: str
    beam_size: int
    dev_wer: float
    lm: str | None = None
    lm_bytes: int | None = None
    lm_digest: str | None = None  # the digests are missing in format 1
    model_digest: str | None = None

    def __post_init__(self) -> None:
        if not all(name in _WEIGHTS and type(value) in (int, float) for name, value in self.weights.items()):
            raise ValueError(f"{self.weights} are not search weights")

    def is_for(self, trained: TrainedModel) -> bool:
        return self.model_digest is None or self.model_digest == weights_digest(trained.model)

    def is_for_lm(self, lm: Path) -> bool:
        return lm.stat().st_size == self.lm_bytes and (self.lm_digest is None or self.lm_digest == file_digest(lm))


def weights_digest(model: Transducer) -> str:
    """Tells one model from another by a sample of each parameter, whatever their names and order."""
    samples = (weight.detach().flatten()[:: weight.numel() // 61 + 1].float().cpu() for weight in model.parameters())
    return hashlib.sha256(b"".join(sorted(sample.numpy().tobytes() for sample in samples))).hexdigest()[:16]


def read_tuned(trained: TrainedModel) -> dict[str, Tuned]:
    """What is stored for searches `WITH_LM` and `WITHOUT_LM`."""
    path = trained.companion(WEIGHTS_NAME)
    if not path.is_file():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer icefall_stable. Upgrade, or delete it and tune again.")
        if stored["tokenizer"] != short_digest(trained.tokenizer.to_bytes()):
            logger.warning("%s was tuned for a model with another tokenizer, and is not used.", path)
            return {}
        return {kind: Tuned(**stored[kind]) for kind in (WITH_LM, WITHOUT_LM) if kind in stored}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, and run `decode --tune` again.") from error


def store_tuned(trained: TrainedModel, kind: str, entry: Tuned) -> None:
    """Beside what is stored by now, which another run may have added to."""
    with one_at_a_time(trained.folder / f".{WEIGHTS_NAME}.lock"):
        own = replace(entry, model_digest=weights_digest(trained.model))
        _write(trained.folder, trained, read_tuned(trained) | {kind: own})


def own_tuned(trained: TrainedModel) -> dict[str, Tuned]:
    return {kind: entry for kind, entry in read_tuned(trained).items() if entry.is_for(trained)}


def copy_tuned(entries: dict[str, Tuned], trained: TrainedModel, folder: Path) -> None:
    """Put them in the folder of a copy of their model, which is `trained` in the form that it has there."""
    if entries:
        digest = weights_digest(trained.model)
        _write(folder, trained, {kind: replace(entry, model_digest=digest) for kind, entry in entries.items()})
    if any(entry.weights.get("lodr_scale") for entry in entries.values()):
        shutil.copyfile(trained.companion(LODR_NAME), folder / LODR_NAME)


def _write(folder: Path, trained: TrainedModel, entries: dict[str, Tuned]) -> None:
    header = {"format_version": FORMAT_VERSION, "tokenizer": short_digest(trained.tokenizer.to_bytes())}
    write_json(folder / WEIGHTS_NAME, header | {kind: asdict(entry) for kind, entry in entries.items()})
