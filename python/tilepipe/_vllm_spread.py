"""Runs `ParallelMoe` where data-parallel ranks each hold some of the experts.

It takes the place of vLLM's all-gather, experts and reduce-scatter. It takes no step that is a CUDA
graph, since the ranks may replay different ones.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from vllm.distributed import get_ep_group
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tilepipe._agreement import Declined, Fates, require_agreement
from tilepipe._parallel_moe import ParallelMoe
from tilepipe._vllm_experts import (
    is_quantized,
    kind_of,
    random_tokens,
    require_plain,
    settings_of,
    stacks_of,
)
from tilepipe._vllm_limits import Limits
from tilepipe._vllm_ranks import as_peers, slowest_us

_EXCHANGE = "MoEPrepareAndFinalizeNaiveDPEPModular"
_HALVINGS = 4


def _require_spreadable(config: Any, layer: Any, limits: Limits) -> None:
    """It reads only what all ranks share."""
    parallel = config.parallel_config
    if not limits.spread_experts:
        raise Declined("the ranks exchange tokens, and spread_experts is off")
    require_plain(layer, _EXCHANGE)
    if layer.moe_config.ep_size != parallel.data_parallel_size:
        raise Declined("the ranks exchange tokens, and do not each hold whole experts")
    if parallel.enable_eplb:
        raise Declined("experts move between ranks")


@contextmanager
def _step_of(config: Any, tokens: int) -> Iterator[None]:
    counts = torch.full([config.parallel_config.data_parallel_size], tokens, dtype=torch.int32)
    with (
        set_forward_context(None, config, tokens, counts),
        get_forward_context().dp_metadata.sp_local_sizes(1),
    ):
        yield


class _Spread:
    """For all layers of one kind. All ranks build it together, and decline alike."""

    def __init__(self, config: Any, layer: Any) -> None:
        self._config, self._group = config, get_ep_group().cpu_group
        self._ranks = dist.get_world_size(self._group)
        self._most_captured = config.compilation_config.max_cudagraph_capture_size or 0
        most = config.scheduler_config.max_num_batched_tokens
        settings = most, self._most_captured
        with as_peers(config, "ParallelMoe", self._group, layer.w13_weight.device, settings):
            keywords = stacks_of(layer) | settings_of(layer)
            self._block = ParallelMoe(**keywords, group=self._group, sharded=True, max_tokens=most)
            wins = list(self._winning_totals(layer, most))
        if not wins:
            raise Declined("vLLM's exchange of tokens measured faster")
        self.totals = range(wins[-1], wins[0] + 1)

    def _winning_totals(self, layer: Any, most_tokens: int) -> Iterator[int]:
        for tokens in (most_tokens >> halvings for halvings in range(_HALVINGS)):
            if self._block._fits_peers(layer.moe_config.experts_per_token, tokens * self._ranks):
                if not self._is_faster(layer, max(tokens, 1)):
                    return
                yield tokens * self._ranks

    def _is_faster(self, layer: Any, tokens: int) -> bool:
        x, weights, ids = random_tokens(layer, self._config, tokens)
        ours = partial(self._block, x, ids, weights)
        theirs = partial(layer.forward_modular, x, weights, ids)
        time_us = partial(slowest_us, group=self._group, device=x.device, with_host=True)
        # This also sizes vLLM's workspace for the steps that stay with it.
        with _step_of(self._config, tokens):
            objections: list[Any] = [None] * self._ranks
            try:
                require_agreement(ours(), theirs(), quantized=is_quantized(layer))
                dist.all_gather_object(objections, None, self._group)
            except Declined as error:
                dist.all_gather_object(objections, str(error), self._group)
            for objection in filter(None, objections):
                raise Declined(objection)
            return time_us(ours) < time_us(theirs)

    def _takes_this_step(self) -> bool:
        """If one rank has too many tokens for a graph, none replays one."""
        counts = get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()
        return max(counts) > self._most_captured and sum(counts) in self.totals

    def take(self, layer: Any) -> None:
        engine = layer.forward_modular

        def forward(
            x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *rest: Any, **more: Any
        ) -> Any:
            if torch.compiler.is_compiling() or not self._takes_this_step():
                return engine(x, topk_weights, topk_ids, *rest, **more)
            self._block._read_instead(stacks_of(layer))
            return self._block(x, topk_ids, topk_weights)

        layer.forward_modular = forward


@torch.no_grad()
def spread_experts(config: Any, model: nn.Module, limits: Limits) -> Fates:
    counts, kinds = Fates(), dict[Hashable, _Spread | Declined]()
    for layer in (each for each in model.modules() if isinstance(each, RoutedExperts)):
        kind = None
        try:
            _require_spreadable(config, layer, limits)
            if (kind := kind_of(layer)) not in kinds:
                kinds[kind] = _Spread(config, layer)
        except Declined as error:
            kinds[kind] = error
        if isinstance(spread := kinds[kind], Declined):
            fate = f"left to vLLM, as {spread}"
        else:
            spread.take(layer)
            fate = (
                f"`ParallelMoe` from {spread.totals[0]} to {spread.totals[-1]} tokens of all ranks"
            )
        counts["expert layer", fate] += 1
    return counts
