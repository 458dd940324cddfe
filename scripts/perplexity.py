"""Prints SmolLM2-135M-Instruct's perplexity with its MLP weights in each format.

    python scripts/perplexity.py [TEXT_FILE]

Each block runs through `mlp` with BF16 activations, and the rest of the model in FP32. Without a
file it reads the tests' three passages.
"""

import argparse
import functools
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from check_simulator import table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilepipe
from tilepipe._recipes import RECIPES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES = Path(__file__).parents[1] / "tests/python/passages.py"
WINDOW = 512


def formats() -> Iterator[tuple[str, Callable[[Tensor], Any]]]:
    yield "BF16", lambda weight: weight
    recipe: Any
    for recipe, traits in RECIPES.items():
        quantize = functools.partial(tilepipe.quantize, recipe=recipe)
        yield f"`{recipe}`", quantize
        if traits["has_zero_points"]:
            yield f"`{recipe}`, zero points", functools.partial(quantize, zero_points=True)


def run_block(x: Tensor, gate: Any, up: Any, down: Any) -> Tensor:
    return tilepipe.mlp(x.bfloat16(), up, down, gate=gate, activation="silu").float()


def convert_blocks(model: Any, convert: Callable[[Tensor], Any]) -> float:
    """Returns the bits that a weight takes, with its share of the scales."""
    size = count = 0
    for layer in model.model.layers:
        stock = [getattr(layer.mlp, f"{role}_proj").weight for role in ("gate", "up", "down")]
        gate, up, down = weights = [convert(each.bfloat16()) for each in stock]
        layer.mlp.forward = functools.partial(run_block, gate=gate, up=up, down=down)
        size += sum(each.nbytes for each in weights)
        count += sum(each.numel() for each in stock)
    return 8 * size / count


def predict(model: Any, windows: list[Tensor]) -> Tensor:
    """The logarithms of each next token's probabilities."""
    return torch.cat([model(each[None]).logits[0, :-1].log_softmax(-1) for each in windows])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?")
    path = parser.parse_args().text
    texts = [path.read_text()] if path else runpy.run_path(str(PASSAGES))["PASSAGES"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    tokens = [tokenizer(each, return_tensors="pt").input_ids[0].to(device) for each in texts]
    windows = [window for each in tokens for window in each.split(WINDOW)]
    targets = torch.cat([each[1:] for each in windows])
    reference = predict(model.to(device), windows)

    def row(name: str, bits: float, found: Tensor) -> list[str]:
        perplexity = torch.nn.functional.nll_loss(found, targets).exp()
        divergence = (reference.exp() * (reference - found)).sum(-1).mean()
        return [name, f"{bits:.2f}", f"{perplexity:.2f}", f"{divergence:.4f}"]

    rows = [row("FP32, in transformers", 32, reference)]
    for name, convert in formats():
        bits = convert_blocks(model, convert)
        rows.append(row(name, bits, predict(model, windows)))
    print(f"{len(targets)} predictions on {device}\n")
    print(table(["MLP weights", "Bits a weight", "Perplexity", "KL divergence from FP32"], rows))


if __name__ == "__main__":
    main()
