#!/usr/bin/env bash
# Check the CUDA back end on a real GPU. It uses no network, and every step has a time limit; they add up to 10 minutes.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2

usage() {
    cat <<'TEXT'
Usage: tools/gpu_check.sh [--python PYTHON] [--out-dir DIR]

Builds the libraries, runs the GPU tests (also under compute-sanitizer), the loss benchmark, and short training runs in
fp16 and bf16. It needs nvcc, a CUDA build of torch and pytest; training also needs the project's other
dependencies. Logs go to DIR (default: build/gpu-check). To compare with fast_rnnt, run tools/build_fast_rnnt.py first.
Exit status: 0 if every step passed, 1 if one failed or could not run, 2 if the check could not start.
TEXT
}

fail() {
    echo "error: $*" >&2
    exit 2
}

python=python3
[[ -x .venv/bin/python ]] && python=.venv/bin/python
out_dir=build/gpu-check
while (($#)); do
    case $1 in
    -h | --help) usage && exit ;;
    --python | --out-dir)
        (($# > 1)) || fail "$1 needs a value. See tools/gpu_check.sh --help."
        value=$2
        [[ $value == /* || ($1 == --python && $value != */*) ]] || value=$OLDPWD/$value
        if [[ $1 == --python ]]; then python=$value; else out_dir=$value; fi
        shift
        ;;
    *) fail "unknown argument $1. See tools/gpu_check.sh --help." ;;
    esac
    shift
done

"$python" -c 'import pytest, torch; print("torch", torch.__version__, "on", torch.cuda.get_device_name())' 2>/dev/null ||
    fail "$python needs pytest, a CUDA build of torch, and a GPU. Name another Python with --python."
mkdir -p "$out_dir" || exit 2
scratch=$(mktemp -d) || exit 2
trap 'rm -rf "$scratch"' EXIT
export PYTHONPATH=$PWD:$PWD/build/peers${PYTHONPATH:+:$PYTHONPATH}
status=0

# step NAME SECONDS COMMAND...
step() {
    local name=$1 limit=$2 start=$SECONDS verdict=passed
    shift 2
    timeout --kill-after 2 "$limit" "$@" >"$out_dir/$name.log" 2>&1 || {
        verdict="FAILED with status $? (124 means its $limit s ran out)" status=1
        tail -n 30 "$out_dir/$name.log"
    }
    echo "$name: $verdict, $((SECONDS - start)) s"
}

not_run() {
    echo "$1: NOT RUN, because $2"
    status=1
}

step build 90 "$python" -c '
from concurrent.futures import ThreadPoolExecutor
from icefall_stable.native import build
jobs = [("losses", build.CUDA), *((part, level) for part in build.parts() for level in build.vector_levels())]
with ThreadPoolExecutor() as pool:
    list(pool.map(lambda job: build.build_library(*job), jobs))'

pytest=("$python" -m pytest -q -p no:cacheprovider --confcutdir tests/losses -m gpu tests/losses)
step tests 100 "${pytest[@]}"

sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
for tool in memcheck racecheck synccheck; do
    if [[ -n $sanitizer ]]; then
        # Without torch's caching allocator, each tensor is an allocation of its own, whose ends the sanitizer knows.
        step "$tool" 65 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$sanitizer" --tool "$tool" --error-exitcode 1 \
            --target-processes all --kernel-name kns=icefall "${pytest[@]}" \
            -k 'several_tiles or only_the_dense or usable_band or no_alignment or empty_tensors or long_lattices'
    else
        not_run "$tool" "compute-sanitizer was not found"
    fi
done

step benchmark 50 "$python" benchmarks/loss.py --device cuda --json "$out_dir/benchmark.json"
cat "$out_dir/benchmark.log"

if "$python" -c 'import lhotse, rich, sentencepiece, tensorboard' 2>/dev/null; then
    step corpus 25 "$python" -c '
import pathlib, sys
from tests.data.corpus import make_prepared
make_prepared(pathlib.Path(sys.argv[1]), num_train=96)' "$scratch/data"
    for precision in fp16 bf16; do
        step "train-$precision" 60 "$python" -m icefall_stable train --data-dir "$scratch/data" \
            --exp-dir "$scratch/$precision" --device cuda --loss-backend native --precision "$precision" \
            --model-size tiny --max-duration 20 --num-workers 0 --warm-step 20 --ctc-loss-scale 0.2 --max-steps 60
    done
else
    not_run training "the project's dependencies are not installed"
fi

echo "Logs are in $out_dir"
exit $status
