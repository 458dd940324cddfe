"""What a call costs in memory and in host time."""

import statistics
import time

import pytest
import torch

import tilepipe
from blocks import random_mlp
from tilepipe import _testing

ALLOWANCE_BYTES = 64 << 20


def unfilled_mlp(device, tokens, hidden, intermediate, transposed=False):
    def weight(outputs, inputs):
        return empty(inputs, outputs).T if transposed else empty(outputs, inputs)

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=device)

    return {
        "x": empty(tokens, hidden),
        "up": weight(intermediate, hidden),
        "gate": weight(intermediate, hidden),
        "down": weight(hidden, intermediate),
        "residual": empty(tokens, hidden),
        "activation": "silu",
    }


@pytest.mark.parametrize("transposed", [False, True], ids=["out_in", "in_out"])
@pytest.mark.parametrize("tokens", [1, 128, 777, 16384])
def test_the_workspace_is_the_hidden_activations_and_an_allowance(tiled_device, tokens, transposed):
    block = unfilled_mlp(tiled_device, tokens, 4096, 14336, transposed)
    assert _testing.workspace_size(**block) <= 2 * tokens * 14336 + ALLOWANCE_BYTES


def test_a_workspace_also_serves_fewer_tokens(backend):
    block = unfilled_mlp(backend.device, 4100, 1024, 2816)
    sizes = [
        _testing.workspace_size(
            **block | {"x": block["x"][:tokens], "residual": None}, options=backend.options
        )
        for tokens in [*range(300), *range(300, 4100, 37)]
    ]
    assert sizes == sorted(sizes)


def test_a_call_takes_only_its_workspace_and_output_and_keeps_only_the_output(hopper):
    block = random_mlp(hopper, 1024, 1024, 2048)
    torch.cuda.reset_peak_memory_stats()

    def requested(moment):
        return torch.cuda.memory_stats()[f"requested_bytes.all.{moment}"]

    before = requested("current")
    result = tilepipe.mlp(**block)
    assert requested("peak") - before <= result.nbytes + 2 * 1024 * 2048 + ALLOWANCE_BYTES
    assert requested("current") - before <= result.nbytes


@pytest.mark.parametrize("tokens", [1, 4096])
def test_a_repeated_eager_call_takes_under_20_us_on_the_host(hopper, tokens, capsys):
    block = random_mlp(hopper, tokens, 1024, 2048)
    x, up, gate, down = (block[name] for name in ("x", "up", "gate", "down"))
    times_ns = []
    for _ in range(30):
        torch.cuda.synchronize()  # A full launch queue would make the host wait for the GPU.
        for _ in range(100):
            start_ns = time.perf_counter_ns()
            tilepipe.mlp(x, up, down, gate=gate, activation="silu")
            times_ns.append(time.perf_counter_ns() - start_ns)
    median_us = statistics.median(times_ns) / 1000
    with capsys.disabled():
        print(f"\nmedian host time of mlp with {tokens} tokens: {median_us:.1f} us")
    assert median_us < 20
