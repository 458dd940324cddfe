"""Parallel blocks with quantised weights. group_cases.py has those of several processes."""

import pytest
import torch

import tilepipe
from backends import sized
from blocks import EXTRAS, assert_same_bits, random_mlp
from fp8_blocks import (
    PRECISIONS,
    RECIPES,
    Reference,
    fp8_chain,
    fp8_mlp,
    quantized,
    with_layout,
)
from fp8_parallel_blocks import assert_fp8_block_right
from graphs import capture
from parallel_blocks import (
    FUSED_STRATEGIES,
    STRATEGIES,
    build,
    call_block,
    weight_arguments,
    with_tokens,
)

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
each_precision = pytest.mark.parametrize("recipe", PRECISIONS)
MATRICES = ("up", "gate", "down")


def ragged_mlp(device, recipe, tokens, **keywords):
    """Every width ends inside a block, and no device count divides it evenly."""
    hidden, intermediate, outputs = sized(device, cpu=(136, 392, 264), gpu=(776, 2888, 1096))
    keywords = {"outputs": outputs, "extras": EXTRAS} | keywords
    return fp8_mlp(device, recipe, tokens, hidden, intermediate, **keywords)


@pytest.mark.parametrize("recipe", RECIPES)
@each_strategy
def test_every_recipe_with_partial_blocks(tiled_device, strategy, recipe):
    for format, count in [("e4m3", 4), ("e5m2", 2)]:
        problem = ragged_mlp(tiled_device, recipe, 1, format=format)
        block = build(problem, strategy, count)
        for tokens in sized(tiled_device, cpu=[130 if count == 4 else 3], gpu=[1, 300, 127, 129]):
            assert_fp8_block_right(block, with_tokens(problem, tokens, residual=tokens > 3))


@each_precision
@each_strategy
def test_odd_widths_in_fp16_between_separate_memories(tiled_device, strategy, recipe):
    extras = ("up_bias", "down_bias", "residual")
    keywords = {"outputs": 203, "activation": "gelu", "extras": extras, "dtype": torch.half}
    problem = fp8_mlp(tiled_device, recipe, 131, 67, 531, **keywords)
    count = 8 if strategy == "hybrid" else 3
    assert_fp8_block_right(build(problem, strategy, count, separate_memories=True), problem)


@each_strategy
def test_six_blocks_of_scales_on_four_devices_match_one_device(tiled_device, strategy):
    problem = fp8_mlp(tiled_device, "fp8_block", 40, 256, 768)
    block = build(problem, strategy, 4)
    widths = {size for step in block.steps(40) for layer in step.layers for size in layer[:2]}
    assert all(width % 128 == 0 for width in widths), widths
    # The decode kernel would not round the activations, as the parallel block does.
    alone = tilepipe.mlp(**problem, options=tilepipe.Options(kernel="hopper")).double()
    # With other groups of activations to a scale, they would be 4e-2 apart.
    limit = 0.025 if strategy == "micro_batch" else 0.01
    assert (assert_fp8_block_right(block, problem) - alone).norm() < limit * alone.norm()


@each_precision
@each_strategy
def test_chains(tiled_device, strategy, recipe):
    width = sized(tiled_device, cpu=136, gpu=1032)
    for layers, count in [(1, 2), (3, 4), (4, 2)]:
        widths = [width + 136 * (index % 2) for index in range(layers + 1)]
        problem = fp8_chain(tiled_device, recipe, sized(tiled_device, cpu=9, gpu=260), widths)
        assert_fp8_block_right(build(problem, strategy, count), problem)


@each_precision
@pytest.mark.parametrize("strategy", ["pipeline", "micro_batch"])
def test_micro_batches(tiled_device, strategy, recipe):
    problem = ragged_mlp(tiled_device, recipe, 260)
    assert_fp8_block_right(build(problem, strategy, 2), problem, micro_batches=3)


@each_precision
def test_auto_drops_no_strategy(tiled_device, recipe):
    problem = ragged_mlp(tiled_device, recipe, sized(tiled_device, cpu=20, gpu=300))
    block = build(problem, "auto", 4, max_tokens=len(problem["x"]))
    assert_fp8_block_right(block, problem)
    assert_fp8_block_right(block, with_tokens(problem, 2))


@each_precision
def test_each_device_holds_its_share_in_8_bits(tiled_device, recipe):
    problem = fp8_mlp(tiled_device, recipe, 1, 512, 512)
    whole = sum(problem[name].nbytes for name in MATRICES)
    for strategy in ("pipeline", "tensor", "tensor_pipelined"):
        held = build(problem, strategy, 2, max_tokens=1).weight_bytes
        assert whole <= sum(held) <= 1.05 * whole
        assert max(held) <= 0.55 * whole


@pytest.mark.parametrize("recipe", ["fp8_row", *PRECISIONS])
def test_transposed_weights_and_scales(tiled_device, recipe):
    problem = ragged_mlp(tiled_device, recipe, 5)
    problem |= {name: with_layout(problem[name], "transposed", "transposed") for name in MATRICES}
    assert_fp8_block_right(build(problem, "tensor_pipelined", 3), problem)


