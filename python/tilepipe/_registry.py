"""What all operators under torch.ops.tilepipe share: their registration, and weights as tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tilepipe._quantized_tensor import QuantizedTensor

LIBRARY: Any = torch.library.Library("tilepipe", "DEF")  # type: ignore[no-untyped-call, unused-ignore]


def define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilepipe::{name}", fake, lib=LIBRARY)


def split_weights(weights: Iterable[Any]) -> tuple[list[Any], list[Tensor | None], list[str]]:
    """The weights' data, their scales and their recipes. A quantised weight is a constant."""
    parts = [
        (each.data.detach(), each.scales.detach(), each.recipe)
        if isinstance(each, QuantizedTensor)
        else (each, None, "")
        for each in weights
    ]
    return [part[0] for part in parts], [part[1] for part in parts], [part[2] for part in parts]


def join_weight(data: Any, scales: Tensor | None, recipe: Any) -> Any:
    return data if scales is None else QuantizedTensor._unchecked(data, scales, recipe)
