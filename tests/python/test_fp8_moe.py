"""moe with quantised weights."""

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, sized
from blocks import DTYPES, assert_same_bits, random_values
from experts import GPT_OSS, moe_guarded, moe_with_rows, random_moe, rerouted
from fp8_blocks import (
    FORMATS,
    PRECISIONS,
    RECIPES,
    Reference,
    assert_fp8_right,
    fp8_moe,
    quantized,
    random_quantized,
    with_layout,
)
from guards import LAYOUTS, placed
from tilepipe import QuantizedTensor, _testing

BIASES = ("gate_up_bias", "down_bias")
KINDS = {
    "merged": {},
    "ungated": {"gated": False, "biases": BIASES, "activation": "relu2"},
    "interleaved": {"interleaved": True, "biases": BIASES} | GPT_OSS | {"limit": 1.0},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@every_kind
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe(tiled_device, recipe, kind):
    """Up starts in the middle of a block of scales."""
    assert_fp8_right(fp8_moe(tiled_device, recipe, 20, 144, 192, **kind))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_every_format(tiled_device, recipe, format, dtype):
    assert_fp8_right(fp8_moe(tiled_device, recipe, 9, 128, 128, format=format, dtype=dtype))


@every_kind
@pytest.mark.parametrize("tokens", [1, 8, 50, 128, 700, 4100])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_large_block(hopper, recipe, tokens, kind):
    assert_fp8_right(fp8_moe(hopper, recipe, tokens, 1024, 768, experts=16, top_k=4, **kind))


@every_kind
@pytest.mark.parametrize("recipe", RECIPES)
def test_odd_sizes(tiled_device, recipe, kind):
    block = fp8_moe(tiled_device, recipe, 11, 131, 77, outputs=45, experts=3, **kind)
    # The gate and up then meet inside 64 rows, which must share a scale.
    is_dequantised = recipe == "fp8_block" and kind == KINDS["merged"]
    assert_fp8_right(block, rounds=not is_dequantised)


@pytest.mark.parametrize("interleaved", [False, True], ids=["merged", "interleaved"])
@pytest.mark.parametrize(
    "recipes", [("fp8_block", None), (None, "mxfp8"), ("mxfp8", "fp8_row")], ids=str
)
def test_two_precisions_are_dequantised(tiled_device, recipes, interleaved):
    block = random_moe(tiled_device, 9, 136, 128, interleaved=interleaved, biases=BIASES)
    for name, recipe in zip(("gate_up", "down"), recipes, strict=True):
        block = quantized(block, recipe, names=[name]) if recipe else block
    assert_fp8_right(block, rounds=False)


def test_each_layer_has_its_own_recipe_and_format(tiled_device):
    block = fp8_moe(tiled_device, "fp8_row", 20, 144, 192)
    assert_fp8_right(quantized(block, "fp8_block", "e5m2", ["down"]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_the_layout_changes_no_bit(tiled_device, recipe, layout):
    block = fp8_moe(tiled_device, recipe, 6, 144, 64, experts=3)
    moved = {name: with_layout(block[name], layout, layout) for name in ("gate_up", "down")}
    result = moe_guarded(block | moved | {"x": placed(block["x"], layout)})
    assert_same_bits(result, assert_fp8_right(block))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_other_expert(tiled_device, recipe):
    block = fp8_moe(tiled_device, recipe, 9, 72, 64, experts=6)
    block |= {name: with_layout(block[name])[1::2] for name in ("gate_up", "down")}
    assert_fp8_right(block)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_skipped_slots_add_nothing(tiled_device, recipe):
    block = fp8_moe(tiled_device, recipe, 3, experts=8)
    block["expert_ids"] = torch.tensor([[0, -1], [8, 3], [-1, -1]], device=tiled_device)
    assert (assert_fp8_right(block)[2] == 0).all()


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_nan_in_padding_rows_changes_no_other_bit(tiled_device, recipe):
    block = fp8_moe(tiled_device, recipe, 8, 128, 64, experts=8, top_k=8)
    block["expert_ids"][5:], block["x"][5:] = 0, 0
    clean = assert_fp8_right(block)
    block["x"][5:] = torch.nan
    assert_same_bits(moe_guarded(block)[:5], clean[:5])


@pytest.mark.parametrize("empty", ["tokens", "hidden", "intermediate", "outputs", "experts"])
def test_an_empty_size(tiled_device, empty):
    sizes = {"tokens": 5, "hidden": 32, "intermediate": 64, "outputs": 24, "experts": 3}
    block = fp8_moe(tiled_device, "fp8_tensor", **sizes | {empty: 0}, biases=BIASES)
    assert_fp8_right(block, rounds=False)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_every_scheduler_gives_the_same_bits(tiled_device, recipe):
    block = fp8_moe(tiled_device, recipe, sized(tiled_device, cpu=12, gpu=3000), 128, 128)
    first = assert_fp8_right(block)
    for scheduler in SCHEDULERS:
        for pipelined in (True, False):
            options = tilepipe.Options(scheduler=scheduler, pipelined=pipelined)
            assert_same_bits(moe_guarded(block, options=options), first)
    assert_same_bits(moe_guarded(block, out=block["x"]), first)


@pytest.mark.parametrize("pairing", [None, "shared_tokens", "shared_weights"])
@pytest.mark.parametrize(
    ("recipe", "gated", "widths"),
    [
        ("fp8_block", True, (256, 64)),
        ("fp8_row", True, (256, 192)),
        ("fp8_block", False, (128, 128)),
        ("fp8_block", False, (256, 256)),
        ("mxfp8", True, (128, 128)),
        ("mxfp8", False, (128, 128)),
    ],
    ids=str,
)
def test_every_width_and_pairing(hopper, recipe, gated, widths, pairing):
    block = moe_with_rows(hopper, [3, 0, 300, 130, 70, 256], 400, 320, gated=gated)
    stage = {"pairing": pairing or "shared_weights", "group_rows": 2}
    plan = {
        "cluster_size": 2 if pairing else 1,
        "token_width": 128 if recipe == "mxfp8" else 0,
        "stages": [stage | {"tile_width": width} for width in widths],
    }
    assert_fp8_right(quantized(block, recipe), plan=plan)


@pytest.mark.parametrize("tokens", [4, 140])
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_every_candidate_plan(tiled_device, recipe, tokens):
    sizes = sized(tiled_device, cpu=(128, 64), gpu=(1024, 768))
    block = fp8_moe(tiled_device, recipe, tokens, *sizes, experts=2)
    plans = _testing.expert_plans(**block)
    assert len(plans) >= 3
    for plan in plans[:: sized(tiled_device, cpu=3, gpu=1)]:
        assert_fp8_right(rerouted(block), plan=plan)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_a_lost_signal_gives_nan_and_a_report(tiled_device, recipe):
    block = fp8_moe(tiled_device, recipe, 4, experts=1, top_k=1)
    options = tilepipe.Options(timeout_s=0.05, on_timeout="nan")
    # With more workers, the weighted sum's wait may be the first to run out.
    result = _testing.moe(**block, out=block["x"] * 0, dropped_ticket=0, workers=1, options=options)
    with pytest.raises(TimeoutError, match="of layer 0"):
        tilepipe.check()
    assert result.isnan().all()
    assert_fp8_right(block)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_an_expert_past_2_to_the_31(hopper, recipe):
    def last_of_75(weight):
        data = torch.zeros(75, *weight.shape[1:], dtype=torch.uint8, device=hopper)
        scales = weight.scales.new_zeros(75, *weight.scales.shape[1:])
        data[74], scales[74] = weight.data[0].view(torch.uint8), weight.scales[0]
        return QuantizedTensor(data.view(weight.data.dtype), scales, recipe)

    block = {
        "x": random_values(5, 7168, device=hopper),
        "gate_up": last_of_75(random_quantized((1, 4096, 7168), hopper, recipe)),
        "down": last_of_75(random_quantized((1, 256, 2048), hopper, recipe)),
        "expert_ids": torch.full((5, 1), 74, device=hopper),
        "expert_weights": torch.ones(5, 1, device=hopper),
        "activation": "silu",
    }
    for kernel in ("hopper", "decode"):
        result = tilepipe.moe(**block, options=tilepipe.Options(kernel=kernel))
        Reference(block, rounds=kernel == "hopper").assert_matches(result)
