# Each target does all its own set-up on Debian or Ubuntu, and skips what is already there.
#
#   make demo   run an MLP block on built-in data and check it
#   make test   run the C++ and Python tests; those that need a GPU are skipped without one,
#               and those of two real models (820 MB, fetched once) if the download fails
#   make lint   check formatting, types and warnings

BUILD ?= build
VENV ?= .venv
# More for CMake, such as -DTILEPIPE_CUDA=OFF.
CMAKE_FLAGS ?=
# More for pytest, such as -k cuda.
PYTEST_FLAGS ?=

PYTHON := $(abspath $(VENV))/bin/python
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja -DTILEPIPE_LINK_FMT=ON $(CMAKE_FLAGS)
EVERYTHING := -DTILEPIPE_BUILD_TESTS=ON -DTILEPIPE_BUILD_PYTHON=ON -DPython_EXECUTABLE=$(PYTHON)
PIP_INSTALL := $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile
JOBS := $(shell nproc)

.PHONY: demo test lint environment clean
.NOTPARALLEL:

demo:
	@scripts/install_packages.sh build
	$(CONFIGURE)
	cmake --build $(BUILD) --target tilepipe_cli
	$(BUILD)/cli/tilepipe run --model gpt2 --tokens 128

test: environment
	$(CONFIGURE) $(EVERYTHING)
	@# Installing torch takes as long as the build, so they run side by side.
	$(PIP_INSTALL) -r scripts/requirements-test.txt & installing=$$!; \
	  cmake --build $(BUILD); built=$$?; wait $$installing && exit $$built
	ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
	$(PYTHON) tests/python/real_models.py
	PYTHONPATH=$(abspath $(BUILD))/python $(PYTHON) -m pytest -q $(PYTEST_FLAGS)

lint: environment
	@scripts/install_packages.sh lint
	$(PIP_INSTALL) -r scripts/requirements-lint.txt
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy
	$(CONFIGURE) $(EVERYTHING) -DTILEPIPE_WERROR=ON
	cmake --build $(BUILD)
	$(PYTHON) scripts/lint_cpp.py $(BUILD)

environment:
	@scripts/install_packages.sh build test
	@scripts/make_venv.sh $(VENV)

clean:
	rm -rf $(BUILD)
