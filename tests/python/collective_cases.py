"""What the ranks of many_ranks.py run: ParallelMoe and layer in a process group.

All ranks draw the same random numbers, so each knows the whole problem.
"""

import dataclasses
import os
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import expert_blocks as moes
import plugin_cases
import tilepipe
from blocks import CLAMP, assert_same_bits, bits
from expert_layers import ROUTERS, random_expert_layer
from experts import only_rows, rerouted
from graphs import capture
from layer_shards import assert_shards_right, run_of, shard_of
from layers import PARTS, map_layer, random_layer, run_layer
from tilepipe import _handshake, _parallel_moe, _peers

PATIENT_S, IMPATIENT_S = 60, 3
LOST = "has lost step with the others"


@dataclasses.dataclass
class Rank:
    transport: str
    group: dist.ProcessGroup
    index: int
    size: int

    @property
    def device(self):
        return "cpu" if self.transport == "cpu" else "cuda"

    @property
    def is_last(self):
        return self.index == self.size - 1

    def assert_agreed(self, tensor):
        values = [None] * self.size
        dist.all_gather_object(values, bits(tensor).tolist(), group=self.group)
        assert all(each == values[0] for each in values)

    def own_tokens(self, block):
        """Of eight ranks, the first has none."""
        return only_rows(block, run_of(len(block["x"]), self.index, self.size))

    def experts(self, tokens=37):
        block = self.own_tokens(moes.random_experts(self.device, tokens))
        return moes.build(block, group=self.group), block

    def shard(self, call, **keywords):
        return shard_of(call, self.index, self.size, **keywords)

    def layer(self, call, **changes):
        results = run_layer(self.shard(call)[0] | changes, group=self.group)
        tilepipe.check()
        return results

    def assert_layer_right(self, call, run=run_layer, slack=1.0, **keywords):
        shard, columns = self.shard(call, **keywords)
        results = run(shard, group=self.group)
        self.assert_agreed(results[0])
        assert_shards_right(call, results, columns, slack)
        return results


def apart(case):
    """With each rank as a host of its own, so that all data travels through the group."""

    def run(rank):
        with mock.patch.dict(os.environ, NCCL_HOSTID=f"tilepipe-test-host-{rank.index}"):
            case(rank)

    run.__name__ = f"{case.__name__}_apart"
    return run


def collectives_of(function):
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
    ):
        function()
    return sums.call_count + exchanges.call_count


def ranks_of_one_host_need_no_collective(rank):
    parallel, block = rank.experts()
    experts = random_expert_layer(rank.device, 2, 64, 64, shared="gated")
    calls = [
        partial(rank.assert_layer_right, random_layer(rank.device, 5, biased=True), power=1),
        partial(rank.assert_layer_right, experts, power=1),
        lambda: moes.assert_matches(moes.call(parallel, block), block),
    ]
    for call in calls:
        assert collectives_of(call) == (2 if rank.transport == "nccl" else 0)
    # One rank cannot take the decode kernel, so none may.
    options = tilepipe.Options(kernel="hopper") if rank.is_last else None
    for _ in range(3):
        assert collectives_of(partial(calls[0], partial(run_layer, options=options))) == 2
        calls[0]()


def a_failed_self_test_leaves_the_data_to_the_group(rank):
    parallel, block = rank.experts()
    with mock.patch.object(_peers, "_ERROR_LIMIT", 0 if rank.is_last else 1):
        for _ in range(2):
            call = random_layer(rank.device, 5)
            assert collectives_of(partial(rank.assert_layer_right, call)) == 2
            assert collectives_of(partial(moes.call, parallel, block)) == 2


def experts_with_any_routing(rank):
    for whole in moes.variants(rank.device, 37).values():
        block = rank.own_tokens(whole)
        parallel = moes.build(block, group=rank.group)
        result = moes.call(parallel, block)
        moes.assert_matches(result, block)
        assert_same_bits(moes.call(parallel, block), result)
    for tokens in (0, rank.index == 0):
        block = only_rows(whole, slice(int(tokens)))
        moes.assert_matches(moes.call(parallel, block), block)


