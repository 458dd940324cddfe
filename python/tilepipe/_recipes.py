"""The FP8 recipes and formats, and the shapes that checkpoints give to their scales."""

from collections.abc import Collection, Sequence
from typing import Literal

import torch
from torch import Tensor

Recipe = Literal["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"]
Format = Literal["e4m3", "e5m2"]

# The rows and the columns that share a scale. None stands for all of them.
BLOCKS: dict[Recipe, tuple[int | None, int | None]] = {
    "fp8_tensor": (None, None),
    "fp8_row": (1, None),
    "fp8_block": (128, 128),
    "mxfp8": (1, 32),
}
FORMATS: dict[Format, torch.dtype] = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# PyTorch has had this type since 2.7.
_E8M0 = (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()


def _listing(choices: Collection[object]) -> str:
    return ", ".join(map(str, choices))


def require_name(operation: str, argument: str, value: object, names: Collection[str]) -> None:
    if not isinstance(value, str) or value not in names:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(
            f"tilepipe.{operation}: {argument} is {value!r}, but must be one of: {_listing(names)}"
        )


def require_tensor(
    operation: str, argument: str, value: object, dtypes: Collection[torch.dtype]
) -> None:
    label = f"tilepipe.{operation}: {argument}"
    if not isinstance(value, Tensor):
        raise TypeError(f"{label} is of type {type(value).__name__}, but must be a torch.Tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"{label} is {value.dtype}, but must be one of: {_listing(dtypes)}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{label} is sparse or nested, but must be a dense tensor")


def require_weight(
    operation: str, argument: str, value: Tensor, dtypes: Collection[torch.dtype]
) -> None:
    require_tensor(operation, argument, value, dtypes)
    if value.dim() not in (2, 3):
        raise ValueError(
            f"tilepipe.{operation}: {argument} has the shape {list(value.shape)}, but must be "
            "[out, in] or [experts, out, in]"
        )


def scale_shape(recipe: Recipe, shape: Sequence[int]) -> tuple[int, ...]:
    blocks = zip(shape[-2:], BLOCKS[recipe], strict=True)
    return (*shape[:-2], *(1 if block is None else -(-size // block) for size, block in blocks))


def as_stack(tensor: Tensor) -> Tensor:
    """The extension takes three dimensions."""
    return tensor if tensor.dim() == 3 else tensor[None]


def _spellings(recipe: Recipe, shape: Sequence[int]) -> list[tuple[int, ...]]:
    *stack, rows, columns = scale_shape(recipe, shape)
    others: dict[Recipe, list[tuple[int, ...]]] = {
        "fp8_tensor": [(1,), ()],
        "fp8_row": [(rows,)],
        "fp8_block": [(rows, 1, columns, 1)],
        "mxfp8": [],
    }
    return [(*stack, *grid) for grid in [(rows, columns), *others[recipe]]]


def adopt_scales(scales: Tensor, recipe: Recipe, data: Tensor) -> Tensor:
    """Checks the layout of a user's scales, and returns them in the recipe's shape and dtype."""
    label = "tilepipe.QuantizedTensor: scales"
    dtypes = (torch.uint8,) if recipe == "mxfp8" else WIDE_DTYPES
    require_tensor("QuantizedTensor", f"scales for {recipe}", scales, (*dtypes, *_E8M0))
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
    scales = scales.detach().reshape(spellings[0])
    return scales.view(torch.uint8) if recipe == "mxfp8" else scales.float()


def require_scale_values(scales: Tensor) -> None:
    """It waits for their GPU, unless they are bytes, which may have any value."""
    if scales.dtype == torch.uint8 or scales.is_meta:
        return
    if (bad := scales[~(scales.isfinite() & (scales >= 0))]).numel():
        raise ValueError(
            f"tilepipe.QuantizedTensor: scales holds {bad[0].item()}, but must be finite and not "
            "negative"
        )
