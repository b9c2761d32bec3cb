"""The fused layers with real widths, extreme lengths and features in combination. Most need a real GPU."""

import copy
import gc
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from icefall_stable.losses import joiner, transducer, whole_step
from icefall_stable.model.conformer.layers import ActivationBalancer
from icefall_stable.model.encoder import Progress
from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.pretrained.backbones import architecture
from icefall_stable.model.pretrained.encoder import PretrainedEncoder
from icefall_stable.model.pretrained.fastconformer import CausalFastConformer, FastConformer
from icefall_stable.model.speed import compile_layers
from icefall_stable.model.zipformer import gpu as zipformer_gpu
from icefall_stable.native import gpu
from icefall_stable.optim import Eve, ScaledAdam
from icefall_stable.training.step.passes import seed_everything
from tests import simulated_gpu
from tests.gpu.test_published_layers import _SIZES, prepared
from tests.gpu.test_zipformer import FUSED
from tests.model.zipformer.helpers import make_model as make_zipformer
from tests.support.models import make_model as make_conformer
from tests.support.pretrained_models import KINDS

GPU, REAL = torch.device("cuda", 0), not simulated_gpu.active
BF16, FP16 = torch.bfloat16, torch.float16
needs_real = pytest.mark.skipif(not REAL, reason="needs a real GPU")
FAMILIES = ["conformer", "zipformer", "causal-zipformer", "parakeet", "parakeet-lora", "nemotron", "whisper-lora"]


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    """With the attention kernels that training has."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    yield
    torch.backends.cuda.enable_cudnn_sdp(before)


class Published(nn.Module):
    """A backbone with an encoder's interface."""

    def __init__(self, backbone, rank):
        super().__init__()
        self.backbone, trained = prepared(backbone, rank)
        self.adapters, self.recompute = nn.ParameterList(trained if rank else []), False

    def forward(self, features, lengths):
        last, lengths = self.backbone.num_stages - 1, lengths.to(GPU)
        y = self.backbone(features, lengths, range(last + 1), [last], self.recompute)[last]
        is_padding = torch.arange(y.size(1), device=GPU) >= self.backbone.frames(lengths)[:, None]
        return y.masked_fill(is_padding[..., None], 0.0), None


def fastconformer(kind=FastConformer, **changes):
    sizes = _SIZES | {"num_mel_bins": 80}
    if REAL:  # heads of Parakeet's width
        sizes |= {"hidden_size": 256, "intermediate_size": 1024, "subsampling_conv_channels": 64, "scale_input": False}
        sizes |= {"sliding_window": 71, "default_num_lookahead_tokens": 13}
    return kind("review", {"encoder_config": sizes | changes})


