import numpy as np
import pytest
import torch

from icefall_stable.features.fbank import compute_fbank, count_frames, lhotse_fbank


@pytest.mark.parametrize("length", [0, 1, 79, 80, 239, 399, 400, 401, 559, 560, 40_879, 40_880, 41_040, 100_003])
@pytest.mark.parametrize(("level", "offset"), [(0.3, 0), (1e-4, 0), (0.01, 0.5), (0, 0)])
def test_features_are_lhotses_at_any_length_and_level(length, level, offset):
    samples = (level * np.random.default_rng(length).standard_normal(length) + offset).astype(np.float32)
    features = compute_fbank(samples)
    assert features.shape == (count_frames(length), 80)
    torch.testing.assert_close(features, lhotse_fbank(samples), atol=5e-4, rtol=0)


def test_features_of_real_speech_are_lhotses(an4_test):
    for row in an4_test[:20]:
        torch.testing.assert_close(compute_fbank(row["samples"]), lhotse_fbank(row["samples"]), atol=5e-4, rtol=0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_sample_that_is_not_finite_spoils_its_own_frames_and_no_others(value):
    samples = np.full(100_000, 0.1, np.float32)
    samples[1000] = value
    assert (~compute_fbank(samples).isfinite()).any(dim=1).nonzero().flatten().tolist() == [5, 6, 7]
