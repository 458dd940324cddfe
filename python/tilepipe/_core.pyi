from collections.abc import Callable, Iterable
from typing import Any, overload

from torch import Tensor

from tilepipe._quantized_tensor import Weight

version: str
record_words: int
default_tune_budget_s: float

class Options: ...
class Probe: ...
class Overrides: ...
class Plan: ...

class Operands:
    @property
    def needs_gradient(self) -> bool: ...
    @property
    def differentiable(self) -> list[Tensor]: ...
    @property
    def operation(self) -> str: ...

class Call(Operands):
    def run(self) -> Tensor: ...

class MoeCall(Operands):
    def run(self) -> Tensor: ...

class GroupedCall:
    @property
    def needs_gradient(self) -> bool: ...
    def group(self, index: int) -> Operands: ...
    def run(self) -> list[Tensor]: ...

def make_options(
    scheduler: str, kernel: str, pipelined: bool, max_sms: int | None, timeout_s: float
) -> Options: ...
def quantize(
    weight: Tensor,
    recipe: str,
    format: str,
    out: tuple[Tensor, Tensor],
    transposed: tuple[Tensor, Tensor] | None,
) -> None: ...
def dequantize(source: tuple[Tensor, Tensor], recipe: str, format: str, out: Tensor) -> None: ...
def lower_mlp(
    x: Tensor,
    up: Weight,
    down: Weight,
    activation: str,
    gate: Weight | None,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_eps: float,
    out: Tensor | None,
    options: Options,
) -> Call: ...
def lower_chain(
    x: Tensor, weights: Iterable[Weight], activation: str, out: Tensor | None, options: Options
) -> Call: ...
def lower_moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    gated: bool,
    interleaved: bool,
    limit: float | None,
    alpha: float,
    up_offset: float,
    out: Tensor | None,
    options: Options,
) -> MoeCall: ...
def lower_grouped_gemm(
    inputs: Iterable[Tensor],
    weights: Iterable[Weight],
    outs: Iterable[Tensor] | None,
    options: Options,
) -> GroupedCall: ...
def check() -> None: ...
def activation_gradient(
    activation: str, up: Tensor, gate: Tensor | None, hidden: Tensor, wants_hidden: bool
) -> None: ...
def tune(call: Call | MoeCall, budget_s: float) -> dict[str, Any]: ...
def make_probe(
    records: Tensor | None, dropped_ticket: int, delayed_stage: int, delay_ns: int, skip_waits: bool
) -> Probe: ...
def make_overrides(
    plan: str | None, probe: Probe | None, workers: int | None, epoch: int | None
) -> Overrides: ...
@overload
def run_overridden(
    call: Call | MoeCall, overrides: Overrides, workspace: Tensor | None
) -> Tensor: ...
@overload
def run_overridden(
    call: GroupedCall, overrides: Overrides, workspace: Tensor | None
) -> list[Tensor]: ...
def plan_text(plan: Plan) -> str: ...
def workspace_size(call: Call | MoeCall | GroupedCall) -> int: ...
def route(call: Call | MoeCall | GroupedCall) -> tuple[str, str | None, bool]: ...
def candidate_plans(
    tokens: int, hidden: int, intermediate: int, activation: str, gated: bool, count: int
) -> list[str]: ...
def expert_plans(call: MoeCall) -> list[str]: ...
def gpu_count() -> int: ...

class Partition:
    @property
    def gpu(self) -> int: ...
    @property
    def index(self) -> int: ...
    @property
    def sms(self) -> int: ...

class Group:
    def __init__(
        self, rank: int, size: int, gpu: int, all_gather: Callable[[bytes], bytes]
    ) -> None: ...

class Setup:
    def __init__(
        self,
        devices: list[int | Partition],
        group: Group | None,
        strategy: str,
        max_tokens: int,
        options: Options,
        share_with: Block | None,
        overrides: BuildOverrides | None,
        dtype: str | None,
    ) -> None: ...

class BlockCall(Operands):
    def run(self) -> Tensor: ...

class Block:
    @property
    def gpu(self) -> int: ...
    @property
    def choices(self) -> list[tuple[int, str, int]]: ...
    @property
    def fallback_reason(self) -> str: ...
    @property
    def weight_bytes(self) -> list[int]: ...
    def lower(self, x: Tensor, residual: Tensor | None, out: Tensor | None) -> BlockCall: ...

def partitions(count: int, gpu: int) -> list[Partition]: ...
def build_mlp(
    setup: Setup,
    up: Weight | None,
    down: Weight | None,
    activation: str,
    gate: Weight | None,
    up_bias: Weight | None,
    gate_bias: Weight | None,
    down_bias: Weight | None,
) -> Block: ...
def build_chain(setup: Setup, weights: Iterable[Weight], activation: str) -> Block: ...

class BuildOverrides:
    def __init__(
        self, separate_memories: bool, needs_nccl: bool, favours_consumers: bool
    ) -> None: ...

class ParallelOverrides:
    def __init__(
        self,
        micro_batches: int | None,
        steps: dict[int, Overrides],
        slowed_device: int,
        delay_ns: int,
        omitted_device: int,
        consumers_first: bool,
        poisons: bool,
        epoch: int | None,
    ) -> None: ...

def run_block_overridden(call: BlockCall, overrides: ParallelOverrides) -> Tensor: ...
def steps_of(block: Block, tokens: int) -> list[tuple[dict[str, Any], Plan | None]]: ...
