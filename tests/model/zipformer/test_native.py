"""Each fast path against the plain tensor code beside it."""

import math
import random
from contextlib import nullcontext

import pytest
import torch

from icefall_stable.model import fast_paths
from icefall_stable.model.encoder import Progress
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.zipformer import swoosh
from icefall_stable.model.zipformer.attention import AttentionWeights
from icefall_stable.model.zipformer.blocks import BiasNorm
from icefall_stable.model.zipformer.config import StackSizes
from icefall_stable.model.zipformer.convolution import Depthwise
from icefall_stable.model.zipformer.embed import ImageConv, ImageDepthwise
from icefall_stable.model.zipformer.regularisers import Balancer
from icefall_stable.native.library import open_library, usable_levels
from tests.model.zipformer.helpers import make_features, make_model


@pytest.fixture(params=usable_levels("model"), autouse=True)
def level(request, monkeypatch):
    """Every build, on three threads, with scratch memory that reads as NaN."""
    library, threads = open_library("model", request.param), torch.get_num_threads()
    monkeypatch.setattr(fast_paths, "load_library", lambda part: library)
    library.handle.set_poison_scratch(1), torch.set_num_threads(3), torch.manual_seed(0)
    yield
    library.handle.set_poison_scratch(0), torch.set_num_threads(threads)


def assert_same(function, inputs, parameters=(), tolerance=2e-5):
    """Outputs and gradients, relative to the largest entry of each."""
    results = []
    for block in (nullcontext, plain_layers):
        leaves = [x.clone().requires_grad_() for x in inputs]
        with block():
            output = function(*leaves)
            incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            results.append([output, *torch.autograd.grad(output, [*leaves, *parameters], incoming, allow_unused=True)])
    for fast, plain in zip(*results, strict=True):
        assert (fast is None) == (plain is None)
        assert plain is None or (fast - plain).abs().max() <= tolerance * plain.abs().max() + 1e-6


@pytest.mark.parametrize("native", [True, False])
def test_swoosh(native, monkeypatch):
    monkeypatch.setattr(swoosh, "can_run_natively", lambda x: native)
    x, mask = torch.randn(3, 5, 21) * 8, torch.randn(3, 1, 21)
    x[0, 0, :2] = torch.tensor([-200.0, 200.0])
    assert_same(swoosh.SWOOSH_R, [x], tolerance=1e-6)
    assert_same(swoosh.SWOOSH_R, [torch.randn(2, 3, 5, 8)], tolerance=1e-6)
    for kept in (mask, None):
        assert_same(lambda *args, kept=kept: swoosh.SWOOSH_L.then_linear(*args, kept), [x, x[1, :4], x[2, :4, 0]])
    assert swoosh.SWOOSH_L(torch.full((1, 1, 3), math.nan)).isnan().all()


def test_bias_norm():
    norm = BiasNorm(19)
    norm.bias.data.normal_()
    assert_same(norm, [torch.randn(3, 7, 19)], list(norm.parameters()))


@pytest.mark.parametrize("shape", [(2, 40, 13), (2, 9, 19, 8)])
def test_balancer(shape):
    x = torch.randn(shape) * torch.linspace(0.01, 3, shape[-1]) + torch.linspace(-3, 1, shape[-1])
    assert_same(lambda x: Balancer((0.4, 0.6), (0.5, 1.0), probability=1.0)(x, 0), [x], tolerance=1e-5)


@pytest.mark.parametrize(
    "frames, kernel, zeros", [(1, 1, None), (3, 31, None), (205, 7, None), (30, 8, (7, 0)), (9, 4, (0, 0))]
)
def test_depthwise(frames, kernel, zeros):
    conv = Depthwise(21, kernel)
    assert_same(lambda x: conv(x, zeros), [torch.randn(3, frames, 21)], list(conv.parameters()))


@pytest.mark.parametrize("frames, zero_frames", [(1, 3), (70, 3), (22, 0)])
def test_image_depthwise(frames, zero_frames):
    conv = ImageDepthwise(24)
    assert_same(lambda x: conv(x, zero_frames), [torch.randn(2, frames, 19, 24)], list(conv.parameters()))


@pytest.mark.parametrize("frames", [3, 4, 14, 37])
def test_image_convolutions(frames):
    first, features = ImageConv(1, 8, 3, padding=(0, 1)), torch.randn(3, frames, 10, 1)
    assert_same(lambda: first(features), [], list(first.parameters()))
    for conv in (ImageConv(8, 32, 3, stride=2), ImageConv(32, 24, 3, stride=(1, 2))):
        assert_same(conv, [torch.randn(5, frames, 10, conv.in_channels)], list(conv.parameters()))


@pytest.mark.parametrize("frames, keys, hidden_rows", [(1, 1, 1), (21, 21, 21), (4, 37, 1)])
@pytest.mark.parametrize("with_positions, penalise", [(True, False), (True, True), (False, False)])
def test_attention_weights(frames, keys, hidden_rows, with_positions, penalise, monkeypatch):
    monkeypatch.setattr("icefall_stable.model.zipformer.attention.SCORE_PENALTY", 0.1)
    monkeypatch.setattr("icefall_stable.model.zipformer.attention.SCORE_LIMIT", 3.0)
    layer, hidden = (
        AttentionWeights(StackSizes(1, 1, 8, 8, 3, 3, 4, 4, 2, 8), 4),
        torch.rand(2, 1, hidden_rows, keys) < 0.3,
    )
    hidden[1, 0, 0] = True

    def weights(queries, keys, askers, positions):
        return layer._weights(queries, keys, askers, positions if with_positions else None, hidden, penalise)

    shapes = (2, frames, 12), (2, keys, 12), (2, frames, 6), (frames + keys, 6)
    assert_same(weights, [torch.randn(shape) for shape in shapes])


@pytest.mark.parametrize("causal", [False, True])
def test_a_whole_training_pass(causal):
    encoder, inputs = make_model(causal=causal, chunk_size="8").encoder.train(), make_features(90, 61)
    encoder.set_progress(Progress(3000))

    def output():
        random.seed(0), torch.manual_seed(0)
        return encoder(*inputs)[0]

    assert_same(output, [], [p for p in encoder.parameters() if p.requires_grad], tolerance=1e-3)
