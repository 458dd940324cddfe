"""Takes over vLLM's layers of 4-bit weights as they load.

vLLM's kernels repack the codes in orders of their own. There is no room for two copies, so a layer
in our order is ours at every token count.
"""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from tilepipe._agreement import Declined, Fates, reason_of
from tilepipe._graph_rewrite import Read
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import INT4, Recipe

# On a layer, for each weight: its recipe, and the names of its codes, scales and secondary tensor.
_TAKEN = "_tilepipe_packed"


class Family(NamedTuple):
    """The objects of vLLM's, called owners here, that repack and run one kind of layer."""

    bases: tuple[type, ...]
    """Every owner runs the constructor of one of these."""
    noun: str
    is_packed: Callable[[Any], bool]
    """Of an owner."""
    take: Callable[[Any, Any], None]
    """Repacks a layer and makes its owner run tilepipe. It declines before it changes either."""
    compare: Callable[[Any, Any, Any, Any], None]
    """Gets an owner and a layer that were taken, and the same of vLLM's."""


def is_taken(layer: nn.Module) -> bool:
    return hasattr(layer, _TAKEN)


def note_taken(layer: nn.Module, *weights: tuple[Recipe, str, str, str | None]) -> None:
    setattr(layer, _TAKEN, weights)


def packed_weights(layer: nn.Module, read: Read = lambda tensor: tensor) -> list[QuantizedTensor]:
    def weight(recipe: Recipe, codes: str, steps: str, other: str | None) -> QuantizedTensor:
        data, scales = read(getattr(layer, codes)), read(getattr(layer, steps))
        secondary = read(getattr(layer, other)) if other else None
        if recipe == "nvfp4" and secondary is not None:
            secondary = secondary.view(*data.shape[:-2], 1, 1)
        return QuantizedTensor._unchecked(data, scales, recipe, secondary)

    return [weight(*each) for each in getattr(layer, _TAKEN)]


def int4_recipe(group_size: int, inputs: int) -> Recipe:
    size = group_size if 0 < group_size < inputs else None
    if size not in INT4:
        raise Declined(f"the groups have {size} columns")
    recipe: Recipe = INT4[size]
    return recipe


def require_aligned(inputs: int, outputs: int) -> None:
    if inputs % 32 or outputs % 8:
        raise Declined("the weights' rows are not multiples of 16 bytes")


def _twins_of(owner: Any, layer: nn.Module) -> tuple[Any, nn.Module]:
    def cloned(parameter: Any) -> Any:
        twin = Tensor._make_subclass(type(parameter), parameter.data.clone(), False)
        vars(twin).update(vars(parameter))
        return twin

    twin, other = copy.copy(layer), copy.copy(owner)
    twin._parameters = {n: p if p is None else cloned(p) for n, p in layer._parameters.items()}
    twin._buffers, twin._modules = dict(layer._buffers), dict(layer._modules)
    if getattr(layer, "quant_method", None) is owner:
        twin.quant_method = other
    return other, twin


@torch.no_grad()
def _compare(family: Family, owner: Any, layer: nn.Module) -> None:
    """Each side repacks a copy."""
    family.take(*(ours := _twins_of(owner, layer)))
    type(owner).process_weights_after_loading(*(theirs := _twins_of(owner, layer)))
    family.compare(*ours, *theirs)


@contextmanager
def taking_packed(family: Family, fates: Fates) -> Iterator[None]:
    """Around the loading of a model. A reload then repacks the same layers in the same way."""
    objections: dict[Hashable, str | None] = {}

    def process(owner: Any, layer: nn.Module) -> None:
        layouts = [(n, each.shape, each.dtype) for n, each in layer.named_parameters(recurse=False)]
        kind = type(owner), type(layer), repr(getattr(owner, "config", None)), *layouts
        # A reload finds the owner changed, so the first answer stands.
        if (kind := vars(owner).setdefault("_tilepipe_kind", kind)) not in objections:
            try:
                _compare(family, owner, layer)
                objections[kind] = None
            except Exception as error:  # The engine's kernels may raise anything.
                objections[kind] = reason_of(error)
        if (reason := objections[kind]) is None:
            family.take(owner, layer)
        else:
            type(owner).process_weights_after_loading(owner, layer)
        fates[family.noun, f"left to vLLM, as {reason}" if reason else "taken"] += 1

    def watching(initialize: Callable[..., None]) -> Callable[..., None]:
        def initialize_and_watch(owner: Any, *arguments: Any, **keywords: Any) -> None:
            initialize(owner, *arguments, **keywords)
            if family.is_packed(owner):
                owner.process_weights_after_loading = functools.partial(process, owner)

        return initialize_and_watch

    with ExitStack() as patches:
        for base in family.bases:
            patches.enter_context(patch.object(base, "__init__", watching(vars(base)["__init__"])))
        yield
