"""Finds out what a module's method computes, by running it on symbols.

The method gets stand-ins for its module, its arguments and its globals, and so does each layer and
helper that it calls. The term that comes out thus holds for every input, as long as the layers and
settings that were read stay as they are. Every refusal is a ValueError with its reason.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NoReturn

from torch import nn

from tilepipe._operations import Activation
from tilepipe._patch_proof import Children, Layer, Method, Premises, path_of
from tilepipe._patch_symbols import (
    FUNCTIONS,
    LIBRARIES,
    REWRITE,
    Library,
    Parameter,
    Refusal,
    Symbol,
    Term,
    activate,
    is_instance,
)
from tilepipe._patch_weights import LINEAR_LAYERS, has_own_fp8
from tilepipe._patch_wrappers import home_of

_ACTIVATIONS: dict[str, Activation] = {
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.LinearActivation": "identity",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.models.bloom.modeling_bloom.BloomGelu": "gelu_tanh",
}
_BUILTINS = {"enumerate": enumerate, "isinstance": is_instance, "len": len, "range": range}
# Their answers are fixed once their library is imported.
_QUERIES = {("diffusers.utils.import_utils", "is_torch_npu_available")}
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_Constant = int | float | str | None


class _StandIn:
    """Stands for a module. All that it knows is in its recorder, out of the traced code's reach."""

    def __init__(self, recorder: "_Recorder", number: int) -> None:
        object.__setattr__(self, "place", (recorder, number))

    def __getattribute__(self, name: str) -> object:
        recorder, number = _place_of(self)
        return recorder.read(number, name)

    def __call__(self, *inputs: object, **named: object) -> object:
        recorder, number = _place_of(self)
        return recorder.call(number, inputs, named)

    def __iter__(self) -> Iterator[object]:
        recorder, number = _place_of(self)
        return iter(recorder.children(number))

    def __getitem__(self, index: int) -> object:
        return [each for each in self][index]  # noqa: C416, as list() would ask for its length.

    def __bool__(self) -> NoReturn:
        raise Refusal("a test of a layer")

    def __setattr__(self, name: str, _value: object) -> NoReturn:
        raise Refusal(f"an assignment to its own {name}")


def _place_of(stand_in: _StandIn) -> tuple["_Recorder", int]:
    place: tuple[_Recorder, int] = object.__getattribute__(stand_in, "place")
    return place


