"""`tdt_loss`, and `self_pruned_loss` for regular and duration transducers."""

import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from icefall_stable import losses
from icefall_stable.losses import joiner, self_pruned
from tests.losses import duration_oracle as oracle
from tests.losses.duration_oracle import PARAKEET, WHOLE, by_enumeration, expect_joined, expect_tdt, make_problem, tdt
from tests.losses.oracle import assert_close, scramble_strides, with_gradients
from tests.losses.test_joiner import HALVES, Products, assert_within_stated_error, needs_halves

SIZES = [(4, 7), (2, 4), (3, 6)]
DURATIONS = [PARAKEET, (1, 2), (0, 2, 5), (3, 0, 1)]
each_kind = pytest.mark.parametrize("durations", [None, PARAKEET], ids=["regular", "durations"])


@pytest.fixture
def bands(monkeypatch):
    """The nodes (B, T, S + 1) that each call of `self_pruned_loss` has kept."""
    found, choose = [], self_pruned._choose_nodes

    def record(priority, *rest):
        nodes = choose(priority, *rest)
        kept = torch.zeros(priority.numel(), dtype=torch.bool)
        kept[nodes.slots.cpu()[nodes.am_rows.cpu() >= 0]] = True
        found.append(kept.view(priority.shape))
        return nodes

    monkeypatch.setattr(self_pruned, "_choose_nodes", record)
    return found


@pytest.mark.parametrize("durations", DURATIONS)
def test_tdt_loss_sums_every_path(api, durations):
    p = make_problem([(3, 5), (0, 4), (2, 6), (3, 2)], durations, blank=4, sigma=0.05)
    weights = [1.0, -2.0, 0.5, 1.0]
    expected = expect_tdt(p, weights=weights, sum_paths=by_enumeration)
    assert_close(tdt(api, p, weights=weights), expected)
    assert_close(tdt(api, p, [x.double() for x in p.logits()], weights), expected, 1e-12)


@pytest.mark.parametrize("durations", [None, *DURATIONS])
def test_a_wide_band_gives_the_whole_loss(api, durations):
    sizes, starts = [(4, 7), (2, 4), (4, 6)], [(0, 0), (0, 0), (1, 2)]
    p = make_problem(sizes, durations, blank=6, sigma=0.02, activation="tanh", starts=starts)
    assert_close(oracle.self_pruned(api, p, WHOLE), expect_joined(p))


@each_kind
@pytest.mark.parametrize("weights", [None, [1.0, 0.0, -2.0]])
@pytest.mark.parametrize("chunk_nodes", [7, 100, 1000])
def test_a_narrow_band_gives_the_loss_of_its_paths(api, bands, monkeypatch, durations, weights, chunk_nodes):
    monkeypatch.setattr(joiner, "chunk_nodes", lambda *_, **__: chunk_nodes)
    p = make_problem([(7, 12), (4, 9), (5, 6)], durations, vocab_size=19, blank=3)
    found = oracle.self_pruned(api, p, 3, weights)
    assert bands[0].sum((1, 2)).tolist() == [36, 27, 18]
    assert_close(found, expect_joined(p, weights, bands[0]))


@pytest.mark.parametrize("seed", range(6))
def test_pruning_never_loses_the_last_path(api, seed):
    """For untrained, tied and wildly confident joiners, and for durations that leave few paths or none."""
    rng = random.Random(seed)
    for std in (0.0, 0.1, 3.0, 300.0):
        durations = rng.choice([None, *DURATIONS, (0, 4), (2,), (0, 3, 7), (1, 50)])
        sizes = [(rng.randrange(14), rng.randrange(1, 17)) for _ in range(5)]
        p = make_problem(sizes, durations, vocab_size=30, std=std, seed=seed, blank=rng.randrange(30))
        if durations and len(durations) > 2:
            p.bias[-rng.randint(1, len(durations))] = -math.inf
        whole, pruned = (oracle.self_pruned(api, p, s_range) for s_range in (WHOLE, rng.choice([1, 2, 3])))
        assert torch.equal(pruned[0].isfinite(), whole[0].isfinite())
        assert (pruned[0] >= whole[0] * (1 - 1e-5)).all() and all(x.isfinite().all() for x in pruned[1:])
        if durations:
            assert_close(whole[:1], tdt(api, p)[:1])


