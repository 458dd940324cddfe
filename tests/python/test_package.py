"""The package as a whole: its sdist, its command's launcher, and what it says of missing parts.

scripts/check_install.sh builds and installs it, which takes too long for here.
"""

import hashlib
import runpy
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import tilepipe
from tilepipe import _testing

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_the_version_of_the_library():
    assert f'\nversion = "{tilepipe.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


def test_the_launcher_starts_the_program_without_importing_the_package(cli, tmp_path):
    package = tmp_path / "tilepipe"
    (package / "bin").mkdir(parents=True)
    (package / "bin" / "tilepipe").symlink_to(cli)
    (package / "__init__.py").write_text("raise AssertionError('the package was imported')")

    def launch(*words):
        command = [sys.executable, "-c", "import _tilepipe_command as c; c.main()", *words]
        environment = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'python'}"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    assert "--tokens" in launch("run", "--help").stdout
    assert launch("run", "--no-such-flag").returncode != 0


def test_the_sdist_holds_the_sources_and_the_readme_and_nothing_built(tmp_path):
    pytest.importorskip("scikit_build_core")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    sources = subprocess.check_output(listing, cwd=ROOT, text=True).splitlines()
    script = "import sys, scikit_build_core.build as b; b.build_sdist(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True, timeout=60)

    top = f"tilepipe-{tilepipe.__version__}"
    with tarfile.open(tmp_path / f"{top}.tar.gz") as sdist:
        packed = {name.removeprefix(f"{top}/") for name in sdist.getnames()}
        metadata = sdist.extractfile(f"{top}/PKG-INFO").read().decode()
    wanted = {name for name in sources if (ROOT / name).exists() and not name.startswith(".ci/")}
    assert packed == wanted | {"PKG-INFO"}
    assert {"python/tilepipe/py.typed", "python/tilepipe/_core.pyi"} <= packed
    assert (ROOT / "README.md").read_text() in metadata


@pytest.mark.parametrize("example", ["mlp.py", "layer.py"])
def test_the_example_checks_its_result(device, example, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    with torch.enable_grad(), pytest.raises(SystemExit, match="0"):
        runpy.run_path(ROOT / "examples" / example)
    assert f"on {device}: the relative error" in capsys.readouterr().out


class OnAGpu(torch.Tensor):
    """A tensor of a torch that has a GPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, is_cpu = True, False

    def get_device(self):
        return 0


@pytest.mark.skipif(_testing.gpu_count() > 0, reason="this build can use a GPU")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: tilepipe.mlp(x, x, x, activation="relu"),
        lambda x: tilepipe.chain(x, [x]),
        lambda x: tilepipe.grouped_gemm([x], [x]),
        lambda x: tilepipe.moe(x, x, x, x, x, activation="relu"),
        lambda x: tilepipe.tune(x, x, x, activation="relu"),
    ],
    ids=["mlp", "chain", "grouped_gemm", "moe", "tune"],
)
def test_a_tensor_on_a_gpu_that_this_build_cannot_use(call):
    x = torch.zeros(8, 8, dtype=torch.bfloat16).as_subclass(OnAGpu)
    reasons = "built without CUDA; install the CUDA 13 toolkit|driver 580 or later|no CUDA-capable"
    with pytest.raises(RuntimeError, match=rf"^tilepipe\.\w+: \S+ is on cuda:0, but .*({reasons})"):
        call(x)


@pytest.mark.skipif(not shutil.which("cmake"), reason="cmake is not installed")
@pytest.mark.parametrize("archive_is", ["good", "absent", "altered"])
def test_a_header_library_is_fetched_or_named(archive_is, tmp_path):
    (tmp_path / "tiny-1.0" / "include").mkdir(parents=True)
    (tmp_path / "tiny-1.0" / "include" / "tiny.hpp").touch()
    archive = Path(shutil.make_archive(tmp_path / "tiny", "gztar", tmp_path, "tiny-1.0"))
    checksum = hashlib.sha256(archive.read_bytes()).hexdigest()
    if archive_is == "absent":
        archive.unlink()
    elif archive_is == "altered":
        archive.write_bytes(archive.read_bytes() + bytes(1))
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(client NONE)
        include("{ROOT}/cmake/RequireHeaders.cmake")
        tilepipe_require_headers(tiny TARGET tiny::tiny MINIMUM 1 DEBIAN libtiny-dev HEADERS include
                                 URL {archive.as_uri()} SHA256 {checksum})
        get_target_property(folder tiny::tiny INTERFACE_INCLUDE_DIRECTORIES)
        file(READ ${{folder}}/tiny.hpp header)
    """)
    command = ["cmake", "-S", tmp_path, "-B", tmp_path / "build"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode == 0) == (archive_is == "good"), result.stderr
    assert ("apt-get install libtiny-dev" in " ".join(result.stderr.split())) == (
        archive_is != "good"
    )
