"""The simple loss on a GPU: three matrix products, and exponentials for a node only where its sum underflows."""

import ctypes
import functools

import pytest
import torch

from benchmarks.support.launch_count import EXACT, counting
from icefall_stable import losses
from icefall_stable.model.speed import tune_gpu
from icefall_stable.native import build, library

B, S, T, V = 2, 20, 40, 300


def problem(disagreements=0):
    """In so many frames, am favours one token by 70 nats, and lm always another."""
    generator = torch.Generator().manual_seed(0)
    am, lm = (2 * torch.randn(B, rows, V, generator=generator) for rows in (T, S + 1))
    if disagreements:
        am[0, :disagreements, 1] += 70
        lm[0, :, 2] += 70
    return lm, am, torch.randint(1, V, (B, S), generator=generator)


def loss_and_gradients(lm, am, symbols, *to):
    lm, am = (x.detach().to(*to).requires_grad_() for x in (lm, am))
    loss = losses.rnnt_loss_simple(lm, am, symbols, 0, reduction="none")
    loss.sum().backward()
    return [x.detach() for x in (loss, lm.grad, am.grad)]


def test_its_work_is_three_products_and_it_never_waits():
    lm, am, symbols = problem(disagreements=3)
    lm, am = lm.cuda(), am.cuda()
    with counting() as counts:
        loss_and_gradients(lm, am, symbols, "cuda")
    assert counts.flops == {("losses", EXACT): 3 * 2 * B * (S + 1) * T * V}
    assert not counts.waits


def test_only_a_node_that_underflows_takes_an_exponential_for_each_token(simulated):
    count = library.open_library("losses", build.CUDA).handle.count_exponentials
    count.restype = ctypes.c_int64

    def exponentials(disagreements):
        before = count()
        loss_and_gradients(*problem(disagreements), "cuda")
        return count() - before

    of_rows, swept = B * (T + S + 1) * V, B * 64 * 32
    assert of_rows <= exponentials(0) <= of_rows + swept  # the lattice takes one for each of 32 threads and 64 steps
    assert 3 * (S + 1) * V <= exponentials(3) - of_rows <= 3 * 3 * (S + 1) * V + swept


@pytest.fixture
def tf32_rounds(monkeypatch):
    """The simulated device then keeps 11 bits of each factor where TF32 is allowed, as a real one does."""
    from tests import simulated_gpu

    def product(*factors, **options):
        if torch.backends.cuda.matmul.fp32_precision == "tf32":
            factors = [(x.view(torch.int32) & -(2**13)).view(torch.float32) for x in factors]
        return torch.bmm(*factors, **options)

    if simulated_gpu.active:
        from tests.simulated_gpu.tensor import aten, gpu_only

        monkeypatch.setitem(gpu_only, aten.bmm, product)


@pytest.mark.parametrize("disagreements", [0, 3])
@pytest.mark.parametrize("switch", ["allow_tf32", "fp32_precision"])
def test_tf32_and_autocast_cost_no_accuracy(tf32_rounds, request, disagreements, switch):
    matmul, inputs = torch.backends.cuda.matmul, problem(disagreements)
    if switch == "fp32_precision" and torch.__version__ < "2.9":
        pytest.skip("needs torch 2.9")
    if switch == "fp32_precision":
        request.addfinalizer(functools.partial(setattr, matmul, switch, matmul.fp32_precision))
        matmul.fp32_precision = "tf32"
    with tune_gpu() if switch == "allow_tf32" else torch.autocast("cuda", torch.bfloat16):
        found = loss_and_gradients(*inputs, "cuda")
        assert getattr(matmul, switch) in (True, "tf32")
    for one, wanted, error in zip(found, loss_and_gradients(*inputs, torch.float64), (2e-7, 1e-5, 1e-5), strict=True):
        assert (one.cpu() - wanted).norm() < error * wanted.norm()
