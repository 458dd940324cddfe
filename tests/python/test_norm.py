"""RMSNorm as the block's first stage."""

import dataclasses

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, each_kernel, sized
from blocks import (
    DTYPES,
    EXTRAS,
    assert_close,
    assert_right,
    assert_same_bits,
    call,
    call_guarded,
    random_mlp,
    reference,
)
from guards import placed
from tilepipe import _testing


def normed_mlp(device, tokens, hidden=128, intermediate=320, *, extras=("gate",), **keywords):
    """Its rows differ in size, so a scale that is missing or another row's shows."""
    block = random_mlp(device, tokens, hidden, intermediate, extras=extras, **keywords)
    block["x"].mul_(torch.empty(tokens, 1, device=device).uniform_(-3, 3).exp())
    weight = (torch.rand(hidden, device=device) + 0.5).to(block["x"].dtype)
    return block | {"norm_weight": placed(weight)}


@pytest.mark.parametrize("tokens", [0, 1, 31, 33, 64, 65, 129, 257, 777])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_token_count(backend, dtype, tokens):
    block = normed_mlp(backend.device, tokens, extras=EXTRAS, dtype=DTYPES[dtype])
    if tokens == 0:
        assert call(block, options=backend.options).shape == (0, 128)
    else:
        assert_right(block, options=backend.options)


@pytest.mark.parametrize("tokens", [2, 140])
@pytest.mark.parametrize("hidden", [1, 7, 100, 576, 1032, 8200])
def test_any_width(backend, hidden, tokens):
    block = normed_mlp(backend.device, tokens, hidden, 64, outputs=64)
    assert_right(block, options=backend.options)


def test_the_padding_of_a_row_is_not_part_of_it(backend):
    block = normed_mlp(backend.device, 5, 100)
    padded = block["x"].new_full((5, 104), torch.nan)
    padded[:, :100] = block["x"]
    assert_right(block | {"x": padded[:, :100]}, options=backend.options)


def test_strided_and_misaligned_operands(backend):
    block = normed_mlp(backend.device, 9)
    block["x"] = block["x"].T.contiguous().T
    block["norm_weight"] = block["norm_weight"].repeat_interleave(2)[1::2]
    assert_right(block, options=backend.options)


def test_eps_is_obeyed_and_a_row_of_zeros_stays_zero(backend):
    block = normed_mlp(backend.device, 4) | {"norm_eps": 25.0}
    block["x"][2] = 0
    assert not assert_right(block, options=backend.options)[2].any()


def test_the_residual_and_the_output_may_both_be_x(backend):
    block = normed_mlp(backend.device, 300)
    block["residual"] = block["x"]
    expected = reference(block)
    assert_close(call(block, out=block["x"], options=backend.options), expected)


def test_a_row_of_nan_leaves_the_others_alone(backend):
    block = normed_mlp(backend.device, 70)
    clean = call(block, options=backend.options)
    block["x"][1, 3] = torch.nan
    spoilt = call(block, options=backend.options)
    assert spoilt[1].isnan().all()
    others = torch.arange(70) != 1
    assert_same_bits(spoilt[others], clean[others])


@pytest.mark.parametrize("pipelined", [True, False])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler(tiled_device, scheduler, pipelined):
    options = tilepipe.Options(scheduler=scheduler, pipelined=pipelined)
    assert_right(normed_mlp(tiled_device, sized(tiled_device, cpu=300, gpu=3000)), options=options)


@pytest.mark.parametrize("tokens", [40, 400])
def test_candidate_plans_with_one_worker_too(tiled_device, tokens):
    block = normed_mlp(tiled_device, tokens, 512, 512)
    count = sized(tiled_device, cpu=4, gpu=40)
    for plan in _testing.candidate_plans(tokens, 512, 512, "silu", True, count):
        assert_right(block, plan=plan)
        assert_right(block, plan=plan, workers=1)


@each_kernel
def test_a_lost_signal_is_reported_and_the_next_call_works(tiled_device, options):
    block = normed_mlp(tiled_device, 3)
    impatient = dataclasses.replace(options, timeout_s=0.05, on_timeout="nan")
    # With more workers, a tile of the second layer may be the first to give up.
    result = call_guarded(block, options=impatient, dropped_ticket=0, workers=1)
    with pytest.raises(TimeoutError, match="waiting for the norm"):
        tilepipe.check()
    assert result.isnan().all()
    assert_right(block, options=options)


def test_a_graph_follows_new_input(gpu_backend):
    block = normed_mlp("cuda", 200, 2048, 1024)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(block, options=gpu_backend.options)
    for _ in range(50):
        block["x"].normal_()
        graph.replay()
        assert_close(result, reference(block))


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"norm_weight": torch.ones(127).bfloat16()}, ValueError, "norm_weight has 127 values"),
        ({"norm_weight": torch.ones(128)}, TypeError, "norm_weight is torch.float32"),
        ({"norm_weight": torch.ones(1, 128).bfloat16()}, ValueError, "but it must have one dim"),
        ({"norm_eps": -1.0}, ValueError, "norm_eps is -1"),
        ({"norm_eps": float("nan")}, ValueError, "norm_eps is nan"),
        ({"norm_eps": "small"}, TypeError, "norm_eps is of type str"),
    ],
)
def test_bad_input_is_refused(change, error, text):
    with pytest.raises(error, match=text):
        call(normed_mlp("cpu", 2) | change)
