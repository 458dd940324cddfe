"""Rule 3: a call can be captured in a graph."""

import pytest
import torch

import tilepipe
from backends import SCHEDULERS
from blocks import (
    EXTRAS,
    assert_close,
    assert_same_bits,
    call,
    random_chain,
    random_mlp,
    reference,
)
from graphs import capture
from guards import placed
from processes import assert_client_passed, run_together


def assert_replays_follow_the_input(block, options, replays):
    """Replaying one input would hide tiles, or ready flags, left from the replay before."""
    graph, result = capture(lambda: call(block, options=options))
    for _ in range(replays):
        block["x"].normal_()
        graph.replay()
        assert_same_bits(result, call(block, options=options))
    assert_close(result, reference(block))


def test_replays_equal_eager_calls(gpu_backend):
    block = random_mlp("cuda", 256, 1024, 2048)
    assert_replays_follow_the_input(block, gpu_backend.options, replays=100)


def test_a_shape_may_first_appear_in_a_capture(gpu_backend):
    block = random_mlp("cuda", 24, 1088, 2112, extras=EXTRAS)
    assert_replays_follow_the_input(block, gpu_backend.options, replays=3)


def test_copied_operands_are_copied_on_each_replay(gpu_backend):
    block = random_mlp("cuda", 24, 131, 250, extras=EXTRAS)
    block["x"] = placed(block["x"], "misaligned")
    graph, result = capture(lambda: call(block, options=gpu_backend.options))
    for name in ("x", "up", "gate", "down", "residual"):
        block[name].neg_()
        graph.replay()
        assert_close(result, reference(block))


@pytest.mark.parametrize("pipelined", [True, False], ids=["pipelined", "unpipelined"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("tokens", [12, 300])
def test_every_scheduler_can_be_captured(hopper, tokens, scheduler, pipelined):
    block = random_chain(hopper, tokens, [512, 1024, 768, 512])
    options = tilepipe.Options(scheduler=scheduler, pipelined=pipelined)
    assert_replays_follow_the_input(block, options, replays=5)


def test_a_larger_call_does_not_invalidate_a_graph(gpu_backend):
    options, stream = gpu_backend.options, torch.cuda.Stream()
    small, large = (random_mlp("cuda", tokens, 1024, 2048) for tokens in (8, 8192))
    graph, result = capture(lambda: call(small, options=options), stream)
    with torch.cuda.stream(stream):
        call(large, options=options)
    torch.cuda.synchronize()
    capture(lambda: call(large, options=options), stream)
    torch.cuda.empty_cache()

    sizes = [1 << power for power in range(9, 27)]
    canaries = [torch.full((size,), 7, dtype=torch.uint8, device="cuda") for size in sizes]
    small["x"].normal_()
    graph.replay()
    assert_close(result, reference(small))
    assert all((canary == 7).all() for canary in canaries)


def test_graphs_from_one_stream_may_replay_at_the_same_time(gpu_backend):
    options, captured_on = gpu_backend.options, torch.cuda.Stream()
    blocks = [random_mlp("cuda", tokens, 512, 2048) for tokens in (16, 300)]
    graphs = [capture(lambda b=block: call(b, options=options), captured_on) for block in blocks]
    streams = [captured_on, torch.cuda.Stream()]
    for _ in range(10):
        for block in blocks:
            block["x"].normal_()
        torch.cuda._sleep(1_000_000)
        for stream, (graph, _) in zip(streams, graphs, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for block, (_, result) in zip(blocks, graphs, strict=True):
            assert_same_bits(result, call(block, options=options))


def test_parallel_branches_of_one_graph(gpu_backend):
    options, branch = gpu_backend.options, torch.cuda.Stream()
    blocks = [random_mlp("cuda", tokens, 512, 2048) for tokens in (16, 300)]

    def fork_and_join():
        trunk = torch.cuda.current_stream()
        branch.wait_stream(trunk)
        with torch.cuda.stream(branch):
            first = call(blocks[0], options=options)
        second = call(blocks[1], options=options)
        trunk.wait_stream(branch)
        return first, second

    graph, results = capture(fork_and_join, torch.cuda.Stream())
    for _ in range(20):
        for block in blocks:
            block["x"].normal_()
        graph.replay()
        for block, result in zip(blocks, results, strict=True):
            assert_same_bits(result, call(block, options=options))


@pytest.mark.slow
def test_the_first_call_of_a_process_can_be_captured(hopper, cuda_helpers):
    command = [cuda_helpers.client_program, "captured"]
    for process in run_together([([*command, *mode], {}) for mode in ([], ["few"], ["cublaslt"])]):
        assert_client_passed(process)
