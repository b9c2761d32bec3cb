#!/usr/bin/env python3
"""Export a causal model, and compare the texts of sherpa-onnx's streams with those of `Transcriber.stream()`.

Both search greedily. sherpa-onnx never runs a last, partial chunk, so both get silence after each utterance.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import lhotse
import numpy as np
import sherpa_onnx

from icefall_stable import Transcriber
from icefall_stable.cli.main import Parser, report_errors
from icefall_stable.console import format_table
from icefall_stable.constants import SAMPLE_RATE
from icefall_stable.decoding.scoring import Result, score_results
from icefall_stable.export.export import ExportConfig, export


def our_text(transcriber: Transcriber, clip: np.ndarray) -> str:
    stream = transcriber.stream()
    stream.accept(clip, SAMPLE_RATE)
    return " ".join(stream.finish().text.split())


def sherpa_texts(files: Sequence[Path], int8: bool, clips: Sequence[np.ndarray]) -> list[str]:
    graphs = [path for path in files if path.suffix == ".onnx" and (".int8" in path.suffixes) == int8]
    parts = {path.name.partition("-")[0]: str(path) for path in graphs}
    recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(
        **parts, tokens=str(files[0].with_name("tokens.txt")), num_threads=1
    )
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(SAMPLE_RATE, clip)
        stream.input_finished()
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    return [" ".join(recognizer.get_result(stream).split()) for stream in streams]


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a causal transducer")
    parser.add_argument("cuts", type=Path, help="a manifest with recordings, such as data/fbank/an4_cuts_test.jsonl.gz")
    parser.add_argument("--silence", type=float, default=1.0, help="seconds, which should be more than a chunk")
    flags = parser.parse_args()
    cuts, silence = list(lhotse.CutSet.from_file(flags.cuts)), (0, round(flags.silence * SAMPLE_RATE))
    clips = [np.pad(cut.load_audio()[0], silence) for cut in cuts]
    with tempfile.TemporaryDirectory() as folder:
        files = export(ExportConfig(Path(folder), flags.checkpoint))
        texts = {f"sherpa-onnx, {kind}": sherpa_texts(files, kind == "int8", clips) for kind in ("float32", "int8")}
    transcriber = Transcriber(flags.checkpoint, device="cpu", decoding_method="greedy_search")
    ours, rows = [our_text(transcriber, clip) for clip in clips], []
    for name, own in {"Transcriber.stream()": ours, **texts}.items():
        score = score_results(
            Result(cut.id, cut.supervisions[0].text, text) for cut, text in zip(cuts, own, strict=True)
        )
        rows.append((name, f"{sum(map(str.__eq__, own, ours))} of {len(ours)}", f"{score.wer:.2f}"))
    print(format_table(["Run by", "Texts equal to ours", "WER %"], rows))
    for cut, mine, theirs in zip(cuts, ours, texts["sherpa-onnx, float32"], strict=True):
        if mine != theirs:
            print(f"\n{cut.id}\n  ours:        {mine}\n  sherpa-onnx: {theirs}")


if __name__ == "__main__":
    sys.exit(report_errors(main))
