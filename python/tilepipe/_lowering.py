"""Turns the arguments of `mlp` or `chain` into a validated call that has not run yet.

A call points into its tensors without owning them, so it must not outlive its arguments.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tilepipe import _core
from tilepipe._options import Options, lower_options


def lower_mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    activation: str,
    gate: Tensor | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    options: Options | None = None,
) -> _core.Call:
    native = lower_options("mlp", options)
    return _core.lower_mlp(
        x, up, down, activation, gate, up_bias, gate_bias, down_bias, residual, out, native
    )


def lower_chain(
    x: Tensor,
    weights: Iterable[Tensor],
    *,
    activation: str = "identity",
    out: Tensor | None = None,
    options: Options | None = None,
) -> _core.Call:
    return _core.lower_chain(x, weights, activation, out, lower_options("chain", options))


def lower(x: Tensor, *weights: Any, **keywords: Any) -> _core.Call:
    """A chain if the weights come as one sequence, and otherwise an MLP block."""
    if "weights" in keywords or (len(weights) == 1 and not isinstance(weights[0], Tensor)):
        return lower_chain(x, *weights, **keywords)
    return lower_mlp(x, *weights, **keywords)
