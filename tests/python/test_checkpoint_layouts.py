"""Every supported layout, as transformers saves it, against transformers' own MLP module."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from run_verb import HIDDEN, INTERMEDIATE, relative_error, run_layer

# Layer 1 is read, and its name is a prefix of layer 10's.
LAYERS = 11
TOKENS = {"vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
DECODER = TOKENS | {
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
GPT2 = TOKENS | {"n_embd": HIDDEN, "n_layer": LAYERS, "n_head": 2, "n_positions": 8}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
MULTIMODAL = {"text_config": DECODER, "vision_config": VISION, "mm_tokens_per_image": 4}


def save_model(folder, class_name, settings, dtype=torch.bfloat16, **saving):
    """Returns the MLP module of layer 1 in FP32."""
    import transformers  # Slow, so only the tests that need it import it.

    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
    (mlp,) = (
        module
        for name, module in model.named_modules()
        if name.endswith(".1.mlp") and "vision" not in name
    )
    # As initialised, biases are zero and the weights too small to tell activations apart.
    for parameter in mlp.parameters():
        parameter.normal_(std=0.2)
    model.to(dtype).save_pretrained(folder, **saving)
    return mlp.float()


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def compare(cli, tmp_path):
    """Checks the checkpoint in tmp_path against a module, and returns the report."""

    def call(mlp, *arguments, limit=1e-2):
        x = torch.randn(2, 9, HIDDEN).bfloat16().float()
        y, report = run_layer(cli, tmp_path, 1, x.numpy(), tmp_path, *arguments)
        assert relative_error(y, mlp(x).numpy()) < limit
        return report

    return call


@pytest.mark.parametrize(
    ("class_name", "settings", "activation"),
    [
        ("LlamaForCausalLM", DECODER, "silu"),
        ("LlamaModel", DECODER | {"mlp_bias": True}, "silu"),
        ("Qwen2ForCausalLM", DECODER, "silu"),
        ("Qwen3ForCausalLM", DECODER | {"mlp_bias": True}, "silu"),  # Qwen ignores this key.
        ("MistralForCausalLM", DECODER, "silu"),
        ("GemmaForCausalLM", DECODER, "gelu_tanh"),
        ("MistralForCausalLM", DECODER | {"hidden_act": "gelu"}, "gelu"),
        ("Gemma2ForCausalLM", DECODER | {"hidden_act": "silu"}, "gelu_tanh"),
        ("Gemma3ForCausalLM", DECODER | {"hidden_activation": "relu"}, "relu"),
        ("Gemma3ForConditionalGeneration", MULTIMODAL, "gelu_tanh"),
        ("Gemma3Model", MULTIMODAL, "gelu_tanh"),
        ("Phi3ForCausalLM", DECODER, "silu"),
        ("GPT2LMHeadModel", GPT2, "gelu_tanh"),
        ("GPT2Model", GPT2 | {"n_inner": HIDDEN}, "gelu_tanh"),  # Square, so shapes hide no error.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_layout(compare, tmp_path, class_name, settings, activation):
    assert compare(save_model(tmp_path, class_name, settings))["activation"] == activation


def test_gelu_in_the_first_gemma_means_the_tanh_form(compare, tmp_path):
    """The config is edited after saving, as releases of transformers differ on this value."""
    mlp = save_model(tmp_path, "GemmaForCausalLM", DECODER | {"hidden_act": "gelu_pytorch_tanh"})
    edit_config(tmp_path, lambda config: config.update(hidden_act="gelu", hidden_activation=None))
    assert compare(mlp)["activation"] == "gelu_tanh"


def test_gemma3_with_newer_names_and_a_config_that_omits_defaults(compare, tmp_path):
    mlp = save_model(tmp_path, "Gemma3ForConditionalGeneration", MULTIMODAL)
    file = tmp_path / "model.safetensors"
    renamed = {
        name.replace("language_model.model.", "model.language_model."): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    assert "model.language_model.layers.1.mlp.up_proj.weight" in renamed
    save_file(renamed, file)
    edit_config(tmp_path, lambda config: config["text_config"].pop("hidden_activation"))
    assert compare(mlp)["activation"] == "gelu_tanh"


@pytest.mark.parametrize(
    ("stored", "dtype", "limit"), [(torch.float16, "fp16", 1e-3), (torch.float32, "bf16", 1e-2)]
)
def test_layer_spread_over_shards(compare, tmp_path, stored, dtype, limit):
    mlp = save_model(tmp_path, "LlamaForCausalLM", DECODER, stored, max_shard_size=16_000)
    shard_of = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({shard for name, shard in shard_of.items() if ".1.mlp." in name}) > 1
    assert compare(mlp, limit=limit)["dtype"] == dtype


def test_activation_names_mean_what_they_do_in_transformers(compare, tmp_path):
    from transformers.activations import ACT2FN

    functions = {
        "silu": torch.nn.SiLU(),
        "gelu": torch.nn.GELU(),
        "gelu_tanh": torch.nn.GELU("tanh"),
        "relu": torch.nn.ReLU(),
        "relu2": lambda values: values.relu() ** 2,
        "identity": torch.nn.Identity(),
    }
    names = ["swish", "gelu_python", "gelu_new", "gelu_fast", "gelu_accurate", "relu2", "linear"]
    mlp = save_model(tmp_path, "LlamaModel", DECODER)
    values = torch.linspace(-4, 4, 33)
    for name in [*names, "gelu_python_tanh"]:
        mlp.act_fn = ACT2FN[name]
        edit_config(tmp_path, lambda config, name=name: config.update(hidden_act=name))
        chosen = functions[compare(mlp, "--dtype", "fp16", limit=1e-3)["activation"]]
        torch.testing.assert_close(chosen(values), mlp.act_fn(values))
