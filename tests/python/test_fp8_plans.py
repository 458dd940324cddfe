"""Quantised weights under every plan and scheduler, in graphs, and when a signal is lost."""

import dataclasses
import random

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, each_kernel, sized
from blocks import (
    ACTIVATIONS,
    DTYPES,
    EXTRAS,
    assert_same_bits,
    call_guarded,
    call_overridden,
    random_mlp,
)
from fp8_blocks import (
    FORMATS,
    PRECISIONS,
    RECIPES,
    Reference,
    assert_fp8_right,
    fp8_chain,
    fp8_mlp,
    fp8_moe,
    quantized,
    run_public,
)
from graphs import capture
from plans import RING_ROWS, RING_SLOTS, call_recorded, ceil_div, swapped_plan, uniform_plan
from tilepipe import _testing

FP8_WIDTHS = [32, 64, 128, 192, 256]
PAIRINGS = {
    "alone": {"cluster_size": 1},
    "shared_tokens": {"cluster_size": 2, "pairing": "shared_tokens"},
    "shared_weights": {"cluster_size": 2, "pairing": "shared_weights"},
}
every_pairing = pytest.mark.parametrize("pairing", PAIRINGS.values(), ids=PAIRINGS)


def plan_of(widths, cluster_size=1, **stage):
    stages = [{"tile_width": width} | stage for width in widths]
    return {"cluster_size": cluster_size, "stages": stages}


@pytest.mark.parametrize("width", FP8_WIDTHS, ids="width{}".format)
def test_every_fp8_width(tiled_device, width):
    assert_fp8_right(fp8_chain(tiled_device, "fp8_block", 9, [272, 400]), plan=plan_of([width]))


@every_pairing
@pytest.mark.parametrize("tokens", [5, 300], ids="tokens{}".format)
@pytest.mark.parametrize("splits", [1, 3], ids="splits{}".format)
@pytest.mark.parametrize("width", FP8_WIDTHS, ids="width{}".format)
@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_row"])
def test_one_fp8_layer_in_every_tiling(hopper, recipe, width, splits, tokens, pairing):
    block = fp8_chain(hopper, recipe, tokens, [912, 712])
    assert_fp8_right(block, plan=plan_of([width], splits=splits, **pairing))


@every_pairing
@pytest.mark.parametrize("splits", [1, 2], ids="splits{}".format)
@pytest.mark.parametrize("kind", ["plain128", "plain256", "gated256"])
def test_every_width_that_writes_fp8(tiled_device, kind, splits, pairing):
    extras = EXTRAS if kind.startswith("gated") else ("up_bias",)
    sizes = sized(tiled_device, cpu=(20, 144, 328), gpu=(300, 528, 712))
    block = fp8_mlp(tiled_device, "fp8_block", *sizes, extras=extras)
    assert_fp8_right(block, plan=plan_of([int(kind[-3:]), 128], splits=splits, **pairing))


@pytest.mark.parametrize("width", [128, 256], ids="width{}".format)
@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_row"])
def test_every_gated_width_that_writes_16_bits(tiled_device, recipe, width):
    block = quantized(random_mlp(tiled_device, 70, 144, 328), recipe, names=["gate", "up"])
    assert_fp8_right(block, plan=plan_of([width]))


@pytest.mark.parametrize("width", [8, 40, 128], ids="token_width{}".format)
def test_some_mxfp8_token_widths(tiled_device, width):
    block = fp8_mlp(tiled_device, "mxfp8", min(width + 9, 130), 144, 100, extras=EXTRAS)
    assert_fp8_right(block, plan=swapped_plan(width))


@every_pairing
@pytest.mark.parametrize("extras", [("down_bias",), EXTRAS], ids=["plain", "gated"])
@pytest.mark.parametrize("width", range(8, 129, 8), ids="token_width{}".format)
def test_every_mxfp8_token_width(hopper, width, extras, pairing):
    block = fp8_mlp(hopper, "mxfp8", 3 * width - 3, 400, 332, extras=extras)
    assert_fp8_right(block, plan=swapped_plan(width, **pairing))


