#!/usr/bin/env python3
"""Time a Zipformer encoder's training step (forward, backward, ScaledAdam) on one thread, beside its floor.

The floor is a replay, between the steps, of the plain layers' matrix products and convolutions in torch's own kernels.
Times are processor time. Each version runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from icefall_stable.cli.flags import parse_bool
from icefall_stable.cli.main import Parser, report_errors
from icefall_stable.common.console import format_table
from icefall_stable.model.encoder import Encoder, Progress
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.speed import tune_process
from icefall_stable.model.zipformer.family import ZipformerOptions
from icefall_stable.optim import ScaledAdam
from icefall_stable.training.step.passes import seed_everything

aten = torch.ops.aten
KINDS = dict.fromkeys((aten.mm, aten.addmm, aten.bmm), "products")
KINDS |= dict.fromkeys((aten.convolution, aten.convolution_backward), "convolutions")
HEADER = ["Layers", "Forward", "Backward", "ScaledAdam", "Step (s)", "Products", "Convolutions", "Times the floor"]
BATCH_COUNT = 20_000


class Floor(TorchDispatchMode):
    """Records operators with their shapes. Operands that are transposed stay so, and images are channels first."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, list[Any]]] = []

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kind := KINDS.get(func.overloadpacket):
            layout = torch.preserve_format if kind == "products" else torch.contiguous_format
            shapes = [
                torch.empty_like(a, device="meta", memory_format=layout) if torch.is_tensor(a) else a for a in args
            ]
            self.calls.append((func, shapes))
        return func(*args, **(kwargs or {}))

    def replay(self) -> list[float]:
        seconds = dict.fromkeys(KINDS.values(), 0.0)
        for func, shapes in self.calls:
            args = [torch.full_like(shape, 0.5, device="cpu") if torch.is_tensor(shape) else shape for shape in shapes]
            seconds[KINDS[func.overloadpacket]] += timed(func, *args)[0]
        return list(seconds.values())


def timed(action: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = action(*args)
    return time.process_time() - start, result


def make_case(flags: argparse.Namespace) -> tuple[Encoder, Callable[[], torch.Tensor]]:
    seed_everything(0)
    config = ZipformerOptions(model_size=flags.model_size, causal=flags.causal).new_model(500, ctc_head=False)
    encoder, frames = config.build_encoder(), round(100 * flags.seconds)
    encoder.set_progress(Progress(BATCH_COUNT + 1))
    features, lengths = torch.randn(flags.utterances, frames, 80) * 3 - 9, torch.full((flags.utterances,), frames)
    weights = torch.randn(flags.utterances, encoder.output_frames(frames), encoder.output_dim)
    return encoder, lambda: (encoder(features, lengths)[0] * weights).sum()


def time_steps(flags: argparse.Namespace, layers: str) -> list[str]:
    torch.set_num_threads(1)
    encoder, forward = make_case(flags)
    optimizer = ScaledAdam(encoder.parameters(), lr=1e-3, clipping_scale=2.0)

    def step() -> list[float]:
        optimizer.zero_grad()
        with plain_layers() if layers == "plain" else nullcontext():
            seconds, loss = timed(forward)
            return [seconds, timed(loss.backward)[0], timed(optimizer.step)[0]]

    with tune_process():
        step(), step()
        peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        encoder.eval()  # the regularisers' own products do not count towards the floor
        with plain_layers(), Floor() as floor:
            forward().backward()
        encoder.train()
        means = [
            statistics.mean(times) for times in zip(*(step() + floor.replay() for _ in range(flags.steps)), strict=True)
        ]
    step_seconds, floor_seconds = sum(means[:3]), sum(means[3:])
    figures = (*means[:3], step_seconds, *means[3:], step_seconds / floor_seconds, peak_gb)
    return [layers, *(f"{figure:.2f}" for figure in figures)]


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model-size", default="zipformer-S", choices=ZipformerOptions.presets)
    parser.add_argument("--causal", type=parse_bool, default=False, metavar="BOOL")
    parser.add_argument("--plain", type=parse_bool, default=True, metavar="BOOL", help="also time the plain layers")
    parser.add_argument("--utterances", type=int, default=4, help="in the batch")
    parser.add_argument("--seconds", type=float, default=10.0, help="of each utterance")
    parser.add_argument("--steps", type=int, default=4, help="to average over")
    flags, rows = parser.parse_args(), []
    for layers in ["default", *["plain"] * flags.plain]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows.append(process.submit(time_steps, flags, layers).result())
    print(f"torch {torch.__version__}, {flags.model_size}, {flags.utterances} × {flags.seconds:g} s, float32\n")
    print(format_table([*HEADER, "Peak memory (GB)"], rows))


if __name__ == "__main__":
    sys.exit(report_errors(main))
