"""The FP8 recipes and formats, and the shapes that checkpoints give to their scales.

The library's table describes each recipe, so the package needs only its name in `Recipe`.
"""

from collections.abc import Collection, Sequence
from typing import Literal

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import require_tensor

Recipe = Literal["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"]
Format = Literal["e4m3", "e5m2"]

RECIPES = _core.recipes
FORMATS: dict[Format, torch.dtype] = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# PyTorch has had this type since 2.7.
E8M0 = (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()
# The kernels read FP32 in place of these.
NARROW_SCALE_DTYPES = (torch.bfloat16, torch.float16, *E8M0)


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


def adopt_scales(scales: Tensor, recipe: Recipe, data: Tensor) -> Tensor:
    """Checks the layout of a user's scales, and returns a view of them in the recipe's shape."""
    label = "tilepipe.QuantizedTensor: scales"
    are_bytes = RECIPES[recipe]["scale_dtype"] == torch.uint8
    dtypes = (torch.uint8,) if are_bytes else WIDE_DTYPES
    require_tensor("QuantizedTensor", f"scales for {recipe}", scales, (*dtypes, *E8M0))
    if scales.device != data.device:
        raise ValueError(
            f"{label} is on {scales.device} and data is on {data.device}, but both must be on one "
            "device"
        )
    spellings = _spellings(recipe, data.shape)
    if scales.shape not in spellings:
        raise ValueError(
            f"{label} has the shape {list(scales.shape)}, but {recipe} data of the shape "
            f"{list(data.shape)} needs {' or '.join(str(list(each)) for each in spellings)}"
        )
    # A copy would keep its old values when the data and the scales are reloaded in place.
    scales = scales.detach().view(spellings[0])
    return scales.view(torch.uint8) if are_bytes else scales


def require_scale_values(scales: Tensor) -> None:
    """It waits for their GPU, unless they are bytes, which may have any value."""
    if scales.dtype == torch.uint8 or scales.is_meta:
        return
    if (bad := scales[~(scales.isfinite() & (scales >= 0))]).numel():
        raise ValueError(
            f"tilepipe.QuantizedTensor: scales holds {bad[0].item()}, but must be finite and not "
            "negative"
        )
