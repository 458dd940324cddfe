"""Attaches tilepipe to each worker of vLLM, and logs what came of it."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from tilepipe._agreement import Fates, reason_of
from tilepipe._vllm_limits import limits_of, require_suitable

# The hooks are no public interface, and a comparison cannot show what else a release has changed.
_RELEASE = (0, 36)
# Under vLLM's name, it prints with vLLM's handler.
_LOGGER = logging.getLogger("vllm.tilepipe")


def _summary(fates: Fates) -> str:
    clauses = [f"{n} {noun}{'s' * (n > 1)}: {fate}" for (noun, fate), n in fates.items()]
    return "; ".join(clauses) or "steps aside, as the model has no gated MLP and no experts"


def _attach(worker: Any) -> Callable[[], str]:
    """Takes what it can of a loaded model. The result describes that, once the model has run."""
    config = worker.vllm_config
    limits = limits_of(config)
    require_suitable(config, worker.device, limits)
    # These import much of vLLM, which only a worker should pay for.
    from tilepipe._vllm_experts import take_experts
    from tilepipe._vllm_graphs import CompiledBlocks

    compiled = CompiledBlocks(config, worker.get_model(), limits)
    experts = take_experts(config, worker.get_model(), limits)
    return lambda: _summary(compiled.fates() + experts)


def _watch(worker: Any) -> None:
    load, warm_up = worker.load_model, worker.compile_or_warm_up_model
    reports: list[Callable[[], str]] = []

    def load_and_attach(*arguments: Any, **keywords: Any) -> None:
        load(*arguments, **keywords)
        try:
            reports.append(_attach(worker))
        except Exception as error:  # Whatever it is, vLLM can serve without us.
            _LOGGER.warning("tilepipe: steps aside, as %s", reason_of(error))

    def warm_up_and_report(*arguments: Any, **keywords: Any) -> Any:
        result = warm_up(*arguments, **keywords)
        for report in reports:
            _LOGGER.info("tilepipe: %s", report())
        return result

    worker.load_model, worker.compile_or_warm_up_model = load_and_attach, warm_up_and_report


def install() -> None:
    """vLLM calls this in each of its processes, before it makes a worker."""
    import vllm

    if tuple(vllm.__version_tuple__[:2]) != _RELEASE:
        message = "tilepipe: steps aside, as it fits vLLM %d.%d, not %s"
        _LOGGER.warning(message, *_RELEASE, vllm.__version__)
        return
    from vllm.v1.worker.worker_base import WorkerBase

    original = getattr(WorkerBase.__init__, "without_tilepipe", WorkerBase.__init__)

    @functools.wraps(original)
    def initialize(worker: Any, *arguments: Any, **keywords: Any) -> None:
        original(worker, *arguments, **keywords)
        _watch(worker)

    initialize.without_tilepipe = original  # type: ignore[attr-defined]
    WorkerBase.__init__ = initialize
