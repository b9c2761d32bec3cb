"""Sums of losses and frames, which add up over utterances, ranks and steps."""

from dataclasses import dataclass

from icefall_stable.training.step.objective import LOSS_NAMES


@dataclass(frozen=True)
class Totals:
    """Only utterances that were trained on (or validated) are in here, with both their losses and their frames."""

    loss: float = 0.0
    simple_loss: float = 0.0
    pruned_loss: float = 0.0
    ctc_loss: float = 0.0
    frames: float = 0.0
    utterances: float = 0.0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})

    def __mul__(self, factor: float) -> "Totals":
        return Totals(**{name: value * factor for name, value in vars(self).items()})

    def per_frame(self) -> dict[str, float]:
        """Each loss that is in use, per frame. Empty when there are no frames."""
        used = [name for name in LOSS_NAMES if name != "ctc_loss" or self.ctc_loss]
        return {name: getattr(self, name) / self.frames for name in used} if self.frames else {}

    def __str__(self) -> str:
        losses = "".join(f"{name}={value:.4g}, " for name, value in self.per_frame().items())
        return f"{losses}over {self.frames:.0f} frames"
