import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

from tests.losses.conftest import NATIVE
from tests.losses.oracle import assert_close, scramble_strides, with_gradients


def make_batch(frames, tokens, vocab_size=5, blank=0, seed=0):
    """Logits (T, B, V), padded targets and both lengths."""
    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(max(frames), len(frames), vocab_size, generator=generator)
    targets = (blank + torch.randint(1, vocab_size, (len(frames), max(tokens)), generator=generator)) % vocab_size
    return logits, targets, torch.tensor(frames), torch.tensor(tokens)


def through_softmax(function, logits, *args, **kwargs):
    return with_gradients(lambda x: function(x[0].log_softmax(2), *args, **kwargs), [logits])


def flatten(targets, lengths):
    return torch.cat([row[:length] for row, length in zip(targets, lengths, strict=True)])


def test_equals_the_sum_over_enumerated_alignments_without_a_softmax(api):
    scores = torch.randn(5, 1, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def enumerated(inputs):
        paths = [
            p
            for p in itertools.product(range(3), repeat=5)
            if [k for k, _ in itertools.groupby(p) if k != 1] == [2, 2, 0]
        ]
        return -torch.stack([inputs[0][range(5), 0, list(path)].sum() for path in paths]).logsumexp(0)

    def ours(inputs):
        return api.ctc_loss(*inputs, torch.tensor([[2, 2, 0]]), [5], [3], blank=1, reduction="sum")

    assert_close(with_gradients(ours, [scores]), with_gradients(enumerated, [scores]), 1e-12)
    assert torch.autograd.gradcheck(lambda x: ours([x]), [scores.requires_grad_()], fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("seed", range(16))
def test_agrees_with_torch(api, seed):
    rng = random.Random(seed)
    B, V = rng.randint(1, 4), rng.randint(2, 9)
    blank, dtype = rng.randrange(V), rng.choice([torch.float32, torch.float64])
    sizes = [rng.randint(1, 40) for _ in range(B)], [rng.randint(0, 18) for _ in range(B)]
    logits, targets, frames, tokens = make_batch(*sizes, V, blank, seed)
    logits = logits * rng.choice([1, 1, 10])
    settings = {"blank": blank, "reduction": rng.choice(["none", "mean", "sum"]), "zero_infinity": True}
    expected = through_softmax(F.ctc_loss, logits.double(), flatten(targets, tokens), frames, tokens, **settings)
    targets = (
        flatten(targets, tokens) if seed % 2 else targets.masked_fill(torch.arange(max(tokens)) >= tokens[:, None], -1)
    )
    lengths = (frames.int(), tokens) if seed % 3 else (tuple(frames.tolist()), tokens.tolist())

    def ours(log_probs, *args, **kwargs):
        return api.ctc_loss(scramble_strides(log_probs, rng), *args, **kwargs)

    found = through_softmax(ours, logits.to(dtype), scramble_strides(targets, rng), *lengths, **settings)
    assert_close(found, expected, 2e-5 if dtype == torch.float32 else 1e-11)


def test_the_batch_that_broke_torch(api):
    frames = [984, 956, 943, 924, 921, 904, 901, 897, 864, 824, 717, 710, 695, 666, 578, 552]
    tokens = [96, 78, 85, 140, 107, 88, 126, 95, 70, 52, 86, 38, 88, 69, 60, 38]
    logits, targets, *lengths = make_batch(frames, tokens, vocab_size=42, blank=41)
    arguments = (flatten(targets, tokens), *lengths, 41, "none")
    found = through_softmax(api.ctc_loss, logits, *arguments)
    assert_close(found, through_softmax(F.ctc_loss, logits.double(), *arguments))
    assert (found[1][552:, -1] == 0).all()


@pytest.mark.parametrize("api", NATIVE, indirect=True)
def test_more_than_1024_states(api):
    logits, *rest = make_batch([700], [520], vocab_size=30)
    expected = through_softmax(F.ctc_loss, logits.double(), *rest, reduction="sum")
    assert_close(through_softmax(api.ctc_loss, logits, *rest, reduction="sum"), expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_padding_is_ignored(api, value):
    scores, *rest = make_batch([9, 5], [3, 2])
    odd = scores.clone()
    odd[5:, 1] = value
    found, clean = (with_gradients(lambda x: api.ctc_loss(*x, *rest, reduction="none"), [y]) for y in (odd, scores))
    assert_close(found, clean, 1e-6)
    assert (found[1][5:, 1] == 0).all()


def test_nan_stays_in_its_utterance(api):
    scores, _, *lengths = make_batch([9, 5], [3, 2])
    odd = scores.clone()
    odd[2, 1, 4] = math.nan  # at a token that the transcript does not use

    def loss(inputs):
        return api.ctc_loss(*inputs, torch.tensor([1, 2, 3, 1, 2]), *lengths, reduction="none", zero_infinity=True)

    found, clean = (with_gradients(loss, [x], [1.0, 0.0]) for x in (odd, scores))
    assert found[0][1].isnan()
    assert_close([found[0][0], found[1]], [clean[0][0], clean[1]], 1e-6)
    assert with_gradients(loss, [odd])[1][:, 1].isnan().any()


def test_no_alignment_is_infinite_with_no_gradient(api):
    scores = make_batch([3] * 5, [0])[0]
    arguments = (torch.tensor([[1, 1]] * 5), [3, 2, 0, 0, 3], [2, 2, 1, 0, 0])
    loss, gradient = with_gradients(lambda x: api.ctc_loss(*x, *arguments, reduction="none"), [scores])
    assert loss.isposinf().tolist() == [False, True, True, True, False]
    assert (gradient[:, 1:4] == 0).all() and gradient.isfinite().all()
    assert_close([loss[4]], [-scores[:, 4, 0].sum()])
    assert api.ctc_loss(scores[:0], arguments[0], [0] * 5, [1] * 5, reduction="none").isposinf().all()
    assert api.ctc_loss(scores[:, :0], arguments[0][:0], [], [], reduction="sum") == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_a_single_utterance(api, dtype):
    scores, targets, *_ = make_batch([60], [7])
    log_probs = scores[:, 0].log_softmax(1).to(dtype)
    found = api.ctc_loss(log_probs, targets[0], torch.tensor(60), torch.tensor(7), reduction="none")
    assert found.dtype == torch.float32
    assert_close([found], [F.ctc_loss(log_probs[:, None].double(), targets, [60], [7], reduction="sum")], 1e-6)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("log_probs", torch.zeros(4)),
        ("targets", torch.tensor([[1, 5], [1, 1]])),
        ("targets", torch.tensor([[1, 0], [1, 1]])),
        ("targets", torch.tensor([1, 2])),
        ("input_lengths", [4, 5]),
        ("input_lengths", [4]),
        ("target_lengths", [3, 1]),
        ("target_lengths", [-1, 1]),
        ("target_lengths", [1.5, 1]),
        ("blank", 5),
        ("reduction", "all"),
    ],
)
def test_mistakes_name_the_argument(api, argument, value):
    good = {"log_probs": torch.zeros(4, 2, 5), "targets": torch.tensor([[1, 2], [3, 4]])}
    with pytest.raises(ValueError, match=f"^{argument}"):
        api.ctc_loss(**{**good, "input_lengths": [4, 3], "target_lengths": [2, 1], argument: value})
