"""Turns weights into FP8."""

from collections.abc import Sequence

from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import require_name
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import (
    FORMATS,
    RECIPES,
    WIDE_DTYPES,
    Format,
    Recipe,
    require_weight,
    scale_shape,
)
from tilepipe._torch_private import refuse_recording


def quantize(weight: Tensor, recipe: Recipe, *, format: Format = "e4m3") -> QuantizedTensor:
    """Rounds a weight to FP8, with a scale for each block that brings it into the format's range.

    On a GPU the call is queued on the current stream, and can be captured in a graph. The result
    has no gradient.

    Args:
        weight: [out, in] or [experts, out, in]; BF16, FP16 or FP32, with any strides.
        recipe: The values of a matrix that share a scale: all ("fp8_tensor"), a row ("fp8_row"),
            128 x 128 ("fp8_block"), or 32 of a row, with a power of two as the scale ("mxfp8").
        format: "e4m3", or "e5m2" for more range and less precision.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    _require_arguments("quantize", weight, recipe, format)
    out = _allocate(weight, weight.shape, recipe, format)
    _core.quantize(weight, out)
    return out


def quantize_with_transpose(
    weight: Tensor, recipe: Recipe, *, format: Format = "e4m3"
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """Returns what `quantize` makes of `weight` and of `weight.mT`, from one pass over it.

    The recipe must be "mxfp8". Its blocks run along a row, so the transpose needs other blocks.
    """
    _require_arguments("quantize_with_transpose", weight, recipe, format)
    with_transpose = [name for name, traits in RECIPES.items() if traits["has_transpose"]]
    require_name("quantize_with_transpose", "recipe", recipe, with_transpose)
    out = _allocate(weight, weight.shape, recipe, format)
    transposed = _allocate(weight, weight.mT.shape, recipe, format)
    _core.quantize(weight, out, transposed)
    return out, transposed


def _require_arguments(operation: str, weight: Tensor, recipe: Recipe, format: Format) -> None:
    refuse_recording(operation)
    require_weight(operation, "weight", weight, WIDE_DTYPES)
    require_name(operation, "recipe", recipe, RECIPES)
    require_name(operation, "format", format, FORMATS)


def _allocate(
    like: Tensor, shape: Sequence[int], recipe: Recipe, format: Format
) -> QuantizedTensor:
    data = like.new_empty(shape, dtype=FORMATS[format])
    scales = like.new_empty(scale_shape(recipe, shape), dtype=RECIPES[recipe]["scale_dtype"])
    return QuantizedTensor._unchecked(data, scales, recipe)
