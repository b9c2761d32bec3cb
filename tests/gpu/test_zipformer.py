"""The Zipformer and ScaledAdam on a GPU, against the CPU and against the plain layers."""

import copy
import gc
import random
from contextlib import nullcontext

import pytest
import torch

from benchmarks.support.launch_count import counting
from benchmarks.support.random_step import BatchShape, RandomStep
from icefall_stable.model.encoder import Progress
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.speed import tune_gpu
from icefall_stable.model.zipformer import tape
from icefall_stable.model.zipformer.config import MODEL_SIZES
from icefall_stable.model.zipformer.family import ZipformerConfig
from icefall_stable.model.zipformer.regularisers import Balancer, Whiten
from icefall_stable.optim import ScaledAdam
from icefall_stable.training.step.passes import seed_everything
from tests import simulated_gpu
from tests.model.zipformer.helpers import make_features, make_model
from tests.support.optimizers import clipping_factors

GPU = torch.device("cuda", 0)
ONE_STACK = {"downsampling_factor": "2", "num_encoder_layers": "1", "encoder_dim": "16", "feedforward_dim": "24"}
ONE_STACK |= {"num_heads": "2", "cnn_module_kernel": "5", "query_head_dim": "8", "embed_channels": 8, "causal": True}

# Sizes that the fused stacks take. The second has two layers, a mask on its channels and heads that need padding.
FUSED = {"downsampling_factor": "1,4", "num_encoder_layers": "1,2", "encoder_dim": "32", "feedforward_dim": "32"}
FUSED |= {"num_heads": "2", "cnn_module_kernel": "9,3", "query_head_dim": "8,4", "value_head_dim": "8,12"}
FUSED |= {"encoder_unmasked_dim": "32,16", "pos_head_dim": "4", "embed_channels": 8}


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def tapes(monkeypatch):
    """One entry for each stack that has run fused."""
    seen, make = [], tape.Tape
    monkeypatch.setattr(tape, "Tape", lambda *args: seen.append(None) or make(*args))
    return seen


def train_once(encoder, batch, seed, dtype=torch.float32, plain=False):
    """The output and the gradients by name, and the host's next draw."""
    seed_everything(seed), encoder.zero_grad()
    with plain_layers() if plain else nullcontext(), torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        output = encoder(batch[0].to(GPU), batch[1])[0]
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(GPU))
    found = {name: p.grad.cpu() for name, p in encoder.named_parameters() if p.grad is not None}
    return found | {"output": output.detach().cpu()}, random.random()


def errors(found, wanted):
    """Relative, but for the few gradients that are nothing but rounding."""
    assert found.keys() == wanted.keys()
    least = 1e-2 * torch.stack([value.norm() for value in wanted.values()]).median()
    return {name: float((found[name] - value).norm() / value.norm().clamp(min=least)) for name, value in wanted.items()}


def distance(found, wanted):
    found, wanted = (torch.cat([one.detach().cpu().float().flatten() for one in side]) for side in (found, wanted))
    return float((found - wanted).norm() / wanted.norm())


def unruly_encoder(step=2000, **changes):
    """In training, with scores and parameters beyond their limits."""
    encoder = make_model(**FUSED | changes).encoder.train()
    with torch.no_grad():
        encoder.encoders[0].layers[0].self_attn_weights.in_proj.weight.mul_(2)
        encoder.encoders[1].encoder.layers[0].norm.log_scale.fill_(1.6)
        encoder.encoders[1].encoder.layers[1].norm.log_scale.fill_(-1.6)
    encoder.set_progress(Progress(step))
    return encoder.to(GPU)


