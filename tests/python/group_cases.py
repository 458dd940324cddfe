"""What both ranks of group_ranks.py run. They draw the same random numbers."""

import dataclasses
import re
import signal
import subprocess
import time
import traceback
import warnings
import zlib
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

import tilepipe
from blocks import EXTRAS, assert_same_bits, bits, random_chain, random_mlp
from fp8_blocks import RECIPES, Reference, fp8_chain, fp8_mlp, quantized
from fp8_parallel_blocks import assert_fp8_block_right, rounds_activations
from graphs import capture
from parallel_blocks import (
    STRATEGIES,
    assert_block_right,
    assert_matches,
    build,
    call_block,
    weight_arguments,
    with_tokens,
)
from tilepipe import _testing

PATIENT = tilepipe.Options(timeout_s=10)
IMPATIENT = tilepipe.Options(timeout_s=1, on_timeout="nan")
# Beyond the deadline, for aborting NCCL and for a busy machine.
GRACE_S = 7
MAX_TOKENS = 140


@dataclasses.dataclass
class Rank:
    transport: str
    index: int
    child: subprocess.Popen | None
    group: dist.ProcessGroup | None = None

    @property
    def device(self):
        return "cpu" if self.transport == "cpu" else "cuda"

    @property
    def usual_strategy(self):
        return "tensor" if self.transport == "nccl" else "tensor_pipelined"

    def mlp(self, tokens=MAX_TOKENS, **keywords):
        return random_mlp(self.device, tokens, 72, 328, outputs=200, extras=EXTRAS, **keywords)

    def build(self, problem, strategy=None, **keywords):
        defaults = {"group": self.group, "max_tokens": MAX_TOKENS, "options": PATIENT}
        defaults["needs_nccl"] = self.transport == "nccl"
        return build(problem, strategy or self.usual_strategy, **defaults | keywords)

    def assert_agreed(self, value):
        values = [None, None]
        dist.all_gather_object(values, value, group=self.group)
        assert values[0] == values[1], f"the ranks disagree: {str(values)[:500]}"

    def meet(self):
        dist.barrier(self.group)


