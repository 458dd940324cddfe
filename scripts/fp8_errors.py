"""Prints each weight format's error on two real layers, and its memory for Llama-3-8B's block.

python tests/python/real_models.py samples && python scripts/fp8_errors.py samples
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from check_simulator import table
from safetensors.torch import load_file
from torch import Tensor

import tilepipe
from tilepipe import QuantizedTensor
from tilepipe._recipes import FORMATS, Recipe, values_per_byte

SAMPLES = {"GPT-2": "gpt2-layer5", "SmolLM2": "smollm2-layer7"}
ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "c_fc": "up", "c_proj": "down"}

Convert = Callable[[Tensor], Tensor | QuantizedTensor]


class Layer:
    """A sample's MLP in BF16, with its weights as [out, in]."""

    def __init__(self, folder: Path) -> None:
        self.weights: dict[str, Tensor] = {}
        self.biases: dict[str, Tensor] = {}
        for name, tensor in load_file(folder / "model.safetensors").items():
            *_, module, kind = name.split(".")
            if kind == "bias":
                self.biases[ROLES[module]] = tensor
            else:
                self.weights[ROLES[module]] = tensor.T if module.startswith("c_") else tensor
        # The first token's values can be so large that they hide an error in the others.
        self.x = torch.from_numpy(np.load(folder / "input.npy"))[:, 1:].bfloat16()
        self.expected = torch.from_numpy(np.load(folder / "expected.npy"))[:, 1:]

    def output_error(self, convert: Convert) -> str:
        weights = {role: convert(weight) for role, weight in self.weights.items()}
        y = tilepipe.mlp(
            self.x,
            weights["up"],
            weights["down"],
            gate=weights.get("gate"),
            activation="silu" if "gate" in weights else "gelu_tanh",
            up_bias=self.biases.get("up"),
            down_bias=self.biases.get("down"),
        )
        return percent_error(y, self.expected)


def percent_error(actual: Tensor, expected: Tensor) -> str:
    exact = expected.double()
    return f"{float((actual - exact).norm() / exact.norm()):.2%}"


def weight_error(layers: Sequence[Layer], convert: Convert) -> str:
    weights = [weight for layer in layers for weight in layer.weights.values()]
    stored = (convert(weight) for weight in weights)
    values = (each.float() if isinstance(each, Tensor) else each.dequantize() for each in stored)
    return percent_error(
        torch.cat([each.flatten() for each in values]),
        torch.cat([weight.flatten() for weight in weights]),
    )


def conversions() -> dict[str, Convert]:
    """By the names that --precision takes."""
    found: dict[str, Convert] = {"bf16": lambda weight: weight}
    recipes = [each for each in get_args(Recipe) if values_per_byte(each) == 1]
    for format, recipe in itertools.product(FORMATS, recipes):
        name = recipe if format == "e4m3" else f"{recipe}:{format}"
        found[name] = functools.partial(tilepipe.quantize, recipe=recipe, format=format)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="filled by tests/python/real_models.py")
    samples = parser.parse_args().samples
    layers = [Layer(samples / folder) for folder in SAMPLES.values()]
    up = torch.zeros(14336, 4096, dtype=torch.bfloat16)  # The gate has this shape too.
    rows = [
        [
            f"`{precision}`",
            weight_error(layers, convert),
            *(layer.output_error(convert) for layer in layers),
            f"{(2 * convert(up).nbytes + convert(up.view(4096, -1)).nbytes) / 2**20:.2f}",
        ]
        for precision, convert in conversions().items()
    ]
    outputs = [f"{model} output error" for model in SAMPLES]
    print(table(["Weights", "Weight error", *outputs, "MiB"], rows))


if __name__ == "__main__":
    main()
