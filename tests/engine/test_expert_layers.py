"""With `expert_layer_max_tokens`, a block of experts runs inside `layer`, router and all."""

import pytest

from checkpoints import LAYERS
from engines import PROMPTS, SETTINGS, largest_difference, operations_of, start, tokens_of

ENABLED = SETTINGS | {"expert_layer_max_tokens": 16, "expert_layer_fp8_max_tokens": 16}
TAKEN = "`layer` up to 16 tokens"


@pytest.mark.parametrize(
    ("family", "changes"),
    [("qwen3_moe", {}), ("mixtral", {}), ("qwen3_moe", {"shared_expert_intermediate_size": 128})],
    ids=["qwen3_moe", "mixtral", "gated-shared-expert"],
)
def test_layer_is_all_that_runs_between_attention_calls(family, changes, checkpoint, stock):
    model = checkpoint(family, **changes)
    expected = stock(model)
    with start(model, settings=ENABLED) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == [
        f"tilepipe: 2 expert layers: {TAKEN}; 2 expert layers: `moe` from 80 tokens"
    ]
    assert tokens_of(calls, "expert_layer").keys() == {1, 2, 14}
    assert (calls["expert_layer", 14], calls["linear", 14]) == (LAYERS, 1)
    assert largest_difference(answers, expected) < 0.04


def test_grouped_fp8_experts_follow_a_reload(checkpoint, stock):
    first, second = (checkpoint("deepseek_v3", "block", seed=seed) for seed in (0, 1))
    expected = stock(second)
    with start(first, settings=ENABLED) as engine:
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
        answers, (calls,) = engine.run()
    assert f"1 expert layer: {TAKEN}" in engine.lines[0]
    assert calls["expert_layer", 14] == 1
    assert largest_difference(answers, expected) < 0.2


@pytest.mark.parametrize("is_misread", [False, True])
def test_the_comparison_sees_which_experts_are_chosen(is_misread, checkpoint, monkeypatch):
    """Three of 32 experts, from the best of eight groups."""
    if is_misread:
        from tilepipe import Router

        def without_groups(*arguments, **keywords):
            return Router(*arguments, **keywords | {"top_groups": 8})

        monkeypatch.setattr("tilepipe._vllm_routed.Router", without_groups)
    sizes = {"n_routed_experts": 32, "num_experts_per_tok": 3, "n_group": 8, "topk_group": 1}
    with start(checkpoint("deepseek_v3", **sizes), settings=ENABLED) as engine:
        fate = "left to vLLM, as the result differs" if is_misread else TAKEN
        assert f"1 expert layer: {fate}" in engine.lines[0]


def test_inductor_and_its_cache(checkpoint, stock):
    model, compilation = checkpoint("qwen3_moe"), {"mode": 3, "backend": "inductor"}
    expected = stock(model)
    for _ in range(2):
        with start(model, settings=ENABLED, compilation_config=dict(compilation)) as engine:
            answers, (calls,) = engine.run()
        assert f"2 expert layers: {TAKEN}" in engine.lines[0]
        assert tokens_of(calls, "expert_layer").keys() == {1, 2, 14}
        assert largest_difference(answers, expected) < 0.04


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("glm4_moe", {}, "the router's weight is not of the model's type"),
        ("qwen3_moe", {"tensor_parallel_size": 2}, "the ranks add up its result"),
        ("qwen2_moe", {}, "Qwen2MoeSparseMoeBlock computes more than"),
    ],
    ids=["fp32-router", "two-ranks", "transformers-back-end"],
)
def test_a_block_that_it_cannot_take(family, options, reason, checkpoint):
    with start(checkpoint(family), settings=ENABLED, **options) as engine:
        _, (calls, *_) = engine.run(PROMPTS[:1])
    assert f"left to vLLM, as {reason}" in engine.lines[0]
    assert "expert_layer" not in operations_of(calls)
