"""Rule 2: a call behaves like any CUDA kernel."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from backends import sized
from blocks import (
    EXTRAS,
    assert_close,
    assert_same_bits,
    call,
    poisoned_output,
    random_mlp,
    reference,
    with_new_x,
)
from tilepipe import _testing

CYCLES_PER_MS = 1_800_000


def sleep_on_stream(duration_ms):
    torch.cuda._sleep(duration_ms * CYCLES_PER_MS)


def packed(block):
    """The same block with all its tensors in one buffer, and that buffer."""
    tensors = {name: value for name, value in block.items() if torch.is_tensor(value)}
    buffer = torch.cat([tensor.flatten() for tensor in tensors.values()])
    parts = buffer.split([tensor.numel() for tensor in tensors.values()])
    views = {name: part.view_as(tensors[name]) for name, part in zip(tensors, parts, strict=True)}
    return block | views, buffer


def test_a_call_runs_where_its_tensors_lie(backend):
    block = random_mlp(backend.device, 4)
    expected = "cpu" if backend.device == "cpu" else backend.options.kernel
    assert _testing.route(**block, options=backend.options).backend == expected
    assert call(block, options=backend.options).device == block["x"].device


@pytest.mark.parametrize("width", [128, 131], ids=["in_place", "copied"])
def test_changed_weights_are_seen(backend, width):
    block, buffer = packed(random_mlp(backend.device, 20, width, extras=EXTRAS))
    call(block, options=backend.options)
    buffer.copy_(packed(random_mlp(backend.device, 20, width, extras=EXTRAS))[1])
    assert_close(call(block, options=backend.options), reference(block))


@pytest.mark.parametrize("width", [128, 131], ids=["in_place", "copied"])
def test_a_call_is_queued_on_the_current_stream_without_waiting(gpu_backend, width):
    block, buffer = packed(random_mlp("cuda", 200, width, extras=EXTRAS))
    later, later_buffer = packed(random_mlp("cuda", 200, width, extras=EXTRAS))
    # Loading a kernel may wait for the device, so everything runs once beforehand.
    call(block, options=gpu_backend.options)
    sleep_on_stream(1)
    torch.cuda.synchronize()

    stream, woken = torch.cuda.Stream(), torch.cuda.Event()
    with torch.cuda.stream(stream):
        sleep_on_stream(300)
        woken.record()
        buffer.copy_(later_buffer)
        result = call(block, options=gpu_backend.options)
    assert not woken.query(), "the call waited for earlier work"
    stream.synchronize()
    assert_close(result, reference(later))


@pytest.mark.parametrize("width", [256, 260], ids=["in_place", "copied"])
@pytest.mark.parametrize("tokens", [8, 512])
def test_nothing_is_read_before_an_early_trigger_has_finished(
    gpu_backend, cuda_helpers, tokens, width
):
    """The kernel before ours lets its dependants start, sleeps, and then writes every operand."""
    block, buffer = packed(random_mlp("cuda", tokens, width, 512, extras=EXTRAS))
    for _ in range(3):
        later, later_buffer = packed(random_mlp("cuda", tokens, width, 512, extras=EXTRAS))
        sleep_on_stream(2)  # Both launches are queued by the time that the first starts.
        cuda_helpers.copy_late(buffer, later_buffer, delay_us=200)
        result = call(block, options=gpu_backend.options)
        assert_close(result, reference(later))


@pytest.mark.parametrize("tokens", [8, 300])
def test_back_to_back_calls_see_each_other(backend, tokens):
    """Each call reads, and overwrites, what the one before it wrote."""
    hidden, intermediate = sized(backend.device, cpu=(64, 128), gpu=(1024, 2048))
    block = random_mlp(backend.device, tokens, hidden, intermediate, activation="relu", extras=())

    def iterate(after_each):
        state = block["x"].clone()
        if backend.device == "cuda":
            sleep_on_stream(2)
        for _ in range(20):
            call(block | {"x": state}, out=state, options=backend.options)
            after_each(state)
        return state

    assert_same_bits(iterate(lambda state: None), iterate(lambda state: state.sum().item()))


def test_calls_on_several_streams_may_overlap(gpu_backend):
    blocks = [random_mlp("cuda", tokens, 512, 2048) for tokens in (9, 300, 2048)]
    rounds = [[with_new_x(block) for block in blocks] for _ in range(10)]
    expected = [[call(block, options=gpu_backend.options) for block in each] for each in rounds]
    results = [[poisoned_output(block) for block in each] for each in rounds]
    streams = [torch.cuda.Stream() for _ in blocks]
    sleep_on_stream(20)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for each, outs in zip(rounds, results, strict=True):
        for block, out, stream in zip(each, outs, streams, strict=True):
            with torch.cuda.stream(stream):
                call(block, out=out, options=gpu_backend.options)
    torch.cuda.synchronize()
    for outs, wanted in zip(results, expected, strict=True):
        assert_same_bits(torch.cat(outs), torch.cat(wanted))


def test_calls_from_several_threads(backend):
    """On a GPU they share one stream, from threads that have made no CUDA call yet."""
    blocks = [random_mlp(backend.device, tokens) for tokens in (3, 70, 130, 260) * 8]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda block: call(block, options=backend.options), blocks))
    for block, result in zip(blocks, results, strict=True):
        assert_close(result, reference(block))


def test_other_python_threads_run_during_a_cpu_call():
    block = random_mlp("cpu", 4)
    slowly = {"delayed_stage": 0, "delay_ns": 500_000_000}
    worker = threading.Thread(target=_testing.mlp, kwargs=block | slowly)
    worker.start()
    turns = 0
    while worker.is_alive():
        time.sleep(0.005)
        turns += 1
    assert turns > 10


def test_the_current_device_neither_matters_nor_changes(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    for device in ("cuda:0", "cuda:1"):
        block = random_mlp(device, 130)
        assert_close(call(block, options=gpu_backend.options), reference(block))
        assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="up is on cuda:0 and x is on cuda:1"):
        call(block | {"up": block["up"].to("cuda:0")})
