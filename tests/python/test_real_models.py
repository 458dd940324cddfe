"""A layer of GPT-2 and one of SmolLM2 match transformers in FP32, on real activations."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tilepipe
from real_models import GPT2, MODELS
from run_verb import relative_error, run_layer

LIMIT = 1e-2


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: model.name)
def model(request):
    return request.param


def skip_without(model):
    pytest.skip(f"{model.repository} is missing; `python tests/python/real_models.py` downloads it")


@pytest.fixture(scope="module")
def sample(model, tmp_path_factory):
    root = os.environ.get("TILEPIPE_TEST_DATA") or tmp_path_factory.mktemp("samples")
    return model.sample(Path(root)) or skip_without(model)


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
