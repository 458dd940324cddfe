"""`patch` on 4-bit checkpoints, against the dequantisation of the libraries that wrote them."""

import copy
import json
import pickle
import shutil
import sys
import types

import pytest
import torch
import transformers
from torch import nn

import tilepipe
from library_checkpoints import (
    COMPRESSED,
    PROJECTIONS,
    SAMPLES,
    sample_result,
    sample_tensors,
    sample_weights,
    save_compressed,
    save_gpt_oss,
)
from tilepipe._patch_packed import read_borrowed
from tiny_models import (
    LAYERS,
    difference,
    expect_calls,
    make_block,
    random_inputs,
    random_text,
    run_in_fp32,
)

GPTQMODEL_SAMPLES = ["awq", "gptq", "gptq_v2", "gptq_act_order"]


pytestmark = pytest.mark.usefixtures("_inference")


def load(folder, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **keywords)


def assert_same_state(module, expected):
    state = module.state_dict()
    assert state.keys() == expected.keys()
    for name, each in expected.items():
        assert (state[name].dtype, state[name].shape) == (each.dtype, each.shape), name
        assert torch.equal(state[name].double(), each.double()), name


def bytes_of(module):
    return sum(each.nbytes for each in (*module.parameters(), *module.buffers()))


@pytest.mark.parametrize("kind", COMPRESSED)
def test_compressed_tensors_stays_in_four_bits(device, tmp_path, kind):
    save_compressed(tmp_path, {"_proj": COMPRESSED[kind]}, mlp_bias=True)
    model, stock = load(tmp_path, device_map=device), load(tmp_path, device_map=device)
    block, text = model.model.layers[0].mlp, random_text(model)
    address = block.up_proj.weight_packed.data_ptr()
    stock(text)  # This expands it.
    reference = stock.model.layers[0].mlp
    for layer in reference.children():
        layer.quantization_enabled = False  # It would round NVFP4's inputs too.

    for _ in range(2):
        tilepipe.patch(model, strict=True)
        with expect_calls(LAYERS):
            model(text)
    weight = read_borrowed(block.up_proj)
    assert weight.data.data_ptr() == address
    assert bytes_of(block) < 0.3 * bytes_of(reference)
    # The library rounds NVFP4's scale before it multiplies.
    slack = 2**-7 if "nvfp4" in kind else 0
    found = weight.dequantize(torch.bfloat16)
    torch.testing.assert_close(found, reference.up_proj.weight.data, rtol=slack, atol=0)
    (x,) = random_inputs(block, width=256)
    assert difference(block(x), run_in_fp32(reference, (x,))) < 8e-3
    assert_same_state(block, reference.state_dict())

    tilepipe.unpatch(model)
    assert torch.equal(block.up_proj.weight, reference.up_proj.weight)


