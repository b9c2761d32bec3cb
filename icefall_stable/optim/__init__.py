"""icefall's optimizers and learning-rate schedule. They need only torch, so other trainers can use them."""

from icefall_stable.optim.eden import Eden
from icefall_stable.optim.eve import Eve
from icefall_stable.optim.scaled_adam import ScaledAdam

__all__ = ["Eden", "Eve", "ScaledAdam"]
