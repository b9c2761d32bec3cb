"""Timing the real training step, guard included, against the time that its matrix products alone would need."""

import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch

from benchmarks.support.random_step import VARIED_BATCHES, BatchShape, RandomStep
from icefall_stable.errors import UserError
from icefall_stable.model.conformer.layers import Dropout
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.speed import compile_layers, tune_process
from icefall_stable.options import Options, option
from icefall_stable.training.step.objective import AUTOCAST_TYPES

_FRAMES_PER_SECOND = 100
_PRODUCT_SIZE = 2048
_WARM_UP_STEPS = 2
_MIN_STEPS = 3


@dataclass(frozen=True)
class Workload:
    vocab_size: int
    utterances: int
    frames: int
    tokens: int
    # Three times the forward pass of icefall's Conformer, so that arithmetic which we save counts for us.
    gflop: float = math.nan
    preset: str | None = None  # where it is not the workload's name
    causal: bool = False


WORKLOADS = {
    "tiny": Workload(100, 2, 100, 5, 0.484),
    "small": Workload(100, 10, 300, 10, 15.5),
    "stateless5-M": Workload(500, 4, 1280, 68, 283.0),
    "stateless5-M-300s": Workload(500, 21, 1400, 74, 1650.0, preset="stateless5-M"),
    "stateless5-M-1000s": Workload(500, 71, 1400, 74, 5560.0, preset="stateless5-M"),
    "zipformer-M-1000s": Workload(500, 71, 1400, 74, preset="zipformer-M"),
    "zipformer-M-causal-1000s": Workload(500, 71, 1400, 74, preset="zipformer-M", causal=True),
    "pretrained-300s": Workload(8193, 21, 1400, 74),
}
_USUAL_WORKLOADS = {"cpu": ["small", "stateless5-M"], "cuda": ["stateless5-M-1000s", "zipformer-M-1000s"]}


