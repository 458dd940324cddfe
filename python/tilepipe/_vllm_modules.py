"""Reads vLLM's linears, norms and blocks as the parts of a `layer`."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import Node
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

from tilepipe._agreement import Declined
from tilepipe._graph_calls import Call
from tilepipe._graph_rewrite import Read
from tilepipe._graph_spans import Part
from tilepipe._operations import Activation
from tilepipe._parts import Linear, Mlp, Moe, Norm
from tilepipe._quantized_tensor import QuantizedTensor, Weight
from tilepipe._vllm_limits import Limits
from tilepipe._vllm_packed import is_taken, packed_weights
from tilepipe._vllm_routed import router_of, shared_expert_of
from tilepipe._vllm_weights import probe_size, scales_of, weight_of

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


def is_block(module: nn.Module) -> bool:
    names = ("gate_up_proj", "down_proj")
    return all(isinstance(getattr(module, name, None), LinearBase) for name in names)


def is_wide(linear: Any) -> bool:
    return getattr(linear, "weight", None) is not None and linear.weight.itemsize == 2


def most_tokens(linear: Any, limits: Limits) -> int:
    return limits.dense_max_tokens if is_wide(linear) else limits.dense_fp8_max_tokens


def most_routed_tokens(block: Any, limits: Limits) -> int:
    weight = getattr(block.experts.routed_experts, "w13_weight", None)
    if weight is not None and weight.itemsize == 1:
        return limits.expert_layer_fp8_max_tokens
    return limits.expert_layer_max_tokens


def _activation_of(block: Any) -> Activation:
    function: Any = getattr(block, "act_fn", None)
    if type(function).__name__ == "ActAndMulQuant":  # The Transformers back end's wrapper.
        function = block.act_fn.act
    if type(function) is SiluAndMul:
        return "silu"
    if type(function) is GeluAndMul:
        return "gelu_tanh" if function.approximate == "tanh" else "gelu"
    raise Declined(f"the activation is {type(function).__name__}")


def _weight_of_linear(linear: Any, read: Read) -> Weight:
    if is_taken(linear):
        return packed_weights(linear, read)[0]
    data = read(getattr(linear, "weight", None))
    if data is None or data.ndim != 2:
        raise Declined(f"{type(linear.quant_method).__name__} has repacked the weights")
    # Most FP8 kernels hold a transposed view.
    return weight_of(data.t() if data.stride(0) == 1 else data, read(scales_of(linear)))


@dataclass(frozen=True)
class ModuleReader:
    """For a graph that serves a range of `tokens`."""

    config: Any
    limits: Limits
    tokens: Any
    expert_blocks: list[nn.Module]
    """Those whose weights are in the graph."""
    takes_sums: bool = False

    def part_of(self, call: Call, read: Read) -> Part | None:
        module: Any = call.module
        if isinstance(module, LinearBase):
            return self._linear(module, read)
        if isinstance(module, RMSNorm | GemmaRMSNorm):
            if getattr(module, "variance_size_override", None) or read(module.weight) is None:
                return None
            offset = float(isinstance(module, GemmaRMSNorm))
            return Norm(read(module.weight), module.variance_epsilon, offset)
        if module in self.expert_blocks:
            return self._experts(module, read)
        if not is_block(module):
            return None
        block = self._mlp(module, read)
        # A comparison can miss a clamp. With FP8, the block itself calls a fused quantiser.
        if not call.only_delegates and not isinstance(block.down, QuantizedTensor):
            raise Declined(f"{type(module).__name__} computes more than an MLP")
        return block

    def running(self, tokens: int) -> AbstractContextManager[None]:
        # vLLM compiles within a dummy step, whose rows are all padding.
        return set_forward_context(None, self.config, num_tokens=tokens)  # type: ignore[no-any-return]

    def is_collective(self, node: Node) -> bool:
        return any(name in str(node.target) for name in _COLLECTIVES)

    def probe_size(self, module: nn.Module) -> float:
        return probe_size(getattr(getattr(module, "gate_up_proj", module), "input_scale", None))

    def _linear(self, module: Any, read: Read) -> Linear:
        weight = _weight_of_linear(module, read)
        is_prefill = (
            is_wide(module) and 0 < self.limits.dense_prefill_min_tokens <= self.tokens.start
        )
        if self.tokens.end > most_tokens(module, self.limits) and not is_prefill:
            raise Declined("it would be slower")
        # Only one rank adds the bias of a sum over ranks, and the others do not read it.
        if self.takes_sums and isinstance(module, RowParallelLinear) and module.bias is not None:
            raise Declined("a sum over the ranks has a bias")
        return Linear(weight, read(module.bias))

    def _experts(self, block: Any, read: Read) -> Moe:
        if self.tokens.end > most_routed_tokens(block, self.limits):
            raise Declined("it would be slower")
        experts, shared = block.experts.routed_experts, shared_expert_of(block)
        gate = getattr(shared, "expert_gate", None)
        return Moe(
            weight_of(read(experts.w13_weight), read(scales_of(experts, "w13_weight"))),
            weight_of(read(experts.w2_weight), read(scales_of(experts, "w2_weight"))),
            activation=experts.activation.value,
            router=router_of(block, read),
            shared=shared and self._mlp(shared, read),
            shared_gate=gate and Linear(read(gate.weight), read(gate.bias)),
            gate_up_bias=read(getattr(experts, "w13_bias", None)),
            down_bias=read(getattr(experts, "w2_bias", None)),
            weights_on_input=experts.apply_router_weight_on_input,
        )

    def _mlp(self, block: Any, read: Read) -> Mlp:
        activation = _activation_of(block)
        first, second = self._linear(block.gate_up_proj, read), self._linear(block.down_proj, read)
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
