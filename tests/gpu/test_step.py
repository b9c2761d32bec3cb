"""The forms that only a GPU runs, against the CPU's in float64."""

import copy

import pytest
import torch
import torch.distributed as dist

from benchmarks.support.launch_count import NO_TENSOR_CORES, counting
from benchmarks.support.random_step import BatchShape, RandomStep
from icefall_stable.common.transfer import sent_ahead, to_device
from icefall_stable.data.loading.batch import Batch
from icefall_stable.model.conformer.layers import ActivationBalancer, Dropout
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.speed import tune_gpu
from icefall_stable.optim import Eve, ScaledAdam
from icefall_stable.optim.lists import tensor_norms
from icefall_stable.training.cluster.ranks import Ranks
from icefall_stable.training.state.copies import on_cpu
from icefall_stable.training.step import exchange
from icefall_stable.training.step.objective import Examples, LossConfig, Objective
from icefall_stable.training.step.passes import Passes
from tests import simulated_gpu
from tests.support.models import make_batch, make_model
from tests.support.two_ranks_exchange import examples_of

GPU = torch.device("cuda", 0)
NO_DRAWS_ON_THE_DEVICE = {"dropout": 0.0, "aux_layer_period": 0}


def losses_and_gradients(model, precision="fp32", lengths=(61, 40, 23)):
    features, lengths = make_batch(lengths, padding=float("nan"))
    batch = Batch(list("abc"), list("abc"), features.to(next(model.parameters()).dtype), lengths)
    torch.manual_seed(3)
    losses = Objective(model.train(), LossConfig(prune_range=9), precision)(Examples(batch, [[3, 4, 5], [7], []]), None)
    losses.total.sum().backward()
    gradients = {name: p.grad.cpu().double() for name, p in model.named_parameters() if p.grad is not None}
    return torch.stack(list(losses.terms.values())).detach().cpu().double(), gradients


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.fixture
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("nhead", [2, 4], ids=["whole packs", "heads within a pack"])
def test_every_gradient_is_the_cpus(monkeypatch, no_tf32, nhead):
    monkeypatch.setattr(ActivationBalancer, "PROBABILITY", 0.7)
    model = make_model(nhead=nhead, ctc_head=True, **NO_DRAWS_ON_THE_DEVICE)
    model.encoder.encoder_embed.out.requires_grad_(False)
    losses, gradients = losses_and_gradients(copy.deepcopy(model).to(GPU))
    wanted_losses, wanted = losses_and_gradients(model.double())
    assert distance(losses, wanted_losses) < 1e-5
    assert gradients.keys() == wanted.keys()  # none for the frozen layer, or for the head that is not used
    for name, gradient in gradients.items():
        assert (gradient - wanted[name]).norm() < 1e-3 * wanted[name].norm() + 1e-5, name


@pytest.mark.parametrize(("precision", "error"), [("bf16", 0.05), ("fp16", 0.01)])
def test_half_precision_is_near_float64(precision, error):
    model = make_model(**NO_DRAWS_ON_THE_DEVICE)
    losses, gradients = losses_and_gradients(copy.deepcopy(model).to(GPU), precision)
    wanted_losses, wanted = losses_and_gradients(model.double())
    assert distance(losses, wanted_losses) < error / 5
    assert distance(*(torch.cat([one.flatten() for one in side.values()]) for side in (gradients, wanted))) < error


def test_the_plain_layers_draw_the_same_masks_so_that_a_dump_replays(no_tf32):
    model = make_model().to(GPU)
    fast, gradients = losses_and_gradients(model)
    model.zero_grad()
    with plain_layers():
        losses, wanted = losses_and_gradients(model)
    assert distance(fast, losses) < 1e-5
    for name, gradient in gradients.items():
        assert (gradient - wanted[name]).norm() < 1e-3 * wanted[name].norm() + 1e-5, name


