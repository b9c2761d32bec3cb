"""Batches for training and evaluation. A cut that cannot be loaded is named in its batch and never raises."""

import functools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from icefall_stable.common.transfer import sent_ahead
from icefall_stable.common.workers import parallel_map
from icefall_stable.data.config import BatchConfig
from icefall_stable.data.loading.batch import Batch, Rejected, Row
from icefall_stable.data.loading.buffer import Fetched, fetch_ahead
from icefall_stable.data.loading.on_device import UNCHANGED, AudioRow, batches_on_device
from icefall_stable.data.loading.sampling import plan_sorted_batches
from icefall_stable.data.loading.schedule import Leg, Schedule, Turn
from icefall_stable.data.loading.waiting import WaitWatch
from icefall_stable.data.manifests.cuts import cut_text, describe_failure, load_audio, load_features
from icefall_stable.data.prepared import CutList, PreparedData
from icefall_stable.errors import UserError
from icefall_stable.features.augment import Augmenter, Effect
from icefall_stable.features.config import AugmentConfig
from icefall_stable.features.front_end import BatchedFrontEnd, FrontEnd
from icefall_stable.features.resampling import change_speed
from icefall_stable.features.sound import Sound

logger = logging.getLogger(__name__)

_FEWEST_BATCHES_FOR_WORKERS = 16  # a short evaluation ends before workers would have started
_AUGMENTATION, _SPEED = 1, 3  # random streams apart from the schedule's
_CUTS_TRIED_FOR_AUDIO = 5
_SORTED_SECONDS = 3600  # of a split in shards, at a time

Loaded = tuple[list[Row], list[Rejected]]


class _Task(NamedTuple):
    corpus: int
    numbers: list[int]
    epoch: int
    slot: int
    fetched: list[Fetched] | None = None


