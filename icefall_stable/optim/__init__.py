"""icefall's optimizer and learning-rate schedule. They need only torch, so other trainers can use them."""

from icefall_stable.optim.eden import Eden
from icefall_stable.optim.eve import Eve

__all__ = ["Eden", "Eve"]
