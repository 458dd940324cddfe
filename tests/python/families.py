"""Compares `tilepipe run` with transformers' own modules, on tiny models that transformers saves.

`python tests/python/families.py build/cli/tilepipe [FAMILY ...]` sweeps every causal-LM family.
"""

import collections
import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from run_verb import benched_cell, relative_error, run

HIDDEN = 64
KEYS_OF_SIZE = {
    HIDDEN: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width "
    "embedding_dim input_embedding_size output_embedding_size out_hidden_size",
    96: "intermediate_size ffn_dim decoder_ffn_dim ffn_hidden_size d_ff dff d_inner dim_ff",
    112: "intermediate_size_mlp dense_intermediate_size encoder_ffn_dim",
    48: "moe_intermediate_size expert_ffn_hidden_size",
    40: "shared_expert_intermediate_size shared_intermediate_size share_expert_dim "
    "moe_shared_expert_intermediate_size",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers depth "
    "num_decoder_layers num_encoder_layers n_group num_expert_group",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads topk_group "
    "decoder_attention_heads encoder_attention_heads mamba_num_heads n_groups",
    12: "num_experts num_local_experts n_routed_experts moe_num_experts",
    3: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts moe_top_k",
    1: "first_k_dense_replace",
    32: "head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    128: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id",
}
SIZES = {key: size for size, keys in KEYS_OF_SIZE.items() for key in keys.split()}
_SHARED_LAYERS = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
# What a family's defaults lack, or what the sizes above would break.
MORE = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0],
    },
    "gemma4_text": _SHARED_LAYERS,
    "gemma4_unified_text": _SHARED_LAYERS,
    "gpt_neo": {"attention_types": [[["global"], 4]]},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2},
    "mamba2": {"num_heads": 4},
    "ministral": {"head_dim": 32},
    "qwen4_exp_text": {f"indexer_{key}": 32 for key in ("n_heads", "head_dim", "budget")}
    | {"indexer_kv_heads": 1, "indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "zamba": {"num_hidden_layers": 14},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
# Each family is built again with those of these that it has, as many defaults change nothing.
UNUSUAL = {
    "routed_scaling_factor": 1.7,
    "route_scale": 1.7,
    "moe_routed_scaling_factor": 1.7,
    "moe_router_scaling_factor": 1.7,
    "moe_router_logit_softcapping": 2.0,
    "topk_method": "group_limited_greedy",
    "expert_selection_fn": "sigmoid",
    "num_shared_experts": 2,
    "moe_latent_size": 32,
    "mlp_multipliers": [0.5, 2.0],
    "mlp_alpha_factor": 2.0,
    "swiglu_limit": 1.5,
    "swiglu_limits": [1.5] * 4,
    "swiglu_alpha": 0.8,
    "num_kv_shared_layers": 1,
    "decoder_sparse_step": 2,
    "block_ffn_dim_multiplier": 1.5,
    "block_multiple_of": 8,
    "n_inner": HIDDEN,
    "intermediate_multiple_size": 2,
}
FLIPPED = re.compile(
    "norm_topk_prob|moe_renormalize|(mlp_|use_|enable_|use_expert_)?bias|is_moe|"
    "enable_moe_block|use_double_wide_mlp"
)
# Language models that transformers has only inside a multimodal model.
MULTIMODAL = ["glm4v_moe", "glm5_next", "kimi_k25", "minimax_m3_vl", "mistral3", "mistral4"]
MULTIMODAL += ["qwen3_vl", "qwen3_vl_moe", "step3p7"]


def tiny_settings(config, unusual):
    defaults = config.to_dict()
    settings = {key: SIZES[key] for key in defaults.keys() & SIZES}
    if unusual:
        settings |= {key: UNUSUAL[key] for key in defaults.keys() & UNUSUAL}
        settings |= {key: not value for key, value in defaults.items() if FLIPPED.fullmatch(key)}
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            settings[key] = tiny_settings(part, unusual)
            settings[key] |= {"model_type": part.model_type} if part.model_type else {}
    return settings | MORE.get(config.model_type, {})


def tiny_model(family, unusual=False, **more):
    settings = tiny_settings(transformers.AutoConfig.for_model(family), unusual) | more
    config = transformers.AutoConfig.for_model(family, **settings)
    maker = transformers.AutoModelForCausalLM
    if family not in CAUSAL:
        maker = transformers.AutoModel
    with torch.device("meta"):
        count = sum(each.numel() for each in maker.from_config(config).parameters())
    assert count < 6e7, f"it would have {count} parameters"
    model = maker.from_config(config, experts_implementation="eager").eval().requires_grad_(False)
    # As initialised, biases are zero and the weights too small to reach a clamp.
    for layer in layers_of(model):
        for tensor in layer.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.empty_like(tensor).normal_(std=0.2).half())
    return model


