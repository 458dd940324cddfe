"""Finds up to how many tokens `layer` should do a tensor-parallel model's all-reduces."""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from vllm.distributed import get_tp_group

from tilepipe._agreement import Declined
from tilepipe._graph_sums import OPTIONS
from tilepipe._layer import layer
from tilepipe._parallel_layer import is_summed_in_launch
from tilepipe._parts import Linear, Mlp
from tilepipe._vllm_ranks import as_peers, slowest_us

# Few, since each outcome has compiled graphs of its own.
_TIMED_TOKENS = (4, 16, 32, 64)
_TIMED_WIDTH = 1024


def is_sum(node: Node) -> bool:
    arguments = (*node.args[1:], *node.kwargs.values())
    return "vllm.all_reduce" in str(node.target) and arguments == (get_tp_group().unique_name,)


def _sums_are_faster(config: Any, device: torch.device, tokens: int) -> bool:
    """The rest of `layer` wins anyway, so what its sums add need only beat two all-reduces."""
    ranks, hidden = get_tp_group(), config.model_config.get_hidden_size()
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, device="cpu") / math.sqrt(shape[-1])
        return values.to(device, config.model_config.dtype)

    x, residual = random(tokens, _TIMED_WIDTH), random(tokens, hidden)
    down = random(hidden, _TIMED_WIDTH)
    block = Mlp(random(_TIMED_WIDTH, hidden), down, activation="silu")
    parts: dict[str, Any] = {"out_proj": Linear(down), "norm": None, "block": block}
    if not is_summed_in_launch(ranks.world_size, x, residual, parts, OPTIONS):
        return False
    alone = partial(layer, x, residual, **parts, options=OPTIONS)
    time_us = partial(slowest_us, group=ranks.cpu_group, device=device, with_host=False)
    added_us = time_us(partial(alone, group=ranks.cpu_group)) - time_us(alone)
    return added_us < 2 * time_us(partial(ranks.all_reduce, residual))


@torch.no_grad()
def most_summed_tokens(config: Any, device: torch.device, limit: int) -> int:
    """All ranks of the tensor-parallel group call it together, and get the same answer."""
    compilation = config.compilation_config
    # Outside a graph, the hosts would meet in every call.
    if device.type == "cuda":
        if not compilation.cudagraph_mode.has_piecewise_cudagraphs():
            raise Declined("not every small step is a CUDA graph")
        limit = min(limit, compilation.max_cudagraph_capture_size)
    most = 0
    with as_peers(config, "layer", get_tp_group().cpu_group, device, limit):
        for tokens in sorted({min(each, limit) for each in _TIMED_TOKENS}):
            if not _sums_are_faster(config, device, tokens):
                break
            most = tokens
    if not most:
        raise Declined("vLLM's all-reduce measured faster")
    return most