@each_kind
def test_back_ends_choose_the_same_band(api, reference, bands, durations):
    p = make_problem([(35, 50), (9, 41)], durations, vocab_size=40).cast(torch.float64)
    assert_close(oracle.self_pruned(api, p, 3), oracle.self_pruned(reference, p, 3), 1e-10)
    assert torch.equal(*bands)


@each_kind
def test_the_description_of_a_band(bands, durations):
    """With every token in the transcript, the sketch is the real lattice."""
    p = make_problem([(6, 11)], durations).replace(symbols=torch.arange(1, 7)[None])
    rest = {"symbols": p.symbols, "boundary": p.boundary, "termination_symbol": 0, "s_range": 3, "activation": "relu"}
    occupancy, kept = self_pruned.describe_band(*p.inputs, **rest, durations=durations, product_dtype=None)
    oracle.self_pruned(losses, p, 3)
    assert torch.equal(kept, bands[-1])
    without = torch.ones_like(kept)
    without[0, 5, 3] = False
    assert_close([1 - occupancy[:, 5, 3]], [(expect_joined(p)[0] - expect_joined(p, kept=without)[0]).exp()])


@each_kind
def test_a_confident_joiner_loses_next_to_nothing(api, durations):
    """It emits seven tokens in one frame, which no window of three could hold, and mostly prefers a foreign token."""
    frames, T, V = [1, 4, 4, 4, 4, 4, 4, 4, 9, 13], 16, 12
    p = make_problem([(len(frames), T)], durations, vocab_size=V)
    # Unit s is active at position s, from the frame of its token on.
    due = (torch.arange(T)[:, None] >= torch.tensor(frames)).float()
    weight, bias = torch.zeros(V + p.D, 10), torch.zeros(V + p.D)
    weight[1:11], bias[1:11], bias[11] = 24 * torch.eye(10), -12, 3
    if durations:
        weight[V], bias[V:] = 24, torch.tensor([0, 12, -9, -9, -9])
    p = p.replace(
        am=due[None], lm=torch.eye(11, 10)[None] - 1, weight=weight, bias=bias, symbols=torch.arange(1, 11)[None]
    )
    whole, pruned = (oracle.self_pruned(api, p, s_range)[0] for s_range in (WHOLE, 3))
    assert abs(pruned - whole) < 0.01


@pytest.mark.parametrize("reduction", ["none", "sum", "mean", "mean_batch", "mean_volume"])
def test_tdt_loss_agrees_with_transformers(reduction):
    theirs = pytest.importorskip("transformers.loss.loss_tdt")
    p = make_problem([(9, 14), (1, 3), (12, 5)], vocab_size=23, blank=22, sigma=0.02, std=2.0)
    found, expected = (tdt(module, p, reduction=reduction) for module in (losses, theirs))
    assert_close(found, expected)


def both_losses(api, p, weights=None):
    """The results of `self_pruned_loss`, and with durations those of `tdt_loss`."""
    return [oracle.self_pruned(api, p, 3, weights), *([tdt(api, p, weights=weights)] if p.durations else [])]


@each_kind
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_padding_is_ignored_and_has_no_gradient(api, durations, value):
    p = make_problem(SIZES, durations)
    padded, marked = p.padded_with(value), p.padded_with(math.nan)
    for found, clean, inputs in zip(both_losses(api, padded), both_losses(api, p), (marked.inputs, marked.logits())):  # noqa: B905
        assert_close(found, clean, 1e-6)
        assert all((gradient[x.isnan()] == 0).all() for x, gradient in zip(inputs, found[1:], strict=True))


@each_kind
@pytest.mark.parametrize("where", ["am", "lm"])
def test_nan_stays_in_its_utterance(api, durations, where):
    p = make_problem(SIZES, durations)
    spoiled = p.replace(**{where: getattr(p, where).clone()})
    getattr(spoiled, where)[1, 2, 3] = math.nan
    for found, clean in zip(*(both_losses(api, x, [1.0, 0.0, 1.0]) for x in (spoiled, p)), strict=True):
        assert found[0][1].isnan()
        assert_close([found[0][::2], *found[1:]], [clean[0][::2], *clean[1:]], 1e-6)
    assert all(found[1][1].isnan().any() for found in both_losses(api, spoiled)), "a NaN in the sum must not be hidden"
    assert all((gradient == 0).all() for found in both_losses(api, spoiled, [0.0] * 3) for gradient in found[1:])


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("row", [6, 9], ids=["foreign token", "duration"])
def test_a_broken_output_layer_is_noticed(api, row, value):
    p = make_problem(SIZES)
    p.bias[row] = value
    assert all(found[0].isnan().all() for found in both_losses(api, p.replace(symbols=p.symbols % 5 + 1)))


