"""An operation's arguments, read from the signature of its public function.

The signature gives each argument's name, kind and default. Its operator takes the same arguments
in another order, with each quantised weight as its data, its scales and its recipe. Any other
weight has None for scales and "" for a recipe. Zero points or a global scale are a weight's
secondary tensor. If a list of weights has any, one for each weight follows the list of its scales.
An operator has no `workspace`, since a compiler plans the memory itself.

Exported programs hold the operators' schemas. So a new argument stands after `options`, with a
default, and then comes last among an operator's positional arguments too.
"""

import inspect
import typing
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from types import NoneType
from typing import Any, Literal, NamedTuple

from torch import Tensor

from tilepipe._arguments import refuse_type, tensor_list
from tilepipe._quantized_tensor import QuantizedTensor

Values = dict[str, Any]
"""A call's arguments, by name."""

REQUIRED = inspect.Parameter.empty
# What each kind of argument takes, and how a message says so.
KINDS: dict[type, tuple[type, str]] = {
    Tensor: (Tensor, "a torch.Tensor"),
    str: (str, "a str"),
    bool: (bool, "a bool"),
    int: (Integral, "an int"),
    float: (Real, "a number"),
}


class Argument(NamedTuple):
    """Of a list, `kind` and `is_optional` describe the items."""

    name: str
    kind: type
    is_optional: bool = False
    is_list: bool = False
    is_weight: bool = False
    default: Any = REQUIRED

    def declaration(self) -> str:
        """In the language of operators' schemas."""
        if self.name == "out":
            return "Tensor(a!) out"
        kind = self.kind.__name__ + "?" * self.is_optional + "[]" * self.is_list
        return f"{kind} {self.name}" + ("" if self.default is REQUIRED else f"={self.default!r}")


def _types_in(annotation: Any) -> set[Any]:
    origin = typing.get_origin(annotation)
    if origin is Literal:
        return {str}
    return {origin or annotation}.union(*map(_types_in, typing.get_args(annotation)))


def describe(name: str, annotation: Any, default: Any) -> Argument:
    types = _types_in(annotation)
    (kind,) = types.intersection(KINDS)
    is_weight = QuantizedTensor in types
    return Argument(name, kind, NoneType in types, Iterable in types, is_weight, default)


def _scales_of(weight: Argument) -> Argument:
    name = "scales" if weight.name == "weights" else f"{weight.name}_scales"
    return weight._replace(name=name, is_optional=True, is_weight=False)


def _secondary_of(weight: Argument) -> Argument:
    return Argument(f"{weight.name}_secondary", Tensor, is_optional=True, default=None)


def _split(weight: Any) -> tuple[Any, Tensor | None, str, Tensor | None]:
    """A quantised weight is a constant."""
    if not isinstance(weight, QuantizedTensor):
        return weight, None, "", None
    secondary = None if weight._secondary is None else weight._secondary.detach()
    return weight.data.detach(), weight.scales.detach(), weight._recipe, secondary


def _join(data: Any, scales: Tensor | None, recipe: Any, secondary: Tensor | None) -> Any:
    return data if scales is None else QuantizedTensor._unchecked(data, scales, recipe, secondary)


class Schema:
    """Of a function whose last two arguments, but for new ones, are `out` or `outs` and `options`.

    Attributes:
        names: Of the function's arguments.
        inputs: Of those that are tensors or weights, but for `out`.
        first, added: The operator's positional arguments, before and after the place of `out`.
        weights: Each weight's name, that of its scales, and unless it is a list, its secondary's.
    """

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.name = name or function.__name__
        self._signature = inspect.signature(function)
        self.names = tuple(self._signature.parameters)
        self._arguments = [
            describe(each.name, each.annotation, each.default)
            for each in self._signature.parameters.values()
            if each.name not in ("options", "workspace")
        ]
        end = self.names.index("options")
        *first, self.out = self._arguments[:end]
        first = [each._replace(default=REQUIRED) for each in first]
        added = self._arguments[end:]
        self.inputs = [each.name for each in first + added if each.kind is Tensor]
        self.first = [
            *(each for each in first if each.kind is Tensor),
            *(_scales_of(each) for each in first if each.is_weight),
            Argument("recipes", str, is_list=True),
            *(each for each in first if each.kind is not Tensor),
        ]
        self.added = [_secondary_of(each) for each in first if each.is_weight and not each.is_list]
        for each in added:
            self.added += (
                [each, _scales_of(each), _secondary_of(each)] if each.is_weight else [each]
            )
        self.weights = tuple(
            (each.name, _scales_of(each).name, None if each.is_list else _secondary_of(each).name)
            for each in self._arguments
            if each.is_weight
        )

    def bind(self, caller: str, arguments: Iterable[Any], keywords: Values) -> tuple[Any, ...]:
        """Every argument in order, for a `caller` that passes on what the function would get."""
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as mismatch:
            raise TypeError(f"tilepipe.{caller}: {mismatch}") from None
        bound.apply_defaults()
        values = bound.arguments
        for each in self._arguments:
            if each.is_list and values[each.name] is not each.default:
                values[each.name] = tensor_list(self.name, each.name, values[each.name])
        return tuple(values.values())

    def pack(self, values: Values) -> None:
        """Turns the function's arguments into the operator's."""
        recipes: list[str] = []
        for name, scales, secondary in self.weights:
            if secondary is None:
                parts = [_split(each) for each in values[name]]
                values[name] = [part[0] for part in parts]
                values[scales] = [part[1] for part in parts]
                recipes.extend([part[2] for part in parts])
                if any(part[3] is not None for part in parts):
                    values[scales] += [part[3] for part in parts]
            else:
                values[name], values[scales], recipe, values[secondary] = _split(values[name])
                recipes.append(recipe)
        values["recipes"] = recipes

    def unpack(self, packed: Values) -> Values:
        """The reverse, as a copy. A program that is older than a weight has no recipe for it."""
        values, recipes = dict(packed), iter(packed["recipes"])
        for name, scales, secondary in self.weights:
            if secondary is None:
                count = len(packed[name])
                secondaries = packed[scales][count:] or [None] * count
                parts = zip(packed[name], packed[scales][:count], secondaries, strict=True)
                values[name] = [_join(*part[:2], next(recipes, ""), part[2]) for part in parts]
            else:
                recipe = next(recipes, "")
                values[name] = _join(packed[name], packed[scales], recipe, packed[secondary])
        return values

    def require_types(self, packed: Values) -> None:
        """The dispatcher would raise a RuntimeError, or pass None on as a tensor."""
        for name, kind, is_optional, is_list, *_ in self._arguments:
            if is_optional and packed[name] is None:
                continue
            accepted, expected = KINDS[kind]
            for index, each in enumerate(packed[name] if is_list else [packed[name]]):
                is_left_out = each is None and is_optional and name != self.out.name
                if not is_left_out and not isinstance(each, accepted):
                    refuse_type(self.name, f"{name}[{index}]" if is_list else name, each, expected)


def declare(arguments: Iterable[Argument]) -> str:
    return ", ".join(each.declaration() for each in arguments)
