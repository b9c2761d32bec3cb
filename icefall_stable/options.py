"""Fields of configuration dataclasses, from which the command-line flags are generated."""

import dataclasses
import math
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from icefall_stable.errors import UserError

Config = TypeVar("Config")


def option(
    default: Any,
    help: str,
    *,
    choices: Sequence[Any] | None = None,
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> Any:
    """A field that becomes a flag. `minimum` and `maximum` are inclusive bounds; `above` is an exclusive one."""
    metadata = {"help": help, "choices": choices, "minimum": minimum, "above": above, "maximum": maximum}
    return dataclasses.field(default=default, metadata=metadata)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def value_type(hint: Any) -> Any:
    """The type `X` of a field annotated `X` or `X | None`."""
    return next((member for member in typing.get_args(hint) if member is not type(None)), hint)


def config_from_values(config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """Build a nested configuration from one flat mapping of field names. Missing fields keep their defaults."""
    hints = typing.get_type_hints(config_class)
    arguments = {}
    for field in dataclasses.fields(config_class):  # type: ignore[arg-type]
        if dataclasses.is_dataclass(hints[field.name]):
            arguments[field.name] = config_from_values(hints[field.name], values)
        elif field.name in values:
            value = values[field.name]
            is_path = value is not None and value_type(hints[field.name]) is Path
            arguments[field.name] = Path(value) if is_path else value
    return config_class(**arguments)


def config_values(config: Any) -> dict[str, Any]:
    """The inverse of `config_from_values`. Paths become text, so that the result can be stored as plain data."""
    values = {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            values.update(config_values(value))
        else:
            values[field.name] = str(value) if isinstance(value, Path) else value
    return values


def check_options(config: Any) -> None:
    """Refuse values outside the choices and bounds of their fields. Call it from `__post_init__`."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.metadata and value is not None and (rule := _broken_rule(value, **field.metadata)):
            raise UserError(f"{flag_name(field.name)} must be {rule}, not {value}.")


def _broken_rule(
    value: Any, choices: Sequence[Any] | None, minimum: Any, above: Any, maximum: Any, **_: Any
) -> str | None:
    if choices is not None and value not in choices:
        return "one of " + ", ".join(map(str, choices))
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if minimum is not None and value < minimum:
        return f"at least {minimum}"
    if above is not None and value <= above:
        return f"more than {above}"
    if maximum is not None and value > maximum:
        return f"at most {maximum}"
    return None
