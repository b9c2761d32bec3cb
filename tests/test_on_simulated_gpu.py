import subprocess
import sys
from pathlib import Path

import pytest

from tests import simulated_gpu


@pytest.mark.skipif(simulated_gpu.active, reason="this is the simulated device")
def test_the_gpu_tests_pass_on_the_simulated_device():
    """In one process of their own, because torch cannot lose a device again."""
    if reason := simulated_gpu.obstacle():
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.simulated_gpu", "pytest", "tests/gpu", "-q", "-p", "no:cacheprovider"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
