"""vLLM's routed experts of INT4, NVFP4 and MXFP4 weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import replace_parameter

from tilepipe._agreement import Declined, require_agreement
from tilepipe._experts import moe
from tilepipe._options import Options
from tilepipe._packings import awq_codes, pack, unpack
from tilepipe._recipes import Recipe
from tilepipe._schema import Values
from tilepipe._vllm_limits import options_of_calls
from tilepipe._vllm_packed import Family, int4_recipe, note_taken, packed_weights, require_aligned

_GATINGS: dict[str, Values] = {
    **{name: {"activation": name} for name in ("silu", "gelu", "gelu_tanh")},
    "swigluoai": {
        "activation": "silu",
        "interleaved": True,
        "limit": 7.0,
        "alpha": 1.702,
        "up_offset": 1.0,
    },
}


class _Repacked(NamedTuple):
    """`tensors` has the codes, the scales and any secondary, by the suffixes of their names."""

    recipe: Recipe
    tensors: dict[str, Tensor]


Get = Callable[[str], Tensor]


def _mxfp4(_method: Any, get: Get) -> _Repacked:
    return _Repacked("mxfp4", {name: get(name) for name in ("weight", "weight_scale")})


def _nvfp4(codes: str, factors: str, are_divisors: bool, _method: Any, get: Get) -> _Repacked:
    given = get(factors).view(len(get(codes)), -1)
    if not given.eq(given[:, :1]).all():
        raise Declined("gate and up have different global scales")
    first = given[:, 0].pow(-1 if are_divisors else 1).contiguous()
    tensors = {codes: get(codes), "weight_scale": get("weight_scale"), factors: first}
    return _Repacked("nvfp4", tensors)


def _int4(bits: int, group_size: int, tensors: dict[str, Tensor]) -> _Repacked:
    if bits != 4:
        raise Declined(f"the weights have {bits} bits")
    return _Repacked(int4_recipe(group_size, 2 * next(iter(tensors.values())).size(-1)), tensors)


def _compressed_int4(method: Any, get: Get) -> _Repacked:
    if method.input_quant is not None or method.weight_quant.actorder in ("group", "dynamic"):
        raise Declined("its inputs are quantised or reordered")
    tensors = {"weight_packed": get("weight_packed").view(torch.uint8)}
    tensors["weight_scale"] = get("weight_scale")
    if not method.symmetric:
        tensors["weight_zero_point"] = unpack(get("weight_zero_point").mT).mT
    return _int4(method.num_bits, method.group_size, tensors)


def _gptq(method: Any, get: Get) -> _Repacked:
    config = method.quant_config
    if not config.is_sym or config.desc_act:
        raise Declined("it has zero points or activation order")
    codes = get("qweight").mT.contiguous().view(torch.uint8)
    tensors = {"qweight": codes, "scales": get("scales").mT}
    return _int4(config.weight_bits, config.group_size, tensors)


def _awq(method: Any, get: Get) -> _Repacked:
    # Expert by expert, as the codes take a byte each on the way.
    codes = torch.stack([pack(awq_codes(each).mT) for each in get("qweight")])
    tensors = {"qweight": codes, "scales": get("scales").mT, "qzeros": awq_codes(get("qzeros")).mT}
    return _int4(method.quant_config.weight_bits, method.quant_config.group_size, tensors)


# By the name of vLLM's class. A subclass may hold other tensors.
_FORMATS: dict[str, Callable[[Any, Get], _Repacked]] = {
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "CompressedTensorsW4A4Nvfp4MoEMethod": functools.partial(
        _nvfp4, "weight_packed", "weight_global_scale", True
    ),
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "ModelOptNvFp4FusedMoE": functools.partial(_nvfp4, "weight", "weight_scale_2", False),
}


def _gating_of(layer: Any) -> Values:
    if (gating := _GATINGS.get(layer.activation.value)) is None:
        raise Declined(f"the activation is {layer.activation.value}")
    given = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    known = map(gating.get, ("limit", "alpha", "up_offset"))
    if any(each not in (None, ours) for each, ours in zip(given, known, strict=True)):
        raise Declined("the gate is clamped or scaled")
    return gating


def _apply(
    options: Options, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: Any
) -> Tensor:
    gate_up, down = packed_weights(layer)
    has_bias = layer.moe_config.has_bias
    return moe(
        x,
        gate_up,
        down,
        topk_ids,
        topk_weights,
        gate_up_bias=layer.w13_bias if has_bias else None,
        down_bias=layer.w2_bias if has_bias else None,
        options=options,
        expert_map=layer.expert_map,
        weights_on_input=layer.apply_router_weight_on_input,
        **_gating_of(layer),
    )


def _take(method: Any, layer: Any) -> None:
    layout, ranks = layer.moe_config, layer.moe_config.moe_parallel_config
    if ranks.dp_size > 1 or ranks.pcp_size > 1 or ranks.enable_eplb or layout.is_sequence_parallel:
        raise Declined("the ranks exchange tokens or experts")
    _gating_of(layer)
    require_aligned(layout.intermediate_size_per_partition, layout.hidden_dim)
    require_aligned(layout.hidden_dim, layout.intermediate_size_per_partition)

    def repacked(prefix: str) -> _Repacked:
        repack = _FORMATS[type(method).__name__]
        recipe, tensors = repack(method, lambda name: getattr(layer, f"{prefix}_{name}").data)
        return _Repacked(recipe, {f"{prefix}_{name}": each for name, each in tensors.items()})

    weights = []
    for recipe, tensors in [repacked("w13"), repacked("w2")]:
        for name, tensor in tensors.items():
            replace_parameter(layer, name, tensor.contiguous())
        codes, scales, *secondary = tensors
        weights.append((recipe, codes, scales, secondary[0] if secondary else None))
    note_taken(layer, *weights)
    # With no kernel, vLLM runs the router and the shared experts itself.
    vars(method).pop("experts_cls", None)
    method.get_fused_moe_quant_config = lambda _layer: None
    method.apply = functools.partial(_apply, options_of_calls())


def _compare(_method: Any, layer: Any, their_method: Any, their_layer: Any) -> None:
    generator, device = torch.Generator().manual_seed(0), packed_weights(layer)[0].device
    layout, tokens = layer.moe_config, 64  # Enough to reach the experts of every rank.
    x, logits = (
        torch.randn(tokens, width, generator=generator).to(device, layout.in_dtype)
        for width in (layout.hidden_dim, layer.global_num_experts)
    )
    x[:, layout.hidden_dim_unpadded :] = 0
    weights, ids = logits.float().softmax(-1).topk(layout.experts_per_token)
    if layer.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    ours = layer.forward_modular(x, weights, ids.int())
    with set_forward_context(None, get_current_vllm_config(), num_tokens=tokens):
        if their_method.is_monolithic:
            theirs = their_layer.forward_monolithic(x, logits)
        else:
            theirs = their_layer.forward_modular(x, weights, ids.int())
    width = layout.hidden_dim_unpadded
    require_agreement(
        ours[:, :width], theirs[:, :width], quantized=False, routed=their_method.is_monolithic
    )


def _is_packed(method: Any) -> bool:
    return type(method).__name__ in _FORMATS


EXPERTS = Family((FusedMoEMethodBase,), "packed expert layer", _is_packed, _take, _compare)
