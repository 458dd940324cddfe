"""Forced plans and injected faults, for tilepipe's own tests and measurements. Not a stable API.

`mlp`, `chain`, `moe` and `grouped_gemm` take the public arguments and the fields of `Overrides`.
`workspace_size` and `route` take the arguments of any of them.
`ParallelMlp` and `ParallelChain` are the public classes with overrides added.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilepipe import _core, _parallel
from tilepipe._lowering import lower, lower_chain, lower_grouped_gemm, lower_mlp, lower_moe
from tilepipe._quantized_tensor import Weight

Plan = dict[str, Any]

RECORD_WORDS = _core.record_words
"""The int64 words in one task's record."""


@dataclasses.dataclass(frozen=True)
class Overrides:
    """What a test may force on a call. src/api/dispatch.hpp and src/plan/probe.hpp explain each."""

    plan: Plan | None = None
    workers: int | None = None
    epoch: int | None = None
    workspace: Tensor | None = None
    dropped_ticket: int = -1
    delayed_stage: int = -1
    delay_ns: int = 0
    skip_waits: bool = False
    records: Tensor | None = None
    """Zeroed int64, with `RECORD_WORDS` for each ticket and cluster rank. Its size is trusted."""

    def probe(self) -> _core.Probe | None:
        faulty = self.dropped_ticket >= 0 or self.delayed_stage >= 0 or self.skip_waits
        if not faulty and self.records is None:
            return None
        return _core.make_probe(
            self.records, self.dropped_ticket, self.delayed_stage, self.delay_ns, self.skip_waits
        )

    def lowered(self) -> _core.Overrides:
        plan = None if self.plan is None else json.dumps(self.plan)
        return _core.make_overrides(plan, self.probe(), self.workers, self.epoch)


class Route(NamedTuple):
    backend: str
    plan: Plan | None
    tuned: bool


class Step(NamedTuple):
    """One step of a parallel block's call. src/plan/parallel_plan.hpp explains the fields."""

    kind: str
    """One of "fused", "library", "sum", "copy" or "all_reduce"."""
    device: int
    tokens: int
    after: list[int]
    beside: list[int]
    layers: list[tuple[int, int, bool]]
    """Each product's inputs and outputs, and whether it has a gate."""
    plan: Plan | None
    """What a fused step of this process runs unless another plan is forced."""


class _OverriddenBlock(_parallel.ParallelBlock):
    """src/parallel/overrides.hpp explains each override."""

    def __init__(
        self,
        *arguments: Any,
        separate_memories: bool = False,
        needs_nccl: bool = False,
        favours_consumers: bool = False,
        **keywords: Any,
    ) -> None:
        self._overrides = _core.BuildOverrides(separate_memories, needs_nccl, favours_consumers)
        super().__init__(*arguments, **keywords)

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        out: Tensor | None = None,
        *,
        steps: Mapping[int, Overrides] | None = None,
        micro_batches: int | None = None,
        slowed_device: int = -1,
        delay_ns: int = 0,
        omitted_device: int = -1,
        consumers_first: bool = False,
        poisons: bool = False,
        epoch: int | None = None,
    ) -> Tensor:
        """`steps` forces plans or probes on fused steps, by their index in `self.steps()`."""
        forced = {index: each.lowered() for index, each in (steps or {}).items()}
        overrides = _core.ParallelOverrides(
            micro_batches,
            forced,
            slowed_device,
            delay_ns,
            omitted_device,
            consumers_first,
            poisons,
            epoch,
        )
        return _core.run_block_overridden(self._block.lower(x, residual, out), overrides)

    def steps(self, tokens: int) -> list[Step]:
        """What a call with that many tokens runs, in the order of submission."""
        return [
            Step(**fields, plan=None if plan is None else json.loads(_core.plan_text(plan)))
            for fields, plan in _core.steps_of(self._block, tokens)
        ]


class ParallelMlp(_OverriddenBlock, _parallel.ParallelMlp):
    pass


class ParallelChain(_OverriddenBlock, _parallel.ParallelChain):
    pass


def mlp(x: Tensor, up: Weight, down: Weight, **keywords: Any) -> Tensor:
    overrides = _take_overrides(keywords, x)
    return _run(lower_mlp(x, up, down, **keywords), overrides)


def chain(x: Tensor, weights: Sequence[Weight], **keywords: Any) -> Tensor:
    overrides = _take_overrides(keywords, x)
    return _run(lower_chain(x, weights, **keywords), overrides)


def moe(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    overrides = _take_overrides(keywords, x)
    return _run(lower_moe(x, *arguments, **keywords), overrides)


def grouped_gemm(
    inputs: Sequence[Tensor], weights: Sequence[Weight], **keywords: Any
) -> list[Tensor]:
    overrides = _take_overrides(keywords, inputs[0])
    call = lower_grouped_gemm(inputs, weights, **keywords)
    return _core.run_overridden(call, overrides.lowered(), overrides.workspace)


def workspace_size(*arguments: Any, **keywords: Any) -> int:
    return _core.workspace_size(lower(*arguments, **keywords))


def route(*arguments: Any, **keywords: Any) -> Route:
    backend, plan, tuned = _core.route(lower(*arguments, **keywords))
    return Route(backend, None if plan is None else json.loads(plan), tuned)


def candidate_plans(
    tokens: int, hidden: int, intermediate: int, activation: str, gated: bool, count: int
) -> list[Plan]:
    """The plans worth measuring on GPU 0, or else on an H100. The default comes first."""
    texts = _core.candidate_plans(tokens, hidden, intermediate, activation, gated, count)
    return [json.loads(text) for text in texts]


def expert_plans(*arguments: Any, **keywords: Any) -> list[Plan]:
    """The plans worth measuring for these arguments of `moe`. The default comes first."""
    return [json.loads(text) for text in _core.expert_plans(lower_moe(*arguments, **keywords))]


def gpu_count() -> int:
    """The GPUs that this build can use."""
    return _core.gpu_count()


def _take_overrides(keywords: dict[str, Any], x: Tensor) -> Overrides:
    names = [field.name for field in dataclasses.fields(Overrides) if field.name in keywords]
    overrides = Overrides(**{name: keywords.pop(name) for name in names})
    for name, dtype in (("workspace", torch.uint8), ("records", torch.int64)):
        tensor = getattr(overrides, name)
        if tensor is None:
            continue
        if (tensor.dtype, tensor.device) != (dtype, x.device) or not tensor.is_contiguous():
            raise ValueError(f"{name} must be a contiguous {dtype} tensor on {x.device}")
    return overrides


def _run(call: _core.Call | _core.MoeCall, overrides: Overrides) -> Tensor:
    return _core.run_overridden(call, overrides.lowered(), overrides.workspace)
