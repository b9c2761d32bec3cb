"""The one trainer, with its guard, checkpoints, dumps and metrics."""
