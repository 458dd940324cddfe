"""Connects the operations to autograd, and keeps a missing derivative from being a wrong one."""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilepipe._registry import define, tensors_in
from tilepipe._schema import REQUIRED, Schema, Values, declare
from tilepipe._torch_private import has_saved_tensor_hooks, has_tangents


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


def forbid_backward(operation: str, result: Tensor, differentiable: list[Tensor]) -> Tensor:
    """Ties `result` to the operands that require grad, if any, by a node whose backward raises."""
    if not differentiable:
        return result
    inputs = [tensor for tensor in differentiable if tensor is not result]
    tied: Tensor = _ForwardOnly.apply(result, operation, *inputs)  # type: ignore[no-untyped-call, unused-ignore]
    return tied


def refuse_tangents(operation: str, arguments: Iterable[Any]) -> None:
    """PyTorch itself would drop them."""
    if not has_tangents():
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


class _SavedEarly(torch.autograd.Function):
    """Keeps tensors for the function that takes its empty result.

    A checkpoint stops recomputing once it has all the saved tensors, but a function saves its own
    only after it has run. Saving them ahead of the call spares a last block its second launch.
    """

    @staticmethod
    def forward(context: Any, tensors: tuple[Tensor | None, ...], anchor: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        return anchor.new_empty(0)

    @staticmethod
    def backward(_context: Any, _gradient: None) -> tuple[None, None]:
        return None, None


class Backward(NamedTuple):
    """An operation's backward pass. The forward pass keeps only its inputs.

    Attributes:
        recompute: From the output's gradient and the call's arguments, the gradients that are
            wanted, by name. They may lack their final shapes and dtypes.
        direct: For each tensor that need not be kept, its gradient from the output's alone.
    """

    recompute: Callable[[Tensor, Values, list[str]], dict[str, Tensor]]
    direct: Mapping[str, Callable[[Tensor], Tensor]] = {}


def define_backward(schema: Schema, backward: Backward) -> Callable[[Any, Values], Any]:
    """Returns what takes the call to run and the forward operator's arguments, and records it.

    The backward pass is an operator too. A compiler thus cannot move the recomputation back into
    the forward pass, and its graph does not depend on the number of chunks.
    """
    forward = [*schema.first, *schema.added]
    inputs = [each.name for each in forward if each.kind is Tensor]
    kept = [each._replace(default=REQUIRED) for each in forward if each.name not in backward.direct]
    tensors = [each._replace(is_optional=True) for each in kept if each.kind is Tensor]
    settings = [each for each in kept if each.kind is not Tensor]
    kept_names = [each.name for each in tensors + settings]
    kept_of = operator.itemgetter(*kept_names)
    own_name = f"_{schema.name}_backward"

    def run(output_gradient: Tensor, *arguments: Any) -> list[Tensor]:
        values = schema.unpack(dict(zip(kept_names, arguments[:-1], strict=True)))
        with torch.autocast(output_gradient.device.type, enabled=False):
            found = backward.recompute(output_gradient, values, arguments[-1])
        return [
            found.pop(name).to(values[name].dtype).contiguous().view(values[name].shape)
            for name in arguments[-1]
        ]

    def fake(_output_gradient: Tensor, *arguments: Any) -> list[Tensor]:
        wanted = [arguments[kept_names.index(name)] for name in arguments[-1]]
        return [each.new_empty(each.shape) for each in wanted]

    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, call: Any, *_differentiable: Tensor) -> Any:
            run_forward, saved, context.names, context.keeper = call
            if context.keeper is None:
                context.save_for_backward(*saved[: len(tensors)])
            context.settings = saved[len(tensors) :]
            return run_forward()

        @staticmethod
        def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
            needed = list(itertools.compress(context.names, context.needs_input_grad[1:]))
            saved = [*(context.keeper or context).saved_tensors, *context.settings]
            # A direct call of an operator may ask for the gradient of codes or of their scales.
            for name, scales, secondary in schema.weights:
                is_quantized = saved[kept_names.index(scales)] is not None
                if is_quantized and any(each in needed for each in (name, scales, secondary)):
                    raise RuntimeError(
                        f"tilepipe.{schema.name}: {name} is quantised, so it has no gradient"
                    )
            gradients = {}
            if wanted := [name for name in needed if name not in backward.direct]:
                found = getattr(torch.ops.tilepipe, own_name)(output_gradient, *saved, wanted)
                gradients = dict(zip(wanted, found, strict=True))
            for name, gradient_from in backward.direct.items():
                if name in needed:
                    gradients[name] = gradient_from(output_gradient)
            return None, *map(gradients.get, context.names), *[None] * (context.keeper is not None)

    def run_with_history(call: Callable[[], Tensor], values: Values) -> Any:
        # Each argument of apply() takes time, so it gets only those that require grad.
        names = [name for name in inputs if values[name] is not None and values[name].requires_grad]
        saved, differentiable, keeper = kept_of(values), [*map(values.get, names)], None
        if has_saved_tensor_hooks():
            anchor = torch.empty(0, device=values["x"].device, requires_grad=True)
            differentiable.append(token := _SavedEarly.apply(saved[: len(tensors)], anchor))  # type: ignore[no-untyped-call, unused-ignore]
            keeper = token.grad_fn
        return Recomputed.apply((call, saved, names, keeper), *differentiable)  # type: ignore[no-untyped-call, unused-ignore]

    no_second_derivative = without_gradient(
        f"tilepipe.{schema.name} has no second derivative. Use PyTorch's own layers where a "
        "gradient is itself differentiated."
    )
    text = f"(Tensor output_gradient, {declare(tensors + settings)}, str[] wanted) -> Tensor[]"
    define(own_name, text, run, fake, no_second_derivative)
    return run_with_history
