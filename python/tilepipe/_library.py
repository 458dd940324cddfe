"""The operators under torch.ops.tilepipe, through which PyTorch's tracers see a call.

Exported programs hold these schemas, so an argument may only be added, last and with a default.
A quantised weight travels as its FP8 data, its scales and its recipe. Any other weight has None
for scales and "" for a recipe.
"""

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilepipe import _autograd, _core, _fakes, _mlp_gradient
from tilepipe._arguments import refuse_type
from tilepipe._options import Options, lower_options, operator_keywords
from tilepipe._registry import define, join_weight, needs_gradient

_MLP_ARGUMENTS = (
    "Tensor x, Tensor up, Tensor down, Tensor? gate, Tensor? up_bias, Tensor? gate_bias, "
    "Tensor? down_bias, Tensor? residual, Tensor? norm_weight, Tensor? up_scales, "
    "Tensor? down_scales, Tensor? gate_scales, str[] recipes, str activation, float norm_eps"
)
_CHAIN_ARGUMENTS = "Tensor x, Tensor[] weights, Tensor?[] scales, str[] recipes, str activation"
_MOE_ARGUMENTS = (
    "Tensor x, Tensor gate_up, Tensor down, Tensor expert_ids, Tensor expert_weights, "
    "Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_scales, Tensor? down_scales, "
    "str[] recipes, str activation, bool gated, bool interleaved, float? limit, float alpha, "
    "float up_offset"
)
_GROUPED_ARGUMENTS = "Tensor[] inputs, Tensor[] weights, Tensor?[] scales, str[] recipes"
# The fields of Options. Inductor fails on an argument named `kernel`.
_OPTIONS = (
    'str scheduler="auto", str gpu_kernel="auto", bool pipelined=True, int? max_sms=None, '
    "float timeout_s=10.0"
)
# What a schema's type takes. The items of a list are checked one by one.
_TYPES: dict[str, tuple[Any, str]] = {
    "Tensor": (Tensor, "a torch.Tensor"),
    "Optional[Tensor]": (Tensor | None, "a torch.Tensor"),
    "str": (str, "a str"),
    "bool": (bool, "a bool"),
    "float": (Real, "a number"),
    "Optional[float]": (Real | None, "a number"),
}


def call(
    operation: str, arguments: Sequence[Any], out: Tensor | None, options: Options | None
) -> Tensor:
    """Calls the functional operator, or with `out`, the one that writes to it."""
    keywords = _keywords(operation, options)
    _require_types(operation, arguments)
    if not (out is None or isinstance(out, Tensor)):
        refuse_type(operation, "out", out, "a torch.Tensor")
    _autograd.refuse_tangents(operation, arguments)
    functional: Callable[..., Tensor] = getattr(torch.ops.tilepipe, operation)
    if out is None:
        return functional(*arguments, **keywords)
    if not needs_gradient([*arguments, out]):
        getattr(torch.ops.tilepipe, f"{operation}_out")(*arguments, out, **keywords)
        return out
    # `out` may be x, whose values the backward pass needs.
    x, *rest = arguments
    return _copy_result(operation, "out", functional(x.clone(), *rest, **keywords), out)


def call_grouped(
    arguments: Sequence[Any], outs: list[Tensor] | None, options: Options | None
) -> list[Tensor]:
    keywords = _keywords("grouped_gemm", options)
    _require_types("grouped_gemm", arguments)
    if outs is not None and len(outs) != len(arguments[0]):
        raise ValueError(
            f"tilepipe.grouped_gemm: got {len(arguments[0])} inputs and {len(outs)} outputs, but "
            "takes as many of each"
        )
    for index, out in enumerate(outs or []):
        if not isinstance(out, Tensor):
            refuse_type("grouped_gemm", f"outs[{index}]", out, "a torch.Tensor")
    _autograd.refuse_tangents("grouped_gemm", arguments)
    results: list[Tensor] = torch.ops.tilepipe.grouped_gemm(*arguments, **keywords)
    if outs is None:
        return results
    return [
        _copy_result("grouped_gemm", f"outs[{index}]", result, out)
        for index, (result, out) in enumerate(zip(results, outs, strict=True))
    ]


def _require_types(operation: str, arguments: Sequence[Any]) -> None:
    """The dispatcher would raise a RuntimeError, or pass None on as a tensor."""
    if is_dynamo_compiling():
        return  # It cannot read a schema, and reports the dispatcher's error itself.
    for (name, kind, is_list), value in zip(_parameters(operation), arguments, strict=True):
        accepted, expected = _TYPES[kind]
        for index, each in enumerate(value if is_list else [value]):
            if not isinstance(each, accepted):
                refuse_type(operation, f"{name}[{index}]" if is_list else name, each, expected)


