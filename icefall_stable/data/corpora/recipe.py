"""What a recipe's prepare.sh needs to know of its corpus."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from icefall_stable.data.preparation.config import PrepareConfig


class Recipe(NamedTuple):
    options: type  # its own flags
    prepare: Callable[[Any, PrepareConfig], None]  # with an instance of those
    defaults: Callable[[Any], Mapping[str, Any]] = lambda _: {}  # for these options, where the pipeline's differ
    unused: tuple[str, ...] = ("uncertain_text",)  # the pipeline's flags that it has no use for
