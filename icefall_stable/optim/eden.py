"""The learning-rate schedule that goes with Eve and ScaledAdam."""

import logging
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

logger = logging.getLogger(__name__)


class Eden:
    """lr = initial_lr * (1 + (batch / lr_batches)²)^(-1/4) * (1 + (epoch / lr_epochs)²)^(-1/4).

    Over the first `warmup_batches`, a further factor rises from `warmup_start` to 1; a Zipformer has 500 and 0.1.
    `epoch` counts finished epochs. Call `step_batch` before each step and `step_epoch` before each epoch.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_batches: float,
        lr_epochs: float,
        verbose: bool = False,
        warmup_batches: float = 0.0,
        warmup_start: float = 0.5,
    ) -> None:
        if not (lr_batches > 0 and lr_epochs > 0):
            raise ValueError(f"lr_batches and lr_epochs must be positive, not {lr_batches} and {lr_epochs}")
        if not 0 <= warmup_start <= 1:
            raise ValueError(f"warmup_start must be between 0 and 1, not {warmup_start}")
        self.optimizer = optimizer
        self.warmup_batches, self.warmup_start = warmup_batches, warmup_start
        self.lr_batches = lr_batches
        self.lr_epochs = lr_epochs
        self.verbose = verbose
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.epoch: float = 0
        self.batch = 0

    def get_lr(self) -> list[float]:
        slowdown = (1 + (self.batch / self.lr_batches) ** 2) * (1 + (self.epoch / self.lr_epochs) ** 2)
        to_go = 1 - self.batch / self.warmup_batches if self.batch < self.warmup_batches else 0.0
        return [base * slowdown**-0.25 * (1 - to_go * (1 - self.warmup_start)) for base in self.base_lrs]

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
        self.base_lrs = list(state.get("base_lrs", self.base_lrs))  # icefall's Zipformer recipe saves none
        self.epoch, self.batch = state["epoch"], state["batch"]
        self._set_lrs()

    def _set_lrs(self) -> None:
        for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = lr
        if self.verbose:
            logger.info("Epoch %s, batch %d: learning rates %s", self.epoch, self.batch, self.get_last_lr())
