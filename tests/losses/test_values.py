"""Values and gradients against the definitions."""

import math
import random
from functools import partial

import pytest
import torch

from icefall_stable.losses import fused, joiner
from tests.losses import oracle
from tests.losses.conftest import NATIVE
from tests.losses.oracle import LOSSES, TYPES, assert_close, compute, expect, loss_inputs, make_problem, run


@pytest.mark.parametrize("rnnt_type", TYPES)
@pytest.mark.parametrize("name", LOSSES)
def test_equals_the_sum_over_enumerated_paths(api, name, rnnt_type):
    p = make_problem([(3, 5), (2, 2), (1, 4)], rnnt_type, s_range=2, blank=2).replace(delay_penalty=0.3)
    p = p.cast(torch.float64)
    assert_close(run(api, name, p), expect(name, p, sum_paths=oracle.by_enumeration), 1e-12)


@pytest.mark.parametrize("rnnt_type", TYPES)
@pytest.mark.parametrize("name", LOSSES)
def test_gradcheck(api, name, rnnt_type):
    p = make_problem([(2, 4), (1, 3)], rnnt_type, vocab_size=3, s_range=2).cast(torch.float64)
    inputs = [x.requires_grad_() for x in loss_inputs(name, p)]
    assert torch.autograd.gradcheck(lambda *x: compute(api, name, p, x), inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes_strides_dtypes_and_padding(api, seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(0, 7), rng.randint(0, 11)) for _ in range(rng.randint(1, 3))]
    starts = [(rng.randint(0, s), rng.randint(0, t)) for s, t in sizes] if seed % 4 == 3 else None
    vocab_size = rng.choice([2, 5, 16, 33, 70])
    settings = (
        TYPES[seed % 3],
        vocab_size,
        rng.randint(1, 5),
        rng.choice([0.1, 1, 4]),
        seed,
        rng.randrange(vocab_size),
    )
    dtype, tolerance = rng.choice(
        [
            (torch.float32, 2e-5),
            (torch.float32, 2e-5),
            (torch.float64, 1e-11),
            (torch.float16, 1e-3),
            (torch.bfloat16, 8e-3),
        ]
    )
    p = make_problem(sizes, *settings, starts).replace(delay_penalty=rng.choice([0.0, 0.1])).cast(dtype)
    weights = [rng.choice([1.0, 1.0, 0.0, -2.5]) for _ in sizes]
    odd = p.padded_with(rng.choice([math.nan, math.inf, -math.inf, 1e4]), rng.choice([-1, 10**12]))
    odd = odd.replace(
        **{key: oracle.scramble_strides(getattr(odd, key), rng) for key in ("symbols", "boundary", "ranges")}
    )
    for name in LOSSES:
        inputs = [oracle.scramble_strides(x, rng) for x in loss_inputs(name, odd)]
        found = oracle.with_gradients(lambda x, name=name: compute(api, name, odd, x), inputs, weights)
        expected = expect(name, p, weights)
        assert_close(found[:1], expected[:1], min(tolerance, 2e-5))  # only gradients are rounded to half precision
        assert_close(found[1:], expected[1:], tolerance)


@pytest.mark.parametrize("api", NATIVE, indirect=True)
@pytest.mark.parametrize("rnnt_type", ["regular", "constrained"])
def test_several_tiles_and_vectors(api, reference, rnnt_type):
    p = make_problem([(35, 53), (17, 24)], rnnt_type, vocab_size=41, s_range=4)
    for name in ("smoothed", "fused"):
        assert_close(run(api, name, p), run(reference, name, p.cast(torch.float64)))


@pytest.mark.parametrize("api", NATIVE, indirect=True)
@pytest.mark.parametrize("sizes", [(1100, 3), (300, 9), (3, 2500)])
def test_long_lattices_keep_float32_accuracy(api, reference, sizes):
    (S, T), generator = sizes, torch.Generator().manual_seed(0)
    arcs = [torch.randn(1, *shape, generator=generator) - 6 for shape in ((S, T + 1), (S + 1, T))]
    total, occupancies = api.mutual_information_recursion(*arcs, return_grad=True)
    exact, exact_occupancies = reference.mutual_information_recursion(*(x.double() for x in arcs), return_grad=True)
    assert_close([total], [exact], 2e-7)
    assert_close(occupancies, exact_occupancies, 5e-6)