def encoder_of(family, **changes):
    """On the GPU, and without random draws until it is put into training."""
    torch.manual_seed(0)
    if family == "conformer":
        sizes = {"encoder_dim": 144, "dim_feedforward": 576, "nhead": 4} if REAL else {}
        return make_conformer(**sizes | changes).encoder.to(GPU)
    if family.endswith("zipformer"):
        sizes = FUSED | {"causal": family != "zipformer", "chunk_size": "16", "left_context_frames": "32"}
        if REAL:
            sizes |= {"downsampling_factor": "1,8", "encoder_dim": "96,64", "feedforward_dim": "192", "pos_dim": 48}
            sizes |= {"num_heads": "4", "cnn_module_kernel": "31,15", "query_head_dim": "32", "value_head_dim": "12"}
        encoder = make_zipformer(**sizes | changes).encoder
        with torch.no_grad():  # the helper's weights would make the wider attention one-hot
            for name, weight in encoder.named_parameters():
                weight.mul_(0.5 if REAL and name.startswith("encoders") and weight.dim() == 2 else 1)
        return encoder.to(GPU)
    rank = 16 if family.endswith("lora") else 0
    if not family.startswith("whisper"):
        return Published(fastconformer(CausalFastConformer if family == "nemotron" else FastConformer, **changes), rank)
    pytest.importorskip("transformers")
    settings = {"model_type": "whisper", **KINDS["whisper"][1], "encoder_layers": 2}
    if REAL:
        settings |= {"d_model": 384, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
        settings |= {"max_source_positions": 1500}
    backbone_class, model_class, config = architecture("whisper", settings)
    return Published(backbone_class(model_class(config)), rank)


def batch_of(*lengths):
    """With NaN in the padding."""
    features = torch.randn(len(lengths), max(lengths), 80, generator=torch.Generator().manual_seed(1))
    for row, length in zip(features, lengths, strict=True):
        row[length:] = torch.nan
    return features.to(GPU), torch.tensor(lengths)


def usual_batch():
    return batch_of(1203, 1100, 777, 530, 64) if REAL else batch_of(61, 40)


def run(encoder, batch, dtype=None, plain=False, scale=1.0, clear=True, seed=1, only_last=False):
    """The output and the gradients, by name."""
    seed_everything(seed)
    if clear:
        encoder.zero_grad()
    with plain_layers() if plain else nullcontext(), torch.autocast("cuda", dtype, enabled=dtype is not None):
        output = encoder(*batch)[0]
    output = output[-1:] if only_last else output
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)) / output.size(1) ** 0.5
    output.backward((grad * scale).to(GPU))
    found = {name: one.grad.cpu() / scale for name, one in encoder.named_parameters() if one.grad is not None}
    return found | {"output": output.detach().float().cpu()}


def errors(found, wanted):
    """Relative, but for gradients that are only rounding. NaN counts as infinite."""
    assert found.keys() == wanted.keys(), found.keys() ^ wanted.keys()
    least = 0.03 * torch.stack([value.norm() for value in wanted.values()]).median() + 1e-12
    ratios = {name: (found[name] - value).norm() / value.norm().clamp(min=least) for name, value in wanted.items()}
    return {name: float(ratio.nan_to_num(torch.inf, torch.inf)) for name, ratio in ratios.items()}


def assert_near(found, wanted, bound):
    worst = sorted(errors(found, wanted).items(), key=lambda item: -item[1])[:4]
    assert worst[0][1] < bound, worst


def assert_as_good_as_plain(encoder, batch, dtype, **options):
    exact = run(encoder, batch, plain=True)
    if dtype is None:
        return assert_near(run(encoder, batch, **options), exact, 3e-3)
    fused, plain = (errors(run(encoder, batch, dtype, plain, **options), exact) for plain in (False, True))
    total, allowed = sum(fused.values()), 2 * sum(plain.values())
    assert total < allowed < float("inf"), (total, allowed, max(fused, key=fused.get))


def test_the_stem_gets_its_gradients_in_the_pass_that_measures_the_activations():
    encoder = PretrainedEncoder(None, Published(fastconformer(), 0).backbone, None, [2], 3, False).train()
    first, second = (run(encoder, usual_batch(), BF16) for _ in range(2))
    assert_near(first, second, 0.1)


def test_a_table_of_positions_is_not_kept_over_steps_of_the_optimizer():
    encoder, batch = encoder_of("parakeet"), batch_of(61, 40)
    encoder.requires_grad_(False)(*batch)
    run(encoder.requires_grad_(True), batch)
    Eve(encoder.parameters(), lr=0.05).step()
    wanted = encoder(*batch)[0].detach().cpu()
    found = encoder.requires_grad_(False)(*batch)[0].cpu()
    assert_near({"output": found}, {"output": wanted}, 1e-4)


def test_a_zipformer_takes_a_gradient_that_is_not_aligned(monkeypatch):
    """The launch is checked and not made, since a misaligned load would end all later tests."""

    def checked(name, like, *fields, launch=zipformer_gpu.run_on_gpu):
        if name == "zipformer_downsample_gradient":
            assert not any(one.data_ptr() % 16 for one in fields if isinstance(one, torch.Tensor)), name
        launch(name, like, *fields)

    monkeypatch.setattr(zipformer_gpu, "run_on_gpu", checked)
    output = encoder_of("zipformer")(*batch_of(30))[0]
    torch.cat([output.new_zeros(1), output.flatten()]).square().sum().backward()


