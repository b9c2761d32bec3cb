#!/usr/bin/env bash
# Check the project on a real GPU, in under 8 minutes and with no network. See --help.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=python3
[[ -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python
exec "$python" "$root/tools/gpu_check.py" "$@"