@pytest.mark.parametrize("has_run", [False, True], ids=["as-loaded", "after-a-call"])
@pytest.mark.parametrize("kind", COMPRESSED)
def test_compressed_tensors_saves_what_it_would_unpatched(tmp_path, kind, has_run):
    """The first call expands the library's other layers, and its config then says so."""
    save_compressed(tmp_path, {"_proj": COMPRESSED[kind]})
    model, stock = load(tmp_path), load(tmp_path)
    report, text = tilepipe.patch(model, strict=True), random_text(model)
    for each in (model, stock) * has_run:
        each(text)
    for name, each in (("ours", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    assert_same_state(load(tmp_path / "ours"), load(tmp_path / "stock").state_dict())
    model(text)
    assert list(report.calls.values()) == [1 + has_run] * LAYERS

    twin = load(tmp_path)
    tilepipe.patch(twin)
    twin(text)
    twin.load_state_dict(model.state_dict())
    stock(text)
    assert_same_state(twin, stock.state_dict())
    assert twin(text).logits.isfinite().all()


def test_compressed_tensors_gets_its_layers_back_as_they_were(tmp_path):
    save_compressed(tmp_path, {"0.mlp.*proj": "W4A16_ASYM", "1.mlp.*proj": "W8A16"})
    model, stock = load(tmp_path), load(tmp_path)
    with pytest.raises(ValueError, match="packed in 8 bits"):
        tilepipe.patch(model, strict=True)
    assert tilepipe.patch(model).patched == ["model.layers.0.mlp"]
    tilepipe.unpatch(model)
    assert hasattr(model.model.layers[0].mlp.up_proj, "weight_packed")
    assert_same_state(model, stock.state_dict())
    text = random_text(model)
    assert torch.equal(model(text).logits, stock(text).logits)


@pytest.mark.parametrize("cause", ["hook", "load", "filter"])
def test_compressed_tensors_falls_back_after_its_own_expansion_has_passed(tmp_path, cause):
    save_compressed(tmp_path, {"_proj": "W4A16"})
    model, stock = load(tmp_path), load(tmp_path)
    text, block = random_text(model), model.model.layers[0].mlp
    state = copy.deepcopy(stock.model.layers[1].mlp.state_dict())
    tilepipe.patch(model)
    for each in (model, stock):
        each(text)
    if cause == "hook":
        block.down_proj.register_forward_pre_hook(lambda *_: None)
    elif cause == "load":
        block.load_state_dict(state)
    else:
        tilepipe.patch(model, filter=lambda name, _: ".0." not in name)
    (x,) = random_inputs(block, width=256)
    with expect_calls(0):
        assert torch.equal(block(x), stock.model.layers[cause == "load"].mlp(x))


@pytest.mark.parametrize(
    ("scheme", "reason"),
    [
        ({"num_bits": 3, "group_size": 128}, "packed in 3 bits"),
        ({"num_bits": 4, "group_size": 16}, "groups have 16 columns"),
        ({"num_bits": 4, "strategy": "tensor"}, "4-bit int with the strategy tensor"),
    ],
)
def test_other_variants_of_compressed_tensors_are_named(tmp_path, scheme, reason):
    save_compressed(tmp_path, {"mlp.*proj": scheme})
    assert reason in tilepipe.patch(load(tmp_path)).skipped["model.layers.0.mlp"]


def test_gpt_oss_returns_to_its_own_four_bit_values(device, tmp_path):
    save_gpt_oss(tmp_path)
    config = transformers.Mxfp4Config(dequantize=True)
    model = load(tmp_path, quantization_config=config, device_map=device)
    experts = model.model.layers[0].mlp.experts
    state, size, inputs = (
        copy.deepcopy(model.state_dict()),
        bytes_of(experts),
        random_inputs(experts),
    )
    expected = run_in_fp32(experts, inputs)
    tilepipe.patch(model, strict=True, quantize="mxfp4")
    assert bytes_of(experts) < 0.3 * size
    assert_same_state(model, state)
    with expect_calls(1):
        assert difference(experts(*inputs), expected) < 8e-3


# CI cannot install gptqmodel. These have its classes' names and attributes, and its files' tensors.
class StandIn(nn.Module):
    def __init__(self, sample, projection):
        super().__init__()
        settings = json.loads((SAMPLES / sample / "config.json").read_text())["quantization_config"]
        self.bits, self.group_size, self.adapter = settings["bits"], settings["group_size"], None
        for name, each in sample_tensors(sample, projection).items():
            self.register_buffer(name, each)
        if settings.get("checkpoint_format") == "gptq":
            self.qzeros += 0x11111111
        self.original = copy.deepcopy(self.state_dict()), sample_weights(sample)[projection]
        self.out_features, self.in_features = self.original[1].shape


def _own_forward(self, x):
    state, weight = self.original
    for name, each in state.items():
        assert torch.equal(getattr(self, name).cpu(), each), name
    return nn.functional.linear(x.float(), weight.to(x.device).float(), self.bias.float()).to(
        x.dtype
    )


@pytest.fixture
def stand_in_block(monkeypatch):
    def make(sample, device="cpu", path=None):
        path = path or ("torch_awq.AwqTorchLinear" if sample == "awq" else "torch.TorchLinear")
        home, name = f"gptqmodel.nn_modules.qlinear.{path}".rsplit(".", 1)
        module = types.ModuleType(home)
        vars(module).update(torch=torch, nn=nn)
        forward = types.FunctionType(_own_forward.__code__, vars(module))
        kind = type(name, (StandIn,), {"forward": forward, "__module__": home})
        setattr(module, name, kind)
        monkeypatch.setitem(sys.modules, home, module)
        monkeypatch.setitem(sys.modules, "gptqmodel", types.ModuleType("gptqmodel"))
        block = make_block("llama", "LlamaMLP")
        for projection in PROJECTIONS:
            setattr(block, projection, kind(sample, projection))
        return block.to(device)

    return make


def assert_takes_over(model, block, sample):
    x = random_inputs(block)[0].half()
    state, size, stock = copy.deepcopy(block.state_dict()), bytes_of(block), block(x)
    tilepipe.patch(model, strict=True)
    with expect_calls(1):
        assert difference(block(x).cpu(), sample_result(sample, x)) < 1e-3
    assert bytes_of(block) < 1.4 * size  # A second copy of the codes would make it 1.7.
    for name, expected in sample_weights(sample).items():
        found = read_borrowed(getattr(block, name)).dequantize(torch.half).cpu()
        if "order" in sample:
            found, expected = found.flatten().sort().values, expected.flatten().sort().values
        assert torch.equal(found, expected)
    assert_same_state(block, state)
    tilepipe.unpatch(model)
    assert_same_state(block, state)
    assert torch.equal(block(x), stock)


@pytest.mark.parametrize("sample", GPTQMODEL_SAMPLES)
def test_awq_and_gptq(device, stand_in_block, sample):
    block = stand_in_block(sample, device)
    assert_takes_over(block, block, sample)


@pytest.mark.parametrize("sample", GPTQMODEL_SAMPLES)
def test_awq_and_gptq_as_gptqmodel_loads_them(tmp_path, monkeypatch, sample):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")
    pytest.importorskip("gptqmodel")
    shutil.copytree(SAMPLES / sample, tmp_path, dirs_exist_ok=True)
    if sample == "awq":
        config = transformers.AwqConfig(backend="torch_awq")
    else:
        config = transformers.GPTQConfig(4, backend="torch")
    model = load(tmp_path, quantization_config=config, dtype=torch.half)
    assert_takes_over(model, model.model.layers[0].mlp, sample)


def test_activation_order_in_a_merged_layer(stand_in_block):
    parts, block = stand_in_block("gptq_act_order"), make_block("phi3", "Phi3MLP")
    block.gate_up_proj, block.down_proj = parts.gate_proj, parts.down_proj
    for name in ("qweight", "qzeros", "scales", "bias"):
        halves = [getattr(each, name) for each in (parts.gate_proj, parts.up_proj)]
        setattr(block.gate_up_proj, name, torch.cat(halves, -1))
    block.gate_up_proj.out_features *= 2
    tilepipe.patch(block, strict=True)
    (x,) = random_inputs(block)
    assert difference(block(x), sample_result("gptq_act_order", x)) < 8e-3


def test_activation_order_in_copies_casts_graphs_and_gradients(stand_in_block):
    block = stand_in_block("gptq_act_order")
    tilepipe.patch(block, strict=True)
    (x,) = random_inputs(block)
    result = block(x)
    graph = torch.compile(block, fullgraph=True, backend="aot_eager")
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block)), graph):
        assert torch.equal(twin(x), result)
    assert difference(block.bfloat16()(x), result) < 4e-3  # Only the biases are rounded.
    with torch.enable_grad():
        (found,) = torch.autograd.grad(block(x.requires_grad_()).sum(), x)
        (expected,) = torch.autograd.grad(sample_result("gptq_act_order", x).sum(), x)
    assert difference(found, expected) < 2e-2