@pytest.mark.parametrize("family", ["parakeet", "whisper-lora"])
def test_compiling_leaves_published_layers_in_our_kernels(family):
    encoder = PretrainedEncoder(None, encoder_of(family).backbone, None, [2], 3, False)
    compile_layers(nn.ModuleDict({"encoder": encoder}))
    assert not any(layer._compiled_call_impl for layer in encoder.repeated_layers())
    assert encoder.cpu().layers_to_compile() == encoder.repeated_layers()


@needs_real
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_real_widths_with_spare_rows_and_poisoned_memory(family, dtype, poisoned):
    assert_as_good_as_plain(encoder_of(family), usual_batch(), dtype)


# A FastConformer then has 1, 2, 33 and 65 frames.
@needs_real
@pytest.mark.parametrize("lengths", [(9,), (8, 1), (11, 9, 3), (264,), (520, 9)], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_short_utterances(family, lengths, poisoned):
    encoder, batch = encoder_of(family), batch_of(*lengths)
    if family == "conformer" and max(lengths) < 9:
        pytest.skip("no frames")
    exact = run(encoder, batch, plain=True)
    assert_near(run(encoder, batch), exact, 5e-3)
    half = run(encoder, batch, FP16)
    assert all(one.isfinite().all() for one in half.values()) and errors(half, exact)["output"] < 0.03


@needs_real
@pytest.mark.parametrize("lengths", [(9,), (11,), (13, 9)], ids=str)
@pytest.mark.parametrize("family", ["zipformer", "causal-zipformer"])
@pytest.mark.parametrize("dtype", [None, FP16], ids=str)
def test_every_regulariser_on_a_few_frames_stays_finite(family, lengths, dtype, monkeypatch, poisoned):
    monkeypatch.setattr(random, "random", lambda: 0.0)
    encoder = encoder_of(family).train()
    encoder.set_progress(Progress(2000))
    assert not [name for name, one in run(encoder, batch_of(*lengths), dtype).items() if not one.isfinite().all()]


@needs_real
@pytest.mark.parametrize("dtype", [None, BF16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_seventy_seconds_beside_a_short_utterance(family, dtype):
    """For Whisper these are three windows, with empty segments."""
    assert_as_good_as_plain(encoder_of(family), batch_of(7001, 3000, 45), dtype)


@needs_real
@pytest.mark.parametrize(
    ("family", "changes", "count", "length"),
    [
        ("conformer", {"nhead": 8, "encoder_dim": 64, "num_encoder_layers": 1}, 128, 6000),
        ("zipformer", {}, 64, 6007),
        ("parakeet", {"num_attention_heads": 8, "num_hidden_layers": 1, "subsampling_conv_channels": 8}, 128, 8800),
    ],
    ids=["conformer", "zipformer", "parakeet"],
)
def test_scores_with_more_than_2_to_the_31_elements(family, changes, count, length):
    """The last of many utterances, against the same alone. It takes up to 30 GB."""
    encoder, (features, lengths) = encoder_of(family, **changes), batch_of(length)
    exact = run(encoder, (features, lengths), plain=True)
    alone = errors(run(encoder, (features, lengths), BF16), exact)
    many = torch.cat([torch.randn(count - 1, length, 80, device=GPU), features]), lengths.repeat(count)
    try:
        last = errors(run(encoder, many, BF16, only_last=True), exact)
    finally:
        gc.collect(), torch.cuda.empty_cache()
    assert last["output"] < 2 * alone["output"] and sum(last.values()) < 3 * sum(alone.values())


@needs_real
@pytest.mark.parametrize(
    "changes",
    [
        {"subsampling_factor": 2, "cnn_module_kernel": 7},
        {"nhead": 1, "cnn_module_kernel": 63},
        {"num_encoder_layers": 6, "aux_layer_period": 2, "layer_dropout": 0.5, "cnn_module_kernel": 1},
    ],
    ids=str,
)
def test_a_conformer_in_its_warm_up_with_a_frozen_layer(changes, monkeypatch, poisoned):
    monkeypatch.setattr(ActivationBalancer, "PROBABILITY", 0.7)
    encoder = encoder_of("conformer", **changes).train()
    encoder.set_progress(Progress(900, 0.3))
    assert_near(run(encoder, usual_batch()), run(encoder, usual_batch(), plain=True), 2e-2)
    encoder.train_top_layers(1)
    assert_near(run(encoder, usual_batch()), run(encoder, usual_batch(), plain=True), 2e-2)


@needs_real
@pytest.mark.parametrize(("seed", "step"), [(0, 1), (1, 3000), (2, 17_000), (3, 60_000), (5, 60_000)])
def test_a_causal_zipformer_with_drawn_chunks_early_and_late(seed, step, poisoned):
    chunks = {"chunk_size": "8,16,64,-1", "left_context_frames": "0,64,-1"}
    encoder = encoder_of("causal-zipformer", **chunks).train()
    encoder.set_progress(Progress(step))
    assert_near(*(run(encoder, usual_batch(), plain=plain, seed=seed) for plain in (False, True)), 1e-2)


@needs_real
@pytest.mark.parametrize("dtype", [None, BF16, FP16], ids=str)
@pytest.mark.parametrize("family", FAMILIES[3:])
def test_activation_checkpointing_of_the_fused_layers(family, dtype):
    """The first pass also fills the tables of positions."""
    encoder, batch = encoder_of(family), usual_batch()
    encoder.recompute = True
    found = run(encoder, batch, dtype)
    encoder.recompute = False
    assert_near(found, run(encoder, batch, dtype), 0.1 if dtype else 1e-3)


@needs_real
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_add_up_over_pieces_with_an_evaluation_between(family):
    encoder, pieces = encoder_of(family), [usual_batch(), batch_of(50, 23)]
    first, second = (run(encoder, piece) for piece in pieces)
    run(encoder, pieces[0])
    with torch.no_grad(), torch.autocast("cuda", BF16):
        encoder(*pieces[1])
    wanted = {name: one if name == "output" else one + first[name] for name, one in second.items()}
    assert_near(run(encoder, pieces[1], clear=False), wanted, 1e-3)


@needs_real
@pytest.mark.parametrize("family", FAMILIES)
def test_a_loss_scale_changes_nothing_and_its_overflow_shows(family):
    encoder, batch = encoder_of(family), usual_batch()
    assert_as_good_as_plain(encoder, batch, FP16, scale=8.0)
    assert not all(one.isfinite().all() for one in run(encoder, batch, FP16, scale=2.0**24).values())


@needs_real
@pytest.mark.parametrize("family", FAMILIES)
def test_weights_that_are_loaded_in_place_take_effect(family):
    """As in a rollback. All weights change, also frozen ones."""
    encoder, batch = encoder_of(family), batch_of(61, 40)
    run(encoder, batch)
    encoder.load_state_dict({name: one * 0.7 for name, one in encoder.state_dict().items()})
    assert_near(run(encoder, batch), run(encoder, batch, plain=True), 3e-3)


@needs_real
@pytest.mark.parametrize("family", FAMILIES)
def test_a_busy_side_stream_gives_the_same_each_time(family):
    """A launch on the wrong stream, or a race inside a kernel, would show."""
    encoder, batch, stream = encoder_of(family), usual_batch(), torch.cuda.Stream()
    other, wanted = copy.deepcopy(encoder), run(encoder, batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            torch.cuda._sleep(30_000_000)
            assert_near(run(other, batch), wanted, 1e-3)
    torch.cuda.synchronize()


@needs_real
@pytest.mark.parametrize("family", FAMILIES)
def test_a_backward_pass_that_runs_out_of_memory_leaves_nothing_behind(family, monkeypatch):
    encoder, batch, launch, calls = encoder_of(family), usual_batch(), gpu.launch, [0, 0]

    def failing(*arguments):
        calls[0] += 1
        if calls[0] == calls[1]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        launch(*arguments)

    run(encoder, batch)
    monkeypatch.setattr(gpu, "launch", failing)
    with torch.autograd.set_multithreading_enabled(False):  # as in training
        wanted = run(encoder, batch)
        encoder.zero_grad(), gc.collect(), gc.disable()
        try:
            before, calls[:] = torch.cuda.memory_allocated(), (0, calls[0] * 3 // 4)
            try:
                run(encoder, batch)
            except torch.OutOfMemoryError:
                encoder.zero_grad()
            left = torch.cuda.memory_allocated() - before
        finally:
            gc.enable()
        assert_near(run(encoder, batch), wanted, 1e-3)
    assert left < 1 << 20, left


@needs_real
@pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "sizes",
    [[(1, 1)], [(60, 300), (0, 290), (0, 1), (40, 3)], [(1100, 1500)]],
    ids=["one node", "empty transcripts", "more tokens than threads"],
)
def test_the_whole_step_against_the_joiner_in_pieces(sizes, dtype, monkeypatch):
    (S, T), B, V, J = map(max, zip(*sizes, strict=True)), len(sizes), 1025, 320
    shapes = [(B, T, V), (B, S + 1, V), (B, T, J), (B, S + 1, J)]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes] + [torch.randn(V, J) / J**0.5, torch.randn(V)]
    for b, (tokens, frames) in enumerate(sizes):
        for index, x in enumerate(inputs[:4]):
            x[b, tokens + 1 if index % 2 else frames :] = torch.nan
    inputs, symbols = [x.to(GPU).requires_grad_() for x in inputs], torch.randint(1, V, (B, S))
    boundary, taken, forward = torch.tensor([(0, 0, *size) for size in sizes]), [], whole_step._forward
    monkeypatch.setattr(whole_step, "_forward", lambda *args: taken.append(1) or forward(*args))

    def results():
        losses = transducer.transducer_losses(*inputs, symbols, boundary, product_dtype=dtype)
        grads = torch.autograd.grad((0.5 * losses.simple + losses.pruned).sum() * 8, inputs)
        return dict(enumerate(x.detach().float().cpu() for x in (losses.simple, losses.pruned, *grads)))

    found = results()
    monkeypatch.setattr(transducer, "whole_step", lambda *_: None)
    monkeypatch.setattr(joiner, "chunk_nodes", lambda *_: 700)
    assert_near(found, results(), max(4 * torch.finfo(dtype).eps, 1e-4))
    assert len(taken) == 1


@needs_real
@pytest.mark.parametrize("kind", [Eve, ScaledAdam])
def test_an_optimizer_on_unaligned_views_of_a_bucket_and_a_loaded_state(kind):
    shapes = [(), (3,), (8192,), (8193,), (1, 1), (2048, 513)]
    values = [0.2 * torch.randn(shape) for shape in shapes]
    sides = [[one.to(*to, copy=True).requires_grad_() for one in values] for to in ([GPU], [torch.float64])]
    optimizers, sizes = [kind(side) for side in sides], [one.numel() for one in values]
    for step in range(9):
        bucket = torch.randn(sum(sizes))
        for side, optimizer in zip(sides, optimizers, strict=True):
            for parameter, part in zip(side, bucket.to(side[0]).split(sizes), strict=True):
                parameter.grad = part.view(parameter.shape)
            optimizer.step()
        if step == 4:
            state, optimizers[0] = copy.deepcopy(optimizers[0].state_dict()), kind(sides[0])
            optimizers[0].load_state_dict(state)
    for found, wanted in zip(*sides, strict=True):
        torch.testing.assert_close(found.detach().cpu().double(), wanted.detach(), rtol=1e-4, atol=1e-5)
