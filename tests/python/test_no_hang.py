"""Rule 4: a call cannot hang."""

import dataclasses
import itertools
import time

import pytest
import torch

import tilepipe
from backends import OWN_KERNEL, SCHEDULERS, each_kernel, sized, sm_count
from blocks import (
    EXTRAS,
    assert_close,
    assert_right,
    call,
    call_guarded,
    call_overridden,
    poisoned_output,
    random_chain,
    random_mlp,
    reference,
    with_new_x,
)
from cuda_helpers import find_cuda_tool
from graphs import capture
from plans import TILE_ROWS, call_recorded, uniform_plan
from processes import assert_client_passed, run_together

WORKERS = {
    "1": lambda sms: 1,
    "2": lambda sms: 2,
    "sms-1": lambda sms: sms - 1,
    "sms+1": lambda sms: sms + 1,
    "4xsms": lambda sms: 4 * sms,
}
SHORT_TIMEOUT_S = 0.2
each_token_count = pytest.mark.parametrize("words", [[], ["few"]], ids=["many", "few"])


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)
def test_any_number_of_workers_finishes(tiled_device, workers, cluster_size):
    """There are more tickets than the most workers."""
    block = random_mlp(
        tiled_device, *sized(tiled_device, cpu=(260, 128, 256), gpu=(1500, 512, 1024))
    )
    plan = uniform_plan(cluster_size=cluster_size, tile_width=64, splits=2)
    assert_right(block, plan=plan, workers=workers(sm_count(tiled_device)))


@pytest.mark.parametrize("max_sms", [1, 3, 100])
@pytest.mark.parametrize("has_few_tokens", [False, True])
def test_max_sms_is_obeyed(tiled_device, max_sms, has_few_tokens):
    tokens, *widths = sized(tiled_device, cpu=(520, 128, 512), gpu=(2048, 512, 4096))
    block = random_mlp(tiled_device, 9 if has_few_tokens else tokens, *widths)
    result, records = call_recorded(block, options=tilepipe.Options(max_sms=max_sms))
    assert_close(result, reference(block))
    assert 1 <= len(records["worker"].unique()) <= max_sms


@each_kernel
@pytest.mark.parametrize("scheduler", ["auto", "dynamic", "single_tile"])
def test_a_partition_of_eight_sms_finishes(hopper, cuda_helpers, scheduler, options):
    blocks = [random_mlp(hopper, tokens, 1024, 2048) for tokens in (9, 1000)]
    outs = [poisoned_output(block) for block in blocks]
    torch.cuda.synchronize()
    stream, sms = cuda_helpers.partition_stream(8)
    assert sms < 32
    with torch.cuda.stream(stream):
        for block, out in zip(blocks, outs, strict=True):
            call(block, out=out, options=dataclasses.replace(options, scheduler=scheduler))
    stream.synchronize()
    for block, out in zip(blocks, outs, strict=True):
        assert_close(out, reference(block))


@pytest.mark.parametrize("free_sms", [16, 66])
@pytest.mark.parametrize(("tokens", "kernel"), [(9, "auto"), (9, OWN_KERNEL), (4096, "auto")])
def test_calls_finish_while_another_kernel_holds_most_sms(
    hopper, cuda_helpers, tokens, kernel, free_sms
):
    *streams, blocker_stream = (torch.cuda.Stream() for _ in range(3))
    blocks = [random_mlp(hopper, tokens, 1024, 2048) for _ in streams]
    outs = [poisoned_output(block) for block in blocks]

    def run_on_two_streams():
        for block, out, stream in zip(blocks, outs, streams, strict=True):
            with torch.cuda.stream(stream):
                call(block, out=out, options=tilepipe.Options(kernel=kernel))
        for stream in streams:
            stream.synchronize()

    torch.cuda.synchronize()
    run_on_two_streams()  # Loading a kernel could wait for the blocker.
    for block in blocks:
        block["x"].normal_()
    torch.cuda.synchronize()
    with cuda_helpers.holding_sms(sm_count(hopper) - free_sms, blocker_stream):
        run_on_two_streams()
    for block, out in zip(blocks, outs, strict=True):
        assert_close(out, reference(block))


def assert_one_timeout(message):
    with pytest.raises(TimeoutError, match=message):
        tilepipe.check()
    tilepipe.check()


