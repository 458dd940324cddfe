"""Ranks that reach one another's memory and run at once: partitions of a GPU, or CPU threads.

test_collectives.py has the same calls between processes, which take turns on one GPU.
"""

import contextlib
import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import expert_blocks as moes
import tilepipe
from backends import require_decode_kernel
from blocks import CLAMP, assert_same_bits
from expert_layers import ROUTERS, random_expert_layer
from experts import only_rows, rerouted
from graphs import capture
from layer_shards import assert_shards_right, run_of, shard_of
from layers import PARTS, map_layer, random_layer
from tilepipe import _core, _expert_shares
from tilepipe._experts import MOE
from tilepipe._layer_fields import fields_of, operation_for

each_size = pytest.mark.parametrize("size", [2, 4, 8])


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_decode_kernel()
    return request.param


@functools.cache
def streams_of(size):
    return [
        torch.cuda.ExternalStream(_core.testing.make_stream(each))
        for each in tilepipe.partitions(size)
    ]


class Ranks:
    def __init__(self, operation, device, size, **options):
        self.device, self.size, self.calls = device, size, 0
        self.peers = _core.PeerGroup.within_process(operation, -1 if device == "cpu" else 0, size)
        sms = 2 if device == "cpu" else tilepipe.partitions(size)[0].sms
        self.options = tilepipe.Options(**{"max_sms": sms, "timeout_s": 20} | options)

    def on(self, rank):
        if self.device == "cpu":
            return contextlib.nullcontext()
        return torch.cuda.stream(streams_of(self.size)[rank])

    def together(self, function, ranks=None):
        def run(rank):
            with self.on(rank):
                return function(rank)

        self.calls += 1
        self.wait()
        with ThreadPoolExecutor(self.size) as threads:
            results = list(threads.map(run, ranks or range(self.size)))
        self.wait()
        return results

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def lower_layer(self, shard):
        parts = {name: part for name, part in shard.items() if name not in ("x", "residual")}
        fields = fields_of(shard["x"], shard["residual"], **parts)
        call = operation_for(shard["block"]).lower((*fields, None, self.options))
        assert _core.summed_layer_plan(call, self.size)
        return call

    def shards(self, call, **keywords):
        cuts = [shard_of(call, rank, self.size, **keywords) for rank in range(self.size)]
        # CUDA may not load a kernel while another waits for it.
        self.together(lambda rank: self.lower_layer(cuts[rank][0]).run())
        return cuts

    def layer(self, rank, shard):
        return self.peers[rank].run_layer(self.lower_layer(shard), self.calls)

    def assert_layer_right(self, call, slack=1.0, **keywords):
        cuts = self.shards(call, **{"power": 1} | keywords)
        results = self.together(lambda rank: self.layer(rank, cuts[rank][0]))
        tilepipe.check()
        self.assert_right(call, cuts, results, slack)
        return results

    def assert_right(self, call, cuts, results, slack=1.0):
        for own, (_, columns) in zip(results, cuts, strict=True):
            assert_same_bits(own[0], results[0][0])
            assert_shards_right(call, own, columns, slack)


@each_size
def test_dense_layers(device, size):
    ranks = Ranks("layer", device, size)
    for tokens, keywords in [
        (1, {}),
        (5, {"biased": True, "parts": PARTS, "offset": 1.0, "projected": (64, 72, 200), **CLAMP}),
        (64, {"dtype": torch.half, "gated": False, "biased": True, "activation": "gelu"}),
        (17, {"hidden": 1000, "biased": True}),
        (2, {"hidden": 36, "parts": ()}),
        (3, {"parts": ("residual", "next_norm"), "biased": True}),
        (12, {"parts": ("residual", "next_norm")}),
    ]:
        call = random_layer(device, tokens, **keywords)
        first, again = (ranks.assert_layer_right(call) for _ in range(2))
        assert_same_bits(first[0][0], again[0][0])


@pytest.mark.parametrize("scheduler", ["dynamic", "single_tile"])
def test_uneven_shards_on_one_block_each(device, scheduler):
    """The ranks' tiles differ, and each can wait for only one at a time."""
    ranks = Ranks("layer", device, 4, max_sms=1, scheduler=scheduler)
    ranks.assert_layer_right(random_layer(device, 9, 520, 1024, 768), power=2)


