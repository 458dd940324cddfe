"""Llama-3-8B's block at 16384 tokens, as scripts/training_cost.py measures it."""

import importlib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_a_step_is_right_in_a_third_of_the_memory(hopper, monkeypatch, frozen):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    tool = importlib.import_module("training_cost")
    problem = tool.Problem(16384, 4096, 14336, frozen)
    assert 3 * problem.peak_bytes(tool.recomputing) <= problem.peak_bytes(tool.plain)
    assert problem.kept_bytes(tool.recomputing) == 0
    assert max(problem.errors(tool.recomputing)) < 8e-3
