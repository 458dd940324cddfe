"""What all operators under torch.ops.tilepipe share: their registration, and weights as tensors."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tilepipe._quantized_tensor import QuantizedTensor

LIBRARY: Any = torch.library.Library("tilepipe", "DEF")  # type: ignore[no-untyped-call, unused-ignore]

_BACK_ENDS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)


def tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    lists = [each if isinstance(each, list) else [each] for each in arguments]
    return [each for part in lists for each in part if isinstance(each, Tensor)]


def needs_gradient(arguments: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(arguments))


def define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    run_with_history: Callable[..., Any],
) -> None:
    """If an argument needs a gradient, `run_with_history` gets the call, then the arguments."""
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilepipe::{name}", fake, lib=LIBRARY)
    operator = getattr(torch.ops.tilepipe, name).default

    # torch.library.register_autograd would add several times the cost of a launch.
    def at_autograd(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        keys = keys & torch._C._after_autograd_keyset

        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                if keys.highestPriorityTypeId() in _BACK_ENDS:
                    return run(*arguments, **keywords)
                return operator.redispatch(keys, *arguments, **keywords)

        if needs_gradient(arguments):
            return run_with_history(below_autograd, *arguments)
        return below_autograd()

    LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)


def split_weights(weights: Iterable[Any]) -> tuple[list[Any], list[Tensor | None], list[str]]:
    """The weights' data, their scales and their recipes. A quantised weight is a constant."""
    parts = [
        (each.data.detach(), each.scales.detach(), each.recipe)
        if isinstance(each, QuantizedTensor)
        else (each, None, "")
        for each in weights
    ]
    return [part[0] for part in parts], [part[1] for part in parts], [part[2] for part in parts]


def join_weight(data: Any, scales: Tensor | None, recipe: Any) -> Any:
    return data if scales is None else QuantizedTensor._unchecked(data, scales, recipe)
