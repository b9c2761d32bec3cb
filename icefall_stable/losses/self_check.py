"""A small problem that runs every kernel, for comparing a back end with the reference on the user's own device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from icefall_stable.losses.kernels.layout import NEVER, NO_TOKEN, PADDING, Output, to_band
from icefall_stable.losses.kernels.reference import Kernels, SimpleJoiner

B, T, S, V, R = 2, 9, 4, 37, 3
_TOKENS = [[5, 36, 36, 1, NO_TOKEN], [20, 7, NO_TOKEN, PADDING, PADDING]]
_BOUNDARY = [[0, 0, 4, 9], [0, 0, 2, 6]]
_CTC_LABELS = [[0, 5, 0, 36, 0, 36, 0, 1, 0], [0, 20, 0, 7, 0, 0, 0, 0, 0]]


def find_mismatch(kernels: Kernels, device: torch.device) -> str | None:
    """The first of `kernels` that is wrong on `device`, if any."""
    for rnnt_type, dtype, tolerance in (("regular", torch.float32, 1e-4), ("modified", torch.float64, 1e-8)):
        expected = _run_kernels(Kernels(), torch.device("cpu"), torch.float64, rnnt_type)
        for (name, wanted), (_, found) in zip(expected, _run_kernels(kernels, device, dtype, rnnt_type), strict=True):
            for x, y in zip(found, wanted, strict=True):
                if not torch.allclose(x.cpu().double(), y.double(), rtol=tolerance, atol=tolerance / 10):
                    return f"the kernel {name} gives wrong results in {dtype}"
    return None


def _run_kernels(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, rnnt_type: str
) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    """Each kernel's name and results. They come one at a time, so that a wrong result is never another's input."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype)

    tokens, boundary, labels, widths = (torch.tensor(x).to(device) for x in (_TOKENS, _BOUNDARY, _CTC_LABELS, [R, 2]))
    am, lm, regular = normal(B, T, V), normal(B, S + 1, V), rnnt_type == "regular"
    joiner = SimpleJoiner(am, lm, tokens, boundary, 0, regular, 0.75)
    px, py, normalizer = kernels.simple_arcs(joiner, normal(B, S + 1), normal(B, S + 1))
    yield "simple_arcs", (px, py)
    total, px_grad, py_grad = kernels.lattice(px, py, None, boundary, S, regular, Output.OCCUPANCY)
    shares = kernels.lattice(px, py, None, boundary, S, regular, Output.SHARES)[1:]
    yield "lattice", (total, px_grad, py_grad)
    yield "simple_arcs_grad", kernels.simple_arcs_grad(joiner, normalizer, px_grad, py_grad)
    yield "search_bounds", (kernels.search_bounds(*shares, boundary, widths, R, rnnt_type),)
    begin = kernels.window_bounds(px_grad, py_grad, boundary, widths, R, legacy=False)
    yield "window_bounds", (begin,)
    px, py = (to_band(arcs, begin, R, NEVER) for arcs in (px, py))
    yield "lattice", kernels.lattice(px, py, begin, boundary, S, regular, Output.OCCUPANCY)
    yield "ctc", kernels.ctc(normal(B, T, 2 * S + 1), labels, boundary)

    am, lm, tokens = am.flatten(0, 1), lm.flatten(0, 1), tokens.flatten()
    nodes = torch.arange(len(lm)).to(device)
    hidden, logits_grad = kernels.empty(lm.shape, lm), kernels.empty(lm.shape, lm)
    kernels.joiner_hidden(am, lm, nodes % 4 - 1, nodes, hidden)
    yield "joiner_hidden", (hidden,)
    token_arcs, blank_arcs, normalizer = kernels.row_arcs(lm, tokens, 0)
    yield "row_arcs", (token_arcs, blank_arcs)
    kernels.row_arcs_grad(lm, normalizer, nodes.flip(0), tokens.flip(0), 0, *normal(2, len(lm)), logits_grad)
    yield "row_arcs_grad", (logits_grad,)
    gradients = torch.zeros_like(am), torch.zeros_like(lm)
    kernels.joiner_hidden_grad(hidden, logits_grad, nodes % 4 - 1, nodes, *gradients)
    yield "joiner_hidden_grad", gradients
