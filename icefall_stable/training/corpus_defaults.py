"""Defaults that suit the size of a corpus. icefall's own suit hundreds of hours, and never warm up on one."""

from typing import Any

_HOUR = 3600.0
SMALL_CORPUS_SECONDS = 10 * _HOUR
LARGE_CORPUS_SECONDS = 80 * _HOUR


def corpus_defaults(recorded_seconds: float, epoch_seconds: float) -> dict[str, Any]:
    """`recorded_seconds` is the training speech itself; `epoch_seconds` also counts its speed-perturbed copies."""
    if recorded_seconds >= LARGE_CORPUS_SECONDS:
        return {"model_size": "stateless4", "max_duration": 200.0}
    if recorded_seconds >= SMALL_CORPUS_SECONDS:
        return {"model_size": "stateless5-M", "max_duration": 150.0, "warm_step": 1500, "num_epochs": 40}
    return _small_corpus_defaults(epoch_seconds)


def _small_corpus_defaults(epoch_seconds: float) -> dict[str, Any]:
    return {
        "model_size": "small",
        "max_duration": 30.0,
        "warm_step": 300,
        "num_workers": 0,
        "average_period": 10,
        "save_every_n": 1000,
        "keep_last_k": 3,
    }


DEMO: dict[str, Any] = {"model_size": "tiny", "num_epochs": 10}
