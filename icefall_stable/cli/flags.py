"""Flags from configuration dataclasses, and back. A field that is itself a dataclass becomes a group of flags."""

import argparse
import dataclasses
import sys
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

from icefall_stable.errors import UserError
from icefall_stable.options import Config, config_from_values, convert, flag_fields, flag_name, value_type


def parse_bool(text: str) -> bool:
    try:
        return bool(convert("", text, bool))
    except UserError:
        raise argparse.ArgumentTypeError(f"expected true or false (or 1 or 0), not {text!r}") from None


def add_flags(parser: argparse.ArgumentParser, config_class: type, without: Collection[str] = ()) -> None:
    """Add a flag for each `option` field. Booleans take a value, as in icefall."""
    group = parser.add_argument_group((config_class.__doc__ or "").splitlines()[0].rstrip("."))
    hints = typing.get_type_hints(config_class)
    for field in dataclasses.fields(config_class):
        if field.name in without:
            continue
        if "classes" in field.metadata:
            _add_alternatives(parser, field.metadata["classes"](), without)
        elif dataclasses.is_dataclass(hints[field.name]):
            add_flags(parser, hints[field.name], without)
        elif field.metadata:
            _add_flag(group, field, value_type(hints[field.name]))


def config_from_flags(config_class: type[Config], args: argparse.Namespace) -> Config:
    return config_from_values(config_class, vars(args))


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The generated flags that the user typed, as opposed to those left at a default."""
    return {name: getattr(args, name) for name in getattr(args, "given", ())}


class _StoreAndRecord(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest) if self.dest in getattr(namespace, "given", ()) else None
        if isinstance(self.default, tuple):
            value = (*(earlier or ()), value)
        elif isinstance(earlier, Path) and earlier != value:
            hint = " To train on both, use --add-data." if self.dest in ("data_dir", "manifest_dir") else ""
            print(f"warning: {option_string} is given twice, and {value} replaces {earlier}.{hint}", file=sys.stderr)
        setattr(namespace, self.dest, value)
        namespace.given = [*getattr(namespace, "given", ()), self.dest]


def _add_alternatives(parser: argparse.ArgumentParser, classes: Collection[type], without: Collection[str]) -> None:
    """One flag for each name. Where the classes differ on its type it stays text, until one of them is chosen."""
    added: dict[str, argparse.Action] = {}
    for config_class in classes:
        title = (config_class.__doc__ or "").splitlines()[0].rstrip(".")
        group = parser.add_argument_group(title)
        for field, kind in flag_fields(config_class, {}):
            if (action := added.get(field.name)) is None:
                if field.name not in without:
                    added[field.name] = _add_flag(group, field, kind)
                continue
            if field.metadata["help"] not in str(action.help):
                action.help = f"{action.help}. {title}: {field.metadata['help'].replace('%', '%%')}"
            if action.type is not (parse_bool if kind is bool else kind):
                action.type, action.metavar = str, "VALUE"
            both = action.choices and field.metadata["choices"] and action.type is kind
            action.choices = list(dict.fromkeys([*action.choices, *field.metadata["choices"]])) if both else None  # type: ignore[misc]


def _add_flag(group: Any, field: dataclasses.Field, kind: type) -> argparse.Action:
    choices, kind = field.metadata["choices"], Path if kind is tuple else kind
    return group.add_argument(
        flag_name(field.name),
        *field.metadata["aliases"],
        action=_StoreAndRecord,
        type=parse_bool if kind is bool else kind,
        default=field.default,
        choices=choices,
        metavar=None if choices else kind.__name__.upper(),
        help=field.metadata["help"].replace("%", "%%"),
    )