def layers_of(model):
    lists = {
        name: module
        for name, module in model.named_modules()
        if re.fullmatch(r"[^0-9]*(2[a-z_.]+)?\b(layers?|h|blocks)", name)
        and not re.search("vision|visual|audio|image|video|perceiver", name)
    }
    return next((lists[name] for name in lists if "decoder" in name), [*lists.values(), []][0])


def block_of(layer):
    """The function that `run` stands for, or None if the layer has no single one."""
    parts = dict(layer.named_children())
    if {"mlps", "experts"} & parts.keys():
        return None
    if "fc1" in parts:
        return lambda x: layer.fc2(layer.activation_fn(layer.fc1(x)))
    if "intermediate" in parts:
        first = layer.intermediate
        return lambda x: layer.output.dense(first.intermediate_act_fn(first.dense(x)))
    names = ["mlp", "block_sparse_moe", "shared_mlp", "feed_forward", "ffn", "mixer", "mlp_block"]

    def output(module, x):
        takes_residual = type(module).__name__ in ("BloomMLP", "MptMLP")
        result = module(x, torch.zeros_like(x)) if takes_residual else module(x)
        return (result[0] if isinstance(result, tuple) else result).reshape(x.shape)

    return lambda x: sum(output(parts[name], x) for name in names if name in parts)


def has_other_gelu(layer, activation):
    """The two GELUs differ by less than a result's rounding."""
    values = torch.linspace(-3, 3, 13)
    form = torch.nn.functional.gelu(values, approximate="tanh" if "tanh" in activation else "none")
    gelus = [each for each in layer.modules() if "gelu" in type(each).__name__.lower()]
    return any(not torch.allclose(gelu(values), form, atol=1e-5) for gelu in gelus)


def judge_layer(cli, folder, index, layer):
    """Gives "right" and the report, "refused" and the message, or "wrong" and why."""
    x = (2 * torch.randn(2, 12, HIDDEN)).half().float()
    np.save(folder / "x.npy", x.numpy())
    files = ["--input", folder / "x.npy", "--output", folder / "y.npy", "--json", "-"]
    result = run(cli, "--model", folder, "--layer", index, "--dtype", "fp16", *files)
    if result.returncode != 0:
        message = result.stderr.decode().splitlines()[-1].replace(f"{folder}/", "")
        return ("refused" if result.returncode == 1 else "wrong"), message
    report, block = json.loads(result.stdout), block_of(layer)
    if block is None:
        return "wrong", "it ran a part of the layer's blocks"
    error = relative_error(np.load(folder / "y.npy"), block(x).numpy())
    if not error < 2e-3 or has_other_gelu(layer, report["activation"]):
        return "wrong", f"{report['activation']}, off by {error:.1e}"
    return "right", report


def judge_model(cli, folder, model, **saving):
    """The verdicts on the first two layers, and on the last of each kind."""
    model.save_pretrained(folder, **saving)
    layers = layers_of(model)
    kinds = {
        str([(name, each.shape) for name, each in layer.state_dict().items()]): index
        for index, layer in enumerate(layers)
    }
    indices = sorted({0, 1, *kinds.values()})
    return {i: judge_layer(cli, folder, i, layers[i] if layers else None) for i in indices}


def shape_of(report):
    keys = ("hidden", "intermediate", "activation", "gated", "bias", "experts", "top_k")
    return [report.get(key) for key in keys]


def sweep(cli, families):
    counts = collections.Counter()
    for family in families:
        for unusual in (False, True):
            kind = "unusual" if unusual else "default"
            try:
                torch.manual_seed(0)
                model = tiny_model(family, unusual)
                with tempfile.TemporaryDirectory() as name:
                    model.save_pretrained(name)  # Some cannot be saved at these sizes.
            except Exception as error:
                print(family, kind, "not built:", repr(error)[:100])
                counts[kind, "not built"] += 1
                continue
            with tempfile.TemporaryDirectory() as name:
                verdicts = judge_model(cli, Path(name), model)
                cell = benched_cell(cli, name)
            right = [shape_of(told) for verdict, told in verdicts.values() if verdict == "right"]
            if len(right) == len(verdicts) and (cell is None or shape_of(cell) not in right):
                verdicts["bench"] = "wrong", f"it timed {cell and shape_of(cell)}, not {right}"
            for where, (verdict, told) in verdicts.items():
                if verdict != "right":
                    print(family, kind, where, f"{verdict}:", told, flush=True)
            found = {verdict for verdict, _ in verdicts.values()}
            counts[kind, "wrong" if "wrong" in found else " and ".join(sorted(found))] += 1
            counts[kind, "taken by bench"] += cell is not None
    for (kind, verdict), count in sorted(counts.items()):
        print(f"{kind} settings, {verdict}: {count}")
    return any(verdict == "wrong" for _, verdict in counts)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(sweep(sys.argv[1], sys.argv[2:] or [*CAUSAL, *MULTIMODAL]))
