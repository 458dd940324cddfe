"""Turns the arguments of an operation into a validated call that has not run yet.

A call points into its tensors without owning them, so it must not outlive its arguments.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tilepipe import _core
from tilepipe._options import Options, lower_options
from tilepipe._quantized_tensor import Weight


def lower_mlp(
    x: Tensor,
    up: Weight,
    down: Weight,
    *,
    activation: str,
    gate: Weight | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    out: Tensor | None = None,
    options: Options | None = None,
) -> _core.Call:
    native = lower_options("mlp", options)
    return _core.lower_mlp(
        x,
        up,
        down,
        activation,
        gate,
        up_bias,
        gate_bias,
        down_bias,
        residual,
        norm_weight,
        norm_eps,
        out,
        native,
    )


def lower_chain(
    x: Tensor,
    weights: Iterable[Weight],
    *,
    activation: str = "identity",
    out: Tensor | None = None,
    options: Options | None = None,
) -> _core.Call:
    return _core.lower_chain(x, weights, activation, out, lower_options("chain", options))


def lower_moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Tensor | None = None,
    options: Options | None = None,
) -> _core.MoeCall:
    tensors = (x, gate_up, down, expert_ids, expert_weights)
    gating = (gated, interleaved, limit, alpha, up_offset)
    native = lower_options("moe", options)
    return _core.lower_moe(*tensors, activation, gate_up_bias, down_bias, *gating, out, native)


def lower_grouped_gemm(
    inputs: Iterable[Tensor],
    weights: Iterable[Weight],
    *,
    outs: Iterable[Tensor] | None = None,
    options: Options | None = None,
) -> _core.GroupedCall:
    return _core.lower_grouped_gemm(inputs, weights, outs, lower_options("grouped_gemm", options))


def lower(*arguments: Any, **keywords: Any) -> _core.Call | _core.MoeCall | _core.GroupedCall:
    """Tells the operation from its arguments."""
    if "expert_weights" in keywords or len(arguments) == 5:
        return lower_moe(*arguments, **keywords)
    if "inputs" in keywords or (arguments and isinstance(arguments[0], list | tuple)):
        return lower_grouped_gemm(*arguments, **keywords)
    if "weights" in keywords or (len(arguments) == 2 and not isinstance(arguments[1], Tensor)):
        return lower_chain(*arguments, **keywords)
    return lower_mlp(*arguments, **keywords)
