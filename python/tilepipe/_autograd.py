"""Keeps a missing derivative from turning into a silently wrong one."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilepipe import _core
from tilepipe._registry import define, tensors_in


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


def refuse_tangents(operation: str, arguments: Iterable[Any]) -> None:
    """PyTorch itself would drop them."""
    if forward_ad._current_level < 0:
        return
    unpack: Any = forward_ad.unpack_dual
    if any(unpack(each).tangent is not None for each in tensors_in(arguments)):
        raise RuntimeError(f"tilepipe.{operation} has no forward-mode derivative")


class _NoGradient(torch.autograd.Function):
    """torch.compile traces the backward pass along with the forward one. Raising at once would
    refuse a caller who never asks for a gradient, so an operator raises when it runs.
    """

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], message: str, *inputs: Tensor) -> Any:
        context.message = message
        context.layouts = [(each.shape, each.dtype) for each in inputs]
        result = run()
        return tuple(result) if isinstance(result, list) else result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        missing = [
            torch.ops.tilepipe._no_gradient(gradients, *layout, context.message) if needed else None
            for layout, needed in zip(context.layouts, context.needs_input_grad[2:], strict=True)
        ]
        return None, None, *missing


def without_gradient(message: str) -> Callable[..., Any]:
    """The history of an operator whose backward pass raises."""

    def run_with_history(run: Callable[[], Any], *arguments: Any) -> Any:
        result = _NoGradient.apply(run, message, *tensors_in(arguments))  # type: ignore[no-untyped-call, unused-ignore]
        return list(result) if isinstance(result, tuple) else result

    return run_with_history


def _raise(_gradients: list[Tensor], _shape: list[int], _dtype: torch.dtype, message: str) -> None:
    raise RuntimeError(message)


define(
    "_no_gradient",
    "(Tensor[] gradients, SymInt[] shape, ScalarType dtype, str message) -> Tensor",
    _raise,
    lambda gradients, shape, dtype, _message: gradients[0].new_empty(shape, dtype=dtype),
    lambda run, *_arguments: run(),
)