@pytest.mark.parametrize(
    ("durations", "sizes", "has_path"),
    [
        (None, [(0, 3), (0, 1)], [True, True]),
        (PARAKEET, [(0, 3), (0, 1)], [True, True]),
        (None, [(9, 3), (5, 1), (2, 0), (0, 0)], [True, True, False, False]),
        (PARAKEET, [(9, 3), (5, 1), (2, 0), (0, 0)], [True, True, False, False]),
        ((1, 2), [(3, 4), (3, 3)], [True, False]),
        ((0, 2), [(2, 4), (2, 5)], [True, False]),
        (PARAKEET, [(0, 0)], [False]),
        (None, [(2, 0)], [False]),
    ],
)
def test_empty_and_dense_transcripts_and_no_path(api, bands, durations, sizes, has_path):
    p = make_problem(sizes, durations)
    pruned, *whole = both_losses(api, p)
    assert pruned[0].isfinite().tolist() == has_path
    assert_close(pruned, expect_joined(p, kept=bands[0]))
    if durations:
        assert_close(*whole, expect_tdt(p))


@each_kind
def test_an_empty_batch(api, durations):
    p = make_problem(SIZES, durations)
    for found in both_losses(api, p.replace(**{x: getattr(p, x)[:0] for x in ("am", "lm", "symbols", "boundary")})):
        assert found[0].shape == (0,) and all((gradient == 0).all() for gradient in found[1:])


def test_only_the_dense_utterance_pays_for_its_wide_band(api, bands):
    assert oracle.self_pruned(api, make_problem([(30, 2), (8, 20)]))[0].isfinite().all()
    assert bands[0].sum((1, 2)).tolist() == [16 * 2, 5 * 20]


@pytest.mark.parametrize("std", [15.0, 1000.0])
def test_peaked_logits(api, std):
    p = make_problem([(5, 9), (3, 6)], vocab_size=40, std=std)
    found, expected = tdt(api, p), expect_tdt(p)
    assert_close(found[:1], expected[:1], 1e-6)
    assert_close(found[1:], expected[1:], 2e-6 * std)  # float32 logits of that size are themselves no finer


def test_a_long_utterance_keeps_its_accuracy(api, reference):
    p = make_problem([(60, 400)], vocab_size=3)
    logits = p.logits()
    assert_close(tdt(api, p, logits), tdt(reference, p, [x.double() for x in logits]), 1e-5)


