"""Rewrites the table of docs/fp8.md: each format's error on real layers, its speed and its memory.

    python tests/python/real_models.py samples
    python tools/fp8_page.py samples bench.json

The page has the `tilepipe bench` command that writes the report. There may be several, or none.
"""

import argparse
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from check_simulator import Report, exit_on_bad_input, load_report, table
from safetensors.torch import load_file
from simulator_page import ROOT, replace_table
from torch import Tensor

import tilepipe
from tilepipe import QuantizedTensor
from tilepipe._recipes import BLOCKS, FORMATS, scale_shape

SAMPLES = {"GPT-2": "gpt2-layer5", "SmolLM2": "smollm2-layer7"}
TIMED_MODEL = "llama3-8b"
TIMED_WEIGHTS = ((14336, 4096), (14336, 4096), (4096, 14336))
TIMED_TOKENS = (16, 4096)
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
    for format, recipe in itertools.product(FORMATS, BLOCKS):
        name = recipe if format == "e4m3" else f"{recipe}:{format}"
        found[name] = functools.partial(tilepipe.quantize, recipe=recipe, format=format)
    return found


def timed_cell(reports: Sequence[Report], precision: str, tokens: int) -> Report:
    for report in reports:
        for cell in report["cells"]:
            problem = (cell["model"], cell.get("precision"), cell["tokens"], report["dtype"])
            if problem == (TIMED_MODEL, precision, tokens, "bf16"):
                return dict(cell)
    raise ValueError(f"no report has {TIMED_MODEL} in {precision} at {tokens} tokens")


def speed_text(cell: Report) -> str:
    ours = cell["tilepipe"]
    if ours["dequantizes"] or ours["tuned"]:
        raise ValueError(f"{cell['precision']} was timed on a tuned or a dequantising route")
    speedup = cell["cublaslt"]["latency_us"] / ours["latency_us"]
    return f"{ours['latency_us']:,.1f} ({speedup:.2f}x)"


def mebibytes(precision: str) -> str:
    """Of the timed block's weights and their scales."""
    total = sum(stored_bytes(shape, precision.partition(":")[0]) for shape in TIMED_WEIGHTS)
    return f"{total / 2**20:.2f}"


def stored_bytes(shape: tuple[int, int], recipe: str) -> int:
    values = math.prod(shape)
    for known in BLOCKS:
        if known == recipe:
            return values + math.prod(scale_shape(known, shape)) * (1 if known == "mxfp8" else 4)
    return 2 * values


def figures(layers: Sequence[Layer], reports: Sequence[Report]) -> str:
    cards = {report["gpu"] for report in reports}
    if len(cards) > 1:
        raise ValueError(f"the reports come from different GPUs: {', '.join(sorted(cards))}")
    rows = []
    for precision, convert in conversions().items():
        errors = [weight_error(layers, convert), *(layer.output_error(convert) for layer in layers)]
        speeds = [
            speed_text(timed_cell(reports, precision, tokens)) if reports else "-"
            for tokens in TIMED_TOKENS
        ]
        rows.append([f"`{precision}`", *errors, *speeds, mebibytes(precision)])
    headings = ["Weights", "Weight error", *(f"{model} output error" for model in SAMPLES)]
    headings += [*(f"us at {tokens} tokens" for tokens in TIMED_TOKENS), "MiB"]
    source = f"are from one {cards.pop()}" if cards else "have not been measured"
    return f"{table(headings, rows)}\n\nThe times {source}."


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("samples", type=Path, help="filled by tests/python/real_models.py")
    parser.add_argument("reports", type=Path, nargs="*", help="written by tilepipe bench --json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "fp8.md")
    arguments = parser.parse_args()
    reports = [load_report(path) for path in arguments.reports]
    layers = [Layer(arguments.samples / folder) for folder in SAMPLES.values()]
    text = replace_table(arguments.page.read_text("utf-8"), "formats", figures(layers, reports))
    arguments.page.write_text(text, "utf-8")


if __name__ == "__main__":
    exit_on_bad_input(main)
