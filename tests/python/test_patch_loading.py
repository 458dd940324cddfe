"""Models as other libraries load, shard, quantise and adapt them."""

import copy
from unittest import mock

import accelerate
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import hooks
from torch.distributed.device_mesh import init_device_mesh

import tilepipe
from library_checkpoints import save_compressed
from tiny_models import (
    LAYERS,
    difference,
    expect_calls,
    make_block,
    make_model,
    random_inputs,
    random_text,
)

pytestmark = pytest.mark.usefixtures("_inference")


def device_map(device):
    layers = [f"model.layers.{index}" for index in range(LAYERS)]
    names = ["model.embed_tokens", *layers, "model.norm", "model.rotary_emb", "lm_head"]
    return dict.fromkeys(names, "cpu" if device == "cpu" else 0)


def load(folder, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **keywords)


def test_a_resident_layer_beside_an_offloaded_one(tiled_device, tmp_path):
    make_model("llama").save_pretrained(tmp_path)
    places = device_map(tiled_device) | {"model.layers.1": "disk"}
    model = load(tmp_path, device_map=places, offload_folder=tmp_path / "offloaded")
    text = random_text(model)
    expected = model(text).logits
    report = tilepipe.patch(model)
    assert report.patched == ["model.layers.0.mlp"]
    assert "is offloaded" in report.skipped["model.layers.1.mlp"]
    with expect_calls(1):
        assert difference(model(text).logits, expected) < 3e-2


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_the_hooks_of_a_map_over_several_devices(tiled_device, is_patched_first):
    model = make_model("qwen2_moe", tiled_device, num_experts_per_tok=4)
    text = random_text(model)
    expected = model(text).logits
    if is_patched_first:
        tilepipe.patch(model)
    accelerate.dispatch_model(model, device_map(tiled_device), force_hooks=True)
    if not is_patched_first:
        tilepipe.patch(model, strict=True)
    with expect_calls(4 * LAYERS):
        logits = model(text).logits
        assert torch.equal(copy.deepcopy(model)(text).logits, logits)
    assert difference(logits, expected) < 3e-2
    tilepipe.unpatch(model)
    assert torch.equal(model(text).logits, expected)
    hooks.remove_hook_from_submodules(model)
    tilepipe.patch(model, strict=True)
    assert torch.equal(model(text).logits, logits)


def test_a_hook_of_accelerate_that_does_more_still_runs():
    class Doubling(hooks.AlignDevicesHook):
        def post_forward(self, module, output):
            return 2 * output

    block = make_block("llama", "LlamaMLP")
    twin, (x,) = copy.deepcopy(block), random_inputs(block)
    report = tilepipe.patch(block)
    hooks.add_hook_to_module(block.down_proj, Doubling())
    assert torch.equal(block(x), 2 * twin(x))
    assert "accelerate's Doubling" in str(report)