class _Globals(dict[str, Any]):
    def __init__(self, recorder: "_Recorder", real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.recorder, self.real = recorder, real

    def __missing__(self, name: str) -> object:
        if name not in self.real:
            if name in _BUILTINS:
                return _BUILTINS[name]
            raise Refusal(f"Python's {name}()")
        value = self.real[name]
        if any(value is each for each in LIBRARIES):
            return Library(value)
        if inspect.isroutine(value) and value in FUNCTIONS:
            return FUNCTIONS[value]
        if (home_of(value), name) in _QUERIES:
            return value
        if isinstance(value, FunctionType):
            self.recorder.helpers[self.real["__name__"], name] = value
            return lambda *inputs, **named: self.recorder.run(value, inputs, named)
        if name == "VARIANT_KWARG_KEYS" and self.real["__name__"].startswith("peft."):
            return tuple(value)
        raise Refusal(f"the global {name}")


class _Recorder:
    def __init__(self, module: nn.Module, training: bool) -> None:
        self.training = training
        self.modules = [module]
        self.numbers: dict[tuple[int, str], int] = {}
        self.labels = [""]
        self.settings: list[dict[str, Any]] = [{}]
        self.helpers: dict[tuple[str, str], Callable[..., Any]] = {}
        self.weights_read: set[int] = set()

    def premises(self) -> Premises:
        layers = []
        for (parent, name), number in self.numbers.items():
            kind, settings = type(self.modules[number]), tuple(self.settings[number].items())
            layers.append(Layer(name, kind, kind.forward, settings, parent))
        helpers = tuple((*place, helper) for place, helper in self.helpers.items())
        return Premises(tuple(layers), tuple(self.settings[0].items()), helpers)

    def run(self, function: object, inputs: tuple[object, ...], named: dict[str, object]) -> object:
        if not isinstance(function, FunctionType) or function.__closure__:
            raise Refusal("code that is wrapped, or calls super()")
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not all(isinstance(each, _Constant) for each in defaults):
            raise Refusal("an argument whose default is an object")
        names = _Globals(self, function.__globals__)
        twin = FunctionType(function.__code__, names, None, function.__defaults__)
        twin.__kwdefaults__ = function.__kwdefaults__
        result = twin(*inputs, **named)
        if len(names) > 1:
            raise Refusal("an assignment to a global")
        return result

    def child(self, parent: int, name: str) -> _StandIn:
        if (parent, name) not in self.numbers:
            layer = self.modules[parent]._modules[name]
            assert layer is not None
            self.numbers[parent, name] = len(self.modules)
            self.modules.append(layer)
            self.labels.append(f"{self.labels[parent]}.{name}".lstrip("."))
            self.settings.append({})
        return _StandIn(self, self.numbers[parent, name])

    def children(self, number: int) -> list[_StandIn]:
        module = self.modules[number]
        if not any(getattr(type(module), "__iter__", None) is k.__iter__ for k in _CONTAINERS):
            raise Refusal(f"the items of {self.labels[number] or 'itself'}")
        self.settings[number]["_modules"] = Children(tuple(module._modules))
        return [self.child(number, name) for name in module._modules]

    def read(self, number: int, name: str) -> object:
        module, settings = self.modules[number], self.settings[number]
        value = self.training if name == "training" else getattr(module, name)
        is_parameter = isinstance(module, nn.Linear) and value is module._parameters.get(name)
        if is_parameter and (value is not None or has_own_fp8(module, name)):
            return self.parameter(number, name)
        if isinstance(value, nn.Module) and module._modules.get(name) is value:
            return self.child(number, name)
        if isinstance(value, _Constant):
            settings[name] = value
            return value
        if inspect.isroutine(value) and value in FUNCTIONS:
            settings[name] = value
            return FUNCTIONS[value]
        if isinstance(value, MethodType) and value.__func__ is getattr(type(module), name, None):
            settings[name] = Method(function := value.__func__)
            own = _StandIn(self, number)
            return lambda *inputs, **named: self.run(function, (own, *inputs), named)
        raise Refusal(f"its own {name}")

    def parameter(self, number: int, name: str) -> Parameter:
        layer = self.modules[number]
        weight = layer._parameters.get("weight")
        is_narrow = weight is not None and weight.element_size() == 1
        if name not in ("weight", "bias") or is_narrow:
            raise Refusal(f"the {name} of a quantised or extended layer")
        self.weights_read.add(number)
        return Parameter(number, name, lambda: self.read(number, "bias") is not None)

    def call(self, number: int, inputs: tuple[Any, ...], named: dict[str, object]) -> object:
        layer = self.modules[number]
        try:
            return self._call(number, layer, inputs, named)
        except Refusal as refusal:
            if type(layer).__module__.startswith("peft.") and not getattr(layer, "merged", True):
                refusal.what, refusal.place = "an adapter that is not merged", ""
                refusal.remedy = "call merge_adapter() or merge_and_unload(), then patch again"
            refusal.place = refusal.place or f" in {self.labels[number]}, a {path_of(type(layer))}"
            raise

    def _call(
        self, number: int, layer: nn.Module, inputs: tuple[Any, ...], named: dict[str, object]
    ) -> object:
        kind = type(layer)
        if kind.__call__ is not nn.Module.__call__:
            raise Refusal("a __call__ of its own")
        if nn.utils.parametrize.is_parametrized(layer):
            raise Refusal("a parametrised weight", "call remove_parametrizations on it")
        if kind.__module__.startswith("gptqmodel.nn_") and path_of(kind) not in LINEAR_LAYERS:
            remedy = 'keep that, or load with the backend "torch" (GPTQ) or "torch_awq"'
            raise Refusal("a fused kernel of gptqmodel", remedy)
        # Others are known by their code, and these by their names.
        is_linear = path_of(kind) in LINEAR_LAYERS
        is_norm, is_idle = kind is nn.LayerNorm, kind is nn.Dropout or kind is nn.Identity
        if not (is_linear or is_norm or is_idle or path_of(kind) in _ACTIVATIONS):
            return self.run(kind.forward, (_StandIn(self, number), *inputs), named)
        if home_of(kind.forward) != kind.__module__:
            raise Refusal("a class that has had its forward replaced", "restore that forward")
        if named or len(inputs) != 1 or not isinstance(x := inputs[0], Symbol):
            raise Refusal("other arguments than one tensor")
        if is_linear or is_norm:
            return Symbol("linear" if is_linear else "norm", number, x.term)
        return x if is_idle else activate(_ACTIVATIONS[path_of(kind)], x)


def input_names(method: Any) -> tuple[str, ...]:
    """Its arguments without defaults, but for the module."""
    if not isinstance(method, FunctionType):
        return ()
    code = method.__code__
    return code.co_varnames[1 : code.co_argcount - len(method.__defaults__ or ())]


def _trace_in_mode(module: nn.Module, method: Any, training: bool) -> tuple[Term, _Recorder]:
    recorder = _Recorder(module, training)
    symbols = [Symbol("input", index) for index, _ in enumerate(input_names(method))]
    try:
        result = recorder.run(method, (_StandIn(recorder, 0), *symbols), {})
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None
    except Exception as error:  # It is the model's code that fails, in any way it likes.
        raise ValueError(
            f"its code does more than apply layers to tensors, and fails on symbols with "
            f"{type(error).__name__}; {REWRITE}"
        ) from error
    if not isinstance(result, Symbol):
        raise ValueError(f"it does not return one tensor; {REWRITE}")
    return result.term, recorder


def trace(module: nn.Module, method: Any) -> tuple[Term, Premises, set[int]]:
    """What `method(module, *inputs)` returns, and the layers whose weights it looked at."""
    term, recorder = _trace_in_mode(module, method, training=False)
    # With a dropout of zero, both modes are the same. A model must then not change its bits between
    # sampling in one and learning in the other.
    if any("training" in settings for settings in recorder.settings):
        with contextlib.suppress(ValueError):
            same, other = _trace_in_mode(module, method, training=True)
            if same == term and other.numbers == recorder.numbers:
                recorder.helpers |= other.helpers
                for settings, more in zip(recorder.settings, other.settings, strict=True):
                    settings |= more
                    settings.pop("training", None)
    return term, recorder.premises(), recorder.weights_read
