"""Decode prepared test sets, print their word and character error rates, and write icefall's result files."""

import argparse
import logging
from pathlib import Path

from icefall_stable.cli.flags import add_flags, config_from_flags
from icefall_stable.decoding.decode import DecodeConfig, decode
from icefall_stable.options import flag_name

logger = logging.getLogger(__name__)

# icefall needs these typed again. Here they are only compared with the checkpoint.
_SIZES = ("context_size", "num_encoder_layers", "encoder_dim", "dim_feedforward", "nhead", "decoder_dim", "joiner_dim")
# These matter only to icefall's n-best and graph searches.
_UNUSED = {"lang_dir": Path, "num_paths": int, "nbest_scale": float, "ngram_lm_scale": float}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, DecodeConfig)
    for name, kind in (dict.fromkeys(_SIZES, int) | _UNUSED).items():
        parser.add_argument(flag_name(name), type=kind, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    given = {name: value for name, value in vars(args).items() if value is not None}
    if unused := [flag_name(name) for name in _UNUSED if name in given]:
        logger.info("No search here uses %s.", ", ".join(unused))
    scores = decode(config_from_flags(DecodeConfig, args), {name: given[name] for name in _SIZES if name in given})
    for split, score in scores.items():
        print(f"{split}: {score}")