def test_a_real_layer(hopper):
    require_decode_kernel()
    for size, tokens in [(2, 64), (4, 33), (8, 1), (8, 16)]:
        call = random_layer(hopper, tokens, 4096, 14336, 4096, 6144)
        Ranks("layer", hopper, size).assert_layer_right(call)


@pytest.mark.parametrize("format", moes.FORMATS)
def test_every_format(device, format):
    def quantized(weight):
        is_weight = weight.dim() == 2 and len(weight) > 5
        return moes.random_weights(weight.shape, device, format) if is_weight else weight

    call = map_layer(quantized, random_layer(device, 5, 128, 512, 512, 512, biased=True))
    Ranks("layer", device, 2).assert_layer_right(call, step=128)


@each_size
@pytest.mark.parametrize("shared", ["gated", "plain", None])
@pytest.mark.parametrize("by_map", [False, True], ids=["narrow", "own_experts"])
def test_layers_of_experts(device, size, shared, by_map):
    ranks = Ranks("layer", device, size, kernel="decode")
    for tokens in (1, 4, 40):
        router = ROUTERS["sigmoid"]
        call = random_expert_layer(
            device, tokens, 64, 64, router=router, shared=shared, biased=True
        )
        ranks.assert_layer_right(call, by_map=by_map)


def test_sums_keep_nan_in_its_row_and_the_range_of_fp32(device):
    ranks, call = Ranks("layer", device, 2), random_layer(device, 5, dtype=torch.half)
    # Each half's product is beyond FP16, and their sum is not.
    call["x"][:, [0, 128]] = 400
    call["out_proj"].weight[:, [0, 128]] = 0
    call["out_proj"].weight[0, [0, 128]] = torch.tensor([400, -400.0]).to(call["x"])
    cuts = ranks.shards(call, power=1)
    clean = ranks.together(lambda rank: ranks.layer(rank, cuts[rank][0]))
    assert clean[0][0].isfinite().all()
    call["x"][2, 200] = torch.nan
    for r, _ in ranks.together(lambda rank: ranks.layer(rank, cuts[rank][0])):
        assert r[2].isnan().all()
        assert_same_bits(r[[0, 1, 3, 4]], clean[0][0][[0, 1, 3, 4]])


