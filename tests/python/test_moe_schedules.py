"""moe under every scheduler and plan, in graphs, and when signals are late or lost."""

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, sized, sm_count
from blocks import assert_close, assert_same_bits
from experts import (
    assert_moe_right,
    blank_records,
    moe_guarded,
    moe_reference,
    moe_with_rows,
    most_moe_records,
    random_moe,
    rerouted,
    stacked,
    workers_of,
)
from graphs import capture
from guards import poisoned_bytes
from plans import uniform_plan
from tilepipe import _testing

# One, two and three token tiles, so that some pair up and some cannot.
UNEVEN_ROWS = [3, 0, 300, 130, 70, 256]
NARROW = {"cluster_size": 1, "stages": [{"tile_width": 128}, {"tile_width": 64}]}
PER_TOKEN = ("x", "expert_ids", "expert_weights")


@pytest.mark.parametrize("pipelined", [False, True], ids=["serial", "pipelined"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler_gives_the_same_bits(tiled_device, scheduler, pipelined):
    options = tilepipe.Options(scheduler=scheduler, pipelined=pipelined)
    for tokens in (3, sized(tiled_device, cpu=200, gpu=5000)):
        block = random_moe(tiled_device, tokens, 192, 320, experts=8)
        assert_same_bits(assert_moe_right(block, options=options), moe_guarded(block))


@pytest.mark.parametrize("pairing", [None, "shared_tokens", "shared_weights"])
@pytest.mark.parametrize("column_tiles", [1, 2, 3])
@pytest.mark.parametrize("layout", ["dense", "in_out"])
def test_every_pairing(tiled_device, layout, column_tiles, pairing):
    block = moe_with_rows(tiled_device, UNEVEN_ROWS, 128 * column_tiles, 64 * column_tiles)
    block |= {name: stacked(block[name], layout) for name in ("gate_up", "down")}
    stage = {"tile_width": 128, "pairing": pairing or "shared_weights", "group_rows": 2}
    assert_moe_right(block, plan=uniform_plan(cluster_size=2 if pairing else 1, **stage))


@pytest.mark.parametrize("tokens", [5, 700, 3000])
@pytest.mark.parametrize("experts", [3, 1500])
def test_mixing_busy_and_idle_experts_changes_no_bit(tiled_device, experts, tokens):
    tokens = sized(tiled_device, cpu=tokens // 5, gpu=tokens)
    block = random_moe(tiled_device, tokens, 64, 64, experts=experts, top_k=3)
    mixed, plain = (uniform_plan(tile_width=128, mixes_experts=mixes) for mixes in (True, False))
    result = assert_moe_right(block, plan=mixed)
    assert_same_bits(result, moe_guarded(block, plan=plain))


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("width", [64, 128, 192, 256])
def test_every_tile_width(tiled_device, width, cluster_size):
    block = moe_with_rows(tiled_device, [3, 200, 70], 264, 328, gated=False, biases=["down_bias"])
    assert_moe_right(block, plan=uniform_plan(cluster_size=cluster_size, tile_width=width))


@pytest.mark.parametrize(
    ("tokens", "stage"),
    [
        (8, {"tile_width": 64, "slot_depth": 2}),
        (50, {"tile_width": 64, "slot_depth": 4}),
        (300, {"tile_width": 128, "slot_depth": 2}),
        (300, {"tile_width": 128, "slot_depth": 2, "stagger_slots": 2}),
        (300, {"tile_width": 256, "stagger_slots": 3}),
        (300, {"tile_width": 64, "stagger_slots": 7}),
        (300, {"tile_width": 128, "window_kib": 1, "stream_weights": True}),
    ],
    ids=str,
)
def test_the_settings_of_the_ring(tiled_device, tokens, stage):
    """No depth divides the five and seven K blocks, and few workers take many tasks each."""
    block = random_moe(tiled_device, tokens, 320, 448, experts=6, gated=False)
    assert_moe_right(block, plan=uniform_plan(cluster_size=2, **stage), workers=2)


@pytest.mark.parametrize("tokens", [4, 100, 2500])
def test_every_candidate_plan(tiled_device, tokens):
    sizes = sized(tiled_device, cpu=(min(tokens, 200), 192, 128), gpu=(tokens, 1024, 768))
    block = random_moe(tiled_device, *sizes)
    plans = _testing.expert_plans(**block)
    assert len(plans) >= 8
    assert plans[0] == _testing.route(**block).plan
    for plan in plans:
        assert_moe_right(rerouted(block), plan=plan)


@pytest.mark.parametrize("stage", [{"tile_width": 64}, {"splits": 2}], ids=str)
def test_a_plan_that_experts_cannot_run_is_refused(tiled_device, stage):
    with pytest.raises(ValueError, match=f"moe: in stage 0, {next(iter(stage))} is"):
        moe_guarded(random_moe(tiled_device, 9), plan=uniform_plan(**stage))


@pytest.mark.parametrize("cluster_size", [1, 2])
@pytest.mark.parametrize("workers", [1, 2, 7, 500])
def test_any_number_of_workers_finishes(tiled_device, workers, cluster_size):
    block = random_moe(tiled_device, sized(tiled_device, cpu=100, gpu=3000), experts=8)
    plan = uniform_plan(cluster_size=cluster_size, tile_width=128)
    assert_moe_right(block, plan=plan, workers=workers)


@pytest.mark.parametrize("scheduler", ["static", "dynamic"])
@pytest.mark.parametrize("max_sms", [1, 3, 100])
def test_max_sms_is_obeyed(tiled_device, max_sms, scheduler):
    block = random_moe(tiled_device, sized(tiled_device, cpu=200, gpu=4000), 256, 256, experts=8)
    records = blank_records(most_moe_records(block), tiled_device)
    options = tilepipe.Options(max_sms=max_sms, scheduler=scheduler)
    assert_moe_right(block, options=options, records=records)
    assert 1 <= len(workers_of(records)) <= max_sms


@pytest.mark.parametrize("stage", [0, 1])
def test_taking_the_wait_out_gives_a_wrong_result(tiled_device, stage):
    block = moe_with_rows(tiled_device, [20, 30, 9])
    delay_ns = sized(tiled_device, cpu=150_000_000, gpu=5_000_000)
    overrides = {"plan": NARROW, "workers": 32, "delayed_stage": stage, "delay_ns": delay_ns}
    assert_moe_right(block, **overrides)
    with pytest.raises(AssertionError, match="wrong values"):
        assert_moe_right(block, **overrides, skip_waits=True)


@pytest.mark.parametrize("slowed", [-1, 0, 1])
def test_many_routings_with_no_synchronisation(tiled_device, slowed):
    """They share a workspace, so anything read too early or too late is another call's."""
    small, large = (random_moe(tiled_device, tokens, experts=8) for tokens in (9, 260))
    blocks = [rerouted(block) for block in (small, large) * 3]
    blocks[3]["expert_ids"][5:] = -1
    serial = tilepipe.Options(pipelined=False)
    expected = torch.cat([assert_moe_right(block, options=serial) for block in blocks])
    rounds, delay_ns = sized(tiled_device, cpu=(2, 300_000), gpu=(150, 20_000))
    workspace = poisoned_bytes(_testing.workspace_size(**large), tiled_device)
    overrides = {"workspace": workspace, "delayed_stage": slowed, "delay_ns": delay_ns}
    results = [_testing.moe(**block, **overrides) for block in blocks * rounds]
    assert_same_bits(torch.cat(results), expected.repeat(rounds, 1))


@pytest.mark.parametrize("limit", [2**31, 2**32], ids=["2^31", "2^32"])
def test_the_epoch_may_wrap(tiled_device, limit):
    block = random_moe(tiled_device, 140)
    delay_ns = sized(tiled_device, cpu=1_000_000, gpu=100_000)
    for epoch in [limit - 2, None, None, None]:
        assert_moe_right(rerouted(block), epoch=epoch, delayed_stage=1, delay_ns=delay_ns)


@pytest.mark.parametrize("ticket", [0, 9], ids=["first_layer", "second_layer"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_lost_signal_is_reported_once_and_later_calls_work(tiled_device, scheduler, ticket):
    """Three token tiles by three column tiles come first. Both tickets are expert 0's."""
    block = moe_with_rows(tiled_device, [20, 100, 9])
    options = tilepipe.Options(scheduler=scheduler, timeout_s=0.1, on_timeout="nan")
    result = moe_guarded(block, plan=NARROW, options=options, dropped_ticket=ticket)
    with pytest.raises(TimeoutError, match="missed its deadline waiting for tile"):
        tilepipe.check()
    tilepipe.check()
    assert result[block["expert_ids"][:, 0] == 0, :64].isnan().all()
    expected = moe_reference(block)
    assert_close(torch.where(result.isnan(), expected.to(result.dtype), result), expected)
    assert_moe_right(rerouted(block), plan=NARROW, options=tilepipe.Options(scheduler=scheduler))


@pytest.mark.parametrize("tokens", [4, 256])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_graph_follows_new_routing_on_each_replay(hopper, scheduler, tokens):
    block = random_moe(hopper, tokens, 256, 384, experts=16, top_k=4)
    options = tilepipe.Options(scheduler=scheduler)
    graph, result = capture(lambda: tilepipe.moe(**block, options=options))
    laters = [rerouted(block) for _ in range(30)]
    laters[3]["expert_ids"].fill_(-1)
    laters[5]["expert_ids"].fill_(15)
    results = []
    for later in laters:
        for name in PER_TOKEN:
            block[name].copy_(later[name])
        graph.replay()
        results.append(result.clone())
    assert_same_bits(torch.cat(results), torch.cat([tilepipe.moe(**later) for later in laters]))
    for index in range(2, 7):
        assert_close(results[index], moe_reference(laters[index]))


def test_back_to_back_calls_see_each_other(hopper):
    """Each call reads, and overwrites, what the one before it wrote."""
    block = random_moe(hopper, 300, 512, 512, gated=False, activation="identity")

    def iterate(after_each):
        state = block["x"].clone()
        torch.cuda._sleep(4_000_000)
        for _ in range(20):
            after_each(tilepipe.moe(**block | {"x": state}, out=state))
        return state

    assert_same_bits(iterate(lambda state: None), iterate(lambda state: state.sum().item()))


def test_the_routing_is_read_only_after_an_early_trigger_has_finished(hopper, cuda_helpers):
    """On a side stream, the kernel before ours lets it start, sleeps, and writes the operand."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for tokens in (8, 1500):
            block = random_moe(hopper, tokens, experts=8)
            for name in PER_TOKEN * 2:
                late = rerouted(block)[name]
                torch.cuda._sleep(4_000_000)  # Both launches are queued when the first starts.
                cuda_helpers.copy_late(block[name], late, delay_us=200)
                assert_close(tilepipe.moe(**block), moe_reference(block))


def test_a_call_finishes_while_another_kernel_holds_most_sms(hopper, cuda_helpers):
    block = random_moe(hopper, 2000, 512, 512, experts=16)
    stream, blocker_stream = torch.cuda.Stream(), torch.cuda.Stream()
    out = torch.empty_like(block["x"])

    def run(block):
        with torch.cuda.stream(stream):
            tilepipe.moe(**block, out=out)
        stream.synchronize()

    later = rerouted(block)
    torch.cuda.synchronize()
    run(block)  # Loading a kernel could wait for the blocker.
    with cuda_helpers.holding_sms(sm_count(hopper) - 16, blocker_stream):
        run(later)
    assert_close(out, moe_reference(later))
