"""Quantised experts that each meet few tokens."""

import pytest
import torch

import tilepipe
from backends import require_decode_kernel
from blocks import ACTIVATIONS, DTYPES, assert_close, assert_same_bits
from experts import GPT_OSS, moe_guarded, moe_reference, moe_with_rows, random_moe, rerouted
from four_bit_weights import KINDS
from fp8_blocks import exact_values, quantized
from graphs import capture
from guards import placed, poisoned
from tilepipe import QuantizedTensor, _testing

FORMATS = ["fp8_block", "fp8_row", "fp8_tensor", *(each for each in KINDS if each != "int4-32")]
WEIGHTS, BIASES = ("gate_up", "down"), ("gate_up_bias", "down_bias")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_decode_kernel()
    return request.param


def experts(device, format, tokens=9, hidden=1184, width=352, **keywords):
    """Neither width fills its last step."""
    return quantized(random_moe(device, tokens, hidden, width, **keywords), format)


def takes_it(block, **keywords):
    return _testing.route(**block, **keywords).backend == "gemv"


def assert_right(block, **keywords):
    assert takes_it(block)
    expected = moe_reference(block | {name: exact_values(block[name]) for name in WEIGHTS})
    result, served = moe_guarded(block, **keywords), (expected != 0).any(1)
    assert (result[~served] == 0).all()
    assert_close(result[served], expected[served])
    return result


def test_what_it_takes(device):
    block = experts(device, "mxfp4")
    assert takes_it(block)
    for settings in ({"kernel": "hopper"}, {"batch_invariant": True}, {"max_sms": 4}):
        assert not takes_it(block, options=tilepipe.Options(**settings))
    assert not takes_it(experts(device, "mxfp4", tokens=200))
    assert not takes_it(experts(device, "mxfp4", 2, 4096, 96))
    assert not takes_it(experts(device, "mxfp4", hidden=128))
    assert not takes_it(experts(device, "mxfp4", hidden=1176))
    assert not takes_it(experts(device, "fp8_row", dtype=torch.float16))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(device, format, interleaved):
    clamp = GPT_OSS | {"limit": 1.0} if interleaved else {}
    assert_right(experts(device, format, interleaved=interleaved, biases=BIASES, **clamp))


@pytest.mark.parametrize("format", FORMATS[3:])
def test_fp16(device, format):
    assert_right(experts(device, format, dtype=DTYPES["fp16"]))


def test_each_layer_has_its_own_format(device):
    assert_right(quantized(experts(device, "nvfp4"), "fp8_block", names=["down"]))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, activation, gated):
    sizes = {"hidden": 1024, "width": 512, "experts": 2, "tokens": 4}
    assert_right(experts(device, "int4", activation=activation, gated=gated, **sizes))


@pytest.mark.parametrize("format", ["fp8_block", "int4-64-zeros", "mxfp4"])
@pytest.mark.parametrize(
    ("hidden", "width", "outputs"), [(16416, 32, 4), (32, 11008, 36), (288, 96, 11012)], ids=str
)
def test_any_widths(device, hidden, width, outputs, format):
    assert_right(experts(device, format, 5, hidden, width, outputs=outputs, biases=BIASES))


@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
def test_any_number_of_rows_for_an_expert(device, format):
    rows = [1, 0, 8, 9, 0, 0, 16, 17, 0, 0, 41, *[0] * 9]
    assert_right(quantized(moe_with_rows(device, rows, 1024, 384), format))


@pytest.mark.parametrize("format", ["fp8_block", "int4", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 6, 64])
def test_a_real_size(decode_gpu, tokens, format):
    assert_right(experts(decode_gpu, format, tokens, 2880, 768, experts=16, top_k=4))


def test_a_scale_too_large_to_take_the_gain(device):
    block = experts(device, "mxfp4")
    weight = block["gate_up"]
    scales = weight.scales.clone()
    scales[:, ::3, 5] += 20
    block["gate_up"] = QuantizedTensor(weight.data, scales, "mxfp4")
    block["x"][:, 160:192] /= 2**20
    assert_right(block)


def test_skipped_ids_and_bad_rows_harm_no_other(device):
    block = experts(device, "nvfp4")
    block["expert_ids"][0], block["expert_ids"][1, 1] = -1, 99
    expected = assert_right(block)
    block["x"][2], block["expert_weights"][0] = torch.nan, torch.nan
    others = torch.arange(9, device=device) != 2
    assert_same_bits(moe_guarded(block)[others], expected[others])
    assert not moe_guarded(block | {"expert_ids": block["expert_ids"] * 0 - 1}).any()


def test_any_layout_of_x_and_out(device):
    block = experts(device, "int4")
    expected = assert_right(block)
    moved = block | {"x": placed(block["x"], "misaligned")}
    assert_same_bits(moe_guarded(moved, out=poisoned(9, 1184, expected, "transposed")), expected)
    assert_same_bits(tilepipe.moe(**block, out=block["x"]), expected)


def test_the_workspace_of_more_tokens_serves_it(device):
    block = experts(device, "fp8_block", 32)
    size = min(
        tilepipe.moe_workspace_size(**experts(device, "fp8_block", tokens))
        for tokens in (32, 33, 70)
    )
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    assert_same_bits(tilepipe.moe(**block, workspace=workspace), assert_right(block))


def test_a_graph_follows_new_routings(decode_gpu):
    block = experts(decode_gpu, "mxfp4", 16, experts=24, top_k=4)
    graph, result = capture(lambda: tilepipe.moe(**block))
    for _ in range(20):
        other = rerouted(block)
        for name in ("x", "expert_ids", "expert_weights"):
            block[name].copy_(other[name])
        graph.replay()
        assert_same_bits(result, tilepipe.moe(**block))
    assert_right(block)


def test_tuning_finds_nothing_to_choose(decode_gpu):
    report = tilepipe.tune_moe(**experts(decode_gpu, "int4"), budget_s=0.2)
    assert (report.backend, report.cache_file) == ("gemv", None)
    assert report.tuned_us == report.untuned_us > 0
