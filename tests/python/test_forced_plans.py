"""Every plan that the checker accepts is right, since the tuner may pick any of them."""

import random

import pytest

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
from plans import BLOCK_K, TILE_ROWS, ceil_div, uniform_plan
from tilepipe import _testing

THIRD_OF_RING_ROWS = 512


def random_stage(draw, tokens, inputs, width_step, cluster_size):
    k_blocks = ceil_div(inputs, BLOCK_K)
    tile_width = draw.randrange(width_step, 257, width_step)
    splits = draw.choice([1, draw.randint(1, min(8, k_blocks))])
    token_rows = TILE_ROWS if tokens > 64 else ceil_div(tokens, 8) * 8
    deepest = min(8, THIRD_OF_RING_ROWS // (token_rows + tile_width))
    return {
        "tile_width": tile_width,
        "splits": splits,
        "finisher_lead": draw.choice([0, draw.randint(0, k_blocks - splits)]),
        "slot_depth": draw.randint(1, deepest),
        "group_rows": cluster_size * draw.choice([1, 2, 3, 8]),
        "pairing": draw.choice(["shared_weights", "shared_tokens"]),
        "stream_weights": draw.choice([False, True]),
        "window_kib": draw.choice([1, 48, 192]),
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


@pytest.mark.parametrize("seed", range(150))
def test_a_random_plan(tiled_device, seed):
    draw = random.Random(seed)
    block = random_block(draw, tiled_device)
    plan = {"cluster_size": draw.choice([1, 2]), "stages": []}
    for layer, weight in enumerate(weights_of(block)):
        width_step = 16
        if draw.random() < 0.25:
            transpose_layer(block, layer)
            width_step = 128 if layer == 0 and "gate" in block else 64
        sizes = (len(block["x"]), weight.shape[1], width_step, plan["cluster_size"])
        plan["stages"].append(random_stage(draw, *sizes))
    options = tilepipe.Options(scheduler=draw.choice(SCHEDULERS), pipelined=draw.random() < 0.8)
    print(list(block["x"].shape), [list(w.shape) for w in weights_of(block)], list(block))
    print(plan, options)
    assert_right(block, plan=plan, options=options)


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("tile_width", range(16, 257, 16))
def test_each_tile_width(tiled_device, tile_width, cluster_size):
    for dtype, tokens in zip(DTYPES.values(), (260, 20), strict=True):
        block = random_mlp(tiled_device, tokens, 136, 328, outputs=520, extras=EXTRAS, dtype=dtype)
        assert_right(block, plan=uniform_plan(cluster_size=cluster_size, tile_width=tile_width))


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
        (uniform_plan(cluster_size=4), "cluster_size is 4"),
        (uniform_plan(tile_width=24), "tile_width is 24"),
        (uniform_plan(tile_width=272), "tile_width is 272"),
        (uniform_plan(splits=3), "splits is 3"),
        (uniform_plan(finisher_lead=2), "finisher_lead 2"),
        (uniform_plan(slot_depth=4), "slot_depth is 4"),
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
