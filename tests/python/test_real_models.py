"""Layers of GPT-2 and of SmolLM2 match transformers in FP32, on real activations."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import tilepipe
from blocks import DTYPES
from layers import layer_guarded
from real_models import GPT2, MODELS, SMOLLM2_LAYERS
from run_verb import relative_error, run_layer
from tilepipe import Linear, Mlp, Norm

LIMIT = 1e-2
# For each token, after two layers and the attention between them.
LAYER_LIMITS = {torch.bfloat16: 2e-2, torch.float16: 2.5e-3}


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: model.name)
def model(request):
    return request.param


def skip_without(model):
    pytest.skip(f"{model.repository} is missing; `python tests/python/real_models.py` downloads it")


def sample_of(model, tmp_path_factory):
    root = os.environ.get("TILEPIPE_TEST_DATA") or tmp_path_factory.mktemp("samples")
    return model.sample(Path(root)) or skip_without(model)


@pytest.fixture(scope="module")
def sample(model, tmp_path_factory):
    return sample_of(model, tmp_path_factory)


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    return sample_of(SMOLLM2_LAYERS, tmp_path_factory)


def assert_matches(y, sample):
    expected = np.load(sample / "expected.npy")
    assert relative_error(y, expected) < LIMIT
    # The first token's values can be so large that they hide an error in the others.
    assert relative_error(y[:, 1:], expected[:, 1:]) < LIMIT


def test_command_line(cli, device, model, sample, tmp_path):
    x = np.load(sample / "input.npy")
    y, report = run_layer(cli, sample, model.layer, x, tmp_path, device=device)
    assert report["device"].startswith(device)
    assert_matches(y, sample)


def test_command_line_on_the_published_files(cli, model, sample, tmp_path):
    folder = model.snapshot() or skip_without(model)
    y, _ = run_layer(cli, folder, model.layer, np.load(sample / "input.npy"), tmp_path)
    assert_matches(y, sample)


def test_python(device, model, sample):
    tensors = {
        name.split(".mlp.")[1]: tensor.to(device)
        for name, tensor in load_file(sample / "model.safetensors").items()
    }
    x = torch.from_numpy(np.load(sample / "input.npy")).to(device, torch.bfloat16)
    if model == GPT2:
        y = tilepipe.mlp(
            x,
            tensors["c_fc.weight"].T,
            tensors["c_proj.weight"].T,
            activation="gelu_tanh",
            up_bias=tensors["c_fc.bias"],
            down_bias=tensors["c_proj.bias"],
        )
    else:
        y = tilepipe.mlp(
            x,
            tensors["up_proj.weight"],
            tensors["down_proj.weight"],
            activation="silu",
            gate=tensors["gate_proj.weight"],
        )
    assert_matches(y.float().cpu().numpy(), sample)


def llama_parts(weights, layer, eps):
    """The parts of `layer` from this layer's attention to the next one's."""

    def weight(name, step=0):
        return weights[f"model.layers.{layer + step}.{name}.weight"]

    up, down, gate = (weight(f"mlp.{name}_proj") for name in ("up", "down", "gate"))
    return {
        "out_proj": Linear(weight("self_attn.o_proj")),
        "norm": Norm(weight("post_attention_layernorm"), eps),
        "block": Mlp(up, down, gate=gate, activation="silu"),
        "next_norm": Norm(weight("input_layernorm", 1), eps),
        "next_proj": tuple(Linear(weight(f"self_attn.{name}_proj", 1)) for name in "qkv"),
    }


def attention(projections, cos, sin):
    """Causal, with rotary positions and shared key heads, in FP64 on the CPU."""

    def rotated(heads):
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    q, k, v = (
        each.cpu().double().unflatten(1, (-1, cos.size(1))).transpose(0, 1) for each in projections
    )
    k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
    heads = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    return heads.transpose(0, 1).flatten(1)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("tokens", [1, 5, None], ids=["one_token", "five_tokens", "sentence"])
def test_two_whole_layers(backend, two_layers, tokens, dtype):
    """The second call gets nothing of transformers': only what the first has returned."""
    where, first = (backend.device, dtype), SMOLLM2_LAYERS.layer
    eps = json.loads((two_layers / "config.json").read_text())["rms_norm_eps"]
    weights = {k: v.to(*where) for k, v in load_file(two_layers / "model.safetensors").items()}
    known = {k: v[:tokens] for k, v in load_file(two_layers / "activations.safetensors").items()}

    x = known[f"layers.{first}.self_attn.o_proj.input"]
    r = known[f"layers.{first}.input_layernorm.input"]
    for layer in (first, first + 1):
        call = {"x": x.to(*where), "residual": r.to(*where)} | llama_parts(weights, layer, eps)
        r, *projections = layer_guarded(call, options=backend.options)
        names = ["input_layernorm.input", *(f"self_attn.{name}_proj.output" for name in "qkv")]
        for name, result in zip(names, [r, *projections], strict=True):
            expected = known[f"layers.{layer + 1}.{name}"]
            errors = (result.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < LAYER_LIMITS[dtype], f"{name} of layer {layer + 1}"
        x = attention(projections, known["cos"], known["sin"])
