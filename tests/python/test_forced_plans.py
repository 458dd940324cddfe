"""Every plan that the checker accepts is right, since the tuner may pick any of them."""

import random

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, sized
from blocks import (
    ACTIVATIONS,
    DTYPES,
    EXTRAS,
    assert_right,
    call_overridden,
    poisoned_output,
    random_chain,
    random_mlp,
    weights_of,
)
from guards import placed
from plans import BLOCK_K, RING_ROWS, RING_SLOTS, TILE_ROWS, ceil_div, swapped_plan, uniform_plan
from tilepipe import _testing

CLUSTER_SIZES = [1, 2]


def random_stage(draw, plan, tokens, inputs, width_step):
    k_blocks = ceil_div(inputs, BLOCK_K)
    tile_width = TILE_ROWS if plan["token_width"] else draw.randrange(width_step, 257, width_step)
    splits = draw.choice([1, draw.randint(1, min(8, k_blocks))])
    token_rows = plan["token_width"] or min(TILE_ROWS, ceil_div(tokens, 8) * 8)
    blocks_in_ring = RING_ROWS // (token_rows + tile_width)
    slot_depth = draw.choice([depth for depth in (1, 2, 4, 8) if 3 * depth <= blocks_in_ring])
    return {
        "tile_width": tile_width,
        "splits": splits,
        "finisher_lead": draw.choice([0, draw.randint(0, k_blocks - splits)]),
        "slot_depth": slot_depth,
        "group_rows": min(plan["cluster_size"], 2) * draw.choice([1, 2, 3, 8]),
        "pairing": draw.choice(["shared_weights", "shared_tokens"]),
        "stream_weights": draw.choice([False, True]),
        "window_kib": draw.choice([1, draw.randint(2, 191), 192]),
        "waiting_window_kib": draw.choice([0, 1, 56]),
        "stagger_slots": draw.randrange(min(RING_SLOTS, blocks_in_ring // slot_depth)),
    }


def random_block(draw, device):
    most_tokens, widest = sized(device, cpu=(520, 640), gpu=(700, 1200))
    tokens = draw.choice([draw.randint(1, 64), draw.randint(65, most_tokens)])
    widths = [draw.randrange(64, widest, 8) for _ in range(draw.choice([2, 3, 3, 3, 3, 5]))]
    dtype = draw.choice(list(DTYPES.values()))
    if len(widths) != 3:
        return random_chain(device, tokens, widths, dtype=dtype)
    return random_mlp(
        device,
        tokens,
        *widths[:2],
        outputs=widths[2],
        activation=draw.choice(list(ACTIVATIONS)),
        extras=draw.choice([(), ("gate",), ("up_bias", "down_bias", "residual"), EXTRAS]),
        dtype=dtype,
    )


def transpose_layer(block, layer):
    if "weights" in block:
        block["weights"][layer] = placed(block["weights"][layer], "transposed")
        return
    for name in block.keys() & ({"up", "gate"} if layer == 0 else {"down"}):
        block[name] = placed(block[name], "transposed")


def with_gate_and_up_in_one_tensor(block, first):
    """Fixes which of the two has the lower address."""
    if "gate" not in block:
        return block
    names = ["gate", "up"] if first == "gate" else ["up", "gate"]
    both = placed(torch.cat([block[name] for name in names]))
    return block | dict(zip(names, both.chunk(2), strict=True))


def assert_right_with_random_options(draw, block, plan):
    options = tilepipe.Options(scheduler=draw.choice(SCHEDULERS), pipelined=draw.random() < 0.8)
    print(list(block["x"].shape), [list(w.shape) for w in weights_of(block)], list(block))
    print(plan, options)
    assert_right(block, plan=plan, options=options)


@pytest.mark.parametrize("seed", range(150))
def test_a_random_plan(tiled_device, seed):
    draw = random.Random(seed)
    block = random_block(draw, tiled_device)
    plan = {"cluster_size": draw.choice(CLUSTER_SIZES), "token_width": 0, "stages": []}
    for layer, weight in enumerate(weights_of(block)):
        width_step = 16
        if draw.random() < 0.25:
            transpose_layer(block, layer)
            width_step = 128 if layer == 0 and "gate" in block else 64
        sizes = (len(block["x"]), weight.shape[1], width_step)
        plan["stages"].append(random_stage(draw, plan, *sizes))
    assert_right_with_random_options(draw, block, plan)


@pytest.mark.parametrize("seed", range(1000, 1100))
def test_a_random_swapped_plan(tiled_device, seed):
    draw = random.Random(seed)
    block = random_block(draw, tiled_device)
    block = with_gate_and_up_in_one_tensor(block, first=draw.choice(["gate", "up"]))
    tokens = len(block["x"])
    token_width = 8 * draw.randint(1, min(32, ceil_div(tokens, 8)))
    plan = {"cluster_size": draw.choice(CLUSTER_SIZES), "token_width": token_width}
    plan["stages"] = [
        random_stage(draw, plan, tokens, weight.shape[1], TILE_ROWS) for weight in weights_of(block)
    ]
    assert_right_with_random_options(draw, block, plan)


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("tile_width", range(16, 257, 16))
def test_each_tile_width(tiled_device, tile_width, cluster_size):
    for dtype, tokens in zip(DTYPES.values(), (260, 20), strict=True):
        block = random_mlp(tiled_device, tokens, 136, 328, outputs=520, extras=EXTRAS, dtype=dtype)
        assert_right(block, plan=uniform_plan(cluster_size=cluster_size, tile_width=tile_width))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("token_width", range(8, 257, 8))
def test_each_token_width(tiled_device, token_width, dtype):
    """Three token tiles, the last one ragged, with the gate and without."""
    sizes = (tiled_device, 2 * token_width + 5, 136, 328)
    gated = random_mlp(*sizes, outputs=264, extras=EXTRAS, dtype=dtype)
    plain = random_mlp(*sizes, outputs=264, extras=("up_bias", "down_bias"), dtype=dtype)
    assert_right(with_gate_and_up_in_one_tensor(gated, "gate"), plan=swapped_plan(token_width))
    assert_right(
        with_gate_and_up_in_one_tensor(gated, "up"),
        plan=swapped_plan(token_width, cluster_size=2, splits=2),
    )
    assert_right(plain, plan=swapped_plan(token_width, cluster_size=2, pairing="shared_tokens"))


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("token_width", [8, 72, 256])
def test_the_longest_chain_swapped(tiled_device, token_width, splits):
    block = random_chain(tiled_device, 251, [136, 200, 72, 264, 128, 88, 392, 136, 77])
    assert_right(block, plan=swapped_plan(token_width, 8, splits=splits))


@pytest.mark.parametrize("window_kib", [1, 64, 192])
@pytest.mark.parametrize(("tokens", "tile_width"), [(1, 16), (16, 48), (32, 32)])
def test_the_deepest_slots(tiled_device, tokens, tile_width, window_kib):
    """K is no multiple of a slot, and its pieces are none either."""
    block = random_mlp(tiled_device, tokens, 1224, 712, outputs=200, extras=EXTRAS)
    stage = {"tile_width": tile_width, "slot_depth": 8, "window_kib": window_kib}
    for splits in (1, 2):
        assert_right(block, plan=uniform_plan(splits=splits, **stage))


@pytest.mark.parametrize("tokens", [3, 40, 136, 300, 520])
@pytest.mark.parametrize("gate_kind", ["other_stride", "up_itself"])
def test_a_gate_that_cannot_alternate_with_up(tiled_device, gate_kind, tokens):
    block = random_mlp(tiled_device, tokens, *sized(tiled_device, cpu=(128, 320), gpu=(1024, 4096)))
    block["gate"] = block["up"] if gate_kind == "up_itself" else placed(block["gate"], "padded")
    assert_right(block)
    with pytest.raises(ValueError, match="token_width is set"):
        call_overridden(block, plan=swapped_plan(8))


@pytest.mark.parametrize("tokens", [4, 300])
def test_the_planners_candidates(tiled_device, tokens):
    hidden, intermediate = sized(tiled_device, cpu=(256, 512), gpu=(2048, 4096))
    plans = _testing.candidate_plans(tokens, hidden, intermediate, "silu", True, 8)
    assert len(plans) > 1
    block = random_mlp(tiled_device, tokens, hidden, intermediate)
    for plan in plans:
        assert_right(block, plan=plan)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (uniform_plan(3), "3 stages, but the chain has 2 layers"),
        (uniform_plan(cluster_size=3), "cluster_size is 3"),
        (uniform_plan(tile_width=24), "tile_width is 24"),
        (uniform_plan(tile_width=272), "tile_width is 272"),
        (uniform_plan(splits=3), "splits is 3"),
        (uniform_plan(finisher_lead=2), "finisher_lead 2"),
        (uniform_plan(slot_depth=4), "slot_depth is 4"),
        (uniform_plan(tile_width=16, slot_depth=3), "slot_depth is 3"),
        (uniform_plan(window_kib=193), "window_kib is 193"),
        (swapped_plan(12), "token_width is 12"),
        (swapped_plan(144), "token_width is 144"),
        (uniform_plan(tile_width=64) | {"token_width": 8}, "tile_width is 64"),
        (uniform_plan(group_rows=0), "group_rows is 0"),
        (uniform_plan(pairing="diagonal"), "pairing is 'diagonal'"),
        ({"cluster_size": 1}, "malformed"),
    ],
)
def test_an_unfit_plan_is_refused(tiled_device, plan, message):
    block = random_mlp(tiled_device, 130)
    out = poisoned_output(block)
    with pytest.raises(ValueError, match=message):
        call_overridden(block, out=out, plan=plan)
    assert out.isnan().all()
