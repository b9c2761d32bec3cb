#!/usr/bin/env python3
"""What preparing a corpus in shards and starting to train on it cost, as the corpus grows.

The utterances are synthetic and very short, so this measures all but the decoding of real audio. Each command runs in a
process of its own. A start lasts until a tiny model has trained a step, saved it and ended. The resumed ones go on in
the middle of the epoch. Memory is the largest that any one process had, PyTorch and the model included.

With --repeat-from, only that many utterances are prepared, and the manifest lists them again and again under new ids.
That measures the starts of a large corpus in a tenth of the time.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.loader import PEAK_MEMORY
from benchmarks.support.synthetic_shards import write_shards
from icefall_stable.checkpoint.typed import Checkpoint
from icefall_stable.common.console import format_table
from icefall_stable.data.index import CutIndex
from icefall_stable.data.manifests.manifest import read_lines

TRAINING = "--model-size tiny --max-duration 60 --num-workers 1 --num-epochs 3 --device cpu --tensorboard false"


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:.0f} MB"


def measure(*arguments: object) -> Cost:
    command = [sys.executable, "-c", PEAK_MEMORY, sys.executable, "-m", "icefall_stable", *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Cost(
        time.perf_counter() - started, int(done.stdout.split()[-1]) / (1e6 if sys.platform == "darwin" else 1e3)
    )


def repeat_manifest(manifest: Path, times: int) -> None:
    lines = b"".join(read_lines(manifest))
    with gzip.open(manifest, "wb", compresslevel=1) as file:
        file.writelines(lines.replace(b'"id": "u', b'"id": "r%du' % number) for number in range(times))
    CutIndex(manifest)  # as `prepare` would have made it


def measure_starts(data: Path, folder: Path) -> dict[str, object]:
    def start(exp: str, steps: int, *flags: object) -> Cost:
        places = "--data-dir", data, "--exp-dir", folder / exp
        return measure("train", *places, *TRAINING.split(), "--max-steps", steps, *flags)

    figures: dict[str, object] = {"First start": start("exp", 1)}
    figures["Checkpoint, bytes"] = f"{(path := folder / 'exp' / 'checkpoint-1.pt').stat().st_size:,}"
    checkpoint = Checkpoint.read(path)
    checkpoint.position = checkpoint.position | {"batch": checkpoint.batches_per_epoch // 2}
    checkpoint.write(path)
    figures["Resumed"] = start("exp", 2)
    figures["Resumed on two ranks"] = start("exp", 3, "--world-size", 2)
    (excluded := folder / "excluded.txt").write_text("".join(f"u{number}\n" for number in range(0, 1000, 10)))
    figures["Resumed with new exclusions"] = start("exp", 4, "--world-size", 1, "--exclude", excluded)
    figures["A new run from that model"] = start("new", 1, "--init-from", folder / "exp" / "checkpoint-4.pt")
    return figures


def measure_size(folder: Path, utterances: int, prepared: int, jobs: list[str]) -> dict[str, object]:
    shards, data = folder / "shards", folder / "data"
    write_shards(shards, prepared)
    held_out = ["--held-out-share", min(0.05, 200 / prepared)]  # a run scores its dev set as it ends
    preparing = measure("prepare", shards, "--data-dir", data, "--vocab-size", 100, *held_out, *jobs)
    if prepared < utterances:
        manifest = data / "fbank" / "corpus_cuts_train.jsonl.gz"
        repeat_manifest(manifest, -(-utterances // len(CutIndex(manifest))))
    return {
        "Prepared": f"{prepared:,}",
        "prepare": preparing,
        "prepare, µs each": f"{1e6 * preparing.seconds / prepared:.0f}",
        "The prepared folder, MB": f"{sum(file.stat().st_size for file in data.rglob('*')) / 1e6:.0f}",
    } | measure_starts(data, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, nargs="+", default=[1500, 1_000_000, 10_000_000])
    parser.add_argument("--repeat-from", type=int, help="prepare at most this many")
    parser.add_argument("--num-jobs", help="prepare's (default: one for each core)")
    parser.add_argument(
        "--work-dir", type=Path, help="for about 600 bytes an utterance (default: the temporary folder)"
    )
    args = parser.parse_args()
    jobs, columns = ["--num-jobs", args.num_jobs] if args.num_jobs else [], []
    for utterances in args.utterances:
        with tempfile.TemporaryDirectory(dir=args.work_dir) as folder:
            prepared = min(utterances, args.repeat_from or utterances)
            columns.append(measure_size(Path(folder).absolute(), utterances, prepared, jobs))
        print(*columns[-1].values(), sep=" | ", file=sys.stderr)
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    print(format_table(["Utterances", *(f"{count:,}" for count in args.utterances)], rows))


if __name__ == "__main__":
    main()
