"""What is not provably the same is left to its own forward, whether it came before or after."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import tilepipe
from tiny_models import (
    HIDDEN,
    INTERMEDIATE,
    LAYERS,
    assert_runs_right,
    expect_calls,
    make_block,
    make_model,
    random_inputs,
    randomize,
)

pytestmark = pytest.mark.usefixtures("_inference")


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base_layer = base
        self.lora = nn.Parameter(base.weight.flip(0))

    def forward(self, x):
        return self.base_layer(x) + x @ self.lora.T


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Sharded(torch.Tensor):
    """Like a DTensor or a quantised weight, a subclass that gives operations its own meaning."""


def wrap_forward(module):
    module.forward = functools.partial(lambda inner, *inputs: 2 * inner(*inputs), module.forward)


def subclass_weight(module, name):
    setattr(module, name, nn.Parameter(getattr(module, name).data.as_subclass(Sharded)))


def double_output(_module, _inputs, output):
    return 2 * output


DENSE_CHANGES = {
    "Lora": lambda block: setattr(block, "up_proj", Lora(block.up_proj)),
    "ScaledLinear": lambda block: setattr(block.up_proj, "__class__", ScaledLinear),
    "down_proj has a forward hook": lambda b: b.down_proj.register_forward_hook(double_output),
    "up_proj has a forward hook": lambda b: prune.l1_unstructured(b.up_proj, "weight", 0.5),
    "backward hook": lambda block: block.up_proj.register_full_backward_hook(lambda *_: None),
    "down_proj has had its forward replaced": lambda block: wrap_forward(block.down_proj),
    "parametrised": lambda b: parametrize.register_parametrization(b.up_proj, "weight", nn.Tanh()),
    "Sharded": lambda block: subclass_weight(block.down_proj, "weight"),
}
EXPERT_CHANGES = {
    "parametrised": lambda b: parametrize.register_parametrization(b, "down_proj", nn.Tanh()),
    "Sharded": lambda block: subclass_weight(block, "down_proj"),
    "_apply_gate": lambda block: setattr(block, "_apply_gate", lambda x: x[:, :INTERMEDIATE]),
}
COMMON_CHANGES = {
    "act_fn has a forward hook": lambda block: block.act_fn.register_forward_hook(double_output),
    "Tanh": lambda block: setattr(block, "act_fn", nn.Tanh()),
    "float32": lambda block: block.float(),
}
CHANGES = [
    pytest.param(kind, reason, change, id=f"{kind[0]}-{reason}")
    for kind, own in [
        (("llama", "LlamaMLP"), DENSE_CHANGES),
        (("olmoe", "OlmoeExperts"), EXPERT_CHANGES),
    ]
    for reason, change in (own | COMMON_CHANGES).items()
]


def assert_same_as(block, twin):
    x, *routing = random_inputs(block)
    x = x.to(next(block.parameters()).dtype)
    with expect_calls(0):
        assert torch.equal(block(x, *routing), twin(x, *routing))


@pytest.mark.parametrize(("kind", "reason", "change"), CHANGES)
def test_a_change_before_or_after_patching(kind, reason, change):
    block = make_block(*kind)
    twin = copy.deepcopy(block)
    assert tilepipe.patch(block).patched == [""]
    change(block)
    change(twin)
    assert_same_as(block, twin)
    for each in (block, twin):
        report = tilepipe.patch(each)
        assert report.patched == []
        assert reason in report.skipped[""]
    assert_same_as(block, twin)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (("falcon_h1", "FalconH1MLP"), "computes neither"),
        (("bitnet", "BitNetMLP"), "BitNetRMSNorm"),
        (("llama4_text", "Llama4TextExperts"), "registry"),
    ],
)
def test_look_alikes(arguments, reason):
    assert reason in tilepipe.patch(make_block(*arguments)).skipped[""]


def test_gemma_3n():
    block = make_block("gemma3n_text", "Gemma3nTextMLP", intermediate_size=[INTERMEDIATE] * LAYERS)
    assert "does not compute" in tilepipe.patch(block).skipped[""]


def test_an_in_place_activation_whose_input_is_read_again():
    def forward(self, x):
        hidden = self.up_proj(x)
        return self.down_proj(self.act_fn(hidden) * hidden)

    block = make_block("llama", "LlamaMLP")
    block.__class__ = type("LlamaMLP", (type(block),), {"forward": forward})
    twin = copy.deepcopy(block)
    assert tilepipe.patch(block).patched == [""]
    block.act_fn = twin.act_fn = nn.SiLU(inplace=True)
    assert_same_as(block, twin)
    assert tilepipe.patch(block).patched == []


SEEN = []


def in_place(self, x):
    gate = alias = self.act_fn(self.gate_proj(x))
    alias *= 2
    return self.down_proj(gate * self.up_proj(x))


def with_side_effect(self, x):
    self.last_input = x
    return self.down_proj(self.act_fn(self.up_proj(x)))


def with_new_global(self, x):
    global SEEN
    SEEN = x
    return self.down_proj(self.act_fn(self.up_proj(x)))


def with_handler(self, x):
    try:
        return x.abs()
    except Exception:
        return self.down_proj(self.act_fn(self.up_proj(x)))


def with_forward(forward):
    block = make_block("llama", "LlamaMLP")
    block.__class__ = type("LlamaMLP", (type(block),), {"forward": forward})
    return block


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * s.up_proj(x)) * 1.5,
        lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * (s.up_proj(x) + 1)),
        lambda s, x: s.down_proj(s.act_fn(s.up_proj(x * 2))) + x,
    ],
)
def test_a_variation_that_tilepipe_computes(forward):
    block = with_forward(forward)
    assert tilepipe.patch(block).patched == [""]
    assert_runs_right(block)


def test_an_optional_argument_counts_once_it_is_given():
    block = with_forward(lambda s, x, scale=1: s.down_proj(s.act_fn(s.up_proj(x))) * scale)
    twin, (x,) = copy.deepcopy(block), random_inputs(block)
    tilepipe.patch(block)
    assert_runs_right(block)
    assert torch.equal(block(x, 3), twin(x, 3))
    assert torch.equal(block(x, scale=3), twin(x, 3))


@pytest.mark.parametrize(
    "forward",
    [
        in_place,
        with_side_effect,
        with_new_global,
        with_handler,
        lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x) * s.up_proj(x))),
        lambda s, x: s.down_proj(s.act_fn(s.up_proj(x).clamp(max=1e4))),
        lambda s, x: s.down_proj(s.act_fn(s.up_proj(x))) + s.up_proj(x),
        lambda s, x: s.down_proj(s.act_fn(s.gate_proj(x)) * s.up_proj(x * 2)),
        lambda s, x: s.down_proj(s.act_fn(s.up_proj(x))) if x.shape[0] < 1e6 else x,
        lambda s, x: s.down_proj(s.act_fn(s.up_proj(x))) if len(x) else x,
        lambda s, x: x if x.dtype is torch.float16 else s.down_proj(s.act_fn(s.up_proj(x))),
        lambda s, x: x if torch.is_grad_enabled() else s.down_proj(s.act_fn(s.up_proj(x))),
        lambda s, x: x if SEEN is None else s.down_proj(s.act_fn(s.up_proj(x))),
        lambda s, x: SEEN.append(x) or s.down_proj(s.act_fn(s.up_proj(x))),
        lambda s, x: (s.down_proj(s.act_fn(s.up_proj(x))), None),
    ],
)
def test_a_forward_that_a_probe_could_take_for_the_same(forward):
    (reason,) = tilepipe.patch(with_forward(forward)).skipped.values()
    assert "; " in reason  # A cause, then a remedy.
    assert "not defined" not in reason
    assert not SEEN


def test_the_roles_come_from_the_code_and_not_from_the_names():
    class SwappedMlp(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_proj, self.up_proj = (nn.Linear(HIDDEN, INTERMEDIATE) for _ in range(2))
            self.down_proj = nn.Linear(INTERMEDIATE, HIDDEN)

        def forward(self, x):
            return self.down_proj(self.gate_proj(x) * nn.functional.silu(self.up_proj(x)))

    block = randomize(SwappedMlp(), "cpu")
    assert tilepipe.patch(block).patched == [""]
    assert_runs_right(block)


def test_a_gate_that_clamps_after_its_activation():
    def apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate).clamp(max=7.0) * up.clamp(min=-7.0, max=7.0)

    block = make_block("olmoe", "OlmoeExperts")
    block.__class__ = type("Experts", (type(block),), {"_apply_gate": apply_gate})
    assert "_apply_gate" in tilepipe.patch(block).skipped[""]


def test_a_new_limit_and_an_unknown_flag():
    block = make_block("gpt_oss", "GptOssExperts")
    block.has_post_expert_norm = False
    twin = copy.deepcopy(block)
    tilepipe.patch(block)
    block.limit = twin.limit = 0.5
    assert_same_as(block, twin)
    tilepipe.patch(block)
    assert_runs_right(block)
    for each in (block, twin):
        each.has_post_expert_norm = True
    assert_same_as(block, twin)
    assert "has_post_expert_norm" in tilepipe.patch(block).skipped[""]


@pytest.mark.parametrize("model_type", ["llama", "olmoe"])
def test_offloaded_weights(model_type):
    model = make_model(model_type)
    model.model.layers[1].to("meta")
    report = tilepipe.patch(model)
    ((name, reason),) = report.skipped.items()
    assert (len(report.patched), ".1.mlp" in name, "meta" in reason) == (1, True, True)


@pytest.mark.parametrize("model_type", ["gpt2", "starcoder2"])
def test_dropout_in_training(model_type):
    model = make_model(model_type, residual_dropout=0.1)
    block = model.get_submodule(tilepipe.patch(model).patched[0])
    with expect_calls(0):
        assert (block.train()(*random_inputs(block, tokens=64)) == 0).float().mean() > 0.05
    assert_runs_right(copy.deepcopy(block).eval())
    assert "model.eval()" in tilepipe.patch(block).skipped[""]


def test_hooks_on_the_block_itself_and_global_ones_still_run():
    block, seen = make_block("llama", "LlamaMLP"), []
    block.register_forward_hook(lambda module, *_: seen.append(module))
    tilepipe.patch(block)
    with expect_calls(1):
        block(*random_inputs(block))
        with nn.modules.module.register_module_forward_hook(lambda each, *_: seen.append(each)):
            block(*random_inputs(block))
    assert (seen.count(block), seen.count(block.up_proj)) == (3, 1)


def test_a_wrapper_that_outlives_the_patch():
    block = make_block("llama", "LlamaMLP")
    twin = copy.deepcopy(block)
    tilepipe.patch(block)
    wrap_forward(block)
    wrap_forward(twin)
    tilepipe.unpatch(block)
    assert_same_as(block, twin)
    assert "forward replaced" in tilepipe.patch(block).skipped[""]


def test_a_class_whose_forward_is_replaced_later(monkeypatch):
    block = make_block("llama", "LlamaMLP")
    original = type(block)
    tilepipe.patch(block)
    monkeypatch.setattr(original, "forward", lambda _self, x: x)
    (x,) = random_inputs(block)
    assert block(x) is x


def test_autocast_and_a_named_input():
    block = make_block("llama", "LlamaMLP")
    twin, (x,) = copy.deepcopy(block), random_inputs(block)
    tilepipe.patch(block)
    with expect_calls(2):
        assert torch.equal(block(x=x), block(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(block(x.float()), twin(x.float()))
    with torch.autocast("cpu", torch.float16):
        assert_same_as(block, twin)


def test_function_transforms():
    block = make_block("llama", "LlamaMLP")
    twin, (x,) = copy.deepcopy(block), random_inputs(block)
    tilepipe.patch(block)
    assert torch.equal(torch.vmap(block)(x), torch.vmap(twin)(x))
    assert torch.equal(*(torch.func.jvp(each, (x,), (x,))[1] for each in (block, twin)))


def test_gpt_oss_weights_keep_their_layout(tiled_device):
    block = make_block("gpt_oss", "GptOssExperts", device=tiled_device)
    address = block.gate_up_proj.data_ptr()
    assert tilepipe.patch(block).patched == [""]
    assert block.gate_up_proj.is_contiguous()
    assert block.gate_up_proj.data_ptr() == address
    assert_runs_right(block)
