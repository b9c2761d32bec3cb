#!/usr/bin/env bash
# Install k2, whose binaries are tied to one torch version.
set -euo pipefail

usage() {
    cat <<'TEXT'
Usage: tools/install_k2.sh [--python PYTHON] [--wheel-page URL]
           Install k2's official wheel for the torch that PYTHON has (default: .venv/bin/python, else python3).
           URL is a mirror of k2's list of wheels, https://k2-fsa.github.io/k2/cpu.html or cuda.html.
       tools/install_k2.sh --second-env [DIR] [--python PYTHON]
           Build a separate environment in DIR (default: .venv-k2) from PyPI alone: torch 1.13.1, k2 1.23.4, this
           project and pytest. It needs x86-64 Linux, Python 3.10 or 3.11, and 4 GB. A finished one is reused.
TEXT
}

fail() {
    echo "error: $*" >&2
    exit 2
}

install_official_wheel() {
    local build torch_version flavour page version
    build=$("$python" -c 'import torch; print(torch.__version__.split("+")[0], torch.version.cuda or "")' 2>/dev/null) ||
        fail "$python cannot import torch. Install torch first, or name another Python with --python."
    read -r torch_version flavour <<<"$build"
    if [[ -n $flavour ]]; then flavour=cuda$flavour page=cuda; else flavour=cpu page=cpu; fi
    page=${wheel_page:-https://k2-fsa.github.io/k2/$page.html}
    # pip cannot match on the part of a version after "+", so pick the newest matching wheel from the page.
    version=$("$python" - "$page" "$flavour.torch$torch_version" <<'PYTHON'
import re, sys, urllib.parse, urllib.request

page, build = sys.argv[1:]
try:
    listing = urllib.parse.unquote(urllib.request.urlopen(page, timeout=30).read().decode())
except (OSError, ValueError) as error:
    sys.exit(f"error: cannot read {page} ({error}). Check the network, or use --second-env.")
tag = "cp{}{}".format(*sys.version_info)
versions = re.findall(rf"k2-([\d.]+\.dev(\d+)\+{re.escape(build)})-{tag}-", listing)
if not versions:
    sys.exit(f"error: {page} has no wheel for {build} and {tag}. Change torch's version, or use --second-env.")
print(max(versions, key=lambda version: version[1])[0])
PYTHON
    ) || exit 2
    "$python" -m pip install --no-deps --find-links "$page" "k2==$version"
    "$python" -m pip install graphviz
    "$python" -c 'import k2; print("k2 works:", k2.__file__)'
}

build_second_env() {
    local version stamp wheels
    version=$("$python" -c 'import sys; print("{}.{}".format(*sys.version_info))') || fail "cannot run $python."
    [[ $version == 3.1[01] && $(uname -sm) == "Linux x86_64" ]] ||
        fail "k2 1.23.4 needs x86-64 Linux and Python 3.10 or 3.11, not $version. Name another with --python."
    stamp=$({ cat "$root/pyproject.toml" "$root/tools/install_k2.sh" && echo "$root"; } | cksum)
    if [[ $(cat "$env_dir/.complete" 2>/dev/null) != "$stamp" ]]; then
        [[ -x $env_dir/bin/pip ]] || "$python" -m venv "$env_dir"
        wheels=$env_dir/wheels
        # k2's wheels on PyPI are mis-tagged: pip reads "py3.11" as the tags "py3" and "11", and a plain install would
        # pick another Python's. So ask for the tag "11" (or "10") alone.
        "$env_dir/bin/pip" download --quiet --no-deps --only-binary=:all: --implementation 1 \
            --python-version "${version: -1}" --abi none --platform any --ignore-requires-python \
            --dest "$wheels" k2==1.23.4
        "$env_dir/bin/pip" install --quiet torch==1.13.1 'numpy<2' six lhotse==1.32.1 hypothesis pytest \
            "$wheels/k2-1.23.4-py$version-none-any.whl" --editable "$root"
        rm -r "$wheels"
        echo "$stamp" >"$env_dir/.complete"
    fi
    "$env_dir/bin/python" -c 'import k2; print("k2 works:", k2.__file__)'
}

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=
env_dir=
wheel_page=
while (($#)); do
    case $1 in
    --python | --wheel-page)
        [[ -n ${2:-} ]] || fail "$1 needs a value."
        if [[ $1 == --python ]]; then python=$2; else wheel_page=$2; fi
        shift
        ;;
    --second-env)
        env_dir=$root/.venv-k2
        if [[ ${2:--} != -* ]]; then
            env_dir=$2
            shift
        fi
        ;;
    -h | --help) usage && exit ;;
    *) fail "unknown argument $1. See tools/install_k2.sh --help." ;;
    esac
    shift
done
if [[ -z $python ]]; then
    if [[ -x $root/.venv/bin/python ]]; then python=$root/.venv/bin/python; else python=python3; fi
fi

if [[ -n $env_dir ]]; then build_second_env; else install_official_wheel; fi
