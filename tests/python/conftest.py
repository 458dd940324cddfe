"""Fixtures that run one suite on both back ends. Every GPU test has "cuda" in its id."""

import gc
import os
import zlib
from pathlib import Path

import pytest
import torch

import tilepipe
from backends import (
    BACKENDS,
    GPU_BACKENDS,
    Backend,
    require_decode_kernel,
    require_gpu,
    require_hopper,
    require_own_kernel,
)
from cuda_helpers import CudaHelpers

# torch's idle threads spin, which takes the cores from the CPU back end.
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and test items last to the end, so the garbage collector need never walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each back end on its default route."""
    if request.param == "cuda":
        require_gpu()
    return request.param


@pytest.fixture(params=["cpu", "cuda"])
def tiled_device(request):
    """The back ends that run plans, and so take overrides."""
    if request.param == "cuda":
        require_own_kernel()
    return request.param


@pytest.fixture(params=["cuda"])
def hopper(request):
    require_hopper()
    return request.param


@pytest.fixture(params=["cuda"])
def decode_gpu(request):
    require_decode_kernel()
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Every route that a call can take."""
    return Backend.named(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    return Backend.named(request.param)


@pytest.fixture(scope="session")
def cuda_helpers(tmp_path_factory):
    require_hopper()
    return CudaHelpers(tmp_path_factory.mktemp("cuda_helpers"))


@pytest.fixture(scope="session")
def cli():
    """The `tilepipe` program: $TILEPIPE_CLI, or else the one built with the imported package."""
    package = Path(tilepipe.__file__).parent
    places = [package / "bin" / "tilepipe", package.parents[1] / "cli" / "tilepipe"]
    if "TILEPIPE_CLI" in os.environ:
        places = [Path(os.environ["TILEPIPE_CLI"]).absolute()]
    found = next((place for place in places if place.is_file()), None)
    if found is None:
        pytest.fail(f"the tilepipe program is not at {' or '.join(map(str, places))}")
    return found


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Keeps the user's tuning cache out of the tests, and the tests out of it."""
    directory = tmp_path_factory.mktemp("tuning_cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEPIPE_CACHE_DIR", str(directory))
        yield directory


@pytest.fixture(autouse=True)
def _own_random_numbers(request):
    """With the same numbers in every test, a tile left over from another could pass."""
    torch.manual_seed(zlib.crc32(request.node.nodeid.encode()))


@pytest.fixture
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _no_missed_deadline():
    yield
    tilepipe.check()
