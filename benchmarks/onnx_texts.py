#!/usr/bin/env python3
"""Export a transducer, and compare the texts from its ONNX files with ours. All search greedily.

`--onnx` runs the encoder's files, and sherpa-onnx all three where it has the model's features, in streams if the model
is causal. For Parakeet, our model on sherpa-onnx's features isolates the export, and audio that starts 5 ms later shows
how little it takes to change a text.
"""

import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import lhotse
import numpy as np
import sherpa_onnx
import torch
from transformers.audio_utils import mel_filter_bank

from icefall_stable import Transcriber
from icefall_stable.checkpoint.averaging import CheckpointChoice
from icefall_stable.checkpoint.onnx_encoder import ONNX_KINDS, RECORD_NAME
from icefall_stable.checkpoint.trained import TrainedModel, open_model
from icefall_stable.cli.main import Parser, report_errors
from icefall_stable.common.console import format_table
from icefall_stable.common.constants import SAMPLE_RATE
from icefall_stable.decoding.recognizer import Recognizer, batch_seconds
from icefall_stable.decoding.scoring.rates import Result, score_results
from icefall_stable.decoding.search.config import SearchConfig
from icefall_stable.export.export import ExportConfig, export
from icefall_stable.model.families import family_of
from icefall_stable.text.normalization import without_style

Clips = Sequence[np.ndarray]

_HOP = 160
_ON_THEIRS = "Our model on sherpa-onnx's features"


def our_texts(transcriber: Transcriber, clips: Clips, streaming: bool) -> list[str]:
    if streaming:
        return [streamed_text(transcriber, clip) for clip in clips]
    return [transcript.text for transcript in transcriber.transcribe(list(clips))]


def streamed_text(transcriber: Transcriber, clip: np.ndarray) -> str:
    stream = transcriber.stream()
    stream.accept(clip, SAMPLE_RATE)
    return stream.finish().text


def sherpa_streams(files: Mapping[str, str], clips: Clips) -> list[str]:
    recognizer = sherpa_onnx.OnlineRecognizer.from_transducer(**files, num_threads=1)
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(SAMPLE_RATE, clip)
        stream.input_finished()
    while ready := [stream for stream in streams if recognizer.is_ready(stream)]:
        recognizer.decode_streams(ready)
    return [recognizer.get_result(stream) for stream in streams]


