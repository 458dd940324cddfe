"""Runs clang-format on all C++ and CUDA code, and clang-tidy on the C++ of one build.

    python scripts/lint_cpp.py BUILD [PATH...]

With paths, clang-tidy checks only the targets that have a source among or under them. It is the
one installed beside this Python, whose checks skip system headers and so take half the time.
nvcc's own warnings cover the .cu and .cuh files.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = Path(sysconfig.get_path("scripts")) / "clang-tidy"


def sources(*patterns: str) -> list[Path]:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *patterns]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def is_formatted() -> bool:
    files = sources("*.cpp", "*.hpp", "*.cu", "*.cuh")
    return subprocess.run(["clang-format", "--dry-run", "--Werror", *files]).returncode == 0


def suits_nvcc() -> bool:
    """Where `if constexpr` discards `else if (...) [[likely]] ... else`, nvcc 13.0 drops more."""
    pattern = re.compile(r"else if \([^{;]*\[\[(un)?likely")
    faulty = [each for each in sources("src/*.*pp", "*.cu*") if pattern.search(each.read_text())]
    for file in faulty:
        print(f"{file}: use __builtin_expect after `else if`, as nvcc miscompiles the attribute")
    return not faulty


@dataclass(frozen=True)
class Unit:
    """The sources of one compiler command, pasted into one file.

    A unity file only includes them, and some of clang's findings are for the main file alone.
    """

    file: Path
    parts: list[Path]
    entry: dict[str, Any]

    def write(self) -> None:
        self.file.write_text("".join(part.read_text() for part in self.parts))

    def command(self) -> dict[str, Any]:
        words = shlex.split(self.entry["command"])
        words[words.index(self.entry["file"])] = str(self.file)
        words += dict.fromkeys(f"-iquote{part.parent}" for part in self.parts)
        # clang does not know all of GCC's options.
        words = [word for word in words if not word.startswith("-mstringop")]
        words += ["-Qunused-arguments", "-Wno-unknown-warning-option"]
        return {"directory": self.entry["directory"], "file": str(self.file), "arguments": words}

    def with_source_locations(self, findings: str) -> str:
        places = [
            f"{part}:{line + 1}"
            for part in self.parts
            for line in range(part.read_text().count("\n"))
        ]
        pattern = re.escape(str(self.file)) + r":(\d+)"
        return re.sub(pattern, lambda match: places[int(match[1]) - 1], findings)


def units_of(build: Path, folder: Path) -> list[Unit]:
    ours = set(sources("*.cpp"))
    units: list[Unit] = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        files = [Path(entry["file"])]
        if files[0].parent.name == "Unity":
            files = list(map(Path, re.findall(r'#include "(.+)"', files[0].read_text())))
        # Some tests compile a library file again, but it is checked only once.
        if parts := [file.resolve() for file in files if file.resolve() in ours]:
            ours.difference_update(parts)
            units.append(Unit(folder / f"{len(units)}.cpp", parts, entry))
    return units


def is_tidy(build: Path, paths: list[Path]) -> bool:
    folder = build.resolve() / "tidy"
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / ".clang-tidy", folder)
    units = [
        unit
        for unit in units_of(build, folder)
        if any(part.is_relative_to(path) for part in unit.parts for path in paths)
    ]
    (folder / "compile_commands.json").write_text(json.dumps([unit.command() for unit in units]))

    def check(unit: Unit) -> bool:
        unit.write()
        command = [str(CLANG_TIDY), "--quiet", "-p", str(folder), str(unit.file)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            print(unit.with_source_locations(result.stdout + result.stderr), flush=True)
        return result.returncode == 0

    print(f"clang-tidy: {sum(len(unit.parts) for unit in units)} files", flush=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = list(pool.map(check, sorted(units, key=lambda unit: -len(unit.parts))))
    return bool(verdicts) and all(verdicts)


if __name__ == "__main__":
    wanted = [Path(path).resolve() for path in sys.argv[2:]] or [ROOT]
    sys.exit(0 if all([is_formatted(), suits_nvcc(), is_tidy(Path(sys.argv[1]), wanted)]) else 1)
