"""How other libraries' linear layers pack 4-bit weights. An unknown variant is a ValueError."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilepipe._patch_proof import path_of
from tilepipe._patch_wrappers import scheme_of
from tilepipe._recipes import INT4, Recipe

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    """As a buffer, it then follows `.to()` but is never cast."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def unpack(packed: Tensor) -> Tensor:
    """A byte for each code of a row, from its lowest bits up."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def pack(codes: Tensor) -> Tensor:
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def _shuffle(codes: Tensor, first: int) -> Tensor:
    """An AWQ word holds its four even outputs, then the odd ones. 4 makes that so, 2 undoes it."""
    return torch.unflatten(codes, -1, (-1, first, 8 // first)).mT.flatten(-3)


def awq_codes(packed: Tensor) -> Tensor:
    """A byte for each code of a row, in the order of the outputs."""
    return _shuffle(unpack(packed), 2)


class Scaling(NamedTuple):
    """`groups` has each column's group, if the layer lists them."""

    recipe: Recipe
    secondary: Tensor | None = None
    groups: Tensor | None = None


def _int4_recipe(bits: int, group_size: int | None, columns: int) -> Recipe:
    if bits != 4:
        raise ValueError(f"its weights are packed in {bits} bits; use a 4-bit or FP8 checkpoint")
    size = None if group_size is None or not 0 < group_size < columns else group_size
    if size not in INT4:
        raise ValueError(f"its INT4 groups have {size} columns; use 32, 64, 128 or a row")
    recipe: Recipe = INT4[size]
    return recipe


def _compressed_scaling(layer: Any) -> Scaling:
    scheme = scheme_of(layer).weights
    kind = (scheme.type, scheme.num_bits, scheme.strategy, scheme.group_size, scheme.symmetric)
    if kind == ("float", 4, "tensor_group", 16, True):
        return Scaling("nvfp4", 1 / layer.weight_global_scale.float().view(1, 1))
    if kind == ("float", 4, "group", 32, True):
        return Scaling("mxfp4")
    if scheme.type != "int" or scheme.strategy not in ("group", "channel"):
        raise ValueError(
            f"its weights are packed as {scheme.num_bits}-bit {scheme.type} with the strategy "
            f"{scheme.strategy}; use INT4 by group or channel, NVFP4 or MXFP4"
        )
    recipe = _int4_recipe(scheme.num_bits, scheme.group_size, layer.in_features)
    zero_points = None
    if not scheme.symmetric:
        zero_points = unpack(layer.weight_zero_point.mT).mT[: layer.out_features]
    return Scaling(recipe, zero_points, getattr(layer, "weight_g_idx", None))


def _gptqmodel_recipe(layer: Any) -> Recipe:
    if layer.adapter is not None:
        raise ValueError("its 4-bit layers have an adapter; load the model without it")
    if getattr(layer, "online_full_had", False) or getattr(layer, "online_partial_had", False):
        raise ValueError("its 4-bit layers rotate their input; use a checkpoint without rotations")
    if layer.qweight.dtype is not torch.int32:
        raise ValueError(f"its weights are packed in {layer.qweight.dtype}; pack them in int32")
    return _int4_recipe(layer.bits, layer.group_size, layer.in_features)


def _gptq_scaling(layer: Any) -> Scaling:
    # Loading has added the one that the first format's zero points lack.
    return Scaling(_gptqmodel_recipe(layer), unpack(layer.qzeros).mT, layer.g_idx)


def _awq_scaling(layer: Any) -> Scaling:
    return Scaling(_gptqmodel_recipe(layer), awq_codes(layer.qzeros).mT)


class Packing(NamedTuple):
    """`codes` and `scales` name the layer's tensors. `to_data` gives a QuantizedTensor's bytes."""

    codes: str
    scales: str
    has_inputs_first: bool
    scaling: Callable[[Any], Scaling]
    to_data: Callable[[Tensor], Tensor]
    from_data: Callable[[Tensor], Tensor]


_COMPRESSED = Packing(
    "weight_packed",
    "weight_scale",
    False,
    _compressed_scaling,
    lambda codes: codes.contiguous().view(torch.uint8),
    lambda data: data,
)
# The classes that dequantise on each call. gptqmodel's others have fused kernels and own layouts.
GPTQMODEL_LAYERS = {
    "gptqmodel.nn_modules.qlinear.torch.TorchLinear": Packing(
        "qweight",
        "scales",
        True,
        _gptq_scaling,
        lambda codes: codes.mT.contiguous().view(torch.uint8),
        lambda data: data.view(torch.int32).mT.contiguous(),
    ),
    "gptqmodel.nn_modules.qlinear.torch_awq.AwqTorchLinear": Packing(
        "qweight",
        "scales",
        True,
        _awq_scaling,
        lambda codes: pack(awq_codes(codes).mT),
        lambda data: pack(_shuffle(unpack(data).mT, 4)),
    ),
}


def packing_of(layer: nn.Module) -> Packing | None:
    if _COMPRESSED.codes in layer._parameters:
        return _COMPRESSED
    return GPTQMODEL_LAYERS.get(path_of(type(layer)))