def sherpa_offline(files: Mapping[str, str], clips: Clips, model_type: str, as_nvidia: bool = False) -> list[str]:
    """`as_nvidia` widens its filters to 8 kHz, and moves its frames onto NVIDIA's. Its window cannot be chosen."""
    recognizer = sherpa_onnx.OfflineRecognizer.from_transducer(**files, num_threads=1, model_type=model_type)
    if as_nvidia:
        recognizer.config.feat_config.high_freq = 0
        recognizer = type(recognizer.recognizer)(recognizer.config)
        clips = [np.pad(clip, (_HOP // 2, 0))[: len(clip) // _HOP * _HOP] for clip in clips]
    streams = [recognizer.create_stream() for _ in clips]
    for stream, clip in zip(streams, clips, strict=True):
        stream.accept_waveform(SAMPLE_RATE, clip)
        recognizer.decode_stream(stream)
    return [stream.result.text for stream in streams]


def sherpa_features(clip: np.ndarray, bins: int) -> torch.Tensor:
    """For NeMo's offline transducers. Unlike NVIDIA's, they have Kaldi's frames and window, and end at 7.6 kHz."""
    frames = torch.from_numpy(np.pad(clip, (120, 400), "symmetric")).unfold(0, 400, _HOP)[: (len(clip) + 80) // _HOP]
    frames = frames - 0.97 * torch.cat([frames[:, :1], frames[:, :-1]], dim=1)
    power = torch.fft.rfft(frames * torch.hann_window(400, periodic=False) ** 0.85, 512).abs().square()
    filters = torch.from_numpy(mel_filter_bank(257, bins, 0, 7600, SAMPLE_RATE, "slaney", "slaney")).float()
    logs = (power @ filters + 2**-24).log()
    return (logs - logs.mean(dim=0)) / (logs.std(dim=0, correction=0) + 1e-5)


def on_other_features(trained: TrainedModel, clips: Clips) -> dict[str, list[str]]:
    recognizer = Recognizer(trained.model, SearchConfig(), batch_seconds(trained.model))
    inputs = {
        "Our model, 5 ms later": [recognizer.front_end(clip[_HOP // 2 :]) for clip in clips],
        _ON_THEIRS: [sherpa_features(clip, recognizer.front_end.dim) for clip in clips],
    }
    return {
        name: [trained.tokenizer.decode(one.tokens if one else []) for one in recognizer.recognize(features)]
        for name, features in inputs.items()
    }


def count_equal(texts: Sequence[str], others: Sequence[str], form: Callable[[str], object] = str.split) -> str:
    return f"{sum(form(one) == form(other) for one, other in zip(texts, others, strict=True))} of {len(texts)}"


def onnx_files(folder: Path, kind: str) -> dict[str, str]:
    graphs = [path for path in folder.glob("*.onnx") if path.name.endswith(".int8.onnx") == (kind == "int8")]
    return {path.name.partition("-")[0]: str(path) for path in graphs} | {"tokens": str(folder / "tokens.txt")}


def all_texts(folder: Path, clips: Clips, silence: float, kinds: Sequence[str]) -> dict[str, list[str]]:
    """By what ran the export."""
    trained = open_model(folder, device="cpu")
    streaming = trained.model.encoder.can_stream
    layout = family_of(trained.model.config).onnx_format(trained.model, streaming, False)
    clips = [np.pad(clip, (0, streaming * round(silence * SAMPLE_RATE))) for clip in clips]
    texts = {"Transcriber": our_texts(Transcriber(trained, decoding_method="greedy_search"), clips, streaming)}
    suits_sherpa, model_type = layout.suits_sherpa, "nemo_transducer" if layout.nemo_layout else "transducer"
    if layout.nemo_layout and not streaming:
        texts |= on_other_features(trained, clips)
    del trained, layout  # one copy of a large model at a time
    for kind in kinds:
        greedy = {"onnx": kind, "decoding_method": "greedy_search"}
        texts[f"--onnx {kind}"] = our_texts(Transcriber(folder, **greedy), clips, streaming)
        if suits_sherpa:
            files = onnx_files(folder, kind)
            found = sherpa_streams(files, clips) if streaming else sherpa_offline(files, clips, model_type)
            texts[f"sherpa-onnx, {kind}"] = found
            if model_type == "nemo_transducer" and not streaming:
                texts[f"the same, with NVIDIA's frames, {kind}"] = sherpa_offline(files, clips, model_type, True)
    return texts


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("checkpoint", help="a transducer under any of its names; an export's folder is used as it is")
    parser.add_argument("cuts", type=Path, help="a manifest with recordings, such as data/fbank/an4_cuts_test.jsonl.gz")
    parser.add_argument("--silence", type=float, default=1.0, help="seconds after a stream; sherpa-onnx needs a chunk")
    parser.add_argument("--kinds", nargs="+", choices=ONNX_KINDS, default=ONNX_KINDS, help="the files to run")
    flags = parser.parse_args()
    cuts = list(lhotse.CutSet.from_file(flags.cuts))
    with tempfile.TemporaryDirectory() as scratch:
        if not ((folder := Path(flags.checkpoint)) / RECORD_NAME).is_file():
            export(ExportConfig(folder := Path(scratch), checkpoints=CheckpointChoice.of(flags.checkpoint)))
        texts = all_texts(folder, [cut.load_audio()[0] for cut in cuts], flags.silence, flags.kinds)
    ours, rows = texts["Transcriber"], []
    for name, own in texts.items():
        pairs = list(zip(cuts, own, strict=True))
        score = score_results(Result(cut.id, cut.supervisions[0].text, text) for cut, text in pairs).rescored(
            without_style
        )
        differing = [cut.id for (cut, text), mine in zip(pairs, ours, strict=True) if text.split() != mine.split()]
        equal = count_equal(own, ours), count_equal(own, ours, without_style)
        rows.append((name, *equal, f"{score.wer:.2f}", " ".join(differing[:3])))
    print(format_table(["Run by", "Texts equal to ours", "In their words", "WER %", "Some that differ"], rows))
    if {_ON_THEIRS, theirs := "sherpa-onnx, float32"} <= texts.keys():
        print(f"{_ON_THEIRS} gives {count_equal(texts[_ON_THEIRS], texts[theirs])} of its texts.")


if __name__ == "__main__":
    sys.exit(report_errors(main))
