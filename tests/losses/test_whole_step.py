"""A usual training step on a GPU takes a shorter way, which must give what the general one does."""

import math
import random

import pytest
import torch

from icefall_stable.losses import joiner, transducer, use_backend, whole_step
from tests.losses.oracle import assert_close, make_problem, scramble_strides
from tests.losses.test_joiner import needs_halves

pytestmark = pytest.mark.parametrize("api", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
SIZES = [(4, 7), (2, 4), (3, 6)]


@pytest.fixture
def steps(monkeypatch):
    """Has an entry for each forward pass that took the shorter way."""
    taken, forward = [], whole_step._forward
    monkeypatch.setattr(whole_step, "_forward", lambda *args: taken.append(1) or forward(*args))
    return taken


def inputs_of(api, p, dtype=torch.float32, width=5):
    wide = torch.promote_types(dtype, torch.float32)
    halves, layer = (p.am, p.lm, p.am[..., :width], p.lm[..., :width]), (p.weight[:, :width], p.bias)
    inputs = [x.to(api.device, dtype) for x in halves] + [x.to(api.device, wide) for x in layer]
    return [x.detach().requires_grad_() for x in inputs]


def call(api, p, inputs, **settings):
    """With the integers on the host."""
    settings = {"termination_symbol": p.blank, "rnnt_type": p.rnnt_type, "product_dtype": inputs[0].dtype, **settings}
    with use_backend(api.kernels):
        return transducer.transducer_losses(*inputs, p.symbols, p.boundary, **settings)


def everything(api, p, inputs, weights, **settings):
    result, weights = call(api, p, inputs, **settings), torch.tensor(weights).to(inputs[4])
    gradients = torch.autograd.grad([result.simple, result.pruned], inputs, weights.unbind())
    return [x.detach().cpu() for x in (*vars(result).values(), *gradients)]


@pytest.mark.parametrize("seed", range(16))
@needs_halves
def test_it_equals_the_general_way(api, steps, monkeypatch, seed):
    rng, dtype = random.Random(seed), [torch.float32, torch.bfloat16, torch.float64, torch.float16][seed % 4]
    sizes = [(rng.randint(1, 9), rng.randint(1, 12)), *((rng.randint(0, 9), rng.randint(0, 6)) for _ in range(2))]
    starts = [(0, 0), *((rng.randint(0, s), rng.randint(0, t)) for s, t in sizes[1:])] if seed % 3 == 0 else None
    V, rnnt_type, std = rng.choice([8, 21, 40]), rng.choice(["regular", "modified"]), rng.choice([1.0, 1.0, 30.0])
    p = make_problem(sizes, rnnt_type, V, std=std, seed=seed, blank=rng.randrange(V), starts=starts)
    p = p.padded_with(math.nan, symbol=10**12)
    p = p.replace(symbols=scramble_strides(p.symbols, rng), boundary=scramble_strides(p.boundary, rng))
    if seed % 5 == 0:
        p.am[1] = math.nan
    weights = [[1.0, 0.0, -2.0], [0.5, 0.0 if seed % 5 == 0 else 3.0, 1.0]]
    settings = {
        "s_range": rng.choice([1, 3, 10**30]),
        "bounds": rng.choice(["paper", "legacy"]),
        "activation": rng.choice(["tanh", "relu"]),
        "lm_only_scale": rng.choice([0, 0.25, 1.0]),
    }
    inputs = inputs_of(api, p, dtype, rng.choice([5, 8]))
    found = everything(api, p, inputs, weights, **settings)
    monkeypatch.setattr(transducer, "whole_step", lambda *_: None)
    expected = everything(api, p, inputs, weights, **settings)
    assert len(steps) == 1 and [x.dtype for x in found] == [x.dtype for x in expected]
    assert_close(found[:6], expected[:6], 0.0, equal_nan=True)
    assert_close(found[6:], expected[6:], max(torch.finfo(dtype).eps, 1e-6))  # atomic additions come in any order


def test_each_loss_backwards_in_turn(api, steps):
    """Outside the test mode, whose allocations differ."""
    api.kernels.poison = False
    p = make_problem(SIZES)
    inputs = inputs_of(api, p)
    result = call(api, p, inputs)
    with torch.autocast(api.device.type, torch.bfloat16):
        for loss in (result.simple, result.pruned):
            loss.sum().backward(retain_graph=True)
    assert len(steps) == 2
    assert_close([x.grad.cpu() for x in inputs], everything(api, p, inputs, [[1.0] * 3] * 2)[6:], 1e-6)


def test_other_steps_go_the_general_way(api, steps, monkeypatch):
    p = make_problem(SIZES)
    inputs = inputs_of(api, p)
    for name, value in (
        ("bounds", "search"),
        ("rnnt_type", "constrained"),
        ("am_only_scale", 0.1),
        ("delay_penalty", 1),
    ):
        call(api, p, inputs, **{name: value})
    call(api, p, [*inputs[:4], inputs[4].detach(), inputs[5]])
    call(api, p, [*inputs[:2], inputs[2].double(), *inputs[3:]], product_dtype=None)
    call(api, p.replace(symbols=p.symbols.int()), inputs)
    monkeypatch.setattr(joiner, "chunk_nodes", lambda *_: 20)
    call(api, p, inputs)
    assert not steps


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("symbols", value) for value in (-1, 7)),
        *(("boundary", value) for value in ((-1, 0, 2, 4), (3, 0, 2, 4), (0, 0, 5, 4), (0, 5, 2, 4), (0, 0, 2, 8))),
        *(("termination_symbol", value) for value in (7, 0.0)),
        *{"s_range": 0, "lm_only_scale": 1.5, "bounds": "best", "activation": "gelu", "product_dtype": "bf16"}.items(),
    ],
)
def test_mistakes_name_the_argument(api, argument, value):
    p, settings = make_problem(SIZES), {}
    if argument in ("symbols", "boundary"):
        getattr(p, argument)[1] = torch.tensor(value)
    else:
        settings[argument] = value
    with pytest.raises(ValueError, match=f"^{argument}"):
        call(api, p, inputs_of(api, p), **settings)


def test_a_second_derivative_is_refused(api, steps):
    p = make_problem(SIZES)
    inputs = inputs_of(api, p)
    (gradient,) = torch.autograd.grad(call(api, p, inputs).pruned.square().sum(), inputs[2], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()
    assert steps
