"""Sends a dense block through `mlp`, by giving it a subclass with another forward.

A class, unlike a bound forward, holds no reference to the module. So copies and replicas use their
own weights, the model is freed without the garbage collector, and layers share compiled code.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

import tilepipe
from tilepipe._operations import Activation
from tilepipe._patch_proof import (
    CONV1D,
    FP8_LINEAR,
    INPUT,
    Premises,
    Term,
    match_gating,
    path_of,
    require_unchanged,
    trace,
)
from tilepipe._patch_weights import (
    make_trial_input,
    read_bias,
    read_fp8,
    read_tensor,
    require_input,
)


class _Projection(NamedTuple):
    name: str
    is_transposed: bool
    is_fp8: bool


class _Form(NamedTuple):
    """How a block maps to `mlp`. A merged block has the gate's rows, then up's, in `up`."""

    premises: Premises
    activation: Activation
    gate: _Projection | None
    up: _Projection
    down: _Projection
    is_merged: bool


def _match(term: Term) -> tuple[Activation, str | None, str, str, bool]:
    match term:
        case ("linear", down, ("activate", activation, ("linear", up, x))) if x == INPUT:
            return activation, None, up, down, False
        case ("linear", down, hidden):
            match match_gating(hidden):
                case (("linear", gate, x), ("linear", up, same), activation, None, 1.0, 0.0):
                    if x == same == INPUT:
                        return activation, gate, up, down, False
                case (("half", 0, ("linear", both, x)), up, activation, None, 1.0, 0.0):
                    if x == INPUT and up == ("half", 1, ("linear", both, x)):
                        return activation, None, both, down, True
    raise ValueError("it computes neither down(act(gate(x)) * up(x)) nor down(act(up(x)))")


def _prove(module: nn.Module) -> _Form:
    def projection(name: str) -> _Projection:
        path = path_of(type(module._modules[name]))
        return _Projection(name, is_transposed=path == CONV1D, is_fp8=path == FP8_LINEAR)

    # No other setting belongs to a plain block. One that reads any is a look-alike in some mode.
    term, premises = trace(
        module, type(module).forward, lambda name: name == "training" or "dropout" in name
    )
    activation, gate, up, down, is_merged = _match(term)
    gate_projection = None if gate is None else projection(gate)
    return _Form(premises, activation, gate_projection, projection(up), projection(down), is_merged)


def _read(
    module: nn.Module, projection: _Projection, x: Tensor, merged: bool = False
) -> tuple[Any, Tensor | None]:
    layer: Any = module._modules[projection.name]
    if projection.is_fp8:
        return read_fp8(layer, "weight", x, merged=merged), read_bias(layer, x)
    weight = read_tensor(layer, "weight", x, x.dtype)
    return weight.T if projection.is_transposed else weight, read_bias(layer, x)


def _run(module: nn.Module, form: _Form, x: Tensor) -> Tensor:
    require_unchanged(module, form.premises)
    require_input(x)
    up, up_bias = _read(module, form.up, x, form.is_merged)
    down, down_bias = _read(module, form.down, x)
    gate = gate_bias = None
    if form.gate is not None:
        gate, gate_bias = _read(module, form.gate, x)
    elif form.is_merged:
        gate, up = up.chunk(2)
        if up_bias is not None:
            gate_bias, up_bias = up_bias.chunk(2)
    return tilepipe.mlp(
        x,
        up,
        down,
        activation=form.activation,
        gate=gate,
        up_bias=up_bias,
        gate_bias=gate_bias,
        down_bias=down_bias,
    )


@functools.cache
def _loading_class(original: type[nn.Module]) -> type[nn.Module]:
    def load_state(module: nn.Module, state: dict[str, Any]) -> None:
        module.__class__ = original
        module.__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        with contextlib.suppress(ValueError):
            _adopt(module, _prove(module))

    return type(original.__name__, (original,), {"__setstate__": load_state})


def _new_block(original: Any) -> nn.Module:
    """Pickles hold this name and the original class, but no proof. Loading proves it again."""
    return object.__new__(_loading_class(original))


@functools.cache
def _patched_class(original: Any, proven: Callable[..., Any], form: _Form) -> type[nn.Module]:
    input_name = proven.__code__.co_varnames[1]

    def forward(self: nn.Module, *inputs: Any, **named: Any) -> Any:
        # A wrapper that was put on later may still hold this function after unpatch.
        if type(self) is patched and original.forward is proven and len(inputs) + len(named) == 1:
            try:
                return _run(self, form, inputs[0] if inputs else named[input_name])
            except (KeyError, TypeError, ValueError):
                pass  # Refused before any launch. The original computes it, or names the fault.
        return original.forward(self, *inputs, **named)

    def reduce(self: nn.Module, _protocol: int) -> tuple[Any, ...]:
        return _new_block, (original,), self.__getstate__()  # type: ignore[no-untyped-call, unused-ignore]

    members = {"forward": forward, "__reduce_ex__": reduce, "_tilepipe_original": original}
    # transformers and accelerate pick modules by the names of their classes.
    patched = type(original.__name__, (original,), members)
    return patched


def _adopt(module: nn.Module, form: Any) -> None:
    original: Any = type(module)
    module.__class__ = _patched_class(original, original.forward, form)


def patch_dense(module: nn.Module) -> None:
    form = _prove(module)
    first = module._modules[form.up.name]
    weight = getattr(first, "weight", None)
    _run(module, form, make_trial_input(weight, 0 if form.up.is_transposed else -1))
    _adopt(module, form)


def unpatch_dense(module: nn.Module) -> None:
    if (original := vars(type(module)).get("_tilepipe_original")) is not None:
        module.__class__ = original
