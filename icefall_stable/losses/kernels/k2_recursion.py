"""The installed k2's recursion, with plain torch for everything around it."""

from importlib import import_module

from torch import Tensor

from icefall_stable.losses.kernels.layout import NEVER, Output
from icefall_stable.losses.kernels.reference import Kernels


class K2Kernels(Kernels):
    name = "k2"

    def __init__(self, poison: bool = False) -> None:
        super().__init__(poison)
        # From the submodule, which `patch_k2` leaves alone.
        self._recursion = import_module("k2.mutual_information").mutual_information_recursion

    def sweep(self, px: Tensor, py: Tensor, boundary: Tensor, output: Output) -> tuple[Tensor, Tensor, Tensor]:
        if output == Output.SHARES or len(py) == 0:  # k2 has no shares to give
            return super().sweep(px, py, boundary, output)
        # A row and a frame of padding keep k2 away from empty tensors.
        padded = [x.new_full((len(x), x.shape[1] + 1, x.shape[2] + 1), NEVER) for x in (px, py)]
        padded[0][:, :-1, :-1], padded[1][:, :-1, :-1] = px, py
        total, (px_grad, py_grad) = self._recursion(*padded, boundary, return_grad=True)
        return total, px_grad[:, :-1, :-1], py_grad[:, :-1, :-1]
