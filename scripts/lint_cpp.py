"""Runs clang-format on all C++ and CUDA code, and clang-tidy on the C++ of one build.

clang-tidy cannot parse CUDA 13, so nvcc's own warnings cover the .cu and .cuh files.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def sources(*patterns: str) -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def is_formatted() -> bool:
    files = sources("*.cpp", "*.hpp", "*.cu", "*.cuh")
    return subprocess.run(["clang-format", "--dry-run", "--Werror", *files]).returncode == 0


def first_commands(build: Path) -> dict[Path, Any]:
    """Some tests compile a library file again, and clang-tidy would check it once for each."""
    ours = set(sources("*.cpp"))
    commands: dict[Path, Any] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if (file := Path(entry["file"]).resolve()) in ours:
            commands.setdefault(file, entry)
    return commands


def is_tidy(build: Path) -> bool:
    commands = first_commands(build)
    database = build / "tidy"
    database.mkdir(exist_ok=True)
    (database / "compile_commands.json").write_text(json.dumps(list(commands.values())))

    def check(file: Path) -> bool:
        # clang does not know all of GCC's options.
        command = ["clang-tidy", "--quiet", "--extra-arg=-Qunused-arguments", "-p", str(database)]
        result = subprocess.run([*command, file], capture_output=True, text=True)
        if result.returncode != 0:
            print(result.stdout + result.stderr, flush=True)
        return result.returncode == 0

    print(f"clang-tidy: {len(commands)} files", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(check, commands))
    return bool(verdicts) and all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if all([is_formatted(), is_tidy(Path(sys.argv[1]))]) else 1)
