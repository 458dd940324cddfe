"""Checkpoints of two small layers with random weights, as transformers writes them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY, LAYERS = 256, 2
_SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
}
# Each token takes every expert, as rounding would otherwise change a close choice.
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 4}
_SHARED = _EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1}
_SHARED |= {"topk_group": 1, "routed_scaling_factor": 2.5}
_LATENT = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "qwen2_moe": _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "glm4_moe": _SHARED,
    "deepseek_v3": _SHARED
    | _LATENT
    | {"v_head_dim": 64, "head_dim": 32, "topk_method": "noaux_tc"},
}

_PER_ROW = {"num_bits": 8, "type": "float", "symmetric": True}
_FP8_CONFIGS = {
    "static": {"quant_method": "fp8", "activation_scheme": "static"},
    "block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "row": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head"],
        "config_groups": {
            "all": {
                "targets": ["Linear"],
                "weights": _PER_ROW | {"strategy": "channel", "dynamic": False},
                "input_activations": _PER_ROW | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def _quantized(name, weight, layout):
    rows, columns = weight.shape
    height, width = {"static": (rows, columns), "row": (1, columns), "block": (128, 128)}[layout]
    padded = torch.nn.functional.pad(weight.float(), (0, 0, 0, -rows % height))
    blocks = padded.view(-1, height, columns // width, width)
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    if layout != "static":
        scales *= 1 + 3 * torch.rand_like(scales)  # So that a neighbour's scale is plainly wrong.
    yield name, (blocks / scales).view(-1, columns)[:rows].to(torch.float8_e4m3fn)
    scales = scales[:, 0, :, 0].contiguous()
    if layout == "static":
        yield f"{name}_scale", scales.view(())
        yield name.replace(".weight", ".input_scale"), torch.tensor(16 / 448)
    else:
        yield f"{name}_scale_inv" if layout == "block" else f"{name}_scale", scales


def _quantize(folder, layout):
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        tensors.update(_quantized(name, tensors[name], layout))
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = _FP8_CONFIGS[layout]
    (folder / "config.json").write_text(json.dumps(config))


def _add_shared_experts(folder):
    """vLLM's Qwen3-MoE may have a gated one, as Qwen3-Next has, but transformers' cannot."""
    tensors = load_file(folder / "model.safetensors")
    rows = {"_gate": 1, ".gate_proj": 128, ".up_proj": 128, ".down_proj": 128}
    for layer in range(LAYERS):
        for part, count in rows.items():
            name = f"model.layers.{layer}.mlp.shared_expert{part}.weight"
            tensors[name] = (torch.randn(count, 128) / 128**0.5).bfloat16()
    save_file(tensors, folder / "model.safetensors")


@torch.no_grad()
def write(folder, family, fp8=None, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Every weight, bias and norm must weigh on the result.
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor.normal_("norm" in name and family != "gemma", 0.25)
        else:
            tensor.normal_(
                0, 1 if "embed" in name and family != "gemma" else tensor.shape[-1] ** -0.5
            )
    for name, tensor in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.25)
    model.save_pretrained(folder)
    if family == "qwen3_moe" and "shared_expert_intermediate_size" in changes:
        _add_shared_experts(folder)
    if fp8:
        _quantize(folder, fp8)
    return str(folder)
