"""Tests of the GPU path. They run on a real GPU if there is one, and else through test_on_simulated_gpu.py."""

import pytest
import torch

from tests import simulated_gpu


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    here = [item for item in items if "tests/gpu/" in item.path.as_posix()]
    for item in here:
        item.add_marker(pytest.mark.gpu)
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=here)
        items[:] = [item for item in items if item not in here]


@pytest.fixture
def simulated():
    """The simulated device's properties, for tests of the device itself and tests that need another kind of GPU."""
    if not simulated_gpu.active:
        pytest.skip("needs the simulated GPU")
    from tests.simulated_gpu.runtime import properties

    return properties


@pytest.fixture
def poisoned(monkeypatch):
    """New tensors are full of NaN, so that one which is read before it is written shows."""

    def poisoning(make):
        return lambda *args, **options: x.fill_(torch.nan) if (x := make(*args, **options)).is_floating_point() else x

    for owner, name in ((torch, "empty_like"), (torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))