@functools.cache
def _parameters(operation: str) -> list[tuple[str, str, bool]]:
    """Each positional parameter's name, its type or that of its items, and whether it is a list."""
    return [
        (each.name, str(each.type.getElementType()), True)
        if isinstance(each.type, torch.ListType)
        else (each.name, str(each.type), False)
        for each in getattr(torch.ops.tilepipe, operation).default._schema.arguments
        if not each.kwarg_only
    ]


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


def _keywords(operation: str, options: Options | None) -> dict[str, Any]:
    fields = operator_keywords(operation, options)
    return {"gpu_kernel" if name == "kernel" else name: value for name, value in fields.items()}


@functools.lru_cache(maxsize=64)
def _lowered(gpu_kernel: Any = "auto", **others: Any) -> _core.Options:
    return lower_options("Options", Options(kernel=gpu_kernel, **others))


def _joined(*parts: Sequence[Any]) -> list[Any]:
    return [join_weight(*weight) for weight in zip(*parts, strict=True)]


def _run_mlp(
    x: Tensor,
    up: Any,
    down: Any,
    gate: Any,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    up_scales: Tensor | None,
    down_scales: Tensor | None,
    gate_scales: Tensor | None,
    recipes: list[str],
    activation: str,
    norm_eps: float,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if any(recipes):
        up, down, gate = _joined((up, down, gate), (up_scales, down_scales, gate_scales), recipes)
    extras = (gate, up_bias, gate_bias, down_bias, residual, norm_weight, norm_eps)
    return _core.lower_mlp(x, up, down, activation, *extras, out, _lowered(**options)).run()


def _run_chain(
    x: Tensor,
    weights: list[Tensor],
    scales: list[Tensor | None],
    recipes: list[str],
    activation: str,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    layers = _joined(weights, scales, recipes)
    return _core.lower_chain(x, layers, activation, out, _lowered(**options)).run()


def _run_moe(
    x: Tensor,
    gate_up: Any,
    down: Any,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
    recipes: list[str],
    activation: str,
    gated: bool,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    out: Tensor | None = None,
    **options: Any,
) -> Tensor:
    if any(recipes):
        gate_up, down = _joined((gate_up, down), (gate_up_scales, down_scales), recipes)
    tensors = (x, gate_up, down, expert_ids, expert_weights)
    gating = (gated, interleaved, limit, alpha, up_offset)
    arguments = (*tensors, activation, gate_up_bias, down_bias, *gating)
    return _core.lower_moe(*arguments, out, _lowered(**options)).run()


def _run_grouped_gemm(
    inputs: list[Tensor],
    weights: list[Tensor],
    scales: list[Tensor | None],
    recipes: list[str],
    **options: Any,
) -> list[Tensor]:
    groups = _joined(weights, scales, recipes)
    return _core.lower_grouped_gemm(inputs, groups, None, _lowered(**options)).run()


def _schema(arguments: str, result: str) -> str:
    return f"({arguments}, *, {_OPTIONS}) -> {result}"


def _no_backward(name: str) -> Callable[..., Any]:
    return _autograd.without_gradient(_autograd.no_backward_message(name))


def _define_pair(
    name: str,
    arguments: str,
    run: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    run_with_history: Callable[..., Tensor],
) -> None:
    def without_result(function: Callable[..., Tensor]) -> Callable[..., None]:
        def write(*operands: Any, **options: Any) -> None:
            function(*operands, **options)

        return write

    def refuse(*_arguments: Any) -> NoReturn:
        raise RuntimeError(
            f"torch.ops.tilepipe.{name}_out has no backward pass, but an argument requires grad"
        )

    define(name, _schema(arguments, "Tensor"), run, fake, run_with_history)
    with_out = _schema(f"{arguments}, Tensor(a!) out", "()")
    define(f"{name}_out", with_out, without_result(run), without_result(fake), refuse)


_define_pair("mlp", _MLP_ARGUMENTS, _run_mlp, _fakes.mlp, _mlp_gradient.run_with_history)
_define_pair("chain", _CHAIN_ARGUMENTS, _run_chain, _fakes.chain, _no_backward("chain"))
_define_pair("moe", _MOE_ARGUMENTS, _run_moe, _fakes.moe, _no_backward("moe"))
define(
    "grouped_gemm",
    _schema(_GROUPED_ARGUMENTS, "Tensor[]"),
    _run_grouped_gemm,
    _fakes.grouped_gemm,
    _no_backward("grouped_gemm"),
)