@pytest.mark.parametrize("rnnt_type", TYPES)
def test_arc_functions_give_their_losses(api, rnnt_type):
    p = make_problem([(4, 6), (2, 5)], rnnt_type).padded_with(math.nan)
    where = {"termination_symbol": 0, "boundary": p.boundary, "rnnt_type": rnnt_type}
    arcs = {
        "simple": lambda am, lm: api.get_rnnt_logprobs(lm, am, p.symbols, **where),
        "smoothed": lambda am, lm: api.get_rnnt_logprobs_smoothed(
            lm, am, p.symbols, lm_only_scale=0.25, am_only_scale=0.125, **where
        ),
        "joint": lambda logits: api.get_rnnt_logprobs_joint(logits, p.symbols, **where),
        "pruned": lambda logits: api.get_rnnt_logprobs_pruned(logits, p.symbols, p.ranges, **where),
    }
    for name, function in arcs.items():
        px, py = function(*loss_inputs(name, p))
        assert px.shape == (2, 4, 6 + (rnnt_type == "regular")) and py.shape == (2, 5, 6)
        assert (px[1, 2:] == -math.inf).all() and (px[1, :, 5:] == -math.inf).all() and (py[1, 3:] == -math.inf).all()
        found = oracle.with_gradients(
            lambda x, f=function: -api.mutual_information_recursion(*f(*x), p.boundary), loss_inputs(name, p)
        )
        assert_close(found, run(api, name, p))


@pytest.mark.parametrize("name", LOSSES)
def test_reductions(api, name):
    p = make_problem([(3, 5), (2, 4)])
    each = run(api, name, p)
    for reduction, factor in (("sum", 3.0), ("mean", 1.5)):
        found = oracle.with_gradients(lambda x, r=reduction: compute(api, name, p, x, r), loss_inputs(name, p), 3.0)
        assert_close(found, [each[0].sum() * factor / 3, *(factor * gradient for gradient in each[1:])])


def test_hat_loss(api):
    p = make_problem([(3, 5), (2, 4)], blank=2)
    (logits,) = loss_inputs("pruned", p)

    def as_softmax(logits):
        others = torch.cat([logits[..., :2], logits[..., 3:]], dim=3).logsumexp(3, keepdim=True)
        return logits + others * (torch.arange(7) == 2)

    def hat(inputs):
        return api.rnnt_loss_pruned(*inputs, p.symbols, p.ranges, 2, p.boundary, reduction="none", use_hat_loss=True)

    def from_arcs(inputs):
        arcs = api.get_hat_logprobs_pruned(*inputs, p.symbols, p.ranges, 2, p.boundary)
        return -api.mutual_information_recursion(*arcs, p.boundary)

    expected = oracle.with_gradients(lambda x: compute(api, "pruned", p, [as_softmax(*x)]), [logits])
    for loss in (hat, from_arcs):
        assert_close(oracle.with_gradients(loss, loss_inputs("pruned", p.padded_with(math.nan))), expected)


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_the_joint_recursion_splits_the_total_by_term(api, rnnt_type):
    p = make_problem([(3, 5), (2, 4), (3, 2)], rnnt_type).cast(torch.float64)
    main = api.get_rnnt_logprobs(p.lm, p.am, p.symbols, 0, rnnt_type, p.boundary)
    other = api.get_rnnt_logprobs(2 * p.lm, -p.am, p.symbols, 0, rnnt_type, p.boundary)
    total, occupancies = api.mutual_information_recursion(main[0] + other[0], main[1] + other[1], p.boundary, True)
    expectation = sum((x.clamp(min=-1e9) * y).sum((1, 2)) for x, y in zip(other, occupancies, strict=True))
    other[1][1, :, 4:] = math.nan  # in the padding

    weights = torch.tensor([[1.0, 2.0, 3.0], [-1.0, 0.0, 0.5]])
    found = oracle.with_gradients(
        lambda x: api.joint_mutual_information_recursion(x[::2], x[1::2], p.boundary), [*main, *other], weights
    )
    gradients = [row[:, None, None] * occupancy for row in weights for occupancy in occupancies]
    assert_close(found, [torch.stack([total - expectation, expectation]), *gradients], 1e-12)


