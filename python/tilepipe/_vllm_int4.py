"""Takes over vLLM's INT4 linear layers as they load: those of AWQ, GPTQ and compressed-tensors.

vLLM's kernels repack the codes in orders of their own. There is no room for two copies, so a layer
in our order is ours at every token count.
"""

import copy
import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.mixed_precision import MPLinearKernel
from vllm.model_executor.layers.linear import LinearBase
from vllm.scalar_type import scalar_types

from tilepipe._agreement import Declined, Fates, reason_of, require_agreement
from tilepipe._graph_rewrite import Read
from tilepipe._operations import chain
from tilepipe._options import Options
from tilepipe._packings import unpack
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import INT4, Recipe
from tilepipe._vllm_limits import options_of_calls

# On a layer: its recipe, and the names of its codes, scales and any zero points.
_TAKEN = "_tilepipe_int4"


def has_int4(layer: nn.Module) -> bool:
    return hasattr(layer, _TAKEN)


def int4_of(layer: nn.Module, read: Read = lambda tensor: tensor) -> QuantizedTensor:
    recipe, *names = getattr(layer, _TAKEN)
    data, scales, zero_points = (name and read(getattr(layer, name)) for name in names)
    return QuantizedTensor._unchecked(data, scales, recipe, zero_points)


def _apply(options: Options, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
    product = chain(x, [int4_of(layer)], options=options)
    return product if bias is None else product + bias


def _recipe_of(config: Any) -> Recipe:
    inputs, outputs = config.partition_weight_shape
    if config.weight_type != (scalar_types.uint4 if config.zero_points else scalar_types.uint4b8):
        raise Declined(f"the weights are {config.weight_type}")
    if config.act_type not in (torch.bfloat16, torch.float16):
        raise Declined(f"the activations are {config.act_type}")
    size = config.group_size if 0 < config.group_size < inputs else None
    if size not in INT4:
        raise Declined(f"the groups have {size} columns")
    if inputs % 32 or outputs % 8:
        raise Declined("the weights' rows are not multiples of 16 bytes")
    recipe: Recipe = INT4[size]
    return recipe


def _outputs_first(parameter: Any) -> Tensor:
    data: Tensor = parameter.data
    return (data.mT if parameter.output_dim else data).contiguous()


def _repack(kernel: Any, layer: nn.Module) -> None:
    """Every format has come with its codes packed along the inputs, and zero points the outputs."""
    recipe, points = _recipe_of(kernel.config), kernel.config.zero_points and kernel.w_zp_name
    kernel._transform_param(layer, kernel.w_q_name, lambda p: _outputs_first(p).view(torch.uint8))
    kernel._transform_param(layer, kernel.w_s_name, _outputs_first)
    if points:
        kernel._transform_param(
            layer, points, lambda p: unpack(_outputs_first(p).mT).mT.contiguous()
        )
    setattr(layer, _TAKEN, (recipe, kernel.w_q_name, kernel.w_s_name, points or None))


def _twin_of(layer: nn.Module) -> nn.Module:
    def cloned(parameter: Any) -> Any:
        twin = Tensor._make_subclass(type(parameter), parameter.data.clone(), False)
        vars(twin).update(vars(parameter))
        return twin

    twin = copy.copy(layer)
    twin._parameters = {n: p if p is None else cloned(p) for n, p in layer._parameters.items()}
    twin._buffers = dict(layer._buffers)
    return twin


@torch.no_grad()
def _compare(kernel: Any, layer: nn.Module) -> None:
    """Each side repacks a copy."""
    engine, ours, theirs = copy.copy(kernel), _twin_of(layer), _twin_of(layer)
    _repack(kernel, ours)
    type(engine).process_weights_after_loading(engine, theirs)
    generator, config = torch.Generator().manual_seed(0), kernel.config
    # Few tokens and many take different kernels.
    for tokens in (3, 80):
        x = torch.randn(tokens, config.partition_weight_shape[0], generator=generator)
        x = x.to(getattr(layer, kernel.w_q_name).device, config.act_type)
        expected = type(engine).apply_weights(engine, theirs, x)
        require_agreement(_apply(options_of_calls(), ours, x), expected, quantized=False)


@contextmanager
def taking_int4(fates: Fates) -> Iterator[None]:
    """Around the loading of a model. A reload then repacks the same layers in the same way."""
    objections: dict[Hashable, str | None] = {}
    initialize = MPLinearKernel.__init__

    def objection(kernel: Any, layer: nn.Module) -> str | None:
        kind = type(kernel).__name__, repr(kernel.config), kernel.w_q_name
        if kind not in objections:
            try:
                _recipe_of(kernel.config)
                _compare(kernel, layer)
                objections[kind] = None
            except Exception as error:  # The engine's kernels may raise anything.
                objections[kind] = reason_of(error)
        return objections[kind]

    def process(kernel: Any, layer: nn.Module) -> None:
        reason = objection(kernel, layer) if isinstance(layer, LinearBase) else "it is no linear"
        if reason is None:
            _repack(kernel, layer)
            kernel.apply_weights = functools.partial(_apply, options_of_calls())
        else:
            type(kernel).process_weights_after_loading(kernel, layer)
        fates["packed layer", f"left to vLLM, as {reason}" if reason else "taken"] += 1

    def initialize_and_watch(kernel: Any, *arguments: Any, **keywords: Any) -> None:
        initialize(kernel, *arguments, **keywords)
        kernel.process_weights_after_loading = functools.partial(process, kernel)

    with patch.object(MPLinearKernel, "__init__", initialize_and_watch):
        yield
