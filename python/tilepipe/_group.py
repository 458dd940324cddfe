"""The checks of a torch.distributed group, and what building a block needs of one."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilepipe import _core
from tilepipe._devices import CPU, torch_device
from tilepipe._torch_private import timeout_of


def require_group(operation: str, group: object) -> None:
    if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"tilepipe.{operation}: group is {group!r}, but must be a torch.distributed "
            "group that this process belongs to"
        )


def require_backend(operation: str, group: "dist.ProcessGroup", device: torch.device) -> None:
    """For calls whose tensors travel through the group itself."""
    backends = dist.get_backend_config(group)
    if device.type != "meta" and f"{device.type}:" not in backends:
        raise ValueError(
            f"tilepipe.{operation}: the tensors are on {device}, but the group's backends are "
            f"{backends}"
        )


class Membership:
    """This process as one rank of `group`, with one device."""

    def __init__(self, operation: str, group: "dist.ProcessGroup", gpu: int) -> None:
        require_group(operation, group)
        self._group = group
        self._gpu = gpu
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.device = torch_device(gpu)
        if "cpu:" in dist.get_backend_config(group):
            self.carrier = torch.device("cpu")
        else:
            self.carrier = torch.device("cuda") if gpu == CPU else self.device

    def lowered(self) -> _core.Group:
        timeout_s = timeout_of(self._group, self.carrier).total_seconds()
        return _core.Group(self.rank, self.size, self._gpu, self._gather_bytes, timeout_s)

    def gather_parts(self, mine: Tensor, dim: int, sizes: list[int]) -> list[Tensor]:
        """Every rank's tensor. They differ only in their `sizes` along `dim`."""
        rows = mine.detach().movedim(dim, 0)
        padded = rows.new_zeros((max(sizes), *rows.shape[1:]), device=self.carrier)
        padded[: len(rows)] = rows
        parts = zip(self._gather(padded), sizes, strict=True)
        return [part[:size].movedim(0, dim) for part, size in parts]

    def _gather(self, mine: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        if mine.numel() > 0:
            # Not every backend knows BF16.
            as_bytes = [part.view(torch.uint8) for part in parts]
            dist.all_gather(as_bytes, mine.view(torch.uint8), group=self._group)
        return parts

    def _gather_bytes(self, mine: bytes) -> bytes:
        parts = self._gather(torch.tensor(list(mine), dtype=torch.uint8, device=self.carrier))
        return bytes(torch.cat(parts).tolist())

    def gather_objects(self, mine: Any) -> list[Any]:
        everyone: list[Any] = [None] * self.size
        on_gpu = self.carrier.type == "cuda"
        with torch.cuda.device(self.carrier) if on_gpu else contextlib.nullcontext():
            dist.all_gather_object(everyone, mine, group=self._group)
        return everyone
