"""Small models of each family in real vLLM: what tilepipe runs, and that the answers stay."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checkpoints import LAYERS
from engines import PROMPTS, SETTINGS, largest_difference, operations_of, start, tokens_of

# Stock vLLM rounds activations to FP8 too, which tilepipe does not for few tokens.
TOLERANCE, FP8_TOLERANCE = 0.04, 0.2
FEW = {1, 2, 14, 20, 32}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma"])
def test_layer_is_all_that_runs_between_attention_calls(family, checkpoint, stock):
    expected = stock(checkpoint(family))
    with start(checkpoint(family)) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == ["tilepipe: 2 dense blocks: `layer` up to 64 tokens"]
    assert operations_of(calls) == {"layer"}
    assert tokens_of(calls, "layer").keys() == FEW | {33, 64}
    # Only the first layer's QKV projection is left, and past the limit all four of each layer.
    assert (calls["layer", 64], calls["linear", 64], calls["linear", 65]) == (LAYERS, 1, 4 * LAYERS)
    # Gemma's logits are larger, so rounding puts each side 0.03 from FP32.
    assert largest_difference(answers, expected) < TOLERANCE * (2 if family == "gemma" else 1)


def test_layer_also_runs_large_prefills(checkpoint, stock):
    expected = stock(checkpoint("llama"))
    settings = SETTINGS | {"dense_prefill_min_tokens": 80}
    with start(checkpoint("llama"), settings=settings) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == ["tilepipe: 2 dense blocks: `layer` up to 64 tokens, and from 80 on"]
    assert tokens_of(calls, "layer").keys() == FEW | {33, 64, 80, 96}
    assert largest_difference(answers, expected) < TOLERANCE


def test_by_default_experts_are_ours_at_every_count(checkpoint, stock):
    expected = stock(checkpoint("qwen3_moe"))
    with start(checkpoint("qwen3_moe"), settings={"allow_cpu": True}) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == [
        "tilepipe: 2 expert layers: `layer` up to 2 tokens; 2 expert layers: `moe` from 1 token"
    ]
    assert tokens_of(calls, "expert_layer").keys() == {1, 2}
    assert tokens_of(calls, "moe").keys() == {14, 20, 32, 33, 64, 65, 79, 80, 96}
    assert largest_difference(answers, expected) < TOLERANCE


@pytest.mark.parametrize(("family", "layout"), [("llama", "static"), ("qwen3", "row")])
def test_fp8_has_a_lower_limit(family, layout, checkpoint, stock):
    expected = stock(checkpoint(family, layout))
    with start(checkpoint(family, layout)) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == ["tilepipe: 2 dense blocks: `layer` up to 32 tokens"]
    assert tokens_of(calls, "layer").keys() == FEW
    assert largest_difference(answers, expected) < FP8_TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_experts_run_moe_for_many_tokens(family, checkpoint, stock):
    expected = stock(checkpoint(family))
    with start(checkpoint(family)) as engine:
        answers, (calls,) = engine.run()
    assert engine.lines == ["tilepipe: 2 expert layers: `moe` from 80 tokens"]
    assert operations_of(calls) == {"moe"}
    assert tokens_of(calls, "moe") == {80: LAYERS, 96: LAYERS}
    assert largest_difference(answers, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "limit", "tolerance"),
    [(("glm4_moe",), 64, TOLERANCE), (("deepseek_v3", "block"), 32, FP8_TOLERANCE)],
    ids=["glm4_moe", "deepseek_v3-fp8"],
)
def test_a_dense_layer_and_experts_follow_a_reload(model, limit, tolerance, checkpoint, stock):
    first, second = checkpoint(*model), checkpoint(*model, seed=1)
    expected = [stock(first), stock(second)]
    with start(first) as engine:
        before, _ = engine.run()
        engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": second})
        after, (calls,) = engine.run()
    assert engine.lines == [
        f"tilepipe: 1 dense block: `layer` up to {limit} tokens; "
        "1 expert layer: `moe` from 80 tokens"
    ]
    assert (max(tokens_of(calls, "layer")), min(tokens_of(calls, "moe"))) == (limit, 80)
    assert largest_difference(before, expected[0]) < tolerance
    assert largest_difference(after, expected[1]) < tolerance


def test_two_ranks_run_mlp_and_add_a_bias_once(checkpoint, stock):
    expected = stock(checkpoint("llama"))
    with start(checkpoint("llama"), tensor_parallel_size=2) as engine:
        answers, ranks = engine.run()
    assert engine.lines == 2 * ["tilepipe: 2 dense blocks: `mlp` up to 64 tokens"]
    assert [tokens_of(calls, "mlp").keys() for calls in ranks] == 2 * [FEW | {33, 64}]
    assert largest_difference(answers, expected) < TOLERANCE


@pytest.mark.parametrize("whole_experts", [False, True], ids=["tensor", "expert"])
def test_two_ranks_each_run_their_share_of_the_experts(whole_experts, checkpoint, stock):
    model = checkpoint("glm4_moe")
    expected = stock(model)
    with start(model, tensor_parallel_size=2, enable_expert_parallel=whole_experts) as engine:
        answers, ranks = engine.run()
        assert engine.llm.collective_rpc("run_padding_rows", args=(80,)) == 2 * [40 * [True, False]]
    assert [operations_of(calls) for calls in ranks] == 2 * [{"mlp", "moe"}]
    assert largest_difference(answers, expected) < TOLERANCE


class WeightsOfLayer(TorchDispatchMode):
    """The storages that `layer` is given beside x and the residual."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        if operator is torch.ops.tilepipe.layer.default:
            tensors = filter(torch.is_tensor, tree_leaves((arguments[2:], keywords)))
            self.addresses |= {each.untyped_storage().data_ptr() for each in tensors}
        return operator(*arguments, **keywords or {})


