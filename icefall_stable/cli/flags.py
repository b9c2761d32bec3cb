"""Flags from configuration dataclasses, and back. A field that is itself a dataclass becomes a group of flags."""

import argparse
import dataclasses
import typing
from collections.abc import Callable, Collection
from typing import Any

from icefall_stable.options import Config, config_from_values, flag_name, value_type


def parse_bool(text: str) -> bool:
    if text.lower() in ("1", "true", "t", "yes", "y"):
        return True
    if text.lower() in ("0", "false", "f", "no", "n"):
        return False
    raise argparse.ArgumentTypeError(f"expected true or false (or 1 or 0), not {text!r}")


def add_flags(parser: argparse.ArgumentParser, config_class: type, without: Collection[str] = ()) -> None:
    """Add a flag for each `option` field. Booleans take a value, as in icefall."""
    group = parser.add_argument_group((config_class.__doc__ or "").splitlines()[0].rstrip("."))
    hints = typing.get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        if field.name in without:
            continue
        if dataclasses.is_dataclass(hints[field.name]):
            add_flags(parser, hints[field.name], without)
        elif field.metadata:
            _add_flag(group, field, _converter(hints[field.name]))


def config_from_flags(config_class: type[Config], args: argparse.Namespace) -> Config:
    return config_from_values(config_class, vars(args))


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The generated flags that the user typed, as opposed to those left at a default."""
    return {name: getattr(args, name) for name in getattr(args, "given", ())}


class _StoreAndRecord(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        setattr(namespace, self.dest, value)
        namespace.given = [*getattr(namespace, "given", ()), self.dest]


def _add_flag(group: Any, field: dataclasses.Field, convert: Callable[[str], Any]) -> None:
    choices = field.metadata["choices"]
    metavar = "BOOL" if convert is parse_bool else convert.__name__.upper()
    group.add_argument(
        flag_name(field.name),
        action=_StoreAndRecord,
        type=convert,
        default=field.default,
        choices=choices,
        metavar=None if choices else metavar,
        help=field.metadata["help"].replace("%", "%%"),
    )


def _converter(hint: Any) -> Callable[[str], Any]:
    kind = value_type(hint)
    return parse_bool if kind is bool else kind