@pytest.mark.parametrize("kept_bytes", [0, 1 << 20])
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_fused_loss_in_many_pieces(api, monkeypatch, kept_bytes, reduction):
    monkeypatch.setattr(joiner, "CHUNK_BYTES", {"cpu": 0, "other": 0})
    monkeypatch.setattr(joiner, "LEAST_CHUNK_NODES", 11)
    monkeypatch.setattr(fused, "KEPT_LOGITS_BYTES", kept_bytes)
    p = make_problem([(1, 2), (0, 3), (2, 0), (5, 9), (1, 1), (4, 7)], std=8.0)
    found = oracle.with_gradients(lambda x: compute(api, "fused", p, x, reduction), loss_inputs("fused", p))
    assert_close(found[1:], expect("fused", p)[1:])


def test_fused_loss_twice_backwards(api):
    p = make_problem([(3, 5), (2, 4)])
    inputs = [x.requires_grad_() for x in loss_inputs("fused", p)]
    loss = 2 * compute(api, "fused", p, inputs, "sum")
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    assert_close(torch.autograd.grad(loss, inputs), first)


@pytest.mark.parametrize("rnnt_type", TYPES)
@pytest.mark.parametrize("bounds", ["paper", "legacy", "search"])
def test_transducer_losses_equal_their_parts(api, bounds, rnnt_type):
    p = make_problem([(6, 9), (3, 7), (0, 2)], rnnt_type).replace(delay_penalty=0.1)
    settings = {"s_range": 3, "bounds": bounds, "rnnt_type": rnnt_type, "am_only_scale": 0.125, "delay_penalty": 0.1}

    def both(inputs, **more):
        return api.transducer_losses(*inputs[:2], *inputs, p.symbols, p.boundary, **settings, **more)

    inputs = loss_inputs("fused", p)
    banded = p.replace(ranges=both(inputs).begin[:, :, None] + torch.arange(3))
    assert_close(oracle.with_gradients(lambda x: both(x).simple, inputs)[:3], expect("smoothed", p))
    for expected in (True, False):
        found = oracle.with_gradients(lambda x, e=expected: both(x, expect_pruned_grad=e).pruned, inputs)
        assert_close(found, expect("fused", banded))


@pytest.mark.parametrize("std", [1.0, 40.0], ids=["products", "underflow"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transcripts_that_repeat_tokens_and_hold_blank(api, reference, dtype, std):
    p = make_problem([(35, 6), (9, 5)], vocab_size=8, blank=2, std=std).cast(dtype)
    p = p.replace(symbols=p.symbols % 3)

    def loss(losses, inputs):
        return losses.rnnt_loss_smoothed(*inputs, p.symbols, 2, 0.25, 0.0, p.boundary, reduction="none")

    found = oracle.with_gradients(partial(loss, api), [p.lm, p.am])
    expected = oracle.with_gradients(partial(loss, reference), [p.lm.double(), p.am.double()])
    assert_close(found, expected, max(1e-5 * std, torch.finfo(dtype).eps / 2))


def test_autocast_changes_nothing(api):
    p = make_problem([(3, 5), (2, 4)])
    for name in ("smoothed", "fused"):
        plain = run(api, name, p, [1.0, 2.0])
        with torch.autocast(api.device.type, torch.bfloat16):
            assert_close(run(api, name, p, [1.0, 2.0]), plain, 1e-6)
    plain = oracle.every_kernel(api, p)
    with torch.autocast(api.device.type, torch.bfloat16):
        assert_close(oracle.every_kernel(api, p)[:1], plain[:1], 1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_without_gradients(api, name):
    p = make_problem([(3, 5), (2, 4)])
    with torch.inference_mode():
        found = compute(api, name, p, loss_inputs(name, p))
    assert_close([found], expect(name, p)[:1])
