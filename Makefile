# Each target does all its own set-up on Debian or Ubuntu, and skips what is already there.
#
#   make demo        run an MLP block on built-in data and check it
#   make test        run the C++ and Python tests; those that need a GPU are skipped without one,
#                    and those of two real models (820 MB, fetched once) if the download fails
#   make test-vllm   run the plugin in real vLLM on the CPU; installing vLLM takes 9 GB
#   make lint        check formatting, types and warnings
#
# `make test lint` is quicker than one after the other.

BUILD ?= build
VENV ?= .venv
# More for CMake, such as -DTILEPIPE_CUDA=OFF, or -DTILEPIPE_UNITY_BUILD=OFF for quick rebuilds.
CMAKE_FLAGS ?=
# More for pytest, such as -k cuda.
PYTEST_FLAGS ?=
# pip, or uv, which is quicker but reads none of pip's settings and shares no installed torch.
INSTALLER ?= pip

wants = $(filter $(1),$(MAKECMDGOALS))
PYTHON := $(abspath $(VENV))/bin/python
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja -DTILEPIPE_LINK_FMT=ON -DTILEPIPE_UNITY_BUILD=ON \
  $(CMAKE_FLAGS)
install_with_pip = $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile
install_with_uv = $(install_with_pip) uv && $(PYTHON) -m uv pip install --quiet
VLLM_VENV := $(abspath $(BUILD))/vllm
JOBS := $(shell nproc)
# What the tests do not wait for takes the cores only while they would be idle.
IN_IDLE_TIME := nice -n 19

# Many tests start a Python of their own, which takes seconds to import torch from source.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX := $(abspath $(BUILD))/pycache

# Compilers and linters walk large heaps, which huge pages make about a tenth quicker.
compile lint-cpp lint-python: export GLIBC_TUNABLES := glibc.malloc.hugetlb=1

# Downloads, the build, tests and linters overlap. Steps that fill all cores share them out alone.
ifeq ($(call wants,demo clean),)
  MAKEFLAGS += --jobs
else
  .NOTPARALLEL:
endif

.PHONY: demo test test-vllm lint clean
.PHONY: environment python-packages models vllm configure compile
.PHONY: test-cpp test-python lint-cpp lint-python

demo:
	@scripts/install_packages.sh build
	$(CONFIGURE)
	cmake --build $(BUILD) --target tilepipe_cli
	$(BUILD)/cli/tilepipe run --model gpt2 --tokens 128

test: test-cpp test-python

lint: compile lint-cpp lint-python

clean:
	rm -rf $(BUILD)

environment:
	@scripts/install_packages.sh build test $(if $(call wants,lint%),lint)
	@scripts/make_venv.sh $(VENV)

python-packages: environment
	$(install_with_$(INSTALLER)) \
	  $(if $(call wants,test% models),-r scripts/requirements-test.txt) \
	  $(if $(call wants,lint%),-r scripts/requirements-lint.txt)

models: python-packages
	$(PYTHON) tests/python/real_models.py

vllm: python-packages
	scripts/install_vllm.sh $(PYTHON) $(VLLM_VENV) || echo "the tests of vLLM will be skipped"

configure: environment
	$(CONFIGURE) -DTILEPIPE_BUILD_TESTS=ON -DTILEPIPE_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON) \
	  $(if $(call wants,lint%),-DTILEPIPE_WERROR=ON)

compile: configure
	cmake --build $(BUILD)

test-cpp: compile
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error

# After the C++ tests, because some of each need a GPU to themselves.
test-python: test-cpp models
	PYTHONPATH=$(abspath $(BUILD))/python $(PYTHON) -m pytest -q $(PYTEST_FLAGS)

# Where vLLM could not be installed, our own Python reports each test as skipped.
# pytest's log handler would switch on all of Dynamo's tracing.
test-vllm: compile models vllm $(if $(call wants,test),test-python)
	python=$(PYTHON); if [ -e $(VLLM_VENV)/installed.txt ]; then python=$(VLLM_VENV)/bin/python; fi; \
	  PYTHONPATH=$(abspath $(BUILD))/python $$python -m pytest -q -ra -p no:logging \
	  --timeout=600 $(PYTEST_FLAGS) tests/engine

lint-cpp: configure python-packages
	$(IN_IDLE_TIME) $(PYTHON) scripts/lint_cpp.py $(BUILD)

lint-python: python-packages
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(IN_IDLE_TIME) $(PYTHON) -m mypy
