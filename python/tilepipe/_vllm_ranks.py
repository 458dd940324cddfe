"""Decides with a node's other ranks whether tilepipe replaces one of vLLM's collectives."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from tilepipe._agreement import Declined, reason_of
from tilepipe._peers import may_have_peers, peers_of
from tilepipe._torch_private import store_of

_ROUNDS, _CALLS = 5, 8
# About 20 ms, in which the host can queue a round.
_HOLD_CYCLES = 40_000_000
# Ranks load and compile side by side, but not in step.
_PATIENCE = timedelta(minutes=2)


class OutOfStep(RuntimeError):
    """Other ranks wait in a collective that this one has left, so it cannot step aside."""


class Poll:
    """Gathers a line from each rank. Unlike a collective, it outlasts a rank that never comes."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._store = store_of(group)
        self._rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._is_abandoned = False

    def gather(self, own: str) -> list[str] | None:
        """Once a rank is absent, None on all ranks, also on one that comes late."""
        if self._is_abandoned:
            return None
        # The store outlives an engine, so it does the counting.
        name = f"tilepipe/poll {self._store.add(f'tilepipe/polls of {self._rank}', 1)}"
        keys = [f"{name}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], own)
        with suppress(RuntimeError):
            self._store.wait(keys, _PATIENCE)
        outcome = self._store.compare_set(name, "", "full" if self._store.check(keys) else "short")
        self._is_abandoned = outcome == b"short"
        return None if self._is_abandoned else [self._store.get(key).decode() for key in keys]


@contextmanager
def as_peers(
    config: Any, operation: str, group: dist.ProcessGroup, device: torch.device, settings: object
) -> Iterator[None]:
    """Around collectives that try `operation`. All ranks enter, or none, and all decline alike."""
    if config.parallel_config.nnodes > 1:
        raise Declined("the ranks are on several nodes")
    # The halves of a step take turns at each of vLLM's collectives, so both must have as many.
    if config.parallel_config.use_ubatching:
        raise Declined("two batches overlap")
    poll = Poll(group)
    if (all_settings := poll.gather(repr(settings))) is None:
        raise Declined("another rank did not take part")
    if len(set(all_settings)) > 1:
        raise Declined("the ranks have different settings or GPUs")
    objection = ""
    try:
        if not may_have_peers(operation, group, device) or not peers_of(operation, group, device):
            raise Declined("the ranks cannot reach one another's memory, or failed the self-test")
        yield
    except Exception as error:
        objection = reason_of(error)
    if (objections := poll.gather(objection)) is None:
        raise OutOfStep(
            f"tilepipe: the ranks lost step while they tried `{operation}`, as "
            f"{objection or 'another one failed'}. summed_max_tokens=0 and spread_experts=false "
            "leave the collectives to vLLM"
        )
    for each in filter(None, objections):
        raise Declined(each)


def slowest_us(
    call: Callable[[], object], group: dist.ProcessGroup, device: torch.device, *, with_host: bool
) -> float:
    """A call's time on the slowest rank. Without the host's part, it is that in a graph."""

    def round_us() -> float:
        if device.type == "cuda" and not with_host:
            torch.cuda._sleep(_HOLD_CYCLES)  # type: ignore[no-untyped-call, unused-ignore]
        call()  # It brings the ranks into step.
        if device.type == "cpu":
            start_s = time.perf_counter()
            for _ in range(_CALLS):
                call()
            return 1e6 * (time.perf_counter() - start_s)
        start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        return 1e3 * start.elapsed_time(end)

    own = statistics.median(round_us() for _ in range(_ROUNDS)) / _CALLS
    slowest = torch.tensor(own, dtype=torch.float64, device="cpu")
    dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
    return float(slowest)
