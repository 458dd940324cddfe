"""Tells `torch.utils.flop_counter` what the operators multiply.

As for PyTorch's own, only matrix products count, at two operations for each multiplication.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from tilepipe._schema import Values


def _products(rows: Any, *weights: Any) -> Any:
    """Each of `rows` [..., width] goes through each weight, or through one of a stack."""
    # Bytes hold two 4-bit values.
    sizes = (
        each.size(-2) * each.size(-1) * (2 if each.dtype == torch.uint8 else 1)
        for each in weights
        if each is not None
    )
    return 2 * math.prod(rows.shape[:-1]) * sum(sizes)


def _mlp(call: Values) -> Any:
    return _products(call["x"], call["gate"], call["up"], call["down"])


def _moe(call: Values) -> Any:
    return call["expert_ids"].size(-1) * _products(call["x"], call["gate_up"], call["down"])


def _layer(call: Values) -> Any:
    return _mlp(call) + _products(call["x"], call["out_proj"], *call["next_proj"])


def _expert_layer(call: Values) -> Any:
    routed = call["top_k"] * _products(call["x"], call["gate_up"], call["experts_down"])
    return _layer(call) + routed + _products(call["x"], call["router"], call["shared_gate"])


def _chain(call: Values) -> Any:
    return _products(call["x"], *call["weights"])


def _grouped_gemm(call: Values) -> Any:
    return sum(map(_products, call["inputs"], call["weights"]))


def _backward(call: Values, first: list[str], needs_hidden_gradient: bool) -> Any:
    """The first layers again, then a product for each gradient."""
    names = first + ["down"] * needs_hidden_gradient + first * ("x" in call["wanted"])
    names += [name for name in (*first, "down") if name in call["wanted"]]
    return _products(call["x"], *map(call.get, names))


def _mlp_backward(call: Values) -> Any:
    return _backward(call, ["gate", "up"], list(call["wanted"]) != ["down"])


def _moe_backward(call: Values) -> Any:
    return call["expert_ids"].size(-1) * _backward(call, ["gate_up"], True)


def _register(name: str, formula: Callable[[Values], Any]) -> None:
    operator = getattr(torch.ops.tilepipe, name)
    arguments = operator.default._schema.arguments

    def count(*given: Any, **_keywords: Any) -> Any:
        # The dispatcher leaves out the last arguments if they have their defaults.
        values = [*given, *(each.default_value for each in arguments[len(given) :])]
        return formula({each.name: value for each, value in zip(arguments, values, strict=True)})

    register_flop_formula(operator, get_raw=True)(count)


def register() -> None:
    """Once all the operators are defined."""
    for name, formula in {"mlp": _mlp, "moe": _moe, "chain": _chain}.items():
        _register(name, formula)
        _register(f"{name}_out", formula)
    _register("layer", _layer)
    _register("expert_layer", _expert_layer)
    _register("grouped_gemm", _grouped_gemm)
    _register("_mlp_backward", _mlp_backward)
    _register("_moe_backward", _moe_backward)
