"""Lets the ranks of one host reach one another's memory, once a small call has come out right."""

import weakref
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from tilepipe import _core
from tilepipe._devices import CPU, is_capturing
from tilepipe._experts import MOE
from tilepipe._group import Membership
from tilepipe._layer_fields import LAYER, fields_of
from tilepipe._options import Options
from tilepipe._parts import Linear, Mlp

_TOKENS, _WIDTH, _ERROR_LIMIT = 5, 64, 2e-2
# A rank may be late only because it is still loading kernels.
_TRIAL = Options(timeout_s=30, on_timeout="nan")

Random = Callable[..., Tensor]
"""Of a shape. It gives the same values on every rank."""


def _try_layer(peers: _core.PeerGroup, ranks: Membership, random: Random) -> tuple[Tensor, Tensor]:
    x = random(ranks.size, _TOKENS, _WIDTH)
    first, up, down = random(3, ranks.size, _WIDTH, _WIDTH) / 8
    r = (x.double() @ first.double().mT).sum(0)
    expected = r + (r @ up.double().mT @ down.double().mT).sum(0)
    x, first, up, down = (each[ranks.rank].to(ranks.device) for each in (x, first, up, down))
    block = Mlp(up, down, activation="identity")
    fields = fields_of(x, None, out_proj=Linear(first), norm=None, block=block)
    return peers.run_layer(LAYER.lower((*fields, None, _TRIAL)), 0)[0], expected


def _try_experts(
    peers: _core.PeerGroup, ranks: Membership, random: Random
) -> tuple[Tensor, Tensor]:
    """Each rank has one expert, which every token chooses."""
    x = random(ranks.size, _TOKENS, _WIDTH)[ranks.rank]
    up, down = random(2, ranks.size, 1, _WIDTH, _WIDTH) / 8
    expected = (x.double() @ up.double().mT @ down.double().mT).sum((0, 1))
    owners = torch.arange(ranks.size, dtype=torch.int32, device=ranks.device)
    ids = owners.expand(_TOKENS, -1)
    tensors = {"x": x, "gate_up": up[ranks.rank], "down": down[ranks.rank], "expert_ids": ids}
    tensors["expert_weights"] = torch.ones_like(ids, dtype=torch.float32)
    tensors["expert_map"] = (owners == ranks.rank).int() - 1
    keywords = {name: each.to(ranks.device) for name, each in tensors.items()}
    settings = {"activation": "identity", "gated": False, "options": _TRIAL}
    call = MOE.lower(MOE.schema.bind("ParallelMoe", (), keywords | settings))
    return peers.run_experts(call, 0, owners, [_TOKENS] * ranks.size), expected


def _connect(
    operation: str, group: "dist.ProcessGroup", device: torch.device
) -> _core.PeerGroup | None:
    ranks = Membership(operation, group, CPU if device.type == "cpu" else device.index)
    try:
        peers = _core.PeerGroup.connect(operation, ranks.lowered())
    except RuntimeError:  # On all ranks.
        return None
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device="cpu")

    result, expected = (_try_layer if operation == "layer" else _try_experts)(peers, ranks, random)
    error = (result.cpu() - expected).norm() / expected.norm()
    is_right = peers.take_miss() is None and bool(error < _ERROR_LIMIT)
    return peers if all(ranks.gather_objects(is_right)) else None


_Known = dict[tuple[str, str], tuple[torch.device, _core.PeerGroup | None]]
_PEERS: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Known]" = weakref.WeakKeyDictionary()


def may_have_peers(operation: str, group: "dist.ProcessGroup", device: torch.device) -> bool:
    """False once they have been tried in vain, and for another GPU than theirs."""
    if known := _PEERS.get(group, {}).get((operation, device.type)):
        return known[0] == device and known[1] is not None
    return dist.get_world_size(group) <= _core.max_devices and not is_capturing(device)


def peers_of(
    operation: str, group: "dist.ProcessGroup", device: torch.device
) -> _core.PeerGroup | None:
    """All ranks call it together, if all may have peers. The first time, that waits for the GPU."""
    known = _PEERS.setdefault(group, {})
    if (operation, device.type) not in known:
        known[operation, device.type] = device, _connect(operation, group, device)
    return known[operation, device.type][1]
