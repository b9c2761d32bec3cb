"""Making programs that call k2's transducer losses use these."""

from importlib import import_module
from types import ModuleType
from typing import Any

from icefall_stable.losses import bounds, pruned, recursion, simple
from icefall_stable.losses.backends import K2_REMEDY, BackendError

_REPLACEMENTS = (
    *(bounds.get_rnnt_prune_ranges, bounds.get_rnnt_prune_ranges_deprecated, recursion.mutual_information_recursion),
    *(simple.get_rnnt_logprobs, simple.get_rnnt_logprobs_smoothed, simple.rnnt_loss_simple, simple.rnnt_loss_smoothed),
    *(pruned.get_rnnt_logprobs_joint, pruned.get_rnnt_logprobs_pruned, pruned.rnnt_loss, pruned.rnnt_loss_pruned),
    *(pruned.do_rnnt_pruning, pruned.get_hat_logprobs_pruned, recursion.joint_mutual_information_recursion),
)
K2_NAMES = tuple(function.__name__ for function in _REPLACEMENTS)

_originals: dict[tuple[ModuleType, str], Any] = {}


def patch_k2() -> None:
    """From here on, `k2.rnnt_loss_smoothed` and its relatives are this package's. Calling it again does nothing.

    A name that was already copied with `from k2 import ...` keeps k2's function, so call this first.
    """
    try:
        modules = [import_module("k2"), import_module("k2.rnnt_loss")]
    except Exception as error:  # a k2 built for another torch fails in many ways
        raise BackendError(
            f"There is no k2 to patch ({error}). Either {K2_REMEDY}, or call the same names in icefall_stable.losses."
        ) from error
    for module in modules:
        for name, function in zip(K2_NAMES, _REPLACEMENTS, strict=True):
            if hasattr(module, name):
                _originals.setdefault((module, name), getattr(module, name))
                setattr(module, name, function)


def unpatch_k2() -> None:
    """Give k2 its own functions back. It does nothing if k2 is not patched."""
    while _originals:
        (module, name), function = _originals.popitem()
        setattr(module, name, function)
