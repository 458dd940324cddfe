"""Stand-ins for tensors and for torch. They record a term, and refuse all that they cannot."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from tilepipe._operations import Activation

# An operation's name, then its operands. A layer is named by its number.
Term = tuple[Any, ...]

INPUT: Term = ("input", 0)
REWRITE = "leave it unpatched, or call tilepipe from a forward of your own"


class Refusal(BaseException):
    """It is no Exception, so that the traced code cannot catch it and go on."""

    def __init__(self, what: str, remedy: str = REWRITE) -> None:
        self.what, self.remedy, self.place = what, remedy, ""

    def __str__(self) -> str:
        return f"it uses {self.what}{self.place}, which tilepipe does not compute; {self.remedy}"


def parts_of(term: object) -> Iterator[Term]:
    if isinstance(term, tuple):
        yield term
        for operand in term:
            yield from parts_of(operand)


def _refusing(what: str) -> Callable[..., NoReturn]:
    def refuse(*_arguments: object, **_keywords: object) -> NoReturn:
        raise Refusal(what)

    return refuse


def _operand(value: object) -> Term | float:
    if isinstance(value, Symbol):
        return value.term
    if isinstance(value, Parameter):
        return value.term
    if isinstance(value, int | float):
        return value
    raise Refusal(f"an operand of type {type(value).__name__}")


class _Dtype:
    """The one that a call's inputs and weights all have."""

    def __eq__(self, other: object) -> bool:
        if other is not self and other is not torch.int8:
            raise Refusal(f"a test for {other}")
        return other is self


_DTYPE = _Dtype()


class Parameter:
    """A linear layer's weight or bias."""

    def __init__(self, layer: int, name: str, has_bias: Callable[[], bool]) -> None:
        self.term, self.has_bias = (name, layer), has_bias

    @property
    def T(self) -> "Parameter":
        if self.term[0] != "weight":
            raise Refusal("a transpose")
        return Parameter(self.term[1], "transpose", self.has_bias)

    dtype = _DTYPE

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"{self.term[0]}.{name}")

    __bool__ = __eq__ = __ne__ = _refusing("a test of a weight's values")


class Symbol:
    """A tensor of any shape and values."""

    def __init__(self, *term: Any) -> None:
        self.term = term
        self.has_views = False

    def __mul__(self, other: object) -> "Symbol":
        return Symbol("multiply", self.term, _operand(other))

    def __add__(self, other: object) -> "Symbol":
        match self.term, _operand(other):
            case ("product", layer, x), ("bias", same) if same == layer:
                return Symbol("linear", layer, x)
        return Symbol("add", self.term, _operand(other))

    __rmul__ = __mul__
    __radd__ = __add__

    def __matmul__(self, other: object) -> "Symbol":
        if not isinstance(other, Parameter) or other.term[0] != "transpose":
            raise Refusal("a product with something else than a linear layer's weight")
        return Symbol("product" if other.has_bias() else "linear", other.term[1], self.term)

    def __getitem__(self, key: object) -> "Symbol":
        self.has_views = True
        if key in ((..., slice(None, None, 2)), (..., slice(0, None, 2))):
            return Symbol("alternate", 0, self.term)
        if key == (..., slice(1, None, 2)):
            return Symbol("alternate", 1, self.term)
        raise Refusal("an index")

    def chunk(self, chunks: int, dim: int = 0) -> tuple["Symbol", "Symbol"]:
        if (chunks, dim) != (2, -1):
            raise Refusal("chunks other than halves of the last dimension")
        self.has_views = True
        return Symbol("half", 0, self.term), Symbol("half", 1, self.term)

    def clamp(self, min: float | None = None, max: float | None = None) -> "Symbol":
        if not all(isinstance(bound, int | float | None) for bound in (min, max)):
            raise Refusal("a clamp to a tensor")
        return Symbol("clamp", self.term, min, max)

    def sigmoid(self) -> "Symbol":
        return Symbol("sigmoid", self.term)

    @property
    def dtype(self) -> _Dtype:
        if any(part[0] == "norm" for part in parts_of(self.term)):
            raise Refusal("the dtype of a norm's result")  # Autocast makes that FP32.
        return _DTYPE

    def to(self, dtype: object) -> "Symbol":
        if dtype is not self.dtype:
            raise Refusal("a cast")
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise Refusal(f"Tensor.{name}")

    __bool__ = __eq__ = __ne__ = __lt__ = __gt__ = _refusing("a test of a tensor's values")
    __iter__ = __len__ = _refusing("a tensor's length")
    __imul__ = __iadd__ = __setitem__ = _refusing("an in-place operation")
    __sub__ = __rsub__ = __neg__ = _refusing("a subtraction")
    __truediv__ = __rtruediv__ = _refusing("a division")
    __pow__ = _refusing("a power")


def activate(activation: Activation, x: Symbol, inplace: bool = False) -> Symbol:
    if not inplace:
        return Symbol("activate", activation, x.term)
    if x.term[0] != "linear" or x.has_views:
        raise Refusal("an activation in place on a shared tensor", "set its inplace to False")
    x.term = ("activate", activation, x.term)
    return x


def _gelu(input: Symbol, approximate: str = "none") -> Symbol:
    if approximate not in ("none", "tanh"):
        raise Refusal(f"the GELU {approximate!r}")
    return activate("gelu_tanh" if approximate == "tanh" else "gelu", input)


def _dropout(input: Symbol, p: float = 0.5, training: bool = True, inplace: bool = False) -> Symbol:
    if training and p != 0:
        raise Refusal("dropout", "set the dropout to 0")
    return input


def _linear(input: Symbol, weight: Parameter, bias: Parameter | None = None) -> Symbol:
    product = input @ weight.T
    return product if bias is None else product + bias


FUNCTIONS: dict[object, Callable[..., Any]] = {
    nn.functional.dropout: _dropout,
    nn.functional.gelu: _gelu,
    nn.functional.linear: _linear,
    nn.functional.relu: lambda x, inplace=False: activate("relu", x, inplace),
    nn.functional.sigmoid: Symbol.sigmoid,
    nn.functional.silu: lambda x, inplace=False: activate("silu", x, inplace),
    torch.chunk: Symbol.chunk,
    torch.clamp: Symbol.clamp,
    torch.relu: lambda x: activate("relu", x),
    torch.sigmoid: Symbol.sigmoid,
}
LIBRARIES = (torch, nn, nn.functional)


class Library:
    """Stands for one of `LIBRARIES`."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __getattr__(self, name: str) -> object:
        value = getattr(self._library, name, None)
        if any(value is each for each in LIBRARIES):
            return Library(value)
        if value is torch.Tensor or value is torch.int8:  # No call has that dtype.
            return value
        if callable(value) and value in FUNCTIONS:
            return FUNCTIONS[value]
        raise Refusal(f"{self._library.__name__}.{name}")


def is_instance(value: object, kind: object) -> bool:
    if not isinstance(value, Symbol | Parameter) or kind is not torch.Tensor:
        raise Refusal("a test of a type")
    return True