# A draw of 0 sets off every regulariser, but drops the positions. Later, 0.03 keeps those. None is chance.
@pytest.mark.parametrize(
    ("draw", "changes"),
    [
        (0.0, {}),
        (0.03, {"step": 5000, "causal": True, "chunk_size": "8", "left_context_frames": "8"}),
        (None, {}),
        (None, {"causal": True, "chunk_size": "-1"}),
    ],
)
def test_fused_training_is_the_plain_layers(draw, changes, monkeypatch, tapes, poisoned):
    if draw is not None:
        monkeypatch.setattr(random, "random", lambda: draw)
    monkeypatch.setattr("icefall_stable.model.zipformer.attention.SCORE_LIMIT", 5.0)
    monkeypatch.setattr("icefall_stable.model.zipformer.attention.SCORE_PENALTY", 0.01)
    monkeypatch.setattr(Whiten, "draw", lambda *args, draw=Whiten.draw: (one := draw(*args)) and one | {"limit": 2.0})
    encoder, batch = unruly_encoder(**changes), make_features(93, 70, 30)
    (found, found_draw), (wanted, wanted_draw) = (train_once(encoder, batch, 1, plain=plain) for plain in (False, True))
    assert len(tapes) == 2 and found_draw == wanted_draw
    assert not {name: error for name, error in errors(found, wanted).items() if not error < 5e-4}


def test_odd_sizes_take_only_the_kernels_that_fit(tapes):
    """The second feed-forward module has a width that fits, but its mask starts 3 * 18 values into their buffer."""
    encoder, batch = unruly_encoder(feedforward_dim="24", encoder_dim="32,20"), make_features(50, 41, 30)
    found, wanted = (train_once(encoder, batch, 0, plain=plain)[0] for plain in (False, True))
    assert not tapes and max(errors(found, wanted).values()) < 5e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fused_half_precision_is_as_near_to_float32_as_the_plain_layers_are(dtype, poisoned):
    encoder, batch = unruly_encoder(causal=True, chunk_size="8"), make_features(93, 70, 30)
    exact = train_once(encoder, batch, 2, plain=True)[0]
    fused, plain = (errors(train_once(encoder, batch, 2, dtype, plain)[0], exact) for plain in (False, True))
    assert sum(fused.values()) < 1.5 * sum(plain.values())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(9,), (60, 33)])
def test_decoding_is_the_cpus(causal, lengths):
    encoder, batch = make_model(**FUSED, causal=causal, chunk_size="8").encoder, make_features(*lengths)
    wanted = [encoder(*batch)[0], encoder.forward_each(*batch)[0]]
    encoder, batch = encoder.to(GPU), (batch[0].to(GPU), batch[1])
    with torch.no_grad() if simulated_gpu.active else torch.inference_mode():  # which the simulation lacks
        assert distance([encoder(*batch)[0], encoder.forward_each(*batch)[0]], wanted) < 1e-5


@pytest.mark.parametrize("need_pad", [False, True])
def test_the_decoder_is_the_cpus(need_pad):
    decoder, tokens, results = make_model(context_size=3).decoder, torch.randint(-1, 23, (4, 7)), []
    for model, device in ((copy.deepcopy(decoder).to(GPU), GPU), (decoder, "cpu")):
        output = model(tokens.to(device), need_pad)
        results.append([output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))])
    assert distance(*results) < 1e-5


def test_frozen_layers_get_no_gradient_and_the_others_theirs():
    encoder, batch = unruly_encoder(), make_features(40, 30)
    encoder.train_top_layers(1)
    found, wanted = (train_once(encoder, batch, 0, plain=plain)[0] for plain in (False, True))
    assert max(errors(found, wanted).values()) < 5e-4 and not any("layers.0" in name for name in found)


def test_a_nan_stays_in_its_utterance_and_reaches_the_gradients():
    encoder, (features, lengths) = unruly_encoder(), make_features(40, 30)
    features[1, 3, 7] = torch.nan
    found = train_once(encoder, (features, lengths), 0)[0]
    assert found["output"][0].isfinite().all() and found["output"][1].isnan().all()
    assert all(grad.isnan().any() for name, grad in found.items() if name.endswith("weight"))


def test_a_pass_that_is_given_up_frees_its_activations_without_the_collector():
    """As one that has run out of memory is."""
    encoder, (features, lengths) = unruly_encoder(), make_features(40, 30)
    gc.collect(), gc.disable()
    try:
        encoder(features.to(GPU), lengths)
        assert not any(type(one) in (tape.Tape, tape.Stream) for one in gc.get_objects())
    finally:
        gc.enable()


