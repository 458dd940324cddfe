"""What a block can be spread over: GPUs, partitions of one GPU, or CPU threads."""

from collections.abc import Iterable
from numbers import Integral

import torch

from tilepipe import _core
from tilepipe._arguments import integer, is_iterable
from tilepipe._core import Partition

Device = int | str | torch.device
"""An int is a GPU's ordinal."""

CPU = -1
"""Stands for the CPU among GPU ordinals."""


def partitions(n: int, device: Device | None = None) -> list[Partition]:
    """Splits a GPU, by default the current one, into `n` equal and disjoint sets of SMs.

    They can stand in for GPUs in `ParallelMlp`. SMs that are left over stay unused.
    """
    count = integer("partitions", "n", n, bits=32)
    gpu = ordinal("partitions", "device", "cuda" if device is None else device)
    if gpu == CPU:
        raise ValueError(f"tilepipe.partitions: device is {device}, but must be a GPU")
    return _core.partitions(count, gpu)


def lower_devices(operation: str, devices: Iterable[Device | Partition]) -> list[int | Partition]:
    if isinstance(devices, str) or not is_iterable(devices):
        raise TypeError(f"tilepipe.{operation}: devices is {devices!r}, but must be a sequence")
    return [
        each if isinstance(each, Partition) else ordinal(operation, f"devices[{index}]", each)
        for index, each in enumerate(devices)
    ]


def ordinal(operation: str, argument: str, device: object) -> int:
    label = f"tilepipe.{operation}: {argument} is {device!r}, but must be"
    if not isinstance(device, str | torch.device):
        if not isinstance(device, Integral):
            raise TypeError(f"{label} a GPU's ordinal, a str or a torch.device")
        if (gpu := integer(operation, argument, device, bits=32)) < 0:
            raise ValueError(f"{label} at least 0")
        return gpu
    try:
        parsed = torch.device(device)
    except RuntimeError:
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda"):
        raise ValueError(f"{label} the CPU or a CUDA device")
    if parsed.type == "cpu":
        return CPU
    if parsed.index is None and torch.cuda.is_available():
        return torch.cuda.current_device()
    return parsed.index or 0


def torch_device(gpu: int) -> torch.device:
    return torch.device("cpu") if gpu == CPU else torch.device("cuda", gpu)


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def release_cached_memory() -> None:
    """Building and tuning take memory from the driver, as do their kernels and graphs."""
    has_cache = torch.cuda.is_initialized()  # type: ignore[no-untyped-call, unused-ignore]
    if has_cache and not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()
