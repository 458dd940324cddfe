"""What all operators under torch.ops.tilepipe share: their registration, and weights as tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import FORMATS

LIBRARY: Any = torch.library.Library("tilepipe", "DEF")  # type: ignore[no-untyped-call, unused-ignore]


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilepipe::{name}", fake, lib=LIBRARY)


def split_weights(weights: Iterable[Any]) -> tuple[list[Any], list[Tensor | None], list[str]]:
    """The weights' data, their scales and their recipes."""
    parts = [
        (each.data, each.scales, each.recipe)
        if isinstance(each, QuantizedTensor)
        else (each, None, "")
        for each in weights
    ]
    return [part[0] for part in parts], [part[1] for part in parts], [part[2] for part in parts]


def join_weight(data: Any, scales: Tensor | None, recipe: Any) -> Any:
    if scales is None:
        return data
    # The extension checks the sizes, but takes the types on trust from a QuantizedTensor.
    scale_dtype = torch.uint8 if recipe == "mxfp8" else torch.float32
    if data is None or data.dtype not in FORMATS.values() or scales.dtype != scale_dtype:
        raise TypeError(
            f"tilepipe: a weight of {getattr(data, 'dtype', None)} has scales of {scales.dtype}, "
            f"but the recipe {recipe!r} takes FP8 data and scales of {scale_dtype}"
        )
    return QuantizedTensor._unchecked(data, scales, recipe)
