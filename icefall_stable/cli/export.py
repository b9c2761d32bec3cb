"""Write pretrained.pt, tokens.txt and ONNX files for sherpa-onnx, and check the ONNX files against PyTorch."""

import argparse

from icefall_stable.checkpoint.trained import bpe_model_beside
from icefall_stable.cli.flags import add_flags, config_from_flags
from icefall_stable.cli.size_flags import add_size_flags, given_sizes
from icefall_stable.export.export import ExportConfig, export
from icefall_stable.options import flag_name

_CHUNKING = {"chunk_size": "a causal model's chunk, in frames of 20 ms", "left_context_frames": "its left context"}


def frames(text: str) -> int | None:
    """icefall's commands may repeat training's list of sizes, which chooses none."""
    return None if "," in text else int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ExportConfig, without=_CHUNKING)
    for name, text in _CHUNKING.items():
        parser.add_argument(flag_name(name), type=frames, metavar="INT", help=f"{text} (default: from its training)")
    add_size_flags(parser)
    parser.add_argument("--tokens", dest="bpe_model", type=bpe_model_beside, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    for path in export(config_from_flags(ExportConfig, args), given_sizes(args)):
        print(f"{path} ({path.stat().st_size / 1e6:.1f} MB)")
