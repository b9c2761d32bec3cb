"""The fused joiner's activations, and the error of its products on tensor cores."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from icefall_stable import losses
from icefall_stable.losses import joiner
from tests import simulated_gpu
from tests.losses.oracle import TYPES, assert_close, loss_inputs, make_problem, with_gradients

# The largest errors against float64: of each loss, and of each gradient in the L2 norm.
STATED_ERRORS = {"tf32": (1e-3, 4e-3), torch.float16: (2e-4, 4e-3), torch.bfloat16: (2e-3, 3e-2)}
HALVES = [torch.float16, torch.bfloat16]
needs_halves = pytest.mark.skipif(torch.__version__ < "2.2", reason="this torch sums half-precision products badly")
PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)


def fused_loss(api, p, weights=None, **settings):
    rest = (p.symbols, p.ranges, p.blank, p.boundary, "none")
    return with_gradients(
        lambda x: api.fused_pruned_loss(*x, *rest, rnnt_type=p.rnnt_type, **settings), loss_inputs("fused", p), weights
    )


def plain_loss(p, activation, weights=None):
    """In float64, from a joiner that is written out."""

    def loss(inputs):
        hidden = getattr(torch, activation)(torch.add(*losses.do_rnnt_pruning(*inputs[:2], p.ranges)))
        logits = F.linear(hidden, *inputs[2:])
        return losses.rnnt_loss_pruned(logits, p.symbols, p.ranges, p.blank, p.boundary, p.rnnt_type, reduction="none")

    with losses.use_backend("torch"):
        return with_gradients(loss, loss_inputs("fused", p.cast(torch.float64)), weights)


def assert_within_stated_error(found, expected, precision):
    most_in_loss, most_in_gradient = STATED_ERRORS[precision]
    in_loss = ((found[0] - expected[0]) / expected[0]).abs().max()
    in_gradient = max((x - y).norm() / y.norm() for x, y in zip(found[1:], expected[1:], strict=True))
    print(f"{precision}: {in_loss:.1e} in a loss, {in_gradient:.1e} in a gradient")
    assert in_loss < most_in_loss and in_gradient < most_in_gradient
    assert in_gradient > most_in_gradient / 100, "the products did not run in that precision"


class Products(TorchDispatchMode):
    """Lists the factors of each matrix product. With `tf32` it cuts them to TF32's 10 fraction bits, as cuBLAS may."""

    def __init__(self, tf32=False):
        super().__init__()
        self.tf32, self.factors = tf32, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in PRODUCTS:
            self.factors.append(args[-2:])
            if self.tf32:
                args = (*args[:-2], *((x.view(torch.int32) & -(1 << 13)).view(torch.float32) for x in args[-2:]))
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def confident():
    """A joiner whose logits have a standard deviation of 3, with its results for each activation."""
    p = make_problem([(9, 30), (4, 17)], vocab_size=125, s_range=5)
    p = p.replace(weight=4 * p.weight)
    return p, {activation: plain_loss(p, activation) for activation in ("tanh", "relu")}


@pytest.mark.parametrize("rnnt_type", TYPES)
def test_relu(api, rnnt_type):
    p = make_problem([(5, 9), (2, 4), (3, 6)], rnnt_type, vocab_size=21, blank=20)
    for weights in (None, [1.0, 0.0, -2.0]):
        found = fused_loss(api, p.padded_with(math.nan), weights, activation="relu")
        assert_close(found, plain_loss(p, "relu", weights))


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("dtype", HALVES)
@needs_halves
def test_the_error_of_half_precision_products(api, confident, dtype, activation):
    p, expected = confident
    found = fused_loss(api, p, activation=activation, product_dtype=dtype)
    assert all(x.dtype == torch.float32 for x in found)
    assert_within_stated_error(found, expected[activation], dtype)


def test_the_error_of_tf32_products(api, confident, request):
    p, expected = confident
    if api.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "allow_tf32", matmul.allow_tf32))
    matmul.allow_tf32 = True
    with Products(tf32=api.device.type == "cpu" or simulated_gpu.active):
        found = fused_loss(api, p)
    assert_within_stated_error(found, expected["tanh"], "tf32")


