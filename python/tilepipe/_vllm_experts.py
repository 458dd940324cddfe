"""Runs `moe` for the routed experts.

vLLM calls its experts from an opaque operator, so Python sees the true token count. The router,
the shared experts and the collectives lie outside the method that we wrap, and stay vLLM's.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tilepipe._agreement import Declined, Fates, reason_of, require_agreement
from tilepipe._experts import moe
from tilepipe._options import Options
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._vllm_limits import Limits, options_of_calls
from tilepipe._vllm_packed import is_taken
from tilepipe._vllm_weights import probe_size, weight_of

# Others reorder the weights, or have not been timed against. The CPU's are for tests.
_KERNELS = ("TritonExperts", "CPUUnquantizedExperts", "CPUExpertsFp8")
_WITHOUT_DISPATCH = "MoEPrepareAndFinalizeNoDPEPModular"
# Enough tokens to reach the experts of every rank.
_FEWEST_COMPARED = 64
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def require_plain(layer: Any, exchange: str = _WITHOUT_DISPATCH) -> None:
    if is_taken(layer):
        raise Declined("the experts have four bits")
    method = layer.quant_method
    kernel = method.moe_kernel
    if (name := type(kernel.fused_experts if kernel else method).__name__) not in _KERNELS:
        raise Declined(f"the kernel is {name}, and only --moe-backend triton is replaced")
    is_exchanged = layer.moe_config.dp_size > 1
    if type(kernel.prepare_finalize).__name__ != exchange or is_exchanged == (
        exchange == _WITHOUT_DISPATCH
    ):
        raise Declined("the ranks exchange tokens in a way that tilepipe does not replace")
    if layer.activation.value not in _ACTIVATIONS:
        raise Declined(f"the activation is {layer.activation.value}")
    config = method.moe_quant_config
    if (config.gemm1_clamp_limit, config.gemm1_alpha, config.gemm1_beta) != (None, None, None):
        raise Declined("the gate is clamped or scaled")
    if config.block_shape and layer.w2_weight.shape[-1] % 64:
        raise Declined("FP8 blocks need a width that is a multiple of 64")


def stacks_of(layer: Any) -> dict[str, Any]:
    """It looks every tensor up anew, since a reload may rebind them."""
    config = layer.quant_method.moe_quant_config
    stacks = {
        "gate_up": weight_of(layer.w13_weight, config.w1_scale),
        "down": weight_of(layer.w2_weight, config.w2_scale),
        "gate_up_bias": config.w1_bias,
        "down_bias": config.w2_bias,
    }
    return {name: each for name, each in stacks.items() if each is not None}


def settings_of(layer: Any) -> dict[str, Any]:
    return {
        "activation": layer.activation.value,
        "expert_map": layer.expert_map,
        "weights_on_input": layer.apply_router_weight_on_input,
    }


def run_experts(layer: Any, x: Tensor, weights: Tensor, ids: Tensor, options: Options) -> Tensor:
    """This rank's share."""
    keywords = stacks_of(layer) | settings_of(layer)
    return moe(x, expert_ids=ids, expert_weights=weights, **keywords, options=options)


def random_tokens(layer: Any, config: Any, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """x, and its experts' weights and ids. Each data-parallel rank gets others."""
    generator = torch.Generator().manual_seed(layer.moe_config.dp_rank)
    device = layer.w13_weight.device
    scores = torch.randn(tokens, layer.global_num_experts, generator=generator).softmax(-1)
    weights, ids = scores.topk(layer.moe_config.experts_per_token)
    x = torch.randn(tokens, layer.w13_weight.shape[-1], generator=generator)
    x *= probe_size(layer.quant_method.moe_quant_config.a1_scale)
    return x.to(device, config.model_config.dtype), weights.to(device), ids.to(device, torch.int32)


def is_quantized(layer: Any) -> bool:
    return isinstance(stacks_of(layer)["down"], QuantizedTensor)


def _compare(layer: Any, config: Any, tokens: int) -> None:
    x, weights, ids = random_tokens(layer, config, tokens)
    ours = run_experts(layer, x, weights, ids, options_of_calls())
    with set_forward_context(None, config, num_tokens=tokens):
        theirs = layer.forward_modular(x, weights, ids)
    require_agreement(ours, theirs, quantized=is_quantized(layer))


def _take(layer: Any, min_tokens: int) -> None:
    engine, options = layer.forward_modular, options_of_calls()

    def forward(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any, **more: Any) -> Any:
        # A trace would keep one side of this choice for every token count.
        if torch.compiler.is_compiling() or len(x) < min_tokens:
            return engine(x, topk_weights, topk_ids, *rest, **more)
        return run_experts(layer, x, topk_weights, topk_ids, options)

    layer.forward_modular = forward


def kind_of(layer: Any) -> Hashable:
    layouts = tuple((each.shape, each.stride(), each.dtype) for each in layer.parameters(False))
    method = layer.quant_method.method_name
    return method, layer.activation, layer.moe_config.experts_per_token, layouts


@torch.no_grad()
def take_experts(config: Any, model: nn.Module, limits: Limits) -> Fates:
    counts, objections = Fates(), dict[Hashable, str | None]()

    def objection(layer: Any, tokens: int) -> str | None:
        kind = None
        try:
            if config.scheduler_config.max_num_batched_tokens < tokens:
                raise Declined(f"no batch reaches {tokens} tokens")
            require_plain(layer)
            if (kind := kind_of(layer)) not in objections:
                # vLLM locks its workspace at the largest size that it has seen, and its largest
                # batches now come to us. This call sizes it for all those that stay.
                _compare(layer, config, max(tokens, _FEWEST_COMPARED))
                objections[kind] = None
        except Exception as error:  # The engine's kernels may raise anything.
            objections[kind] = reason_of(error)
        return objections[kind]

    for layer in model.modules():
        if not isinstance(layer, RoutedExperts) or is_taken(layer):
            continue
        is_fp8 = getattr(layer, "w13_weight", torch.empty(0)).itemsize == 1
        tokens = max(limits.experts_fp8_min_tokens if is_fp8 else limits.experts_min_tokens, 1)
        if reason := objection(layer, tokens):
            counts["expert layer", f"left to vLLM, as {reason}"] += 1
        else:
            _take(layer, tokens)
            counts["expert layer", f"`moe` from {tokens} token{'s' * (tokens > 1)}"] += 1
    return counts
