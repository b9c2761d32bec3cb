"""Prepare a recipe's corpus: find or download it, check it, and write manifests, features and a tokenizer."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from icefall_stable.cli.flags import add_flags, config_from_flags
from icefall_stable.cli.main import Parser, report_errors
from icefall_stable.data.corpora.an4 import an4
from icefall_stable.data.corpora.demo import DemoConfig, demo
from icefall_stable.data.corpora.download import DownloadConfig
from icefall_stable.data.corpora.german import GermanConfig, german
from icefall_stable.data.corpora.librispeech import LibriSpeechConfig, librispeech
from icefall_stable.data.preparation.config import PrepareConfig
from icefall_stable.data.preparation.pipeline import prepare

# Each recipe's own flags, and where its defaults differ from the pipeline's.
RECIPES: dict[str, tuple[type, dict[str, Any]]] = {
    "an4": (DownloadConfig, {"vocab_size": 100, "held_out_share": 0.108}),
    "demo": (DemoConfig, {"token_type": "word", "perturb_speed": False}),
    "german": (GermanConfig, {"vocab_size": None, "compare_vocab_sizes": True}),
    "librispeech": (LibriSpeechConfig, {}),
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if argv is None else argv) or [""]
    parser = Parser(prog="prepare.sh", description=__doc__)
    if name not in RECIPES:
        parser.error(f"the first argument must be one of {', '.join(RECIPES)}")
    corpus_class, defaults = RECIPES[name]
    add_flags(parser, corpus_class)
    add_flags(parser, PrepareConfig)
    if name == "demo":
        parser.add_argument("--dl-dir", help="accepted as in the other recipes; the demo downloads nothing")
    parser.set_defaults(**defaults)
    args = parser.parse_args(flags)
    return report_errors(lambda: _run(config_from_flags(corpus_class, args), args))


def _run(options: Any, args: argparse.Namespace) -> None:
    if args.vocab_size is None:
        args.vocab_size = options.vocab_size
    config = config_from_flags(PrepareConfig, args)
    if isinstance(options, DemoConfig):
        corpus = demo(options, config.data_dir)
    elif isinstance(options, GermanConfig):
        corpus = german(options)
    elif isinstance(options, LibriSpeechConfig):
        corpus = librispeech(options)
        config = dataclasses.replace(config, musan_dir=config.musan_dir or options.musan_dir)
    else:
        corpus = an4(options)
    prepare(corpus, config)


if __name__ == "__main__":
    sys.exit(main())
