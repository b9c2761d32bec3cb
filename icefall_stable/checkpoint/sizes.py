"""icefall's scripts need a model's sizes typed again. Here they are only compared with the checkpoint."""

from collections.abc import Mapping

from icefall_stable.checkpoint.trained import TrainedModel
from icefall_stable.errors import UserError
from icefall_stable.options import convert, flag_name


def check_sizes(trained: TrainedModel, expected: Mapping[str, object]) -> None:
    """`expected` are fields of the model's configuration, perhaps as text."""
    for name, typed in expected.items():
        actual = getattr(trained.model.config, name, None)
        if not _agree(convert(name, typed, bool) if isinstance(actual, bool) else typed, actual):
            raise UserError(
                f"{flag_name(name)} is {typed}, but {trained.sources[-1]} has {actual}. "
                "Leave the flag out: sizes are read from the checkpoint."
            )


def _agree(first: object, second: object) -> bool:
    """In a list with commas, a single number stands for all places."""
    shorter, longer = sorted((str(value).replace(" ", "").split(",") for value in (first, second)), key=len)
    return longer == shorter * (len(longer) if len(shorter) == 1 else 1)
