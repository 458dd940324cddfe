"""Includes run one way, so each folder builds on those before it alone."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ORDER = [
    "core",
    "plan",
    "kernels",
    "backend",
    "runtime",
    "program",
    "measure",
    "api",
    "parallel",
    "protocol",
]


def folders_included_by(path):
    return set(re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)) - {"tilepipe"}


def test_includes_run_one_way():
    assert sorted(ORDER) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    for index, folder in enumerate(ORDER):
        for path in (ROOT / "src" / folder).rglob("*.*"):
            assert folders_included_by(path) <= set(ORDER[: index + 1]), path


def test_public_headers_include_only_one_another():
    for path in (ROOT / "include").rglob("*.*"):
        assert not folders_included_by(path), path
