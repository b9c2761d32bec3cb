import random

import pytest
import torch

from icefall_stable.model.zipformer.regularisers import (
    Balancer,
    Schedule,
    Whiten,
    keep_within,
    penalise_beyond,
    whitening_metric,
)
from tests.model.zipformer.helpers import make_model, needs_reference, reference


def passed_on(change, x, grad):
    x = x.clone().requires_grad_()
    y = change(x)
    assert torch.equal(y, x)
    return torch.autograd.grad(y, x, grad)[0]


def case(name):
    return {key.split("/")[1]: value for key, value in reference("balancer-whiten.npz").items() if name in key}


@needs_reference
@pytest.mark.parametrize("number", range(3))
def test_the_balancer_is_icefalls(number):
    given = case(f"balancer_{number}")
    limits = [(float(given[f"min_{kind}"]), float(given[f"max_{kind}"])) for kind in ("positive", "abs")]
    balancer = Balancer(*limits, probability=1.0, strength=float(given["grad_scale"]))
    x, grad, wanted = (given[key].movedim(int(given["channel_dim"]), -1) for key in ("x", "grad_in", "grad_out"))
    torch.testing.assert_close(passed_on(lambda x: balancer(x, 0), x, grad), wanted, atol=2e-6, rtol=0)


@needs_reference
@pytest.mark.parametrize("number", range(3))
def test_whitening_is_icefalls(number):
    given = case(f"whiten_{number}")
    whiten, groups = Whiten(float(given["whitening_limit"]), float(given["grad_scale"]), 1.0), int(given["num_groups"])
    assert float(whitening_metric(given["x"], groups)[0]) == pytest.approx(float(given["metric"]), abs=1e-5)
    actual = passed_on(lambda x: whiten(x, 0, groups), given["x"], given["grad_in"])
    torch.testing.assert_close(actual, given["grad_out"], atol=2e-6, rtol=0)


def test_the_changes_point_along_the_gradients_of_what_they_limit():
    torch.manual_seed(0)
    x = (torch.randn(200, 8) * torch.linspace(0.1, 3, 8) + torch.randn(200, 1) + 2).requires_grad_()
    grad, centred = torch.randn(200, 8), x - x.mean(0)
    (h,) = torch.autograd.grad((x.mean(0) / x.std(0, unbiased=False) + x.square().mean(0).log() / 2).sum(), x)
    balancer = Balancer((0.45, 0.55), (0.1, 0.5), probability=1.0)
    expected = grad + 0.04 * grad.abs() * h / h.square().mean(0).sqrt()
    torch.testing.assert_close(passed_on(lambda x: balancer(x, 0), x.detach(), grad), expected)

    (h,) = torch.autograd.grad((centred.T @ centred).square().sum() / centred.square().sum() ** 2, x)
    expected = grad + 0.01 * grad.norm() * h / h.norm()
    torch.testing.assert_close(passed_on(lambda x: Whiten(1.1, probability=1.0)(x, 0), x.detach(), grad), expected)
    assert torch.equal(passed_on(lambda x: Whiten(8.0, probability=1.0)(x, 0), x.detach(), grad), grad)


@pytest.mark.parametrize("value", [0.0, 0.3, -2e4])
@pytest.mark.parametrize("frames", [1, 50])
def test_constant_activations_give_a_bounded_gradient(value, frames):
    x = torch.full((1, frames, 8), value)
    for change in (Balancer((0.4, 0.6), (1.0, 6.0), probability=1.0), Whiten(1.0, probability=1.0)):
        assert (passed_on(lambda x, change=change: change(x, 0), x, torch.ones_like(x)) - 1).abs().max() < 0.05


def test_limits_on_parameters_and_scores():
    random.seed(1)
    x, grad = torch.tensor([0.1, 0.1, 0.5, 1.2, 1.2]), torch.tensor([1.0, -1, 1, 1, -1])
    assert passed_on(lambda x: keep_within(x, 0.2, 1.0, 0), x, grad).tolist() == [-1, -1, 1, 1, 1]
    scores = torch.tensor([-26.0, 24, 30])
    assert passed_on(lambda x: penalise_beyond(x, 25, 0.5), scores, torch.zeros(3)).tolist() == [-0.5, 0, 0.5]


def test_schedules_follow_the_audio_that_has_been_heard():
    schedule = Schedule((100, 0.2), (200, 0.1), (400, 0.0))
    assert [schedule.at(count) for count in (0, 150, 300, 1e9)] == pytest.approx([0.2, 0.15, 0.05, 0])
    model = make_model(seconds_per_step=4000.0)
    assert model.config.batch_count(301) == pytest.approx(2000)
    # The second of three stacks owns the counts from 2000 to 3000, and its two layers take half each.
    first, second = model.encoder.encoders[1].encoder.skip_rates
    assert [first.at(2000), first.at(2500), second.at(2500), second.at(3000)] == pytest.approx([0.5, 0.07, 0.5, 0.07])