@pytest.mark.parametrize("causal", [False, True])
def test_the_real_sizes(causal, tapes):
    if simulated_gpu.active:
        pytest.skip("needs a real GPU")
    torch.manual_seed(0)
    encoder = ZipformerConfig(500, **MODEL_SIZES["zipformer-M"], causal=causal, chunk_size="32").build_encoder().to(GPU)
    encoder.set_progress(Progress(3000))
    batch = make_features(*range(1402, 1331, -1))
    exact = train_once(encoder, batch, 0, plain=True)[0]
    single = errors(train_once(encoder, batch, 0)[0], exact)
    fused, plain = (errors(train_once(encoder, batch, 0, torch.bfloat16, plain)[0], exact) for plain in (False, True))
    for name, found in {"float32": single, "bfloat16": fused, "plain bfloat16": plain}.items():
        mean, worst = sum(found.values()) / len(found), max(found, key=found.get)
        print(f"{name}: output {found['output']:.1e}, mean {mean:.1e}, worst {found[worst]:.1e} in {worst}")
    assert len(tapes) == 12 and single["output"] < 1e-5 and max(single.values()) < 5e-3
    assert sum(fused.values()) < 1.5 * sum(plain.values())


@pytest.mark.parametrize("dtype, error", [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_half_precision_is_near_the_cpus_result(dtype, error):
    encoder, (features, lengths), results = make_model(**ONE_STACK).encoder, make_features(90, 41), []
    for model in (copy.deepcopy(encoder).to(GPU), encoder):
        with torch.autocast("cuda", dtype=dtype):
            output = model(features.to(next(model.parameters()).device), lengths)[0]
        output.square().sum().backward()
        results.append([p.grad for p in model.parameters() if p.requires_grad])
    assert distance(*results) < error and {grad.dtype for grad in results[0]} == {torch.float32}


@pytest.mark.parametrize(
    "change", [Balancer((0.4, 0.6), (0.5, 1.0), 1.0), Whiten(1.1, 0.5, 1.0), Whiten(9.0, 0.5, 1.0)]
)
def test_the_regularisers_decide_on_the_device(change):
    x, grad, changes = 50 * (torch.randn(2, 30, 8) + torch.randn(2, 30, 1)), torch.randn(2, 30, 8).half(), []
    for own in (x.half().to(GPU).requires_grad_(), x.half().float().requires_grad_()):
        incoming = grad.to(own)
        with counting() as counts:
            changes.append(torch.autograd.grad(change(own, 0), own, incoming)[0] - incoming)
        assert counts.waits.total() == 0
    torch.testing.assert_close(changes[0].cpu().float(), changes[1], atol=3e-3, rtol=0.01)


def test_scaled_adam_takes_the_cpus_steps_without_waiting():
    values = [torch.randn(5, 30), torch.randn(64), torch.tensor(0.3), torch.randn(5, 30)]
    sides = [[value.to(device, copy=True).requires_grad_() for value in values] for device in (GPU, "cpu")]
    optimizers = [ScaledAdam(side, clipping_scale=2.0) for side in sides]
    for step in range(12):
        gradients = [torch.randn_like(value) * (100 if step == 11 else 1) for value in values]
        for side, optimizer in zip(sides, optimizers, strict=True):
            for parameter, gradient in zip(side[:3], gradients, strict=False):
                parameter.grad = gradient.to(parameter)
            with counting() as counts:
                optimizer.step()
            assert step == 0 or (counts.waits.total() == 0 and counts.total_launches < 80)
    assert distance(*sides) < 1e-5 and clipping_factors(optimizers[0])[0] < 0.1


def test_a_healthy_step_waits_once_with_every_regulariser_acting(monkeypatch):
    monkeypatch.setattr(random, "random", lambda: 0.0)
    step = RandomStep({"encoder": "zipformer", "precision": "bf16", **ONE_STACK}, BatchShape(20, 2, 0.4, 3), GPU)
    with tune_gpu():
        step()
        with counting(step.model.encoder) as counts:
            step()
    assert counts.waits.total() == 1, counts.waits
