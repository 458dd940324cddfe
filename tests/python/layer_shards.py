"""One rank's Megatron-style shards of a call of layers.py."""

from dataclasses import replace

import torch

from blocks import assert_close
from layers import layer_reference, projections_of
from tilepipe import Linear, Mlp


def run_of(size, index, count, step=1, power=2):
    """Unless `power` is 1, later ranks get more, and with eight the first may get nothing."""
    begin, end = (
        size // step * place**power // count**power * step for place in (index, index + 1)
    )
    return slice(begin, size if index == count - 1 else end)


def _rows(tensor, rows):
    return None if tensor is None else tensor[rows]


def _mlp_shard(mlp, *place):
    rows = run_of(len(mlp.up), *place)
    cut = {name: _rows(getattr(mlp, name), rows) for name in ("up", "gate", "up_bias", "gate_bias")}
    return replace(mlp, **cut, down=mlp.down[:, rows])


def _narrow_experts(moe, *place):
    width = moe.down.shape[2]
    columns = run_of(width, *place)

    def halves(tensor):
        return None if tensor is None else tensor.unflatten(1, (2, -1))[:, :, columns].flatten(1, 2)

    cut = {name: halves(getattr(moe, name)) for name in ("gate_up", "gate_up_bias")}
    return replace(moe, **cut, down=moe.down[:, :, columns])


def _own_experts(moe, index, count, _step, power):
    experts = len(moe.down)
    own = run_of(experts, index, count, 1, power)
    expert_map = torch.full([experts], -1, dtype=torch.int32, device=moe.down.device)
    expert_map[own] = torch.arange(own.stop - own.start).to(expert_map)
    stacks = ("gate_up", "down", "gate_up_bias", "down_bias")
    cut = {name: _rows(getattr(moe, name), own) for name in stacks}
    return replace(moe, **cut, expert_map=expert_map)


def shard_of(call, index, count, *, step=1, power=2, by_map=False):
    """The rank's call, and its columns of each of [r, *y]."""
    place, shard, block = (index, count, step, power), dict(call), call["block"]
    if out_proj := call.get("out_proj"):
        columns = run_of(call["x"].size(-1), *place)
        shard["x"] = call["x"][..., columns]
        shard["out_proj"] = replace(out_proj, weight=out_proj.weight[:, columns])
    if isinstance(block, Mlp):
        shard["block"] = _mlp_shard(block, *place)
    else:
        block = replace(block, shared=block.shared and _mlp_shard(block.shared, *place))
        shard["block"] = (_own_experts if by_map else _narrow_experts)(block, *place)
    linears = projections_of(call)
    rows = [run_of(len(each.weight), *place) for each in linears]
    cut = [Linear(e.weight[run], _rows(e.bias, run)) for e, run in zip(linears, rows, strict=True)]
    if cut:
        shard["next_proj"] = tuple(cut) if isinstance(call["next_proj"], tuple) else cut[0]
    return shard, [slice(None), *(rows or [slice(None)] * ("next_norm" in call))]


def assert_shards_right(call, results, columns, slack=1.0):
    for result, expected, own in zip(results, layer_reference(call), columns, strict=True):
        # A few columns alone would not keep to a limit on the norm.
        whole = expected.to(result.dtype)
        assert result.shape == whole[:, own].shape
        whole[:, own] = result
        assert_close(whole, expected, slack)
