"""Batches for training and evaluation. A cut that cannot be loaded is named in its batch and never raises."""

import functools
import json
import logging
import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from icefall_stable.data.augment import NOISE_PROBABILITY, NOISE_SNR_DB, change_voice, mix_noise, spec_augment
from icefall_stable.data.batch import Batch, Rejected
from icefall_stable.data.config import DataConfig
from icefall_stable.data.cuts import cut_text, describe_failure, load_features
from icefall_stable.data.prepared import CutList, PreparedData
from icefall_stable.data.sampling import plan_batches, plan_sorted_batches
from icefall_stable.data.workers import parallel_map
from icefall_stable.errors import UserError
from icefall_stable.features.fbank import FBANK, Fbank
from icefall_stable.features.front_end import FrontEnd

logger = logging.getLogger(__name__)

_IDS_SHOWN = 5
_FEWEST_BATCHES_FOR_WORKERS = 16  # a short evaluation ends before workers would have started
_ORDER, _AUGMENTATION = 0, 1  # separate random streams

# Ids, texts, features and rejected cuts. Workers send arrays, since tensors would need shared memory.
Loaded = tuple[list[str], list[str], list[np.ndarray], list[Rejected]]


@dataclass(frozen=True)
class CutGroup:
    """Cuts that training leaves out, or treats specially. `description` completes "3 cuts are ..."."""

    kind: str  # too-short, too-long, trains-alone or drop-last
    description: str
    count: int
    first_ids: list[str]

    def __str__(self) -> str:
        ids = f": {', '.join(self.first_ids)}{', ...' if self.count > len(self.first_ids) else ''}"
        subject = "1 cut is" if self.count == 1 else f"{self.count} cuts are"
        return f"{subject} {self.description}{ids if self.first_ids else ''}"


