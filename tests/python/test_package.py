"""The package as a whole, and the launcher of the command that a wheel carries."""

import subprocess
import sys
from pathlib import Path

import tilepipe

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
