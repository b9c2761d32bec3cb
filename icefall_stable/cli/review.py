"""Write one HTML file on which to hear a model's errors and correct labels. It opens from disk, with no network."""

import argparse

from icefall_stable.cli.flags import add_flags, config_from_flags, given_flags
from icefall_stable.cli.outputs import add_overwrite_flag, outputs_of
from icefall_stable.decoding.decode import DecodeConfig, StreamConfig, plan_decode
from icefall_stable.options import every_flag
from icefall_stable.review.review import ReviewConfig, review


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ReviewConfig)
    add_overwrite_flag(parser)
    add_flags(parser, DecodeConfig, without=["nbest", "encoding", *every_flag(StreamConfig)])


def run(args: argparse.Namespace) -> None:
    decoding = plan_decode(given_flags(args), defaults=vars(args))
    scores = review(config_from_flags(ReviewConfig, args), decoding, outputs_of("review", args, ["out"]))
    for split, score in scores.items():
        print(f"{split}: {score}")
