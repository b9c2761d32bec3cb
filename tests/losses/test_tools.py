import json
import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).resolve().parents[2] / "tools"
SMALL = ["--batch-size", "2", "--batches", "1", "--repeats", "1", "--vocab-size", "20", "--joiner-dim", "16"]


def benchmark(tmp_path, *flags):
    command = [sys.executable, TOOLS / "benchmark_loss.py", *SMALL, "--json", tmp_path / "out.json", *flags]
    subprocess.run(command, check=True)
    return json.loads((tmp_path / "out.json").read_text())["results"]


def test_the_benchmark_reads_shapes_and_measures(tmp_path):
    (tmp_path / "shapes.tsv").write_bytes(b"\xef\xbb\xbfframes\ttokens\r\n30\t7\r\n12\t3\r\n")
    results = benchmark(tmp_path, "--shapes", tmp_path / "shapes.tsv", "--no-peers")
    assert results["floor"]["times_floor"] == 1
    assert results["icefall_stable"]["error"] < 1e-5
    assert sys.platform != "linux" or results["icefall_stable"]["peak_mb"] > 0


@pytest.mark.k2
def test_the_benchmark_runs_k2(k2, tmp_path):
    assert benchmark(tmp_path, "--no-memory")["k2"]["error"] < 1e-2


@pytest.mark.parametrize("script", ["install_k2.sh", "gpu_check.sh"])
def test_scripts_refuse_unknown_flags(script):
    result = subprocess.run([TOOLS / script, "--fast"], capture_output=True, text=True)
    assert result.returncode == 2 and "--help" in result.stderr
