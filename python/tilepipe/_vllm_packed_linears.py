"""vLLM's linear layers of INT4, NVFP4 and MXFP4 weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel
from vllm.model_executor.layers.linear import LinearBase
from vllm.scalar_type import scalar_types

from tilepipe._agreement import Declined, require_agreement
from tilepipe._operations import chain
from tilepipe._options import Options
from tilepipe._packings import unpack
from tilepipe._vllm_limits import options_of_calls
from tilepipe._vllm_packed import Family, int4_recipe, note_taken, packed_weights, require_aligned


def _apply(options: Options, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
    product = chain(x, packed_weights(layer), options=options)
    return product if bias is None else product + bias


def _outputs_first(parameter: Any) -> Tensor:
    data: Tensor = parameter.data
    return (data.mT if parameter.output_dim else data).contiguous()


def _repack_int4(kernel: Any, layer: nn.Module) -> None:
    """Every format has come with its codes packed along the inputs, and zero points the outputs."""
    config = kernel.config
    if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
        raise Declined(f"the weights are {config.weight_type}")
    if config.act_type not in (torch.bfloat16, torch.float16):
        raise Declined(f"the activations are {config.act_type}")
    recipe = int4_recipe(config.group_size, config.partition_weight_shape[0])
    points = kernel.w_zp_name if config.zero_points else None
    kernel._transform_param(layer, kernel.w_q_name, lambda p: _outputs_first(p).view(torch.uint8))
    kernel._transform_param(layer, kernel.w_s_name, _outputs_first)
    if points:
        kernel._transform_param(
            layer, points, lambda p: unpack(_outputs_first(p).mT).mT.contiguous()
        )
    note_taken(layer, (recipe, kernel.w_q_name, kernel.w_s_name, points))


def _take(kernel: Any, layer: Any) -> None:
    if not isinstance(layer, LinearBase):
        raise Declined("it is no linear")
    if kernel.input_quant_key() is not None:
        raise Declined("its input may arrive quantised")
    require_aligned(layer.input_size_per_partition, layer.output_size_per_partition)
    if isinstance(kernel, MPLinearKernel):
        _repack_int4(kernel, layer)
    elif isinstance(kernel, NvFp4LinearKernel):
        note_taken(layer, ("nvfp4", "weight", "weight_scale", "weight_global_scale"))
    else:
        note_taken(layer, ("mxfp4", "weight", "weight_scale", None))
        kernel.fuse_input_hadamard = lambda _size: False
    kernel.apply_weights = functools.partial(_apply, options_of_calls())


def _compare(kernel: Any, layer: Any, their_kernel: Any, their_layer: Any) -> None:
    generator, device = torch.Generator().manual_seed(0), packed_weights(layer)[0].device
    # Few tokens and many take different kernels.
    for tokens in (3, 80):
        x = torch.randn(tokens, layer.input_size_per_partition, generator=generator)
        x = x.to(device, layer.params_dtype)
        ours = kernel.apply_weights(layer, x)
        require_agreement(ours, their_kernel.apply_weights(their_layer, x), quantized=False)


def _is_packed(kernel: Any) -> bool:
    return isinstance(kernel, MPLinearKernel | NvFp4LinearKernel | MxFp4LinearKernel)


LINEARS = Family((LinearKernel, MPLinearKernel), "packed linear", _is_packed, _take, _compare)