@dataclass(frozen=True)
class BenchmarkConfig(Options):
    """Benchmark."""

    model_size: str | None = option(None, "time only this model", choices=tuple(WORKLOADS))
    pretrained: str | None = option(None, "also time this published model; it gets Parakeet v3's 8,193 tokens")
    device: str = option("cpu", "where to run", choices=("cpu", "cuda"))
    precision: str = option("fp32", "type of the model's arithmetic", choices=("fp32", *AUTOCAST_TYPES))
    plain: bool = option(True, "also time the plain layers")
    compile: bool = option(False, "also time the plain layers under torch.compile")
    real_lengths: bool | None = option(None, "vary the batches' shapes, as a corpus does (default: on a GPU)")
    guard_cost: bool = option(False, "instead, alternate steps with and without the guard")
    threads: int | None = option(None, "CPU threads (default: torch's choice)", minimum=1)
    seconds: float = option(8.0, "how long to time each version, in at least three steps", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.device == "cuda" and not torch.cuda.is_available():
            raise UserError("--device cuda: torch finds no GPU. Use --device cpu.")
        if self.model_size == "pretrained-300s" and not self.pretrained:
            raise UserError("--model-size pretrained-300s needs a model. Give one with --pretrained.")

    @property
    def varies(self) -> bool:
        """One shape would hide cuDNN's and cuBLAS's planning for each new one."""
        return self.device == "cuda" if self.real_lengths is None else self.real_lengths

    @property
    def sizes(self) -> list[str]:
        usual = _USUAL_WORKLOADS[self.device] + ["pretrained-300s"] * bool(self.pretrained)
        return [self.model_size] if self.model_size else usual


@dataclass(frozen=True)
class Timing:
    model_size: str
    layers: str  # default, plain or compiled
    step_seconds: float  # the median, as is the next; with real lengths, the mean
    first_seconds: float  # with real lengths, the mean for a shape that has not been seen; else NaN
    product_gflops: float
    peak_bytes: int  # of the process, or of tensors on a GPU

    @property
    def times_floor(self) -> float:
        return self.step_seconds * self.product_gflops / WORKLOADS[self.model_size].gflop

    @property
    def audio_per_second(self) -> float:
        load = WORKLOADS[self.model_size]
        return load.utterances * load.frames / _FRAMES_PER_SECOND / self.step_seconds


def run_benchmark(config: BenchmarkConfig) -> Iterator[Timing]:
    """On the CPU, each version runs in a process of its own, so that its peak memory is its own."""
    for size in config.sizes:
        for layers in ["default", *["plain"] * config.plain, *["compiled"] * config.compile]:
            if config.device == "cuda":
                yield time_step(config, size, layers)
                continue
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                yield process.submit(time_step, config, size, layers).result()


@contextmanager
def _only_torch() -> Iterator[None]:
    """The plain layers, with torch's dropout masks in place of the native ones that a replay needs."""
    with plain_layers(), patch.object(Dropout, "forward", torch.nn.Dropout.forward):
        yield


def time_step(config: BenchmarkConfig, size: str, layers: str) -> Timing:
    if config.threads:
        torch.set_num_threads(config.threads)
    device = torch.device(config.device)
    with tune_process(), nullcontext() if layers == "default" else _only_torch():
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        step = make_step(size, device, config.precision, layers == "compiled", True, config.varies, config.pretrained)
        warming = [_timed(step, device) for _ in range(VARIED_BATCHES if config.varies else _WARM_UP_STEPS)]
        steps: list[float] = []
        products: list[float] = []
        end = time.perf_counter() + config.seconds
        while len(steps) < _MIN_STEPS or time.perf_counter() < end or (config.varies and len(steps) % VARIED_BATCHES):
            steps.append(_timed(step, device))
            if sum(products) < sum(steps) / 5:  # between the steps, so that both meet the same load on the machine
                products.append(_time_product(device, AUTOCAST_TYPES.get(config.precision, torch.float32)))
    gflops = 2 * _PRODUCT_SIZE**3 / 1e9 / statistics.median(products)
    typical = statistics.mean(steps) if config.varies else statistics.median(steps)
    first = statistics.mean(warming[_WARM_UP_STEPS:]) if config.varies else math.nan
    return Timing(size, layers, typical, first, gflops, _peak_bytes(device))


def guard_costs(config: BenchmarkConfig, size: str) -> list[float]:
    """For each pair of neighbouring steps, the share by which the guarded one is slower."""
    if config.threads:
        torch.set_num_threads(config.threads)
    device = torch.device(config.device)
    with tune_process():
        steps = {guard: make_step(size, device, config.precision, guard=guard) for guard in (True, False)}
        for step in [*steps.values()] * _WARM_UP_STEPS:
            step()
        costs: list[float] = []
        end = time.perf_counter() + config.seconds
        while len(costs) < _MIN_STEPS or time.perf_counter() < end:
            seconds = {guard: _timed(steps[guard], device) for guard in sorted(steps, reverse=len(costs) % 2 == 0)}
            costs.append(seconds[True] / seconds[False] - 1)
    return costs


def make_step(
    size: str,
    device: torch.device,
    precision: str = "fp32",
    compiled: bool = False,
    guard: bool = True,
    varies: bool = False,
    pretrained: str | None = None,
) -> Callable[[], None]:
    """A function that trains one step on one random batch, after the warm-up, when every loss counts."""
    load = WORKLOADS[size]
    shape = BatchShape(load.vocab_size, load.utterances, load.frames / _FRAMES_PER_SECOND, load.tokens, varies)
    model = {"pretrained": pretrained} if size.startswith("pretrained") else {"model_size": load.preset or size}
    flags = {**model, "precision": precision, "guard": guard} | ({"causal": True} if load.causal else {})
    step = RandomStep(flags, shape, device)
    if compiled:
        compile_layers(step.model)
    return step


def _timed(action: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    action()
    wait()
    return time.perf_counter() - start


def _time_product(device: torch.device, dtype: torch.dtype) -> float:
    """On the CPU the floor is always float32's: most processors only emulate the 16-bit types."""
    on_gpu = device.type == "cuda"
    a, b, out = torch.rand(3, _PRODUCT_SIZE, _PRODUCT_SIZE, device=device, dtype=dtype if on_gpu else torch.float32)
    repeats = 50 if on_gpu else 1  # one product on a GPU is too short to time
    return _timed(lambda: [torch.mm(a, b, out=out) for _ in range(repeats)], device) / repeats


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
