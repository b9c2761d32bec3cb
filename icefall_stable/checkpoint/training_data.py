"""What a checkpoint records of the data that it was trained on, and finding that data again after a move."""

import dataclasses
import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.common.files import atomic_path
from icefall_stable.common.keys import among, distinct, in_order
from icefall_stable.data.config import CorpusConfig
from icefall_stable.data.fingerprint import marks_of_splits, split_digest
from icefall_stable.data.loading.exclusions import find_excluded, find_held_out, read_exclusions
from icefall_stable.data.marks import MARKS, known_among
from icefall_stable.data.prepared import PreparedData
from icefall_stable.errors import UserError

logger = logging.getLogger(__name__)

_LEVELS_SEARCHED = 3
_SAMPLED = 1000  # utterances of each corpus
_MARKS_AT_ONCE = 1 << 19
_STORED = ("language", "tokenizer", "splits", "utterances", "heard", "corpora", "record", "is_whole")


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """Digests of the data, and the two first keys of a sample of each of `corpora`: --data-dir, then each --add-data.

    The marks of every utterance that the weights were ever trained on, also before fine-tuning, are in the file
    `record` beside the checkpoint. One that names no such file has all their keys in `heard`, after the corpora's.
    """

    language: str
    tokenizer: str  # a digest, as are the values of `splits`
    splits: dict[str, str]
    utterances: int
    heard: torch.Tensor
    corpora: Sequence[dict[str, Any]] = ()  # each one's manifest folder, training splits, utterances, and sampled ones
    record: str = ""
    is_whole: bool = True  # whether `heard` has every utterance
    folder: Path = Path()  # of the record
    own_marks: Callable[[], Iterator[np.ndarray]] | None = None  # during a run, of what it trains on
    earlier: "TrainingData | None" = None  # during a run, that of the weights that it started from

    @classmethod
    def of(cls, data: PreparedData, tokenizer: bytes, earlier: "TrainingData | None") -> "TrainingData":
        ids = read_exclusions(data.sampling.exclude) if data.sampling.exclude else set()
        trained, excluded, corpora, samples = [], [np.zeros(0, np.int64)], list[dict[str, Any]](), []
        for corpus in data.corpora.values():
            cuts, (listed, _) = corpus.train_cuts, find_excluded(corpus.train_cuts, ids)
            excluded += [marks["keys"][:, 0] for marks in (cuts.marks(listed) if ids else ())]
            trained.append((cuts, chosen := ~(listed | cuts.is_speed_copy() | find_held_out(corpus, data))))
            numbers, sampled = np.flatnonzero(chosen), np.zeros(len(cuts), bool)
            sampled[numbers[np.linspace(0, len(numbers) - 1, min(len(numbers), _SAMPLED)).round().astype(int)]] = True
            samples += [marks["keys"][:, :2].ravel() for marks in cuts.marks(sampled)]
            counts = {"utterances": len(numbers), "sampled": int(sampled.sum())}
            corpora.append({"folder": str(corpus.manifest_dir.resolve()), "splits": corpus.train_splits, **counts})
        splits = {name: split_digest(*one) for name, one in (data.sets("train") | data.sets("dev")).items()}
        splits |= {"--exclude": short_digest(keys.tobytes())} if len(keys := distinct(np.concatenate(excluded))) else {}
        heard, utterances = np.concatenate([np.zeros(0, np.int64), *samples]), sum(one["utterances"] for one in corpora)
        goes_on = earlier and earlier.record and (earlier.splits, earlier.utterances) == (splits, utterances)
        inputs = splits, utterances, earlier and (earlier.record or earlier.splits)
        return cls(
            *(data.language, short_digest(tokenizer), splits, utterances, torch.from_numpy(heard), corpora),
            record=earlier.record if earlier and goes_on else f"heard-{short_digest(ascii(inputs).encode())}.bin",
            is_whole=len(heard) == 2 * utterances and (not earlier or bool(goes_on and earlier.is_whole)),
            own_marks=lambda: (marks for cuts, chosen in trained for marks in cuts.marks(chosen)),
            earlier=earlier,
        )

    @classmethod
    def in_checkpoint(cls, checkpoint: Checkpoint) -> "TrainingData | None":
        """icefall's checkpoints and our earliest have none."""
        stored, folder = checkpoint.training_data, checkpoint.path.resolve().parent if checkpoint.path else Path()
        return cls(**{name: stored[name] for name in _STORED if name in stored}, folder=folder) if stored else None

    def save(self, checkpoint: Checkpoint) -> None:
        checkpoint.training_data = {name: getattr(self, name) for name in _STORED}

    def for_export(self) -> "TrainingData":
        """For a file that may be published, which names no folder."""
        return dataclasses.replace(self, splits={}, corpora=[])

    def write_record(self, folder: Path) -> None:
        """Unless it is there. Nothing but warnings depends on it, so a failure stops nothing."""
        if not self.record or (path := folder / Path(self.record).name).exists():
            return
        if not (self.own_marks or self._record_path.is_file()):
            return
        try:
            with atomic_path(path) as partial, partial.open("wb") as file:
                file.writelines(marks.tobytes() for marks in self._marks(without_repeats=True))
        except OSError as error:
            logger.warning("%s cannot be written (%s), so `decode` may not notice what was trained on.", path, error)

    def was_heard(self, marks: np.ndarray) -> np.ndarray:
        """(N,) whether the utterances with these marks, or any of their speech, were trained on."""
        return known_among(marks, self._marks())

    @functools.cached_property
    def all_keys(self) -> np.ndarray:
        """Sorted, for those who have to ask often."""
        return in_order(marks["keys"] for marks in self._marks())

    def count_new(self) -> int:
        """How many of the utterances that the run trains on now its weights have not heard before."""
        if not (self.earlier and self.own_marks):
            return self.utterances
        is_new = [np.ones(len(marks), bool) for marks in self.own_marks()]
        for kind in range(3):  # of key; all at once would take thrice the memory
            heard = in_order(marks["keys"][:, kind] for marks in self.earlier._marks())
            for marks, new in zip(self.own_marks(), is_new, strict=True):
                for own_kind in range(3):
                    new[new] = ~among(marks["keys"][:, own_kind][new], heard)
            del heard
        return sum(int(new.sum()) for new in is_new)

    def labels_digest(self) -> str:
        """Of what the run trains on now. Features may differ in their last bits between machines, and do not count."""
        digest = hashlib.sha256()
        for marks in self.own_marks() if self.own_marks else ():
            digest.update(marks["keys"][:, 0].tobytes())
        return digest.hexdigest()[:16]

    @property
    def _record_path(self) -> Path:
        """An export has no copy, as it may be published. One in its run's folder finds the run's."""
        own, above = (folder / Path(self.record).name for folder in (self.folder, self.folder.parent))
        return above if above.is_file() and not own.is_file() else own

    def _marks(self, without_repeats: bool = False) -> Iterator[np.ndarray]:
        if not self.own_marks:
            yield from self._stored_marks()
            return
        if not (self.earlier and self.earlier.record == self.record and self.earlier._record_path.is_file()):
            yield from self.own_marks()
            if self.earlier and without_repeats:
                own = in_order(map(_mixed, self.own_marks()))
                yield from (marks.compress(~among(_mixed(marks), own)) for marks in self.earlier._marks())
                return
        yield from self.earlier._marks() if self.earlier else ()

    def _stored_marks(self) -> Iterator[np.ndarray]:
        if self.record and (path := self._record_path).is_file():
            for offset in range(0, path.stat().st_size, _MARKS_AT_ONCE * MARKS.itemsize):
                yield np.fromfile(path, MARKS, _MARKS_AT_ONCE, offset=offset)
            return
        if not self.is_whole:
            _note_missing(self._record_path)
        keys = self.heard.numpy()
        marks = np.zeros((len(keys) + 1) // 2, MARKS)
        marks["keys"] = np.resize(keys, (len(marks), 2))[:, [0, 1, 1]]
        yield marks

    def was_replaced(self, data: PreparedData) -> bool:
        """Whether a folder of the run now holds another corpus, and not its own with corrections or additions."""
        folders = [corpus["folder"] for corpus in self.corpora]
        if (folder := str(data.manifest_dir.resolve())) not in folders:
            return False
        shared, sizes = self._compare(folders.index(folder), data)
        return 2 * shared < min(sizes)

    def is_corpus(self, number: int, data: PreparedData) -> bool:
        """Whether `data` is that one of `corpora`. A small part of it is not."""
        shared, sizes = self._compare(number, data)
        return 2 * shared >= max(sizes)

    def _compare(self, number: int, data: PreparedData) -> tuple[int, tuple[int, int]]:
        """The utterances in common, and how many each side has. A run may go on with other splits of a folder."""
        counts, corpus = [one.get("sampled", one["utterances"]) for one in self.corpora], self.corpora[number]
        sample = self.heard.numpy()[2 * sum(counts[:number]) :][: 2 * counts[number]].reshape(-1, 2)
        ordered, found, size = np.sort(sample, axis=None), [np.zeros(0, np.int64)], 0
        for marks in marks_of_splits(
            data, [name for name in corpus["splits"] if name in data.splits] or data.train_splits
        ):
            found.append(marks["keys"][among(marks["keys"], ordered)])
            size += len(marks)
        share = among(sample, np.sort(np.concatenate(found))).any(axis=1).sum() / max(1, len(sample))
        return round(share * corpus["utterances"]), (size, corpus["utterances"])


def _mixed(marks: np.ndarray) -> np.ndarray:
    """One number for all of an utterance's marks."""
    words = np.ascontiguousarray(marks).view(np.int64).reshape(len(marks), MARKS.itemsize // 8)
    return words @ np.array([1, 3, 5, 7, 9])


@functools.cache
def _note_missing(path: Path) -> None:
    notice = "There is no %s, so only a sample of what the model was trained on is known. Copy it with the checkpoint."
    logger.warning(notice, path)


def short_digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def find_moved_data(
    old_place: Path, number: int, exp_dir: Path, checkpoint: Checkpoint, usual: Path
) -> PreparedData | None:
    """The run's corpus of this number, which was at `old_place`: near the experiment, or at the `usual` place."""
    record, candidates = TrainingData.in_checkpoint(checkpoint), []
    parents = [exp_dir.resolve(), *exp_dir.resolve().parents][: _LEVELS_SEARCHED + 1]
    tails = [old_place.parts[-depth:] for depth in range(1, _LEVELS_SEARCHED + 1)]
    for folder in dict.fromkeys([*(parent.joinpath(*tail) for parent in parents for tail in tails), usual]):
        with suppress(UserError, OSError):
            candidates.append(PreparedData(CorpusConfig(data_dir=folder)))
    if record and number < len(record.corpora):
        return next((data for data in candidates if record.is_corpus(number, data)), None)
    return None if number else _find_unrecorded(candidates, exp_dir, checkpoint)


def _find_unrecorded(candidates: list[PreparedData], exp_dir: Path, checkpoint: Checkpoint) -> PreparedData | None:
    """By the tokenizer, unless that came with the weights from another corpus; or else by having moved along."""
    for data in () if checkpoint.flags.get("init_from") else candidates:
        with suppress(UserError):
            if data.tokenizer.to_bytes() == checkpoint.tokenizer:
                return data
    old_data, old_exp = (Path(checkpoint.flags.get(name) or "/") for name in ("data_dir", "exp_dir"))
    if old_data.is_absolute() != old_exp.is_absolute():
        return None
    place = (exp_dir / os.path.relpath(old_data, old_exp)).resolve()
    if found := next((data for data in candidates if data.data_dir.resolve() == place), None):
        logger.warning("%s is taken for the run's data by its place alone. If that is wrong, give --data-dir.", place)
    return found
