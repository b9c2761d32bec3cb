"""Matrix products that keep all of float32's bits, whatever the process has allowed."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

_switching = threading.Lock()  # the setting is the process's, and autograd has a thread for each device


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`. Autocast would keep 8 or 11 bits of each factor, and so would TF32."""
    with torch.autocast(left.device.type, enabled=False), _switching, _without_tf32():
        return left @ right


def write_exact_products(*batches: tuple[Tensor, Tensor, Tensor]) -> None:
    """`out = exact_product(left, right)` for each (left, right, out), all batched. It costs the host less."""
    with _switching, _without_tf32():
        for left, right, out in batches:
            torch.bmm(left, right, out=out)  # autocast leaves a product with `out` alone


@contextmanager
def _without_tf32() -> Iterator[None]:
    """torch has an old switch and a new one, and refuses to read the old once the new has overruled it."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as undo:
        try:
            if matmul.allow_tf32:
                if torch.get_float32_matmul_precision() == "medium":
                    undo.callback(torch.set_float32_matmul_precision, "medium")
                undo.callback(setattr, matmul, "allow_tf32", True)
                matmul.allow_tf32 = False
        except RuntimeError:
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield
