import itertools
import math
import random

import pytest
import torch

from tests.losses.conftest import NATIVE
from tests.losses.oracle import FAR_BELOW, TYPES, by_recursion, make_problem, run, scramble_strides

METHODS = ("legacy", "paper", "search")


def all_ranges(api, p, s_range, change=lambda x: x):
    arcs = api.get_rnnt_logprobs(p.lm, p.am, p.symbols, 0, p.rnnt_type, p.boundary)
    _, occupancies = api.mutual_information_recursion(*arcs, p.boundary, return_grad=True)
    arcs, occupancies = [change(x) for x in arcs], [change(x) for x in occupancies]
    return {
        "legacy": api.get_rnnt_prune_ranges_deprecated(*occupancies, p.boundary, s_range),
        "paper": api.get_rnnt_prune_ranges(*occupancies, p.boundary, s_range),
        "search": api.search_prune_ranges(*arcs, p.boundary, s_range, p.rnnt_type),
        "search without the type": api.search_prune_ranges(*arcs, p.boundary, s_range),
    }


def lost_mass(api, p, ranges):
    return run(api, "pruned", p.replace(ranges=ranges))[0] - run(api, "simple", p)[0]


def random_problem(seed):
    rng = random.Random(seed)
    sizes = [(rng.randint(0, 12), rng.randint(1, 16)) for _ in range(4)]
    starts = [(rng.randint(0, s), rng.randrange(t)) for s, t in sizes] if seed % 5 == 4 else None
    p = make_problem(sizes, TYPES[seed % 3], std=rng.choice([0.1, 1, 3, 40]), seed=seed, starts=starts)
    return p.cast(torch.float64), rng.randint(1, 5)


@pytest.mark.parametrize("seed", range(15))
def test_bands_are_valid_and_search_keeps_the_most(api, seed):
    p, s_range = random_problem(seed)
    has_path = run(api, "simple", p)[0].isfinite()
    lost = {}
    for method, ranges in all_ranges(api, p, s_range).items():
        R = ranges.shape[2]
        assert ranges.min() >= 0 and ranges.max() <= p.symbols.shape[1]
        lost[method] = lost_mass(api, p, ranges)[has_path]
        assert lost[method].isfinite().all() and (lost[method] > -1e-9).all()
        for begin, (s0, t0, s1, t1) in zip(ranges[has_path, :, 0], p.boundary[has_path].tolist(), strict=True):
            last = max(0, s1 - R + 1)
            assert begin[t0] == min(s0, last) and (begin[t1 - 1 :] == last).all()
            assert all(0 <= step <= (R - 1 if p.rnnt_type == "regular" else 1) for step in begin.diff())
    assert (lost["search"] <= lost["paper"] + 1e-9).all()
    assert (lost["search without the type"] <= lost["paper"] + 1e-9).all()


@pytest.mark.parametrize("api", NATIVE, indirect=True)
@pytest.mark.parametrize("seed", range(15))
def test_native_bands_equal_the_reference(api, reference, seed):
    p, s_range = random_problem(seed)
    _, occupancies = reference.rnnt_loss_simple(p.lm, p.am, p.symbols, 0, p.boundary, p.rnnt_type, return_grad=True)
    p = p.replace(am=p.am / p.am.std(), lm=p.lm / p.lm.std())  # rounding would decide between a peaked lattice's ties
    has_path = run(reference, "simple", p)[0].isfinite()
    found, expected = all_ranges(api, p, s_range), all_ranges(reference, p, s_range)
    for method in ("search", "search without the type"):
        torch.testing.assert_close(*(lost_mass(reference, p, x[method])[has_path] for x in (found, expected)))
    for method in ("legacy", "paper"):
        assert torch.equal(
            *(x.prune_ranges(method, None, None, *occupancies, p.boundary, s_range) for x in (api, reference))
        )


def test_each_method_scores_windows_by_its_definition(api):
    # In frame 2, positions 2 and 3 have the most occupancy and the most blanks, but most of it enters from below.
    px_grad, py_grad = torch.zeros(1, 4, 6), torch.zeros(1, 5, 5)
    px_grad[0, :, 2], py_grad[0, :, 2] = torch.tensor([0.05, 0.5, 0.6, 0.3]), torch.tensor([0, 0.3, 0.1, 0.6, 0])
    py_grad[0, 2:4, 3] = 0.5
    assert api.get_rnnt_prune_ranges_deprecated(px_grad, py_grad, None, 2)[0, :, 0].tolist() == [0, 1, 2, 2, 3]
    assert api.get_rnnt_prune_ranges(px_grad, py_grad, None, 2)[0, :, 0].tolist() == [0, 0, 1, 2, 3]


