"""ParallelMoe within one process. test_collectives.py has it in a group."""

import pytest
import torch

import tilepipe
from blocks import assert_same_bits
from expert_blocks import (
    FORMATS,
    STACKS,
    assert_matches,
    build,
    call,
    quantized_experts,
    random_experts,
    variants,
)
from experts import only_rows, rerouted
from graphs import capture
from tilepipe import _parallel_moe


def devices_on(device, count):
    return ["cpu"] * count if device == "cpu" else tilepipe.partitions(count)


@pytest.mark.parametrize("count", [1, 2, 4, 8])
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_any_routing_is_right(tiled_device, count, tokens):
    devices = devices_on(tiled_device, count)
    for block in variants(tiled_device, tokens).values():
        assert_matches(call(build(block, devices=devices), block), block)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_stays_quantized(tiled_device, format):
    block = quantized_experts(tiled_device, 20, format)
    parallel = build(block, devices=devices_on(tiled_device, 8))
    assert_matches(call(parallel, block), block, format)
    one_expert = (block["gate_up"].nbytes + block["down"].nbytes) // 5
    assert parallel.weight_bytes == [one_expert] * 5 + [0] * 3


def test_results_are_added_in_fp32_in_the_order_of_the_devices(tiled_device):
    """Each device's result is its bias. In any other order, or in 16 bits, the sum differs."""
    block = random_experts(tiled_device, 1, experts=5, top_k=5)
    block["down"].zero_()
    block["down_bias"][:] = torch.tensor([2.0**30, -(2.0**30), 256, 1, -256])[:, None]
    block["expert_ids"][:] = torch.tensor([3, 0, 4, 2, 1])
    block["expert_weights"].fill_(1)
    assert (call(build(block, devices=[tiled_device] * 5), block) == 1).all()


def test_a_token_reaches_each_of_its_devices_once(monkeypatch):
    """More than eight devices take the way of separate GPUs."""
    block = random_experts("cpu", 30, experts=18, top_k=4)
    arrived = []
    monkeypatch.setattr(
        _parallel_moe, "moe", lambda x, **rest: arrived.append(x) or tilepipe.moe(x, **rest)
    )
    assert_matches(call(build(block, devices=["cpu"] * 9), block), block)
    for index, x in zip(range(9), arrived, strict=True):
        assert_same_bits(x, block["x"][(block["expert_ids"] // 2 == index).any(1)])


def test_views_leading_dimensions_and_a_map(tiled_device):
    block = random_experts(tiled_device, 12)
    expert_map = torch.tensor([4, -1, 10, 0, 0, 99, 7, 1, 2], device=tiled_device).int()
    views = {name: block[name].mT.contiguous().mT for name in ("x", "gate_up", "down")}
    parallel = build(block | views, devices=[tiled_device] * 3, expert_map=expert_map)
    weights = block["expert_weights"].bfloat16()
    result = parallel(views["x"].unflatten(0, (3, 4)), block["expert_ids"], weights)
    assert result.shape == (3, 4, 44)
    mapped = torch.cat([expert_map, expert_map.new_full([2], -1)])[block["expert_ids"]]
    assert_matches(result.flatten(0, 1), block | {"expert_ids": mapped, "expert_weights": weights})


def test_a_nan_stays_in_its_row_and_the_weights_are_copies(tiled_device):
    block = random_experts(tiled_device, 9)
    parallel = build(block, devices=[tiled_device] * 2)
    clean = call(parallel, block)
    for name in STACKS:
        block[name].fill_(torch.nan)
    block["x"][0, 3] = torch.nan
    result = call(parallel, block)
    assert result[0].isnan().all()
    assert_same_bits(result[1:], clean[1:])


def test_batch_invariance(tiled_device):
    block, options = random_experts(tiled_device, 70), tilepipe.Options(batch_invariant=True)
    parallel = build(block, devices=[tiled_device] * 3, options=options)
    alone = torch.cat([call(parallel, only_rows(block, [row])) for row in range(20)])
    assert_same_bits(alone, call(parallel, block)[:20])


def test_a_graph_follows_the_routing(hopper):
    block = random_experts(hopper, 37)
    parallel = build(block, devices=tilepipe.partitions(2))
    graph, result = capture(lambda: call(parallel, block))
    for name, value in rerouted(block).items():
        if torch.is_tensor(value):
            block[name].copy_(value)
    graph.replay()
    assert_matches(result, block)


@pytest.mark.parametrize("trained", ["x", "expert_weights", "down"])
def test_a_backward_pass_raises(trained):
    block = random_experts("cpu", 3)
    block[trained] = block[trained].clone().requires_grad_()
    result = call(build(block, devices=["cpu"] * 2), block)
    with pytest.raises(RuntimeError, match="ParallelMoe has no backward pass"):
        result.sum().backward()


def test_compiled_and_under_autocast():
    block = random_experts("cpu", 5, dtype=torch.half)
    parallel = build(block, devices=["cpu"] * 2)
    expected = call(parallel, block)
    assert_same_bits(torch.compile(lambda: call(parallel, block), backend="eager")(), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(call(parallel, block), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"devices": None}, TypeError, "neither devices nor group"),
        ({"devices": []}, ValueError, "at least one device"),
        ({"devices": ["cpu", 0]}, ValueError, "only one kind"),
        ({"devices": [99]}, ValueError, r"\[cuda:99\], but PyTorch sees"),
        ({"group": 3}, TypeError, "group is 3"),
        ({"sharded": True}, ValueError, "needs a group"),
        ({"sharded": 1}, TypeError, "must be a bool"),
        ({"max_tokens": 0}, ValueError, "at least 1"),
        ({"gate_up": None}, TypeError, "gate_up is of type NoneType"),
        ({"down": torch.zeros(10, 44, 40).bfloat16()}, ValueError, r"gate_up is \[11, 80, 68\]"),
        ({"activation": "swish"}, ValueError, "swish"),
        ({"expert_map": torch.zeros(3)}, TypeError, "expert_map"),
        ({"options": {}}, TypeError, "options is {}"),
    ],
)
def test_bad_blocks_are_refused(changes, error, message):
    with pytest.raises(error, match=f"tilepipe.ParallelMoe: .*{message}"):
        build(random_experts("cpu", 1), **{"devices": ["cpu"] * 2} | changes)


def test_bad_calls_are_refused():
    block = random_experts("cpu", 5)
    parallel = build(block, devices=["cpu"] * 2, max_tokens=4)
    for changes, error, message in [
        ({}, ValueError, "x has 5 tokens, but max_tokens is 4"),
        ({"x": block["x"].half()}, TypeError, "float16"),
        ({"x": block["x"][:4]}, ValueError, "expert_ids"),
        ({"expert_ids": None}, TypeError, "expert_ids"),
    ]:
        with pytest.raises(error, match=f"tilepipe.ParallelMoe: .*{message}"):
            call(parallel, block | changes)
