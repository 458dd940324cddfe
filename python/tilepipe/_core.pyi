from collections.abc import Iterable
from typing import Any

from torch import Tensor

version: str
record_words: int
default_tune_budget_s: float

class Options: ...
class Probe: ...

class Call:
    @property
    def needs_gradient(self) -> bool: ...
    @property
    def differentiable(self) -> list[Tensor]: ...
    @property
    def operation(self) -> str: ...
    def run(self) -> Tensor: ...

def make_options(
    scheduler: str, kernel: str, pipelined: bool, max_sms: int | None, timeout_s: float
) -> Options: ...
def lower_mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    activation: str,
    gate: Tensor | None,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor | None,
    options: Options,
) -> Call: ...
def lower_chain(
    x: Tensor, weights: Iterable[Tensor], activation: str, out: Tensor | None, options: Options
) -> Call: ...
def check() -> None: ...
def tune(call: Call, budget_s: float) -> dict[str, Any]: ...
def make_probe(
    records: Tensor | None, dropped_ticket: int, delayed_stage: int, delay_ns: int, skip_waits: bool
) -> Probe: ...
def run_overridden(
    call: Call,
    plan: str | None,
    probe: Probe | None,
    workers: int | None,
    epoch: int | None,
    workspace: Tensor | None,
) -> Tensor: ...
def workspace_size(call: Call) -> int: ...
def route(call: Call) -> tuple[str, str | None, bool]: ...
def candidate_plans(
    tokens: int, hidden: int, intermediate: int, activation: str, gated: bool, count: int
) -> list[str]: ...
def gpu_count() -> int: ...