class TrainLoader:
    """A rank's batches. Each depends only on the seed, the epoch, its index, the rank and the world size."""

    def __init__(
        self,
        data: PreparedData,
        front_end: FrontEnd,
        batches: BatchConfig,
        augment: AugmentConfig,
        *,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        device: torch.device | None = None,
    ) -> None:
        self._device = device or torch.device("cpu")  # a GPU computes the features if it can, or gets them early
        self._waits = WaitWatch(batches.num_workers)
        self._front_end, self._batches, self._augment = front_end, batches, augment
        self._seed, self._rank, self._world_size = seed % 2**64, rank, world_size
        self._noise = _open_noise(data, front_end, augment.enable_musan)
        self._schedule = Schedule(data, batches.max_duration, self._seed, world_size)
        self._from_audio = data.config.on_the_fly_feats
        self.num_batches, self.excluded = self._schedule.steps, self._schedule.excluded
        reads_audio = augment.reverb_probability or augment.narrowband_probability or not front_end.is_stored
        self._earlier_legs: dict[int, list[Leg]] = {}
        self._fetched: list[CutList | None] = []  # for each corpus, its cuts if their audio is read from shards
        for corpus, share in zip(self._schedule.corpora, self._schedule.shares, strict=True):
            folder, needs_audio = corpus.data.data_dir, reads_audio or not corpus.data.has_features
            self._fetched.append(corpus.cuts if needs_audio or data.config.on_the_fly_feats else None)
            if needs_audio and (failure := _audio_failure(corpus.cuts)):
                raise UserError(
                    f"This run reads the audio, and that of {folder} is missing or "
                    f"changed ({failure}). Put the recordings back, or prepare them again from where they are now."
                )
            if data.config.add_data and rank == 0:
                logger.info("%s gives %d batches an epoch, of its %d.", folder, share, corpus.batches_per_pass)

    def follow(self, epoch: int, earlier: Sequence[Sequence[int]]) -> None:
        """This epoch began with other numbers of ranks: `earlier` has each of them, and the slot where it ended."""
        starts, sizes = [0, *(slot for _, slot in earlier)], [*(size for size, _ in earlier), self._world_size]
        self._earlier_legs = {epoch: list(map(Leg, starts, sizes))}

    def batches(self, epoch: int, start: int = 0, watched: bool = True) -> Generator[Batch, None, None]:
        """The epoch's batches from number `start` on. If `watched`, the log says how long it waited for them."""
        legs = self._earlier_legs.get(epoch, [Leg(0, self._world_size)])
        with closing(fetch_ahead(self._schedule.turns(epoch, legs, self._rank, start), self._fetched)) as turns:
            tasks = (_Task(turn.corpus, turn.numbers, epoch, turn.slot, fetched) for turn, fetched in turns)
            yield from self._waits.watched(self._batches_of(tasks), epoch) if watched else self._batches_of(tasks)

    def largest_batches(self) -> list[Batch]:
        """The batches that need the most memory: with the longest cut, the most frames, and the most cuts."""
        batches = []
        for corpus in self._schedule.corpora:
            sizes = np.diff(corpus.plan.batch_edges)
            for index in sorted({int(np.argmax(size)) for size in (corpus.longest, corpus.longest * sizes, sizes)}):
                slowest = functools.partial(_speed_effects, min(corpus.data.speeds))
                loaded = _read_cuts(
                    self._front_end, self._from_audio, corpus.cuts, corpus.plan.batch(index), None, slowest
                )
                batches.append(Batch.of(*loaded, self._front_end))
        return batches

    def _batches_of(self, tasks: Iterable[_Task]) -> Iterator[Batch]:
        front_end, config = self._front_end, self._batches
        if self._device.type == "cuda" and isinstance(front_end, BatchedFrontEnd) and not front_end.stays_on_host:
            with closing(parallel_map(self._load_audio, tasks, config.num_workers, config.worker_timeout)) as loaded:
                yield from batches_on_device(loaded, front_end, self._device)
        else:
            batches = _load_batches(self._load, tasks, front_end, config)
            yield from sent_ahead(batches, lambda batch: batch.features, self._device)

    def _load(self, task: _Task) -> Loaded:
        (rows, rejected), augmenter = self._read_task(task, self._front_end)
        change = augmenter.change_features if augmenter else lambda features: features
        return [Row(row.cut_id, row.text, change(row.features)) for row in rows], rejected

    def _load_audio(self, task: _Task) -> tuple[list[AudioRow], list[Rejected]]:
        (rows, rejected), augmenter = self._read_task(task, UNCHANGED)
        return [AudioRow.of(row, augmenter) for row in rows], rejected

    def _read_task(self, task: _Task, front_end: FrontEnd) -> tuple[Loaded, Augmenter | None]:
        """The rows with their audio augmented, and what augments their features, unless the step is a clean one."""
        corpus = self._schedule.corpora[task.corpus]
        # One speed for the whole batch, which mixed speeds would leave with more padding.
        speed = float(np.random.default_rng([_SPEED, task.epoch, task.slot, self._seed]).choice(corpus.data.speeds))
        read = functools.partial(_read_cuts, front_end, self._from_audio, corpus.cuts, task.numbers, task.fetched)
        if 0 <= (task.epoch - 1) * self.num_batches + task.slot // self._world_size < self._augment.clean_steps:
            return read(lambda: _speed_effects(speed)), None
        generator = np.random.default_rng([_AUGMENTATION, task.epoch, task.slot, self._seed])
        noise = functools.partial(_draw_noise, self._noise, self._front_end, generator) if self._noise else None
        augmenter = Augmenter(self._front_end, self._augment, generator, noise)
        return read(lambda: _speed_effects(speed) + augmenter.audio_effects()), augmenter


def eval_batches(
    data: PreparedData, split: str, front_end: FrontEnd, config: BatchConfig, *, rank: int = 0, world_size: int = 1
) -> Iterator[Batch]:
    """This rank's share of a split. Over all ranks every cut comes once, with no filter and no augmentation."""
    cuts = data.cuts(split)
    fetches = cuts.is_sharded and (data.config.on_the_fly_feats or not (data.has_features and front_end.is_stored))
    batches = _eval_plan(cuts.durations(), config.max_duration, fetches)[rank::world_size]
    config = config if len(batches) >= _FEWEST_BATCHES_FOR_WORKERS else replace(config, num_workers=0)
    due = np.array([number for batch in batches for number in batch], int) if fetches else None
    turns = (Turn(slot, 0, numbers, None if slot else due) for slot, numbers in enumerate(batches))
    read = functools.partial(_read_turn, functools.partial(_read_cuts, front_end, data.config.on_the_fly_feats, cuts))

    def load() -> Iterator[Batch]:
        with closing(fetch_ahead(turns, [cuts])) as fetched:
            yield from _load_batches(read, fetched, front_end, config)

    return load()