@pytest.mark.parametrize("cause", ["own call", "load", "swap"])
def test_a_layer_that_leaves_the_order_makes_the_block_fall_back(stand_in_block, cause):
    block = stand_in_block("gptq_act_order")
    report, (x,) = tilepipe.patch(block), random_inputs(block)
    if cause == "own call":
        block.gate_proj(x)
    elif cause == "load":
        block.load_state_dict(block.state_dict())
    else:
        block.down_proj = copy.deepcopy(block).down_proj
    with expect_calls(0):
        assert difference(block(x), sample_result("gptq_act_order", x)) < 8e-3
    assert "call tilepipe.patch again" in str(report)
    tilepipe.patch(block, strict=True)
    assert difference(block(x), sample_result("gptq_act_order", x)) < 8e-3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"bits": 8}, "packed in 8 bits"),
        ({"adapter": "LoRA"}, "have an adapter"),
        ({"online_full_had": True}, "rotate their input"),
        ({"g_idx": torch.arange(64) % 2}, "another order than up's"),
        ({"g_idx": torch.arange(64) // 33}, "g_idx does not put 32 columns"),
        ({"qweight": torch.zeros(16, 96, dtype=torch.int16)}, "torch.int16"),
    ],
)
def test_other_variants_of_gptq_are_named_and_left_whole(stand_in_block, change, reason):
    block = stand_in_block("gptq_act_order")
    for name, value in change.items():
        setattr(block.gate_proj, name, value)
    assert reason in tilepipe.patch(block).skipped[""]
    assert all(each.qweight.numel() for each in block.children() if isinstance(each, StandIn))


def test_a_fused_kernel_keeps_its_layers(stand_in_block):
    block = stand_in_block("gptq", path="marlin.MarlinLinear")
    assert "a fused kernel of gptqmodel" in tilepipe.patch(block).skipped[""]
