"""Reads the routing of vLLM's blocks of experts, so that `layer` can run a whole block."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from tilepipe._agreement import Declined
from tilepipe._graph_rewrite import Read
from tilepipe._parts import Router
from tilepipe._vllm_experts import require_plain

_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
_ROUTER_EXTRAS = ("custom_routing_function", "_hash_indices_table", "bias_vl", "eplb_state")


def is_expert_block(module: nn.Module) -> bool:
    return isinstance(getattr(module, "experts", None), moe_runner.MoERunner)


def shared_expert_of(block: Any) -> Any:
    wrapper = block.experts.shared_experts
    return wrapper and wrapper._layer


def _gate_of(block: Any) -> Any:
    return block.experts.gate or getattr(block, "gate", None)


def require_routable(config: Any, block: Any) -> None:
    """A comparison sees few tokens and no side effect, so only what is known in full passes."""
    runner, gate, shared = block.experts, _gate_of(block), shared_expert_of(block)
    router, layout = runner.router, runner.moe_config
    require_plain(runner.routed_experts)
    if layout.tp_size > 1 or layout.ep_size > 1 or layout.pcp_size > 1:
        raise Declined("the ranks add up its result")
    if config.aux_output_config.enable_return_routed_experts:
        raise Declined("the chosen experts are returned")
    if config.compilation_config.fast_moe_cold_start and not moe_runner._USE_LAYERNAME:
        raise Declined("with fast_moe_cold_start, vLLM finds a block by counting calls")
    known = runner, gate, shared, getattr(shared, "expert_gate", None)
    if (
        (type(runner), type(runner.routed_experts)) != (moe_runner.MoERunner, RoutedExperts)
        or any(child not in known for child in block.children())
        or runner.routed_input_transform
        or runner.routed_output_transform
    ):
        raise Declined(f"{type(block).__name__} computes more than routed and shared experts")
    if (
        type(router).__name__ not in _ROUTERS
        or router.scoring_func not in ("softmax", "sigmoid")
        or any(getattr(router, name, None) is not None for name in _ROUTER_EXTRAS)
        or getattr(router, "num_fused_shared_experts", 0) > 0
    ):
        raise Declined(f"its {type(router).__name__} follows other rules")
    if getattr(getattr(gate, "weight", None), "dtype", None) != config.model_config.dtype:
        raise Declined("the router's weight is not of the model's type")


def expose_weights(block: Any) -> None:
    """Makes the block's weights inputs of the traced graph. vLLM's operator gets only a name."""
    runner, operator = block.experts, block.experts._forward_entry

    def entry(*arguments: Any) -> Any:
        for weight in block.parameters():
            weight.detach()  # Inductor drops this node.
        return operator(*arguments)

    runner._forward_entry = entry


def router_of(block: Any, read: Read) -> Router:
    router, gate = block.experts.router, _gate_of(block)
    given = getattr(router, "e_score_correction_bias", None)
    if (choice_bias := read(given)) is None and given is not None:
        raise Declined("the router's bias is no parameter of the block")
    return Router(
        read(gate.weight),
        router.top_k,
        scoring=router.scoring_func,
        renormalize=router.renormalize,
        bias=read(gate.bias),
        choice_bias=choice_bias,
        groups=getattr(router, "num_expert_group", None) or 1,
        top_groups=getattr(router, "topk_group", None) or 1,
        scale=getattr(router, "routed_scaling_factor", 1.0) * block.experts.routed_scaling_factor,
    )