def experts_in_every_format(rank):
    for index, format in enumerate(moes.FORMATS):
        block = rank.own_tokens(moes.quantized_experts(rank.device, 16, format))
        own = run_of(5, rank.index, rank.size)
        shards = {name: block[name][own] for name in moes.STACKS[:2]} | {"sharded": True}
        parallel = moes.build(block | (shards if index % 2 else {}), group=rank.group)
        moes.assert_matches(moes.call(parallel, block), block, format)


def sharded_experts_are_read_in_place(rank):
    block = rank.own_tokens(moes.random_experts(rank.device, 37))
    ids = torch.arange(11, device=rank.device)
    dealt = (ids // rank.size).where(ids % rank.size == rank.index, -1).int()
    for own, expert_map in [
        (run_of(11, rank.index, rank.size), None),
        (slice(rank.index, None, rank.size), dealt),
    ]:
        shards = {name: block[name][own] for name in moes.STACKS}
        parallel = moes.build(block | shards, group=rank.group, sharded=True, expert_map=expert_map)
        block["down"].neg_()
        moes.assert_matches(moes.call(parallel, block), block)
    with pytest.raises(ValueError, match=r"gives the id 0 to the ranks \[0, 1"):
        moes.build(block, group=rank.group, sharded=True, expert_map=ids.int())


def rows_sent(parallel, block):
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        moes.assert_matches(moes.call(parallel, block), block)
    there, back = (each.args[2:] for each in spy.call_args_list)
    assert there == back[::-1]
    return there[1]


def a_token_travels_once_to_each_of_its_ranks(rank):
    parallel, block = rank.experts()
    runs = torch.arange(11, device=rank.device).tensor_split(rank.size)
    expected = [torch.isin(block["expert_ids"], run).any(1).sum().item() for run in runs]
    assert rows_sent(parallel, block) == expected
    # The exchange of a captured call, which may not read the routing.
    with (
        mock.patch.object(_parallel_moe, "is_capturing", return_value=True),
        mock.patch.object(torch.Tensor, "nonzero", autospec=True, side_effect=torch.nonzero) as spy,
    ):
        assert rows_sent(parallel, block) == [len(block["x"])] * rank.size
    assert not spy.called


def experts_that_one_rank_gets_wrong(rank):
    last, block = rank.size - 1, moes.random_experts(rank.device, 5)
    for changes, message in [
        ({"activation": "gelu"}, f"activation is silu on rank 0 and gelu on rank {last}"),
        ({"limit": 7}, "limit is None on rank 0 and 7.0"),
        ({"max_tokens": 9}, "max_tokens is 8192 on rank 0 and 9"),
        ({"sharded": True}, "sharded is False"),
        ({"down_bias": None}, r"down_bias is torch.bfloat16 \[44\] on rank 0 and None"),
        ({name: block[name].half() for name in moes.STACKS}, "gate_up is .* and torch.float16"),
        ({name: block[name][1:] for name in moes.STACKS}, r"sharded=True\) is 11 on rank 0 and 10"),
        ({"down": block["down"].flip(0)}, r"checksum of down \(shards need sharded=True"),
        ({"down": block["down"][1:]}, r"gate_up is \[11, 80, 68\], but must be \[10"),
    ]:
        with pytest.raises(ValueError, match=message):
            moes.build(block | (changes if rank.is_last else {}), group=rank.group)

    first, second = (moes.build(block, group=rank.group, max_tokens=5) for _ in range(2))
    one_choice = {name: block[name][:, :1] for name in moes.TOKENS[1:]}
    for parallel, changes, message in [
        (second, {}, "the block's number is 0 on rank 0 and 1"),
        (first, one_choice, "top_k is 3 on rank 0 and 1"),
        (first, only_rows(block, [0] * 6), "x has 6 tokens, but max_tokens is 5"),
    ]:
        arguments = (parallel, block | changes) if rank.is_last else (first, block)
        with pytest.raises(ValueError, match=message):
            moes.call(*arguments)
        block = rerouted(block)
        moes.assert_matches(moes.call(first, block), block)


def dense_layers(rank):
    for tokens, keywords in [
        (5, {"biased": True}),
        (5, {"biased": True, "parts": PARTS, "offset": 1.0, "projected": (64, 72, 200), **CLAMP}),
        (70, {"dtype": torch.half, "gated": False, "biased": True, "activation": "gelu"}),
        (1, {"parts": ()}),
        (0, {}),
        (3, {"parts": ("residual", "next_norm"), "biased": True}),
    ]:
        call = random_layer(rank.device, tokens, **keywords)
        kept = map_layer(torch.clone, call)
        results = rank.assert_layer_right(call)
        for again, result in zip(rank.layer(call), results, strict=True):
            assert_same_bits(again, result)
        assert_same_bits(call["x"], kept["x"])
    batched = rank.layer(call, x=call["x"][None], residual=call["residual"][None])
    assert_same_bits(batched[0], results[0][None])


def layers_in_every_format(rank):
    call = random_layer(rank.device, 5, 128, 512, 512, 512, biased=True)
    for format in moes.FORMATS:

        def quantized(weight, format=format):
            is_weight = weight.dim() == 2 and len(weight) > 5
            return moes.random_weights(weight.shape, rank.device, format) if is_weight else weight

        rank.assert_layer_right(
            map_layer(quantized, call), slack=moes.error_slack(format), step=128
        )


def layers_of_experts(rank):
    for index, router in enumerate([*ROUTERS.values()][: None if rank.size == 2 else 1]):
        shared = ["gated", "plain", None][index % 3]
        keywords = {"router": router, "shared": shared, "moe": {"biases": moes.STACKS[2:]}}
        call = random_expert_layer(rank.device, 4, 64, 40, biased=True, **keywords)
        for by_map in (False, True):
            rank.assert_layer_right(call, by_map=by_map)


def layers_that_one_rank_gets_wrong(rank):
    """Each mistake comes in a first call, and apart in one where the others do not wait for it."""
    last, call = rank.size - 1, random_layer(rank.device, 5, biased=True)
    shard = rank.shard(call)[0]
    fewer = {name: shard[name][:4] for name in ("x", "residual")}
    narrow = tilepipe.Linear(shard["next_proj"].weight[:, 1:])
    mistakes = [
        (fewer, rf"shape of r is \[5, 192\] on rank 0 and \[4, 192\] on rank {last}"),
        (
            map_layer(torch.Tensor.half, shard),
            "dtype is torch.bfloat16 on rank 0 and torch.float16",
        ),
        ({"x": call["residual"], "out_proj": None}, "out_proj is a Linear on rank 0 and None"),
        ({"norm": replace(call["norm"], eps=0.5)}, "norm.eps is 0.25 on rank 0 and 0.5"),
        ({"block": replace(shard["block"], activation="relu")}, "block.activation is silu"),
        ({"block": replace(shard["block"], down_bias=None)}, "block.down_bias is given"),
        ({"residual": fewer["residual"]}, r"residual .*\[4, 192\]"),
        ({"next_proj": narrow}, "next_proj.weight is"),
        ({"options": tilepipe.Options(batch_invariant=True)}, "batch_invariant is set"),
    ]
    for _ in range(2):
        for changes, message in mistakes:
            with pytest.raises(ValueError, match=message):
                rank.layer(call, **changes if rank.is_last else {})
        with pytest.raises(TypeError if rank.is_last else ValueError, match="norm is of type int"):
            rank.layer(call, **{"norm": 3} if rank.is_last else {})
        for _ in range(2):
            rank.assert_layer_right(call)

    parallel, block = rank.experts()
    other_call = partial(moes.call, parallel, block) if rank.is_last else partial(rank.layer, call)
    with pytest.raises(ValueError, match="operation is layer on rank 0 and ParallelMoe"):
        other_call()
    rank.assert_layer_right(call)


def a_rank_that_does_not_wait_learns_later(rank):
    """As on a GPU, where a call of many tokens returns before the others' notes have come."""
    call = random_layer(rank.device, 70)
    shard = rank.shard(call)[0]
    rank.assert_layer_right(call)
    if rank.is_last:
        with pytest.raises(TypeError):
            rank.layer(call, norm=3)
    else:
        with mock.patch.object(_handshake.Handshake, "confirm"):
            assert all(each.isnan().all() for each in run_layer(shard, group=rank.group))
        with pytest.raises(ValueError, match=r"rank 1 refused the call: .*norm is of type int"):
            tilepipe.check()
    rank.assert_layer_right(call)


def a_late_rank(rank):
    call, (parallel, block) = random_layer(rank.device, 5), rank.experts()
    for late in (0, 1):
        time.sleep(0.3 * (rank.index == late))
        rank.assert_layer_right(call)
        time.sleep(0.3 * (rank.index == late))
        moes.assert_matches(moes.call(parallel, block), block)


def layers_under_autograd_and_autocast(rank):
    call = random_expert_layer(rank.device, 5, shared="gated")
    expected = rank.layer(call)
    with torch.autocast(rank.device, torch.bfloat16):
        results = rank.layer(map_layer(lambda each: each.float().requires_grad_(), call))
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)
        with pytest.raises(RuntimeError, match="layer has no backward pass"):
            result.sum().backward()


