"""patch on transformers' tensor- and expert-parallel models."""

import sys
from pathlib import Path

import pytest

from processes import LOOPBACK_ONLY, run_with_descendants


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_two_ranks(tmp_path):
    from patch_ranks import CASES, RANKS

    command = [sys.executable, Path(__file__).with_name("patch_ranks.py"), tmp_path]
    output = run_with_descendants(command, LOOPBACK_ONLY | {"CUDA_VISIBLE_DEVICES": ""}, 180).stdout
    failed = [name for name in CASES if output.splitlines().count(f"{name}: passed") != RANKS]
    assert not failed, output
