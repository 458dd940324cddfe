"""Runs an operation: directly, or as the operator under torch.ops.tilepipe that tracers see."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilepipe import _autocast, _autograd, _core, _fakes
from tilepipe._options import FIELDS, Options, checked
from tilepipe._registry import define, needs_gradient
from tilepipe._schema import Argument, Schema, Values, declare
from tilepipe._torch_private import is_any_autocast_enabled, is_traced

Result = TypeVar("Result")


def _keyword_of(field: str) -> str:
    """Inductor fails on an argument named `kernel`."""
    return "gpu_kernel" if field == "kernel" else field


_OPTIONS = declare(each._replace(name=_keyword_of(each.name)) for each in FIELDS)

_DEFAULTS = Options()._native


@functools.lru_cache(maxsize=64)
def _lowered(gpu_kernel: Any = "auto", **others: Any) -> _core.Options:
    return Options(kernel=gpu_kernel, **others)._native


class Operation(Generic[Result]):
    """All that follows from a public function's signature. Making one defines its operators.

    Args:
        function: It passes all its arguments to `call`. The extension reads them by their names.
        fake: Checks tensors with no values, and returns one as the result.
        backward: Without one, the backward pass raises.
        before_casts: Runs under autocast. It may take out and return a term to add to the result.
        fp32: The tensors that autocast makes FP32, unless they have its dtype already.
        name: Of the operator, if not the function's.
    """

    def __init__(
        self,
        function: Callable[..., Result | None],
        fake: Callable[[_fakes.Operands], Result],
        backward: _autograd.Backward | None = None,
        before_casts: Callable[[Values, torch.dtype], Tensor | None] | None = None,
        fp32: tuple[str, ...] = (),
        name: str | None = None,
    ) -> None:
        self.schema = schema = Schema(function, name)
        self._name, self._before_casts, self._fp32 = schema.name, before_casts, fp32
        self._cast = tuple(name for name in schema.inputs if name not in fp32)
        self._signature = _core.Signature(schema.name, schema.names)
        self._options_place = schema.names.index("options")
        self._out, self._returns_list = schema.out.name, schema.out.is_list
        self._takes_list = schema.first[0].is_list
        self._with_history = _autograd.define_backward(schema, backward) if backward else None
        no_backward = _autograd.without_gradient(_autograd.no_backward_message(schema.name))

        def refuse(*_arguments: Any) -> NoReturn:
            raise RuntimeError(
                f"torch.ops.tilepipe.{schema.name}_out has no backward pass, but an argument "
                "requires grad"
            )

        functional = [*schema.first, *schema.added]
        self._functional_names = self._define(schema.name, functional, fake, no_backward)
        if not self._returns_list:
            with_out = [*schema.first, schema.out, *schema.added]
            self._out_names = self._define(f"{schema.name}_out", with_out, fake, refuse)

    def lower(self, arguments: tuple[Any, ...]) -> _core.Call:
        """A validated call that has not run yet."""
        options = checked(self._name, arguments[self._options_place])._native
        return _core.Call(self._signature, arguments, options)

    def cast(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """As autocast would have them in a call."""
        values = self._named(arguments)
        if dtype := _autocast.target_dtype(arguments[0], values[self._out]):
            self._cast_values(values, dtype)
        return tuple(values.values())

    def _cast_values(self, values: Values, dtype: torch.dtype) -> None:
        _autocast.cast(values, self._cast, dtype, dtype)
        if self._fp32:
            _autocast.cast(values, self._fp32, dtype, torch.float32)

    def call(self, *arguments: Any) -> Result:
        """Takes them in the order of the signature. The plain eager call is kept short."""
        x = arguments[0]
        if self._takes_list:
            x = x[0] if x else None
        traced = is_traced(x) and x is not None
        if traced or is_any_autocast_enabled():
            return self._call_with_casts(x, arguments, traced)  # type: ignore[no-any-return]
        options = arguments[self._options_place]
        native = _DEFAULTS if options is None else checked(self._name, options)._native
        result = _core.run_or_lower(self._signature, arguments, native)
        return self._run_with_history(result, arguments) if type(result) is _core.Call else result  # type: ignore[no-any-return]

    def _named(self, arguments: tuple[Any, ...]) -> Values:
        return dict(zip(self.schema.names, arguments))  # noqa: B905, as the keyword takes time.

    def _call_with_casts(self, x: Any, arguments: tuple[Any, ...], traced: bool) -> Any:
        values, term = self._named(arguments), None
        if dtype := _autocast.target_dtype(x, values[self._out]):
            term = self._before_casts(values, dtype) if self._before_casts else None
            self._cast_values(values, dtype)
        if traced:
            result = self._call_operator(values)
        else:
            arguments = tuple(values.values())
            options = checked(self._name, values["options"])._native
            result = _core.run_or_lower(self._signature, arguments, options)
            if type(result) is _core.Call:
                result = self._run_with_history(result, arguments)
        return result if term is None else term + result

    def _run_with_history(self, call: _core.Call, arguments: tuple[Any, ...]) -> Any:
        if self._with_history is None:
            result = call.run()
            tied = [
                _autograd.forbid_backward(self._name, each, call.differentiable(index))
                for index, each in enumerate(result if self._returns_list else [result])
            ]
            return tied if self._returns_list else tied[0]
        values = self._named(arguments)
        if values[self._out] is not None:
            return self._call_operator(values)
        self.schema.pack(values)
        return self._with_history(call.run, values)

    def _call_operator(self, values: Values) -> Any:
        """Calls the functional operator, or with `out`, the one that writes to it."""
        name, out = self._name, values[self._out]
        self.schema.pack(values)
        fields = {} if values["options"] is None else checked(name, values["options"])._keywords()
        keywords = {_keyword_of(field): value for field, value in fields.items()}
        if not is_dynamo_compiling():  # It reports the dispatcher's error itself.
            self.schema.require_types(values)
        arguments = [values[each] for each in self._functional_names]
        _autograd.refuse_tangents(name, arguments)
        functional = getattr(torch.ops.tilepipe, name)
        if out is None:
            return functional(*arguments, **keywords)
        if self._returns_list:
            if len(out) != len(arguments[0]):
                raise ValueError(
                    f"tilepipe.{name}: got {len(arguments[0])} inputs and {len(out)} outputs, but "
                    "takes as many of each"
                )
            results = enumerate(functional(*arguments, **keywords))
            return [_copy_result(name, f"outs[{i}]", result, out[i]) for i, result in results]
        if not needs_gradient([*arguments, out]):
            writer = getattr(torch.ops.tilepipe, f"{name}_out")
            writer(*[values[each] for each in self._out_names], **keywords)
            return out
        # `out` may be x, whose values the backward pass needs.
        x, *rest = arguments
        return _copy_result(name, "out", functional(x.clone(), *rest, **keywords), out)

    def _define(
        self,
        name: str,
        arguments: list[Argument],
        fake: Callable[[_fakes.Operands], Result],
        without_backward: Callable[..., Any],
    ) -> tuple[str, ...]:
        """Returns the names of the operator's positional arguments."""
        schema = self.schema
        writes_out = schema.out in arguments
        # The dispatcher leaves out the last arguments if they have their defaults.
        known = arguments if writes_out else [*arguments, schema.out]
        names, defaults = [each.name for each in known], tuple(each.default for each in known)
        signature, recipes_place = _core.Signature(schema.name, names), names.index("recipes")

        def named(given: tuple[Any, ...]) -> Values:
            return dict(zip(names, given + defaults[len(given) :], strict=True))

        def run(*given: Any, **options: Any) -> Any:
            if any(given[recipes_place]):
                given = tuple(schema.unpack(named(given)).values())
            call = _core.Call(signature, given + defaults[len(given) :], _lowered(**options))
            result = call.run()
            return None if writes_out else result

        def run_fake(*given: Any, **_options: Any) -> Any:
            result = fake(_fakes.Operands(schema.name, schema.unpack(named(given))))
            return None if writes_out else result

        def run_with_history(call: Callable[[], Any], *given: Any) -> Any:
            if writes_out or self._with_history is None:
                return without_backward(call, *given)
            return self._with_history(call, named(given))

        returns = "()" if writes_out else "Tensor[]" if self._returns_list else "Tensor"
        text = f"({declare(arguments)}, *, {_OPTIONS}) -> {returns}"
        define(name, text, run, run_fake, run_with_history)
        return tuple(names[: len(arguments)])


def _copy_result(operation: str, name: str, result: Tensor, out: Tensor) -> Tensor:
    """copy_() alone would broadcast and convert."""
    label = f"tilepipe.{operation}: {name}"
    if out.dtype != result.dtype:
        raise TypeError(f"{label} is {out.dtype}, but must be {result.dtype}")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"{label} is {list(out.shape)} on {out.device}, but must be {list(result.shape)} on "
            f"{result.device}"
        )
    return out.copy_(result)
