"""A patched model computes what it did before, through tilepipe, and stays an ordinary model."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
import transformers
from torch import nn

import tilepipe
from tiny_models import (
    LAYERS,
    assert_runs_right,
    difference,
    expect_calls,
    make_block,
    make_model,
    random_inputs,
    random_text,
    run_in_fp32,
)

DENSE = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "olmo", "olmo2"]
BLOCKS_IN_A_LAYER = {
    **{model_type: ["mlp"] for model_type in [*DENSE, "phi3", "gpt2", "starcoder2", "gpt_neox"]},
    **{model_type: ["mlp.experts"] for model_type in ["mixtral", "olmoe", "qwen3_moe", "gpt_oss"]},
    "qwen2_moe": ["mlp.experts", "mlp.shared_expert"],
}


@pytest.fixture(params=["llama", "olmoe"])
def model(request, tiled_device):
    return make_model(request.param, tiled_device)


@pytest.fixture
def block(model):
    """The first block of the patched model."""
    return model.get_submodule(tilepipe.patch(model).patched[0])


@pytest.mark.parametrize("model_type", BLOCKS_IN_A_LAYER)
@torch.no_grad()
def test_every_block_is_patched(tiled_device, model_type):
    # With every expert chosen, no near tie in a router can fall the other way.
    model = make_model(model_type, tiled_device, num_experts_per_tok=4)
    text = random_text(model)
    expected = model(text).logits
    report = tilepipe.patch(model)
    names = [name.split(".", 3)[3] for name in report.patched]
    assert (sorted(names), report.skipped) == (sorted(BLOCKS_IN_A_LAYER[model_type] * LAYERS), {})
    with expect_calls(len(names)):
        assert difference(model(text).logits, expected) < 3e-2
    for name in report.patched:
        assert_runs_right(model.get_submodule(name))


@pytest.mark.parametrize(
    ("model_type", "class_name", "settings"),
    [
        ("llama", "LlamaMLP", {"mlp_bias": True}),
        ("nemotron", "NemotronMLP", {}),
        ("nemotron_h", "NemotronHExperts", {}),
        ("gpt_oss", "GptOssExperts", {}),
        ("deepseek_v4", "DeepseekV4Experts", {}),
        ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {}),
    ],
)
def test_biases_clamps_and_layouts(tiled_device, model_type, class_name, settings):
    block = make_block(model_type, class_name, device=tiled_device, **settings)
    assert tilepipe.patch(block).patched == [""]
    assert_runs_right(block)
    assert_runs_right(block, scale=20.0)  # Most values lie beyond the clamps.


@pytest.mark.parametrize("name", sorted(transformers.activations.ACT2CLS.keys() - {"xielu"}))
@torch.no_grad()
def test_an_activation_is_the_same_function_or_is_refused(name):
    block = make_block("llama", "LlamaMLP", hidden_act=name)
    report = tilepipe.patch(block)
    is_known = name.startswith("gelu") or name in ("linear", "relu", "relu2", "silu", "swish")
    is_known = is_known or name == "quick_gelu"
    if not is_known or name == "gelu_10":
        assert type(block.act_fn).__name__ in report.skipped[""]
        return
    # The two GELUs differ most, by a tenth, where the gate is near -3.
    block.half().gate_proj.weight.fill_(-3 / 64 if "gelu" in name else 1 / 64)
    x = torch.ones(1, 64, dtype=torch.float16)
    with expect_calls(1):
        assert difference(block(x), run_in_fp32(block, [x])) < 8e-3


@torch.no_grad()
def test_the_state_is_unchanged_and_unpatch_restores_all(model):
    def describe():
        return [(type(each), dict(vars(each))) for each in model.modules()]

    text = random_text(model)
    logits, modules, config = model(text).logits, describe(), model.config.to_json_string()
    state = {name: (each.data_ptr(), each.stride()) for name, each in model.state_dict().items()}
    report = tilepipe.patch(model)
    assert tilepipe.patch(model) == report
    assert {key: (t.data_ptr(), t.stride()) for key, t in model.state_dict().items()} == state
    assert model.config.to_json_string() == config
    with expect_calls(LAYERS):
        model(text)
    for _ in range(2):
        tilepipe.unpatch(model)
        assert describe() == modules
    with expect_calls(0):
        assert torch.equal(model(text).logits, logits)


@pytest.mark.parametrize("change", ["copy_", "data", "parameter", "load", "assign", "to"])
@torch.no_grad()
def test_new_weights_are_used(block, change):
    assert_runs_right(block)
    fresh = {name: torch.randn_like(each) / 8 for name, each in block.named_parameters()}
    for name, tensor in fresh.items():
        owner, _, attribute = name.rpartition(".")
        if change == "copy_":
            block.get_parameter(name).copy_(tensor)
        elif change == "data":
            block.get_parameter(name).data = tensor
        elif change == "parameter":
            setattr(block.get_submodule(owner), attribute, nn.Parameter(tensor))
    if change in ("load", "assign"):
        block.load_state_dict(fresh, assign=change == "assign")
    x, *routing = random_inputs(block)
    if change == "to":
        block, x = block.to(torch.float16), x.half()
    with expect_calls(1):
        assert difference(block(x, *routing), run_in_fp32(block, (x, *routing))) < 8e-3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@torch.no_grad()
def test_a_copy_is_patched_and_has_its_own_weights(model, clone):
    name = tilepipe.patch(model).patched[0]
    twin, text = clone(model), random_text(model)
    with expect_calls(2 * LAYERS):
        logits = model(text).logits
        assert torch.equal(twin(text).logits, logits)
    for parameter in twin.get_submodule(name).parameters():
        parameter.neg_()
    assert_runs_right(twin.get_submodule(name))
    tilepipe.unpatch(twin)
    assert type(twin.get_submodule(name)).__module__.startswith("transformers")
    with expect_calls(LAYERS):
        assert not torch.equal(twin(text).logits, logits)
        assert torch.equal(model(text).logits, logits)


@pytest.mark.parametrize(
    ("kind", "loader"),
    [("OlmoeMLP", b"_patch_dense\n_new_block"), ("OlmoeExperts", b"_patch_experts\n_load_view")],
)
def test_pickles_name_the_released_loaders(kind, loader):
    """Users' files call these functions, so they must keep their names and arguments."""
    block = make_block("olmoe", kind)
    tilepipe.patch(block)
    assert b"ctilepipe." + loader + b"\n" in pickle.dumps(block, protocol=2)


