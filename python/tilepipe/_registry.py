"""Registers an operator under torch.ops.tilepipe."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tilepipe._torch_private import run_below_autograd

LIBRARY: Any = torch.library.Library("tilepipe", "DEF")  # type: ignore[no-untyped-call, unused-ignore]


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
        if needs_gradient(arguments):
            return run_with_history(
                lambda: run_below_autograd(operator, run, keys, arguments, keywords), *arguments
            )
        return run_below_autograd(operator, run, keys, arguments, keywords)

    LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)
