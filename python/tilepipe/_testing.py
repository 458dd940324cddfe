"""Forced plans and injected faults, for tilepipe's own tests and measurements. Not a stable API.

`mlp`, `chain`, `layer`, `moe` and `grouped_gemm` take the public arguments, those of `Overrides`
and a `workspace`. `layer` also takes `outs`, and returns them as a list.
`workspace_size` and `route` take the arguments of any of them. `ParallelMlp` and
`ParallelChain` are the public classes with overrides added. The C++ structs explain each override.
"""

import functools
import inspect
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilepipe import _core, _layer, _parallel
from tilepipe._experts import GROUPED_GEMM, MOE
from tilepipe._layer_fields import bind_parts, operation_for
from tilepipe._library import Operation
from tilepipe._operations import CHAIN, MLP

RECORD_WORDS = _core.testing.record_words
"""The int64 words in one task's record."""

Overrides = _core.testing.Overrides
candidate_plans = _core.testing.candidate_plans
gpu_count = _core.testing.gpu_count


class Route(NamedTuple):
    backend: str
    plan: dict[str, Any] | None
    tuned: bool


def _take_others(keywords: dict[str, Any], known: Any) -> dict[str, Any]:
    return {name: keywords.pop(name) for name in list(keywords) if name not in known}


class _OverriddenBlock(_parallel.ParallelBlock):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        public = inspect.signature(super().__init__).parameters
        self._overrides = _core.testing.BuildOverrides(**_take_others(keywords, public))
        super().__init__(*arguments, **keywords)

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None, **forced: Any
    ) -> Any:
        """`steps` maps the index of a fused step in `self.steps()` to its `Overrides`."""
        overrides = _core.testing.ParallelOverrides(**forced)
        try:
            call = _core.BlockCall(self._block, x, residual, out)
            return _core.testing.run_block(call, overrides)
        except BaseException:
            self._block.note_refusal()
            raise

    def steps(self, tokens: int) -> list[SimpleNamespace]:
        """What a call with that many tokens runs, in the order of submission."""
        return [SimpleNamespace(**each) for each in _core.testing.steps_of(self._block, tokens)]


class ParallelMlp(_OverriddenBlock, _parallel.ParallelMlp):
    pass


class ParallelChain(_OverriddenBlock, _parallel.ParallelChain):
    pass


def _run(operation: Operation[Any], *arguments: Any, **keywords: Any) -> Any:
    forced = _take_others(keywords, operation.schema.names)
    values = operation.schema.bind("_testing", arguments, keywords)
    x = values[0][0] if isinstance(values[0], list) else values[0]
    for name, dtype in (("workspace", torch.uint8), ("records", torch.int64)):
        if (tensor := forced.get(name)) is None:
            continue
        if (tensor.dtype, tensor.device) != (dtype, x.device) or not tensor.is_contiguous():
            raise ValueError(f"{name} must be a contiguous {dtype} tensor on {x.device}")
    workspace = forced.pop("workspace", None)
    return _core.testing.run(operation.lower(values), Overrides(**forced), workspace)


_OPERATIONS: tuple[Operation[Any], ...] = (MLP, CHAIN, MOE, GROUPED_GEMM)
mlp, chain, moe, grouped_gemm = (functools.partial(_run, each) for each in _OPERATIONS)


def _layer_fields(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, ...]:
    """The parts leave `keywords`."""
    names = inspect.signature(_layer.layer).parameters.keys() & keywords.keys() - {"options"}
    return bind_parts("_testing", arguments, {name: keywords.pop(name) for name in names})


def layer(*arguments: Any, **keywords: Any) -> Any:
    return _run(
        operation_for(keywords.get("block")), *_layer_fields(arguments, keywords), **keywords
    )


def _lower(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _core.Call:
    """As the first operation that takes such arguments."""
    if "block" in keywords:
        layer = operation_for(keywords["block"])
        return layer.lower(layer.schema.bind("layer", _layer_fields(arguments, keywords), keywords))
    mismatches = []
    for operation in _OPERATIONS:
        try:
            values = operation.schema.bind(operation.schema.name, arguments, keywords)
        except TypeError as mismatch:
            mismatches.append(str(mismatch))
        else:
            return operation.lower(values)
    raise TypeError("; ".join(mismatches))


def workspace_size(*arguments: Any, **keywords: Any) -> Any:
    return _lower(arguments, keywords).workspace_size()


def route(*arguments: Any, **keywords: Any) -> Route:
    return Route(*_core.testing.route(_lower(arguments, keywords)))


def expert_plans(*arguments: Any, **keywords: Any) -> Any:
    """The plans worth measuring for these arguments of `moe`. The default comes first."""
    return _core.testing.expert_plans(_lower(arguments, keywords))
