"""A patch stands in only for an experts implementation that is known to be the plain sum."""

import copy
import functools
import io

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8, moe

import tilepipe
from tiny_models import expect_calls, make_block, make_model, random_inputs


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    for registry in (moe.ALL_EXPERTS_FUNCTIONS, finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS):
        monkeypatch.setattr(type(registry), "_global_mapping", dict(registry._global_mapping))
        monkeypatch.setattr(registry, "_local_mapping", {})
    with torch.no_grad():
        yield


@functools.wraps(moe.grouped_mm_experts_forward)
def look_alike(_experts, x, _ids, weights):
    return x * weights[:, :1].to(x.dtype)


def plain_experts():
    return make_block("olmoe", "OlmoeExperts"), moe.ALL_EXPERTS_FUNCTIONS


def fp8_experts():
    model = make_model("olmoe", num_hidden_layers=1)
    config = FineGrainedFP8Config()
    finegrained_fp8.replace_with_fp8_linear(model, [], config, pre_quantized=True)
    block = model.model.layers[0].mlp.experts
    state = {name: torch.rand(each.shape).to(each.dtype) for name, each in block.named_parameters()}
    block.load_state_dict(state, assign=True)
    return block, finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS


def assert_runs_look_alike(block):
    inputs = random_inputs(block)
    with expect_calls(0):
        assert torch.equal(block(*inputs), look_alike(block, *inputs))


@pytest.mark.parametrize("make", [plain_experts, fp8_experts])
@pytest.mark.parametrize("name", ["low_rank", "grouped_mm", "eager"])
@pytest.mark.parametrize("how", ["register", "__setitem__"])
def test_another_implementation_before_or_after_patching(make, name, how):
    block, registry = make()
    assert tilepipe.patch(block).patched == [""]
    getattr(registry, how)(name, look_alike)
    block.config._experts_implementation = name
    for clone in (lambda each: each, copy.deepcopy, saved_and_loaded):
        twin = clone(block)
        assert_runs_look_alike(twin)
        twin.config._experts_implementation = "batched_mm"
        with expect_calls(1):
            twin(*random_inputs(twin))
        twin.config._experts_implementation = name
    assert f'"{name}", is not known to be the plain' in tilepipe.patch(block).skipped[""]
    assert_runs_look_alike(block)


@pytest.mark.parametrize("make", [plain_experts, fp8_experts])
def test_transformers_own_are_replaced_unless_they_exchange_tokens(make):
    block, registry = make()
    for name in {None, "eager", *registry} - {"tilepipe"}:
        block.config._experts_implementation = name
        assert tilepipe.patch(block).patched == ([] if name == "deepgemm_megamoe" else [""]), name


def test_a_compiled_model_follows_the_choice():
    model = make_model("olmoe")
    block = model.get_submodule(tilepipe.patch(model).patched[0])
    inputs = random_inputs(block)
    plain, other = block(*inputs), look_alike(block, *inputs)
    torch.compiler.reset()
    compiled = torch.compile(lambda *each: block(*each), backend="eager", fullgraph=True)
    moe.ALL_EXPERTS_FUNCTIONS.register("low_rank", look_alike)
    for name, expected in [("batched_mm", plain), ("low_rank", other), ("batched_mm", plain)]:
        model.set_experts_implementation(name)
        assert torch.equal(compiled(*inputs), expected)
    moe.ALL_EXPERTS_FUNCTIONS.register("batched_mm", look_alike)
    assert torch.equal(compiled(*inputs), other)


def test_an_implementation_may_switch_to_another_for_a_while():
    def doubled(experts, *inputs):
        name = experts.config._experts_implementation
        experts.config._experts_implementation = "eager"
        result = 2 * experts(*inputs)
        experts.config._experts_implementation = name
        return result

    block, registry = plain_experts()
    config, inputs = block.config, random_inputs(block)
    tilepipe.patch(block)
    expected = 2 * block(*inputs)
    registry.register("doubled", doubled)
    config._experts_implementation = "doubled"
    for _ in range(2):
        assert torch.equal(block(*inputs), expected)


def test_a_name_that_is_not_registered_still_raises():
    block, _ = plain_experts()
    tilepipe.patch(block)
    block.config._experts_implementation = "misspelt"
    with pytest.raises(KeyError, match="misspelt"):
        block(*random_inputs(block))


def test_a_class_s_own_loop_is_not_known():
    block, _ = plain_experts()
    kind = type("Experts", (type(block),), {"forward": look_alike})
    block.__class__ = moe.use_experts_implementation(kind)
    assert '"eager", is not known' in tilepipe.patch(block).skipped[""]
    block.config._experts_implementation = "grouped_mm"
    assert tilepipe.patch(block).patched == [""]
    block.config._experts_implementation = "eager"
    assert_runs_look_alike(block)


def test_a_loop_that_ignores_a_subclass_s_gating():
    def apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * (up + 1)

    block, _ = plain_experts()
    block.__class__ = type("Experts", (type(block),), {"_apply_gate": apply_gate})
    assert '"eager", is not known' in tilepipe.patch(block).skipped[""]
