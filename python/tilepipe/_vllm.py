"""Attaches tilepipe to each worker of vLLM, and logs what came of it."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tilepipe._agreement import Fates, reason_of
from tilepipe._vllm_limits import limits_of, mark_compile_cache, require_suitable
from tilepipe._vllm_ranks import OutOfStep

# The hooks are no public interface, and a comparison cannot show what else a release has changed.
_RELEASE = (0, 36)
# Under vLLM's name, it prints with vLLM's handler.
_LOGGER = logging.getLogger("vllm.tilepipe")


def _summary(fates: Fates) -> str:
    clauses = [f"{n} {noun}{'s' * (n > 1)}: {fate}" for (noun, fate), n in fates.items()]
    return "; ".join(clauses) or "steps aside, as the model has no gated MLP and no experts"


@contextmanager
def _stepping_aside_on_error() -> Iterator[None]:
    try:
        yield
    except OutOfStep:
        raise
    except Exception as error:  # Whatever else it is, vLLM can serve without us.
        _LOGGER.warning("tilepipe: steps aside, as %s", reason_of(error))


@contextmanager
def _attaching(worker: Any, reports: list[Callable[[], Fates]]) -> Iterator[None]:
    """Around the loading of a model. Each report is complete once the model has run."""
    config, limits, packed = worker.vllm_config, None, Fates()
    with ExitStack() as while_loading:
        with _stepping_aside_on_error():
            given = limits_of(config, worker.device)
            require_suitable(config, worker.device, given)
            # These modules import much of vLLM, which only a worker should pay for.
            from tilepipe._vllm_experts import take_experts
            from tilepipe._vllm_graphs import CompiledBlocks
            from tilepipe._vllm_packed import taking_packed
            from tilepipe._vllm_packed_experts import EXPERTS
            from tilepipe._vllm_packed_linears import LINEARS
            from tilepipe._vllm_spread import spread_experts

            if given.four_bit:
                mark_compile_cache(config, "tilepipe_four_bit", given)
                for family in (LINEARS, EXPERTS):
                    while_loading.enter_context(taking_packed(family, packed))
            limits = given
        yield
    if packed:
        reports.append(packed.copy)
    if limits is not None:
        with _stepping_aside_on_error():
            reports.append(CompiledBlocks(config, worker.get_model(), limits).fates)
            take = spread_experts if config.parallel_config.data_parallel_size > 1 else take_experts
            reports.append(take(config, worker.get_model(), limits).copy)


def _watch(worker: Any) -> None:
    load, warm_up = worker.load_model, worker.compile_or_warm_up_model
    reports: list[Callable[[], Fates]] = []

    def load_and_attach(*arguments: Any, **keywords: Any) -> None:
        with _attaching(worker, reports):
            load(*arguments, **keywords)

    def warm_up_and_report(*arguments: Any, **keywords: Any) -> Any:
        result = warm_up(*arguments, **keywords)
        if reports:
            _LOGGER.info("tilepipe: %s", _summary(sum((each() for each in reports), Fates())))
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