@pytest.mark.parametrize("api", ["emulated"], indirect=True)
@pytest.mark.parametrize(("chunk_nodes", "count"), [(39, 3), (38, 3 + 4)])
@needs_halves
def test_a_gpu_gets_few_products_in_half_precision_with_aligned_rows(api, monkeypatch, chunk_nodes, count):
    monkeypatch.setattr(joiner, "chunk_nodes", lambda *_, **__: chunk_nodes)  # of 39; only the last piece is kept
    p = make_problem([(5, 9), (2, 4)], vocab_size=21)
    p = p.replace(am=p.am[..., :16], lm=p.lm[..., :16], weight=p.weight[:, :16])
    with Products() as products:
        fused_loss(api, p, [1.0, 2.0], product_dtype=torch.bfloat16)
    assert len(products.factors) == count
    assert all(x.dtype == torch.bfloat16 and max(x.stride()) % 8 == 0 for pair in products.factors for x in pair)


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=needs_halves)])
def test_nan_stays_in_its_utterance_in_many_pieces(api, monkeypatch, dtype, activation):
    monkeypatch.setattr(joiner, "CHUNK_BYTES", {"cpu": 0, "other": 0})
    monkeypatch.setattr(joiner, "LEAST_CHUNK_NODES", 11)
    p = make_problem([(4, 7), (2, 4), (3, 6)])
    spoiled, weights = p.padded_with(math.nan), [1.0, 0.0, 1.0]
    spoiled.am[1, 2, 3] = math.nan
    found = fused_loss(api, spoiled, weights, activation=activation, product_dtype=dtype)
    assert found[0].isnan().tolist() == [False, True, False]
    assert_close(found[1:], plain_loss(p, activation, weights)[1:], 2e-2 if dtype else 2e-5)


@pytest.mark.parametrize("width", [16, 13])
@pytest.mark.parametrize("dtype", HALVES)
@needs_halves
def test_inputs_in_the_products_dtype_give_what_their_wide_copies_do(api, dtype, width):
    p = make_problem([(5, 9), (2, 4)], vocab_size=21)
    p = p.replace(am=p.am[..., :width].to(dtype), lm=p.lm[..., :width].to(dtype), weight=p.weight[:, :width])
    found, expected = (fused_loss(api, x, [1.0, -2.0], product_dtype=dtype) for x in (p, p.cast(torch.float32)))
    assert [x.dtype for x in found] == [torch.float32, dtype, dtype, torch.float32, torch.float32]
    assert_close(found[1:3], expected[1:3], torch.finfo(dtype).eps)
    assert_close([found[0], *found[3:]], [expected[0], *expected[3:]], 1e-6)


def test_deterministic_mode_gives_the_same_bits_each_time(api, confident, request, monkeypatch):
    p, expected = confident
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    request.addfinalizer(partial(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled()))
    torch.use_deterministic_algorithms(True)
    found = fused_loss(api, p)
    assert_close(found, expected["tanh"])
    assert_close(found, fused_loss(api, p), 0.0)


@needs_halves
def test_transducer_losses_passes_the_settings_on(api):
    p, settings = make_problem([(5, 9), (2, 4)]), {"activation": "relu", "product_dtype": torch.bfloat16}
    result = api.transducer_losses(p.am, p.lm, *loss_inputs("fused", p), p.symbols, p.boundary, s_range=3, **settings)
    p = p.replace(ranges=result.begin[:, :, None] + torch.arange(3))
    assert_close([result.pruned], fused_loss(api, p, **settings)[:1], 1e-6)


def test_mistakes_name_the_argument():
    p = make_problem([(2, 3)])
    with pytest.raises(ValueError, match=r"^activation"):
        fused_loss(losses, p, activation="gelu")
    for problem, dtype in ((p, "bf16"), (p.cast(torch.float64), torch.float16)):
        with pytest.raises(ValueError, match=r"^product_dtype"):
            fused_loss(losses, problem, product_dtype=dtype)


@pytest.mark.k2
@pytest.mark.skipif(torch.__version__ >= "2.2", reason="needs the old torch of k2's environment")
def test_an_old_torch_is_refused_half_precision_on_the_cpu():
    with pytest.raises(ValueError, match=r"^product_dtype needs a GPU"):
        fused_loss(losses, make_problem([(2, 3)]), product_dtype=torch.bfloat16)
