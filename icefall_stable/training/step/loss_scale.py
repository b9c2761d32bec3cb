"""The factor that keeps float16 gradients in range."""

from typing import Any

_INITIAL = 2.0**16
_GROWTH_INTERVAL = 2000
# A gradient that is still not finite at this scale has not merely overflowed.
MIN_LOSS_SCALE = 2.0**-6
BACKOFF = 0.25


class LossScale:
    """Like torch's GradScaler, whose state it shares. An overflowing batch is run again at a lower scale, not lost."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = _INITIAL if enabled else 1.0
        self._steps_without_overflow = 0

    def update(self, scale_that_worked: float) -> None:
        if not self.enabled:
            return
        self._steps_without_overflow += 1
        if scale_that_worked < self.value:
            self.value, self._steps_without_overflow = scale_that_worked, 0
        elif self._steps_without_overflow >= _GROWTH_INTERVAL:
            self.value, self._steps_without_overflow = 2 * self.value, 0

    def state_dict(self) -> dict[str, Any]:
        if not self.enabled:
            return {}
        return {
            "scale": self.value,
            "growth_factor": 2.0,
            "backoff_factor": BACKOFF,
            "growth_interval": _GROWTH_INTERVAL,
            "_growth_tracker": self._steps_without_overflow,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state:
            self.value = max(float(state["scale"]), MIN_LOSS_SCALE)
            self._steps_without_overflow = int(state["_growth_tracker"])
