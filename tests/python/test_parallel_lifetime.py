"""Parallel blocks among graphs, forks, bad links and full memory."""

import gc
import os
import sys
import time

import pytest
import torch

import tilepipe
from blocks import EXTRAS, assert_right, random_chain, random_mlp
from graphs import capture
from parallel_blocks import (
    STRATEGIES,
    assert_block_right,
    assert_matches,
    build,
    call_block,
    devices_for,
    weight_arguments,
    with_tokens,
)
from processes import run_alone
from tilepipe import _testing


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_replays_and_calls_on_several_streams_take_turns(hopper, strategy):
    problem = random_mlp(hopper, 700, 1024, 4096)
    options = tilepipe.Options(timeout_s=5, on_timeout="nan")
    block = build(problem, strategy, 4, max_tokens=700, options=options)
    cases = [with_tokens(problem, 700) for _ in range(3)]
    # With two calls in each, the order must hold to a graph's end.
    graphs = [
        capture(lambda case=case: [call_block(block, case) for _ in range(2)]) for case in cases[:2]
    ]
    streams = [torch.cuda.Stream() for _ in cases]
    for _ in range(10):
        for case in cases:
            case["x"].normal_()
        torch.cuda._sleep(5_000_000)  # All are queued before any starts.
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for (graph, _), stream in zip(graphs, streams, strict=False):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(streams[2]):
            eager = call_block(block, cases[2])
        tilepipe.check()
        for results, case in zip([graphs[0][1], graphs[1][1], [eager]], cases, strict=True):
            for result in results:
                assert_matches(result, case)


def test_a_graph_keeps_its_block_alive_and_no_longer(hopper):
    """The block takes 4 GiB, so other processes' allocations hardly count."""
    problem = random_mlp(hopper, 9, 64, 16384)
    block = build(problem, "pipeline", 2, max_tokens=1 << 17)
    graph, result = capture(lambda block=block: call_block(block, problem))
    del block
    gc.collect()
    others = [build(random_mlp(hopper, 9, 64, 16384), "pipeline", 2) for _ in range(3)]
    problem["x"].normal_()
    graph.replay()
    assert_matches(result, problem)

    del others
    free = torch.cuda.mem_get_info()[0]
    del graph
    end = time.monotonic() + 20
    while torch.cuda.mem_get_info()[0] < free + (2 << 30):
        assert time.monotonic() < end, "the block outlived its graph"
        time.sleep(0.01)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize(
    ("corrupted_tests", "remedy"),
    [(1, "runs over the driver's copies"), (2, "copies failed.*first device works alone")],
)
def test_the_fallback_from_a_corrupt_link_is_tested_too(
    tiled_device, count, corrupted_tests, remedy
):
    for kind, problem in [
        (_testing.ParallelMlp, random_mlp(tiled_device, 130, 72, 328, extras=EXTRAS)),
        (_testing.ParallelChain, random_chain(tiled_device, 130, [67, 200, 131, 256])),
    ]:
        with pytest.warns(RuntimeWarning, match=f"transfer self-test failed.*{remedy}"):
            block = kind(
                **weight_arguments(problem),
                devices=devices_for(tiled_device, count),
                max_tokens=130,
                separate_memories=True,
                corrupted_tests=corrupted_tests,
            )
        devices = {step.device for step in block.steps(130)}
        assert len(devices) == (count if corrupted_tests == 1 else 1)
        assert_block_right(block, problem)


def fork_with_a_block(device):
    problem = random_mlp(device, 9)
    block = build(problem, "pipeline", 2)
    assert_block_right(block, problem)
    if (child := os.fork()) == 0:
        del block
        gc.collect()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_block_right(block, problem)


@pytest.mark.slow
def test_a_forked_child_may_drop_a_block(tiled_device):
    run_alone(fork_with_a_block, tiled_device)


@pytest.mark.parametrize("max_sms", [1, 2, 3, 5, 7, 9])
def test_cublaslt_runs_on_few_sms(hopper, max_sms):
    options = tilepipe.Options(kernel="cublaslt", max_sms=max_sms)
    for tokens in (1, 70, 600):
        assert_right(random_mlp(hopper, tokens, 512, 1536, extras=EXTRAS), options=options)


def test_building_and_tuning_take_memory_back_from_the_cache(hopper):
    problem = random_mlp(hopper, 9)
    weights = weight_arguments(problem)
    for work in (
        lambda: tilepipe.ParallelMlp(**weights, devices=[0], max_tokens=9),
        lambda: tilepipe.tune(problem["x"], **weights, budget_s=0.1),
    ):
        torch.empty(1 << 30, dtype=torch.uint8, device=hopper)
        cached = torch.cuda.memory_reserved()
        work()
        assert torch.cuda.memory_reserved() < cached - (1 << 29)


def test_a_block_that_cannot_fit_raises_pytorchs_error(hopper):
    problem = random_mlp(hopper, 9, 1024, 4096)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        build(problem, "pipeline", 2, max_tokens=1 << 28)
    assert_block_right(build(problem, "pipeline", 2), problem)
