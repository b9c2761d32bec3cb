"""Write pretrained.pt, tokens.txt and ONNX files for sherpa-onnx, and check the ONNX files against PyTorch."""

import argparse

from icefall_stable.checkpoint.trained import bpe_model_beside
from icefall_stable.cli.flags import add_flags, config_from_flags
from icefall_stable.cli.size_flags import add_size_flags, given_sizes
from icefall_stable.export.export import ExportConfig, export


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ExportConfig)
    add_size_flags(parser)
    parser.add_argument("--tokens", dest="bpe_model", type=bpe_model_beside, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    for path in export(config_from_flags(ExportConfig, args), given_sizes(args)):
        print(f"{path} ({path.stat().st_size / 1e6:.1f} MB)")
