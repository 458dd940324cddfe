#!/usr/bin/env bash
# Installs tilepipe as a user would, outside the checkout, and runs the examples each time.
#
#   scripts/check_install.sh [--share-torch | --offline] [--vllm] [--keep FOLDER] [WAY...]
#
#   wheel          the manylinux wheel that the sdist builds, in a fresh virtual environment
#   git            `pip install git+file://...` of the last commit, in another
#   cmake          the sdist's CMake package, used by examples/ as a project of its own
#   --share-torch  takes torch from $PYTHON rather than downloading it
#   --offline      downloads nothing: $PYTHON also has nanobind, scikit-build-core and build, and
#                  the header libraries are installed. The wheel is then not audited
#   --vllm         also answers a request through the plugin; $PYTHON is build/vllm/bin/python, from
#                  `make test-vllm`
#   --keep FOLDER  works there and leaves the results, the wheel in FOLDER/dist among them
#
# By default it checks all three ways, with python3 as $PYTHON. Each compiles the library and passes
# $CMAKE_ARGS to CMake. With CMAKE_CXX_COMPILER_LAUNCHER=ccache, and the same for CUDA, in the
# environment, only the first takes long.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
share_torch=false
offline=false
vllm=false
work=
ways=()
while (($#)); do
  case $1 in
    --share-torch) share_torch=true ;;
    --offline) share_torch=true offline=true ;;
    --vllm) share_torch=true vllm=true ;;
    --keep) work=${2:?--keep needs a folder} && shift ;;
    wheel | git | cmake) ways+=("$1") ;;
    *) sed -n '2,/^set /s/^# \?//p' "$0" >&2 && exit 2 ;;
  esac
  shift
done
((${#ways[@]})) || ways=(wheel git cmake)

fail() { echo "check_install: $*" >&2 && exit 1; }
step() { printf '\n== %s\n' "$*"; }

python=$("$python" -c 'import sys; print(sys.executable)')
if [[ -z $work ]]; then
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
elif [[ -d $work && -n $(ls -A "$work") ]]; then
  fail "$work is not empty"
fi
mkdir -p "$work/tmp"
cd "$work"
work=$PWD

# Nothing of the checkout or of the user's tuning may be found by accident.
unset PYTHONPATH
export TILEPIPE_CACHE_DIR=$work/tuning PIP_DISABLE_PIP_VERSION_CHECK=1
# With one compiler, and build/ inside each copy of the source, ccache sees the same commands.
export TMPDIR=$work/tmp SKBUILD_BUILD_DIR=build CCACHE_BASEDIR=$work CXX=${CXX:-c++}
pip_flags=(--quiet --no-compile)
build_flags=()
if $offline; then
  pip_flags+=(--no-index --no-build-isolation)
  build_flags+=(--no-isolation)
fi

make_environment() {
  local inner outer
  "$python" -m venv "$1"
  if $share_torch; then
    outer=$("$python" -c 'from importlib.util import find_spec; print(find_spec("torch").origin)') ||
      fail "$python has no torch to share"
    inner=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "${outer%/torch/*}" >"$inner/shared_torch.pth"
  fi
}

# Only the C and C++ run-time libraries may be needed: not the build machine's fmt, torch or CUDA.
check_links() {
  local needed
  needed=$(readelf --dynamic "$@" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p')
  if grep -Ev '^(ld-linux|lib(tilepipe|c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so)' <<<"$needed"; then
    fail "the installed files need the libraries above"
  fi
}

run_main_job() {
  local package
  package=$("$1/bin/python" -c 'from importlib.util import find_spec as f; print(f("tilepipe").origin)')
  package=${package%/*}
  [[ $package == "$work/$1"/* ]] || fail "tilepipe is imported from $package"
  [[ -f $package/py.typed && -f $package/_core.pyi ]] || fail "the type information is missing"
  check_links "$package"/*.so "$package/bin/tilepipe"
  "$1/bin/python" "$root/examples/mlp.py"
  "$1/bin/python" "$root/examples/layer.py"
  "$1/bin/tilepipe" run --model smollm2-135m --tokens 16
  "$1/bin/tilepipe-node" "$1/node.json" --devices cpu,cpu --small --tokens 1
  if $vllm; then
    "$1/bin/python" -m pytest -q -p no:logging -p no:cacheprovider --timeout=600 \
      "$root/tests/engine" -k request_is_answered
  fi
}

build_sdist() {
  [[ -d sdist ]] && return
  local builder=$python
  if ! $offline; then
    "$python" -m venv builder
    builder=$work/builder/bin/python
    "$builder" -m pip install --quiet build
  fi
  "$builder" -m build --sdist --outdir dist "${build_flags[@]}" "$root" >sdist.log 2>&1 ||
    fail "$(cat sdist.log)"
  mkdir sdist
  tar --extract --file dist/*.tar.gz --directory sdist --strip-components 1
}

check_wheel() {
  build_sdist
  make_environment from-wheel
  if $offline; then
    from-wheel/bin/python -m pip wheel "${pip_flags[@]:2}" --no-deps --wheel-dir dist ./sdist
  else
    PYTHON=$python sdist/scripts/build_wheel.sh "$work/dist"
  fi
  ls -l dist
  # With nothing on the path, no compiler can take part.
  time PATH=/nowhere from-wheel/bin/python -m pip install "${pip_flags[@]}" dist/*.whl
  run_main_job from-wheel
}

check_git() {
  make_environment from-git
  # pip would reuse a wheel that it has built from this commit before, with other $CMAKE_ARGS.
  from-git/bin/python -m pip install "${pip_flags[@]}" --no-cache-dir \
    "git+file://$root@$(git -C "$root" rev-parse HEAD)"
  run_main_job from-git
}

check_cmake() {
  local arguments generator='Unix Makefiles'
  build_sdist
  mapfile -t arguments < <(xargs --no-run-if-empty printf '%s\n' <<<"${CMAKE_ARGS:-}")
  if command -v ninja >/dev/null; then generator=Ninja; fi
  rm -rf sdist/build  # The wheel's names a Python that is gone.
  cmake -S sdist -B sdist/build -G "$generator" -DTILEPIPE_UNITY_BUILD=ON "${arguments[@]}"
  cmake --build sdist/build --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"
  cmake -DSOURCE="$work/sdist" -DBUILD="$work/sdist/build" -DCXX="$CXX" \
    -DGENERATOR="$generator" -P sdist/tests/install/install_test.cmake
  check_links sdist/build/libtilepipe.so sdist/build/cli/tilepipe
}

for way in "${ways[@]}"; do
  step "$way"
  "check_$way"
done
step "passed: ${ways[*]}"
