"""The learning-rate schedule that goes with Eve."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

logger = logging.getLogger(__name__)


class Eden:
    """lr = initial_lr * (1 + (batch / lr_batches)²)^(-1/4) * (1 + (epoch / lr_epochs)²)^(-1/4).

    `epoch` counts finished epochs. Call `step_batch` before each step and `step_epoch` before each epoch.
    """

    def __init__(self, optimizer: Optimizer, lr_batches: float, lr_epochs: float, verbose: bool = False) -> None:
        if not (lr_batches > 0 and lr_epochs > 0):
            raise ValueError(f"lr_batches and lr_epochs must be positive, not {lr_batches} and {lr_epochs}")
        self.optimizer = optimizer
        self.lr_batches = lr_batches
        self.lr_epochs = lr_epochs
        self.verbose = verbose
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.epoch: float = 0
        self.batch = 0

    def get_lr(self) -> list[float]:
        slowdown = (1 + (self.batch / self.lr_batches) ** 2) * (1 + (self.epoch / self.lr_epochs) ** 2)
        return [base * slowdown**-0.25 for base in self.base_lrs]

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step_batch(self, batch: int | None = None) -> None:
        """Set the count of batches since the start of training, or add one to it."""
        self.batch = self.batch + 1 if batch is None else batch
        self._set_lrs()

    def step_epoch(self, epoch: float | None = None) -> None:
        """Set the count of finished epochs, or add one to it."""
        self.epoch = self.epoch + 1 if epoch is None else epoch
        self._set_lrs()

    def state_dict(self) -> dict[str, Any]:
        return {"base_lrs": list(self.base_lrs), "epoch": self.epoch, "batch": self.batch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.base_lrs, self.epoch, self.batch = list(state["base_lrs"]), state["epoch"], state["batch"]
        self._set_lrs()

    def _set_lrs(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr
        if self.verbose:
            logger.info("Epoch %s, batch %d: learning rates %s", self.epoch, self.batch, self.get_last_lr())
