"""Which device holds which experts."""

import zlib
from typing import Any

import torch
from torch import Tensor

from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._schema import Values


def placed(stacks: Values, device: torch.device, experts: slice | None = None) -> Values:
    """A copy of some experts' weights and biases, or all of them in place if they lie there."""

    def place(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=experts is not None)

    chosen = {name: each[experts or slice(None)] for name, each in stacks.items()}
    return {
        name: each._map(place) if isinstance(each, QuantizedTensor) else place(each)
        for name, each in chosen.items()
    }


def even_runs(experts: int, devices: int) -> list[slice]:
    """As torch.tensor_split cuts them: the first devices hold one more."""
    each, left = divmod(experts, devices)
    ends = [index * each + min(index, left) for index in range(devices + 1)]
    return [slice(ends[index], ends[index + 1]) for index in range(devices)]


def maps_of_runs(runs: list[slice], expert_map: Tensor | None) -> Tensor:
    """[devices, ids]: each device's `expert_map`, where it holds a run of the experts."""
    experts = torch.arange(runs[-1].stop, device="cpu") if expert_map is None else expert_map.cpu()
    maps = [
        (experts - run.start).where((experts >= run.start) & (experts < run.stop), -1)
        for run in runs
    ]
    return torch.stack(maps).int()


def maps_of_shards(shards: list[tuple[int, Tensor | None]]) -> Tensor:
    """The same, from each rank's count of experts and its own map, which all or none have."""
    if shards[0][1] is None:
        counts = [count for count, _ in shards]
        runs = [slice(sum(counts[:rank]), sum(counts[: rank + 1])) for rank in range(len(counts))]
        return maps_of_runs(runs, None)
    maps = torch.cat([maps_of_runs([slice(0, count)], own) for count, own in shards])
    if twice := ((maps >= 0).sum(0) > 1).nonzero().flatten().tolist():
        ranks = (maps[:, twice[0]] >= 0).nonzero().flatten().tolist()
        raise ValueError(
            f"tilepipe.ParallelMoe: expert_map gives the id {twice[0]} to the ranks {ranks}, but "
            "may give it to only one"
        )
    return maps


def facts_of_stack(name: str, stack: Any, *, is_whole: bool) -> str:
    """Ranks that each pass all the experts also compare some values of every expert."""
    is_quantized = isinstance(stack, QuantizedTensor)
    kind = f"{stack.recipe} {stack.format}" if is_quantized else stack.dtype
    facts = f"an expert's {name}={kind} {list(stack.shape[1:])}\n"
    if not is_whole:
        return facts
    values = stack.data.view(torch.uint8) if is_quantized else stack.detach().view(torch.int16)
    advice = "(shards need sharded=True)"
    facts += f"the count of experts {advice}={len(stack)}\n"
    return facts + f"a checksum of {name} {advice}={checksum(values[:, :2][..., :8])}\n"


def checksum(integers: Tensor) -> str:
    return f"{zlib.crc32(str(integers.tolist()).encode()):08x}"