class TrainLoader:
    """A rank's batches. Each depends only on the seed, the epoch, its index, the rank and the world size."""

    def __init__(
        self,
        data: PreparedData,
        config: DataConfig,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        front_end: FrontEnd = FBANK,
    ) -> None:
        self._config, self._seed, self._rank, self._world_size = config, seed % 2**64, rank, world_size
        self._cuts, self._noise, self._front_end = data.train_cuts, data.noise_cuts, front_end
        durations = self._cuts.durations()
        wanted = data.within_limits(durations)
        if not wanted.any():
            raise UserError(
                f"None of the {len(durations)} training cuts in {data.manifest_dir} is left to train on. "
                "Check the manifests, --min-utterance-duration and --max-utterance-duration."
            )
        num_buckets = config.num_buckets if config.bucketing_sampler else None
        self._plan = plan_batches(durations, wanted, config.batch_seconds, num_buckets)
        self._longest = np.maximum.reduceat(durations[self._plan.cuts], self._plan.batch_edges[:-1])
        self._candidates = len(self._plan)
        self.num_batches = math.ceil(len(self._plan) / world_size)
        self.excluded = self._find_excluded(durations, wanted)
        if config.drop_last:
            self._drop_last()

    def batches(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """The epoch's batches from number `start` on."""
        plan, order = self._plan, np.arange(self._candidates)
        if self._config.shuffle:
            generator = np.random.default_rng([_ORDER, epoch, self._seed])
            plan, order = plan.shuffled(generator), generator.permutation(order)
        slots = range(start * self._world_size + self._rank, self.num_batches * self._world_size, self._world_size)
        tasks = ((plan.batch(order[slot]) if slot < len(order) else [], epoch, slot) for slot in slots)
        yield from _as_batches(parallel_map(self._load, tasks, self._config.num_workers), self._front_end)

    def largest_batches(self) -> list[Batch]:
        """The batches that need the most memory: with the longest cut, the most frames, and the most cuts."""
        sizes = np.diff(self._plan.batch_edges)
        chosen = {int(np.argmax(measure)) for measure in (self._longest, self._longest * sizes, sizes)}
        return [
            Batch.from_features(
                *_load_cuts(self._cuts, self._plan.batch(index), self._config, self._front_end), self._front_end
            )
            for index in sorted(chosen)
        ]

    def _load(self, task: tuple[list[int], int, int]) -> Loaded:
        numbers, epoch, slot = task
        generator = np.random.default_rng([_AUGMENTATION, epoch, slot, self._seed])
        ids, texts, features, rejected = _load_cuts(self._cuts, numbers, self._config, self._front_end)
        if 0 <= (epoch - 1) * self.num_batches + slot // self._world_size < self._config.clean_steps:
            return ids, texts, features, rejected
        return ids, texts, [self._augment(matrix, generator) for matrix in features], rejected

    def _augment(self, features: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        # Augmentation works on log-mel energies. A mask could hide a NaN from the trainer's guard, or spread it.
        if not isinstance(self._front_end, Fbank) or not len(features) or not np.isfinite(features).all():
            return features
        features = change_voice(features, self._config, generator)
        if self._noise and generator.random() < NOISE_PROBABILITY:
            noise = _draw_noise(self._noise, len(features), generator)
            if noise is not None:
                features = mix_noise(features, noise, generator.uniform(*NOISE_SNR_DB))
        return spec_augment(features, self._config, generator) if self._config.enable_spec_aug else features

    def _find_excluded(self, durations: np.ndarray, wanted: np.ndarray) -> list[CutGroup]:
        config = self._config
        short = durations < np.float32(config.min_utterance_duration)
        groups = [
            ("too-short", f"shorter than {config.min_utterance_duration} s and left out", short),
            ("too-long", f"longer than {config.max_utterance_duration} s and left out", ~wanted & ~short),
            (
                "trains-alone",
                f"longer than --max-duration {config.batch_seconds:g} and batched alone",
                wanted & (durations > np.float32(config.batch_seconds)),
            ),
        ]
        return [
            CutGroup(kind, text, int(members.sum()), self._first_ids(members))
            for kind, text, members in groups
            if members.any()
        ]

    def _first_ids(self, members: np.ndarray) -> list[str]:
        return [_cut_id(self._cuts, number) for number in np.flatnonzero(members)[:_IDS_SHOWN]]

    def _drop_last(self) -> None:
        full = len(self._plan) - (not self._plan.last_is_full)
        if full < self._world_size:
            logger.warning("--drop-last would leave no batch, so every cut is kept.")
            return
        self._candidates, self.num_batches = full, full // self._world_size
        count = len(self._plan.cuts) - int(self._plan.batch_edges[full])
        spare = full % self._world_size
        if count or spare:
            others = f", with {spare} more batch(es) that not all ranks would get" if spare else ""
            self.excluded.append(CutGroup("drop-last", f"left out of each epoch by --drop-last{others}", count, []))


def eval_batches(
    data: PreparedData,
    split: str,
    config: DataConfig,
    *,
    rank: int = 0,
    world_size: int = 1,
    front_end: FrontEnd = FBANK,
) -> Generator[Batch, None, None]:
    """This rank's share of a split. Over all ranks every cut comes once, with no filter and no augmentation."""
    cuts = data.cuts(split)
    batches = plan_sorted_batches(cuts.durations(), config.batch_seconds)[rank::world_size]
    num_workers = config.num_workers if len(batches) >= _FEWEST_BATCHES_FOR_WORKERS else 0
    load = functools.partial(_load_cuts, cuts, config=config, front_end=front_end)
    yield from _as_batches(parallel_map(load, batches, num_workers), front_end)


def _as_batches(loaded: Generator[Loaded, None, None], front_end: FrontEnd) -> Iterable[Batch]:
    try:
        for parts in loaded:
            yield Batch.from_features(*parts, front_end)
    finally:
        loaded.close()


def _load_cuts(cuts: CutList, numbers: Sequence[int], config: DataConfig, front_end: FrontEnd) -> Loaded:
    ids, texts, features, rejected = [], [], [], []
    for number in numbers:
        index, line = cuts.place(number)
        text = ""
        try:
            cut = json.loads(index.line(line))
            cut_id, text = str(cut["id"]), cut_text(cut)
            features.append(load_features(cut, index.manifest.parent, config.features_from_audio, front_end))
        except Exception as error:  # manifests, archives and codecs fail in too many ways to list
            rejected.append(Rejected(_cut_id(cuts, number), "unreadable", describe_failure(error), text))
        else:
            ids.append(cut_id)
            texts.append(text)
    return ids, texts, features, rejected


def _draw_noise(cuts: CutList, frames: int, generator: np.random.Generator) -> np.ndarray | None:
    """(frames, 80) from random noise cuts laid end to end, or None if one of them is faulty."""
    pieces: list[np.ndarray] = []
    while (spare := sum(map(len, pieces)) - frames) < 0:
        number = int(generator.integers(len(cuts)))
        index, line = cuts.place(number)
        try:
            pieces.append(load_features(json.loads(index.line(line)), index.manifest.parent))
            if not len(pieces[-1]) or not np.isfinite(pieces[-1]).all():
                raise ValueError("its features are empty or not finite")
        except Exception as error:
            logger.warning("Noise cut %s is not mixed in: %s", _cut_id(cuts, number), describe_failure(error))
            return None
    first = generator.integers(spare + 1)
    return np.concatenate(pieces)[first : first + frames]


def _cut_id(cuts: CutList, number: int) -> str:
    index, line = cuts.place(number)
    try:
        return str(json.loads(index.line(line))["id"])
    except Exception:
        return f"{index.manifest.name}:{line + 1}"