@torch.no_grad()
def test_pickled_experts_register_themselves_or_drop_an_outdated_proof(monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    block = make_block("olmoe", "OlmoeExperts")
    tilepipe.patch(block)
    stored = pickle.dumps(block)
    monkeypatch.delitem(ExpertsInterface._global_mapping, "tilepipe")
    assert_runs_right(pickle.loads(stored))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "99.0.0")
    with expect_calls(0):
        pickle.loads(stored)(*random_inputs(block))


def test_a_patched_block_is_freed_at_once():
    block = make_block("llama", "LlamaMLP")
    gc.disable()
    try:
        tilepipe.patch(block)
        weight = weakref.ref(block.up_proj.weight)
        del block
        assert weight() is None
    finally:
        gc.enable()


def test_generate_and_a_switch_of_implementation_keep_the_patch(tiled_device):
    model = make_model("olmoe", tiled_device)
    twin = type(model)(model.config).to(tiled_device, torch.bfloat16)
    tilepipe.patch(model)
    for implementation in ("grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)
        with expect_calls(3 * LAYERS):
            for each in (model, twin):  # They share one config.
                each.generate(random_text(model), max_new_tokens=3)
    twin.set_experts_implementation("tilepipe")
    with pytest.raises(ValueError, match=r"call tilepipe\.patch"):
        twin(random_text(twin))


@pytest.mark.parametrize("model_type", ["llama", "olmoe", "gpt_oss"])
def test_training_gets_the_gradients(tiled_device, model_type):
    # With every expert chosen, no near tie in a router can fall the other way.
    model = make_model(model_type, tiled_device, num_experts_per_tok=4)
    reference, text = copy.deepcopy(model), random_text(model)
    tilepipe.patch(model)
    with expect_calls(LAYERS):
        for each in (model, reference):
            each.train()(text, labels=text).loss.backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert difference(found.grad, expected.grad) < 5e-2


@pytest.mark.parametrize("model_type", ["phi3", "gpt2", "starcoder2", "qwen2_moe", "gpt_oss"])
def test_learning_sees_the_logits_that_sampling_saw(tiled_device, model_type):
    model = make_model(model_type, tiled_device)
    text, count = random_text(model), len(tilepipe.patch(model).patched)
    for each in model.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0  # As trainers do.
    with expect_calls(2 * count):
        with torch.inference_mode():
            sampled = model(text).logits
        assert torch.equal(model.train()(text).logits, sampled)
    assert count >= LAYERS


@pytest.mark.parametrize("model_type", ["llama", "phi3", "gpt2", "qwen2_moe", "gpt_oss"])
@torch.no_grad()
def test_all_layers_share_one_compiled_graph(tiled_device, model_type):
    model = make_model(model_type, tiled_device, num_experts_per_tok=4)
    names = tilepipe.patch(model).patched
    graphs = []

    def backend(graph, _inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    torch.compiler.reset()
    compiled = torch.compile(lambda block, x: block(x), backend=backend, fullgraph=True)
    x = random_inputs(model)[0][None]
    for name, block in model.named_modules():
        if name.endswith(".mlp"):
            torch.testing.assert_close(compiled(block, x), block(x), rtol=0, atol=0)
    (targets,) = graphs
    assert sum(target.startswith("tilepipe.") for target in targets) * LAYERS == len(names)


@pytest.mark.parametrize("replaced", ["layer", "method"])
@torch.no_grad()
def test_compiled_code_notices_what_arrives_later(model, block, replaced):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: block(*inputs), backend="eager", fullgraph=True)
    model.config._experts_implementation = "batched_mm"
    inputs = random_inputs(block)
    compiled(*inputs)
    if replaced == "layer":
        block.act_fn = nn.Tanh()
    elif hasattr(block, "_apply_gate"):
        block._apply_gate = lambda gate_up: gate_up.chunk(2, dim=-1)[0]
    else:
        block.act_fn.forward = lambda gate: gate
    assert difference(compiled(*inputs), run_in_fp32(block, inputs)) < 2e-2


def test_the_report_reads_well():
    blocks = nn.ModuleList(make_block("llama", "LlamaMLP") for _ in range(4))
    blocks[1:].float()
    assert str(tilepipe.patch(blocks)) == (
        "blocks patched: 1, skipped: 3\n"
        "  1 and 2 more: it runs in torch.float32, and tilepipe takes BF16, FP16 or FP8; "
        "use dtype=torch.bfloat16"
    )
    assert "\n  the model itself: it runs in" in str(tilepipe.patch(blocks[1]))


def test_the_report_says_when_there_is_no_block():
    report = tilepipe.patch(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)))
    assert str(report) == "blocks patched: 0, skipped: 0\n  found no MLP block or experts"


@pytest.mark.parametrize("operation", [tilepipe.patch, tilepipe.unpatch])
def test_only_a_module_is_taken(operation):
    with pytest.raises(TypeError, match="model is of type str"):
        operation("gpt2")