def every_use_of_one_block(rank, strategy):
    problem = rank.mlp()
    block = rank.build(problem, strategy)
    rank.assert_agreed(block.choices)
    assert len(block.weight_bytes) == 1
    rank.assert_agreed(bits(assert_block_right(block, problem)).tolist())
    for tokens in (0, 1):
        assert_block_right(block, with_tokens(problem, tokens))

    # The ranks take turns to be late, and neither waits for its device.
    other = rank.mlp()
    twin = rank.build(other, strategy, share_with=block)
    cases = [with_tokens(each, 20 * turn + 9) for turn, each in enumerate([problem, other] * 3)]
    results = [
        call_block([block, twin][turn % 2], case, slowed_device=turn // 3, delay_ns=200_000)
        for turn, case in enumerate(cases)
    ]
    tilepipe.check()
    for result, case in zip(results, cases, strict=True):
        assert_matches(result, case)

    if rank.device == "cuda":
        graph, result = capture(lambda: call_block(block, problem))
        for _ in range(3):
            problem["x"].normal_()
            graph.replay()
        assert_same_bits(result, call_block(block, problem))
        assert_matches(result, problem)
        del graph  # NCCL cannot close while a graph uses it.
    tilepipe.check()
    rank.meet()


def a_chain_in_fp16(rank, strategy):
    problem = random_chain(rank.device, 130, [67, 200, 131, 256], dtype=torch.half)
    block = rank.build(problem, strategy)
    assert_block_right(block, problem)
    rank.meet()


def shard_of(problem, rows):
    cut = {name: problem[name][rows] for name in ("up", "gate", "up_bias", "gate_bias")}
    return problem | cut | {"down": problem["down"][:, rows]}


def sharded_weights(rank, cut, backend=None):
    problem = rank.mlp()
    shard = shard_of(problem, slice(cut, None) if rank.index else slice(cut))
    group = rank.group if backend is None else dist.new_group(backend=backend)
    block = rank.build(shard, sharded=True, group=group)
    assert_block_right(block, problem)
    rank.meet()
    if backend is not None:
        dist.destroy_process_group(group)


def quantized_weights(rank, strategy):
    for recipe in ("fp8_block", "mxfp8"):
        for problem in (
            quantized(rank.mlp(9), recipe),
            fp8_chain(rank.device, recipe, 9, [67, 200, 131, 256]),
        ):
            assert_fp8_block_right(rank.build(problem, strategy, max_tokens=9), problem)
    rank.meet()


def quantized_shards(rank, recipe, widths):
    """Each rank's shard has scales of its own."""
    shards = [fp8_mlp(rank.device, recipe, 9, 136, width, extras=EXTRAS) for width in widths]
    common = {name: shards[0][name] for name in ("x", "residual", "down_bias")}
    problem = shards[rank.index] | common
    block = rank.build(problem, sharded=True)
    is_dequantized = recipe == "fp8_row" and all(widths)
    rounds = not is_dequantized and rounds_activations(block, problem)
    expected = Reference(shards[1] | common, rounds)
    first = {
        name: value for name, value in shards[0].items() if name not in ("residual", "down_bias")
    }
    expected.values += Reference(first, rounds).values
    assert_fp8_block_right(block, problem, expected)
    rank.meet()


def shards_of_a_weight_with_row_scales_stay_quantized(rank):
    problem = quantized(rank.mlp(9), "fp8_row")
    data, scales = problem["up"].data, problem["up"].scales.bfloat16()
    # The ranks may hold the same scales in different dtypes.
    problem["up"] = tilepipe.QuantizedTensor(
        data, scales if rank.index else scales.float(), "fp8_row"
    )
    block = rank.build(
        shard_of(problem, slice(99, None) if rank.index else slice(99)), sharded=True
    )
    assert "(gated silu, fp8_row)" in repr(block)
    assert_fp8_block_right(block, problem)
    rank.meet()


def mistakes_of_one_rank_are_refused_by_both(rank):
    problem = rank.mlp()
    for changes, error, message in [
        ({"gate_bias": None}, ValueError, "gate_bias of rank 1 is None"),
        ({"down": problem["down"][:, 1:]}, ValueError, r"down of rank 1 is .*\[200, 327\]"),
        ({"up": problem["up"].half()}, ValueError, "up of rank 1 is torch.float16"),
        ({"up": problem["up"][0]}, ValueError, r"up of rank 1 has the shape \[72\]"),
        (quantized(problem, "mxfp8"), ValueError, "up of rank 1 is mxfp8 e4m3"),
        ({"gate": 3}, TypeError, "gate of rank 1 is of type int"),
    ]:
        with pytest.raises(error, match=message):
            rank.build(problem | (changes if rank.index else {}), sharded=True)
    with pytest.raises(ValueError, match="rank"):
        rank.build(problem, max_tokens=MAX_TOKENS + rank.index)


def weights_on_the_cpu(rank):
    problem = rank.mlp()
    on_cpu = {name: value.cpu() for name, value in problem.items() if torch.is_tensor(value)}
    block = rank.build(problem | on_cpu, devices=["cuda"])
    assert_block_right(block, problem)
    rank.meet()


def nccl_refuses_two_ranks_on_one_gpu(rank):
    with pytest.raises(RuntimeError, match="NCCL"):
        rank.build(rank.mlp(), "tensor", needs_nccl=True)


def ranks_on_different_hosts_fall_back(rank):
    problem = rank.mlp()
    arguments = weight_arguments(problem) | {"strategy": "pipeline", "max_tokens": MAX_TOKENS}
    remedy = "each rank works alone" if rank.device == "cpu" else "'tensor' runs over NCCL"
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        if rank.device == "cpu":
            patch.setenv("NCCL_HOSTID", f"host-{rank.index}")
        first = tilepipe.ParallelMlp(**arguments, group=rank.group)
        second = tilepipe.ParallelMlp(**arguments, group=rank.group, share_with=first)
    reason = first.fallback_reason
    assert re.fullmatch(f"the ranks are on different hosts.* so {remedy}", reason), reason
    messages = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert messages == [f"tilepipe.ParallelMlp: {reason}"], messages
    assert_matches(call_block(second, problem), problem)
    rank.meet()


def different_token_counts_are_reported(rank):
    problem = with_tokens(rank.mlp(), 9 + rank.index)
    block = rank.build(problem, options=tilepipe.Options(on_timeout="nan"))
    result = call_block(block, problem)
    with pytest.raises(TimeoutError, match="different token count"):
        tilepipe.check()
    assert result.isnan().all()
    rank.meet()


def assert_fails_for_good(block, problem, message):
    """Without `check`. On a GPU the first call is only queued."""
    if block.device.type == "cuda":
        assert call_block(block, problem).isnan().all()
    for _ in range(3):
        with pytest.raises(TimeoutError, match=message):
            call_block(block, problem)


def shards_without_sharded_are_refused(rank):
    problem = rank.mlp()
    halves = slice(164, None) if rank.index else slice(164)
    other_bias = {"down_bias": problem["down_bias"] + rank.index}
    for weights, sharded in [
        (shard_of(problem, halves), False),
        (shard_of(quantized(problem, "fp8_row"), halves), False),
        (shard_of(problem, halves) | other_bias, True),
    ]:
        with pytest.raises(ValueError, match=r"different weights.*sharded=True"):
            rank.build(weights, sharded=sharded)
    other_layout = {"up": problem["up"].T.contiguous().T} if rank.index else {}
    assert_block_right(rank.build(problem | other_layout), problem)
    rank.meet()


def a_call_refused_on_one_rank(rank):
    """Nothing but the refusal tells the calls apart, as their x is the same."""
    problem = rank.mlp(9)
    arguments = weight_arguments(problem) | {"strategy": "tensor", "max_tokens": 9}
    block = tilepipe.ParallelMlp(**arguments, group=rank.group)
    for refusing in [(0, 1), (1,)]:
        assert_matches(call_block(block, problem), problem)
        if rank.index in refusing:
            with pytest.raises(TypeError):
                block(problem["x"].double())
    assert_fails_for_good(block, problem, "in a different call")
    rank.meet()


def ranks_in_different_calls(rank, differing):
    problem, other = rank.mlp(), rank.mlp()
    blocks = [rank.build(problem)]
    blocks.append(rank.build(other, share_with=blocks[0]))
    # Ranks that each compute x may round it differently.
    rounded = {"x": (problem["x"].float() * (1 + rank.index / 256)).to(problem["x"].dtype)}
    assert call_block(blocks[0], problem | rounded).isfinite().all()
    if differing == "block":
        assert_fails_for_good(blocks[rank.index], problem, "in a different call")
    else:
        changes = {differing: other[differing]} if rank.index else {}
        assert_fails_for_good(blocks[0], problem | changes, "in a different call")
    rank.meet()


def the_timeout_is_that_of_the_group(rank):
    problem = rank.mlp(9)
    group = dist.new_group(timeout=timedelta(seconds=4))
    rank.meet()
    block = rank.build(problem, group=group, options=None)
    time.sleep(1.5 * rank.index)
    assert_matches(call_block(block, problem), problem)
    rank.meet()
    if rank.index == 0:
        start = time.monotonic()
        assert_fails_for_good(block, problem, "rank 0 missed its deadline waiting for rank 1")
        assert 4 <= time.monotonic() - start < 4 + GRACE_S
    rank.meet()


def a_corrupt_link_leaves_each_rank_alone(rank):
    """One rank alone sees the wrong value."""
    problem = rank.mlp(9)
    with pytest.warns(RuntimeWarning, match="self-test.*each rank works alone"):
        block = _testing.ParallelMlp(
            **weight_arguments(problem), group=rank.group, max_tokens=9, corrupted_tests=rank.index
        )
    assert_block_right(block, problem)
    rank.meet()


def warmed_up(rank, strategy=None):
    problem = rank.mlp(9)
    block = rank.build(problem, strategy, options=IMPATIENT)
    rank.meet()
    assert_block_right(block, problem)
    rank.meet()
    return block, problem


def assert_loss_is_reported(block, problem, on_second_call=lambda: None):
    """Calls the block until it fails. No call may take long or give a wrong value."""
    for turn in range(200):
        if turn == 1:
            on_second_call()
        start = time.monotonic()
        result = call_block(block, problem)
        try:
            tilepipe.check()
        except TimeoutError:
            elapsed_s = time.monotonic() - start
            assert elapsed_s < IMPATIENT.timeout_s + GRACE_S, f"the call took {elapsed_s:.1f} s"
            assert result.isnan().all(), f"only {result.isnan().sum()} values are NaN"
            return
        assert_matches(result, problem)
    raise AssertionError("no call failed")


def an_absent_rank(rank):
    block, problem = warmed_up(rank, "tensor" if rank.transport == "nccl" else "pipeline")
    if rank.index == 0:
        assert_loss_is_reported(block, problem)
    rank.meet()


def a_stopped_rank(rank):
    """Once it runs again, it must notice the loss too."""
    block, problem = warmed_up(rank)
    if rank.child is None:
        assert_loss_is_reported(block, problem)
    else:
        try:
            assert_loss_is_reported(block, problem, partial(rank.child.send_signal, signal.SIGSTOP))
        finally:
            rank.child.send_signal(signal.SIGCONT)
    rank.meet()


def a_killed_rank(rank):
    """Its first call also shows that a block can be built again after a loss."""
    block, problem = warmed_up(rank)
    assert_loss_is_reported(block, problem, rank.child.kill if rank.child else lambda: None)


def cases_for(transport):
    is_nccl = transport == "nccl"
    cases = {
        strategy: partial(every_use_of_one_block, strategy=strategy)
        for strategy in (["tensor"] if is_nccl else [*STRATEGIES, "auto"])
    }
    for strategy in ["tensor"] if is_nccl else STRATEGIES[:4]:
        cases[f"a chain by {strategy}"] = partial(a_chain_in_fp16, strategy=strategy)
    cases["uneven shards"] = partial(sharded_weights, cut=99, backend="nccl" if is_nccl else None)
    # "auto" runs every strategy, and drops one whose result differs.
    for strategy in ["tensor"] if is_nccl else ["pipeline", "auto"]:
        cases[f"quantised by {strategy}"] = partial(quantized_weights, strategy=strategy)
    if not is_nccl:
        for recipe in RECIPES:
            cases[f"{recipe} shards"] = partial(quantized_shards, recipe=recipe, widths=(200, 77))
        cases["an empty FP8 shard"] = partial(quantized_shards, recipe="fp8_row", widths=(0, 77))
        cases["slices of fp8_row"] = shards_of_a_weight_with_row_scales_stay_quantized
        cases["an empty shard"] = partial(sharded_weights, cut=0)
        cases["mistakes"] = mistakes_of_one_rank_are_refused_by_both
        cases["different token counts"] = different_token_counts_are_reported
        cases["forgotten sharded"] = shards_without_sharded_are_refused
        cases["a refused call"] = a_call_refused_on_one_rank
    for differing in ("x", "residual", "block"):
        cases[f"a different {differing}"] = partial(ranks_in_different_calls, differing=differing)
    cases["the group's timeout"] = the_timeout_is_that_of_the_group
    cases["a corrupt link"] = a_corrupt_link_leaves_each_rank_alone
    if transport != "ipc":
        cases["different hosts"] = ranks_on_different_hosts_fall_back
    else:
        cases["weights on the CPU"] = weights_on_the_cpu
        cases["duplicate NCCL ranks"] = nccl_refuses_two_ranks_on_one_gpu
    return cases | {"absent": an_absent_rank, "stopped": a_stopped_rank, "killed": a_killed_rank}


def run_cases(transport, store_file, index, child):
    """Reports each case by name, and goes on after a failure."""
    torch.set_num_threads(1)
    store = dist.FileStore(store_file, 2)
    dist.init_process_group("gloo", store=store, rank=index, world_size=2)
    rank = Rank(transport, index, child)
    for name, case in cases_for(transport).items():
        dist.barrier()
        # A case that fails on one rank may leave the other inside a collective of its group.
        rank.group = dist.new_group(timeout=timedelta(seconds=15))
        torch.manual_seed(zlib.crc32(name.encode()))
        start, verdict = time.monotonic(), "passed"
        try:
            case(rank)
        except (Exception, pytest.fail.Exception):
            verdict = f"FAILED\n{traceback.format_exc()}"
        elapsed_s = time.monotonic() - start
        print(f"rank {index}, {elapsed_s:.1f} s, {name}: {verdict}\n", end="", flush=True)
