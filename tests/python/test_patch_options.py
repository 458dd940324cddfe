"""The arguments of `patch`, and its report's counts."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import tilepipe
from tilepipe import _patch_gain
from tiny_models import (
    HIDDEN,
    LAYERS,
    difference,
    expect_calls,
    make_block,
    make_model,
    random_inputs,
    random_text,
)

pytestmark = pytest.mark.usefixtures("_inference")


@pytest.fixture(params=["llama", "olmoe"])
def model(request):
    return make_model(request.param)


def add_hook(model, name):
    return model.get_submodule(name).act_fn.register_forward_hook(lambda *_: None)


def test_options_reach_each_call_of_a_model_and_its_copies(model):
    options = tilepipe.Options(max_sms=1, timeout_s=30)
    name = tilepipe.patch(model, options=options).patched[0]
    operation = "moe" if name.endswith("experts") else "mlp"
    with mock.patch.object(tilepipe, operation, wraps=getattr(tilepipe, operation)) as spy:
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            each(random_text(model))
    assert [call.kwargs["options"] for call in spy.call_args_list] == [options] * 3 * LAYERS
    block = model.get_submodule(name)
    torch.compiler.reset()
    inputs = random_inputs(block)
    compiled = torch.compile(lambda *each: block(*each), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), block(*inputs))


def test_a_filter_chooses_the_blocks(model):
    seen = {}

    def is_second(name, module):
        seen[name] = module
        return ".1." in name

    report = tilepipe.patch(model, filter=is_second, strict=True)
    first, second = seen
    assert all(model.get_submodule(name) is module for name, module in seen.items())
    assert (report.patched, report.skipped) == ([second], {first: "the filter left it out"})
    with expect_calls(1):
        model(random_text(model))


def test_the_report_counts_calls_and_fallbacks(model):
    report, text = tilepipe.patch(model), random_text(model)
    first, second = report.patched
    assert (report.calls, report.fallbacks) == ({first: 0, second: 0}, {})
    model(text)
    copy.deepcopy(model)(text)
    with add_hook(model, first):
        model(text)
        model(text)
    reason = "act_fn has a forward hook; remove it, or hook the whole block"
    assert (report.calls, report.fallbacks) == ({first: 1, second: 3}, {first: {reason: 2}})
    assert str(report).endswith(f"calls through tilepipe: 4, fallbacks: 2\n  {first}: {reason}")


def test_the_report_names_a_block_that_is_never_called():
    blocks = nn.ModuleList(make_block("llama", "LlamaMLP") for _ in range(2))
    report = tilepipe.patch(blocks)
    blocks[0](*random_inputs(blocks))
    assert str(report).endswith("\n  1: not called so far")


def test_another_experts_implementation_is_a_fallback(monkeypatch):
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    block = make_block("olmoe", "OlmoeExperts")
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._local_mapping, "mine", lambda _, x, *__: x)
    strict = copy.deepcopy(block)
    report = tilepipe.patch(block)
    tilepipe.patch(strict, strict=True)
    block.config._experts_implementation = strict.config._experts_implementation = "mine"
    block(*random_inputs(block))
    ((reason, count),) = report.fallbacks[""].items()
    assert ('"mine"' in reason, count) == (True, 1)
    with pytest.raises(RuntimeError, match='"mine"'):
        strict(*random_inputs(block))


def test_strict_refuses_a_skip_and_a_fallback(model):
    text = random_text(model)
    name = tilepipe.patch(model, strict=True).patched[1]
    add_hook(model, name)
    with pytest.raises(RuntimeError, match=f"{name} cannot run.*act_fn has a forward hook"):
        model(text)
    with pytest.raises(ValueError, match=f"{name}: act_fn has a forward hook"):
        tilepipe.patch(model, strict=True, quantize="fp8_row")
    assert all(each.element_size() > 1 for each in (*model.parameters(), *model.buffers()))
    with expect_calls(0):
        model(text)
    with pytest.raises(ValueError, match="found no block"):
        tilepipe.patch(model, strict=True, filter=lambda *_: False)


@pytest.mark.parametrize("model_type", ["llama", "opt"])
@torch.enable_grad()
def test_without_recompute_training_is_pytorchs_own(model_type):
    model = make_model(model_type, word_embed_proj_dim=HIDDEN, ffn_dim=128)
    reference, text = copy.deepcopy(model), random_text(model)
    report = tilepipe.patch(model, recompute=False, strict=True)
    twin = pickle.loads(pickle.dumps(model))
    with expect_calls(0):
        for each in (model, twin, reference):
            each(text, labels=text).loss.backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(found.grad, expected.grad)
    assert "recompute is False" in str(report)
    with expect_calls(LAYERS), torch.no_grad():
        model(text)
    model.requires_grad_(False)
    with expect_calls(LAYERS):
        model(text)
    model.get_submodule(report.patched[0]).requires_grad_()  # The next block's input needs one.
    with expect_calls(0):
        model(text)


@pytest.mark.parametrize(
    ("kind", "quantize"), [("OlmoeExperts", None), ("OlmoeMLP", "fp8_row")], ids=["experts", "fp8"]
)
@torch.enable_grad()
def test_experts_and_fp8_always_recompute(kind, quantize):
    block = make_block("olmoe", kind)
    tilepipe.patch(block, recompute=False, quantize=quantize)
    x, *routing = random_inputs(block)
    with expect_calls(1):
        assert block(x.requires_grad_(), *routing).requires_grad


@torch.enable_grad()
def test_without_recompute_compiled_training_is_pytorchs_own():
    block = make_block("llama", "LlamaMLP")
    (x,), reference = random_inputs(block), copy.deepcopy(block)
    tilepipe.patch(block, recompute=False)
    torch.compiler.reset()
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), reference(x))
    with torch.no_grad():
        assert not torch.equal(compiled(x), reference(x))


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"options": {}}, TypeError),
        ({"filter": "mlp"}, TypeError),
        ({"strict": "no"}, TypeError),
        ({"recompute": None}, TypeError),
        ({"quantize": "fp9"}, ValueError),
    ],
)
def test_a_bad_argument_changes_nothing(keywords, error):
    block = make_block("llama", "LlamaMLP")
    tilepipe.patch(block)
    with pytest.raises(error, match=f"tilepipe.patch: {next(iter(keywords))} is"):
        tilepipe.patch(block, **keywords)
    with expect_calls(1):
        block(*random_inputs(block))


def test_a_report_of_the_first_release_loads():
    stored = b"ctilepipe\nPatchReport\n)\x81(Vpatched\n(Va\nlVskipped\n(ddb."
    assert str(pickle.loads(stored)) == "blocks patched: 1, skipped: 0"


BLOCKS = [
    ("llama", "LlamaMLP"),
    ("phi3", "Phi3MLP"),
    ("falcon", "FalconMLP"),
    ("olmoe", "OlmoeExperts"),
    ("gpt_oss", "GptOssExperts"),
]


@pytest.mark.parametrize("kind", BLOCKS, ids=lambda kind: kind[1])
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"])
def test_quantize_keeps_only_fp8(tiled_device, kind, recipe):
    block = make_block(*kind, device=tiled_device, ffn_hidden_size=128)
    original, inputs = copy.deepcopy(block), random_inputs(block)
    tilepipe.patch(block, quantize=recipe, strict=True)
    held, before = (
        sum(t.nbytes for t in (*b.parameters(), *b.buffers())) for b in (block, original)
    )
    assert held < 0.56 * before
    with expect_calls(1):
        result = block(*inputs)
    assert difference(result, original(*inputs)) < 0.1
    tilepipe.unpatch(block)
    assert difference(result, block(*inputs)) < 6e-2
    for found, expected in zip(block.named_parameters(), original.named_parameters(), strict=True):
        assert (found[0], found[1].stride()) == (expected[0], expected[1].stride())
        assert difference(found[1], expected[1]) < 4e-2
    assert list(block.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("model_type", ["gpt2", "qwen2_moe"])
def test_a_quantised_model_is_saved_loaded_copied_and_cast(model_type, tmp_path):
    model, other = (make_model(model_type, num_experts_per_tok=4) for _ in range(2))
    text = random_text(model)
    for each in (model, other):
        count = len(tilepipe.patch(each, quantize="fp8_row").patched)
    logits = model(text).logits
    model.save_pretrained(tmp_path)
    assert (
        difference(type(model).from_pretrained(tmp_path, use_kernels=False)(text).logits, logits)
        < 3e-2
    )
    other.load_state_dict(model.state_dict())
    with expect_calls(3 * count):
        assert difference(other(text).logits, logits) < 3e-2
        assert torch.equal(pickle.loads(pickle.dumps(model))(text).logits, logits)
        twin = copy.deepcopy(model).half()
        assert difference(twin(text).logits, logits) < 3e-2
    tilepipe.unpatch(twin)
    assert {each.dtype for each in twin.state_dict().values()} == {torch.float16}
    with pytest.raises(RuntimeError, match=r"Missing key.*mlp\.\S*_proj"):
        other.load_state_dict({k: v for k, v in model.state_dict().items() if "mlp" not in k})


def test_a_quantised_block_compiles_and_cannot_fall_back(model):
    name = tilepipe.patch(model, quantize="fp8_block").patched[0]
    block, inputs = model.get_submodule(name), random_inputs(model.get_submodule(name))
    torch.compiler.reset()
    compiled = torch.compile(lambda *each: block(*each), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), block(*inputs))
    add_hook(model, name)
    with pytest.raises(RuntimeError, match=r"tilepipe\.unpatch restores: act_fn has a forward"):
        block(*inputs)


def test_scales_that_would_span_a_merged_projection():
    block = make_block("phi3", "Phi3MLP", intermediate_size=64)
    assert 'use quantize="fp8_row"' in tilepipe.patch(block, quantize="fp8_block").skipped[""]
    assert block.down_proj.weight.dtype == torch.bfloat16


@pytest.fixture
def small_block(tiled_device, monkeypatch):
    """The rule is for GPUs, so on the CPU this pretends to be on one."""
    if tiled_device == "cpu":
        monkeypatch.setattr(_patch_gain, "is_on_gpu", lambda _x: True)
    return make_block("llama", "LlamaMLP", device=tiled_device)


def rows_for(block, tokens):
    return torch.randn(tokens, block.up_proj.in_features).to(block.up_proj.weight)


def test_a_call_that_cannot_gain_runs_the_blocks_own_code(small_block, monkeypatch):
    twin, x = copy.deepcopy(small_block), rows_for(small_block, 100)
    flops = 2 * sum(each.numel() for each in twin.parameters())
    monkeypatch.setattr(_patch_gain, "_LEAST_EAGER_FLOPS", 100 * flops)
    report = tilepipe.patch(small_block)
    for tokens in (65, 99):
        assert torch.equal(small_block(x[:tokens]), twin(x[:tokens]))
    small_block(x[:64]), small_block(x)
    assert (report.calls, report.fallbacks) == ({"": 2}, {"": {_patch_gain.TOO_SMALL: 2}})


@pytest.mark.parametrize(
    "keywords", [{"strict": True}, {"options": tilepipe.Options()}, {"quantize": "fp8_row"}]
)
def test_settings_that_ask_for_tilepipe_get_it_at_any_size(small_block, keywords):
    x = rows_for(small_block, 65)
    report = tilepipe.patch(small_block, **keywords)
    small_block(x)
    assert (report.calls, report.fallbacks) == ({"": 1}, {})


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_a_graph_for_one_token_count_steps_aside(small_block, dynamic):
    codes = []
    tilepipe.patch(small_block)
    torch.compiler.reset()

    def backend(graph, _inputs):
        codes.append(graph.code)
        return graph.forward

    compiled = torch.compile(small_block, backend=backend, dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        compiled(rows_for(small_block, 70))
    assert ["tilepipe" in code for code in codes] == [dynamic]
