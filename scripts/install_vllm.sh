#!/usr/bin/env bash
# Gives vLLM a virtual environment of its own, since it fixes the version of torch. It takes 9 GB.
#
#   scripts/install_vllm.sh PYTHON FOLDER
set -euo pipefail

python=$1
folder=$2
requirements=$(dirname "$0")/requirements-vllm.txt

cmp --silent "$requirements" "$folder/installed.txt" && exit
"$python" -m pip install --quiet --disable-pip-version-check uv
"$python" -m venv --without-pip "$folder"
"$python" -m uv pip install --quiet --python "$folder/bin/python" -r "$requirements"
cp "$requirements" "$folder/installed.txt"
