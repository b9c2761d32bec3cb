"""The GPU's forms of published encoders, against their plain forms in float32."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from icefall_stable.model.fast_paths import plain_layers
from icefall_stable.model.pretrained import fastconformer_gpu
from icefall_stable.model.pretrained.adapters import Adapted, LowRank, adapt
from icefall_stable.model.pretrained.backbones import architecture
from icefall_stable.model.pretrained.fastconformer import CausalFastConformer, FastConformer
from icefall_stable.model.pretrained.residual_norm import add_and_norm, rounded_rows
from icefall_stable.model.pretrained.working_weights import working_weights
from tests.support.pretrained_models import KINDS

_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "subsampling_conv_channels": 8,
    "num_mel_bins": 16,
    "sliding_window": 7,
    "default_num_lookahead_tokens": 2,
}
# By kind: transformers' model_type, the features' width, and the lengths.
_OF_TRANSFORMERS = {
    "whisper": ("whisper", 80, [320, 41]),
    "wav2vec2": ("wav2vec2", 1, [2500, 1300]),
    "xls-r": ("wav2vec2", 1, [2500, 1300]),
    "w2v-bert": ("wav2vec2-bert", 160, [11, 6]),
    "parakeet-ctc": ("parakeet_ctc", 80, [50, 31]),
}


@pytest.fixture(autouse=True)
def _exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


class Convolutions(TorchDispatchMode):
    """The groups of each convolution that reaches torch."""

    def __enter__(self):
        self.groups = []
        return super().__enter__()

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        self.groups += [args[-1]] if func.overloadpacket is torch.ops.aten.convolution else []
        return func(*args, **kwargs or {})


def prepared(backbone, rank):
    """With random weights on the GPU, and the weights that are trained."""
    trained = nn.ModuleList(adapt(layer, rank) for layer in backbone.layers) if rank else backbone
    backbone.requires_grad_(not rank).eval()
    whole = nn.ModuleList([backbone, trained])
    for name, value in whole.state_dict().items():
        if value.is_floating_point():
            is_gain = value.dim() == 1 and name.endswith(("weight", "running_var"))
            value.normal_(
                is_gain, 0.1 if value.dim() == 1 else 0.02 if name.endswith(".up") else value[0].numel() ** -0.5
            )
    whole.cuda()
    return backbone, [one for one in trained.parameters() if one.requires_grad]


def output_and_gradients(backbone, trained, features, lengths, dtype=None, recompute=False):
    last = backbone.num_stages - 1
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        y = backbone(features, lengths, range(last + 1), [last], recompute)[last]
    y = y * (torch.arange(y.size(1), device="cuda") < backbone.frames(lengths)[:, None])[..., None]
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).cuda()
    return [y.detach(), *torch.autograd.grad(y, trained, grad)]


def errors(found, wanted):
    """Relative to each tensor's norm. A few gradients, such as that of the keys' bias, are only rounding noise."""
    floor = 0.01 * torch.stack([one.norm() for one in wanted]).median()
    return [float((a - b).norm() / b.norm().maximum(floor)) for a, b in zip(found, wanted, strict=True)]


def assert_agrees(backbone, rank, dim, lengths, dtype):
    """Returns the groups of the convolutions that were left to torch."""
    inputs = (
        *prepared(backbone, rank),
        torch.randn(len(lengths), max(lengths), dim).cuda(),
        torch.tensor(lengths).cuda(),
    )
    with Convolutions() as seen:
        found = output_and_gradients(*inputs, dtype)
    with plain_layers():
        wanted = output_and_gradients(*inputs, recompute=True)
        bound = 2 * max(errors(output_and_gradients(*inputs, dtype), wanted)) if dtype else 1e-3
    assert max(errors(found, wanted)) < bound
    assert errors(found, wanted)[0] < (4 * torch.finfo(dtype).eps if dtype else 1e-5)
    return seen.groups


@pytest.mark.parametrize(
    ("kind", "rank", "has_biases", "dtype"),
    [
        (FastConformer, 0, True, None),
        (FastConformer, 4, False, None),
        (FastConformer, 4, True, torch.bfloat16),
        (CausalFastConformer, 0, False, None),
        (CausalFastConformer, 0, True, torch.float16),
    ],
)
def test_a_fastconformer(kind, rank, has_biases, dtype, monkeypatch):
    if has_biases:  # which give the spare rows values
        monkeypatch.setattr(fastconformer_gpu, "rounded_rows", lambda rows: rows + 5)
    sizes = _SIZES | dict.fromkeys(("attention_bias", "convolution_bias"), has_biases)
    assert not assert_agrees(kind("tiny", {"encoder_config": sizes}), rank, 16, [141, 60], dtype)


@pytest.mark.parametrize(
    ("kind", "rank", "dtype", "left_to_torch"),
    [
        ("whisper", 0, None, []),
        ("whisper", 4, torch.bfloat16, []),
        ("wav2vec2", 4, None, []),
        ("xls-r", 0, None, []),
        ("w2v-bert", 0, None, []),
        ("parakeet-ctc", 0, None, [1, 8, 1, 8, 1]),  # transformers' subsampling, with channels first
    ],
)
def test_a_backbone_of_transformers(kind, rank, dtype, left_to_torch):
    pytest.importorskip("transformers")
    model_type, dim, lengths = _OF_TRANSFORMERS[kind]
    settings = {"model_type": model_type, **KINDS[kind][1], "num_conv_pos_embeddings": 48}
    backbone_class, model_class, config = architecture(kind, settings)
    assert assert_agrees(backbone_class(model_class(config)), rank, dim, lengths, dtype) == left_to_torch


def test_adapters_of_a_high_rank_on_matrices_of_several_tiles():
    changes = nn.ModuleList([LowRank(136, 520, 19), LowRank(520, 136, 2)]).cuda()
    layers = [Adapted(nn.Linear(c.down.size(1), len(c.up)).cuda().requires_grad_(False), c) for c in changes]
    for change in changes:
        nn.init.normal_(change.up)
    found = [weight for weight, _ in working_weights([[one] for one in layers], torch.float32)]
    wanted = [one.weight + one.change.scale * one.change.up @ one.change.down for one in layers]
    grads, factors = [torch.randn(one.shape).cuda() for one in wanted], list(changes.parameters())
    results = ([*(y.detach() for y in side), *torch.autograd.grad(side, factors, grads)] for side in (found, wanted))
    assert max(errors(*results)) < 1e-5


def test_an_adapter_that_is_smaller_than_a_rounding_step_still_counts():
    change = LowRank(64, 64, 32).cuda()
    layer = Adapted(nn.Linear(64, 64).cuda().requires_grad_(False), change)
    before = working_weights([[layer]], torch.bfloat16)[0][0].float()
    nn.init.constant_(change.up, 1e-4), nn.init.constant_(change.down, 1 / 32)
    after = working_weights([[layer]], torch.bfloat16)[0][0].float()
    assert float((after - before).detach().mean()) == pytest.approx(1e-4, rel=0.1)


def test_the_norm_of_wide_rows_with_a_large_mean_and_a_nan():
    norm = nn.LayerNorm(520).cuda()
    x, branch = (torch.randn(6, 520) + 100).cuda().requires_grad_(), torch.randn(6, 520).cuda().requires_grad_()
    plain = x + 0.5 * branch, F.layer_norm(x + 0.5 * branch, [520], norm.weight, norm.bias)
    grads, inputs = [torch.randn(6, 520).cuda() for _ in plain], [x, branch, *norm.parameters()]
    sides = add_and_norm(x, branch, norm, torch.float32, 0.5), plain
    assert max(errors(*([side[1].detach(), *torch.autograd.grad(side, inputs, grads)] for side in sides))) < 1e-4
    spoilt = x.detach().clone()
    spoilt[2, 519] = torch.nan
    assert add_and_norm(spoilt, None, norm, torch.float16)[1].isnan().sum(1).tolist() == [0, 0, 520, 0, 0, 0]


def test_rows_are_rounded_to_few_sizes_with_little_waste():
    rows = range(2000, 40_000)
    assert len(set(map(rounded_rows, rows))) < 130
    assert all(0 <= rounded_rows(count) - count < count / 16 for count in rows)
