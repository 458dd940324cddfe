"""An FP8 or 4-bit weight with its scales."""

from collections.abc import Callable
from math import inf
from numbers import Integral
from types import EllipsisType
from typing import Any, Literal

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import refuse_type, require_name
from tilepipe._recipes import (
    E8M0,
    FORMATS,
    LARGEST_ZERO_POINT,
    NARROW_SCALE_DTYPES,
    RECIPES,
    WIDE_DTYPES,
    Format,
    Recipe,
    adopt_scales,
    adopt_secondary,
    data_dtypes,
    require_values,
    require_weight,
    values_per_byte,
    with_groups_of,
)
from tilepipe._torch_private import refuse_recording

_LABEL = "tilepipe.QuantizedTensor:"
_PICKLE_VERSION = 1
_Index = int | slice | EllipsisType


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


class QuantizedTensor:
    """FP8 or 4-bit codes, each of which stands for its own number times the scale of its block.

    `tilepipe.quantize` makes one. The constructor takes a checkpoint's own tensors and copies
    none, so each call sees what they hold then. It reads the scales to check them, and so waits
    for their GPU, unless the recipe is "mxfp8" or "mxfp4".

    Args:
        data: [out, in] or [experts, out, in], torch.float8_e4m3fn or torch.float8_e5m2. With
            4 bits it is uint8 and half as wide, and a byte's low bits hold the even column.
        scales: For each matrix, by recipe:
            "fp8_tensor": [], [1] or [1, 1].
            "fp8_row": [out] or [out, 1].
            "fp8_block": [n, k] or [n, 1, k, 1], where n = ceil(out / 128), k = ceil(in / 128).
            "mxfp8", "mxfp4": [out, ceil(in / 32)] bytes, which stand for 2 ** (byte - 127).
            "int4": [out, ceil(in / g)] for a group size g of 32, 64, 128 or a row.
            "nvfp4": [out, ceil(in / 16)], torch.float8_e4m3fn.
            They multiply the data, even where a checkpoint calls them `weight_scale_inv`.
        recipe: Which values share a scale.
        zero_points: For "int4": uint8, one for each scale, subtracted from the codes. Else 8.
        global_scale: For "nvfp4": FP32, one for each matrix or row. It multiplies the scales.

    Raises:
        TypeError, ValueError: For bad arguments.
    """

    __module__ = "tilepipe"  # Pickles hold this name.
    __slots__ = ("_data", "_recipe", "_scales", "_secondary")
    __iter__ = None  # Python would otherwise iterate by indexing.

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        recipe: Recipe,
        *,
        zero_points: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> None:
        self._adopt(data, scales, recipe, zero_points, global_scale)
        positive = 0, inf, "finite and not negative"
        if self.format == "int4":  # Some quantisers flip a group's sign to make use of the code -8.
            require_values("scales", self._scales, -inf, inf, "finite")
        elif RECIPES[recipe]["scale_dtype"] == torch.float32:
            require_values("scales", self._wide_scales(), *positive)
        require_values("global_scale", self.global_scale, *positive)
        most = LARGEST_ZERO_POINT
        require_values("zero_points", self.zero_points, 0, most, f"at most {most}")

    def _adopt(
        self,
        data: Tensor,
        scales: Tensor,
        recipe: Recipe,
        zero_points: Tensor | None,
        global_scale: Tensor | None,
    ) -> None:
        require_name("QuantizedTensor", "recipe", recipe, RECIPES)
        require_weight("QuantizedTensor", "data", data, data_dtypes(recipe))
        self._data, self._recipe = data.detach(), recipe
        self._recipe = with_groups_of(scales, recipe, self.shape)
        self._scales = adopt_scales(scales, self._recipe, data)
        self._secondary = adopt_secondary(self._recipe, data, zero_points, global_scale)

    @classmethod
    def _unchecked(
        cls, data: Tensor, scales: Tensor, recipe: Recipe, secondary: Tensor | None = None
    ) -> "QuantizedTensor":
        made = cls.__new__(cls)
        made._data, made._scales, made._recipe, made._secondary = data, scales, recipe, secondary
        return made

    def _tensors(self) -> list[Tensor]:
        return [each for each in (self._data, self._scales, self._secondary) if each is not None]

    def _map(self, convert: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        data, scales, *secondary = map(convert, self._tensors())
        return self._unchecked(data, scales, self._recipe, *secondary)

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def scales(self) -> Tensor:
        """One for each block, with as many dimensions as the data.

        They are uint8 for mxfp8 and mxfp4, and E4M3 for nvfp4. Others have the dtype that the
        constructor got. From `quantize`, that is FP32 for FP8, and the weight's for INT4.
        """
        return self._scales

    @property
    def zero_points(self) -> Tensor | None:
        return self._secondary if self.format == "int4" else None

    @property
    def global_scale(self) -> Tensor | None:
        """One for each matrix or row, with as many dimensions as the data."""
        return self._secondary if self.format == "e2m1" else None

    @property
    def recipe(self) -> Recipe:
        """It is "int4" for every group size."""
        return "int4" if self.format == "int4" else self._recipe

    @property
    def group_size(self) -> int:
        """The columns that share a scale."""
        return RECIPES[self._recipe]["block"][1] or self.shape[-1]

    @property
    def format(self) -> Format | Literal["int4", "e2m1"]:
        if RECIPES[self._recipe]["bits"] == 4:
            return "int4" if RECIPES[self._recipe]["has_zero_points"] else "e2m1"
        return "e4m3" if self._data.dtype == FORMATS["e4m3"] else "e5m2"

    @property
    def shape(self) -> torch.Size:
        """It counts values, not bytes."""
        shape = self._data.shape
        if RECIPES[self._recipe]["bits"] == 8:
            return shape
        return torch.Size([*shape[:-1], 2 * shape[-1]])

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        """Of all its tensors."""
        return sum(each.nbytes for each in self._tensors())

    def to(
        self, device: torch.device | str | int, *, non_blocking: bool = False
    ) -> "QuantizedTensor":
        """The same values on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"{_LABEL} to() got {device!r}, but takes a device; dequantize() takes a dtype"
            )
        return self._map(lambda each: each.to(device, non_blocking=non_blocking))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Each value times its scale in FP32, rounded again if `dtype` is BF16 or FP16."""
        if dtype not in WIDE_DTYPES:
            raise TypeError(
                f"tilepipe.dequantize: dtype is {dtype!r}, but must be one of: "
                f"{', '.join(map(str, WIDE_DTYPES))}"
            )
        refuse_recording("dequantize")
        out = self._data.new_empty(self.shape, dtype=dtype)
        _core.dequantize(self, out)
        return out

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, key: _Index | tuple[_Index, ...]) -> "QuantizedTensor":
        """A view. An int picks an expert, and a slice must not cut through a block."""
        keys: tuple[Any, ...] = key if isinstance(key, tuple) else (key,)
        if dots := [place for place, each in enumerate(keys) if each is ...]:
            whole = (slice(None),) * (len(self.shape) - len(keys) + 1)
            keys = (*keys[: dots[0]], *whole, *keys[dots[0] + 1 :])
        if len(keys) > len(self.shape):
            raise IndexError(f"{_LABEL} got {len(keys)} indices for the shape {list(self.shape)}")
        scale_keys = tuple(self._scale_key(dim, each) for dim, each in enumerate(keys))
        secondary = self._secondary
        if self.global_scale is not None:
            stack_rank = len(self.shape) - 2
            secondary = self.global_scale[keys[: stack_rank + (self.global_scale.size(-2) != 1)]]
        elif secondary is not None:
            secondary = secondary[scale_keys]
        if values_per_byte(self._recipe) == 2 and len(keys) == len(self.shape):
            keys = (*keys[:-1], self._blocks_of(len(keys) - 1, keys[-1], 2, "a byte"))
        return self._unchecked(self._data[keys], self._scales[scale_keys], self._recipe, secondary)

    def chunk(self, chunks: int, dim: int = -2) -> tuple["QuantizedTensor", ...]:
        """Equal views, by default of the rows: `gate, up = gate_up.chunk(2)`."""
        for name, value in (("chunks", chunks), ("dim", dim)):
            if not _is_integer(value):
                refuse_type("QuantizedTensor", name, value, "an int")
        rank = len(self.shape)
        if not -rank <= dim < rank:
            raise IndexError(f"{_LABEL} dim is {dim}, but the shape is {list(self.shape)}")
        if chunks < 1 or self.shape[dim] % chunks != 0:
            raise ValueError(
                f"{_LABEL} chunks is {chunks}, but must be positive and divide {self.shape[dim]}"
            )
        size = self.shape[dim] // chunks
        before = (slice(None),) * (dim % rank)
        return tuple(self[(*before, slice(i * size, (i + 1) * size))] for i in range(chunks))

    def _scale_key(self, dim: int, key: int | slice) -> int | slice:
        axis = dim - (len(self.shape) - 2)
        if axis < 0 and (isinstance(key, slice) or _is_integer(key)):
            return key
        if not isinstance(key, slice):
            raise TypeError(f"{_LABEL} an index is {key!r}, but must be a slice or an expert's int")
        block = RECIPES[self._recipe]["block"][axis]
        if block is None:
            return slice(None)
        return key if block == 1 else self._blocks_of(dim, key, block, "a block")

    def _blocks_of(self, dim: int, key: slice, block: int, called: str) -> slice:
        axis = dim - (len(self.shape) - 2)
        size = self.shape[dim]
        span = range(size)[key]  # Dynamo cannot trace key.indices() in every version.
        start, stop, step = span.start, span.stop, span.step
        if start >= stop:
            return slice(0)
        if step != 1 or start % block != 0 or (stop % block != 0 and stop != size):
            raise ValueError(
                f"{_LABEL} {('rows', 'columns')[axis]} {start}:{stop}:{step} cut through {called} "
                f"of {self._recipe}; the step must be 1, and each end {size} or a multiple of "
                f"{block}"
            )
        return slice(start // block, -(-stop // block))

    def _wide_scales(self) -> Tensor:
        """As the kernels read them. It may be a copy, so it serves for one call only."""
        is_narrow = self._scales.dtype in NARROW_SCALE_DTYPES and self.format != "int4"
        return self._scales.float() if is_narrow else self._scales

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle cannot load an FP8 tensor, so the data and 8-bit scales travel as bytes.
        scales = self._scales
        beside = {"zero_points": self.zero_points, "global_scale": self.global_scale}
        return {name: each for name, each in beside.items() if each is not None} | {
            "version": _PICKLE_VERSION,
            "recipe": self._recipe,
            "format": self.format,
            "data": self._data.view(torch.uint8),
            "scales": scales.view(torch.uint8) if scales.element_size() == 1 else scales,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise ValueError(
                f"{_LABEL} the pickle has version {state.get('version')!r}, but this tilepipe "
                f"reads version {_PICKLE_VERSION}"
            )
        data, scales, recipe = state["data"], state["scales"], state["recipe"]
        require_name("QuantizedTensor", "recipe", recipe, RECIPES)
        if RECIPES[recipe]["bits"] == 8:
            require_name("QuantizedTensor", "format", state["format"], FORMATS)
            data = data.view(FORMATS[state["format"]])
            if scales.dtype == torch.uint8 and E8M0:
                scales = scales.view(*E8M0)
        # It reads no values: torch.load's older format fills the tensors only afterwards.
        self._adopt(data, scales, recipe, state.get("zero_points"), state.get("global_scale"))

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={list(self.shape)}, recipe={self._recipe!r}, "
            f"format={self.format!r}, device='{self.device}')"
        )


Weight = Tensor | QuantizedTensor

torch.serialization.add_safe_globals([QuantizedTensor])