def compiled_layers(rank):
    """Compiling takes seconds, so the second rank runs eagerly."""
    graphs = []

    def record(graph, _inputs):
        graphs.append(graph.code)
        return graph

    def compiled(**keywords):
        return run_layer if rank.index else torch.compile(run_layer, fullgraph=True, **keywords)

    keywords = {"router": ROUTERS["best_two_of_groups"], "shared": "gated"}
    whole, run = (
        random_expert_layer(rank.device, 9, **keywords),
        compiled(backend=record, dynamic=True),
    )
    for tokens in (9, 7):
        call = whole | {name: whole[name][:tokens].clone() for name in ("x", "residual")}
        rank.assert_layer_right(call, run)
    assert rank.index or [code.count("tilepipe._layer_in_group(") for code in graphs] == [1]
    with pytest.raises(ValueError, match=r"\[7, 192\] on rank 0 and \[9, 192\]"):  # noqa: PT012
        run(rank.shard(whole if rank.index else call)[0], group=rank.group)
        tilepipe.check()

    call = random_layer(rank.device, 9, biased=True, parts=PARTS)
    call["block"].up.requires_grad_()
    r, _ = rank.assert_layer_right(call, compiled(backend="aot_eager", dynamic=False))
    assert_same_bits(r, rank.layer(call)[0])
    with pytest.raises(RuntimeError, match="layer has no backward pass"):
        r.sum().backward()

    call = random_layer(rank.device, 3, 128, 512, 512, 512, recipes=["fp8_block"] * 4)
    wide = call | {name: call[name].float() for name in ("x", "residual")}
    with torch.autocast(rank.device, torch.bfloat16):
        results = compiled(backend="aot_eager")(rank.shard(wide, step=128)[0], group=rank.group)
    assert_same_bits(results[0], rank.assert_layer_right(call, step=128)[0])


