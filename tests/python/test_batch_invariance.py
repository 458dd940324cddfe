"""Under the planner's constraint, a row has the same bits at any token count and position."""

import pytest
import torch

from backends import OWN_KERNEL, sized
from blocks import EXTRAS, assert_same_bits, bits, call_guarded, random_mlp
from experts import moe_guarded, only_rows, random_moe
from fp8_blocks import quantized
from tilepipe import _testing

TOKENS = 200
ROWS = [slice(0, 1), slice(7, 9), slice(3, 20), slice(100, 172), slice(60, 200)]
RECIPES = {"16bit": None, "fp8": "fp8_block", "mxfp8": "mxfp8"}


def results_by_plan(device, main_loop, batch_invariant):
    """Pairs of some rows' result on their own, and among all tokens."""
    hidden, intermediate = sized(device, cpu=(520, 648), gpu=(1024, 3072))
    # FP16 keeps more of the accumulator's last bits than BF16.
    block = random_mlp(device, TOKENS, hidden, intermediate, extras=EXTRAS, dtype=torch.float16)
    if recipe := RECIPES[main_loop]:
        block = quantized(block, recipe)

    def results(rows, count):
        part = block | {name: block[name][rows] for name in ("x", "residual")}
        sizes = (len(part["x"]), hidden, intermediate, "silu", True, count)
        plans = _testing.candidate_plans(
            *sizes, main_loop=main_loop, batch_invariant=batch_invariant
        )
        return [call_guarded(part, plan=plan) for plan in (plans[0], plans[-1])]

    whole = results(slice(None), 1)[0]
    return [(result, whole[rows]) for rows in ROWS for result in results(rows, 12)]


@pytest.mark.parametrize("main_loop", RECIPES)
def test_a_block(tiled_device, main_loop):
    if RECIPES[main_loop] and tiled_device == "cuda" and OWN_KERNEL == "portable":
        pytest.skip("that kernel has no quantised plans")
    for result, expected in results_by_plan(tiled_device, main_loop, batch_invariant=True):
        assert_same_bits(result, expected)


def test_without_the_constraint_the_bits_differ(tiled_device):
    pairs = results_by_plan(tiled_device, "16bit", batch_invariant=False)
    assert any((bits(result) != bits(expected)).any() for result, expected in pairs)


def test_experts(tiled_device):
    """K is never split for them, so all their plans meet the constraint."""
    block = random_moe(tiled_device, TOKENS, 520, 328, dtype=torch.float16)
    whole = moe_guarded(block)
    for rows in ROWS:
        assert_same_bits(moe_guarded(only_rows(block, rows)), whole[rows])
