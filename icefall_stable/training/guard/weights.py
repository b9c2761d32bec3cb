"""Watching the weights: values that mean divergence, and log-scales that drift towards overflow."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from icefall_stable.common.transfer import fetch_later
from icefall_stable.optim.lists import tensor_norms
from icefall_stable.training.guard.incidents import Incident

# Eve holds a tensor's RMS near 0.1, and cannot push it past lr / weight_decay, which is 3 by default.
MAX_WEIGHT_RMS = 30.0
# exp overflows float32 at 88.7. Healthy log-scales stay within about ±10.
_FIRST_DRIFT_WARNING = 15.0
_DRIFT_BETWEEN_WARNINGS = 10.0
_MAX_LOG_SCALE = 88.0


class WeightCheck:
    """Finds a tensor that is not finite or has blown up, with one batched call."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.names, self.tensors = list(tensors), list(tensors.values())
        self.root_sizes = torch.tensor([tensor.numel() ** 0.5 for tensor in self.tensors])
        self.limits = torch.where(self.root_sizes > 1, MAX_WEIGHT_RMS, _MAX_LOG_SCALE)

    def fault(self) -> str | None:
        return self.start()()

    def start(self) -> Callable[[], str | None]:
        """Queue the measurement. Calling the result gives the fault, so a pass in between can do the waiting."""
        norms = fetch_later(tensor_norms(self.tensors))
        return cache(lambda: self._describe(norms() / self.root_sizes))

    def _describe(self, rms: Tensor) -> str | None:
        bad = (~(rms <= self.limits)).nonzero().flatten().tolist()
        if not bad:
            return None
        name, tensor = self.names[bad[0]], self.tensors[bad[0]]
        others = f" (and {len(bad) - 1} more tensors)" if len(bad) > 1 else ""
        if not tensor.isfinite().all():
            return f"{name} is not finite{others}"
        if tensor.numel() == 1:
            return f"{name} is {tensor.item():.1f}, where its exponential leaves float32's range{others}"
        return f"{name} has an RMS of {float(rms[bad[0]]):.3g} where about 0.1 is normal{others}"


class ScaleWatch:
    """Summarises the log-scales, and warns each time that one has drifted another long way."""

    def __init__(self, scales: Mapping[str, Tensor], bounds: tuple[float, float] | None) -> None:
        self.scales = scales
        self.bounds = bounds
        self._next_warning = dict.fromkeys(scales, _FIRST_DRIFT_WARNING)

    def values(self) -> dict[str, float]:
        values = (
            torch.stack([scale.detach().reshape(()) for scale in self.scales.values()]).tolist() if self.scales else []
        )
        return dict(zip(self.scales, values, strict=True))

    def at_clamp(self, values: Mapping[str, float]) -> list[str]:
        if self.bounds is None:
            return []
        low, high = self.bounds
        # A scale that is held by the clamp still moves off it for a few steps at a time.
        return [name for name, value in values.items() if not low + 0.01 < value < high - 0.01]

    def drift(self, values: Mapping[str, float]) -> Incident | None:
        drifted = {name: value for name, value in values.items() if abs(value) >= self._next_warning[name]}
        if not drifted:
            return None
        self._next_warning.update({name: abs(value) + _DRIFT_BETWEEN_WARNINGS for name, value in drifted.items()})
        listed = ", ".join(f"{name} = {value:.1f}" for name, value in drifted.items())
        advice = "float32 overflows near 88. Restart with the default clamp, which moves them back without harm"
        return Incident("scale-drift", "warn", f"log-scales are drifting: {listed}; {advice}")
