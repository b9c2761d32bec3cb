import numpy as np
import pytest

from icefall_stable.common import keys


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("size", [0, 1, 4, 5, 300])
def test_among_is_numpys_isin_for_few_others_and_for_many(monkeypatch, dtype, size):
    monkeypatch.setattr(keys, "_ENDINGS", 16)
    monkeypatch.setattr(keys, "_KEYS_AT_ONCE", 7)
    generator = np.random.default_rng(size)
    pool = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 400, dtype)
    asked, others = generator.choice(pool, (1000, 3)), np.sort(pool[:size])
    for one in (asked, asked[:, 1:], asked[:, 0], asked[:0]):
        np.testing.assert_array_equal(keys.among(one, others), np.isin(one, others))


def test_parts_of_any_shape_come_in_order():
    assert keys.in_order([np.array([[3, -1], [2, 3]])[:, ::-1], np.array([0])]).tolist() == [-1, 0, 2, 3, 3]
    assert keys.in_order([]).tolist() == []
