"""Fields of configuration dataclasses, from which the command-line flags are generated."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from icefall_stable.errors import UserError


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