@pytest.mark.parametrize(
    ("recipe", "tokens", "stage"),
    [
        ("fp8_block", 8, {"slot_depth": 2}),
        ("fp8_block", 8, {"tile_width": 32, "slot_depth": 8}),
        ("fp8_block", 50, {"tile_width": 64, "slot_depth": 4}),
        ("fp8_block", 300, {"slot_depth": 2, "stagger_slots": 2}),
        ("fp8_block", 300, {"tile_width": 256, "stagger_slots": 3}),
        ("fp8_row", 300, {"tile_width": 64, "stagger_slots": 7}),
        ("fp8_row", 300, {"splits": 8, "finisher_lead": 2}),
        ("fp8_tensor", 300, {"window_kib": 1, "stream_weights": True}),
        ("mxfp8", 8, {"slot_depth": 2}),
        ("mxfp8", 64, {"slot_depth": 2, "splits": 3}),
        ("mxfp8", 300, {"splits": 8, "finisher_lead": 2}),
        ("mxfp8", 300, {"window_kib": 1, "stream_weights": True}),
    ],
    ids=str,
)
def test_the_settings_of_the_ring(hopper, recipe, tokens, stage):
    """No depth divides the eleven K blocks, and few workers take many tasks each."""
    plan = uniform_plan(1, 2, **{"tile_width": 128} | stage)
    plan["token_width"] = min(tokens, 128) if recipe == "mxfp8" else 0
    assert_fp8_right(fp8_chain(hopper, recipe, tokens, [1296, 1000]), plan=plan, workers=2)


