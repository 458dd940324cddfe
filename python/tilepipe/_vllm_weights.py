"""Views of vLLM's weights in tilepipe's terms. Nothing is copied, so reloads are seen."""

import torch
from torch import Tensor, nn

from tilepipe._agreement import Declined
from tilepipe._quantized_tensor import QuantizedTensor, Weight
from tilepipe._recipes import Recipe, scale_shape

_RECIPES: tuple[Recipe, ...] = ("fp8_tensor", "fp8_row", "fp8_block")


def scales_of(module: nn.Module, weight: str = "weight") -> Tensor | None:
    return getattr(module, f"{weight}_scale_inv", getattr(module, f"{weight}_scale", None))


def weight_of(data: Tensor, scales: Tensor | None) -> Weight:
    """`data` is [..., out, in]. It declines whatever a call would have to copy or widen."""
    if data.stride(-1) != 1 or any(size * data.itemsize % 16 for size in data.shape[-2:]):
        raise Declined("the weights' rows are not contiguous multiples of 16 bytes")
    if scales is None and data.dtype in (torch.bfloat16, torch.float16):
        return data
    if scales is None or data.dtype != torch.float8_e4m3fn:
        raise Declined(f"the weights are {data.dtype} in a format that it does not read")
    if scales.dtype == torch.float32 and scales.is_contiguous():
        for recipe in _RECIPES:
            shape = torch.Size(scale_shape(recipe, data.shape))
            if scales.shape == shape or (recipe != "fp8_block" and scales.numel() == shape.numel()):
                # The constructor would read the scales, which a trace cannot.
                return QuantizedTensor._unchecked(data, scales.view(shape), recipe)
    raise Declined("the FP8 scales have a layout that it does not read")


def probe_size(static_scale: Tensor | None) -> float:
    """A standard deviation of inputs that vLLM does not clip when it rounds them to FP8."""
    if static_scale is None:
        return 1.0
    return min(1.0, float(static_scale.min()) * torch.finfo(torch.float8_e4m3fn).max / 32)
