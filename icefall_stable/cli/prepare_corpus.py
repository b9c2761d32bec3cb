"""Prepare a recipe's corpus: find or download it, check it, and write manifests, features and a tokenizer."""

import argparse

from icefall_stable.cli.flags import add_flags, config_from_flags, given_flags
from icefall_stable.cli.prepare import recall_flags
from icefall_stable.data.corpora import an4, demo, german, librispeech
from icefall_stable.data.preparation.config import PrepareConfig

RECIPES = {"an4": an4.RECIPE, "demo": demo.RECIPE, "german": german.RECIPE, "librispeech": librispeech.RECIPE}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parsers = parser.add_subparsers(dest="recipe", required=True)
    for name, recipe in RECIPES.items():
        own = parsers.add_parser(name, prog=parser.prog, description=__doc__)
        add_flags(own, recipe.options)
        add_flags(own, PrepareConfig, recipe.unused)
        if own.get_default("dl_dir") is None:  # it downloads nothing, but takes the others' command lines
            own.add_argument("--dl-dir", help=argparse.SUPPRESS)
        own.set_defaults(**recipe.defaults(recipe.options()))


def run(args: argparse.Namespace) -> None:
    recipe, given = RECIPES[args.recipe], given_flags(args)
    options: object = config_from_flags(recipe.options, args)
    vars(args).update({name: value for name, value in recipe.defaults(options).items() if name not in given})
    recall_flags(args)
    recipe.prepare(options, config_from_flags(PrepareConfig, args))
