#!/usr/bin/env bash
# Builds a manylinux wheel with the kernels in it. Installing it needs no compiler and no toolkit.
#
#   scripts/build_wheel.sh [FOLDER]   leaves it in FOLDER, by default dist
#
# It needs the CUDA 13 toolkit. With Python 3.12 or later as $PYTHON, the wheel serves all of those.
# Its tag names the oldest glibc that it runs on, which follows from this machine's.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
pip install --quiet auditwheel patchelf
pip wheel --no-deps --wheel-dir "$work" -C cmake.define.TILEPIPE_CUDA=ON "$root"
auditwheel repair --wheel-dir "${1:-dist}" "$work"/*.whl
