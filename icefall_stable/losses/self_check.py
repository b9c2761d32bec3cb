"""A small problem that runs every kernel, for comparing a back end with the reference on the user's own device."""

import torch
from torch import Tensor

from icefall_stable.losses.backends import use_backend
from icefall_stable.losses.ctc import ctc_loss
from icefall_stable.losses.kernels.reference import Kernels
from icefall_stable.losses.transducer import transducer_losses

_CASES = (
    ("regular", "paper", torch.float32),
    ("modified", "paper", torch.float64),
    ("regular", "search", torch.float64),
)
# The user may have allowed TF32 or bfloat16 in float32 products.
_FROM_MATRIX_PRODUCTS = ("pruned loss", *(f"gradient of {name}" for name in ("am", "lm", "weight", "bias")))


def find_mismatch(kernels: Kernels, device: torch.device) -> str | None:
    """What `kernels` get wrong on `device`, if anything."""
    for rnnt_type, bounds, dtype in _CASES:
        expected = _solve(Kernels(), torch.device("cpu"), torch.float64, rnnt_type, bounds)
        found = _solve(kernels, device, dtype, rnnt_type, bounds)
        for name, value in expected.items():
            tolerance = 1e-8 if dtype == torch.float64 else 3e-2 if name in _FROM_MATRIX_PRODUCTS else 1e-4
            error = (found[name] - value).abs().max() / value.abs().max()
            if not error <= tolerance:
                return f"the {name} of the {rnnt_type} type is off by {error:.2g} of its largest value"
    return None


def _solve(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, rnnt_type: str, bounds: str
) -> dict[str, Tensor]:
    B, T, S, V, J = 2, 9, 6, 37, 10
    generator = torch.Generator().manual_seed(0)
    shapes = {"simple_am": (B, T, V), "simple_lm": (B, S + 1, V), "am": (B, T, J), "lm": (B, S + 1, J)}
    inputs = {
        name: torch.randn(shape, generator=generator, dtype=torch.float32).to(device, dtype).requires_grad_()
        for name, shape in {**shapes, "weight": (V, J), "bias": (V,)}.items()
    }
    symbols = torch.randint(1, V, (B, S), generator=generator).to(device)
    boundary = torch.tensor([[0, 0, S, T], [0, 0, S - 2, T - 3]], device=device)
    simple_am, simple_lm, am, lm, weight, bias = inputs.values()
    with use_backend(kernels):
        losses = transducer_losses(
            simple_am, simple_lm, am, lm, weight, bias, symbols, boundary, s_range=3, bounds=bounds, rnnt_type=rnnt_type
        )
        ctc = ctc_loss(simple_am.transpose(0, 1), symbols, boundary[:, 3], boundary[:, 2], reduction="none")
    gradients = torch.autograd.grad((losses.simple + losses.pruned + ctc).sum(), list(inputs.values()))
    results = {"simple loss": losses.simple, "pruned loss": losses.pruned, "CTC loss": ctc}
    results.update({f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)})
    return {name: value.detach().cpu().double() for name, value in results.items()}
