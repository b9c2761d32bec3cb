"""Turn your recordings and transcripts into manifests, features and a tokenizer, ready for `train` and `decode`."""

import argparse
import logging
from pathlib import Path

from icefall_stable.cli.flags import add_flags, config_from_flags, given_flags
from icefall_stable.data.preparation.config import PrepareConfig, TokenConfig
from icefall_stable.data.preparation.pipeline import prepare
from icefall_stable.data.prepared import read_description
from icefall_stable.data.sources.source import FORMS, SourceConfig, own_corpus
from icefall_stable.options import flag_name
from icefall_stable.text.normalization import CASED, uncased

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source_path", metavar="SOURCE", type=Path, help=FORMS)
    add_flags(parser, SourceConfig)
    add_flags(parser, PrepareConfig)


def recall_flags(args: argparse.Namespace) -> None:
    """A folder keeps its tokens and its language, unless the flags name others or replace its corpus."""
    description, given = {} if args.replace else read_description(args.data_dir), given_flags(args)
    earlier = TokenConfig.flags_of(Path(description.get("tokenizer") or "").parent.name)
    if description.get("vocabulary_follows_text"):  # the same texts give the same size again, and more give more
        earlier.pop("vocab_size", None)
    elif "vocab_size" in given and "vocab_size" not in earlier:  # words and characters would ignore it
        earlier = {}
    if "source_path" in args and "language" not in given and (language := description.get("language")):
        earlier |= {"language": uncased(language), "cased": language.endswith(CASED)}
    kept = {name: value for name, value in earlier.items() if name not in given and getattr(args, name) != value}
    if kept:
        flags = " ".join(f"{flag_name(name)} {str(value).lower()}" for name, value in kept.items())
        logger.info("Using %s, as %s was prepared.", flags, args.data_dir)
        vars(args).update(kept)


def run(args: argparse.Namespace) -> None:
    recall_flags(args)
    config = config_from_flags(PrepareConfig, args)
    prepare(own_corpus(args.source_path, config_from_flags(SourceConfig, args), config.data_dir, config.pool), config)