def test_dropout_drops_its_share_evenly_and_keeps_a_nan():
    x = torch.ones(400, 64, device=GPU)
    torch.manual_seed(0)
    first, second = (Dropout(0.25)(x).cpu() for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first.mean(0) - 1).abs().max() < 0.12 and (first.mean() - 1).abs() < 0.02
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(1 / 16, abs=0.008)
    assert Dropout(0.25)(x * float("nan")).isnan().all()


def test_an_utterance_with_no_frames_spoils_nothing():
    model = make_model().to(GPU)
    features, lengths = make_batch([50, 3])
    output, frames = model.encoder(features.to(GPU), lengths)
    output.sum().backward()
    assert frames.tolist() == [11, 0] and output.shape[1] == 11
    assert all(parameter.grad.isfinite().all() for parameter in model.encoder.parameters())


def test_eve_takes_the_cpus_steps():
    torch.manual_seed(0)
    values = [
        torch.randn(90, 100),  # more than a chunk
        0.01 * torch.randn(64),
        torch.randn(3, 1, 7),
        torch.tensor(1.99),
        torch.tensor([-9.99]),
    ]
    sides = [[value.to(*to, copy=True).requires_grad_() for value in values] for to in ([GPU], [torch.float64])]
    optimizers = [Eve(side, lr=0.02, weight_decay=0.05) for side in sides]
    for _ in range(4):
        gradients = [*map(torch.randn_like, values[:3]), torch.tensor(-1.0), torch.tensor([1.0])]
        for side, optimizer in zip(sides, optimizers, strict=True):
            for parameter, gradient in zip(side, gradients, strict=True):
                parameter.grad = gradient.to(parameter)
            optimizer.step()
    for found, wanted in zip(*sides, strict=True):
        torch.testing.assert_close(found.detach().cpu().double(), wanted.detach(), rtol=1e-5, atol=1e-6)
    assert [scalar.item() for scalar in sides[0][3:]] == [2, -10]


def test_scaled_adam_takes_the_cpus_steps_also_past_a_missing_or_infinite_gradient():
    torch.manual_seed(0)
    values = [torch.randn(90, 100), 0.01 * torch.randn(65), torch.randn(3, 1, 7), torch.tensor(9.999)]
    sides = [[value.to(*to, copy=True).requires_grad_() for value in values] for to in ([GPU], [torch.float64])]
    optimizers = [ScaledAdam(side, clipping_scale=2.0) for side in sides]
    for step in range(6):
        gradients = [torch.randn_like(value) / (step != 2) for value in values[:3]] + [torch.tensor(-1.0)]
        for side, optimizer in zip(sides, optimizers, strict=True):
            for index, (parameter, gradient) in enumerate(zip(side, gradients, strict=True)):
                parameter.grad = None if (step, index) == (4, 1) else gradient.to(parameter)
            optimizer.step()
    for found, wanted in zip(*sides, strict=True):
        torch.testing.assert_close(found.detach().cpu().double(), wanted.detach(), rtol=1e-4, atol=1e-5)
    assert sides[0][3].item() == 10 and optimizers[0].non_finite_steps == 1


def test_the_guards_norms_take_one_call_and_keep_each_nan_to_its_own_tensor():
    tensors = [torch.randn(20_000), torch.zeros(0), torch.tensor(-3.0), torch.tensor([1, float("nan")]), torch.ones(9)]
    on_gpu = [tensor.to(GPU) for tensor in tensors]
    tensor_norms(on_gpu)
    with counting() as counts:
        norms = tensor_norms(on_gpu)
    assert sum(operators["list_sums"] for operators in counts.launches.values()) == 1 and not counts.waits
    torch.testing.assert_close(norms.cpu(), torch.stack([tensor.norm() for tensor in tensors]), equal_nan=True)


def counts_of_a_step(**flags):
    step = RandomStep({"model_size": "tiny", "ctc_loss_scale": 0.3, **flags}, BatchShape(20, 2, 0.4, 3), GPU)
    with tune_gpu():
        step()
        with counting(step.model.encoder) as counts:
            step()
    return counts


