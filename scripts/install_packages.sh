#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing for the given groups: build, test, lint.
set -euo pipefail

missing=()

need_command() { command -v "$1" >/dev/null || missing+=("$2"); }
need_header() {
  local folders path
  IFS=: read -ra folders <<<"/usr:/usr/local:${CMAKE_PREFIX_PATH:-}"
  for path in "${folders[@]}"; do
    if [[ -e $path/include/$1 ]]; then return; fi
  done
  missing+=("$2")
}
need_python() { python3 -c "$1" 2>/dev/null || missing+=("$2"); }

find_missing_for_build() {
  need_command "${CXX:-g++}" g++
  need_command cmake cmake
  need_command ninja ninja-build
  need_header eigen3/Eigen/Core libeigen3-dev
  need_header fmt/format.h libfmt-dev
  need_header nlohmann/json.hpp nlohmann-json3-dev
  need_header CLI/CLI.hpp libcli11-dev
}

find_missing_for_test() {
  need_header gtest/gtest.h libgtest-dev
  need_header gmock/gmock.h libgmock-dev
  need_python 'import ensurepip' python3-venv
  need_python 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' python3-dev
}

find_missing_for_lint() {
  need_command git git
  need_command clang-format clang-format
}

for group in "$@"; do "find_missing_for_$group"; done
if ((${#missing[@]} == 0)); then exit 0; fi

as_root=()
if ((EUID != 0)); then as_root=(sudo); fi
for tool in apt-get "${as_root[@]}"; do
  if ! command -v "$tool" >/dev/null; then
    echo "There is no $tool. Install these Debian packages or their equivalents: ${missing[*]}" >&2
    exit 1
  fi
done
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -qq --no-install-recommends "${missing[@]}"
