"""A layer's parts as the three lists that an operator can take. Dynamo traces the way there."""

import dataclasses
from collections.abc import Iterator
from numbers import Integral
from typing import Any

from torch import Tensor

from tilepipe._options import Options
from tilepipe._parts import Linear, Mlp, Moe, Norm, Router
from tilepipe._quantized_tensor import QuantizedTensor

_CLASSES: dict[str, Any] = {
    each.__name__: each for each in (Linear, Mlp, Moe, Norm, Options, Router)
}
_FIELDS = {
    name: [each.name for each in dataclasses.fields(kind)] for name, kind in _CLASSES.items()
}
_CONSTANTS = {"None": None, "True": True, "False": False}


def flatten(value: Any, words: list[str], tensors: list[Tensor], numbers: list[float]) -> None:
    """Appends a word for `value`, then what it holds. Numbers stay apart: they may be symbolic."""
    inner: Any = ()
    if value is None or isinstance(value, bool):
        word = f"{value}"
    elif isinstance(value, str):
        word = f"str {value}"
    elif isinstance(value, Tensor):
        word = "Tensor"
        tensors.append(value)
    elif isinstance(value, QuantizedTensor):
        word, inner = "QuantizedTensor", (value.data, value.scales, value._recipe, value._secondary)
        inner = [each.detach() if isinstance(each, Tensor) else each for each in inner]
    elif isinstance(value, tuple | list):
        word, inner = f"tuple {len(value)}", value
    elif kinds := [name for name, kind in _CLASSES.items() if isinstance(value, kind)]:
        word, inner = kinds[0], [getattr(value, name) for name in _FIELDS[kinds[0]]]
    else:
        word = "int" if isinstance(value, Integral) else "float"
        numbers.append(float(value))
    words.append(word)
    for each in inner:
        flatten(each, words, tensors, numbers)


def rebuild(words: Iterator[str], tensors: Iterator[Tensor], numbers: Iterator[float]) -> Any:
    def take(count: int) -> list[Any]:
        return [rebuild(words, tensors, numbers) for _ in range(count)]

    kind, _, rest = next(words).partition(" ")
    match kind:
        case "str":
            return rest
        case "Tensor":
            return next(tensors)
        case "QuantizedTensor":
            return QuantizedTensor._unchecked(*take(4))
        case "tuple":
            return tuple(take(int(rest)))
        case "int":
            return int(next(numbers))
        case "float":
            return next(numbers)
        case _ if kind in _CONSTANTS:
            return _CONSTANTS[kind]
    names = _FIELDS[kind]
    return _CLASSES[kind](**dict(zip(names, take(len(names)), strict=True)))
