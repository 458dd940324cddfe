"""Reads vLLM's linears, norms and MLP blocks as the parts of a `layer`."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Node
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase

from tilepipe._agreement import Declined
from tilepipe._graph_calls import Call
from tilepipe._graph_rewrite import Read
from tilepipe._graph_spans import Part
from tilepipe._operations import Activation
from tilepipe._parts import Linear, Mlp, Norm
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._vllm_limits import Limits
from tilepipe._vllm_weights import probe_size, weight_of

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def is_block(module: nn.Module) -> bool:
    names = ("gate_up_proj", "down_proj")
    return all(isinstance(getattr(module, name, None), LinearBase) for name in names)


def most_tokens(linear: Any, limits: Limits) -> int:
    is_wide = getattr(linear, "weight", None) is not None and linear.weight.itemsize == 2
    return limits.dense_max_tokens if is_wide else limits.dense_fp8_max_tokens


def _activation_of(block: Any) -> Activation:
    function: Any = getattr(block, "act_fn", None)
    if type(function).__name__ == "ActAndMulQuant":  # The Transformers back end's wrapper.
        function = block.act_fn.act
    if type(function) is SiluAndMul:
        return "silu"
    if type(function) is GeluAndMul:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    raise Declined(f"the activation is {type(function).__name__}")


@dataclass(frozen=True)
class ModuleReader:
    """For a graph that serves up to `tokens`."""

    limits: Limits
    tokens: int

    def part_of(self, call: Call, read: Read) -> Part | None:
        module: Any = call.module
        if isinstance(module, LinearBase):
            return self._linear(module, read)
        if isinstance(module, RMSNorm | GemmaRMSNorm):
            if getattr(module, "variance_size_override", None) or read(module.weight) is None:
                return None
            offset = float(isinstance(module, GemmaRMSNorm))
            return Norm(read(module.weight), module.variance_epsilon, offset)
        return self._block(call, read) if is_block(module) else None

    def is_collective(self, node: Node) -> bool:
        return any(name in str(node.target) for name in _COLLECTIVES)

    def probe_size(self, module: nn.Module) -> float:
        return probe_size(getattr(getattr(module, "gate_up_proj", module), "input_scale", None))

    def _linear(self, module: Any, read: Read) -> Linear:
        data = read(getattr(module, "weight", None))
        if data is None or data.ndim != 2:
            raise Declined(f"{type(module.quant_method).__name__} has repacked the weights")
        scales = read(getattr(module, "weight_scale_inv", None))
        if scales is None:
            scales = read(getattr(module, "weight_scale", None))
        # Most FP8 kernels hold a transposed view.
        weight = weight_of(data.t() if data.stride(0) == 1 else data, scales)
        if self.tokens > most_tokens(module, self.limits):
            raise Declined("it would be slower")
        # Only one rank adds the bias of a sum over ranks, and the others do not read it.
        return Linear(weight, read(module.bias))

    def _block(self, call: Call, read: Read) -> Mlp:
        block: Any = call.module
        activation = _activation_of(block)
        first, second = self._linear(block.gate_up_proj, read), self._linear(block.down_proj, read)
        # A comparison can miss a clamp. With FP8, the block itself calls a fused quantiser.
        if not call.only_delegates and not isinstance(second.weight, QuantizedTensor):
            raise Declined(f"{type(block).__name__} computes more than an MLP")
        try:
            gate, up = first.weight.chunk(2, -2)
        except ValueError:
            raise Declined("gate and up meet within a block of FP8 scales") from None
        gate_bias, up_bias = (None, None) if first.bias is None else first.bias.chunk(2)
        return Mlp(
            up,
            second.weight,
            activation=activation,
            gate=gate,
            up_bias=up_bias,
            gate_bias=gate_bias,
            down_bias=second.bias,
        )
