"""The table of model families. Nothing else outside a family's folder names it."""

from collections.abc import Mapping
from typing import Any

from icefall_stable.errors import UserError
from icefall_stable.model.conformer.family import ConformerFamily
from icefall_stable.model.family import Family
from icefall_stable.model.pretrained.family import PretrainedFamily
from icefall_stable.model.transducer import TransducerConfig
from icefall_stable.model.zipformer.family import ZipformerFamily

FAMILIES: dict[str, Family] = {}


def register_family(family: Family) -> None:
    """Make a family known to `--encoder` and to the readers of checkpoints, in this process."""
    FAMILIES[family.name] = family


def family_named(name: object = None) -> Family:
    """Without a name, the family of runs and files that name none."""
    if name is not None and name not in FAMILIES:
        raise UserError(
            f"There is no --encoder {name}. Choose one of {', '.join(FAMILIES)}, or upgrade icefall_stable."
        )
    return next(iter(FAMILIES.values())) if name is None else FAMILIES[str(name)]


def family_of(config: TransducerConfig) -> Family:
    return family_named(config.family)


def family_in(flags: Mapping[str, Any]) -> Family | None:
    """The family that the flags name or imply, if any."""
    if flags.get("encoder"):
        return family_named(flags["encoder"])
    return next((family for family in FAMILIES.values() if family.is_implied_by(flags)), None)


register_family(ConformerFamily())
register_family(ZipformerFamily())
register_family(PretrainedFamily())