def captured_calls(rank):
    call, (parallel, block) = random_expert_layer(rank.device, 5), rank.experts()
    if rank.transport == "gloo":  # Only what needs no collective can be captured.
        call = random_layer(rank.device, 5)
    shard = rank.shard(call)[0]

    def both():
        return run_layer(shard, group=rank.group)[0], moes.call(parallel, block)

    both()  # The ranks connect outside a capture.
    graph, (r, y) = capture(both)
    shard["x"].normal_()
    for name in moes.TOKENS:
        block[name].copy_(rerouted(block)[name])
    graph.replay()
    assert_same_bits(r, both()[0])
    moes.assert_matches(y, block)
    del graph  # NCCL cannot close while a graph uses it.


def assert_lost(rank, *calls):
    start = time.monotonic()
    for call in calls * 2:
        with pytest.raises(TimeoutError, match=LOST):
            call()
    assert time.monotonic() - start < PATIENT_S / 2


def an_absent_rank(rank, options=None):
    """It comes back when the other has given up, and must not pair with a later call."""
    call, (parallel, block) = random_layer(rank.device, 5), rank.experts()
    rank.assert_layer_right(call)
    if rank.is_last:
        time.sleep((options.timeout_s if options else IMPATIENT_S) + 1)
    calls = partial(rank.layer, call, options=options), partial(moes.call, parallel, block)
    assert_lost(rank, *calls)


