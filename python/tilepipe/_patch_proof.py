"""Finds out what a module's method computes, by running it on symbols.

The method gets stand-ins for its module, its argument and its globals, and they refuse all that
they cannot record. So the term that comes out holds for every input, as long as the layers and
settings that the method read stay as they are. Every refusal is a ValueError with its reason.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.nn.modules import module as module_globals

from tilepipe._operations import Activation

# An operation's name, then its operands.
Term = tuple[Any, ...]
Settings = tuple[tuple[str, Any], ...]

INPUT: Term = ("input",)
CONV1D = "transformers.pytorch_utils.Conv1D"
FP8_LINEAR = "transformers.integrations.finegrained_fp8.FP8Linear"

_DROPOUT = "it has dropout and is in training mode; call model.eval() first"
_LINEAR_LAYERS = {"torch.nn.modules.linear.Linear", CONV1D, FP8_LINEAR}
_ACTIVATIONS: dict[str, Activation] = {
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.LinearActivation": "identity",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.SiLUActivation": "silu",
}


class Layer(NamedTuple):
    name: str
    kind: type[nn.Module]
    forward: Callable[..., Any]
    settings: Settings


class Premises(NamedTuple):
    """What a proof rests on."""

    layers: tuple[Layer, ...]
    settings: Settings


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def has_own(module: nn.Module, method: str) -> bool:
    """Whether the instance overrides it. Only the look-up makes torch.compile watch for that."""
    return getattr(module, method) is None or method in module.__dict__


def require_unchanged(module: nn.Module, premises: Premises) -> None:
    """Runs on every call, so it reads dictionaries rather than go through Module.__getattr__."""
    if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
        raise ValueError("a global forward hook is registered")
    if module_globals._global_backward_hooks or module_globals._global_backward_pre_hooks:
        raise ValueError("a global backward hook is registered")
    children = module._modules
    for name, kind, forward, settings in premises.layers:
        layer = children[name]
        if layer is None or type(layer) is not kind:
            raise ValueError(f"{name} has been replaced")
        if has_own(layer, "forward") or kind.forward is not forward:
            raise ValueError(f"{name} has had its forward replaced, as offloading does")
        if layer._forward_hooks or layer._forward_pre_hooks:
            raise ValueError(f"{name} has a forward hook")
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise ValueError(f"{name} has a backward hook")
        for key, value in settings:
            if getattr(layer, key) != value:
                raise ValueError(_DROPOUT if key == "training" else f"{name}.{key} has changed")
    for key, value in premises.settings:
        if getattr(module, key) != value:
            raise ValueError(_DROPOUT if key == "training" else f"{key} has changed")


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"it uses {what}, which tilepipe does not compute")


def _operand(value: object) -> Term | float:
    if isinstance(value, _Symbol):
        return value.term
    if isinstance(value, int | float):
        return value
    _refuse(f"an operand of type {type(value).__name__}")


class _Symbol:
    """A tensor of any shape and values."""

    def __init__(self, *term: Any) -> None:
        self.term = term

    def __mul__(self, other: object) -> "_Symbol":
        return _Symbol("multiply", self.term, _operand(other))

    def __add__(self, other: object) -> "_Symbol":
        return _Symbol("add", self.term, _operand(other))

    __rmul__ = __mul__
    __radd__ = __add__

    def __getitem__(self, key: object) -> "_Symbol":
        if key in ((..., slice(None, None, 2)), (..., slice(0, None, 2))):
            return _Symbol("alternate", 0, self.term)
        if key == (..., slice(1, None, 2)):
            return _Symbol("alternate", 1, self.term)
        _refuse("an index")

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", "_Symbol"]:
        if (chunks, dim) != (2, -1):
            _refuse("chunks other than halves of the last dimension")
        return _Symbol("half", 0, self.term), _Symbol("half", 1, self.term)

    def clamp(self, min: float | None = None, max: float | None = None) -> "_Symbol":
        return _Symbol("clamp", self.term, min, max)

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"Tensor.{name}")

    def _refuse_test(self, *_: object) -> NoReturn:
        _refuse("a test of a tensor's values")

    def _refuse_write(self, *_: object) -> NoReturn:
        _refuse("an in-place operation")

    __bool__ = __eq__ = __ne__ = __iter__ = _refuse_test
    __imul__ = __iadd__ = _refuse_write


def _dropout(x: _Symbol, p: float = 0.5, training: bool = True) -> _Symbol:
    if training and p != 0:
        _refuse("dropout")
    return x


class _Library:
    """Stands for torch, torch.nn and torch.nn.functional."""

    chunk = staticmethod(_Symbol.chunk)
    clamp = staticmethod(_Symbol.clamp)
    dropout = staticmethod(_dropout)

    def silu(self, x: _Symbol) -> _Symbol:
        return _Symbol("activate", "silu", x.term)

    def sigmoid(self, x: _Symbol) -> _Symbol:
        return _Symbol("sigmoid", x.term)

    def __getattr__(self, name: str) -> "_Library":
        return self if name in ("nn", "functional") else _refuse(f"torch's {name}")


class _StandIn:
    """Stands for the module."""

    def __init__(self, read: Callable[[str], object]) -> None:
        object.__setattr__(self, "read", read)

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "read")(name)

    def __setattr__(self, name: str, _value: object) -> NoReturn:
        _refuse(f"an assignment to its own {name}")


class _Recorder:
    def __init__(self, module: nn.Module, may_read: Callable[[str], bool]) -> None:
        self.module = module
        self.may_read = may_read
        self.layers: list[Layer] = []
        self.settings: dict[str, Any] = {}

    def read(self, name: str) -> object:
        value = False if name == "training" else getattr(self.module, name)
        if isinstance(value, nn.Module):
            return lambda x: self.call(name, value, x)
        if not self.may_read(name) or not isinstance(value, int | float | str | None):
            _refuse(f"its own {name}")
        self.settings[name] = value
        return value

    def call(self, name: str, layer: nn.Module, x: _Symbol) -> _Symbol:
        kind = type(layer)
        settings: Settings = ()
        if path_of(kind) in _LINEAR_LAYERS:
            result = _Symbol("linear", name, x.term)
        elif path_of(kind) in _ACTIVATIONS:
            if getattr(layer, "inplace", False):
                raise ValueError(f"{name} works in place; set its inplace to False first")
            result = _Symbol("activate", _ACTIVATIONS[path_of(kind)], x.term)
        elif type(layer) is nn.GELU:
            settings = (("approximate", layer.approximate),)
            result = _Symbol(
                "activate", "gelu_tanh" if layer.approximate == "tanh" else "gelu", x.term
            )
        elif type(layer) is nn.Dropout:
            settings, result = (("p", 0) if layer.p == 0 else ("training", False),), x
        elif kind is nn.Identity:
            result = x
        elif nn.utils.parametrize.is_parametrized(layer):
            raise ValueError(f"{name} has a parametrised weight")
        else:
            raise ValueError(f"{name} is a {path_of(kind)}, which tilepipe does not compute")
        if getattr(kind.forward, "__globals__", {}).get("__name__") != kind.__module__:
            raise ValueError(f"{name}'s class has had its forward replaced")
        self.layers.append(Layer(name, kind, kind.forward, settings))
        return result


def trace(
    module: nn.Module, method: Callable[..., Any], may_read: Callable[[str], bool]
) -> tuple[Term, Premises]:
    """What `method(module, x)` returns. Beside layers, it may read the attributes of `may_read`."""
    if not isinstance(method, FunctionType) or method.__closure__:
        raise ValueError("its code is wrapped, or calls super()")
    if method.__code__.co_argcount != 2:
        raise ValueError("it takes more than one input")
    names: dict[str, Any] = {"__builtins__": {}}
    for name in method.__code__.co_names:
        if any(method.__globals__.get(name) is each for each in (torch, nn, nn.functional)):
            names[name] = _Library()
    recorder = _Recorder(module, may_read)
    try:
        result = FunctionType(method.__code__, names)(_StandIn(recorder.read), _Symbol(*INPUT))
    except ValueError:
        raise
    except Exception as error:  # It is the model's code that fails, in any way it likes.
        raise ValueError(f"it does something that tilepipe cannot follow ({error})") from None
    if not isinstance(result, _Symbol):
        raise ValueError("it does not return one tensor")
    return result.term, Premises(tuple(recorder.layers), tuple(recorder.settings.items()))


class Gating(NamedTuple):
    """`moe`'s act(alpha * g) / alpha * (u + up_offset), with g and u held to `limit`."""

    gate: Term
    up: Term
    activation: Activation
    limit: float | None
    alpha: float
    up_offset: float


def _match_activated(term: Term) -> tuple[Term, Activation, float] | None:
    match term:
        case ("activate", activation, gate):
            return gate, activation, 1.0
        case ("multiply", gate, ("sigmoid", ("multiply", same, int() | float() as alpha))):
            return (gate, "silu", float(alpha)) if same == gate else None
    return None


def match_gating(term: Term) -> Gating | None:
    if term[0] != "multiply":
        return None
    for activated, up in (term[1:], term[:0:-1]):
        if (found := _match_activated(activated)) is None:
            continue
        gate, activation, alpha = found
        limit, up_offset = None, 0.0
        match up:
            case ("add", inner, int() | float() as offset):
                up, up_offset = inner, float(offset)
        match gate, up:
            case ("clamp", g, None, int() | float() as cap), ("clamp", u, low, high):
                if (low, high) == (-cap, cap):
                    gate, up, limit = g, u, float(cap)
        return Gating(gate, up, activation, limit, alpha, up_offset)
    return None
