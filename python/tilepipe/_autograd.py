"""Keeps a missing derivative from turning into a silently wrong one."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilepipe import _core
from tilepipe._registry import LIBRARY, define


def no_backward_message(operation: str) -> str:
    return (
        f"tilepipe.{operation} has no backward pass. Call it under torch.no_grad() "
        "to treat its result as a constant, or use PyTorch's own layers for training."
    )


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, result: Tensor, operation: str, *_inputs: Tensor) -> Tensor:
        context.operation = operation
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *_gradients: Tensor) -> NoReturn:
        raise RuntimeError(no_backward_message(context.operation))


def forbid_backward(result: Tensor, call: _core.Operands) -> Tensor:
    """Ties `result` to the call's operands by a node whose backward raises."""
    inputs = [tensor for tensor in call.differentiable if tensor is not result]
    tied: Tensor = _ForwardOnly.apply(result, call.operation, *inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return tied


def _tensors_in(arguments: Iterable[Any]) -> list[Tensor]:
    lists = [each if isinstance(each, list) else [each] for each in arguments]
    return [each for part in lists for each in part if isinstance(each, Tensor)]


def needs_gradient(arguments: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in _tensors_in(arguments))


def refuse_tangents(operation: str, arguments: Iterable[Any]) -> None:
    """PyTorch itself would drop them."""
    if forward_ad._current_level < 0:
        return
    if any(forward_ad.unpack_dual(each).tangent is not None for each in _tensors_in(arguments)):
        raise RuntimeError(f"tilepipe.{operation} has no forward-mode derivative")


def register_no_gradient(name: str, message: str) -> None:
    """Gives an operator a backward pass that raises when it runs.

    torch.compile traces the backward pass along with the forward one, so raising at once would
    also refuse a caller who never asks for a gradient.
    """

    def describe(argument: Any) -> Any:
        if isinstance(argument, list):
            return [describe(each) for each in argument]
        return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else None

    def keep(ctx: Any, inputs: Sequence[Any], output: Any, keyword_only_inputs: Any = None) -> None:
        ctx.layouts = describe(list(inputs))

    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        def missing(needed: Any, layout: Any) -> Any:
            if isinstance(needed, list):
                return [missing(*each) for each in zip(needed, layout, strict=True)]
            if not needed:
                return None
            return torch.ops.tilepipe._no_gradient(_tensors_in(gradients), *layout, message)

        return tuple(missing(list(context.needs_input_grad), context.layouts))

    torch.library.register_autograd(f"tilepipe::{name}", backward, setup_context=keep, lib=LIBRARY)


def register_refusal(name: str) -> None:
    """Autograd cannot follow an operator that writes to an argument."""
    operator = getattr(torch.ops.tilepipe, name).default

    def refuse_or_run(*arguments: Any, **keywords: Any) -> None:
        if needs_gradient(arguments):
            raise RuntimeError(f"{operator} has no backward pass, but an argument requires grad")
        with torch._C._AutoDispatchBelowAutograd():
            operator(*arguments, **keywords)

    LIBRARY.impl(name, refuse_or_run, "Autograd")


def _raise(_gradients: list[Tensor], _shape: list[int], _dtype: torch.dtype, message: str) -> None:
    raise RuntimeError(message)


define(
    "_no_gradient",
    "(Tensor[] gradients, SymInt[] shape, ScalarType dtype, str message) -> Tensor",
    _raise,
    lambda gradients, shape, dtype, _message: gradients[0].new_empty(shape, dtype=dtype),
)