def a_rank_that_fails_within_a_call(rank):
    parallel, block = rank.experts()
    if rank.is_last:
        no_memory = mock.patch.object(_parallel_moe, "may_have_peers", side_effect=MemoryError)
        with no_memory, pytest.raises(MemoryError):
            moes.call(parallel, block)
    assert_lost(rank, partial(moes.call, parallel, block))


def a_killed_rank(rank):
    call, (parallel, block) = random_layer(rank.device, 5), rank.experts()
    rank.assert_layer_right(call)
    if rank.is_last:
        time.sleep(0.5)
        os._exit(0)
    assert_lost(rank, partial(moes.call, parallel, block), partial(rank.layer, call))


def cases_for(transport):
    """Each one's count of ranks, its function, and its group's timeout."""
    sizes = (2, 4, 8) if transport == "cpu" else (2,)
    on_each = [
        experts_with_any_routing,
        sharded_experts_are_read_in_place,
        apart(a_token_travels_once_to_each_of_its_ranks),
        ranks_of_one_host_need_no_collective,
        dense_layers,
        layers_of_experts,
    ]
    cases = [(size, case) for size in sizes for case in on_each]
    cases += [
        (size, case)
        for size in sizes[:2]
        for case in (experts_that_one_rank_gets_wrong, layers_that_one_rank_gets_wrong)
    ]
    on_two = [
        experts_in_every_format,
        layers_in_every_format,
        a_rank_that_does_not_wait_learns_later,
        a_failed_self_test_leaves_the_data_to_the_group,
        a_late_rank,
        *[plugin_cases.the_plugin_takes_the_slowest_ranks_time] * (transport != "nccl"),
        layers_under_autograd_and_autocast,
        compiled_layers,
        a_rank_that_fails_within_a_call,
        *[captured_calls] * (transport != "cpu"),
    ]
    if transport == "cpu":
        on_two += [
            plugin_cases.the_plugins_ranks_decline_alike,
            plugin_cases.the_plugin_outlasts_an_absent_rank,
            plugin_cases.the_plugin_does_not_step_aside_from_ranks_that_wait,
        ]
        on_two += map(
            apart,
            [
                experts_with_any_routing,
                experts_in_every_format,
                dense_layers,
                layers_of_experts,
                layers_that_one_rank_gets_wrong,
            ],
        )
    cases += [(2, case) for case in on_two]
    named = {f"{case.__name__}-{size}": (size, case, PATIENT_S) for size, case in cases}
    hasty = partial(an_absent_rank, options=tilepipe.Options(timeout_s=1))
    named["timeout_s"] = 2, hasty, PATIENT_S
    if transport != "nccl":  # Its watchdog ends a process whose collective times out.
        named["an_absent_rank"] = 2, an_absent_rank, IMPATIENT_S
        named["a_killed_rank"] = sizes[:2][-1], a_killed_rank, PATIENT_S
    return named