@pytest.mark.parametrize(
    "flags",
    [
        {"precision": "bf16", "accum_grad": 2},
        {"precision": "fp32", "use_cr_ctc": True, "rnnt_type": "modified", "prune_bounds": "search"},
    ],
    ids=str,
)
def test_a_healthy_step_waits_once_and_multiplies_on_tensor_cores(flags):
    counts = counts_of_a_step(**flags)
    assert counts.waits.total() == 1, counts.waits
    assert counts.flops and NO_TENSOR_CORES not in {kind for _, kind in counts.flops}


def test_eighteen_layers_take_at_most_1900_launches(monkeypatch):
    """From the cost of one more layer, with each balancer acting on every fourth call as it does on average."""
    turns = iter([False, False, False, True] * 1000)
    monkeypatch.setattr("icefall_stable.model.conformer.layers.ActivationBalancer.draw", lambda _: next(turns))
    sizes = {"encoder_dim": 16, "nhead": 2, "dim_feedforward": 16, "precision": "bf16", "ctc_loss_scale": 0}
    one, five = (counts_of_a_step(num_encoder_layers=count, **sizes).total_launches for count in (1, 5))
    assert one + 17 * (five - one) / 4 <= 1900


def test_fused_layers_still_let_the_exchange_start_early(monkeypatch):
    """In a group of one, by NCCL or else torch's stand-in for it. test_pieces.py has several ranks, on the CPU."""
    fake_pg = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    if simulated_gpu.active:
        monkeypatch.setattr(Ranks, "wait", lambda *_: None)  # the stand-in's work never says that it is complete
    monkeypatch.setattr(exchange, "_LEAST_ELEMENTS", 100)
    monkeypatch.setattr(exchange, "_BUCKET_MEGABYTES", 0.004)
    monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000)
    model, sent_early = make_model(num_encoder_layers=3).to(GPU).train(), []
    passes = Passes(Objective(model, LossConfig(), "bf16"))
    passes.run(examples_of(0), None, seed=0)
    wanted = [gradient.cpu() / 2 for gradient in passes.gradients()]
    passes.clear_gradients()
    backend, store = ("fake", fake_pg.FakeStore()) if simulated_gpu.active else ("nccl", dist.HashStore())
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        passes.exchange = averager = exchange.GradientExchange(
            passes.parameters, Ranks(0, 2, own_group=dist.group.WORLD)
        )
        model.encoder.encoder_embed.out_norm.register_full_backward_hook(
            lambda *_: sent_early.append(len(averager._works))
        )
        averager.begin()
        with tune_gpu():
            passes.run(examples_of(0), None, seed=0)
        assert not averager.send_rest()
        averager.finish(any_outdated=False)
    finally:
        dist.destroy_process_group()
    assert sent_early[0] >= len(averager._buckets) / 2
    assert distance(*(torch.cat([one.cpu().flatten() for one in side]) for side in (passes.gradients(), wanted))) < 0.01


def test_a_snapshot_is_a_copy_that_waits_once_for_each_type():
    state = {"a": [torch.rand(3, 2, device=GPU).t(), 7], "b": {"c": torch.rand((), device=GPU), "d": torch.ones(2)}}
    state["e"] = torch.arange(3, device=GPU)
    with counting() as counts:
        copied = on_cpu(state)
    assert counts.waits.total() == 2
    torch.testing.assert_close(copied, state, check_device=False, rtol=0, atol=0)
    assert copied["a"][0].is_cpu and copied["b"]["d"].data_ptr() != state["b"]["d"].data_ptr()


def test_batches_are_on_the_device_before_they_are_needed():
    batches, seen = [torch.full((3,), float(number)) for number in range(4)], []
    for batch in sent_ahead(batches, lambda tensor: tensor, GPU):
        with counting() as counts:  # of this thread
            on_gpu = to_device(batch, GPU)
        assert (counts.total_launches, counts.waits.total()) == (0, 0)
        seen.append((on_gpu.tolist()[0], to_device(batch + 10, GPU).tolist()[0]))
    assert seen == [(0, 10), (1, 11), (2, 12), (3, 13)]
