"""A healthy call meets its deadlines, and a miss is heard of without `check`."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import tilepipe
from backends import sm_count
from blocks import assert_close, assert_right, call, call_overridden, random_mlp, reference
from graphs import capture
from parallel_blocks import assert_matches, build, call_block
from plans import uniform_plan
from processes import run_alone

IMPATIENT = tilepipe.Options(timeout_s=0.1)
THE_TILE = r"waiting for tile \(0, 0\) of layer 0"


def lose_a_tile(block, options=IMPATIENT):
    plan = uniform_plan(tile_width=64)
    return call_overridden(block, plan=plan, options=options, dropped_ticket=0)


def test_on_the_cpu_the_call_itself_raises():
    block = random_mlp("cpu", 9)
    with pytest.raises(TimeoutError, match=THE_TILE):
        lose_a_tile(block)
    assert_right(block)


@pytest.mark.parametrize("kernel", ["auto", "cublaslt"])
def test_on_a_gpu_the_next_call_raises_once(hopper, kernel):
    block = random_mlp(hopper, 9)
    assert lose_a_tile(block).isnan().all()
    with pytest.raises(TimeoutError, match=THE_TILE):
        call(block, options=tilepipe.Options(kernel=kernel))
    assert_right(block)


def test_tuning_does_not_swallow_a_miss(hopper):
    block = random_mlp(hopper, 9)
    lose_a_tile(block)
    with pytest.raises(TimeoutError, match=THE_TILE):
        tilepipe.tune(**block, budget_s=0.1)


def test_looking_for_a_miss_does_not_wait_for_the_gpu(hopper):
    block = random_mlp(hopper, 9)
    call(block)
    lose_a_tile(block, tilepipe.Options(timeout_s=1))
    result = call(block)
    assert not torch.cuda.current_stream().query()
    assert_close(result, reference(block))
    with pytest.raises(TimeoutError, match=THE_TILE):
        call(block)


def test_a_miss_stays_with_its_thread(hopper):
    block = random_mlp(hopper, 9)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lose_a_tile, block).result().isnan().all()
        assert_close(call(block), reference(block))
        with pytest.raises(TimeoutError, match=THE_TILE):
            tilepipe.check()
        with pytest.raises(TimeoutError, match=THE_TILE):
            thread.submit(call, block).result()
        assert_close(thread.submit(call, block).result(), reference(block))


def test_another_threads_check_does_not_hide_a_miss(tiled_device):
    block = random_mlp(tiled_device, 9)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(
            lose_a_tile, block, tilepipe.Options(timeout_s=0.1, on_timeout="nan")
        ).result()
        for check in (tilepipe.check, lambda: thread.submit(tilepipe.check).result()):
            with pytest.raises(TimeoutError, match=THE_TILE):
                check()
            check()


def test_a_parallel_block_raises_and_then_works(tiled_device):
    problem = random_mlp(tiled_device, 200, 128, 512, outputs=64)
    block = build(problem, "pipeline", 2, options=IMPATIENT)
    if tiled_device == "cpu":
        with pytest.raises(TimeoutError, match="another device"):
            call_block(block, problem, omitted_device=1)
    else:
        assert call_block(block, problem, omitted_device=1).isnan().all()
        # Both the block, in whichever thread, and the thread hear of it.
        with ThreadPoolExecutor(1) as thread, pytest.raises(TimeoutError, match="another device"):
            thread.submit(call_block, block, problem).result()
        with pytest.raises(TimeoutError, match="another device"):
            call(problem)
    assert_matches(call_block(block, problem), problem)


def replay_a_miss(is_parallel):
    problem = random_mlp("cuda", 200, 128, 512, outputs=64)
    if is_parallel:
        block = build(problem, "pipeline", 2, options=IMPATIENT)
        graph, _ = capture(lambda: call_block(block, problem, omitted_device=1))
    else:
        graph, _ = capture(lambda: lose_a_tile(problem))
    graph.replay()
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.cuda.synchronize()
    with pytest.raises(TimeoutError, match=r"tile \(\d, \d\) of .* missed its deadline"):
        tilepipe.check()


@pytest.mark.slow
@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_miss_in_a_replay_is_a_cuda_error(hopper, is_parallel):
    run_alone(replay_a_miss, is_parallel)


@pytest.mark.slow
def test_partitions_outwait_a_kernel_that_holds_their_sms(hopper, cuda_helpers):
    """The blocker takes the producer's partition, so only the consumer can start."""
    problem = random_mlp(hopper, 200, 1024, 2048)
    block = build(problem, "pipeline", 2)
    call_block(block, problem)
    torch.cuda.synchronize()
    stream, sms = cuda_helpers.partition_stream(tilepipe.partitions(2)[0].sms)
    assert sms < sm_count(hopper)
    with cuda_helpers.holding_sms(sms, stream, limit_s=30):
        result = call_block(block, problem)
        time.sleep(11)
    assert_matches(result, problem)


def wait_for_a_slow_tile():
    """Its producer sleeps for a fifth of the timeout, so a consumer nearly always waits."""
    block = random_mlp("cpu", 9, 64, 64)
    slow = {"delayed_stage": 0, "delay_ns": 100_000_000, "workers": 2}
    options = tilepipe.Options(timeout_s=0.5)
    print("waiting", flush=True)
    for _ in range(8):
        result = call_overridden(block, plan=uniform_plan(), options=options, **slow)
        assert_close(result, reference(block))


@pytest.mark.slow
def test_time_spent_suspended_does_not_count():
    code = "import test_deadlines; test_deadlines.wait_for_a_slow_tile()"
    command = [sys.executable, "-c", code]
    # A process group with a stopped member is hung up on if its shell exits meanwhile.
    with subprocess.Popen(
        command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        assert child.stdout.readline() == b"waiting\n"
        for _ in range(6):
            time.sleep(0.03)
            child.send_signal(signal.SIGSTOP)
            time.sleep(0.7)
            child.send_signal(signal.SIGCONT)
    assert child.returncode == 0
