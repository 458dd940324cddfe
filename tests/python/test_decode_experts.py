"""`moe` on the decode kernel."""

import pytest
import torch

import tilepipe
from backends import require_decode_kernel
from blocks import assert_close, assert_same_bits
from experts import assert_moe_right, moe_guarded, moe_reference, random_moe, rerouted, stacked
from fp8_blocks import exact_values, fp8_moe, random_quantized
from layers import decode_plan
from tilepipe import _testing

DECODE = tilepipe.Options(kernel="decode")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_decode_kernel()
    return request.param


def takes_it(block, **keywords):
    return _testing.route(**block, **keywords).plan.get("decode", False)


def test_it_takes_one_bf16_token(device):
    assert takes_it(random_moe(device, 1))
    assert not takes_it(random_moe(device, 2))
    assert takes_it(random_moe(device, 64), options=DECODE)
    assert not takes_it(random_moe(device, 65), options=DECODE)
    assert not takes_it(random_moe(device, 1, dtype=torch.float16), options=DECODE)
    assert not takes_it(random_moe(device, 1, biases=["down_bias"]), options=DECODE)
    assert not takes_it(random_moe(device, 1, 8, 8, experts=513), options=DECODE)


@pytest.mark.parametrize("recipe", ["fp8_block", "int4"])
def test_it_takes_two_tokens_of_quantised_experts(device, recipe):
    assert takes_it(fp8_moe(device, recipe, 2))
    assert not takes_it(fp8_moe(device, recipe, 3))


@pytest.mark.parametrize("cluster_size", [1, 2, 4])
@pytest.mark.parametrize("widths", [(8, 128), (48, 72), (128, 24)], ids=str)
@pytest.mark.parametrize("tokens", [1, 13, 40])
def test_every_tiling(device, tokens, widths, cluster_size):
    block = random_moe(device, tokens, 136, 584, experts=6, biases=["gate_up_bias"])
    assert_moe_right(block, plan=decode_plan(cluster_size, *widths))


@pytest.mark.parametrize("tokens", [3, 20, 64])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "recipes",
    [["fp8_block"] * 2, ["fp8_row", "fp8_tensor"], ["mxfp8"] * 2, [None, "fp8_row"]],
    ids=str,
)
def test_fp8_weights_are_read_as_they_are(device, recipes, interleaved, tokens):
    block = random_moe(device, tokens, 272, 304, experts=5, interleaved=interleaved)
    for name, recipe in zip(("gate_up", "down"), recipes, strict=True):
        block[name] = random_quantized(block[name].shape, device, recipe) if recipe else block[name]
    exact = {name: exact_values(block[name]) for name in ("gate_up", "down")}
    for overrides in ({"options": DECODE}, {"plan": decode_plan(2, 128, 128)}):
        assert_close(moe_guarded(block, **overrides), moe_reference(block | exact))


@pytest.mark.parametrize("layout", ["spaced", "experts_inside"])
def test_any_layout(device, layout):
    block = random_moe(device, 5)
    block |= {name: stacked(block[name], layout) for name in ("gate_up", "down")}
    assert_moe_right(block, options=DECODE)


def test_all_512_experts(device):
    block = random_moe(device, 64, 64, 16, experts=512, top_k=8)
    block["expert_ids"] = torch.randperm(512, device=device).view(64, 8)
    assert_moe_right(block, options=DECODE)


def test_skipped_and_repeated_ids(device):
    block = random_moe(device, 4, top_k=5)
    ids = [[-1, 4, 99, -7, -1], [2, 2, 2, 2, 2], [0, -1, 3, 0, 1 << 40], [1, 2, 3, 0, 1]]
    block["expert_ids"] = torch.tensor(ids, device=device)
    block["expert_weights"][0] = torch.nan
    assert_moe_right(block, options=DECODE)
    block["expert_ids"].fill_(-1)
    assert_moe_right(block, options=DECODE)


def test_other_tokens_choices_change_no_bit(device):
    block = random_moe(device, 8, 128, 448, experts=40, top_k=3)
    expected = moe_guarded(block, options=DECODE)[0]
    for _ in range(5):
        other = rerouted(block)
        for name in ("x", "expert_ids", "expert_weights"):
            other[name][0] = block[name][0]
        assert_same_bits(moe_guarded(other, options=DECODE)[0], expected)


@pytest.mark.parametrize("tokens", [2, 9, 32])
@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_row"])
def test_a_broken_fp8_expert_harms_only_its_own_tokens(device, recipe, tokens):
    block = fp8_moe(device, recipe, tokens, 256, 256, experts=5)
    block["expert_ids"][0], block["expert_ids"][1] = torch.arange(2), torch.arange(2, 4)
    is_spared = (block["expert_ids"] != 0).all(1)
    expected = moe_guarded(block, options=DECODE)[is_spared]
    for name in ("gate_up", "down"):
        block[name].data.view(torch.uint8)[0] = 0x7F
        block[name].scales[0] = torch.inf
    result = moe_guarded(block, options=DECODE)
    assert result[0].isnan().all()
    assert_same_bits(result[is_spared], expected)


@pytest.mark.parametrize("tokens", [1, 70])
def test_an_expert_map_translates_ids_in_both_passes(device, tokens):
    block = random_moe(device, tokens, experts=3, top_k=3)
    block["x"].requires_grad_()
    expert_map = torch.tensor([2, -1, 0, 7, 1], dtype=torch.int32, device=device)
    ids = torch.randint(-2, 7, (tokens, 3), device=device)
    ids[0, 0] = 4
    local = torch.where((ids >= 0) & (ids < 5), expert_map[ids.clamp(0, 4)], -1)
    mapped = tilepipe.moe(**block | {"expert_ids": ids}, expert_map=expert_map)
    direct = tilepipe.moe(**block | {"expert_ids": local})
    assert direct.any()
    assert_same_bits(mapped, direct)
    gradients = (torch.autograd.grad(each.sum(), block["x"])[0] for each in (mapped, direct))
    assert_close(next(gradients), next(gradients).double())
