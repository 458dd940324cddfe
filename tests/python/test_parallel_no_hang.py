"""A parallel block cannot hang, and partitions are what they claim to be."""

import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
import torch

import tilepipe
from blocks import EXTRAS, random_mlp
from graphs import capture
from parallel_blocks import (
    FUSED_STRATEGIES,
    assert_block_right,
    assert_matches,
    assert_right_or_nan,
    build,
    call_block,
    devices_for,
    typical_mlp,
    weight_arguments,
    with_tokens,
)
from plans import RECORD_FIELDS, TILE_ROWS, ceil_div, uniform_plan
from processes import run_with_descendants
from tilepipe import _testing

each_fused_strategy = pytest.mark.parametrize("strategy", FUSED_STRATEGIES)
IMPATIENT = tilepipe.Options(timeout_s=0.25, on_timeout="nan")


def assert_right_or_reported(result, problem):
    try:
        tilepipe.check()
    except TimeoutError:
        assert_right_or_nan(result, problem)
    else:
        assert_matches(result, problem)


@each_fused_strategy
def test_a_device_that_never_runs_is_reported_once_and_later_calls_work(tiled_device, strategy):
    # The output is so narrow that device 0 makes all of it, or else the last device.
    problem = random_mlp(tiled_device, 200, 128, 512, outputs=64, extras=EXTRAS)
    block = build(problem, strategy, 4, options=IMPATIENT)
    steps = block.steps(200)
    producer = next(steps[index].device for step in steps for index in step.beside)
    assert_block_right(block, with_tokens(problem, 200))

    out = torch.zeros_like(problem["residual"])
    start = time.monotonic()
    call_block(block, problem, out=out, omitted_device=producer)
    with pytest.raises(TimeoutError, match="missed its deadline"):
        tilepipe.check()
    assert IMPATIENT.timeout_s <= time.monotonic() - start < 20 * IMPATIENT.timeout_s
    assert out.isnan().all()
    tilepipe.check()
    assert_block_right(block, with_tokens(problem, 200))


@pytest.mark.parametrize("favours_consumers", [False, True], ids=["equal", "favoured"])
@each_fused_strategy
def test_consumers_may_start_first(tiled_device, strategy, favours_consumers):
    problem = typical_mlp(tiled_device)
    block = build(problem, strategy, 4, options=IMPATIENT, favours_consumers=favours_consumers)
    assert_block_right(block, with_tokens(problem, 200))
    assert_right_or_reported(call_block(block, problem, consumers_first=True), problem)
    if tiled_device == "cuda":
        for first in (False, True):
            graph, result = capture(lambda f=first: call_block(block, problem, consumers_first=f))
            for _ in range(2):
                problem["x"].normal_()
                graph.replay()
                (assert_right_or_reported if first else assert_matches)(result, problem)
    assert_block_right(block, with_tokens(problem, 200))


@pytest.mark.slow
def test_with_one_hardware_queue_and_blocking_launches(hopper):
    command = [sys.executable, Path(__file__).with_name("parallel_client.py")]
    serial = {"CUDA_DEVICE_MAX_CONNECTIONS": "1", "CUDA_LAUNCH_BLOCKING": "1"}
    process = run_with_descendants(command, serial)
    assert process.returncode == 0, process.stdout
    assert "the results are right" in process.stdout


@pytest.mark.parametrize("cluster_size", [1, 2])
@each_fused_strategy
def test_forced_plans(tiled_device, strategy, cluster_size):
    problem = typical_mlp(tiled_device, extras=EXTRAS)
    block = build(problem, strategy, 4)
    steps = {index: step for index, step in enumerate(block.steps(300)) if step.kind == "fused"}
    assert all(len(step.plan["stages"]) == len(step.layers) for step in steps.values())
    for width in (128, 256):
        plans = {
            index: uniform_plan(len(step.layers), cluster_size, tile_width=width)
            for index, step in steps.items()
        }
        forced = {index: _testing.Overrides(plan=plan) for index, plan in plans.items()}
        assert_block_right(block, problem, steps=forced)


def recorded_steps(block, tokens, cluster_size):
    """Overrides for each fused step, with room for a record of each of its tasks."""
    overrides, records = {}, {}
    for index, step in enumerate(block.steps(tokens)):
        if step.kind != "fused":
            continue
        columns = sum(ceil_div(2 * outputs, 128) + 1 for _, outputs, _ in step.layers)
        shape = ((ceil_div(tokens, TILE_ROWS) + 1) * columns, len(RECORD_FIELDS))
        plan = uniform_plan(len(step.layers), cluster_size, tile_width=128)
        records[index] = torch.zeros(shape, dtype=torch.int64, device=block.device)
        overrides[index] = _testing.Overrides(plan=plan, records=records[index])
    return overrides, records


def take_sms_of_each_device(block, tokens, records):
    sms, steps = {}, block.steps(tokens)
    for index, each in records.items():
        fields = dict(zip(RECORD_FIELDS, each.cpu().T, strict=True))
        used = fields["worker"][fields["stored_ns"] != 0].tolist()
        sms.setdefault(steps[index].device, set()).update(used)
        each.zero_()
    return sms


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("count", range(1, 9))
def test_partitions_are_disjoint_in_calls_and_in_graphs(hopper, count, cluster_size):
    partitions = devices_for(hopper, count)
    assert [partition.index for partition in partitions] == list(range(count))
    (size,) = {partition.sms for partition in partitions}

    problem = random_mlp(hopper, 2048, 1024, 2048)
    block = build(problem, "pipeline", count, max_tokens=2048)
    overrides, records = recorded_steps(block, 2048, cluster_size)
    assert_block_right(block, problem, steps=overrides)
    eager = take_sms_of_each_device(block, 2048, records)
    graph, result = capture(lambda: call_block(block, problem, steps=overrides))
    graph.replay()
    assert_matches(result, problem)
    replayed = take_sms_of_each_device(block, 2048, records)

    used = [eager[device] | replayed[device] for device in range(count)]
    assert all(size / 2 < len(sms) <= size for sms in used), f"{size} SMs each, but ran on {used}"
    assert len(set().union(*used)) == sum(map(len, used)), f"the partitions overlap: {used}"


def test_partitions_and_blocks_give_their_memory_back(hopper):
    """Each block takes over 1 GiB. The median ignores what other processes do meanwhile."""
    problem = random_mlp(hopper, 9, 64, 8192)
    weights, free = weight_arguments(problem), []
    for _ in range(8):
        setup = {"devices": tilepipe.partitions(2), "strategy": "pipeline", "max_tokens": 1 << 17}
        assert_matches(tilepipe.ParallelMlp(**weights, **setup)(problem["x"]), problem)
        del setup
        free.append(torch.cuda.mem_get_info()[0])
    lost = [before - after for before, after in pairwise(free)]
    assert statistics.median(lost) < 1 << 29, f"bytes lost in each round: {lost}"


def test_blocks_on_threads_leave_no_thread_behind():
    problem = random_mlp("cpu", 9, 64, 256)

    def threads_after_one_block():
        assert_block_right(build(problem, "pipeline", 4), problem)
        return len(list(Path("/proc/self/task").iterdir()))

    counts = [threads_after_one_block() for _ in range(10)]
    assert counts[-1] < counts[0] + 8, counts
