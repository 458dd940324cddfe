"""Stand-ins for vLLM's 4-bit kernels, which read the weights with vLLM's own functions.

As on Hopper, activations stay in 16 bits.
"""

import torch
from torch.nn import functional
from vllm._cpu_ops import CPUQuantAlgo
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, nvfp4_emulation_moe
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
from vllm.platforms import PlatformEnum
from vllm.scalar_type import scalar_types

from cpu_kernels import sum_of_experts


def _int4_linear(kernel, layer, x, bias=None):
    def outputs_first(parameter, is_packed=True):
        values, kind = parameter.data, kernel.config.weight_type
        if is_packed:
            values = quant_utils.unpack_quantized_values_into_int32(
                values, kind, parameter.packed_dim
            )
        return (values.T if parameter.output_dim else values).float()

    codes, scales, points = kernel._get_weight_params(layer)
    scales = outputs_first(scales, False)[..., None]
    points = outputs_first(points)[..., None] if kernel.config.zero_points else 8
    weight = (outputs_first(codes).unflatten(1, (scales.shape[1], -1)) - points) * scales
    return functional.linear(x, weight.flatten(1).to(x.dtype), bias)


def _nvfp4_linear(_kernel, layer, x, bias=None):
    parts = layer.weight, layer.weight_scale, layer.weight_global_scale
    return functional.linear(x, dequantize_to_dtype(*parts, x.dtype, swizzle=False), bias)


def _mxfp4_linear(_kernel, layer, x, bias=None):
    weight = dequantize_mxfp4_e8m0(layer.weight, layer.weight_scale, x.dtype)
    return functional.linear(x, weight, bias)


def _widen_int4_experts(first, second, *scales, quant_algo, w13_zeros, w2_zeros):
    """All come with the inputs first. AWQ packs along the outputs, in an order of its own."""
    is_awq = quant_algo == CPUQuantAlgo.AWQ

    def unpacked(words, axis):
        codes = quant_utils.unpack_quantized_values_into_int32(words, scalar_types.uint4, axis)
        order = [0, 4, 1, 5, 2, 6, 3, 7] if is_awq else range(8)
        return codes.unflatten(-1, (-1, 8))[..., order].flatten(-2)

    def values(words, scales, zeros):
        codes = unpacked(words, 1 + is_awq).unflatten(1, (scales.shape[1], -1))
        zeros = 8 if zeros is None else unpacked(zeros, 2)[:, :, None] + (not is_awq)
        return ((codes - zeros) * scales[:, :, None]).flatten(1, 2).mT.contiguous()

    weights = map(values, (first, second), scales, (w13_zeros, w2_zeros))
    return *weights, *scales, *scales


def _int4_experts(_kernel, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    output.copy_(sum_of_experts(hidden_states, w1, w2, topk_weights, topk_ids))


def _nvfp4_experts(kernel, w1, w2, **call):
    config = kernel.quant_config
    stacks = (
        (w1, kernel.w1_scale_val, config.g1_alphas),
        (w2, kernel.w2_scale_val, config.g2_alphas),
    )
    w1, w2 = (dequantize_to_dtype(*each, torch.float32, swizzle=False) for each in stacks)
    _int4_experts(kernel, w1=w1, w2=w2, **call)


def _gpt_oss_experts(kernel, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    config = kernel.quant_config
    w1 = dequantize_mxfp4_e8m0(w1, kernel.w1_scale, torch.float32)
    w2 = dequantize_mxfp4_e8m0(w2, kernel.w2_scale, torch.float32)
    both = hidden_states.float() @ w1.mT + config.w1_bias[:, None]
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    results = (gate * (1.702 * gate).sigmoid() * (up + 1)) @ w2.mT + config.w2_bias[:, None]
    shares = (topk_weights * (topk_ids == torch.arange(len(w1))[:, None, None])).sum(-1)
    output.copy_((shares[..., None] * results).sum(0))


def supply():
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]
    linear.CPUMxFp4LinearKernel.is_supported = classmethod(lambda *_: (True, None))
    for kernel, apply in {
        linear.CPUWNA16LinearKernel: _int4_linear,
        linear.EmulationNvFp4LinearKernel: _nvfp4_linear,
        linear.CPUMxFp4LinearKernel: _mxfp4_linear,
    }.items():
        kernel.process_weights_after_loading, kernel.apply_weights = lambda *_: None, apply

    cpu_moe.prepare_int4_moe_layer_for_cpu = _widen_int4_experts
    cpu_moe.CPUExpertsInt4._supports_quant_scheme = staticmethod(lambda *_: True)
    cpu_moe.prepare_mxfp4_moe_layer_for_cpu = lambda *weights: weights
    emulation = nvfp4_emulation_moe.Nvfp4QuantizationEmulationTritonExperts
    emulation.is_supported_config = staticmethod(lambda *_: (True, None))
    for kernel, apply in {
        cpu_moe.CPUExpertsInt4: _int4_experts,
        emulation: _nvfp4_experts,
        cpu_moe.CPUExpertsMxfp4: _gpt_oss_experts,
    }.items():
        kernel._supports_current_device, kernel.apply = staticmethod(lambda: True), apply
