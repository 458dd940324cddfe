"""What the operators return for tensors with no values.

These check types, devices and shapes. The other rules need addresses, and hold when the call runs.
No check compares the token count with a constant, so one graph serves every count.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilepipe._recipes import FORMATS, require_name

_ACTIVATIONS = ("identity", "relu", "relu2", "gelu", "gelu_tanh", "silu")
_DTYPES = (torch.bfloat16, torch.float16)
_MAX_LAYERS = 8


class _Operands:
    """Checks one call's tensors against its `x`."""

    def __init__(self, operation: str, x: Tensor, activation: str = "identity") -> None:
        self._label, self._x = f"tilepipe.{operation}:", x
        require_name(operation, "activation", activation, _ACTIVATIONS)
        self.require("x", x, [*[None] * (x.dim() - 1), None], _DTYPES)

    def require(
        self,
        name: str,
        tensor: Tensor | None,
        shape: Sequence[int | None],
        dtypes: Sequence[torch.dtype] = (),
    ) -> None:
        """A size of None stands for any."""
        if tensor is None:
            return
        dtypes = dtypes or [self._x.dtype]
        if tensor.dtype not in dtypes:
            choices = " or ".join(map(str, dtypes))
            raise TypeError(f"{self._label} {name} is {tensor.dtype}, but must be {choices}")
        if tensor.device != self._x.device:
            raise ValueError(
                f"{self._label} {name} is on {tensor.device} and x is on {self._x.device}, but all "
                "must be on one device"
            )

        def message() -> str:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            return f"{self._label} {name} is {list(tensor.shape)}, but must be [{wanted}]"

        torch._check_value(tensor.dim() == len(shape), message)  # type: ignore[no-untyped-call, unused-ignore]
        for size, wanted in zip(tensor.shape, shape, strict=True):
            if wanted is not None:
                torch._check_value(size == wanted, message)  # type: ignore[no-untyped-call, unused-ignore]

    def weight(
        self, name: str, tensor: Tensor | None, scales: Tensor | None, shape: Sequence[int | None]
    ) -> None:
        self.require(name, tensor, shape, () if scales is None else list(FORMATS.values()))

    def result(self, width: int, **of_its_shape: Tensor | None) -> Tensor:
        shape = [*self._x.shape[:-1], width]
        for name, tensor in of_its_shape.items():
            self.require(name, tensor, shape)
        return self._x.new_empty(shape)


def mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    gate: Tensor | None,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    up_scales: Tensor | None,
    down_scales: Tensor | None,
    gate_scales: Tensor | None,
    _recipes: list[str],
    activation: str,
    _norm_eps: float,
    out: Tensor | None = None,
    **_options: Any,
) -> Tensor:
    operands = _Operands("mlp", x, activation)
    operands.weight("up", up, up_scales, [None, x.size(-1)])
    operands.weight("down", down, down_scales, [None, up.size(0)])
    operands.weight("gate", gate, gate_scales, up.shape)
    if gate is None and gate_bias is not None:
        raise ValueError("tilepipe.mlp: gate_bias was given, but needs a gate")
    operands.require("up_bias", up_bias, up.shape[:1])
    operands.require("gate_bias", gate_bias, up.shape[:1])
    operands.require("down_bias", down_bias, down.shape[:1])
    operands.require("norm_weight", norm_weight, x.shape[-1:])
    return operands.result(down.size(0), residual=residual, out=out)


def chain(
    x: Tensor,
    weights: list[Tensor],
    scales: list[Tensor | None],
    _recipes: list[str],
    activation: str,
    out: Tensor | None = None,
    **_options: Any,
) -> Tensor:
    operands = _Operands("chain", x, activation)
    if not 1 <= len(weights) <= _MAX_LAYERS:
        raise ValueError(
            f"tilepipe.chain: got {len(weights)} weights, but takes 1 to {_MAX_LAYERS}"
        )
    width = x.size(-1)
    for index, weight in enumerate(weights):
        operands.weight(f"weights[{index}]", weight, scales[index], [None, width])
        width = weight.size(0)
    return operands.result(width, out=out)


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    _recipes: list[str],
    activation: str,
    gated: bool,
    _interleaved: bool,
    _limit: float | None,
    _alpha: float,
    _up_offset: float,
    out: Tensor | None = None,
    **_options: Any,
) -> Tensor:
    operands = _Operands("moe", x, activation)
    operands.weight("down", down, down_scales, [None, None, None])
    rows = down.size(2) * (2 if gated else 1)
    operands.weight("gate_up", gate_up, gate_up_scales, [down.size(0), rows, x.size(-1)])
    operands.require("gate_up_bias", gate_up_bias, gate_up.shape[:2])
    operands.require("down_bias", down_bias, down.shape[:2])
    for name, choices, dtypes in [
        ("expert_ids", expert_ids, [torch.int32, torch.int64]),
        ("expert_weights", expert_weights, [x.dtype, torch.float32]),
    ]:
        tokens = [math.prod(x.shape[:-1])] if choices.dim() == 2 else x.shape[:-1]
        top_k = expert_ids.size(-1) if expert_ids.dim() > 0 else None
        operands.require(name, choices, [*tokens, top_k], dtypes)
    return operands.result(down.size(1), out=out)


def grouped_gemm(
    inputs: list[Tensor],
    weights: list[Tensor],
    scales: list[Tensor | None],
    _recipes: list[str],
    **_options: Any,
) -> list[Tensor]:
    if len(inputs) != len(weights):
        raise ValueError(
            f"tilepipe.grouped_gemm: got {len(inputs)} inputs and {len(weights)} weights, but "
            "takes as many of each"
        )
    results = []
    for index, (x, weight) in enumerate(zip(inputs, weights, strict=True)):
        operands = _Operands("grouped_gemm", x)
        operands.weight(f"weights[{index}]", weight, scales[index], [None, x.size(-1)])
        results.append(operands.result(weight.size(0)))
    return results
