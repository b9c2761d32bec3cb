#!/usr/bin/env python3
"""`transcribe` with a Parakeet transducer beside transformers, on the same files and threads: speed, texts and memory.

Each time is on the clock, from reading the files to their texts, once the model is loaded and warm. transformers gets
the files in order of length, at each batch size. The floor is the time that the encoder's matrix products take alone,
with no padding, at the rate of the fastest library on the model's own weights. It leaves out the search.

With --export, `transcribe --onnx int8` runs beside sherpa-onnx instead, on that folder's int8 files.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import soundfile
import torch
import torch.nn.functional as F

from icefall_stable import Transcriber, open_model
from icefall_stable.cli.main import Parser, report_errors
from icefall_stable.common.console import format_table
from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.data.audio import read_audio
from icefall_stable.decoding.transcribe.recordings import find_recordings
from icefall_stable.model.pretrained.source import import_transformers, quietly
from icefall_stable.model.products import Product

System = Callable[[Sequence[Path]], list[str]]

FLOOR_ROWS, FLOOR_LAYERS, FLOOR_REPEATS = {"cpu": 500, "cuda": 8000}, 2, 5


def ours(model: Any) -> System:
    transcriber = Transcriber(model)
    return lambda files: [transcript.text for transcript in transcriber.transcribe(list(files))]


def of_transformers(name: str, batch_sizes: Sequence[int], device: str) -> dict[str, System]:
    transformers = import_transformers()
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    model = architecture.from_pretrained(name, use_kernels=False).to(device)
    processor = transformers.AutoProcessor.from_pretrained(name)

    @torch.inference_mode()
    def texts(files: Sequence[Path], batch_size: int) -> list[str]:
        clips, found = [read_audio(path) for path in files], dict[int, str]()
        order = sorted(range(len(clips)), key=lambda index: len(clips[index]))
        for batch in (order[start : start + batch_size] for start in range(0, len(order), batch_size)):
            inputs = processor(audio=[clips[index] for index in batch], sampling_rate=SAMPLE_RATE, return_tensors="pt")
            with quietly(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # it repeats its advice for every batch
                tokens = model.generate(**inputs.to(device)).sequences
            found.update(zip(batch, processor.batch_decode(tokens, skip_special_tokens=True), strict=True))
        return [" ".join(found[index].split()) for index in range(len(clips))]

    return {f"transformers, batches of {size}": partial(texts, batch_size=size) for size in batch_sizes}


def of_sherpa(folder: Path, batch_sizes: Sequence[int]) -> dict[str, System]:
    import sherpa_onnx

    parts = {path.name.partition("-")[0]: str(path) for path in folder.glob("*.int8.onnx")}
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(
        **parts, tokens=str(folder / "tokens.txt"), num_threads=torch.get_num_threads(), model_type="nemo_transducer"
    )

    def texts(files: Sequence[Path], batch_size: int) -> list[str]:
        clips, streams = [read_audio(path) for path in files], [recognizer.create_stream() for _ in files]
        for stream, clip in zip(streams, clips, strict=True):
            stream.accept_waveform(SAMPLE_RATE, clip)
        order = sorted(range(len(clips)), key=lambda index: len(clips[index]))
        for start in range(0, len(order), batch_size):
            recognizer.decode_streams([streams[index] for index in order[start : start + batch_size]])
        return [" ".join(stream.result.text.split()) for stream in streams]

    return {f"sherpa-onnx, batches of {size}": partial(texts, batch_size=size) for size in batch_sizes}


def compare_onnx(args: argparse.Namespace, files: list[Path]) -> None:
    own = "transcribe --onnx int8"
    systems = {own: ours(open_model(args.export, onnx="int8"))} | of_sherpa(args.export, args.batch_sizes)
    seconds, texts, rows = {}, {}, []
    for name, system in systems.items():
        system(files[:1])
        started = time.perf_counter()
        texts[name] = system(files)
        seconds[name] = time.perf_counter() - started
        equal = sum(first == second for first, second in zip(texts[name], texts[own], strict=True))
        rows.append([name, f"{seconds[name]:.1f}", f"{seconds[name] / seconds[own]:.2f}", str(equal)])
    print(f"{len(files)} files, {torch.get_num_threads()} thread(s)")
    print(format_table(["", "Seconds", "Times ours", "Texts equal to ours"], rows))


def operations(encoder: Any, samples: int) -> float:
    """Twice the multiplications in an utterance's products. Positions are projected once, and so count as none."""
    backbone, stem = encoder.backbone, encoder.backbone.subsampling
    rows, bins = samples // encoder.front_end.hop, encoder.front_end.dim
    frames, total = backbone.frames(rows), 0
    for _, pointwise in stem.steps:
        rows, bins = stem.shortened(rows), stem.shortened(bins)
        total += rows * bins * sum(weight.numel() for weight in weights_of(pointwise))
    total += frames * sum(weight.numel() for weight in [stem.linear.weight, *weights_of(backbone.layers)])
    return 2.0 * (total + len(backbone.layers) * 3 * frames**2 * backbone.width)


def weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    products = ((name, each) for name, each in module.named_modules() if isinstance(each, Product))
    return [each.weight.flatten(1) for name, each in products if "relative" not in name]


@torch.no_grad()
def best_rate(encoder: Any, device: str) -> float:
    """Operations a second. oneDNN's weights are packed beforehand, which would take a second copy of the model."""
    weights, rows = weights_of(encoder.backbone.layers[:FLOOR_LAYERS]), FLOOR_ROWS[device]
    inputs = [torch.randn(rows, weight.size(1), device=device) for weight in weights]
    libraries: list[tuple[Callable[..., Any], list[torch.Tensor]]] = [(F.linear, weights)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed = [torch.ops.mkldnn._reorder_linear_weight(weight, rows) for weight in weights]
        libraries.append((lambda x, w: torch.ops.mkldnn._linear_pointwise(x, w, None, "none", [], ""), packed))

    def seconds(product: Callable[..., Any], own: list[torch.Tensor]) -> float:
        started = time.perf_counter()
        for x, weight in zip(inputs, own, strict=True):
            product(x, weight)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - started

    fastest = min(statistics.median(seconds(*library) for _ in range(FLOOR_REPEATS)) for library in libraries)
    return 2 * rows * sum(weight.numel() for weight in weights) / fastest


def compare(args: argparse.Namespace, files: list[Path]) -> None:
    torch.backends.cuda.matmul.allow_tf32 = True  # for the floor and the peer, as `transcribe` uses it
    trained, lengths = open_model(args.model, device=args.device), [len(read_audio(path)) for path in files]
    systems = {"transcribe": ours(trained)} | (
        of_transformers(args.model, args.batch_sizes, args.device) if args.batch_sizes else {}
    )
    seconds, texts, rates = {}, {}, []
    for name, system in systems.items():
        system(files[:1])
        rates.append(best_rate(trained.model.encoder, args.device))
        started = time.perf_counter()
        texts[name] = system(files)
        seconds[name] = time.perf_counter() - started
    floor = sum(operations(trained.model.encoder, length) for length in lengths) / statistics.median(rates)
    rows = [["the floor", f"{floor:.1f}", "1.00", ""]]
    for name, own in texts.items():
        differing = [row for row in zip(files, texts["transcribe"], own, strict=True) if row[1] != row[2]]
        rows.append([name, f"{seconds[name]:.1f}", f"{seconds[name] / floor:.2f}", f"{len(own) - len(differing)}"])
        for path, first, second in differing:
            print(f"{path.name}\n  transcribe: {first}\n  {name}: {second}")
    print(f"{len(files)} files, {sum(lengths) / SAMPLE_RATE:.0f} s of audio, {torch.get_num_threads()} thread(s)")
    print(format_table(["", "Seconds", "Times the floor", "Texts equal to ours"], rows))


def peak_gigabytes(model: str, files: list[Path], minutes: float) -> float:
    """Of the command on one recording, made of `files` over and over. The model's mapped file counts too."""
    with tempfile.TemporaryDirectory() as folder:
        with soundfile.SoundFile(path := Path(folder, "long.wav"), "w", SAMPLE_RATE, 1) as long:
            for file in itertools.takewhile(lambda _: long.frames < minutes * 60 * SAMPLE_RATE, itertools.cycle(files)):
                long.write(read_audio(file))
        command = [sys.executable, "-m", "icefall_stable", "transcribe", "--checkpoint", model, "--device", "cpu", path]
        _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise RuntimeError(f"transcribe ended with the wait status {status}")
    return usage.ru_maxrss * 1024 / 1e9


def run(args: argparse.Namespace) -> None:
    files = [file for path in args.audio for file in find_recordings(path)][:: args.every]
    for minutes in args.memory_minutes:
        print(f"{minutes:g} minutes: at most {peak_gigabytes(args.model, files, minutes):.2f} GB")
    if not args.memory_minutes:
        (compare_onnx if args.export else compare)(args, files)


def main() -> int:
    parser = Parser(description=__doc__)
    parser.add_argument("audio", nargs="+", type=Path, help="short recordings, or folders of them")
    parser.add_argument("--model", default="nvidia/parakeet-tdt-0.6b-v3", help="a hub id or a folder")
    parser.add_argument("--device", choices=FLOOR_ROWS, default="cpu", help="for the comparison with transformers")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth file")
    parser.add_argument("--batch-sizes", type=int, nargs="*", default=[1, 4, 8, 16, 32], help="of the peer")
    parser.add_argument("--export", type=Path, metavar="FOLDER", help="time this export beside sherpa-onnx instead")
    memory = "instead, measure the memory for recordings of these lengths"
    parser.add_argument("--memory-minutes", type=float, nargs="+", default=[], help=memory)
    args = parser.parse_args()
    return report_errors(lambda: run(args))


if __name__ == "__main__":
    sys.exit(main())
