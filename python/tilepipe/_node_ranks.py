"""What each rank of `tilepipe-node` checks and times, beside torch.distributed's collectives."""

import json
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilepipe._experts import moe
from tilepipe._layer import layer
from tilepipe._operations import check
from tilepipe._parallel import ParallelMlp, Strategy
from tilepipe._parallel_moe import ParallelMoe
from tilepipe._parts import Linear, Mlp, Norm

# It leaves room for a ring of 8 ranks that rounds each sum to BF16.
ERROR_LIMIT = 2e-2
ROUNDS, CALLS = 7, 10


@dataclass(frozen=True)
class Sizes:
    hidden: int
    intermediate: int
    projected: int
    experts: int
    top_k: int
    expert_hidden: int
    expert_intermediate: int


#: Llama-3-70B's layer, and Qwen3-235B-A22B's experts.
FULL = Sizes(8192, 28672, 10240, 128, 8, 4096, 1536)
SMALL = Sizes(512, 1024, 512, 16, 2, 128, 128)


@dataclass(frozen=True)
class Job:
    suite: str
    devices: list[str]
    sizes: Sizes
    tokens: list[int]


@dataclass(frozen=True)
class Case:
    """One way to compute this rank's `expected`, which is in FP32."""

    name: str
    tokens: int
    call: Callable[[], Tensor]
    expected: Tensor
    fallback_reason: str | None = None


def _share(size: int) -> int:
    """Each rank's part of a width, rounded up to whole tiles."""
    return -(-size // (64 * dist.get_world_size())) * 64


def _random(*shape: int, device: torch.device, fan_in: int = 1) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16).mul_(fan_in**-0.5)


def _common(*shape: int, device: torch.device) -> Tensor:
    values = _random(*shape, device=device)
    dist.broadcast(values, 0)
    return values


def _summed(share: Tensor) -> Tensor:
    dist.all_reduce(share)
    return share


def _gathered(mine: Tensor) -> Tensor:
    whole = mine.new_empty(dist.get_world_size() * len(mine), *mine.shape[1:])
    dist.all_gather_into_tensor(whole, mine)
    return whole


