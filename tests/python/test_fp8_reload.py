"""A QuantizedTensor copies nothing, so data and scales that are reloaded in place are both seen."""

import copy
import io
import pickle

import pytest
import torch

import tilepipe
from blocks import assert_same_bits, random_values
from graphs import capture
from operators import compiled
from tilepipe import QuantizedTensor

SIZE = 256
# As checkpoints spell them.
SCALE_SHAPES = {"fp8_tensor": (), "fp8_row": (SIZE,), "fp8_block": (2, 1, 2, 1)}


@pytest.fixture(params=["float32", "bfloat16", "float16", "float8_e8m0fnu"])
def dtype(request):
    if not hasattr(torch, request.param):
        pytest.skip(f"this torch has no {request.param}")
    return getattr(torch, request.param)


def checkpoint(device, dtype, recipe="fp8_row", size=0.01):
    """One expert's data, and scales that are not contiguous."""
    data = torch.randn(1, SIZE, SIZE, device=device).to(torch.float8_e4m3fn)
    scales = size * (1 + torch.rand(1, *SCALE_SHAPES[recipe], 2, device=device))
    return data, scales.to(dtype)[..., 0]


def reload(data, scales, recipe="fp8_row"):
    """Returns what the two then stand for, with FP32 scales of its own."""
    new_data, new_scales = checkpoint(data.device, scales.dtype, recipe, size=0.05)
    data.copy_(new_data)
    scales.copy_(new_scales.view(scales.shape))
    return QuantizedTensor(new_data, new_scales.float(), recipe)


def every_use(x, experts):
    weight, ids = experts[0], x.new_zeros(len(x), 1, dtype=torch.int64)
    return [
        tilepipe.mlp(x, weight[128:], weight[:, 128:], gate=weight[:128], activation="silu"),
        tilepipe.chain(x, [weight, weight]),
        tilepipe.moe(x, experts, experts, ids, ids + 0.5, activation="relu", gated=False),
        *tilepipe.grouped_gemm([x, x], weight.chunk(2)),
    ]


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


@pytest.mark.parametrize("recipe", SCALE_SHAPES)
def test_every_call_and_view_is_wholly_new(device, dtype, recipe):
    parts, x = checkpoint(device, dtype, recipe), random_values(5, SIZE, device=device)
    weight = QuantizedTensor(*parts, recipe)
    views = [weight, weight[:1], weight.to(weight.device), copy.copy(weight)]
    every_use(x, weight)
    new = reload(*parts, recipe)
    for view in views:
        assert torch.equal(view.dequantize(), new.dequantize())
        assert_all_same(every_use(x, view), every_use(x, new))


def test_a_reload_through_the_weight_s_own_attributes(dtype):
    weight = QuantizedTensor(*checkpoint("cpu", dtype), "fp8_row")
    new = reload(weight.data, weight.scales)
    assert torch.equal(weight.dequantize(), new.dequantize())


def test_compiled_code_is_wholly_new(device, dtype):
    parts, x = checkpoint(device, dtype), random_values(5, SIZE, device=device)
    weight = QuantizedTensor(*parts, "fp8_row")[0]
    function = compiled(lambda x: tilepipe.chain(x, [weight]), device)
    function(x)
    new = reload(*parts)
    assert_same_bits(function(x), tilepipe.chain(x, [new[0]]))


def test_a_replay_is_wholly_new(hopper, dtype):
    parts, x = checkpoint(hopper, dtype), random_values(5, SIZE, device=hopper)
    weight = QuantizedTensor(*parts, "fp8_row")
    graph, results = capture(lambda: every_use(x, weight))
    new = reload(*parts)
    graph.replay()
    assert_all_same(results, every_use(x, new))


def test_a_parallel_block_is_wholly_old(dtype):
    (data, scales), x = checkpoint("cpu", dtype), random_values(5, SIZE, device="cpu")
    block, expected = (
        tilepipe.ParallelChain(
            [QuantizedTensor(data, each, "fp8_row")[0]] * 2,
            devices=["cpu"] * 2,
            strategy="pipeline",
            max_tokens=8,
        )
        for each in (scales, scales.float().clone())
    )
    reload(data, scales)
    assert_same_bits(block(x), expected(x))


def test_a_reload_before_the_backward_pass_is_noticed(dtype):
    parts, x = checkpoint("cpu", dtype), random_values(5, SIZE, device="cpu").requires_grad_()
    weight = QuantizedTensor(*parts, "fp8_row")[0]
    result = tilepipe.mlp(x, weight, weight, activation="relu")
    parts[1].copy_(parts[1].clone())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_copies_keep_the_values_and_what_they_share(dtype):
    parts = checkpoint("cpu", dtype)
    weight = QuantizedTensor(*parts, "fp8_row")
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    for loaded in (pickle.loads(pickle.dumps(weight)), torch.load(file, weights_only=True)):
        assert torch.equal(loaded.dequantize(), weight.dequantize())
    twin, twin_parts = copy.deepcopy((weight, parts))
    new = reload(*twin_parts)
    assert torch.equal(twin.dequantize(), new.dequantize())