def assert_first_tile_lost(result, block):
    """Its rows hold NaN. Other rows may have been given up too, but are never wrong."""
    assert result[:TILE_ROWS].isnan().all()
    expected = reference(block)
    assert_close(torch.where(result.isnan(), expected.to(result.dtype), result), expected)


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_lost_signal_is_reported_once_and_later_calls_work(tiled_device, scheduler, cluster_size):
    block = random_mlp(tiled_device, 300, extras=EXTRAS)
    plan = uniform_plan(cluster_size=cluster_size, tile_width=64)
    options = tilepipe.Options(scheduler=scheduler, timeout_s=SHORT_TIMEOUT_S, on_timeout="nan")
    result = call_guarded(block, plan=plan, options=options, dropped_ticket=0)
    assert_one_timeout(r"of layer 1 missed its deadline waiting for tile \([01], 0\) of layer 0")
    assert_first_tile_lost(result, block)
    assert_right(with_new_x(block), plan=plan, options=tilepipe.Options(scheduler=scheduler))


@pytest.mark.parametrize("pipelined", [True, False])
def test_a_lost_piece_of_a_sum_reaches_the_end_of_a_chain(tiled_device, pipelined):
    """ReLU must not turn the NaN into zero on the way."""
    block = random_chain(tiled_device, 140, [128, 192, 128, 64], activation="relu")
    plan = uniform_plan(3, tile_width=64, splits=2)
    options = tilepipe.Options(timeout_s=SHORT_TIMEOUT_S, on_timeout="nan", pipelined=pipelined)
    result = call_guarded(block, plan=plan, options=options, dropped_ticket=0)
    assert_one_timeout("missed its deadline")
    assert_first_tile_lost(result, block)
    assert_right(with_new_x(block), plan=plan)


def test_a_call_gives_up_after_one_timeout_and_not_one_for_each_tile(tiled_device):
    block = random_mlp(tiled_device, 8, 64, 64, outputs=16 * 200)
    options = tilepipe.Options(timeout_s=SHORT_TIMEOUT_S, on_timeout="nan")
    start = time.monotonic()
    call_overridden(
        block, plan=uniform_plan(tile_width=16), options=options, workers=1, dropped_ticket=0
    )
    assert_one_timeout("missed its deadline")
    assert SHORT_TIMEOUT_S <= time.monotonic() - start < 50 * SHORT_TIMEOUT_S


@pytest.mark.parametrize("tokens", [9, 140])
def test_a_call_queued_behind_a_failed_one_is_right(tiled_device, tokens):
    block = random_mlp(tiled_device, tokens)
    later = with_new_x(block)
    call_overridden(
        block,
        options=tilepipe.Options(timeout_s=SHORT_TIMEOUT_S, on_timeout="nan"),
        dropped_ticket=0,
    )
    result = call(later)
    assert_one_timeout("missed its deadline")
    assert_close(result, reference(later))


def test_each_replay_of_a_failing_graph_is_reported(hopper):
    block = random_mlp(hopper, 140)
    later = with_new_x(block)
    faulty = {
        "options": tilepipe.Options(timeout_s=SHORT_TIMEOUT_S, on_timeout="nan"),
        "dropped_ticket": 0,
    }
    plan = uniform_plan(tile_width=64)
    graph, results = capture(lambda: (call_overridden(block, plan=plan, **faulty), call(later)))
    for _ in range(2):
        later["x"].normal_()
        graph.replay()
        assert_one_timeout(r"waiting for tile \(0, 0\) of layer 0")
        assert_first_tile_lost(results[0], block)
        assert_close(results[1], reference(later))


@pytest.mark.slow
@each_token_count
def test_any_loading_mode_and_number_of_hardware_queues(hopper, cuda_helpers, words):
    names = ("CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING")
    mixes = itertools.product(("LAZY", "EAGER"), ("1", "8", "32"), ("0", "1"))
    settings = [dict(zip(names, mix, strict=True)) for mix in mixes]
    command = [cuda_helpers.client_program, "crowded", *words]
    processes = run_together([(command, setting) for setting in settings])
    for process, setting in zip(processes, settings, strict=True):
        assert_client_passed(process, setting)


TOOLS = {
    "compute-sanitizer": ["--tool", "memcheck", "--error-exitcode", "1"],
    # This section takes several passes, so each kernel is replayed with its memory restored.
    "ncu": ["--clock-control", "none", "--section", "SpeedOfLight"],
}
TOOL_REFUSALS = ("Device not supported", "ERR_NVGPUCTRPERM", "Failed to initialize the profiler")


@pytest.mark.slow
@pytest.mark.parametrize("tool", TOOLS)
@each_token_count
def test_under_tools_that_serialise_and_replay_kernels(hopper, cuda_helpers, tool, words):
    command = [find_cuda_tool(tool), *TOOLS[tool], cuda_helpers.client_program, *words]
    for mode in ([], ["unpipelined"]):  # Only one profiler can have the counters at a time.
        (process,) = run_together([([*command, *mode], {})], timeout_s=50)
        if any(refusal in process.stdout for refusal in TOOL_REFUSALS):
            pytest.skip(f"{tool} does not work on this machine: {process.stdout[:200]}")
        assert_client_passed(process)