@pytest.mark.parametrize("case", ["down is plain", "gate is mxfp8", "on cublaslt"])
def test_weights_that_cannot_be_multiplied_are_dequantised(tiled_device, case):
    plain = random_mlp(tiled_device, 9, 256, 256, extras=EXTRAS)
    problem = quantized(plain, "fp8_block")
    if case == "down is plain":
        problem["down"] = plain["down"]
    if case == "gate is mxfp8":
        problem = quantized(problem, "mxfp8", names=["gate"])
    options = tilepipe.Options(kernel="cublaslt" if case == "on cublaslt" else "auto")
    first = build(problem, "tensor", 2, options=options)
    for block in (first, build(problem, "tensor", 2, options=options, share_with=first)):
        assert sum(block.weight_bytes) >= sum(plain[name].nbytes for name in MATRICES)
        assert_fp8_block_right(block, problem, Reference(problem, rounds=False))


def test_only_blocks_of_one_precision_share_a_workspace(tiled_device):
    problem = ragged_mlp(tiled_device, "fp8_block", 9)
    first = build(problem, "pipeline", 2)
    other = quantized(problem, "fp8_row")
    assert_fp8_block_right(build(other, "pipeline", 2, share_with=first), other)
    with pytest.raises(ValueError, match=r"FP8 weights.*MXFP8 weights"):
        build(quantized(problem, "mxfp8"), "pipeline", 2, share_with=first)


def test_the_dtype_of_a_block_without_16_bit_tensors(tiled_device):
    problem = fp8_mlp(tiled_device, "fp8_block", 9, 128, 256)
    in_fp16 = problem | {"x": problem["x"].half()}
    block = build(problem, "tensor", 2)
    assert_fp8_block_right(block, problem)
    assert_fp8_block_right(block, in_fp16)

    mixed = quantized(in_fp16, "mxfp8", names=["down"])
    with pytest.raises(TypeError, match=r"x is torch\.float16, but must be torch\.bfloat16"):
        build(mixed, "tensor", 2)(mixed["x"])
    block = build(mixed, "tensor", 2, dtype=torch.half)
    assert_fp8_block_right(block, mixed, Reference(mixed, rounds=False))


def test_bad_dtypes_are_refused():
    problem = fp8_mlp("cpu", "fp8_row", 1, 8, 8, extras=["up_bias"])
    arguments = weight_arguments(problem) | {"devices": ["cpu"], "strategy": "tensor"}
    with pytest.raises(TypeError, match=r"dtype is torch\.float32"):
        tilepipe.ParallelMlp(**arguments, dtype=torch.float)
    with pytest.raises(TypeError, match="up_bias is bf16, but dtype asks for fp16"):
        tilepipe.ParallelMlp(**arguments, dtype=torch.half)
    with pytest.raises(TypeError, match=r"x is torch\.float16"):
        tilepipe.ParallelMlp(**arguments)(problem["x"].half())


@each_precision
@pytest.mark.parametrize("strategy", FUSED_STRATEGIES)
def test_a_slow_device_changes_no_bit_and_nan_stays_in_its_row(tiled_device, strategy, recipe):
    problem = ragged_mlp(tiled_device, recipe, sized(tiled_device, cpu=9, gpu=300))
    block = build(problem, strategy, 4)
    first = assert_fp8_block_right(block, problem)
    problem["x"][3, 5] = torch.nan
    second = call_block(block, problem, poisons=True, slowed_device=0, delay_ns=100_000)
    assert second[3].isnan().all()
    second[3] = first[3]
    assert_same_bits(second, first)


@each_precision
def test_a_producer_that_never_runs_gives_nan_and_later_calls_work(tiled_device, recipe):
    problem = fp8_chain(tiled_device, recipe, 9, [256] * 4)
    block = build(
        problem, "pipeline", 3, options=tilepipe.Options(timeout_s=0.25, on_timeout="nan")
    )
    assert_fp8_block_right(block, problem)
    result = call_block(block, problem, omitted_device=0)
    with pytest.raises(TimeoutError, match="missed its deadline"):
        tilepipe.check()
    assert result.isnan().all()
    assert_fp8_block_right(block, with_tokens(problem, 9))


@each_precision
@each_strategy
def test_graph_replays_with_new_input(hopper, strategy, recipe):
    problem = ragged_mlp(hopper, recipe, 260)
    block = build(problem, strategy, 4)
    graph, result = capture(lambda: call_block(block, problem))
    for scale in (1, 8, 0.1):
        problem["x"].normal_(std=scale)
        graph.replay()
        assert_same_bits(result, assert_fp8_block_right(block, problem))


@each_precision
@each_strategy
def test_a_block_of_a_real_size(hopper, strategy, recipe):
    """Its plans split K at few tokens, and stagger the warpgroups at many."""
    problem = fp8_mlp(hopper, recipe, 1, 4096, 14336, extras=EXTRAS)
    for count in (2, 8):
        block = build(problem, strategy, count, max_tokens=2100)
        for tokens in (1, 64, 777, 2100):
            assert_fp8_block_right(block, with_tokens(problem, tokens, residual=True))