def test_any_strides_and_defaults(api):
    p, rng = make_problem([(4, 7), (4, 7)]), random.Random(0)
    p = p.replace(bias=torch.zeros_like(p.bias))
    scrambled = p.replace(**{x: scramble_strides(getattr(p, x), rng) for x in ("am", "lm", "weight", "symbols")})
    assert_close(tdt(api, scrambled, [scramble_strides(x, rng) for x in p.logits()]), tdt(api, p), 0.0)
    with torch.no_grad():
        rest = (None, scrambled.symbols.int(), None, 0)
        found = api.self_pruned_loss(*scrambled.inputs[:3], *rest, durations=torch.arange(5), reduction="mean")
    assert_close([found], [oracle.self_pruned(api, p)[0].mean()], 1e-6)


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_is_accumulated_in_float32(api, dtype):
    p = make_problem(SIZES)
    halves, logits = p.cast(dtype), [x.to(dtype) for x in p.logits()]
    with torch.autocast("cpu"):
        results = oracle.self_pruned(api, halves, WHOLE), tdt(api, p, logits)
    for found, expected in zip(results, (expect_joined(halves), expect_tdt(p, logits)), strict=True):
        assert found[0].dtype == torch.float32 and found[1].dtype == dtype
        assert_close(found[:1], expected[:1], 1e-6)
        assert_close(found[1:], expected[1:], torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", HALVES)
@needs_halves
def test_the_error_of_half_precision_products(api, bands, dtype):
    p = make_problem([(6, 14), (4, 9)], vocab_size=125, std=2.0)
    found = oracle.self_pruned(api, p, product_dtype=dtype)
    assert_within_stated_error(found, expect_joined(p, kept=bands[0]), dtype)


@pytest.mark.parametrize("trained", [(0, 1), (2, 3), (1, 3)])
@pytest.mark.parametrize("weights", [None, [1.0, 2.0, 3.0]])
def test_a_frozen_input_costs_no_product(api, trained, weights):
    p = make_problem(SIZES, vocab_size=40)

    def loss(leaves):
        inputs = [leaves[trained.index(i)] if i in trained else x for i, x in enumerate(p.inputs)]
        return api.self_pruned_loss(*inputs, p.symbols, p.boundary, 0, durations=PARAKEET)

    with Products() as products:
        found = with_gradients(loss, [p.inputs[i] for i in trained], weights)
    expected = oracle.self_pruned(api, p, weights=weights)
    assert_close(found, [expected[0], *(expected[1 + i] for i in trained)], 1e-6)
    assert any(left.shape[0] == 40 for left, _ in products.factors) == (2 in trained)
    assert any(left.shape[1] == 40 for left, _ in products.factors) == (1 in trained)


@pytest.mark.parametrize("api", ["native"], indirect=True)
def test_unused_nodes_cost_no_backward_work(api):
    with Products() as products:
        oracle.self_pruned(api, make_problem([(20, 60)], vocab_size=41, std=100.0))
    forward, backward = (sum(len(x) for x, y in products.factors if y.shape == shape) for shape in ((8, 41), (41, 8)))
    assert forward == 5 * 60 and 20 < backward < 100


def test_no_tensor_of_the_whole_lattice_has_a_wide_row(api, monkeypatch):
    monkeypatch.setattr(joiner, "chunk_nodes", lambda *_, **__: 64)
    p, sizes = make_problem([(19, 30), (15, 22)], vocab_size=50), []
    p = p.replace(**{name: getattr(p, name).repeat_interleave(6, -1) for name in ("am", "lm", "weight")})

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        oracle.self_pruned(api, p)
    assert max(sizes) < 2 * 30 * 20 * 16  # a third of the joiner's width, and of the vocabulary


def test_mistakes_name_the_argument():
    p = make_problem(SIZES)
    tokens, durations = logits = p.logits()
    shared = [
        ("durations", {"durations": (0,) * 5}),
        ("durations", {"durations": (0, 1, 2, 3, -4)}),
        ("durations", {"durations": (0, 1, 2, 3, 4.5)}),
        ("durations", {"durations": range(33)}),
        ("durations", {"durations": 5}),
        ("sigma", {"sigma": math.nan}),
        ("(symbols|targets)", {"symbols": p.symbols + 4}),  # a duration's row is no token
        ("(symbols|targets)", {"symbols": p.symbols.float()}),
        ("(termination_symbol|blank_token_id)", {"blank": 7}),
        ("(boundary|logit_lengths)", {"boundary": p.boundary + torch.tensor([0, 0, 0, 1])}),
        ("(boundary|target_lengths)", {"boundary": p.boundary - torch.tensor([0, 0, 3, 0])}),
        ("(boundary|logit_lengths)", {"boundary": p.boundary[:2]}),
    ]
    mistakes = [
        *((name, lambda x=x: oracle.self_pruned(losses, p.replace(**x))) for name, x in shared),
        *((name, lambda x=x: tdt(losses, p.replace(**x), logits)) for name, x in shared),
        ("weight", lambda: oracle.self_pruned(losses, p.replace(weight=p.weight[:5], bias=p.bias[:5]))),
        ("activation", lambda: oracle.self_pruned(losses, p.replace(activation="gelu"))),
        ("s_range", lambda: oracle.self_pruned(losses, p, 0)),
        ("reduction", lambda: oracle.self_pruned(losses, p, reduction="mean_volume")),
        ("reduction", lambda: tdt(losses, p, reduction="average")),
        ("durations", lambda: tdt(losses, p.replace(durations=None), logits)),
        ("token_logits", lambda: tdt(losses, p, [tokens[:, :, 1:], durations])),
        ("duration_logits", lambda: tdt(losses, p, [tokens, durations[..., 1:]])),
    ]
    for argument, mistake in mistakes:
        with pytest.raises(ValueError, match=f"^{argument}"):
            mistake()
