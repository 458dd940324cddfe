"""Sets up real vLLM for a CPU, with tilepipe's entry point as `pip install` would leave it."""

import functools
import os
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import cpu_platform

HERE = Path(__file__).parent
_SCRATCH = tempfile.TemporaryDirectory()
_ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "0",  # Scalar code compiles several times faster.
    # DeepSeek's own attention has no stand-in.
    "VLLM_MLA_DISABLE": "1",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CACHE_ROOT": f"{_SCRATCH.name}/vllm",
    "TILEPIPE_CACHE_DIR": f"{_SCRATCH.name}/tilepipe",
    "PLUGIN_LOG": f"{_SCRATCH.name}/plugin.log",
}


def _install_entry_points(folder):
    import tomllib

    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    plugins = {"cpu_platform": "cpu_platform:register"}
    if not entry_points(group="vllm.general_plugins", name="tilepipe"):  # It is not installed.
        plugins |= project["entry-points"]["vllm.general_plugins"]
    (metadata := folder / "plugins-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    lines = ["[vllm.general_plugins]", *(f"{name} = {to}" for name, to in plugins.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def pytest_configure():
    """Before vLLM is imported, which fixes its platform."""
    paths = [_SCRATCH.name, str(HERE)]
    if sys.version_info >= (3, 11):  # vLLM has no release for an older Python.
        _install_entry_points(Path(_SCRATCH.name))
    sys.path += [*paths, str(HERE.parent / "python")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.getenv("PYTHONPATH")]))
    os.environ.update(_ENVIRONMENT)


def pytest_runtest_setup():
    pytest.importorskip("vllm", reason="vLLM is not installed; see scripts/install_vllm.sh")
    cpu_platform.register()  # Before a test imports or replaces any part of vLLM.


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    import checkpoints

    @functools.cache
    def written(*arguments, **keywords):
        return checkpoints.write(tmp_path_factory.mktemp("model"), *arguments, **keywords)

    return written


@pytest.fixture(scope="session")
def stock():
    """A model's answers from vLLM alone, with tilepipe installed but not asked for."""
    import engines

    @functools.cache
    def answers_of(model):
        with engines.start(model, plugin=False, enforce_eager=True) as engine:
            return engine.run()[0]

    return answers_of


def pytest_unconfigure():
    _SCRATCH.cleanup()
