"""The recipes and formats, and the shapes that checkpoints give to their scales.

The library's table describes each recipe, so the package needs only its name in `Recipe`.
"""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import require_tensor

Recipe = Literal[
    "fp8_tensor",
    "fp8_row",
    "fp8_block",
    "mxfp8",
    "int4",
    "int4_g64",
    "int4_g32",
    "int4_row",
    "mxfp4",
    "nvfp4",
]
Format = Literal["e4m3", "e5m2"]

RECIPES = _core.recipes
FORMATS: dict[Format, torch.dtype] = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# PyTorch has had this type since 2.7.
E8M0 = (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()
# The kernels read FP32 in place of these.
NARROW_SCALE_DTYPES = (torch.bfloat16, torch.float16, *E8M0)
# The recipe of INT4 for each group size. None stands for a row.
INT4: dict[int | None, Any] = {
    traits["block"][1]: name for name, traits in RECIPES.items() if traits["has_zero_points"]
}
# GPTQ stores one less than the zero point, in four bits.
LARGEST_ZERO_POINT = 16


def values_per_byte(recipe: str) -> int:
    return 8 // RECIPES[recipe]["bits"]


def data_dtypes(recipe: str) -> list[torch.dtype]:
    return [torch.uint8] if RECIPES[recipe]["bits"] == 4 else list(FORMATS.values())


def require_weight(
    operation: str, argument: str, value: Tensor, dtypes: Collection[torch.dtype]
) -> None:
    require_tensor(operation, argument, value, dtypes)
    if value.dim() not in (2, 3):
        raise ValueError(
            f"tilepipe.{operation}: {argument} has the shape {list(value.shape)}, but must be "
            "[out, in] or [experts, out, in]"
        )


def scale_shape(recipe: str, shape: Sequence[int]) -> tuple[int, ...]:
    blocks = zip(shape[-2:], RECIPES[recipe]["block"], strict=True)
    return (*shape[:-2], *(1 if block is None else -(-size // block) for size, block in blocks))


def _spellings(recipe: Recipe, shape: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes that scales may come in. The recipe's own is the first."""
    *stack, rows, columns = scale_shape(recipe, shape)
    grids: list[tuple[int, ...]] = [(rows, columns)]
    match RECIPES[recipe]["block"]:
        case None, None:
            grids += [(1,), ()]
        case _, None:
            grids += [(rows,)]
        case height, _ if height != 1:
            grids += [(rows, 1, columns, 1)]
    return [(*stack, *grid) for grid in grids]


def with_groups_of(scales: object, recipe: Recipe, shape: Sequence[int]) -> Recipe:
    """ "int4" stands for the group size that gives so many scales."""
    if recipe != "int4" or not isinstance(scales, Tensor):
        return recipe
    return next((each for each in INT4.values() if scales.shape in _spellings(each, shape)), recipe)


def _adopt(
    name: str,
    tensor: Tensor,
    recipe: Recipe,
    data: Tensor,
    dtypes: Collection[torch.dtype],
    *grids: Recipe,
) -> Tensor:
    """A view in the shape of the scales of the first of `grids` that it fits.

    A copy would keep its old values when the weight's tensors are reloaded in place.
    """
    label = f"tilepipe.QuantizedTensor: {name}"
    require_tensor("QuantizedTensor", f"{name} for {recipe}", tensor, dtypes)
    if tensor.device != data.device:
        raise ValueError(
            f"{label} is on {tensor.device} and data is on {data.device}, but both must be on one "
            "device"
        )
    shape = [*data.shape[:-1], data.size(-1) * values_per_byte(recipe)]
    choices = [_spellings(grid, shape) for grid in grids]
    for spellings in choices:
        if tensor.shape in spellings:
            return tensor.detach().view(spellings[0])
    needs = " or ".join(str(list(each)) for spellings in choices for each in spellings)
    raise ValueError(
        f"{label} has the shape {list(tensor.shape)}, but {recipe} data of the shape "
        f"{shape} needs {needs}"
    )


def adopt_scales(scales: Tensor, recipe: Recipe, data: Tensor) -> Tensor:
    """Checks the layout of a user's scales, and returns a view of them in the recipe's shape."""
    own = RECIPES[recipe]["scale_dtype"]
    if own == torch.float32:
        dtypes = WIDE_DTYPES if RECIPES[recipe]["bits"] == 4 else (*WIDE_DTYPES, *E8M0)
        return _adopt("scales", scales, recipe, data, dtypes, recipe)
    dtypes = (own, *E8M0) if own == torch.uint8 else (own, torch.uint8)
    return _adopt("scales", scales, recipe, data, dtypes, recipe).view(own)


def adopt_secondary(
    recipe: Recipe, data: Tensor, zero_points: Tensor | None, global_scale: Any
) -> Tensor | None:
    """The same for whichever of the two the recipe takes."""
    traits = RECIPES[recipe]
    for name, given, is_taken in (
        ("zero_points", zero_points, traits["has_zero_points"]),
        ("global_scale", global_scale, traits["has_global_scale"]),
    ):
        if given is not None and not is_taken:
            raise ValueError(f"tilepipe.QuantizedTensor: {name} was given, but {recipe} has none")
    if traits["has_global_scale"]:
        dtypes = [torch.float32]
        return _adopt("global_scale", global_scale, recipe, data, dtypes, "fp8_tensor", "fp8_row")
    if zero_points is None:
        return None
    return _adopt("zero_points", zero_points, recipe, data, [torch.uint8], recipe)


def require_values(name: str, values: Tensor | None, least: float, most: float, rule: str) -> None:
    """It waits for their GPU."""
    if values is None or values.is_meta:
        return
    if (bad := values[~(values.isfinite() & (values >= least) & (values <= most))]).numel():
        raise ValueError(
            f"tilepipe.QuantizedTensor: {name} holds {bad[0].item()}, but must be {rule}"
        )