def _eval_plan(durations: np.ndarray, max_duration: float, from_shards: bool) -> list[list[int]]:
    stretches = durations.cumsum(dtype=float) // _SORTED_SECONDS * from_shards
    parts = np.split(np.arange(len(durations)), np.flatnonzero(np.diff(stretches)) + 1)
    return [part[batch].tolist() for part in parts for batch in plan_sorted_batches(durations[part], max_duration)]


def _read_turn(read: Callable[..., Loaded], task: tuple[Turn, list[Fetched] | None]) -> Loaded:
    return read(task[0].numbers, task[1])


def _speed_effects(speed: float) -> list[Effect]:
    return [] if speed == 1 else [functools.partial(change_speed, factor=speed)]


def _load_batches(
    load: Callable[[Any], Loaded], tasks: Iterable[Any], front_end: FrontEnd, config: BatchConfig
) -> Iterator[Batch]:
    with closing(parallel_map(load, tasks, config.num_workers, config.worker_timeout)) as loaded:
        yield from (Batch.of(rows, rejected, front_end) for rows, rejected in loaded)


def _read_cuts(
    front_end: FrontEnd,
    from_audio: bool,
    cuts: CutList,
    numbers: Sequence[int],
    fetched: Sequence[Fetched] | None,
    draw_effects: Callable[[], list[Effect]] = list,
) -> Loaded:
    rows, rejected = [], []
    for number, (line, audio, failure) in zip(numbers, fetched or [Fetched()] * len(numbers), strict=True):
        text = ""
        try:
            cut, folder = cuts.read(number, line)
            cut_id, text, effects = str(cut["id"]), cut_text(cut), draw_effects()
            if failure:
                rejected.append(Rejected(cut_id, "unreadable", failure, text))
                continue
            if effects or not front_end.is_stored:
                sound = Sound(functools.reduce(lambda x, effect: effect(x), effects, load_audio(cut, folder, audio)))
            else:
                sound = Sound(fbank=load_features(cut, folder, from_audio, audio))
            rows.append(Row(cut_id, text, sound.features(front_end), sound))
        except Exception as error:  # manifests, archives and codecs fail in too many ways to list
            rejected.append(Rejected(cuts.cut_id(number), "unreadable", describe_failure(error), text))
    return rows, rejected


def _audio_failure(cuts: CutList) -> str | None:
    """Why no audio can be read, if that is so for a few cuts that are spread evenly."""
    failure = None
    for number in range(0, len(cuts), len(cuts) // _CUTS_TRIED_FOR_AUDIO + 1):
        try:
            load_audio(*cuts.read(number))
            return None
        except Exception as error:
            failure = describe_failure(error)
    return failure


def _open_noise(data: PreparedData, front_end: FrontEnd, wanted: bool | None) -> CutList | None:
    cuts = data.noise_cuts(wanted)
    if not cuts or front_end.is_stored or not (failure := _audio_failure(cuts)):
        return cuts
    problem = f"This model needs the audio of the noise in {data.data_dir}, which is missing or changed ({failure})"
    if wanted:
        raise UserError(f"{problem}. Put it back, or train with --enable-musan false.")
    logger.warning("%s, so no noise is mixed in.", problem)
    return None


def _draw_noise(cuts: CutList, front_end: FrontEnd, generator: np.random.Generator, length: int) -> np.ndarray | None:
    """So many samples, or frames for stored features, of random noise cuts laid end to end. None if one is faulty."""
    load = load_features if front_end.is_stored else load_audio
    pieces: list[np.ndarray] = []
    while (spare := sum(map(len, pieces)) - length) < 0:
        number = int(generator.integers(len(cuts)))
        try:
            pieces.append(load(*cuts.read(number)))
            if not len(pieces[-1]) or not np.isfinite(pieces[-1]).all():
                raise ValueError("it is empty or not finite")
        except Exception as error:
            logger.warning("Noise cut %s is not mixed in: %s", cuts.cut_id(number), describe_failure(error))
            return None
    first = generator.integers(spare + 1)
    return np.concatenate(pieces)[first : first + length]