def random_stage(draw, plan, tokens, inputs, widths):
    k_blocks, width = ceil_div(inputs, 128), draw.choice(widths)
    splits = draw.choice([1, draw.randint(1, min(8, k_blocks))])
    token_rows = 2 * plan["token_width"] or min(128, ceil_div(tokens, 8) * 8)
    blocks_in_ring = RING_ROWS // (token_rows + width)
    depth = draw.choice([depth for depth in (1, 2, 4, 8) if 3 * depth <= blocks_in_ring])
    slots = 1 if plan["token_width"] else min(RING_SLOTS, blocks_in_ring // depth)
    return {
        "tile_width": width,
        "splits": splits,
        "finisher_lead": draw.choice([0, draw.randint(0, k_blocks - splits)]),
        "slot_depth": depth,
        "group_rows": plan["cluster_size"] * draw.choice([1, 2, 3, 8]),
        "pairing": draw.choice(["shared_weights", "shared_tokens"]),
        "window_kib": draw.choice([1, draw.randint(2, 191), 192]),
        "waiting_window_kib": draw.choice([0, 1, 56]),
        "stagger_slots": draw.randrange(slots),
    }


def assert_a_random_plan_is_right(device, recipe, seed):
    draw = random.Random(f"{recipe} {seed}")
    most_tokens, widest = sized(device, cpu=(200, 400), gpu=(700, 1500))
    tokens = draw.choice([draw.randint(1, 64), draw.randint(65, most_tokens)])
    hidden, intermediate, outputs = (draw.randrange(64, widest, 4) for _ in range(3))
    block = fp8_mlp(
        device,
        recipe,
        tokens,
        hidden,
        intermediate,
        outputs=outputs,
        format=draw.choice(list(FORMATS)),
        activation=draw.choice(list(ACTIVATIONS)),
        extras=draw.choice([(), ("gate",), ("up_bias", "down_bias", "residual"), EXTRAS]),
        dtype=draw.choice(list(DTYPES.values())),
    )
    plan = {"cluster_size": draw.choice([1, 2]), "token_width": 0}
    widths = [[256] if "gate" in block else [128, 256], FP8_WIDTHS]
    if recipe == "mxfp8":
        plan["token_width"] = 8 * draw.randint(1, min(16, ceil_div(tokens, 8)))
        widths = [[128], [128]]
    layers = zip((hidden, intermediate), widths, strict=True)
    plan["stages"] = [random_stage(draw, plan, tokens, *layer) for layer in layers]
    options = tilepipe.Options(scheduler=draw.choice(SCHEDULERS), pipelined=draw.random() < 0.8)
    print(list(block), block["up"], block["x"].dtype, options)
    assert_fp8_right(block, plan=plan, options=options)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_random_plan(tiled_device, recipe, seed):
    assert_a_random_plan_is_right(tiled_device, recipe, seed)


@pytest.mark.parametrize("seed", range(5, 30))
@pytest.mark.parametrize("recipe", RECIPES)
def test_more_random_plans(hopper, recipe, seed):
    assert_a_random_plan_is_right(hopper, recipe, seed)


@pytest.mark.parametrize(
    ("recipe", "plan", "message"),
    [
        ("fp8_block", plan_of([128, 128]), "stage 0, tile_width is 128.* multiple of 256"),
        ("fp8_block", plan_of([256, 96]), "stage 1, tile_width is 96.* 32 or a multiple of 64"),
        ("fp8_block", plan_of([256, 64], splits=2), "some of the 1 K blocks"),
        ("fp8_row", swapped_plan(8), "must be 0 for FP8 weights"),
        ("mxfp8", plan_of([128, 128]), "MXFP8 weights need a token_width"),
        ("mxfp8", swapped_plan(8, stagger_slots=1), "stagger_slots of 0"),
        ("mxfp8", swapped_plan(136), "token_width is 136.* up to 128"),
    ],
)
def test_a_plan_that_the_precision_cannot_run_is_refused(tiled_device, recipe, plan, message):
    with pytest.raises(ValueError, match=message):
        call_guarded(fp8_mlp(tiled_device, recipe, 140, 128, 128), plan=plan)


@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_one_plan_gives_the_same_bits_however_it_is_run(tiled_device, recipe, options):
    tokens = 20 if options.kernel == "decode" else sized(tiled_device, cpu=20, gpu=300)
    sizes = sized(tiled_device, cpu=(256, 256), gpu=(1024, 2048))
    block = fp8_mlp(tiled_device, recipe, tokens, *sizes, extras=EXTRAS)
    plan = _testing.route(**block, options=options).plan
    first = assert_fp8_right(block, options=options)
    for scheduler in SCHEDULERS:
        for pipelined in (True, False):
            other = dataclasses.replace(options, scheduler=scheduler, pipelined=pipelined)
            assert_same_bits(call_guarded(block, plan=plan, options=other), first)
    for stage in (0, 1):
        slowed = {"delayed_stage": stage, "delay_ns": 200_000}
        assert_same_bits(call_guarded(block, options=options, **slowed), first)
    for _ in range(sized(tiled_device, cpu=1, gpu=100)):
        assert_same_bits(tilepipe.mlp(**block, options=options), first)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_every_tile_leaves_a_record(tiled_device, recipe):
    block = fp8_mlp(tiled_device, recipe, 8, 256, 384, extras=())
    plan = swapped_plan(8) if recipe == "mxfp8" else plan_of([128, 128])
    result, records = call_recorded(block, plan=plan)
    Reference(block).assert_matches(result)
    assert (records["multiplied_ns"] != 0).sum() == 3 + 2


@pytest.mark.parametrize(
    ("recipe", "ticket", "awaited"),
    [
        ("fp8_block", 3, "its tokens"),
        ("fp8_block", 8 + 1, r"tile \(0, 1\) of layer 0"),
        ("mxfp8", 1, r"tile \(0, 1\) of layer 0"),
    ],
    ids=["fp8-tokens", "fp8-hidden", "mxfp8-hidden"],
)
def test_a_lost_signal_gives_nan_and_a_report(tiled_device, recipe, ticket, awaited):
    """With FP8, each of the eight tokens is first quantised by a ticket of its own."""
    block = fp8_mlp(tiled_device, recipe, 8, 256, 384, extras=())
    plan = swapped_plan(8) if recipe == "mxfp8" else plan_of([128, 128])
    lossy = {
        "dropped_ticket": ticket,
        "workers": 1,
        "options": tilepipe.Options(timeout_s=0.05, on_timeout="nan"),
    }
    result = call_overridden(block, plan=plan, out=torch.zeros_like(block["x"]), **lossy)
    with pytest.raises(TimeoutError, match=awaited):
        tilepipe.check()
    assert result.isnan().all()
    assert_fp8_right(block, plan=plan)


@pytest.mark.parametrize(("tokens", "kernel"), [(8, "auto"), (8, "hopper"), (300, "auto")])
@pytest.mark.parametrize("kind", ["mlp", "copied", "mixed", "dequantised", "moe"])
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_replays_follow_the_input(hopper, recipe, kind, tokens, kernel):
    block = fp8_mlp(hopper, recipe, tokens, 131 if kind == "copied" else 1024, 2048)
    if kind == "mixed":
        block["down"] = block["down"].dequantize(torch.bfloat16)
    if kind == "moe":
        block = fp8_moe(hopper, recipe, tokens, 512, 256)
    options = tilepipe.Options(kernel="cublaslt" if kind == "dequantised" else kernel)
    graph, result = capture(lambda: run_public(block, options=options))
    for replay in range(20):
        block["x"].normal_(std=1 + replay % 3)
        graph.replay()
        assert_same_bits(result, run_public(block, options=options))
    rounds = kind == "moe" or (kind != "dequantised" and (tokens > 32 or kernel == "hopper"))
    Reference(block, rounds).assert_matches(result)
