#!/usr/bin/env python3
"""Our loader against lhotse's reader, on the same Shar shards: shuffled, bucketed batches of fbank features.

lhotse gets the recipe that its manual gives for Shar: shuffled shards, a DynamicBucketingSampler and OnTheFlyFeatures.
Neither side augments, and both run in this one process, with one thread for PyTorch. They take turns, and the best
epoch of each counts. What it costs to prepare those shards, without a tokenizer, is printed too.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from lhotse import CutSet, Fbank, FbankConfig
from lhotse.dataset import DynamicBucketingSampler, K2SpeechRecognitionDataset, OnTheFlyFeatures
from lhotse.dataset.sampling.dynamic_bucketing import estimate_duration_buckets

from icefall_stable.common.console import format_table
from icefall_stable.data.config import BatchConfig, CorpusConfig
from icefall_stable.data.loading.loader import TrainLoader
from icefall_stable.data.preparation.config import PrepareConfig
from icefall_stable.data.preparation.pipeline import prepare
from icefall_stable.data.prepared import PreparedData
from icefall_stable.data.sources.source import SourceConfig, own_corpus
from icefall_stable.features.config import AugmentConfig
from icefall_stable.features.fbank import FBANK, FEATURE_DIM

MAX_DURATION = 200.0


def prepared(source: Path, data_dir: Path) -> PreparedData:
    config = PrepareConfig(
        data_dir, stop_stage=3, perturb_speed=False, held_out_share=0, num_jobs=1, store_features=False
    )
    prepare(own_corpus(source, SourceConfig(), data_dir), config)
    return PreparedData(CorpusConfig(data_dir))


def write_shar(source: Path, folder: Path, per_shard: int) -> None:
    """Its training utterances as FLAC in `folder`/shar."""
    data = prepared(source, folder / "files")
    cuts = CutSet.from_cuts(cut for index in data.train_cuts.indexes for cut in CutSet.from_file(index.manifest))
    (folder / "shar").mkdir()
    cuts.to_shar(folder / "shar", {"recording": "flac"}, shard_size=per_shard, warn_unused_fields=False)


def cost_of_preparing(shar: Path, data_dir: Path) -> str:
    started = time.process_time()
    hours = float(prepared(shar, data_dir).train_cuts.durations().sum()) / 3600
    seconds = time.process_time() - started
    shards, own = (sum(file.stat().st_size for file in one.rglob("*.*")) / 1e6 / hours for one in (shar, data_dir))
    return (
        f"An hour has {shards:.0f} MB of shards. Preparing it takes {seconds / hours:.1f} processor s and {own:.2f} MB."
    )


def our_epoch(data_dir: Path, epoch: int) -> int:
    """The number of frames."""
    batches, augment = BatchConfig(MAX_DURATION, num_workers=0), AugmentConfig(enable_spec_aug=False)
    loader = TrainLoader(PreparedData(CorpusConfig(data_dir)), FBANK, batches, augment, seed=0)
    return sum(int(batch.lengths.sum()) for batch in loader.batches(epoch))


def lhotses_epoch(shar: Path, epoch: int) -> int:
    cuts = CutSet.from_shar(in_dir=shar, shuffle_shards=True, seed=epoch)
    sampler = DynamicBucketingSampler(cuts, max_duration=MAX_DURATION, duration_bins=_bins(shar), shuffle=True)
    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(Fbank(FbankConfig(num_mel_bins=FEATURE_DIM))))
    return sum(int(dataset[batch]["supervisions"]["num_frames"].sum()) for batch in sampler)


@functools.cache
def _bins(shar: Path) -> list[float]:
    """Known beforehand, which saves lhotse a pass over the audio."""
    cuts = CutSet.from_shar({"cuts": sorted(map(str, shar.glob("cuts.*")))})
    return estimate_duration_buckets(cuts, num_buckets=30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="any source of 16 kHz audio files that `prepare` takes")
    parser.add_argument("--per-shard", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        write_shar(args.source, Path(scratch), args.per_shard)
        print(cost_of_preparing(Path(scratch, "shar"), data_dir := Path(scratch, "data")))
        readers: dict[str, Callable[[int], int]] = {
            "icefall_stable": functools.partial(our_epoch, data_dir),
            "lhotse": functools.partial(lhotses_epoch, Path(scratch, "shar")),
        }
        runs: dict[str, list[tuple[float, float, int]]] = {name: [] for name in readers}
        for epoch in range(1, args.epochs + 1):
            for name, read in readers.items():
                clock, processor = time.perf_counter(), time.process_time()
                frames = read(epoch)
                runs[name].append((time.perf_counter() - clock, time.process_time() - processor, frames))
    best = {name: [min(column) for column in zip(*own, strict=True)] for name, own in runs.items()}
    rows = [
        (name, frames, f"{frames / 100 / seconds:.0f}", f"{best['lhotse'][0] / seconds:.2f}", f"{processor:.2f}")
        for name, (seconds, processor, frames) in best.items()
    ]
    print(format_table(["Reader", "Frames", "Times real time", "Against lhotse", "Processor (s)"], rows))


if __name__ == "__main__":
    main()
