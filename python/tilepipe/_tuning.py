"""Tuning by measurement. It happens only here, never inside a call."""

import dataclasses
import warnings
from collections.abc import Iterable
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from tilepipe import _core
from tilepipe._devices import release_cached_memory
from tilepipe._experts import MOE
from tilepipe._layer_fields import bind_parts, operation_for
from tilepipe._library import Operation
from tilepipe._operations import CHAIN, MLP
from tilepipe._quantized_tensor import Weight


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuneReport:
    """What tuning found. Times are per call, from one interleaved run of the finalists.

    Attributes:
        backend: The route that won.
        choice: The winner's plan or cuBLASLt candidates, in words.
        tuned_us: The winner's time, which is never above `untuned_us`.
        untuned_us: The time of the choice that a call makes without tuning.
        hopper_us: The time of the best plan of the decode or the Hopper kernel, if any ran.
        portable_us: The same for the portable kernel. A search gives one of the two.
        cublaslt_us: The best time of cuBLASLt, if it could run.
        candidates: How many were tried.
        rejected: Those that failed or gave a wrong result, and why.
        elapsed_s: How long the search took.
        cache_file: Where the winner was saved. If None, it serves this process only.
    """

    __module__ = "tilepipe"  # Pickles hold this name.

    backend: Literal["decode", "gemv", "hopper", "portable", "cublaslt"]
    choice: str
    tuned_us: float
    untuned_us: float
    hopper_us: float | None
    portable_us: float | None
    cublaslt_us: float | None
    candidates: int
    rejected: list[str]
    elapsed_s: float
    cache_file: Path | None


def tune(
    x: Tensor,
    up: Weight,
    down: Weight,
    *,
    budget_s: float = _core.default_tune_budget_s,
    **keywords: Any,
) -> TuneReport:
    """Finds the fastest way to run `mlp` with these arguments on this kind of GPU.

    Later calls of the same shape and token count take it, in this process and in any that starts
    afterwards. It measures on random data of its own, so it writes none of the tensors. It blocks,
    usually for well under `budget_s`, and wants the GPU to itself. `options.kernel` limits the
    search to one route. With up to 64 tokens, a winner that was found under "hopper" or "cublaslt"
    serves only calls that name their kernel. 16-bit, FP8 and MXFP8 weights each have winners of
    their own.

    Raises:
        ValueError: On the CPU, during a graph capture, and with `max_sms` or `pipelined=False`.
            Also for weights that differ in precision, or that the route would dequantise.
    """
    return _tune("tune", MLP, (x, up, down), keywords, budget_s)


def tune_chain(
    x: Tensor,
    weights: Iterable[Weight],
    *,
    budget_s: float = _core.default_tune_budget_s,
    **keywords: Any,
) -> TuneReport:
    """As `tune`, for the arguments of `chain`."""
    return _tune("tune_chain", CHAIN, (x, weights), keywords, budget_s)


def tune_layer(
    x: Tensor,
    residual: Tensor | None,
    *,
    budget_s: float = _core.default_tune_budget_s,
    **keywords: Any,
) -> TuneReport:
    """As `tune`, for the arguments of `layer`. All its weights must have one precision.

    With more than 64 tokens each branch is tuned by itself, and the report is the block's.
    """
    others = {"options": keywords.pop("options", None)}
    fields = bind_parts("tune_layer", (x, residual), keywords)
    return _tune("tune_layer", operation_for(keywords["block"]), fields, others, budget_s)


def tune_moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    budget_s: float = _core.default_tune_budget_s,
    **keywords: Any,
) -> TuneReport:
    """As `tune`, for the arguments of `moe`. It measures with a skewed routing of its own."""
    tensors = (x, gate_up, down, expert_ids, expert_weights)
    return _tune("tune_moe", MOE, tensors, keywords, budget_s)


def _tune(
    caller: str,
    operation: Operation[Any],
    arguments: tuple[object, ...],
    keywords: dict[str, Any],
    budget_s: object,
) -> TuneReport:
    label = f"tilepipe.{caller}:"
    values = operation.schema.bind(caller, arguments, keywords)
    if not isinstance(budget_s, Real) or isinstance(budget_s, bool):
        raise TypeError(f"{label} budget_s is {budget_s!r}, but must be a number")
    call = operation.lower(values)
    release_cached_memory()
    fields = _core.tune(call, float(budget_s))
    if error := fields.pop("cache_error"):
        warnings.warn(f"{label} the winner serves this process only: {error}", stacklevel=3)
    fields["cache_file"] = Path(fields["cache_file"]) if fields["cache_file"] else None
    return TuneReport(**fields)
