"""Matrix products that keep all of float32's bits, whatever the process has allowed."""

import threading
from typing import Any

import torch
from torch import Tensor

_switching = threading.Lock()  # the setting is the process's, and autograd has a thread for each device


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. Autocast would keep 8 or 11 bits of each factor, and so would TF32."""
    with torch.autocast(left.device.type, enabled=False), _switching, _WithoutTf32():
        return left @ right


def write_exact_products(*batches: tuple[Tensor, Tensor, Tensor]) -> None:
    """`out = exact_product(left, right)` for each (left, right, out), all batched. It costs the host less."""
    with _switching, _WithoutTf32():
        for left, right, out in batches:
            torch.bmm(left, right, out=out)  # autocast leaves a product with `out` alone


class _WithoutTf32:
    """torch has an old switch and a new one, and refuses to read the old once the new has overruled it."""

    def __enter__(self) -> None:
        matmul = torch.backends.cuda.matmul
        self.switch: str | None = None
        try:
            if matmul.allow_tf32:
                self.switch, self.before = "allow_tf32", torch.get_float32_matmul_precision()
                matmul.allow_tf32 = False
        except RuntimeError:
            self.switch, self.before = "fp32_precision", matmul.fp32_precision
            matmul.fp32_precision = "ieee"

    def __exit__(self, *_: Any) -> None:
        if self.switch == "fp32_precision":
            torch.backends.cuda.matmul.fp32_precision = self.before
        elif self.switch:
            torch.backends.cuda.matmul.allow_tf32 = True
            if self.before == "medium":
                torch.set_float32_matmul_precision("medium")
