"""With few tokens, 'tensor_pipelined' is one launch of the decode kernel on each device."""

import pytest
import torch

import tilepipe
from backends import require_decode_kernel
from blocks import EXTRAS, assert_close, assert_same_bits, random_mlp, reference
from fp8_blocks import RECIPES, exact_values, fp8_mlp
from graphs import capture
from parallel_blocks import (
    assert_block_right,
    assert_matches,
    build,
    call_block,
    typical_mlp,
    with_tokens,
)

STRATEGY = "tensor_pipelined"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_decode_kernel()
    return request.param


def launches(block, tokens):
    return [step.kind for step in block.steps(tokens) if step.layers]


@pytest.mark.parametrize("count", [2, 4, 8])
@pytest.mark.parametrize("separate_memories", [False, True])
def test_any_few_tokens_are_right_between_calls_of_many(device, count, separate_memories):
    problem = random_mlp(device, 1, 200, 1000, outputs=301, extras=EXTRAS)
    block = build(problem, STRATEGY, count, separate_memories=separate_memories)
    for tokens in (1, 200, 64, 65, 2, 33, 7):
        assert (launches(block, tokens) == ["summed"] * count) == (tokens <= 64)
        fresh = with_tokens(problem, tokens, residual=tokens % 2)
        assert_same_bits(assert_block_right(block, fresh), call_block(block, fresh))


def test_the_weights_are_held_once(device):
    problem = typical_mlp(device)
    assert build(problem, STRATEGY, 4).weight_bytes == build(problem, "tensor", 4).weight_bytes


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantised_weights_meet_unrounded_activations(device, recipe):
    problem = fp8_mlp(device, recipe, 5, 256, 768)
    block = build(problem, STRATEGY, 2)
    assert launches(block, 5) == ["fused" if recipe == "mxfp8" else "summed"] * len(
        launches(block, 5)
    )
    exact = {
        name: exact_values(problem[name]) for name in ("up", "gate", "down") if name in problem
    }
    assert_close(call_block(block, problem), reference(problem | exact))


def test_the_hopper_kernel_can_still_be_asked_for(device):
    block = build(typical_mlp(device), STRATEGY, 2, options=tilepipe.Options(kernel="hopper"))
    assert set(launches(block, 5)) == {"fused"}


@pytest.mark.parametrize("omitted", [0, 2])
def test_words_that_a_failed_call_left_do_no_harm(device, omitted):
    problem = typical_mlp(device, 9)
    block = build(problem, STRATEGY, 4, options=tilepipe.Options(timeout_s=0.25, on_timeout="nan"))
    result = call_block(block, problem, omitted_device=omitted)
    if omitted != 0:
        with pytest.raises(TimeoutError, match="on device 0 missed its deadline"):
            tilepipe.check()
        assert result.isnan().all()
    for slowed in (1, 3):
        assert_block_right(
            block, with_tokens(problem, 9), slowed_device=slowed, delay_ns=20_000_000
        )


def test_replays_follow_their_input(hopper):
    require_decode_kernel()
    problem = typical_mlp(hopper, 9)
    block = build(problem, STRATEGY, 4)
    graph, result = capture(lambda: call_block(block, problem))
    for replays in (1, 2, 1001):
        problem["x"].normal_()
        for _ in range(replays):
            graph.replay()
        assert_matches(result, problem)
    torch.cuda.synchronize()