@pytest.fixture
def mesh(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_fsdp2(mesh, is_patched_first):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    model = make_model("qwen2_moe", num_experts_per_tok=4).train()
    reference, text = copy.deepcopy(model), random_text(model)
    if is_patched_first:
        tilepipe.patch(model)
    shared_expert = model.model.layers[0].mlp.shared_expert
    for each in (shared_expert, *model.model.layers, model):
        fully_shard(each, mesh=mesh)
    if not is_patched_first:
        tilepipe.patch(model, strict=True)
    with torch.enable_grad(), expect_calls(2 * LAYERS):
        for each in (model, reference):
            each(text, labels=text).loss.backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert difference(found.grad.full_tensor(), expected.grad) < 8e-2
    assert "sharded" in str(tilepipe.patch(model, quantize="fp8_row"))
    assert isinstance(shared_expert, FSDPModule)
    assert torch.equal(model(text).logits, reference(text).logits)


@pytest.mark.parametrize("model_type", ["bert", "opt"])
def test_a_sharded_layer_with_an_inline_block_is_patched_again_and_checkpointed(mesh, model_type):
    from torch.distributed.fsdp import fully_shard

    dropouts = ("dropout", "hidden_dropout_prob", "attention_probs_dropout_prob")
    model = make_model(model_type, ffn_dim=64, is_decoder=True, **dict.fromkeys(dropouts, 0.0))
    text, runs = random_text(model), []
    layers = [model.get_submodule(name) for name in tilepipe.patch(model).patched]
    for each in (*layers, model):
        fully_shard(each, mesh=mesh)
    model.gradient_checkpointing_enable()
    report = tilepipe.patch(model.train(), strict=True)
    next(layers[0].children()).register_forward_hook(lambda *_: runs.append(None))
    with torch.enable_grad():
        model(text, labels=text).loss.backward()
    assert len(runs) == 2
    assert min(report.calls.values()) >= 1


def test_tensor_parallel_layers_are_left_alone(mesh):
    from torch.distributed.tensor import parallel

    block = make_block("llama", "LlamaMLP")
    plan = {name: parallel.ColwiseParallel() for name in ("gate_proj", "up_proj")}
    parallel.parallelize_module(block, mesh, plan | {"down_proj": parallel.RowwiseParallel()})
    assert list(tilepipe.patch(block).skipped) == [""]


def test_a_lora_while_it_is_merged():
    base = make_model("llama")
    config = peft.LoraConfig(target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    model, text = peft.get_peft_model(base, config).eval(), random_text(base)
    adapted = model(text).logits
    assert "merge_adapter()" in str(tilepipe.patch(model))
    model.merge_adapter()
    tilepipe.patch(model)
    with expect_calls(LAYERS):
        assert difference(model(text).logits, adapted) < 3e-2
    with expect_calls(0):
        with model.disable_adapter():
            assert difference(model(text).logits, adapted) > 0.1
        assert difference(model(text).logits, adapted) < 3e-2  # Disabling has unmerged it.
    plain = model.merge_and_unload()
    tilepipe.patch(plain, strict=True)
    assert difference(plain(text).logits, adapted) < 3e-2


def dequantized_blocks(folder):
    model = load(folder)
    model(random_text(model))  # The first call decompresses it.
    return [layer.mlp for layer in model.model.layers]


@pytest.mark.parametrize(
    "schemes",
    [
        {"mlp.*proj": "FP8"},
        {"mlp.*proj": "FP8_DYNAMIC"},
        {"mlp.*proj": "FP8_BLOCK"},
        {"(gate|up)_proj": "FP8_BLOCK", "1.mlp.down_proj": "FP8_DYNAMIC"},
    ],
    ids=["static", "dynamic", "block", "mixed"],
)
def test_compressed_tensors_before_and_after_it_decompresses(tiled_device, tmp_path, schemes):
    save_compressed(tmp_path, schemes)
    model = load(tmp_path, device_map=tiled_device)
    block, reference = model.model.layers[0].mlp, dequantized_blocks(tmp_path)[0]
    (x,) = random_inputs(block, width=256)
    tilepipe.patch(model, strict=True)
    for dtype in (torch.float8_e4m3fn, torch.bfloat16):
        assert block.gate_proj.weight.dtype == dtype
        with expect_calls(1 + LAYERS):
            assert difference(block(x).cpu(), reference(x.cpu())) < 7e-2
            model(random_text(model))


def test_compressed_tensors_kept_in_fp8(tiled_device, tmp_path):
    save_compressed(tmp_path, {"mlp.*proj": "FP8_DYNAMIC"})
    quantizer = transformers.quantizers.quantizer_compressed_tensors.CompressedTensorsHfQuantizer
    config = transformers.CompressedTensorsConfig(use_optimized_inference=True)
    # transformers would keep FP8 only on a GPU.
    with mock.patch.object(
        quantizer, "validate_environment", lambda self, **_: setattr(self, "use_fp8_kernel", True)
    ):
        model = load(tmp_path, device_map=tiled_device, quantization_config=config)
    tilepipe.patch(model, strict=True)
    model(random_text(model))
    block = model.model.layers[0].mlp
    (x,) = random_inputs(block, width=256)
    assert block.up_proj.weight.dtype == torch.float8_e4m3fn
    assert difference(block(x).cpu(), dequantized_blocks(tmp_path)[0](x.cpu())) < 7e-2


@pytest.mark.parametrize(
    ("preset", "reason"), [("W8A16", "packed in 8 bits"), ("W8A8", "8-bit int")]
)
def test_a_mixed_checkpoint_is_judged_block_by_block(tmp_path, preset, reason):
    save_compressed(tmp_path, {"0.mlp.*proj": preset, "1.mlp.*proj": "FP8_DYNAMIC"})
    model = load(tmp_path)
    report = tilepipe.patch(model)
    assert report.patched == ["model.layers.1.mlp"]
    assert reason in report.skipped["model.layers.0.mlp"]
    with expect_calls(1):
        model(random_text(model))
