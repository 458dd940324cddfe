"""What the proof of a block's formula rests on, and the check of that before each call.

Pickles hold these tuples by their names, so a new field comes last, with a default.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules import module as module_globals

from tilepipe._patch_wrappers import LOAN_HOOKS, has_own, home_of, require_plain_forward

Settings = tuple[tuple[str, Any], ...]

AGAIN = "call tilepipe.patch again"
DROPOUT = "it has dropout and is in training mode; call model.eval(), or set the dropout to 0"


class Method(NamedTuple):
    """As a setting's value: the class has this function, and the instance none of its own."""

    function: Callable[..., Any]


class Children(NamedTuple):
    """As a setting's value: a container holds these layers and no others."""

    names: tuple[str, ...]


class Layer(NamedTuple):
    """A module that the block uses. Layers are numbered from 1, and the block itself is 0."""

    name: str
    kind: type[nn.Module]
    forward: Callable[..., Any]
    settings: Settings
    parent: int = 0


class Premises(NamedTuple):
    """`helpers` has the module, name and value of each global function that the code calls."""

    layers: tuple[Layer, ...]
    settings: Settings
    helpers: tuple[tuple[str, str, Callable[..., Any]], ...] = ()


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def layers_of(module: nn.Module, premises: Premises) -> list[Any]:
    layers: list[Any] = [module]
    for layer in premises.layers:
        layers.append(layers[layer.parent]._modules[layer.name])
    return layers


def _require_settings(owner: nn.Module, prefix: str, settings: Settings) -> None:
    for key, value in settings:
        if type(value) is Method:
            is_same = getattr(type(owner), key) is value.function and not has_own(owner, key)
        elif type(value) is Children:
            is_same = tuple(owner._modules) == value.names
        else:
            found = getattr(owner, key)
            is_same = found is None if value is None else found == value
        if not is_same:
            raise ValueError(
                DROPOUT if key == "training" else f"{prefix}{key} has changed; {AGAIN}"
            )


def _require_trackers_only() -> None:
    """FlopCounterMode's hooks only note which module is running."""
    for hooks in (module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks):
        if any(home_of(each) != "torch.utils.module_tracker" for each in hooks.values()):
            raise ValueError("a global forward hook would miss its layers; remove the hook")


def require_unchanged(module: nn.Module, premises: Premises) -> list[Any]:
    """Returns the layers, by their numbers.

    It runs on every call, so it reads dictionaries rather than go through Module.__getattr__.
    """
    if module_globals._global_forward_hooks or module_globals._global_forward_pre_hooks:
        _require_trackers_only()
    if module_globals._global_backward_hooks or module_globals._global_backward_pre_hooks:
        raise ValueError("a global backward hook would miss its layers; remove the hook")
    if premises.settings:
        _require_settings(module, "", premises.settings)
    layers: list[Any] = [module]
    for name, kind, forward, settings, parent in premises.layers:
        layer = layers[parent]._modules.get(name)
        if layer is None or type(layer) is not kind:
            raise ValueError(f"{name} is now a {path_of(type(layer))}; {AGAIN}")
        if kind.forward is not forward:
            raise ValueError(f"{name}'s class has had its forward replaced; {AGAIN}")
        if has_own(layer, "forward"):
            require_plain_forward(layer, name)
        if layer._forward_hooks or len(layer._forward_pre_hooks) > (LOAN_HOOKS in layer.__dict__):
            raise ValueError(f"{name} has a forward hook; remove it, or hook the whole block")
        if layer._backward_hooks or layer._backward_pre_hooks:
            raise ValueError(f"{name} has a backward hook; remove it, or hook the whole block")
        if kind is nn.Dropout and layer.training and layer.p != 0:
            raise ValueError(DROPOUT)
        if settings:
            _require_settings(layer, f"{name}.", settings)
        layers.append(layer)
    for home, name, helper in premises.helpers:
        if getattr(sys.modules[home], name) is not helper:
            raise ValueError(f"{home}.{name} has been replaced; {AGAIN}")
    return layers
