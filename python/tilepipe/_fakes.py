"""What the operators return for tensors with no values.

These check types, devices and shapes. The other rules need addresses, and hold when the call runs.
No check compares the token count with a constant, so one graph serves every count.
"""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import require_name
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import data_dtypes
from tilepipe._schema import Values
from tilepipe._torch_private import check_value

_DTYPES = (torch.bfloat16, torch.float16)
# The first of these that is a tensor gives the dtype.
_BESIDE_FP8_X = ("out", "gate_up", "down", "gate_up_bias", "down_bias")


class Operands:
    """Checks one call's tensors against its `x`."""

    def __init__(self, operation: str, values: Values) -> None:
        self._label, self.values = f"tilepipe.{operation}:", values
        if "activation" in values:
            require_name(operation, "activation", values["activation"], _core.activations)
        if "x" in values:
            self.x: Tensor = values["x"]
            is_fp8 = values.get("x_scales") is not None
            dtypes = [torch.float8_e4m3fn] if is_fp8 else _DTYPES
            self.require("x", *[None] * (self.x.dim() - 1), None, dtypes=dtypes)
            if is_fp8:
                given = (values[name] for name in _BESIDE_FP8_X)
                dtype = next((t.dtype for t in given if isinstance(t, Tensor)), torch.bfloat16)
                self.x = self.x.new_empty(self.x.shape, dtype=dtype)

    def require(
        self, name: str, *shape: int | None, index: int = -1, dtypes: Sequence[torch.dtype] = ()
    ) -> Sequence[int]:
        """Returns the argument's shape, if it was given. A size of None stands for any."""
        tensor = self.values[name]
        if index >= 0:
            name, tensor = f"{name}[{index}]", tensor[index]
        if tensor is None:
            return ()
        sizes = tuple(tensor.shape)
        if isinstance(tensor, QuantizedTensor):
            dtypes, tensor = data_dtypes(tensor._recipe), tensor.data
        dtypes = dtypes or [self.x.dtype]
        if tensor.dtype not in dtypes:
            choices = " or ".join(map(str, dtypes))
            raise TypeError(f"{self._label} {name} is {tensor.dtype}, but must be {choices}")
        if tensor.device != self.x.device:
            raise ValueError(
                f"{self._label} {name} is on {tensor.device} and x is on {self.x.device}, but all "
                "must be on one device"
            )

        def message() -> str:
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            return f"{self._label} {name} is {list(sizes)}, but must be [{wanted}]"

        check_value(tensor.dim() == len(shape), message)
        for size, wanted in zip(sizes, shape, strict=True):
            if wanted is not None:
                check_value(size == wanted, message)
        return sizes

    def refuse(self, problem: str) -> NoReturn:
        raise ValueError(f"{self._label} {problem}")

    def result(self, width: int, *of_its_shape: str) -> Tensor:
        shape = [*self.x.shape[:-1], width]
        for name in of_its_shape:
            self.require(name, *shape)
        return self.x.new_empty(shape)


def _block(call: Operands, hidden: int, outputs: int | None = None) -> int:
    """Returns the count of its outputs."""
    values = call.values
    intermediate, _ = call.require("up", None, hidden)
    outputs, _ = call.require("down", outputs, intermediate)
    if not call.require("gate", intermediate, hidden):
        if values["gate_bias"] is not None:
            call.refuse("gate_bias was given, but needs a gate")
        if (values["limit"], values["alpha"], values["up_offset"]) != (None, 1, 0):
            call.refuse("limit, alpha or up_offset was given, but needs a gate")
    call.require("up_bias", intermediate)
    call.require("gate_bias", intermediate)
    call.require("down_bias", outputs)
    return outputs


def mlp(call: Operands) -> Tensor:
    outputs = _block(call, call.x.size(-1))
    call.require("norm_weight", call.x.size(-1))
    return call.result(outputs, "residual", "out")


def layer(call: Operands) -> list[Tensor]:
    hidden = (call.require("out_proj", None, call.x.size(-1)) or call.x.shape[-1:])[0]
    call.require("out_proj_bias", hidden)
    for norm in ("out_norm", "norm", "block_norm", "next_norm"):
        call.require(norm, hidden)
    if call.values["up"] is not None:
        _block(call, hidden, hidden)
    results = [call.result(hidden, "residual")]
    for index in range(len(call.values["next_proj"])):
        width, _ = call.require("next_proj", None, hidden, index=index)
        call.require("next_proj_bias", width, index=index)
        results.append(call.result(width))
    if len(results) == 1 and call.values["next_norm"] is not None:
        results.append(call.result(hidden))
    return results


def expert_layer(call: Operands) -> list[Tensor]:
    results = layer(call)
    hidden = results[0].size(-1)
    experts = _experts(call, "experts_", hidden, hidden)[0]
    mapped = call.require("expert_map", None, dtypes=[torch.int32])
    choices, _ = call.require("router", mapped[0] if mapped else experts, hidden)
    call.require("router_bias", choices)
    call.require("choice_bias", choices, dtypes=[call.x.dtype, torch.float32])
    call.require("shared_gate", 1, hidden)
    call.require("shared_gate_bias", 1)
    return results


def chain(call: Operands) -> Tensor:
    count, width = len(call.values["weights"]), call.x.size(-1)
    if not 1 <= count <= _core.max_layers:
        call.refuse(f"got {count} weights, but takes 1 to {_core.max_layers}")
    for index in range(count):
        width, _ = call.require("weights", None, width, index=index)
    return call.result(width, "out")


def _experts(call: Operands, prefix: str, hidden: int, outputs: int | None) -> tuple[int, int]:
    """Returns the count of the experts, and of their outputs."""
    experts, outputs, intermediate = call.require(f"{prefix}down", None, outputs, None)
    rows = intermediate * (2 if call.values["gated"] else 1)
    call.require("gate_up", experts, rows, hidden)
    call.require("gate_up_bias", experts, rows)
    call.require(f"{prefix}down_bias", experts, outputs)
    return experts, outputs


def moe(call: Operands) -> Tensor:
    x, ids = call.x, call.values["expert_ids"]
    _, outputs = _experts(call, "", x.size(-1), None)
    call.require("expert_map", None, dtypes=[torch.int32])
    for name, dtypes in [
        ("expert_ids", [torch.int32, torch.int64]),
        ("expert_weights", [x.dtype, torch.float32]),
    ]:
        tokens = [math.prod(x.shape[:-1])] if call.values[name].dim() == 2 else x.shape[:-1]
        call.require(name, *tokens, ids.size(-1) if ids.dim() > 0 else None, dtypes=dtypes)
    if (scales := call.values["x_scales"]) is not None:
        tokens = [math.prod(x.shape[:-1])] if scales.dim() == 2 else x.shape[:-1]
        call.require("x_scales", *tokens, None, dtypes=[torch.float32])
    return call.result(outputs, "out")


def grouped_gemm(call: Operands) -> list[Tensor]:
    inputs, weights = call.values["inputs"], call.values["weights"]
    if len(inputs) != len(weights):
        raise ValueError(
            f"tilepipe.grouped_gemm: got {len(inputs)} inputs and {len(weights)} weights, but "
            "takes as many of each"
        )
    groups = [Operands("grouped_gemm", {"x": x, "weights": weights}) for x in inputs]
    return [
        group.result(group.require("weights", None, group.x.size(-1), index=index)[0])
        for index, group in enumerate(groups)
    ]
