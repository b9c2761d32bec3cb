"""A small problem that runs every kernel, for comparing a back end with the reference on the user's own device."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor

from icefall_stable.losses.kernels.layout import NEVER, NO_TOKEN, PADDING, NodeBand, NodeOutput, Output, to_band
from icefall_stable.losses.kernels.reference import Kernels, SimpleJoiner

B, T, S, V, R = 2, 9, 4, 37, 3
_TOKENS = [[5, 36, 36, 1, NO_TOKEN], [20, 7, NO_TOKEN, PADDING, PADDING]]
_BOUNDARY = [[0, 0, 4, 9], [0, 0, 2, 6]]
_CTC_LABELS = [[0, 5, 0, 36, 0, 36, 0, 1, 0], [0, 20, 0, 7, 0, 0, 0, 0, 0]]

Results = Iterator[tuple[str, tuple[Tensor, ...]]]  # one kernel at a time, so that a wrong result is no other's input

_CASES = (
    (torch.float32, "regular", "tanh", 1e-4),
    (torch.float64, "modified", "relu", 1e-8),
    (torch.float16, None, "relu", 2e-3),
    (torch.bfloat16, None, "tanh", 1e-2),
)


def find_mismatch(kernels: Kernels, device: torch.device) -> str | None:
    """The first of `kernels` that is wrong on `device`, if any."""
    for dtype, rnnt_type, activation, tolerance in _CASES:
        expected, found = (
            chain(
                _joiner_kernels(*setting, activation),
                _simple_kernels(*setting, rnnt_type == "regular"),
                _lattice_kernels(*setting, rnnt_type) if rnnt_type else (),
            )
            for setting in ((Kernels(), torch.device("cpu"), torch.float64), (kernels, device, dtype))
        )
        for (name, results), (_, wanted) in zip(found, expected, strict=True):
            for x, y in zip(results, wanted, strict=True):
                if not torch.allclose(x.cpu().double(), y.double(), rtol=tolerance, atol=tolerance / 10):
                    return f"the kernel {name} gives wrong results in {dtype}"
    return None


def _exact_values(device: torch.device, *shape: int) -> Tensor:
    """Numbers from -2 to 2 that every dtype holds."""
    return torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(0)).to(device) / 64


def _simple_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype, regular: bool) -> Results:
    tokens, boundary = (torch.tensor(x).to(device) for x in (_TOKENS, _BOUNDARY))
    wide = torch.promote_types(dtype, torch.float32)
    am, lm = _exact_values(device, B, T + S + 1, V).to(dtype if kernels.reads_half else wide).split([T, S + 1], dim=1)
    joiner = SimpleJoiner(am.contiguous(), lm.contiguous(), tokens, boundary, 0, regular, 0.75)
    px, py, *saved = kernels.smoothed_arcs(joiner, 0.25)
    yield "simple_arcs", (px, py)
    arc_grads = (_exact_values(device, *x.shape).to(wide) for x in (px, py))
    am_grad, lm_grad, second_term = kernels.smoothed_arcs_grad(joiner, 0.25, saved, *arc_grads)
    yield "simple_arcs_grad", (am_grad, lm_grad if second_term is None else lm_grad + second_term)


def _lattice_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype, rnnt_type: str) -> Results:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype)

    tokens, boundary, labels, widths = (torch.tensor(x).to(device) for x in (_TOKENS, _BOUNDARY, _CTC_LABELS, [R, 2]))
    regular, weights = rnnt_type == "regular", normal(B)
    px, py = normal(B, S, T + regular), normal(B, S + 1, T)
    total, px_grad, py_grad = kernels.lattice(px, py, None, boundary, S, regular, Output.OCCUPANCY)
    shares = kernels.lattice(px, py, None, boundary, S, regular, Output.SHARES)[1:]
    yield "lattice", (total, px_grad, py_grad)
    yield "weigh", (kernels.weigh(py_grad, weights, -1.0),)
    yield "search_bounds", (kernels.search_bounds(*shares, boundary, widths, R, rnnt_type),)
    begin = kernels.window_bounds(px_grad, py_grad, boundary, widths, R, legacy=False)
    yield "window_bounds", (begin,)
    px, py = (to_band(arcs, begin, R, NEVER) for arcs in (px, py))
    yield "lattice", kernels.lattice(px, py, begin, boundary, S, regular, Output.OCCUPANCY)
    durations = (0, 1, 3) if regular else ()
    scores = normal(B, T, S + 1, 2 + len(durations))
    for output in (NodeOutput.GRADIENT, NodeOutput.PRIORITY):
        yield "duration_lattice", kernels.duration_lattice(scores, boundary, durations, 0.05, output)
    yield "ctc", kernels.ctc(normal(B, T, 2 * S + 1), labels, boundary)
    starts = torch.tensor([0, R * 9, R * 9 + 2 * 6]).to(device)
    nodes = kernels.band_nodes(begin, tokens, boundary, starts, widths, R, N := R * 9 + 2 * 6)
    yield "band_nodes", nodes
    band = NodeBand(nodes[-1], begin, boundary, S, R, rnnt_type, 0.1)
    losses, arc_grads = kernels.node_lattice(normal(N), normal(N), band, with_gradients=True)
    yield "node_lattice", (losses, arc_grads)
    yield "weigh_nodes", kernels.weigh_nodes(normal(2, N), weights, nodes[0], nodes[1])


def _joiner_kernels(kernels: Kernels, device: torch.device, dtype: torch.dtype, activation: str) -> Results:
    """`dtype` is that of the matrix products. The inputs are exact in any of them."""
    tokens, wide = torch.tensor(_TOKENS).flatten().to(device), torch.promote_types(dtype, torch.float32)
    values = _exact_values(device, 4, N := len(tokens), V)
    (am, lm), (logits, hidden_grad) = values[:2].to(wide), values[2:].to(dtype)
    lm_rows = torch.arange(N).to(device)
    am_rows, out = lm_rows % 4 - 1, kernels.empty((N, V), logits)

    yield "output_layer", kernels.output_layer(am, lm[:, 0], N + 2, dtype)
    kernels.joiner_hidden(am, lm, am_rows, lm_rows, out, activation)
    yield "joiner_hidden", (out,)
    token_arcs, blank_arcs, normalizer = kernels.row_arcs(logits, tokens, 0)
    yield "row_arcs", (token_arcs, blank_arcs)
    kernels.row_arcs_grad(logits, normalizer, lm_rows.flip(0), tokens.flip(0), 0, am[:, 0], lm[:, 0], out)
    yield "row_arcs_grad", (out,)
    gradients = torch.zeros_like(am), torch.zeros_like(lm)
    kernels.joiner_hidden_grad(logits, hidden_grad, am_rows, lm_rows, *gradients, activation)
    yield "joiner_hidden_grad", gradients
