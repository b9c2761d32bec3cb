"""Check the project on a real GPU, in under 8 minutes and with no network, and write one report.

It builds the libraries, runs the kernels' tests (also under compute-sanitizer), trains with injected faults, decodes,
and times the loss and the step. The exit status is 0 if every step passed, 1 if one failed or could not run, and 2 if
the check could not start.

For a machine with no network, fill a folder elsewhere, under the same version of Python, and give it as --wheels:

    pip wheel --no-deps -w wheels lhotse audioread cffi chardet cytoolz docopt intervaltree kaldialign langcodes \\
        anyascii av gflanguages gfmetadata lilcom num2words pycparser rapidfuzz safetensors silero-vad soundfile soxr \\
        transformers tokenizers huggingface_hub httpx2 httpcore2 truststore
    pip download --no-deps --no-build-isolation -d wheels fast_rnnt==1.3
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
# The second by which each phase must end. A phase that ends early leaves its time to the next.
SETUP_ENDS, TESTS_END, BENCHMARKS_END = 90, 300, 470
PASSED = "passed"

PYTEST = ["pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--disable-warnings", "-m", "gpu"]
KERNEL_TESTS = [*PYTEST, "--confcutdir", "tests/losses", "tests/losses"]
# Tests that reach the kernels and are short enough for the sanitizer.
LOSS_KERNELS = "several_tiles or only_the_dense or usable_band or no_alignment or long_lattices or same_band"
LOSS_KERNELS += " or dense_transcripts or each_loss_backwards"
HALF_PRODUCTS = " or half_precision_pr"  # racecheck itself crashes on some of cuBLAS's kernels for 16 bits
MODEL_KERNELS = "every_gradient or takes_the_cpus_steps or fused_training or outputs_and_gradients or several_tiles"
MODEL_KERNELS += " or wide_rows or (a_fastconformer and None)"
SMALL_LOSS = ["--batch-size", "2", "--repeats", "1", "--vocab-size", "20", "--joiner-dim", "16"]
ABOUT_THE_GPU = "import torch; print(torch.cuda.get_device_capability()[0])"
# The steps import the checkout. `pip install .` leaves its libraries elsewhere, and takes its compiler away.
BUILD = """
import pathlib, shutil, sys
from concurrent.futures import ThreadPoolExecutor
from icefall_stable.native import build
from tools.build_native import build_library
levels = [build.CUDA, *build.vector_levels()]
libraries = [(part, level) for level in levels for part in build.parts() if build.sources(part, level)]
for path in (build.library_path(*library) for library in libraries):
    for installed in (pathlib.Path(folder, path.relative_to(build.PACKAGE.parent)) for folder in sys.path):
        if installed.exists() and not path.exists():
            shutil.copy(installed, path)
with ThreadPoolExecutor() as pool:
    list(pool.map(lambda library: build_library(*library), libraries))
"""
INSTALL_MISSING = """
import importlib.metadata, pathlib, subprocess, sys
def is_missing(wheel):
    name, version = wheel.name.split("-")[:2]
    found = [one.version for one in importlib.metadata.distributions(name=name)]
    return not found or (name in ("transformers", "tokenizers", "huggingface_hub") and version not in found)
