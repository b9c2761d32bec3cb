"""The depthwise convolution's CUDA kernels, against torch's convolution in float64."""

import pytest
import torch
import torch.nn.functional as F

from icefall_stable.model.depthwise import depthwise, suits_depthwise_kernels
from icefall_stable.model.fast_paths import plain_layers
from tests import simulated_gpu

# The shape of x, the taps, the margins and the stride.
SMALL = [
    ((2, 37, 72), (31,), (15, 15), 1),
    ((3, 5, 8), (15,), (14, 0), 1),
    ((2, 70, 6), (9,), (0, 0), 1),
    ((9, 2, 8), (2,), (0, 0), 1),
    ((2, 15, 5, 8), (7, 7), (0, 3, 3, 3), 1),
    ((2, 20, 6, 8), (3, 3), (1, 1, 1, 1), 2),
    ((1, 19, 7, 66), (3, 3), (2, 1, 2, 1), 2),
]
LARGE = [
    ((71, 348, 512), (31,), (15, 15), 1),
    ((21, 180, 1024), (9,), (4, 4), 1),
    ((8, 697, 19, 128), (7, 7), (3, 3, 3, 3), 1),
    ((4, 701, 64, 256), (3, 3), (1, 1, 1, 1), 2),
]


def reference(x, weight, bias, margins, stride):
    padded = F.pad(x.movedim(-1, 1), (*margins[2:], *margins[:2])).contiguous()
    return (F.conv1d if x.dim() == 3 else F.conv2d)(padded, weight, bias, stride, groups=x.size(-1)).movedim(1, -1)


def results(function, inputs, *geometry):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    y = function(*inputs, *geometry)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(y)
    return [tensor.cpu().double() for tensor in (y.detach(), *torch.autograd.grad(y, inputs, grad))]


def assert_agrees(shape, taps, margins, stride, dtype=torch.float32, weight_dtype=torch.float32):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(shape), torch.randn(shape[-1], 1, *taps), torch.randn(shape[-1])
    inputs = x.to(dtype).cuda(), weight.to(weight_dtype).cuda(), bias.to(weight_dtype).cuda()
    exact = [(tensor.cpu() if simulated_gpu.active else tensor).double() for tensor in inputs]
    pairs = zip(results(depthwise, inputs, margins, stride), results(reference, exact, margins, stride), strict=True)
    for (got, wanted), held in zip(pairs, (dtype, dtype, weight_dtype, weight_dtype), strict=True):
        torch.testing.assert_close(got, wanted, rtol=torch.finfo(held).eps, atol=1e-5 * wanted.abs().max().item())


@pytest.mark.parametrize("case", SMALL if simulated_gpu.active else SMALL + LARGE, ids=str)
def test_outputs_and_gradients(case):
    assert suits_depthwise_kernels(torch.ones(1, case[0][-1], device="cuda"), torch.ones(1, 1, *case[1]))
    assert_agrees(*case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_either_kind_of_weight(dtype):
    assert_agrees(*SMALL[1], dtype)
    assert_agrees(*SMALL[5], dtype, dtype)


def test_what_the_kernels_cannot_take_runs_in_torch():
    assert_agrees((2, 9, 5), (3,), (2, 0), 1)
    assert_agrees((2, 9, 8), (65,), (32, 32), 1)
    with plain_layers():
        assert_agrees(*SMALL[4])
        assert_agrees(*SMALL[6])


def test_a_nan_reaches_just_the_frames_that_read_it():
    x = torch.ones(1, 30, 8)
    x[0, 12, 3] = torch.nan
    with torch.autocast("cuda", torch.bfloat16):
        y = depthwise(x.cuda(), torch.ones(8, 1, 9, device="cuda"), None, (4, 4))
    assert y.dtype == torch.bfloat16 and y.isnan().nonzero().tolist() == [[0, t, 3] for t in range(8, 17)]
