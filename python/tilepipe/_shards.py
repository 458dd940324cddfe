"""Joins the ranks' Megatron-style shards of an MLP block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilepipe._group import Membership
from tilepipe._quantized_tensor import QuantizedTensor, Weight
from tilepipe._recipes import RECIPES, scale_shape

Weights = dict[str, Weight | None]

# The dimension along which Megatron cuts each tensor. down_bias stays whole.
_CUTS = {"up": 0, "gate": 0, "up_bias": 0, "gate_bias": 0, "down": 1}


def join_shards(ranks: Membership, shards: Weights, dtype: torch.dtype | None) -> Weights:
    """The whole weights, from every rank's shard. A bad shard makes all ranks raise.

    Each rank's scales start a block of their own, so its shard is filled up to whole blocks with
    zeros, which add nothing to the result.
    """
    widths = _shard_widths(
        ranks.gather_objects({name: _layout(each) for name, each in shards.items()})
    )
    wide_dtypes = (each.dtype for each in shards.values() if isinstance(each, Tensor))
    dtype = dtype or next(wide_dtypes, torch.bfloat16)
    shards = {name: _joinable(shard, dtype) for name, shard in shards.items()}
    joiner = _Joiner(
        ranks, widths, max(_block_across(shards[name], dim) for name, dim in _CUTS.items())
    )
    whole: Weights = {}
    for name, shard in shards.items():
        if shard is None or name not in _CUTS:
            whole[name] = shard if shard is None else shard.to(ranks.carrier)
        elif isinstance(shard, Tensor):
            whole[name] = joiner.join(shard, _CUTS[name]).requires_grad_(shard.requires_grad)
        else:
            whole[name] = joiner.join_quantized(shard, _CUTS[name], dtype)
    return whole


def _joinable(shard: Weight | None, dtype: torch.dtype) -> Weight | None:
    """The same values. Each rank may have its own scale, which only blocks can tell apart."""
    if not isinstance(shard, QuantizedTensor):
        return shard
    if RECIPES[shard.recipe]["bits"] == 4:  # The block would dequantise it anyway.
        return shard.dequantize(dtype)
    if RECIPES[shard.recipe]["block"] != (None, None):
        return QuantizedTensor._unchecked(shard.data, shard._wide_scales(), shard.recipe)
    scales = shard._wide_scales().expand(scale_shape("fp8_block", shard.shape))
    return QuantizedTensor._unchecked(shard.data, scales, "fp8_block")


def _block_across(shard: Weight | None, dim: int) -> int:
    return (RECIPES[shard.recipe]["block"][dim] or 1) if isinstance(shard, QuantizedTensor) else 1


class _Joiner:
    """Lays the ranks' shards end to end, each from a multiple of `step` on."""

    def __init__(self, ranks: Membership, widths: list[int], step: int) -> None:
        self._ranks = ranks
        self._widths = widths
        self._rooms = [-(-width // step) * step for width in widths[:-1]] + widths[-1:]

    def join(self, shard: Tensor, dim: int, block: int = 1) -> Tensor:
        """Along `dim`, each of the shard's values stands for `block` of the width."""
        sizes = [-(-width // block) for width in self._widths]
        parts = self._ranks.gather_parts(shard, dim, sizes)
        trailing = (0, 0) * (shard.dim() - 1 - dim)
        padded = [
            F.pad(part, (*trailing, 0, -(-room // block) - size))
            for part, size, room in zip(parts, sizes, self._rooms, strict=True)
        ]
        return torch.cat(padded, dim)

    def join_quantized(self, shard: QuantizedTensor, dim: int, dtype: torch.dtype) -> Weight:
        if block := RECIPES[shard.recipe]["block"][dim]:
            scales = self.join(shard.scales, dim, block)
        else:
            # A row's scale spans all ranks, so no recipe can hold one for each.
            parts = self._ranks.gather_parts(shard.scales, dim, [1] * self._ranks.size)
            scales = parts[self._widths.index(max(self._widths))]
            used = (part for part, width in zip(parts, self._widths, strict=True) if width > 0)
            if not all(part.equal(scales) for part in used):
                return self.join(shard.dequantize(dtype), dim)
        data = self.join(shard.data.view(torch.uint8), dim).view(shard.data.dtype)
        return QuantizedTensor._unchecked(data, scales, shard.recipe)


def _layout(shard: object) -> tuple[str, list[int]] | str | None:
    """A tensor's number format and shape, or the name of any other type."""
    if isinstance(shard, QuantizedTensor):
        return f"{shard.recipe} {shard.format}", list(shard.shape)
    if isinstance(shard, Tensor):
        return str(shard.dtype), list(shard.shape)
    return None if shard is None else type(shard).__name__


def _shard_widths(layouts: list[dict[str, Any]]) -> list[int]:
    """Each rank's part of the intermediate width, once all shards are known to fit together."""
    for rank, shards in enumerate(layouts):
        for name, layout in shards.items():
            label = f"tilepipe.ParallelMlp: {name} of rank {rank}"
            if isinstance(layout, str) or (layout is None and name in ("up", "down")):
                raise TypeError(f"{label} is of type {layout}, but must be a torch.Tensor")
            dimensions = 1 if name.endswith("bias") else 2
            if layout is not None and len(layout[1]) != dimensions:
                raise ValueError(f"{label} has the shape {layout[1]}, but must be {dimensions}-D")

    widths = [shards["up"][1][0] for shards in layouts]
    for rank, (shards, width) in enumerate(zip(layouts, widths, strict=True)):
        for name, first in layouts[0].items():
            expected = first and (first[0], first[1].copy())
            if expected and name in _CUTS:
                expected[1][_CUTS[name]] = width
            if shards[name] != expected:
                raise ValueError(
                    f"tilepipe.ParallelMlp: {name} of rank {rank} is {_describe(shards[name])}, "
                    f"but must be {_describe(expected)} to fit that of rank 0 and the {width} "
                    "rows of its own up"
                )
    return widths


def _describe(layout: tuple[str, list[int]] | None) -> str:
    return "None" if layout is None else f"{layout[0]} {layout[1]}"
