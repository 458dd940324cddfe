"""Calls `tilepipe run`, and writes small checkpoint folders for it."""

import json
import subprocess

import numpy as np
import torch
from safetensors.torch import save_file

HIDDEN = 48
INTERMEDIATE = 80
LAYERS = 2


def run(cli, *arguments, device="cpu", **options):
    command = [cli, "run", *(["--device", device] if device else []), *map(str, arguments)]
    options.setdefault("stdout", subprocess.PIPE)
    return subprocess.run(command, stderr=subprocess.PIPE, timeout=60, **options)


def succeed(cli, *arguments, **options):
    result = run(cli, *arguments, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result


def refusal(cli, *arguments, **options):
    """The one line with which the command fails. A crash does not count."""
    result = run(cli, *arguments, **options)
    assert result.returncode in (1, 2), result
    lines = result.stderr.decode(errors="replace").splitlines()
    (message,) = (line for line in lines if not line.startswith("["))
    assert message.startswith("tilepipe: ")
    return message


def run_layer(cli, folder, layer, x, scratch, *arguments, **options):
    """The output array and the JSON report."""
    np.save(scratch / "x.npy", x)
    files = ["--input", scratch / "x.npy", "--output", scratch / "y.npy", "--json", "-"]
    result = succeed(cli, "--model", folder, "--layer", layer, *files, *arguments, **options)
    return np.load(scratch / "y.npy"), json.loads(result.stdout)


def benched_cell(cli, folder):
    """What `bench` times for the folder's config, or None if it refuses that."""
    flags = ["--device", "cpu", "--tokens", "1", "--rounds", "1", "--json", "-"]
    result = subprocess.run([cli, "bench", "--model", folder, *flags], capture_output=True)
    if result.returncode != 0:
        return None
    report = json.loads(result.stdout)
    return (report.get("expert_cells") or report["cells"])[0]


def relative_error(result, expected):
    assert result.shape == expected.shape
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


class TinyLlama:
    """A sharded checkpoint, one shard for each layer, that a test edits and then saves again."""

    def __init__(self, folder):
        self.folder = folder
        self.config = {
            "model_type": "llama",
            "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE,
            "num_hidden_layers": LAYERS,
            "hidden_act": "silu",
        }
        shapes = {
            "gate": (INTERMEDIATE, HIDDEN),
            "up": (INTERMEDIATE, HIDDEN),
            "down": (HIDDEN, INTERMEDIATE),
        }
        self.layers = [
            {
                f"model.layers.{layer}.mlp.{name}_proj.weight": torch.randn(shape) / shape[1] ** 0.5
                for name, shape in shapes.items()
            }
            for layer in range(LAYERS)
        ]
        self.config_file = folder / "config.json"
        self.index_file = folder / "model.safetensors.index.json"
        self.shards = [folder / f"model-{layer}.safetensors" for layer in range(LAYERS)]
        folder.mkdir()
        self.save()

    def save(self):
        self.config_file.write_text(json.dumps(self.config, indent=2))
        weight_map = {}
        for shard, tensors in zip(self.shards, self.layers, strict=True):
            save_file(tensors, shard)
            weight_map |= dict.fromkeys(tensors, shard.name)
        self.index_file.write_text(json.dumps({"weight_map": weight_map}, indent=2))

    def forward(self, x, layer=0):
        gate, up, down = (weight.float() for weight in self.layers[layer].values())
        x = torch.from_numpy(np.ascontiguousarray(x, dtype=np.float32))
        return ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T).numpy()
