"""Rule 5: the same input gives the same bits."""

import pytest
import torch

import tilepipe
from backends import OWN_KERNEL, SCHEDULERS, sized
from blocks import (
    DTYPES,
    EXTRAS,
    assert_right,
    assert_same_bits,
    bits,
    call,
    call_guarded,
    random_mlp,
    reference,
    with_new_x,
)
from plans import BLOCK_K, uniform_plan


@pytest.mark.parametrize("tokens", [1, 200])
def test_repeated_calls(backend, tokens):
    hidden, intermediate, runs = sized(backend.device, cpu=(128, 1024, 10), gpu=(1024, 8192, 100))
    block = random_mlp(backend.device, tokens, hidden, intermediate, extras=EXTRAS)
    first = assert_right(block, options=backend.options)
    results = torch.stack([call(block, options=backend.options) for _ in range(runs)])
    assert_same_bits(results, first.expand_as(results))


@pytest.mark.parametrize("k_blocks", [5, 7, 11])
def test_alternating_inputs_where_k_does_not_fill_the_ring(tiled_device, k_blocks):
    """A missing fence, or a slot reused too early, shows as a rare change in a few bits."""
    tokens, hidden, runs = sized(tiled_device, cpu=(260, 64, 10), gpu=(4096, 1024, 2000))
    block = random_mlp(tiled_device, tokens, hidden, k_blocks * BLOCK_K)
    blocks = [block, with_new_x(block)]
    options = tilepipe.Options(kernel=OWN_KERNEL)
    expected = [bits(assert_right(each, options=options)) for each in blocks]
    changed = torch.zeros((), dtype=torch.bool, device=tiled_device)
    for run in range(runs):
        changed |= (bits(call(blocks[run % 2], options=options)) != expected[run % 2]).any()
    assert not changed


@pytest.mark.parametrize("cluster_size", [1, 2])
def test_one_plan_gives_the_same_bits_however_it_is_scheduled(tiled_device, cluster_size):
    block = random_mlp(tiled_device, 140, 512, 576, extras=EXTRAS)
    plan = uniform_plan(cluster_size=cluster_size, tile_width=128, splits=4)
    first = assert_right(block, plan=plan)
    variations = [
        *({"options": tilepipe.Options(scheduler=scheduler)} for scheduler in SCHEDULERS),
        {"options": tilepipe.Options(pipelined=False)},
        {"workers": 2},
        # These change the order in which the pieces of a sum arrive.
        {"workers": 16, "delayed_stage": 0, "delay_ns": 500_000},
        {"workers": 16, "delayed_stage": 1, "delay_ns": 500_000},
    ]
    for variation in variations:
        assert_same_bits(call_guarded(block, plan=plan, **variation), first)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("splits", [1, 8])
def test_sums_are_in_fp32(tiled_device, splits, dtype):
    """The halves of K nearly cancel, so a sum rounded to 16 bits on the way loses the result."""
    depth = 16384
    x = torch.randint(8, 16, (16, depth), device=tiled_device).to(dtype)
    weight = torch.randint(8, 16, (64, depth), device=tiled_device).to(dtype)
    weight[:, depth // 2 :].neg_()
    block = {"x": x, "weights": [weight], "activation": "identity"}
    result = call_guarded(block, plan=uniform_plan(1, tile_width=64, splits=splits))
    assert_same_bits(result, reference(block).to(dtype))
