"""`tilepipe run` multiplies an FP8 checkpoint's own bytes and scales, unless told to dequantise."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fp8_reference as reference
import tilepipe
from fp8_blocks import Reference
from run_verb import benched_cell, refusal, relative_error, run_layer, succeed

HIDDEN, INTERMEDIATE = 136, 264
MLP = "model.layers.0.mlp."
UP = f"{MLP}up_proj.weight"
LLAMA = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": 1,
}
DENSE = {
    "gate_proj.weight": (INTERMEDIATE, HIDDEN),
    "up_proj.weight": (INTERMEDIATE, HIDDEN),
    "down_proj.weight": (HIDDEN, INTERMEDIATE),
}
FP8 = {"quant_method": "fp8"}
BLOCK = FP8 | {"weight_block_size": [128, 128]}


def compressed_tensors(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"any name": group}}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def as_it_is(scales):
    return scales


def as_e8m0(scales):
    if not hasattr(torch, "float8_e8m0fnu"):
        pytest.skip("this torch has no E8M0")
    return scales.to(torch.float8_e8m0fnu)


class Fp8Checkpoint:
    """Its scales lie in another shard than its weights."""

    def __init__(
        self, folder, recipe, scale="{}_scale", store=as_it_is, shapes=DENSE, format="e4m3"
    ):
        self.folder, self.config = folder, dict(LLAMA)
        self.weights, self.scales, self.plain, self.operands = {}, {}, {}, {}
        for name, shape in shapes.items():
            codes, scales = reference.quantize(reference.uneven(*shape), recipe, format)
            stored = store(torch.from_numpy(scales).contiguous())
            if recipe != "mxfp8":
                scales = stored.float().numpy().reshape(scales.shape)
            data = torch.from_numpy(codes).view(reference.TORCH_FORMATS[format])
            self.weights[MLP + name] = data.contiguous()
            self.scales[MLP + scale.format(name, name.removesuffix(".weight"))] = stored
            wide = reference.dequantize(codes, scales, recipe, format)
            self.plain[MLP + name] = wide.contiguous()
            exact = torch.from_numpy(scales).contiguous()
            self.operands[name] = tilepipe.QuantizedTensor(data.contiguous(), exact, recipe)

    def keep_plain(self, name, weight):
        self.weights[name] = self.plain[name] = self.operands[name.removeprefix(MLP)] = weight
        self.scales = {key: scale for key, scale in self.scales.items() if not key.startswith(name)}

    def block(self, prefix=""):
        return {
            name: self.operands[f"{prefix}{name}_proj.weight"] for name in ("gate", "up", "down")
        }

    def save(self, settings):
        shards = {"weights": self.weights, "scales": self.scales}
        folder = self.folder / "fp8"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(
            json.dumps(self.config | {"quantization_config": settings})
        )
        weight_map = {}
        for shard, tensors in shards.items():
            save_file(tensors, folder / f"{shard}.safetensors")
            weight_map |= dict.fromkeys(tensors, f"{shard}.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        return folder

    def run(self, cli, settings, x, *flags, device="cpu"):
        folder = self.save(settings)
        return run_layer(cli, folder, 0, x.float().numpy(), self.folder, *flags, device=device)

    def assert_runs(self, cli, settings, block, *flags, device="cpu", activation="silu"):
        """The command gives the bits that the library gives for these operands."""
        x = torch.randn(2, HIDDEN).bfloat16()
        y, report = self.run(cli, settings, x, *flags, device=device)
        block = {name: tensor.to(device) for name, tensor in block.items()}
        expected = tilepipe.mlp(x.to(device), **block, activation=activation)
        np.testing.assert_array_equal(y, expected.float().cpu().numpy())
        return report


KINDS = {
    "tensor": ("fp8_tensor", FP8, "{}_scale", torch.squeeze),
    "tensor-undeclared": ("fp8_tensor", None, "{1}.scale_weight", torch.flatten),
    "channel": ("fp8_row", compressed_tensors(), "{}_scale", torch.Tensor.bfloat16),
    "channel-modelopt": (
        "fp8_row",
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        "{}_scale",
        torch.flatten,
    ),
    "block": ("fp8_block", BLOCK, "{}_scale_inv", as_it_is),
    "block-e8m0": ("fp8_block", BLOCK | {"scale_fmt": "ue8m0"}, "{}_scale_inv", as_e8m0),
    "block-deepseek-v4": ("fp8_block", BLOCK, "{1}.scale", as_it_is),
    "block-modelopt": (
        "fp8_block",
        modelopt("FP8_PB_WO"),
        "{}_scale",
        lambda s: s[:, None, :, None],
    ),
    "mxfp8": ("mxfp8", {"quant_method": "mxfp8"}, "{}_scale_inv", as_it_is),
}


def dequantized(block):
    return {name: weight.dequantize(torch.bfloat16) for name, weight in block.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_runs_as_it_is(cli, tmp_path, tiled_device, kind):
    recipe, settings, scale, store = KINDS[kind]
    saved = Fp8Checkpoint(tmp_path, recipe, scale, store)
    report = saved.assert_runs(cli, settings, saved.block(), device=tiled_device)
    assert (report["precision"], report["dequantized"]) == (recipe, [])
    assert not report["dequantizes"]


@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
def test_sixteen_bits_can_be_forced(cli, tmp_path, recipe):
    saved = Fp8Checkpoint(tmp_path, recipe)
    report = saved.assert_runs(cli, None, dequantized(saved.block()), "--precision", "bf16")
    assert (report["precision"], report["dequantized"]) == ("bf16", [f"{recipe} e4m3"])


def test_precision_quantises_only_what_is_not_quantised(cli, tmp_path):
    saved = Fp8Checkpoint(tmp_path, "fp8_row")
    saved.keep_plain(UP, saved.plain[UP].bfloat16())
    block = saved.block()
    block["up"] = tilepipe.quantize(block["up"], "fp8_row")
    assert saved.assert_runs(cli, FP8, block, "--precision", "fp8_row")["precision"] == "fp8_row"
    message = refusal(cli, "--model", saved.save(FP8), "--precision", "fp8_row:e5m2")
    assert "gate_proj.weight' as fp8_row e4m3, which is not quantised again" in message


def test_excluded_module_input_scales_and_e5m2(cli, tmp_path):
    saved = Fp8Checkpoint(tmp_path, "fp8_tensor", format="e5m2")
    saved.keep_plain(UP, saved.plain[UP].bfloat16())
    saved.scales[f"{MLP}down_proj.input_scale"] = torch.tensor(0.5)
    settings = FP8 | {"ignored_layers": [UP.removesuffix(".weight")]}
    report = saved.assert_runs(cli, settings, saved.block())
    assert (report["precision"], report["precisions"]) == ("mixed", ["fp8_tensor:e5m2", "bf16"])
    table = succeed(cli, "--model", saved.save(settings), "--tokens", 1).stdout.decode()
    assert "fp8_tensor:e5m2 and bf16" in table
    assert "cpu, dequantising" in table


@pytest.mark.parametrize(
    ("recipe", "width"), [("fp8_tensor", 40), ("mxfp8", 40), ("fp8_block", 256), ("fp8_block", 192)]
)
def test_a_merged_gate_and_up(cli, tmp_path, recipe, width):
    shapes = {"gate_up_proj.weight": (2 * width, HIDDEN), "down_proj.weight": (HIDDEN, width)}
    saved = Fp8Checkpoint(tmp_path, recipe, shapes=shapes)
    saved.config |= {"model_type": "phi3", "intermediate_size": width}
    merged, down = saved.operands.values()
    cuts_a_block = width == 192
    gate, up = (merged.dequantize(torch.bfloat16) if cuts_a_block else merged).chunk(2)
    report = saved.assert_runs(cli, None, {"gate": gate, "up": up, "down": down})
    assert report["dequantized"] == ["fp8_block e4m3"] * cuts_a_block


@pytest.mark.parametrize("stored", ["fp8_block", "fp8_row", "bf16"])
def test_weights_in_the_order_of_gpt2(cli, tmp_path, stored):
    shapes = {"c_fc.weight": (HIDDEN, INTERMEDIATE), "c_proj.weight": (INTERMEDIATE, HIDDEN)}
    saved = Fp8Checkpoint(tmp_path, "fp8_block" if stored == "bf16" else stored, shapes=shapes)
    saved.config = {"model_type": "gpt2", "n_embd": HIDDEN, "n_inner": INTERMEDIATE, "n_layer": 1}
    block = {}
    for role, name in zip(("up", "down"), shapes, strict=True):
        weight = saved.operands[name]
        block[role] = weight.dequantize(torch.bfloat16).T
        if stored == "bf16":
            saved.keep_plain(MLP + name, block[role].T)
            block[role] = tilepipe.quantize(block[role], "mxfp8")
        elif stored == "fp8_block":
            block[role] = tilepipe.QuantizedTensor(weight.data.T, weight.scales.T, stored)
        block[f"{role}_bias"] = torch.randn(shapes[name][1]).bfloat16()
        saved.keep_plain(MLP + name.replace("weight", "bias"), block[f"{role}_bias"])
    for shard in (saved.weights, saved.scales):
        for name in list(shard):
            shard[name.replace("model.layers", "h")] = shard.pop(name)
    flags = ["--precision", "mxfp8"] * (stored == "bf16")
    report = saved.assert_runs(cli, None, block, *flags, activation="gelu_tanh")
    # A row of the file runs along the outputs, where no kernel takes a scale.
    assert report["dequantized"] == ["fp8_row e4m3"] * (stored == "fp8_row")


def with_experts(folder, recipe, shapes=None):
    one_by_one = {f"experts.{e}.{name}": shape for e in range(2) for name, shape in DENSE.items()}
    saved = Fp8Checkpoint(folder, recipe, "{}_scale_inv", shapes=shapes or one_by_one)
    saved.config |= {"model_type": "mixtral", "num_local_experts": 2, "num_experts_per_tok": 2}
    saved.keep_plain(f"{MLP}gate.weight", (torch.randn(2, HIDDEN) / 12).bfloat16())
    return saved


def assert_mixes(cli, saved, blocks, *flags, device="cpu"):
    """Quantising a weight again, or leaving the activations unrounded, would be off by 3%."""
    x = torch.randn(8, HIDDEN).bfloat16()
    y, report = saved.run(cli, None, x, *flags, device=device)
    shares = (x.double() @ saved.operands["gate.weight"].double().T).softmax(-1)
    results = [Reference(block | {"x": x, "activation": "silu"}).values for block in blocks]
    expected = (shares.T[..., None] * torch.stack(results)).sum(0).numpy()
    assert relative_error(y, expected) < (8e-3 if device == "cpu" else report["error_limit"])
    return report


@pytest.mark.parametrize("recipe", reference.BLOCKS)
def test_experts_one_by_one(cli, tmp_path, tiled_device, recipe):
    saved = with_experts(tmp_path, recipe)
    blocks = [saved.block(f"experts.{expert}.") for expert in range(2)]
    report = assert_mixes(cli, saved, blocks, device=tiled_device)
    assert (report["precision"], report["dequantized"]) == (recipe, [])
    assert not report["dequantizes"]


def test_stacked_experts(cli, tmp_path, tiled_device):
    shapes = {"experts.gate_up_proj": (2, 256, HIDDEN), "experts.down_proj": (2, HIDDEN, 128)}
    saved = with_experts(tmp_path, "fp8_block", shapes)
    saved.config["intermediate_size"] = 128
    gate_up, down = (saved.operands[name] for name in shapes)
    blocks = [
        {"gate": gate_up[expert][:128], "up": gate_up[expert][128:], "down": down[expert]}
        for expert in range(2)
    ]
    assert assert_mixes(cli, saved, blocks, device=tiled_device)["precision"] == "fp8_block"


def test_stacks_in_the_order_of_llama4(cli, tmp_path):
    shapes = {"experts.gate_up_proj": (2, HIDDEN, 256), "experts.down_proj": (2, 128, HIDDEN)}
    saved = with_experts(tmp_path, "fp8_block", shapes)
    saved.config["intermediate_size"] = 128
    blocks = []
    for expert in range(2):
        gate_up, down = (
            tilepipe.QuantizedTensor(each.data[expert].T, each.scales[expert].T, "fp8_block")
            for each in (saved.operands[name] for name in shapes)
        )
        blocks.append({"gate": gate_up[:128], "up": gate_up[128:], "down": down})
    assert assert_mixes(cli, saved, blocks)["dequantized"] == []


def test_an_expert_left_in_sixteen_bits(cli, tmp_path):
    saved = with_experts(tmp_path, "fp8_row")
    blocks = [saved.block(f"experts.{expert}.") for expert in range(2)]
    wide = blocks[1]["down"].dequantize(torch.bfloat16)
    saved.keep_plain(f"{MLP}experts.1.down_proj.weight", wide)
    report = assert_mixes(cli, saved, map(dequantized, blocks))
    assert (report["dequantized"], report["dequantizes"]) == (["fp8_row e4m3"], True)
    blocks[1]["down"] = tilepipe.quantize(wide, "fp8_row")
    assert not assert_mixes(cli, saved, blocks, "--precision", "fp8_row")["dequantizes"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "quark"}, 'quant_method "quark"'),
        (FP8 | {"weight_block_size": [64, 64]}, "weight_block_size"),
        (compressed_tensors(symmetric=False), "symmetric false"),
        (compressed_tensors() | {"transform_config": {"a": 1}}, "transform_config"),
        ({"bits": 4}, "neither a quant_method nor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(cli, tmp_path, settings, words):
    assert words in refusal(cli, "--model", Fp8Checkpoint(tmp_path, "fp8_block").save(settings))


@pytest.mark.parametrize("algorithm", ["FP8", "fp8_pb_wo", "Fp8_Pb_Wo", "MIXED_PRECISION"])
def test_a_format_that_only_modelopts_own_file_declares(cli, tmp_path, algorithm):
    saved = Fp8Checkpoint(tmp_path, "fp8_block")
    file = saved.save(None) / "hf_quant_config.json"
    file.write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    saved.assert_runs(cli, None, saved.block())
    file.write_text(json.dumps({"quantization": {"quant_algo": algorithm, "quant_method": "new"}}))
    assert "hf_quant_config.json" in refusal(cli, "--model", file.parent)


@pytest.mark.parametrize(
    ("settings", "dtypes", "name"),
    [
        (modelopt("MIXED_PRECISION"), {"weight": torch.uint8, "weight_scale": torch.float}, "U8"),
        ({"quant_method": "AWQ", "version": "GEMV"}, {"qweight": torch.int32}, "a qweight"),
    ],
    ids=["modelopt", "awq"],
)
def test_each_layer_is_judged_by_its_own_tensors(cli, tmp_path, settings, dtypes, name):
    saved = Fp8Checkpoint(tmp_path, "fp8_row")
    saved.config["num_hidden_layers"] = 2
    for part in ("gate", "up", "down"):
        for ending, dtype in dtypes.items():
            saved.weights[f"model.layers.1.mlp.{part}_proj.{ending}"] = torch.ones(8, 8).to(dtype)
    saved.assert_runs(cli, settings, saved.block())
    folder = saved.save(settings)
    assert f"gate_proj.weight' as {name}" in refusal(cli, "--model", folder, "--layer", 1)
    assert benched_cell(cli, folder)["intermediate"] == INTERMEDIATE


@pytest.mark.parametrize(
    ("suffix", "tensor", "words"),
    [
        ("_scale", None, f"'{UP}' is F8_E4M3, but has no scale"),
        ("_scale", torch.ones(2, 3), "[2, 3], but must be [1, 1] for fp8_tensor or"),
        ("_scale", torch.ones(3, 2, dtype=torch.int32), "is I32"),
        ("_scale", torch.full((3, 2), math.nan), "holds nan"),
        ("_scale", torch.full((3, 2), 3e38), "times its scale"),
        ("", torch.full((INTERMEDIATE, HIDDEN), math.nan).to(torch.float8_e4m3fn), "holds nan"),
        ("_scale_inv", torch.ones(3, 2), "only its format's own scales"),
        ("_zero_point", torch.ones(3, 2), "weight_zero_point"),
        ("", torch.zeros(INTERMEDIATE, HIDDEN).to(torch.float8_e4m3fnuz), "is F8_E4M3FNUZ"),
    ],
    ids=[
        "no_scale",
        "shape",
        "dtype",
        "nan",
        "overflow",
        "nan_byte",
        "two_scales",
        "zero_point",
        "fnuz",
    ],
)
def test_bad_tensors_are_refused_by_name(cli, tmp_path, suffix, tensor, words):
    saved = Fp8Checkpoint(tmp_path, "fp8_block")
    shard = saved.scales if suffix else saved.weights
    shard[UP + suffix] = tensor
    if tensor is None:
        del shard[UP + suffix]
    assert words in refusal(cli, "--model", saved.save(BLOCK))
