"""A tile waits for exactly what it reads, and no call mistakes another's signals for its own."""

import pytest
import torch

import tilepipe
from backends import sized
from blocks import (
    assert_right,
    assert_same_bits,
    bits,
    call_guarded,
    call_overridden,
    random_chain,
    random_mlp,
    with_new_x,
)
from graphs import capture
from guards import poisoned_bytes
from plans import call_recorded, uniform_plan
from tilepipe import _testing

SERIAL = tilepipe.Options(pipelined=False)
SLOWED = {"at_full_speed": -1, "slow_producer": 0, "slow_consumer": 1}
each_slowed_stage = pytest.mark.parametrize("slowed", SLOWED.values(), ids=SLOWED)


def slow_first_stage(device):
    return {"delayed_stage": 0, "delay_ns": sized(device, cpu=200_000_000, gpu=5_000_000)}


@pytest.mark.parametrize(
    ("widths", "splits"), [([128, 256, 512], 1), ([256, 512], 2)], ids=["tiles", "split_sums"]
)
def test_taking_the_wait_out_gives_a_wrong_result(tiled_device, widths, splits):
    """This shows that the other tests' poison and delays would catch a missing wait."""
    block = random_chain(tiled_device, 100, widths)
    plan = uniform_plan(len(widths) - 1, tile_width=64, splits=splits)
    overrides = {"plan": plan, "workers": 32, **slow_first_stage(tiled_device)}
    assert_right(block, **overrides)
    with pytest.raises(AssertionError, match="wrong values"):
        assert_right(block, **overrides, skip_waits=True)


def test_a_tile_starts_before_the_stage_before_it_has_ended(tiled_device):
    """Tickets 0 to 2 are three token tiles of one stage, and 3 to 5 those of the next."""
    block = random_chain(tiled_device, 3 * 128, [64, 64, 64])
    options = tilepipe.Options(scheduler="single_tile")
    overrides = {"plan": uniform_plan(tile_width=64), "workers": 6} | slow_first_stage(tiled_device)
    _, records = call_recorded(block, options=options, **overrides)
    first_ticket_wakes = records["reduced_ns"][0] + overrides["delay_ns"]
    assert records["stored_ns"][4:6].max() < first_ticket_wakes < records["multiplied_ns"][3]


def test_a_block_that_awaits_its_input_draws_no_further_ticket(tiled_device):
    """One slow tile feeds 64 short ones, of which a block could hold several."""
    block = random_chain(tiled_device, 1, [64, 16, 64 * 16])
    overrides = {"plan": uniform_plan(tile_width=16), "workers": 8} | slow_first_stage(tiled_device)
    _, records = call_recorded(block, **overrides)
    first_ticket_wakes = records["reduced_ns"][0] + overrides["delay_ns"]
    assert len(records["drawn_ns"]) == 65
    assert (records["drawn_ns"][1:] < first_ticket_wakes).sum() <= overrides["workers"]


class Cases:
    """Two shapes with three inputs each, in turn, and their bits when run a stage at a time."""

    def __init__(self, device):
        hidden, intermediate = sized(device, cpu=(128, 192), gpu=(256, 1024))
        shapes = [
            (random_mlp(device, 9, hidden, intermediate), uniform_plan(tile_width=32, splits=2)),
            (random_mlp(device, 260, hidden, intermediate), uniform_plan(cluster_size=2)),
        ]
        self.calls = [(with_new_x(block), plan) for block, plan in shapes * 3]
        serial = [assert_right(block, plan=plan, options=SERIAL) for block, plan in self.calls]
        self.expected = torch.cat(serial)
        size = max(_testing.workspace_size(**block) for block, _ in shapes)
        self.workspace = poisoned_bytes(size, device)

    def run(self, **overrides):
        """All calls share one workspace, so a tile read too early holds another input's values."""
        overrides["workspace"] = self.workspace
        results = [call_overridden(block, plan=plan, **overrides) for block, plan in self.calls]
        return torch.cat(results)

    def any_wrong(self, results):
        return (bits(results) != bits(self.expected)).any()


@each_slowed_stage
def test_many_calls_with_no_synchronisation(tiled_device, slowed):
    cases = Cases(tiled_device)
    rounds, delay_ns = sized(tiled_device, cpu=(10, 300_000), gpu=(1700, 20_000))
    workers = sized(tiled_device, cpu=4, gpu=None)
    overrides = {"delayed_stage": slowed, "delay_ns": delay_ns, "workers": workers}
    wrong = [cases.any_wrong(cases.run(**overrides)) for _ in range(rounds)]
    assert not torch.stack(wrong).any()


@each_slowed_stage
def test_many_replays_with_no_synchronisation(hopper, slowed):
    cases = Cases(hopper)
    graph, results = capture(lambda: cases.run(delayed_stage=slowed, delay_ns=20_000))
    wrong = []
    for _ in range(1700):
        graph.replay()
        wrong.append(cases.any_wrong(results))
    assert not torch.stack(wrong).any()


@pytest.mark.parametrize("limit", [2**31, 2**32], ids=["2^31", "2^32"])
@pytest.mark.parametrize("before", [1, 2, 5])
def test_the_epoch_may_wrap(tiled_device, limit, before):
    """The producers are slow, so a flag that wrongly looks published gives a stale tile."""
    block = random_mlp(tiled_device, 140)
    delay_ns = sized(tiled_device, cpu=2_000_000, gpu=100_000)
    plan = uniform_plan(tile_width=64, splits=2)
    overrides = {"plan": plan, "workers": 32, "delayed_stage": 0, "delay_ns": delay_ns}
    for epoch in [limit - before, *[None] * 6]:
        assert_right(with_new_x(block), epoch=epoch, **overrides)


def test_two_streams_keep_their_own_epochs(hopper):
    lanes = [(torch.cuda.Stream(), Cases(hopper), limit - 40) for limit in (2**31, 2**32)]
    torch.cuda.synchronize()
    for stream, cases, epoch in lanes:
        with torch.cuda.stream(stream):
            cases.run(epoch=epoch)
    wrong = []
    for stream, cases, _ in lanes * 30:
        with torch.cuda.stream(stream):
            wrong.append(cases.any_wrong(cases.run(delayed_stage=0, delay_ns=100_000)))
    torch.cuda.synchronize()
    assert not torch.stack(wrong).any()


def test_a_call_with_more_tiles_than_any_before(tiled_device):
    """The signal state grows while earlier calls may still be using it."""
    block = random_mlp(tiled_device, sized(tiled_device, cpu=1000, gpu=33000), 64, 2048)
    plan = uniform_plan(tile_width=16)
    parts = [block | {"x": block["x"][:tokens]} for tokens in (128, 512, len(block["x"]), 128)]
    results = [call_overridden(part, plan=plan) for part in parts]
    for part, result in zip(parts, results, strict=True):
        assert_same_bits(result, call_guarded(part, plan=plan, options=SERIAL))
