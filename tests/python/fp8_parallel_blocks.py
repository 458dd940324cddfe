"""Checks parallel blocks with quantised weights."""

import tilepipe
from blocks import poisoned_output
from fp8_blocks import Reference
from guards import assert_guards_intact
from parallel_blocks import call_block

# Between its launches 'micro_batch' passes 16 bits, which rounds more FP8 values the other way.
TWICE_ROUNDED_ERROR = 0.025


def rounds_activations(block, problem):
    """The decode kernel does not, and it takes the steps that sum within their launch."""
    return all(step.kind != "summed" for step in block.steps(len(problem["x"])))


def assert_fp8_block_right(block, problem, expected=None, **overrides):
    """Runs on a poisoned output and workspace."""
    out = poisoned_output(problem)
    call_block(block, problem, out=out, poisons=True, **overrides)
    tilepipe.check()
    assert_guards_intact(out)
    rounds_twice = (
        expected is None
        and "up" in problem
        and problem["up"].recipe != "mxfp8"
        and any(choice.strategy == "micro_batch" for choice in block.choices)
    )
    limit = TWICE_ROUNDED_ERROR if rounds_twice else None
    (expected or Reference(problem, rounds_activations(block, problem))).assert_matches(out, limit)
    return out