def test_inductor_reads_the_weights_in_place_also_from_the_cache(checkpoint, stock):
    from vllm import SamplingParams
    from vllm.compilation.counter import compilation_counter as counter

    model = checkpoint("qwen3", "block")
    expected = stock(model)
    for loads in (0, 1):
        with (
            counter.expect(num_aot_artifacts_loaded=loads),
            start(model, compilation_config={"mode": 3, "backend": "inductor"}) as engine,
        ):
            answers, (calls,) = engine.run()
            with WeightsOfLayer() as weights:
                engine.llm.generate(PROMPTS[0], SamplingParams(temperature=0, max_tokens=1))
            (parameters,) = engine.llm.apply_model(lambda each: list(each.parameters()))
        assert engine.lines == ["tilepipe: 2 dense blocks: `layer` up to 32 tokens"]
        assert tokens_of(calls, "layer").keys() == FEW
        assert largest_difference(answers, expected) < FP8_TOLERANCE
        # Four norms, and the data and scales of all linears but the first.
        assert len(weights.addresses) == 4 + 2 * (4 * LAYERS - 1)
        assert weights.addresses <= {each.untyped_storage().data_ptr() for each in parameters}


def test_the_cache_key_changes_with_the_plugin(checkpoint):
    """Stock vLLM gets our range of tokens here, so that it cannot be what sets the keys apart."""
    compilation = {"mode": 3, "backend": "eager", "compile_ranges_endpoints": [64]}
    keys = []
    for plugin in (False, True):
        with start(checkpoint("qwen3"), plugin=plugin, compilation_config=compilation) as engine:
            folder = Path(engine.llm.llm_engine.vllm_config.compilation_config.local_cache_dir)
        keys.append(json.loads((folder / "cache_key_factors.json").read_text())["config"])
    assert [name for name in keys[0] if keys[0][name] != keys[1][name]] == ["additional"]


def test_fp16(checkpoint, stock):
    expected = stock(checkpoint("glm4_moe"))
    with start(checkpoint("glm4_moe"), dtype="float16") as engine:
        answers, (calls,) = engine.run()
    assert operations_of(calls) == {"layer", "moe"}
    assert largest_difference(answers, expected) < TOLERANCE
