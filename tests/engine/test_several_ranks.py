"""The plugin replaces vLLM's collectives only where they pass the self-test and measure slower."""

import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from cpu_platform import slowed
from engines import PROMPTS, SETTINGS, largest_difference, operations_of, start, tokens_of
from test_models import FP8_TOLERANCE, TOLERANCE

SUMMED = SETTINGS | {"summed_max_tokens": 64}


def let_sums_win(monkeypatch, most_tokens):
    from tilepipe import _vllm_sums

    def is_slow(call):
        is_winning = len(call.args[0]) <= most_tokens
        return call.func.__name__ == "all_reduce" if is_winning else "group" in call.keywords

    monkeypatch.setattr(_vllm_sums, "slowest_us", slowed(_vllm_sums.slowest_us, is_slow))


def run_two_ranks(model, **options):
    with start(model, settings=SUMMED, tensor_parallel_size=2, **options) as engine:
        answers, ranks = engine.run()
    assert ranks[0] == ranks[1]
    return answers, ranks[0], engine.lines


def test_layer_does_the_all_reduces_as_far_as_that_is_faster(checkpoint, stock, monkeypatch):
    model = checkpoint("qwen3")
    expected = stock(model)
    let_sums_win(monkeypatch, 32)
    answers, calls, (line, other) = run_two_ranks(model)
    assert line == other
    assert line.endswith("`layer` with the all-reduces up to 32 tokens, `mlp` up to 64 tokens")
    assert max(tokens_of(calls, "layer_in_group")) == 32
    assert tokens_of(calls, "mlp").keys() == {33, 64}
    # Only the embedding's is left.
    assert (calls["all_reduce", 32], calls["all_reduce", 33]) == (1, 5)
    assert largest_difference(answers, expected) < TOLERANCE


def test_inductor_keeps_the_sums_of_fp8_shards_also_from_the_cache(checkpoint, stock, monkeypatch):
    model = checkpoint("qwen3", "row")
    expected = stock(model)
    let_sums_win(monkeypatch, 64)
    for _ in range(2):
        answers, calls, (line, other) = run_two_ranks(
            model, compilation_config={"mode": 3, "backend": "inductor"}
        )
        assert line == other
        assert line.endswith("2 dense blocks: `layer` with the all-reduces up to 32 tokens")
        assert max(tokens_of(calls, "layer_in_group")) == 32
        assert largest_difference(answers, expected) < FP8_TOLERANCE


@pytest.mark.parametrize(
    "reason", ["measured faster", "failed the self-test", "has a bias", "differs from the engine's"]
)
def test_all_ranks_keep_the_all_reduces(reason, checkpoint, stock, monkeypatch):
    from tilepipe import _graph_sums, _peers

    model = checkpoint("llama" if "bias" in reason else "qwen3")
    expected = stock(model)
    let_sums_win(monkeypatch, 0 if "measured" in reason else 64)
    if "self-test" in reason:
        monkeypatch.setattr(_peers, "_ERROR_LIMIT", 0)
    if "differs" in reason:
        rewriter = _graph_sums.SummingRewriter
        run_node = rewriter._run_node

        def negated_sums(self, engine, node):
            result = run_node(self, engine, node)
            return -result if self._is_sum(node) else result

        monkeypatch.setattr(rewriter, "_run_node", negated_sums)
    answers, calls, lines = run_two_ranks(model)
    for line in lines:
        assert "`mlp` up to 64 tokens (the all-reduces stay vLLM's, as " in line
        assert reason in line
    assert len(lines) == 2
    assert operations_of(calls) == {"mlp"}
    assert largest_difference(answers, expected) < TOLERANCE


def test_one_ranks_objection_holds_for_all(checkpoint, stock, monkeypatch):
    from tilepipe import _graph_sums

    model = checkpoint("qwen3")
    expected = stock(model)
    let_sums_win(monkeypatch, 4)
    verdicts = [None, "rank 1 objects"]
    monkeypatch.setattr(
        _graph_sums.SummingRewriter, "_misfit", lambda *_: verdicts[torch.distributed.get_rank()]
    )
    answers, calls, lines = run_two_ranks(model)
    reasons = sorted(line.rsplit("as ", 1)[1] for line in lines)
    assert reasons == ["another rank objected)", "rank 1 objects)"]
    assert operations_of(calls) == {"mlp"}
    assert largest_difference(answers, expected) < TOLERANCE


def run_data_parallel_rank(model, port, rank):
    os.environ.update(
        VLLM_DP_RANK=str(rank),
        VLLM_DP_RANK_LOCAL=str(rank),
        VLLM_DP_SIZE="2",
        VLLM_DP_MASTER_IP="127.0.0.1",
        VLLM_DP_MASTER_PORT=str(port),
        PLUGIN_LOG=f"{os.environ['PLUGIN_LOG']}.{rank}",
    )
    with start(model, enable_expert_parallel=True, enforce_eager=True) as engine:
        answers, (calls,) = engine.run(PROMPTS[:: 1 if rank == 0 else -1])
    return answers, calls, engine.lines


@pytest.mark.parametrize("wins", [True, False], ids=["faster", "slower"])
def test_data_parallel_ranks_share_their_experts(wins, checkpoint, stock, monkeypatch):
    model = checkpoint("glm4_moe")
    expected = stock(model)
    monkeypatch.setenv("FASTER_EXCHANGE", "tilepipe" if wins else "vllm")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as ranks:
        results = list(ranks.map(run_data_parallel_rank, 2 * [model], 2 * [port], range(2)))
    (first, _, _), (second, _, _) = results
    assert largest_difference(first, expected) < TOLERANCE
    assert largest_difference(second, expected[:1:-1] + expected[:2]) < TOLERANCE
    taken = "`ParallelMoe` from 24 to 192 tokens of all ranks"
    left = "left to vLLM, as vLLM's exchange of tokens measured faster"
    for _, calls, (line,) in results:
        assert line.endswith(f"expert layer: {taken if wins else left}")
        assert bool(tokens_of(calls, "ParallelMoe")) == wins
