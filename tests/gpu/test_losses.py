"""What the losses ask of a GPU. tests/losses checks their results there."""

import pytest
import torch

from benchmarks.support.launch_count import EXACT, counting
from icefall_stable import losses
from tests.losses import duration_oracle
from tests.losses.oracle import assert_close, make_problem


def count(loss, integers_on="cpu", dtype=torch.float32):
    """The counts of `loss(inputs, symbols, boundary)` and its backward pass."""
    p = make_problem([(4, 9), (2, 5)], vocab_size=12)
    inputs = [x.cuda().requires_grad_() for x in (*[p.am.to(dtype), p.lm.to(dtype)] * 2, p.weight, p.bias)]
    symbols, boundary = p.symbols.to(integers_on), p.boundary.to(integers_on)
    assert losses.backend_name("cuda") == "native"
    with counting() as counts:
        loss(inputs, symbols, boundary).sum().backward()
    return counts


def both_losses(**settings):
    def loss(inputs, symbols, boundary):
        result = losses.transducer_losses(*inputs, symbols, boundary, **settings)
        return result.simple + result.pruned

    return loss


def ctc(inputs, symbols, boundary):
    return losses.ctc_loss(inputs[0].transpose(0, 1), symbols, [9, 5], [4, 2])


def self_pruned(**settings):
    return lambda inputs, *integers: losses.self_pruned_loss(*inputs[2:], *integers, 0, **settings)


def with_durations(**settings):
    def loss(inputs, *integers):
        layer = (torch.cat([x, x[:3]]) for x in inputs[4:])
        return losses.self_pruned_loss(*inputs[2:4], *layer, *integers, 0, durations=range(3), **settings)

    return loss


def tdt(inputs, symbols, boundary):
    logits = inputs[0][:, :, None] + inputs[1][:, None]
    return losses.tdt_loss(logits, logits[..., :3], symbols, boundary[:, 3], boundary[:, 2], 0, range(3))


@pytest.mark.parametrize(("integers_on", "waits"), [("cpu", 0), ("cuda", 1)])
@pytest.mark.parametrize(
    "loss",
    [
        both_losses(),
        both_losses(bounds="search", rnnt_type="constrained", am_only_scale=0.1, delay_penalty=0.1),
        *(ctc, self_pruned(), with_durations(), tdt),
    ],
    ids=["defaults", "options", "ctc", "self-pruned", "durations", "tdt"],
)
def test_a_loss_waits_only_to_fetch_integers(loss, integers_on, waits):
    counts = count(loss, integers_on)
    assert counts.waits.total() == waits, counts.waits


@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 18), (torch.float32, 36)], ids=["whole step", "general"])
def test_a_step_has_few_launches_and_only_half_precision_products(dtype, most):
    """Each call of the CUDA library counts as one."""
    counts = count(both_losses(product_dtype=torch.float16), dtype=dtype)
    assert counts.total_launches <= most and not counts.waits, counts.launches
    assert {kind for _, kind in counts.flops} == {"float16", EXACT}  # the simple loss's, which its own tests count


def test_the_self_pruned_loss_has_few_launches_and_only_half_precision_products():
    counts = count(with_durations(product_dtype=torch.float16))
    assert counts.total_launches <= 100, counts.launches
    assert {kind for _, kind in counts.flops} == {"float16"}


@pytest.mark.parametrize("durations", [None, duration_oracle.PARAKEET])
def test_the_self_pruned_loss_is_the_cpus(durations):
    p = duration_oracle.make_problem([(7, 12), (4, 9)], durations, vocab_size=19, blank=18).cast(torch.float64)
    on_gpu = p.replace(**{name: getattr(p, name).cuda() for name in ("am", "lm", "weight", "bias")})
    found, expected = (duration_oracle.self_pruned(losses, x, 3) for x in (on_gpu, p))
    assert_close([x.cpu() for x in found], expected, 1e-10)
