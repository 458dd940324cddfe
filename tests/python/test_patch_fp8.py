"""The modules that transformers makes for an FP8 checkpoint run on their own data and scales."""

import copy

import pytest
import torch
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

import tilepipe
from tiny_models import difference, expect_calls, make_model, random_inputs

WIDTH = 256
# Activations may be rounded to FP8 too, as transformers' own kernels round them.
LIMIT = 6e-2


def refuse(*_arguments, **_keywords):
    raise NotImplementedError("transformers' FP8 kernels were called")


@pytest.fixture(autouse=True)
def _inference_without_downloads(_inference, monkeypatch):
    """transformers' own FP8 forward would fetch its kernels."""
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", refuse)


def random_fp8(placeholder, scales_placeholder, device):
    """Data, scales that differ widely and are no powers of two, and what the two stand for."""
    data = torch.randn(placeholder.shape, device=device).to(torch.float8_e4m3fn)
    scales = 0.02 * 8 ** torch.rand(scales_placeholder.shape, device=device)
    scales = scales.to(scales_placeholder.dtype)
    spread = torch.atleast_2d(scales.float())
    for dimension in (-2, -1):
        spread = spread.repeat_interleave(data.size(dimension) // spread.size(dimension), dimension)
    return data, scales, data.float() * spread


def make_blocks(model_type, device="cpu", intermediate=WIDTH, **quantization):
    """A layer's block in FP8, and the same in FP32."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": intermediate, "num_hidden_layers": 1}
    model = make_model(model_type, device, moe_intermediate_size=intermediate, **sizes)
    model.config._experts_implementation = "eager"
    path = "model.layers.0.mlp" + (".experts" if model_type == "olmoe" else "")
    reference = copy.deepcopy(model.get_submodule(path)).float()
    config = FineGrainedFP8Config(**quantization)
    finegrained_fp8.replace_with_fp8_linear(model, [], config, pre_quantized=True)
    block = model.get_submodule(path)
    state = {name: torch.ones(each.shape) for name, each in block.named_parameters()}
    for name, weight in reference.named_parameters():
        scale_name = f"{name}_scale_inv"
        placeholders = block.get_parameter(name), block.get_parameter(scale_name)
        state[name], state[scale_name], values = random_fp8(*placeholders, device)
        weight.copy_(values)
    block.load_state_dict(state, assign=True)
    return block, reference


def assert_agree(block, reference):
    x, *routing = random_inputs(block, width=WIDTH)
    with expect_calls(1):
        assert difference(block(x, *routing), reference(x.float(), *routing)) < LIMIT


each_kind_of_scale = pytest.mark.parametrize(
    "quantization",
    [
        {},
        {"scale_fmt": "ue8m0"},
        {"weight_block_size": None},
        {"weight_block_size": (1, 32), "scale_fmt": "ue8m0"},
        {"weight_block_size": None, "activation_scheme": "static"},
    ],
    ids=["block", "block-ue8m0", "tensor", "mxfp8", "static"],
)


@pytest.mark.parametrize("model_type", ["llama", "phi3", "olmoe"])
@each_kind_of_scale
def test_each_kind_of_scale(tiled_device, model_type, quantization):
    block, reference = make_blocks(model_type, tiled_device, **quantization)
    report = tilepipe.patch(block)
    assert (report.patched, report.skipped) == ([""], {})
    assert_agree(block, reference)


@pytest.mark.parametrize("model_type", ["llama", "olmoe"])
def test_new_scales_are_used_and_the_block_compiles(tiled_device, model_type):
    block, reference = make_blocks(model_type, tiled_device)
    tilepipe.patch(block)
    assert_agree(block, reference)
    for name, weight in reference.named_parameters():
        block.get_parameter(f"{name}_scale_inv").mul_(0.3)
        weight.mul_(0.3)
    assert_agree(block, reference)
    torch.compiler.reset()
    inputs = random_inputs(block, width=WIDTH)
    compiled = torch.compile(lambda *each: block(*each), backend="eager", fullgraph=True)
    assert torch.equal(compiled(*inputs), block(*inputs))


@pytest.mark.parametrize("model_type", ["phi3", "olmoe"])
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"weight_block_size": (64, 64)}, "(64, 64)"),
        ({"intermediate": 64}, "spans the gate and the up projection"),
    ],
)
def test_scales_that_mean_something_else(model_type, settings, reason):
    block, _ = make_blocks(model_type, **settings)
    assert reason in tilepipe.patch(block).skipped[""]


@pytest.mark.parametrize("model_type", ["llama", "phi3", "olmoe"])
@each_kind_of_scale
def test_a_gradient_passes_through_and_changes_no_bit(tiled_device, model_type, quantization):
    block, reference = make_blocks(model_type, tiled_device, **quantization)
    tilepipe.patch(block)
    x, *routing = random_inputs(block, width=WIDTH)
    leaves = [each.requires_grad_() for each in (x, *routing[1:])]
    with torch.enable_grad(), expect_calls(1):
        result = block(x, *routing)
        found = torch.autograd.grad(result.sum(), leaves)
        expected = torch.autograd.grad(reference(x.float(), *routing).sum(), leaves)
    assert torch.equal(result, block(x, *routing))
    assert max(map(difference, found, expected)) < LIMIT
