#!/usr/bin/env python3
"""Time the real training step, guard included, beside the plain layers and the floor set by its matrix products."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.support.step_benchmark import BenchmarkConfig, Timing, guard_costs, run_benchmark
from icefall_stable.cli.flags import add_flags, config_from_flags
from icefall_stable.cli.main import Parser, report_errors
from icefall_stable.common.console import format_table, track
from icefall_stable.common.files import write_json

HEADER = ["Model", "Layers", "Step (s)", "With a new shape (s)", "Product GFLOP/s", "Times the floor"]
HEADER += ["Audio s per s", "Peak memory (GB)"]


def step_table(timings: Sequence[Timing]) -> str:
    rows = [
        (
            timing.model_size,
            timing.layers,
            f"{timing.step_seconds:.3f}",
            f"{timing.first_seconds:.3f}".replace("nan", ""),
            f"{timing.product_gflops:.0f}",
            f"{timing.times_floor:.2f}".replace("nan", ""),
            f"{timing.audio_per_second:.0f}",
            f"{timing.peak_bytes / 1e9:.2f}",
        )
        for timing in timings
    ]
    return format_table(HEADER, rows)


def guard_table(config: BenchmarkConfig) -> str:
    rows = []
    for size in config.sizes:
        costs = guard_costs(config, size)
        low, median, high = statistics.quantiles(costs)
        rows.append((size, len(costs), f"{median:.1%}", f"{low:.1%} to {high:.1%}"))
    return format_table(["Model", "Pairs of steps", "Median cost of the guard", "Quartiles"], rows)


def main() -> None:
    parser = Parser(description=__doc__)
    add_flags(parser, BenchmarkConfig)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the steps' timings to this file")
    args = parser.parse_args()
    config = config_from_flags(BenchmarkConfig, args)
    timings = [] if config.guard_cost else list(track(run_benchmark(config), "Versions timed"))
    table = guard_table(config) if config.guard_cost else step_table(timings)
    threads = config.threads or torch.get_num_threads()
    device = torch.cuda.get_device_name() if config.device == "cuda" else f"CPU, {threads} threads"
    print(f"torch {torch.__version__}, {device}, {config.precision}\n\n{table}")
    if args.json:
        rows = [
            asdict(one) | {"times_floor": one.times_floor, "audio_per_second": one.audio_per_second} for one in timings
        ]
        write_json(
            args.json, {"torch": torch.__version__, "device": device, "precision": config.precision, "steps": rows}
        )


if __name__ == "__main__":
    sys.exit(report_errors(main))
