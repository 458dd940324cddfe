"""Turns weights into FP8 or 4 bits."""

from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import refuse_type, require_name
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import (
    FORMATS,
    INT4,
    RECIPES,
    WIDE_DTYPES,
    Format,
    Recipe,
    require_weight,
    scale_shape,
)
from tilepipe._torch_private import refuse_recording


def quantize(
    weight: Tensor,
    recipe: Recipe,
    *,
    format: Format = "e4m3",
    group_size: int | None = None,
    zero_points: bool = False,
) -> QuantizedTensor:
    """Rounds a weight to FP8 or 4 bits, with a scale for each block that brings it into range.

    On a GPU the call is queued on the current stream, and can be captured in a graph. The result
    has no gradient.

    Args:
        weight: [out, in] or [experts, out, in]; BF16, FP16 or FP32, with any strides. For 4 bits,
            `in` must be even.
        recipe: The values of a matrix that share a scale: all ("fp8_tensor"), a row ("fp8_row"),
            128 x 128 ("fp8_block"), or 32 of a row, with a power of two as the scale ("mxfp8").
            Or 4 bits: "int4", "mxfp4" or "nvfp4".
        format: For FP8: "e4m3", or "e5m2" for more range and less precision.
        group_size: For "int4": 32, 64, 128 (the default), or -1 for a row.
        zero_points: For "int4": whether each group gets an offset beside its scale.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    _require_arguments("quantize", weight, recipe, format)
    if not isinstance(zero_points, bool):
        refuse_type("quantize", "zero_points", zero_points, "a bool")
    if zero_points and not RECIPES[recipe]["has_zero_points"]:
        raise ValueError(f"tilepipe.quantize: zero_points is True, but {recipe} has none")
    if group_size is not None:
        recipe = _with_group_size(recipe, group_size, weight.size(-1))
    out = _allocate(weight, weight.shape, recipe, format, zero_points)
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
    if RECIPES[recipe]["bits"] == 8:
        return
    if format != "e4m3":
        raise ValueError(f"tilepipe.{operation}: format is {format!r}, but {recipe} is not FP8")
    if weight.size(-1) % 2 != 0:
        raise ValueError(
            f"tilepipe.{operation}: weight is {list(weight.shape)}, but {recipe} needs an even "
            "number of columns, since a byte holds two"
        )


def _with_group_size(recipe: Recipe, group_size: int, columns: int) -> Recipe:
    if not isinstance(group_size, Integral) or isinstance(group_size, bool):
        refuse_type("quantize", "group_size", group_size, "an int")
    choices: dict[int | None, Recipe] = (
        INT4 if recipe == "int4" else {RECIPES[recipe]["block"][1]: recipe}
    )
    if group_size in choices:
        return choices[group_size]
    if None in choices and group_size in (-1, columns):
        return choices[None]
    known = ", ".join(str(each or "-1 for a row") for each in choices)
    raise ValueError(f"tilepipe.quantize: group_size is {group_size}, but {recipe} takes: {known}")


def _allocate(
    like: Tensor, shape: Sequence[int], recipe: Recipe, format: Format, zero_points: bool = False
) -> QuantizedTensor:
    traits, grid = RECIPES[recipe], scale_shape(recipe, shape)
    if traits["bits"] == 8:
        data = like.new_empty(shape, dtype=FORMATS[format])
    else:
        data = like.new_empty([*shape[:-1], shape[-1] // 2], dtype=torch.uint8)
    dtype = like.dtype if traits["has_zero_points"] else traits["scale_dtype"]
    secondary = like.new_empty(grid, dtype=torch.uint8) if zero_points else None
    if traits["has_global_scale"]:
        secondary = like.new_empty([*shape[:-2], 1, 1], dtype=torch.float32)
    return QuantizedTensor._unchecked(data, like.new_empty(grid, dtype=dtype), recipe, secondary)
