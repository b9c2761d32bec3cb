"""Descriptions of signatures and flags as plain data, for the record of the release and for the code under test."""

import argparse
import inspect
from unittest import mock

from icefall_stable.cli import main, prepare_corpus


def parameters(function):
    """Its parameters as a signature spells them, such as ["a", "b=", "*", "c=", "**rest"]; `=` marks a default.

    None stands for a built-in that has no signature.
    """
    try:
        signature = inspect.signature(function)
    except ValueError:
        return None
    bare = [
        one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
        for one in signature.parameters.values()
    ]
    text = str(inspect.Signature(bare))[1:-1].replace("=Ellipsis", "=")
    return text.split(", ") if text else []


def method_parameters(cls, name):
    """The parameters that a caller gives, so without `self` or `cls`."""
    takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
    found = parameters(getattr(cls, name))
    return found[1:] if takes_self and not found[0].startswith("*") else found


def start(command, arguments):
    """Run a command such as "train", "compare-bounds random" or "prepare.sh an4"."""
    first, *rest = command.split()
    if first == "prepare.sh":
        return prepare_corpus.main([*rest, *arguments])
    return main.main([first, *rest, *arguments])


class _Parsed(BaseException):
    """Ends a command once its flags are read. It is no `Exception`, so that the command cannot take it for an error."""


def parse(command, arguments):
    """The parser and the namespace with which a command reads these arguments. The command itself does not run."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *args, **kwargs):
        parser.allow_abbrev = False  # a lost --beam must not pass as short for --beam-size
        raise _Parsed(parser, parse_args(parser, *args, **kwargs))

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop):
        try:
            start(command, arguments)
        except _Parsed as parsed:
            return parsed.args
    raise AssertionError(f"{command} never called parse_args")