def _gated(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = F.linear(x, gate_up.to(x.dtype)).chunk(2, -1)
    return F.linear(F.silu(gate) * up, down.to(x.dtype))


def _mlp_shards(sizes: Sizes, device: torch.device) -> tuple[Tensor, Tensor]:
    hidden, width = sizes.hidden, _share(sizes.intermediate)
    gate_up = _random(2 * width, hidden, device=device, fan_in=hidden)
    return gate_up, _random(hidden, width, device=device, fan_in=sizes.intermediate)


def _strategy_cases(job: Job, device: torch.device) -> Iterator[Case]:
    gate_up, down = _mlp_shards(job.sizes, device)
    gate, up = gate_up.chunk(2)

    def plain(x: Tensor) -> Tensor:
        return _summed(_gated(x, gate_up, down))

    inputs = [_common(tokens, job.sizes.hidden, device=device) for tokens in job.tokens]
    samples = [(x, plain(x.float())) for x in inputs]
    for x, expected in samples:
        yield Case("all_reduce", len(x), partial(plain, x), expected)
    for strategy in get_args(Strategy):
        if strategy == "auto" or (strategy == "hybrid" and len(job.devices) % 2 == 1):
            continue
        block = ParallelMlp(
            up,
            down,
            gate=gate,
            activation="silu",
            group=dist.group.WORLD,
            sharded=True,
            strategy=strategy,
            max_tokens=max(job.tokens),
        )
        for x, expected in samples:
            yield Case(strategy, len(x), partial(block, x), expected, block.fallback_reason)


def _layer_cases(job: Job, device: torch.device) -> Iterator[Case]:
    hidden = job.sizes.hidden
    gate_up, down = _mlp_shards(job.sizes, device)
    gate, up = gate_up.chunk(2)
    out_proj = _random(hidden, _share(hidden), device=device, fan_in=hidden)
    next_proj = _random(_share(job.sizes.projected), hidden, device=device, fan_in=hidden)
    norm = Norm(_common(hidden, device=device))
    block = Mlp(up, down, gate=gate, activation="silu")

    def plain(x: Tensor, r: Tensor) -> Tensor:
        weight = norm.weight.to(x.dtype)
        r = r + _summed(F.linear(x, out_proj.to(x.dtype)))
        r = r + _summed(_gated(F.rms_norm(r, [hidden], weight, norm.eps), gate_up, down))
        return F.linear(F.rms_norm(r, [hidden], weight, norm.eps), next_proj.to(x.dtype))

    def ours(x: Tensor, r: Tensor) -> Tensor:
        y: Tensor = layer(
            x,
            r,
            out_proj=Linear(out_proj),
            norm=norm,
            block=block,
            next_norm=norm,
            next_proj=Linear(next_proj),
            group=dist.group.WORLD,
        )[1]
        return y

    for tokens in job.tokens:
        x = _random(tokens, out_proj.size(1), device=device)
        r = _common(tokens, hidden, device=device)
        expected = plain(x.float(), r.float())
        yield Case("all_reduce", tokens, partial(plain, x, r), expected)
        yield Case("layer", tokens, partial(ours, x, r), expected)


def _expert_cases(job: Job, device: torch.device) -> Iterator[Case]:
    ranks, sizes = len(job.devices), job.sizes
    hidden, width, mine = sizes.expert_hidden, sizes.expert_intermediate, sizes.experts // ranks
    gate_up = _random(mine, 2 * width, hidden, device=device, fan_in=hidden)
    down = _random(mine, hidden, width, device=device, fan_in=width)
    expert_map = torch.arange(mine * ranks, device=device).int() - mine * dist.get_rank()
    expert_map = expert_map.where((expert_map >= 0) & (expert_map < mine), -1)
    block = ParallelMoe(
        gate_up,
        down,
        activation="silu",
        group=dist.group.WORLD,
        sharded=True,
        max_tokens=max(job.tokens),
    )

    def fused(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moe(x, gate_up, down, ids, weights, activation="silu", expert_map=expert_map)

    def exact(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert in range(mine):
            rows, slots = torch.where(expert_map[ids] == expert)
            result = _gated(x[rows], gate_up[expert], down[expert])
            total.index_add_(0, rows, result * weights[rows, slots, None])
        return total

    def plain(experts: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        result = torch.empty_like(x)
        dist.reduce_scatter_tensor(result, experts(*map(_gathered, (x, ids, weights))))
        return result

    for tokens in job.tokens:
        x = _random(-(-tokens // ranks), hidden, device=device)
        scores = torch.randn(len(x), mine * ranks, device=device).softmax(-1)
        weights, ids = scores.topk(sizes.top_k)
        expected = plain(exact, x.float(), ids, weights)
        yield Case("all_gather", len(x) * ranks, partial(plain, fused, x, ids, weights), expected)
        yield Case("ParallelMoe", len(x) * ranks, partial(block, x, ids, weights), expected)


SUITES = {"strategies": _strategy_cases, "layer": _layer_cases, "experts": _expert_cases}


def _worst(value: float, device: torch.device) -> float:
    values = _gathered(torch.tensor([value], device=device))
    return float(values.max())  # Unlike a reduction's maximum, this one keeps a NaN.


def measure(case: Case, device: torch.device) -> dict[str, Any]:
    """On a GPU it times a graph, as a server would run it. Each figure is the worst rank's."""
    results = [case.call()]

    def calls() -> None:
        for _ in range(CALLS):
            results[1:] = [case.call()]

    run = calls
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog calls CUDA from another thread.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            calls()
        run = graph.replay
    times = []
    for _ in range(ROUNDS):
        _worst(0, device)  # The ranks start together.
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        times.append(_worst(time.perf_counter() - start, device))
    check()
    distance = (torch.stack(results) - case.expected).flatten(1).norm(dim=1).max()
    error = _worst(float(distance / case.expected.norm()), device)
    return {
        "name": case.name,
        "tokens": case.tokens,
        "latency_us": statistics.median(times) / CALLS * 1e6,
        "relative_error": error if math.isfinite(error) else None,
        "passed": error < ERROR_LIMIT,
        "fallback_reason": case.fallback_reason,
    }


def run_rank(rank: int, job: Job, folder: Path) -> None:
    device, ranks = torch.device(job.devices[rank]), len(job.devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    rows = []
    for case in SUITES[job.suite](job, device):
        rows.append(row := measure(case, device))
        if rank == 0:
            note = "WRONG" if not row["passed"] else case.fallback_reason or ""
            line = f"  {case.name:<17}{case.tokens:>6} tokens {row['latency_us']:>11.1f} us  {note}"
            print(line.rstrip(), flush=True)
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    _worst(0, device)  # No rank may free its blocks while another still writes to them.
    dist.destroy_process_group()
