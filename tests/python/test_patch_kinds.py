"""Each kind of block is taken from the library that has it, and computes what it did."""

import copy
import importlib
import pickle

import pytest
import torch
import transformers
from torch import nn

import tilepipe
from tiny_models import (
    HIDDEN,
    INTERMEDIATE,
    LAYERS,
    assert_runs_right,
    difference,
    expect_calls,
    make_block,
    make_model,
    random_inputs,
    random_text,
    randomize,
)

DECODER = {
    "d_model": HIDDEN,
    "decoder_layers": LAYERS,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": INTERMEDIATE,
    "max_target_positions": 32,
    "decoder_start_token_id": 1,
}
LONGCAT = {
    "num_layers": 1,
    "ffn_hidden_size": INTERMEDIATE,
    "expert_ffn_hidden_size": INTERMEDIATE,
    "n_routed_experts": 2,
    "zero_expert_num": 2,
    "moe_topk": 4,
    "num_experts_per_tok": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
}
# Each family's settings, and its blocks. Where a router follows a block, it chooses every expert.
FAMILIES = {
    "bert": ({"is_decoder": True}, LAYERS),
    "megatron-bert": ({"is_decoder": True}, LAYERS),
    "bart": (DECODER, LAYERS),
    "whisper": (DECODER, LAYERS),
    "opt": ({"ffn_dim": INTERMEDIATE}, LAYERS),
    "bloom": ({}, LAYERS),
    "falcon": ({"head_dim": None, "bias": True}, LAYERS),
    "lfm2_moe": ({"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]}, LAYERS),
    "llama4_text": ({"intermediate_size_mlp": INTERMEDIATE, "num_experts_per_tok": 4}, 2 * LAYERS),
    "longcat_flash": (LONGCAT, 3),
}


pytestmark = pytest.mark.usefixtures("_inference")


def make_family(model_type, device="cpu"):
    return make_model(model_type, device, **FAMILIES[model_type][0])


def assert_patched_and_right(module, run, count, limit=2e-2):
    """`run` takes a module and the dtype of its inputs."""
    expected = run(copy.deepcopy(module).float(), torch.float32)
    report = tilepipe.patch(module, strict=True)
    with expect_calls(count):
        assert difference(run(module, torch.bfloat16), expected) < limit
    assert list(report.calls.values()) == [1] * count


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_is_taken_whole_and_its_copy_too(tiled_device, model_type):
    model, count = make_family(model_type, tiled_device), FAMILIES[model_type][1]
    text = random_text(model)
    unpatched = model(text).logits
    # Now and then a random LongCat is further than that from FP32 with its own code too.
    limit = max(4e-2, 1.5 * difference(unpatched, copy.deepcopy(model).float()(text).logits))
    assert_patched_and_right(model, lambda each, _: each(text).logits, count, limit)
    twin = pickle.loads(pickle.dumps(model))
    with expect_calls(2 * count):
        assert torch.equal(twin(text).logits, model(text).logits)
    tilepipe.unpatch(model)
    assert torch.equal(model(text).logits, unpatched)


@pytest.mark.parametrize("model_type", ["bert", "opt", "llama4_text", "longcat_flash"])
def test_a_family_gets_its_gradients(tiled_device, model_type):
    model = make_family(model_type, tiled_device)
    reference, text = copy.deepcopy(model).float(), random_text(model)
    tilepipe.patch(model, strict=True)
    with torch.enable_grad():
        for each in (model, reference):
            each(text, labels=text).loss.backward()
    found, expected = (
        torch.cat([each.grad.flatten() for each in side.parameters() if each.grad is not None])
        for side in (model, reference)
    )
    assert difference(found, expected) < 0.1


@pytest.mark.parametrize("model_type", ["bert", "opt", "llama4_text"])
def test_a_family_compiles_without_a_break(model_type):
    model = make_family(model_type)
    text, targets = random_text(model), []
    count = len(tilepipe.patch(model).patched)

    def backend(graph, _inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    assert torch.equal(compiled(text, use_cache=False).logits, model(text).logits)
    assert sum(target.startswith("tilepipe.") for target in targets) == count


@pytest.mark.parametrize(
    ("model_type", "path"),
    [
        ("bert", "bert.encoder.layer.0.output.LayerNorm"),
        ("bert", "bert.encoder.layer.0.intermediate"),
        ("opt", "model.decoder.layers.0.fc1"),
        ("llama4_text", "model.layers.0.feed_forward.experts"),
    ],
)
def test_a_later_hook_inside_such_a_block_runs(model_type, path):
    model, seen = make_family(model_type), []
    report = tilepipe.patch(model)
    model.get_submodule(path).register_forward_hook(lambda *_: seen.append(path))
    with expect_calls(len(report.patched) - 1):
        model(random_text(model))
    assert seen == [path]
    assert "has a forward hook" in str(report)


def test_an_inline_block_names_its_own_obstacle():
    model = make_model("opt", ffn_dim=INTERMEDIATE, activation_function="mish")
    assert "in activation_fn" in tilepipe.patch(model).skipped["model.decoder.layers.0"]


def test_an_inline_block_beside_another_block():
    model = make_family("opt")
    adapter = nn.Sequential(nn.Linear(HIDDEN, 8), nn.ReLU(), nn.Linear(8, HIDDEN))
    layer = model.model.decoder.layers[0]
    layer.adapter = randomize(adapter, "cpu")
    assert tilepipe.patch(layer).patched == ["", "adapter"]


INLINE = """
import functools
from torch import nn

def doubled(function):
    return functools.wraps(function)(lambda *inputs: 2 * function(*inputs))

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)

    @doubled
    def forward(self, x):
        x = x.flip(0)
        hidden = self.act(self.fc1(x))
        y = self.fc2(hidden)
        return y.flip(0) - {}
"""


@pytest.mark.parametrize("case", ["plain", "reads_hidden", "edited"])
def test_statements_are_cut_out_only_if_nothing_else_needs_them(case, tmp_path, monkeypatch):
    file = tmp_path / f"inline_{case}.py"
    file.write_text(INLINE.format("hidden" if case == "reads_hidden" else "x"))
    monkeypatch.syspath_prepend(tmp_path)
    layer = randomize(importlib.import_module(file.stem).Layer(), "cpu")
    if case == "edited":
        file.write_text(INLINE.format("2 * x"))
    report = tilepipe.patch(layer)
    if case == "plain":
        assert_runs_right(layer)
    else:
        assert list(report.skipped) == [""]
        assert ("source file differs" in report.skipped[""]) == (case == "edited")


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama_4_runs_only_the_chosen_experts(tiled_device, top_k):
    block = make_block("llama4_text", "Llama4TextMoe", num_experts_per_tok=top_k)
    block.to(tiled_device)
    (x,) = random_inputs(block, tokens=33)
    expected, logits = block(x)
    assert tilepipe.patch(block).patched == ["", "shared_expert"]
    with expect_calls(2):
        found, same = block(x)
    assert difference(found, expected) < 1.5e-2
    assert torch.equal(same, logits)


def test_known_code_that_has_changed_is_left_alone(monkeypatch):
    block = make_block("llama4_text", "Llama4TextMoe")
    monkeypatch.setattr(type(block.experts), "forward", lambda _self, x: x)
    assert "this version of Llama4TextExperts" in tilepipe.patch(block).skipped[""]


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [("deepseek_v4", "DeepseekV4MLP"), ("minimax_m3_vl_text", "MiniMaxM3VLDenseMLP")],
)
def test_a_clamped_block(tiled_device, model_type, class_name):
    block = make_block(model_type, class_name, dense_intermediate_size=INTERMEDIATE)
    assert tilepipe.patch(block.to(tiled_device)).patched == [""]
    assert_runs_right(block)
    assert_runs_right(block, scale=20.0)  # Most values lie beyond the clamps.


@pytest.mark.parametrize("kind", ["relu", "gated-gelu"])
def test_t5(tiled_device, kind):
    sizes = {"vocab_size": 96, "d_model": HIDDEN, "d_ff": INTERMEDIATE, "num_layers": 1}
    model = transformers.T5EncoderModel(transformers.T5Config(**sizes, feed_forward_proj=kind))
    (name,) = tilepipe.patch(randomize(model, tiled_device)).patched
    block = model.get_submodule(name)
    assert_runs_right(block)
    block.wo.float()  # As an FP16 model is loaded.
    with expect_calls(0):
        assert block(*random_inputs(block)).dtype == torch.float32


def test_quick_gelu_is_no_other_gelu(tiled_device):
    block = make_block("clip_text_model", "CLIPMLP", device=tiled_device, hidden_act="quick_gelu")
    block.fc1.bias.sub_(4)  # Where they differ most.
    block.fc2.bias.mul_(0.02)
    tilepipe.patch(block)
    assert_runs_right(block, scale=0.5)


def test_a_sequential_may_be_sliced_and_extended(tiled_device):
    layers = [nn.Linear(HIDDEN, INTERMEDIATE), nn.ReLU(inplace=True), nn.Dropout()]
    block = nn.Sequential(nn.LayerNorm(HIDDEN), *layers, nn.Linear(INTERMEDIATE, HIDDEN))
    twin = copy.deepcopy(randomize(block, tiled_device))
    assert tilepipe.patch(block).patched == [""]
    assert_runs_right(block)
    (x,) = random_inputs(block)
    with expect_calls(0):
        assert torch.equal(block[:2](x), twin[:2](x))
        assert torch.equal(block.append(nn.Tanh())(x), twin(x).tanh())


@pytest.mark.parametrize(
    "activation", ["gelu", "gelu-approximate", "geglu", "geglu-approximate", "swiglu"]
)
def test_diffusers_feed_forward(tiled_device, activation):
    attention = pytest.importorskip("diffusers.models.attention")
    block = randomize(attention.FeedForward(HIDDEN, activation_fn=activation), tiled_device)
    assert tilepipe.patch(block).patched == [""]
    assert_runs_right(block)


def test_a_method_of_an_inner_layer_that_is_replaced_later():
    attention = pytest.importorskip("diffusers.models.attention")
    block = randomize(attention.FeedForward(HIDDEN, activation_fn="gelu"), "cpu")
    twin, (x,) = copy.deepcopy(block), random_inputs(block)
    tilepipe.patch(block)
    block.net[0].gelu = twin.net[0].gelu = torch.tanh
    assert torch.equal(block(x), twin(x))


def test_a_block_of_flux(tiled_device):
    flux = pytest.importorskip("diffusers.models.transformers.transformer_flux")
    block = randomize(flux.FluxTransformerBlock(HIDDEN, 2, HIDDEN // 2), tiled_device)
    image, text = torch.randn(2, 1, 9, HIDDEN, device=tiled_device).bfloat16()

    def run(module, dtype):
        return torch.cat(module(image.to(dtype), text.to(dtype), text[:, 0].to(dtype)))

    assert_patched_and_right(block, run, 2)


def test_a_block_of_wan(tiled_device):
    wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")
    block = randomize(wan.WanTransformerBlock(HIDDEN, INTERMEDIATE, 2), tiled_device)
    video, text = torch.randn(2, 1, 6, HIDDEN, device=tiled_device).bfloat16()

    def run(module, dtype):
        return module(video.to(dtype), text.to(dtype), 0.1 * text.to(dtype), None)

    assert_patched_and_right(block, run, 1)
