"""Decides with a node's other ranks whether tilepipe replaces one of vLLM's collectives."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tilepipe._agreement import Declined
from tilepipe._peers import may_have_peers, peers_of

_ROUNDS, _CALLS = 5, 8
# About 20 ms, in which the host can queue a round.
_HOLD_CYCLES = 40_000_000


def require_peers(
    config: Any, operation: str, group: dist.ProcessGroup, device: torch.device
) -> None:
    """Runs the self-test. All ranks get the same answer."""
    if config.parallel_config.nnodes > 1:
        raise Declined("the ranks are on several nodes")
    if not may_have_peers(operation, group, device) or not peers_of(operation, group, device):
        raise Declined("the ranks cannot reach one another's memory, or failed the self-test")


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