@pytest.mark.parametrize("rnnt_type", TYPES)
def test_strides_and_padding_change_no_band(api, rnnt_type):
    p, rng = make_problem([(9, 14), (5, 8)], rnnt_type), random.Random(0)

    def spoil(arcs):
        arcs = arcs.clone()
        arcs[1, 6:] = arcs[1, :, 9:] = math.nan
        return scramble_strides(arcs, rng)

    found, expected = all_ranges(api, p, 3, spoil), all_ranges(api, p, 3)
    assert all(torch.equal(found[method], expected[method]) for method in expected)


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_a_confident_model_loses_almost_nothing(api, rnnt_type):
    """In a frame that surely emits, the paper scores every window 0. The band must still follow the path."""
    S, T = 12, 30
    s, t = torch.arange(S + 1)[:, None], torch.arange(T)
    due = t >= 2 * s + 3
    px, py = (-200.0 * wrong[None] for wrong in (~due[:-1], due & (s < S)))
    px = torch.nn.functional.pad(px, (0, int(rnnt_type == "regular")), value=-math.inf)
    _, occupancies = api.mutual_information_recursion(px, py, return_grad=True)
    begin = api.get_rnnt_prune_ranges(*occupancies, None, 4)[0, :, 0]
    path = ((t - 2) // 2).clamp(0, S)
    assert ((begin <= path) & (path < begin + 4)).all()


def test_nan_gives_a_usable_band_and_leaves_the_others_alone(api):
    p = make_problem([(6, 9), (5, 8)])
    spoiled = p.replace(am=p.am.index_fill(0, torch.tensor([0]), math.nan))
    found, expected = all_ranges(api, spoiled, 3), all_ranges(api, p, 3)
    for method, ranges in found.items():
        assert torch.equal(ranges[1], expected[method][1])
        assert lost_mass(api, p, ranges).isfinite().all()


@pytest.mark.parametrize("rnnt_type", TYPES)
def test_search_is_close_to_the_best_band(api, rnnt_type):
    S, T, R = (5, 7, 3) if rnnt_type == "regular" else (5, 10, 2)
    p = make_problem([(S, T)] * 20, rnnt_type, std=1.5).cast(torch.float64)
    steps = itertools.product(range(R if rnnt_type == "regular" else 2), repeat=T - 1)
    bands = [torch.tensor([0, *rises]).cumsum(0) for rises in steps if sum(rises) == S - R + 1]
    log_probs = (p.am[:, :, None] + p.lm[:, None]).log_softmax(3)
    token = log_probs[:, :, :S].gather(3, p.symbols[:, None, :, None].expand(-1, T, -1, -1))[..., 0].permute(1, 2, 0)
    row = (torch.arange(S + 1) - torch.stack(bands)[:, :, None]).permute(1, 2, 0)[:, :, None]
    penalty = FAR_BELOW * ((row < 0) | (row >= R)).double()  # (T, S + 1, 1, bands)
    token, blank = token[..., None] + penalty[:, :S], log_probs[..., 0].permute(1, 2, 0)[..., None] + penalty
    best = -by_recursion(token + blank[:, 1:] if rnnt_type == "constrained" else token, blank, rnnt_type).amax(1)

    ranges = all_ranges(api, p, R)
    gap = {method: run(api, "pruned", p.replace(ranges=ranges[method]))[0] - best for method in METHODS}
    print(rnnt_type, {method: f"{x.mean():.4f} nats, best in {(x < 1e-9).sum()} of 20" for method, x in gap.items()})
    assert gap["search"].min() > -1e-9
    assert gap["search"].mean() < 0.1 * gap["paper"].mean() and (gap["search"] < 1e-9).sum() >= 15


@pytest.mark.parametrize("api", ["native", NATIVE[2]], indirect=True)
@pytest.mark.parametrize("std", [0.1, 1.0, 3.0])
def test_search_loses_much_less_than_the_paper_at_librispeech_size(api, std):
    p = make_problem([(68, 318)] * 8, vocab_size=500, std=std)
    lost = {method: lost_mass(api, p, ranges).mean() for method, ranges in all_ranges(api, p, 5).items()}
    print(std, {method: f"{lost[method]:.1f}" for method in METHODS})
    assert lost["search"] <= 0.65 * lost["paper"]
