"""With `batch_invariant`, a row has the same bits at any token count and position."""

import pytest
import torch

import tilepipe
from backends import OWN_KERNEL, sized
from blocks import EXTRAS, assert_same_bits, bits, call_guarded, random_mlp
from expert_layers import ROUTERS, random_expert_layer
from experts import only_rows, random_moe
from fp8_blocks import quantized, run_guarded
from layers import PARTS, assert_layer_right, layer_guarded, random_layer
from tilepipe import _testing

TOKENS = 200
ROWS = [slice(0, 1), slice(7, 9), slice(3, 20), slice(100, 172), slice(60, 200)]
RECIPES = {"16bit": None, "fp8": "fp8_block", "mxfp8": "mxfp8"}
INVARIANT = tilepipe.Options(batch_invariant=True)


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


each_recipe = pytest.mark.parametrize("recipe", [None, "fp8_block", "mxfp8", "int4"])


def only_tokens(call, rows):
    return call | {name: call[name][rows] for name in ("x", "residual")}


@each_recipe
def test_the_option_with_a_norm(tiled_device, recipe):
    sizes = sized(tiled_device, cpu=(520, 328), gpu=(4096, 3072))
    tokens = sized(tiled_device, cpu=TOKENS, gpu=2100)
    block = random_mlp(tiled_device, tokens, *sizes, extras=EXTRAS, dtype=torch.float16)
    block = (quantized(block, recipe) if recipe else block) | {"norm_weight": block["x"][0].abs()}
    whole = run_guarded(block, options=INVARIANT)
    for rows in ROWS:
        assert_same_bits(run_guarded(only_tokens(block, rows), options=INVARIANT), whole[rows])


@each_recipe
def test_experts(tiled_device, recipe):
    block = random_moe(tiled_device, TOKENS, 520, 320, top_k=3)
    block = quantized(block, recipe) if recipe else block
    whole = run_guarded(block, options=INVARIANT)
    for rows in ROWS:
        assert_same_bits(run_guarded(only_rows(block, rows), options=INVARIANT), whole[rows])


@pytest.mark.parametrize("kind", ["usual", "every_part", "experts"])
def test_a_layer(tiled_device, kind):
    if kind == "experts":
        router = ROUTERS["best_two_of_groups"]
        call = random_expert_layer(tiled_device, TOKENS, router=router, shared="gated")
    elif kind == "every_part":
        call = random_layer(tiled_device, TOKENS, parts=PARTS, projected=(96, 64), biased=True)
    else:
        call = random_layer(tiled_device, TOKENS, 520, dtype=torch.float16)
    whole = assert_layer_right(call, options=INVARIANT)
    for rows in ROWS:
        results = layer_guarded(only_tokens(call, rows), options=INVARIANT)
        for result, expected in zip(results, whole, strict=True):
            assert_same_bits(result, expected[rows])


def test_a_tuned_winner_is_passed_over(hopper):
    block = random_mlp(hopper, 96, 1024, 3072)
    tilepipe.tune(**block, budget_s=0.2)
    assert _testing.route(**block).tuned
    assert not _testing.route(**block, options=INVARIANT).tuned


def test_what_cannot_keep_the_promise_refuses_it():
    for kernel in ("decode", "cublaslt"):
        with pytest.raises(ValueError, match=f"batch_invariant is set, but kernel '{kernel}'"):
            tilepipe.Options(kernel=kernel, batch_invariant=True)
    weights = random_mlp("cpu", 4)
    with pytest.raises(ValueError, match="batch_invariant is set"):
        tilepipe.tune(**weights, options=INVARIANT)
    del weights["x"]
    with pytest.raises(ValueError, match="batch_invariant is set"):
        tilepipe.ParallelMlp(**weights, devices=["cpu"] * 2, options=INVARIANT)