@each_size
@pytest.mark.parametrize("parts", [PARTS, ()], ids=["two_sums", "one_sum"])
def test_calls_in_a_row_with_a_late_rank(device, size, parts):
    """No rank waits between them, and each has input of its own."""
    ranks, whole = Ranks("layer", device, size), random_layer(device, 40, parts=parts)
    calls = [
        whole | {name: whole[name][rows] for name in ("x", "residual") if whole[name] is not None}
        for rows in (slice(first, first + 1 + first % 7) for first in range(24))
    ]
    cuts = [ranks.shards(call, power=1) for call in calls]

    def run(rank):
        results = []
        for number, each in enumerate(cuts):
            time.sleep(0.02 * (number % 5 == 0 and number // 5 % size == rank))
            results.append(ranks.peers[rank].run_layer(ranks.lower_layer(each[rank][0]), number))
        return results

    for each in zip(calls, cuts, zip(*ranks.together(run), strict=True), strict=True):
        ranks.assert_right(*each)


@each_size
def test_replays_follow_their_input(hopper, size):
    require_decode_kernel()
    ranks, call = Ranks("layer", hopper, size), random_layer(hopper, 7)
    cuts, graphs, results = ranks.shards(call, power=1), [], []
    for rank, stream in enumerate(streams_of(size)):
        graph, own = capture(functools.partial(ranks.layer, rank, cuts[rank][0]), stream)
        graphs.append(graph)
        results.append(own)
    for replays in (1, 2, 1001):
        call["x"].normal_()
        ranks.together(
            lambda rank, replays=replays: [graphs[rank].replay() for _ in range(replays)]
        )
        ranks.assert_right(call, cuts, results)


def assert_all_fail(ranks, run, message):
    for peers, result in zip(ranks.peers, ranks.together(run), strict=True):
        assert result.isnan().all()
        assert message in peers.take_miss()


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("difference", ["tokens", "call"])
def test_ranks_in_different_calls_all_fail_for_good(device, size, difference):
    """As when they replay different graphs, of which no host hears."""
    ranks, call = Ranks("layer", device, size, on_timeout="nan"), random_layer(device, 6)
    shards = [shard for shard, _ in ranks.shards(call, power=1)]
    fewer = shards[0] | {name: shards[0][name][:2] for name in ("x", "residual")}

    def run(rank, is_odd=True):
        is_odd &= rank == 0
        shard = fewer if is_odd and difference == "tokens" else shards[rank]
        return ranks.peers[rank].run_layer(ranks.lower_layer(shard), int(is_odd))[0]

    start = time.monotonic()
    assert_all_fail(ranks, run, "was in a different call")
    assert_all_fail(ranks, functools.partial(run, is_odd=False), "every call fails")
    assert time.monotonic() - start < ranks.options.timeout_s / 2


def test_a_rank_that_comes_too_late_fails_too(device):
    ranks = Ranks("layer", device, 4, timeout_s=0.2, on_timeout="nan")
    cuts = ranks.shards(random_layer(device, 6), power=1)

    def run(rank):
        time.sleep(1.0 * (rank == 3))
        return ranks.layer(rank, cuts[rank][0])[0]

    assert_all_fail(ranks, run, "missed its deadline waiting for rank 3")


class SpreadExperts:
    """Later ranks have more of the tokens. Of eight, the first has none."""

    def __init__(self, ranks, block):
        self.ranks, size = ranks, ranks.size
        self.runs = _expert_shares.even_runs(len(block["down"]), size)
        self.maps = _expert_shares.maps_of_runs(self.runs, None).to(ranks.device)
        self.owners = (self.maps >= 0).int().argmax(0).int()
        self.tokens = [
            only_rows(block, run_of(len(block["x"]), rank, size)) for rank in range(size)
        ]
        ranks.together(lambda rank: self.lower(rank, block).run())  # It loads the kernels.

    def lower(self, rank, block):
        stacks = {name: block[name][self.runs[rank]] for name in moes.STACKS if name in block}
        keywords = block | stacks | {"expert_map": self.maps[rank], "options": self.ranks.options}
        return MOE.lower(MOE.schema.bind("moe", (), keywords))

    def run(self, rank, number=0):
        counts = [len(each["x"]) for each in self.tokens]
        call = self.lower(rank, self.tokens[rank])
        return self.ranks.peers[rank].run_experts(call, number, self.owners, counts)

    def assert_right(self, format=None):
        for result, block in zip(self.ranks.together(self.run), self.tokens, strict=True):
            moes.assert_matches(result, block, format)
        tilepipe.check()


@each_size
def test_experts_with_any_routing(device, size):
    ranks = Ranks("ParallelMoe", device, size)
    for name, block in moes.variants(device, 37).items():
        if name != "no choices":
            SpreadExperts(ranks, block).assert_right()


@pytest.mark.parametrize("format", moes.FORMATS)
def test_experts_in_every_format(device, format):
    block = moes.quantized_experts(device, 40, format)
    SpreadExperts(Ranks("ParallelMoe", device, 2), block).assert_right(format)


def test_rows_that_an_earlier_call_left_do_no_harm(device):
    ranks, block = Ranks("ParallelMoe", device, 4), moes.random_experts(device, 37)
    poisoned = block | {"x": torch.full_like(block["x"], torch.nan)}
    ranks.together(SpreadExperts(ranks, poisoned).run)
    SpreadExperts(ranks, rerouted(block)).assert_right()


def test_experts_in_different_calls_all_fail(device):
    ranks = Ranks("ParallelMoe", device, 2, on_timeout="nan")
    experts = SpreadExperts(ranks, moes.random_experts(device, 37))
    assert_all_fail(ranks, lambda rank: experts.run(rank, number=rank), "was in a different call")


def test_only_what_fits_is_summed_in_the_launch():
    def plan(call, ranks=2, **options):
        parts = {name: part for name, part in call.items() if name not in ("x", "residual")}
        fields = *fields_of(call["x"], call["residual"], **parts), None, tilepipe.Options(**options)
        return _core.summed_layer_plan(operation_for(call["block"]).lower(fields), ranks)

    call, wide = random_layer("cpu", 5), random_layer("cpu", 64, 4096, 8, 8, 8)
    block = call["block"]
    assert plan(call)
    assert plan(wide)
    assert not plan(wide, ranks=8)
    assert not plan(call, ranks=9)
    assert not plan(call, pipelined=False)
    assert not plan(call, kernel="hopper")
    assert not plan(random_layer("cpu", 65))
    empty = replace(block, up=block.up[:0], gate=block.gate[:0], down=block.down[:, :0])
    assert not plan(call | {"block": empty})
