"""Quantised checkpoints as the formats' own libraries write them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tiny_models import make_model

# scripts/write_four_bit_samples.py made these.
SAMPLES = Path(__file__).parent / "stored/four_bit"
MLP = "model.layers.0.mlp."
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# compressed-tensors' presets, and the settings of weights that have none.
COMPRESSED = {
    "int4": "W4A16",
    "int4-zeros": "W4A16_ASYM",
    "int4-32-ordered": {"num_bits": 4, "group_size": 32, "actorder": "weight"},
    "int4-row-zeros": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "nvfp4": "NVFP4",
    "nvfp4-weights": "NVFP4A16",
    "mxfp4": "MXFP4A16",
}


def sample_weights(sample):
    """As its library dequantises them."""
    return torch.load(SAMPLES / sample / "expected.pt", weights_only=True)


def sample_tensors(sample, projection):
    prefix, stored = f"{MLP}{projection}.", load_file(SAMPLES / sample / "model.safetensors")
    return {name.removeprefix(prefix): each for name, each in stored.items() if prefix in name}


def sample_result(sample, x):
    """In FP32, from the library's dequantised weights."""
    weights = sample_weights(sample)

    def project(name, values):
        return values @ weights[name].float().T + sample_tensors(sample, name)["bias"].float()

    x = x.float().cpu()
    hidden = torch.nn.functional.silu(project("gate_proj", x)) * project("up_proj", x)
    return project("down_proj", hidden)


@torch.no_grad()
def compress(model, schemes):
    """`schemes` go from a pattern of layers to a preset or to settings. Returns the compressor."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = {}
    for pattern, scheme in schemes.items():
        targets = [f"re:.*{pattern}"]
        is_preset = isinstance(scheme, str)
        custom = {"targets": targets, "weights": scheme}
        groups |= {scheme: targets} if is_preset else {pattern: custom}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    for layer in model.modules():
        if (scheme := getattr(layer, "quantization_scheme", None)) is None:
            continue
        weight = layer.weight.mul_(torch.linspace(0.2, 0.8, layer.out_features)[:, None])
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        factor = getattr(layer, "weight_global_scale", None)
        if factor is not None:
            factor.copy_(generate_gparam(weight.min(), weight.max()))
        ends = blocks.amin((1, 3)), blocks.amax((1, 3))
        scales, zeros = calculate_qparams(*ends, scheme.weights, factor)
        layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
        if not scheme.weights.symmetric:
            layer.weight_zero_point.copy_(zeros)
        for name in ("input_scale", "input_global_scale"):
            if hasattr(layer, name):
                getattr(layer, name).fill_(0.125)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def save_compressed(folder, schemes, model_type="llama", **settings):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    model = make_model(model_type, **sizes | settings)
    compressor = compress(model, schemes)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def save_gpt_oss(folder, **settings):
    """With random MXFP4 codes, since transformers quantises only through a kernel from the Hub."""
    others = dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"])
    make_model("gpt_oss", intermediate_size=96, **others | settings).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        grid = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*grid, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, grid, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
