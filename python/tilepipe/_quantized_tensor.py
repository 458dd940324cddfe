"""An FP8 weight with its scales."""

from numbers import Integral
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._arguments import refuse_type, require_name
from tilepipe._recipes import (
    E8M0,
    FORMATS,
    NARROW_SCALE_DTYPES,
    RECIPES,
    WIDE_DTYPES,
    Format,
    Recipe,
    adopt_scales,
    require_scale_values,
    require_weight,
)
from tilepipe._torch_private import refuse_recording

_LABEL = "tilepipe.QuantizedTensor:"
_PICKLE_VERSION = 1
_Index = int | slice | EllipsisType


def _is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


class QuantizedTensor:
    """FP8 values, each of which stands for its own number times the scale of its block.

    `tilepipe.quantize` makes one. The constructor takes a checkpoint's own tensors and copies
    neither, so each call sees what both hold then. It reads the scales to check them, and so waits
    for their GPU, unless the recipe is "mxfp8".

    Args:
        data: [out, in] or [experts, out, in], torch.float8_e4m3fn or torch.float8_e5m2.
        scales: For each matrix, by recipe:
            "fp8_tensor": [], [1] or [1, 1].
            "fp8_row": [out] or [out, 1].
            "fp8_block": [n, k] or [n, 1, k, 1], where n = ceil(out / 128), k = ceil(in / 128).
            "mxfp8": [out, ceil(in / 32)] bytes, each of which stands for 2 ** (byte - 127).
            They multiply the data, even where a checkpoint calls them `weight_scale_inv`.
        recipe: Which values share a scale.

    Raises:
        TypeError, ValueError: For bad arguments.
    """

    __module__ = "tilepipe"  # Pickles hold this name.
    __slots__ = ("_data", "_recipe", "_scales")
    __iter__ = None  # Python would otherwise iterate by indexing.

    def __init__(self, data: Tensor, scales: Tensor, recipe: Recipe) -> None:
        self._adopt(data, scales, recipe)
        require_scale_values(self._wide_scales())

    def _adopt(self, data: Tensor, scales: Tensor, recipe: Recipe) -> None:
        require_name("QuantizedTensor", "recipe", recipe, RECIPES)
        require_weight("QuantizedTensor", "data", data, FORMATS.values())
        self._data = data.detach()
        self._scales = adopt_scales(scales, recipe, data)
        self._recipe = recipe

    @classmethod
    def _unchecked(cls, data: Tensor, scales: Tensor, recipe: Recipe) -> "QuantizedTensor":
        made = cls.__new__(cls)
        made._data, made._scales, made._recipe = data, scales, recipe
        return made

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def scales(self) -> Tensor:
        """One for each block, with as many dimensions as the data.

        They are uint8 for mxfp8. Others are FP32, or of the dtype that the constructor got.
        """
        return self._scales

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @property
    def format(self) -> Format:
        return "e4m3" if self._data.dtype == FORMATS["e4m3"] else "e5m2"

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def device(self) -> torch.device:
        return self._data.device

    @property
    def nbytes(self) -> int:
        """Of the data and the scales."""
        return self._data.nbytes + self._scales.nbytes

    def to(
        self, device: torch.device | str | int, *, non_blocking: bool = False
    ) -> "QuantizedTensor":
        """The same values on another device."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"{_LABEL} to() got {device!r}, but takes a device; dequantize() takes a dtype"
            )
        data = self._data.to(device, non_blocking=non_blocking)
        scales = self._scales.to(device, non_blocking=non_blocking)
        return self._unchecked(data, scales, self._recipe)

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
        return self._unchecked(self._data[keys], self._scales[scale_keys], self._recipe)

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
        if block == 1:
            return key
        size = self.shape[dim]
        start, stop, step = key.indices(size)
        if start >= stop:
            return slice(0)
        if step != 1 or start % block != 0 or (stop % block != 0 and stop != size):
            raise ValueError(
                f"{_LABEL} {('rows', 'columns')[axis]} {start}:{stop}:{step} cut through a block "
                f"of {self._recipe}; the step must be 1, and each end {size} or a multiple of "
                f"{block}"
            )
        return slice(start // block, -(-stop // block))

    def _wide_scales(self) -> Tensor:
        """As the kernels read them. It may be a copy, so it serves for one call only."""
        return self._scales.float() if self._scales.dtype in NARROW_SCALE_DTYPES else self._scales

    def __getstate__(self) -> dict[str, Any]:
        # Plain pickle cannot load an FP8 tensor, so the data and E8M0 scales travel as bytes.
        scales = self._scales
        return {
            "version": _PICKLE_VERSION,
            "recipe": self._recipe,
            "format": self.format,
            "data": self._data.view(torch.uint8),
            "scales": scales.view(torch.uint8) if scales.dtype in E8M0 else scales,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != _PICKLE_VERSION:
            raise ValueError(
                f"{_LABEL} the pickle has version {state.get('version')!r}, but this tilepipe "
                f"reads version {_PICKLE_VERSION}"
            )
        require_name("QuantizedTensor", "format", state["format"], FORMATS)
        data = state["data"].view(FORMATS[state["format"]])
        scales = state["scales"]
        if scales.dtype == torch.uint8 and E8M0:
            scales = scales.view(*E8M0)
        # It reads no values: torch.load's older format fills the tensors only afterwards.
        self._adopt(data, scales, state["recipe"])

    def __repr__(self) -> str:
        return (
            f"QuantizedTensor(shape={list(self.shape)}, recipe={self._recipe!r}, "
            f"format={self.format!r}, device='{self.device}')"
        )


Weight = Tensor | QuantizedTensor

torch.serialization.add_safe_globals([QuantizedTensor])