wheels = list(filter(is_missing, sorted(pathlib.Path(sys.argv[1]).glob("*.whl"))))
print("Missing:", *(wheel.name for wheel in wheels), flush=True)
flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", sys.argv[2]]
sys.exit(subprocess.call([sys.executable, "-m", "pip", "install", *flags, *wheels]) if wheels else 0)
"""


class Step(NamedTuple):
    name: str
    command: Sequence[str | Path]
    lines: int = 3  # how much of the output's end the report shows when the step passes
    obstacle: str = ""  # why it cannot run


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0.0
    output: str = ""


class Check:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.python = args, scratch, args.python
        self.on_gpu = [self.python, *(["-m", "tests.simulated_gpu"] if args.rehearse else [])]
        self.as_module = self.on_gpu if args.rehearse else [self.python, "-m"]
        paths = [ROOT, scratch / "site", ROOT / "build/peers", os.environ.get("PYTHONPATH")]
        self.environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        self.environment["PYTHONUNBUFFERED"] = "1"
        self.start = time.monotonic()
        self.results: list[Result] = []
        self.running: set[int] = set()

    def setup_steps(self) -> list[Step]:
        steps = [Step("build", [self.python, "-c", BUILD])]
        if self.args.wheels:
            steps.append(Step("wheels", [self.python, "-c", INSTALL_MISSING, self.args.wheels, self.scratch / "site"]))
        return steps

    def test_steps(self, precision: str) -> list[Step]:
        faulty_run = [*self.as_module, "tests.support.faulty_run", self.scratch / "run", "cuda", precision]
        steps = [
            Step("doctor", [*self.as_module, "icefall_stable", "doctor"], lines=40),
            Step("training", faulty_run, lines=9),
            Step("kernel-tests", [*self.as_module, *KERNEL_TESTS]),
            *(  # side by side, so that a new file of tests adds no time to the others
                Step(path.stem.removeprefix("test_").replace("_", "-") + "-tests", [*self.as_module, *PYTEST, path])
                for path in sorted(ROOT.glob("tests/gpu/test_*.py"))
            ),
        ]
        if self.args.wheels and (source := next(self.args.wheels.glob("fast?rnnt-*.tar.gz"), None)):
            flags = ["--source", source, "--out-dir", self.scratch / "site"]
            steps.insert(0, Step("build-fast_rnnt", [self.python, "tools/build_fast_rnnt.py", *flags], lines=1))
        return steps if self.args.rehearse else self._sanitizer_steps() + steps

    def _sanitizer_steps(self) -> list[Step]:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
        sanitizer = shutil.which("compute-sanitizer") or shutil.which(f"{toolkit}/bin/compute-sanitizer") or ""
        # Without torch's caching allocator, each tensor is an allocation of its own, whose ends the sanitizer knows.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", sanitizer, "--error-exitcode", "1"]
        command += ["--kernel-name", "kns=icefall", "--report-api-errors", "no"]
        obstacle = "" if sanitizer else "compute-sanitizer, which comes with the CUDA toolkit, was not found"
        steps = []
        for tool in ("memcheck", "racecheck", "synccheck"):
            of_losses = [*KERNEL_TESTS, "-k", LOSS_KERNELS + HALF_PRODUCTS * (tool != "racecheck")]
            for name, tests in (("losses", of_losses), ("models", [*PYTEST, "tests/gpu", "-k", MODEL_KERNELS])):
                steps.append(Step(f"{tool}-{name}", [*command, "--tool", tool, *self.as_module, *tests], 3, obstacle))
        return steps

    def benchmark_steps(self, precision: str) -> list[Step]:
        loss = [*self.on_gpu, "benchmarks/loss.py", "--device", "cuda", "--torch-backend"]
        own = [*self.on_gpu, "benchmarks/self_pruned_loss.py", "--device", "cuda", "--precision", precision]
        step = [self.python, "benchmarks/train.py", "--precision", precision]
        launches = [*self.on_gpu, "benchmarks/launches.py", "--precision", precision]
        larger = [] if self.args.rehearse else [[*loss, "--vocab-size", "5000", "--batches", "1"]]
        if self.args.rehearse:  # the step's benchmark starts processes, which would not have the simulated GPU
            loss += [*SMALL_LOSS, "--batches", "1"]
            own += [*SMALL_LOSS, "--frames", "12", "--tokens", "7"]
            launches += ["--model-size", "tiny", "--steps", "1"]
            step += ["--model-size", "tiny", "--seconds", "0"]
        else:
            step += ["--device", "cuda", "--seconds", "2"]
        return [
            Step(f"loss-{precision}", [*loss, "--precision", precision], lines=12),
            Step("self-pruned-and-tdt-loss", own, lines=7),
            *(Step(f"loss-{precision}-5000-tokens", [*large, "--precision", precision], lines=12) for large in larger),
            Step("step", step, lines=12),
            Step("launches", launches, lines=50),
            Step("loss-fp32", loss, lines=12),
        ]

    def run_phase(self, steps: list[Step], end: float, jobs: int) -> None:
        deadline = None if self.args.rehearse else self.start + end
        with ThreadPoolExecutor(jobs) as pool:
            try:
                self.results += pool.map(lambda step: self._run(step, deadline), steps)
            finally:  # on Ctrl-C, which the steps' own sessions do not hear
                pool.shutdown(wait=False, cancel_futures=True)
                for group in list(self.running):
                    _kill(group)
        self._write_report()

    def _run(self, step: Step, deadline: float | None) -> Result:
        start, log = time.monotonic(), self.args.out_dir / f"{step.name}.log"
        if obstacle := step.obstacle or (
            "the steps before it used up the time" if deadline and start > deadline else ""
        ):
            result = Result(step.name, f"NOT RUN: {obstacle}")
        else:
            verdict = self._execute(step.command, log, deadline and deadline - start)
            lines = log.read_text("utf-8", "replace").rstrip().splitlines()
            output = "\n".join(lines[-(step.lines if verdict == PASSED else 60) :])
            result = Result(step.name, verdict, time.monotonic() - start, output)
        print(f"{result.name}: {result.verdict}, {result.seconds:.0f} s", flush=True)
        return result

    def _execute(self, command: Sequence[str | Path], log: Path, seconds: float | None) -> str:
        with log.open("wb") as file:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.environment, stdout=file, stderr=file, start_new_session=True
            )
        self.running.add(process.pid)
        try:
            return PASSED if process.wait(seconds) == 0 else f"FAILED with status {process.returncode}"
        except subprocess.TimeoutExpired:
            _kill(process.pid)
            process.wait()
            return "FAILED: it ran out of time"
        finally:
            self.running.discard(process.pid)

    def _write_report(self) -> None:
        """After each phase, so that a check that is cut short leaves what it has found."""
        title = "Rehearsal on a simulated GPU. Its times say nothing about a real one." if self.args.rehearse else ""
        lines = ["# GPU check", "", *([title, ""] if title else []), "| Step | Result | Seconds |", "|---|---|---|"]
        lines += [f"| {result.name} | {result.verdict} | {result.seconds:.0f} |" for result in self.results]
        lines += [f"| All | | {time.monotonic() - self.start:.0f} |"]
        for result in self.results:
            lines += ["", f"## {result.name}", "", "```", result.output, "```"] if result.output else []
        (self.args.out_dir / "report.md").write_text("\n".join(lines) + "\n", "utf-8")


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tools/gpu_check.sh", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default=sys.executable, help="one with a CUDA build of torch")
    parser.add_argument("--out-dir", type=Path, default=ROOT / "build/gpu-check", help="for report.md and the logs")
    parser.add_argument("--wheels", type=Path, help="a folder with wheels of missing packages, and fast_rnnt's source")
    parser.add_argument("--jobs", type=int, default=8, help="tests that share the GPU; 1 if it is in exclusive mode")
    parser.add_argument("--rehearse", action="store_true", help="use the simulated GPU and small sizes, with no limit")
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args, unknown = parser.parse_known_args()
    if unknown or args.jobs < 1:
        parser.error(f"cannot use {' '.join(unknown) or '--jobs below 1'}. See tools/gpu_check.sh --help.")
    if args.wheels and not args.wheels.is_dir():
        parser.error(f"--wheels {args.wheels} is not a folder.")
    if not (python := shutil.which(args.python)):
        parser.error(f"--python {args.python} was not found.")
    args.python, args.out_dir = str(Path(python).absolute()), args.out_dir.absolute()
    args.wheels = args.wheels and args.wheels.absolute()
    try:
        args.out_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make --out-dir {args.out_dir}: {error.strerror}.")
    return args


def main() -> int:
    parser = make_parser()
    args = parse_arguments(parser)
    with tempfile.TemporaryDirectory() as scratch:
        check = Check(args, Path(scratch))
        probe = [args.python, "-c", "print(9)" if args.rehearse else ABOUT_THE_GPU]
        found = subprocess.run(probe, capture_output=True, text=True)
        if found.returncode:
            reason = "".join(found.stderr.strip().splitlines()[-1:])
            parser.error(f"{args.python} needs a CUDA build of torch and a GPU ({reason}). Name another with --python.")
        precision = "bf16" if int(found.stdout.split()[-1]) >= 8 else "fp16"
        check.run_phase(check.setup_steps(), SETUP_ENDS, args.jobs)
        check.run_phase(check.test_steps(precision), TESTS_END, args.jobs)
        check.run_phase(check.benchmark_steps(precision), BENCHMARKS_END, jobs=1)
    print(f"The report is {args.out_dir / 'report.md'}")
    return int(any(result.verdict != PASSED for result in check.results))


if __name__ == "__main__":
    sys.exit(main())
