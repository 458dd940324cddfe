"""Experts spread over several devices."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilepipe import _core, _expert_shares
from tilepipe._arguments import integer, refuse_type
from tilepipe._autograd import forbid_backward, refuse_tangents
from tilepipe._core import Partition
from tilepipe._devices import CPU, Device, is_capturing, lower_devices, torch_device
from tilepipe._experts import MOE, moe
from tilepipe._group import Membership, require_backend, require_group
from tilepipe._handshake import handshake_of
from tilepipe._operations import Activation
from tilepipe._options import Options
from tilepipe._peers import may_have_peers, peers_of
from tilepipe._quantized_tensor import QuantizedTensor, Weight
from tilepipe._schema import Values
from tilepipe._torch_private import disable_dynamo, refuse_recording

_NAME = "ParallelMoe"
_LABEL = f"tilepipe.{_NAME}:"


class ParallelMoe:
    """A mixture-of-experts block, each of whose experts lies on one of several devices.

    A token travels once to each device that holds one of its experts, and none is dropped. The
    devices' results are added in FP32, in the order of the devices.

    Args:
        gate_up, down, activation: As for `moe`, like the keywords from `gate_up_bias` on. Each
            device copies an equal run of the experts, and the first ones take what is left over.
        devices: Of one kind: GPUs (0, "cuda:1" or a torch.device), `partitions`, or "cpu". With a
            group, this rank's one device, by default that of `gate_up`.
        group: A torch.distributed group whose backend has an all-to-all for that device. Every
            rank builds its blocks, and calls them, in the same order.
        sharded: Each rank passes only its own experts, any number of them, which are read in
            place. They follow one another in rank order, unless each rank passes its `expert_map`.
        max_tokens: The most tokens in one rank's call.
    """

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        *,
        activation: Activation,
        devices: Iterable[Device | Partition] | None = None,
        group: "dist.ProcessGroup | None" = None,
        sharded: bool = False,
        max_tokens: int = 8192,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gated: bool = True,
        interleaved: bool = False,
        limit: float | None = None,
        alpha: float = 1.0,
        up_offset: float = 0.0,
        options: Options | None = None,
        expert_map: Tensor | None = None,
        weights_on_input: bool = False,
    ) -> None:
        stacks: Values = {"gate_up": gate_up, "down": down}
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        stacks |= {name: bias for name, bias in biases.items() if bias is not None}
        settings: Values = {"activation": activation, "gated": gated, "interleaved": interleaved}
        settings["weights_on_input"] = weights_on_input
        clamp = {"limit": limit, "alpha": alpha, "up_offset": up_offset}
        self._keywords: Values = settings | clamp | {"options": options}
        self._group = group
        if group is not None:
            require_group(_NAME, group)
        try:
            self._max_tokens = integer(_NAME, "max_tokens", max_tokens, bits=64)
            if self._max_tokens < 1:
                raise ValueError(f"{_LABEL} max_tokens is {max_tokens}, but must be at least 1")
            if not isinstance(sharded, bool):
                raise TypeError(f"{_LABEL} sharded is {sharded!r}, but must be a bool")
            if sharded and group is None:
                raise ValueError(f"{_LABEL} sharded is True, but needs a group")
            self._validate_experts(stacks | {"expert_map": expert_map})
            processors, self._devices = _devices_of(devices, group, gate_up.device)
            count = len(self._devices) if group is None else dist.get_world_size(group)
            self._first = 0 if group is None else dist.get_rank(group)
            runs = _expert_shares.even_runs(len(down), count)
            self._shares = [
                _expert_shares.placed(stacks, device, None if sharded else runs[index])
                for index, device in enumerate(self._devices, self._first)
            ]
        except Exception as error:
            self._refuse(error)
            raise

        # It stands in for weights that require grad, so that a backward pass raises.
        is_trained = any(
            isinstance(each, Tensor) and each.requires_grad for each in stacks.values()
        )
        self._anchors = [torch.empty(0, requires_grad=True)] * is_trained
        if group is not None:
            settings |= {
                name: each if each is None else float(each) for name, each in clamp.items()
            }
            self._agree(group, stacks, settings, expert_map, sharded)
        if group is not None and sharded:
            mine = len(down), None if expert_map is None else expert_map.cpu()
            gpu = CPU if self.device.type == "cpu" else self.device.index
            maps = _expert_shares.maps_of_shards(Membership(_NAME, group, gpu).gather_objects(mine))
        else:
            maps = _expert_shares.maps_of_runs(runs, expert_map)
        self._maps = [maps[i].to(device) for i, device in enumerate(self._devices, self._first)]
        # Whether each device holds each id. A last column stands for all the ids of no expert.
        self._holds = torch.nn.functional.pad(maps >= 0, (0, 1)).to(self.device)
        self._owners = (
            (maps >= 0).int().argmax(0).where((maps >= 0).any(0), -1).int().to(self.device)
        )
        shares_memory = (
            group is None and len(set(self._devices)) == 1 and count <= _core.max_devices
        )
        self._side_by_side = _core.ExpertDevices.make(processors) if shares_memory else None

    def __call__(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        """Returns what `moe` does. In a group, each rank passes its own tokens, or none.

        The tensors lie on `self.device`. Where tokens travel through PyTorch, the call waits for
        the GPU to learn the routing, and a captured call sends every token to every rank instead.
        There is no backward pass, and under torch.compile the call is a graph break.
        """
        if is_dynamo_compiling():
            result: Tensor = _call_uncompiled(self, x, expert_ids, expert_weights)
            return result
        try:
            calls = self._validate_call(x, expert_ids, expert_weights)
        except Exception as error:
            self._refuse(error)
            raise
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            if self._side_by_side is not None:
                result = self._side_by_side.run(calls)
            elif self._group is None:
                result = self._run_in_pytorch(x, expert_ids, expert_weights)
            else:
                with handshake_of(self._group).watch(_NAME):
                    result = self._run_in_group(
                        self._group, calls[0], x, expert_ids, expert_weights
                    )
        return forbid_backward(_NAME, result, calls[0].differentiable(0) + self._anchors)

    @property
    def device(self) -> torch.device:
        """Where a call's tensors lie: the first device's memory, or this rank's."""
        return self._devices[0]

    @property
    def max_tokens(self) -> int:
        return self._max_tokens

    @property
    def weight_bytes(self) -> list[int]:
        """The memory of the experts on each device of this process."""
        return [sum(each.nbytes for each in share.values()) for share in self._shares]

    def __repr__(self) -> str:
        held = ", ".join(
            f"{len(share['down'])} on {device}"
            for share, device in zip(self._shares, self._devices, strict=True)
        )
        rank = "" if self._group is None else f" as rank {self._first} of {len(self._holds)}"
        return f"<{_NAME} of experts: {held}{rank}>"

    def _read_instead(self, stacks: Values) -> None:
        """For a sharded block: other experts, of the same shapes and in the same places."""
        self._shares = [stacks]

    def _fits_peers(self, top_k: int, tokens: int) -> bool:
        """Whether so many tokens of all ranks together travel through the peers' memory."""
        x = torch.empty(
            0, self._shares[0]["gate_up"].shape[-1], dtype=self._dtype, device=self.device
        )
        ids = x.new_empty(0, top_k, dtype=torch.int32)
        return _core.fits_expert_rows(self._lower(x, ids, ids.float(), self._shares[0]), tokens)

    def _refuse(self, error: Exception) -> None:
        if self._group is not None:
            handshake_of(self._group).refuse(_NAME, error)

    def _lower(self, x: Any, ids: Any, weights: Any, experts: Values) -> _core.Call:
        """Checks them as `moe` does."""
        values = {"x": x, "expert_ids": ids, "expert_weights": weights, **experts, **self._keywords}
        try:
            return MOE.lower(tuple(map(values.get, MOE.schema.names)))
        except (TypeError, ValueError) as error:
            raise type(error)(str(error).replace("tilepipe.moe:", _LABEL)) from None

    def _validate_experts(self, experts: Values) -> None:
        gate_up = experts["gate_up"]
        if not isinstance(gate_up, Tensor | QuantizedTensor):
            refuse_type(_NAME, "gate_up", gate_up, "a torch.Tensor or a QuantizedTensor")
        dtypes = [each.dtype for each in experts.values() if isinstance(each, Tensor)]
        self._dtype = torch.float16 if dtypes[:1] == [torch.float16] else torch.bfloat16
        x = torch.empty(0, *gate_up.shape[-1:], dtype=self._dtype, device=gate_up.device)
        ids = x.new_empty(0, 1, dtype=torch.int32)
        self._lower(x, ids, ids.float(), experts)

    def _validate_call(self, x: Tensor, ids: Tensor, weights: Tensor) -> list[_core.Call]:
        """Returns the calls of the devices that read these very tensors."""
        refuse_recording(_NAME)
        refuse_tangents(_NAME, (x, weights))
        calls = [
            self._lower(x, ids, weights, self._shares[index] | {"expert_map": self._maps[index]})
            for index in range(1 if self._side_by_side is None else len(self._shares))
        ]
        if (tokens := math.prod(x.shape[:-1])) > self._max_tokens:
            raise ValueError(
                f"{_LABEL} x has {tokens} tokens, but max_tokens is {self._max_tokens}"
            )
        if len(set(self._devices)) > 1 and is_capturing(self.device):
            raise RuntimeError(
                f"{_LABEL} a graph is being captured, but devices names several GPUs; capture "
                "needs a group, with a process for each"
            )
        return calls

    def _agree(
        self,
        group: "dist.ProcessGroup",
        stacks: Values,
        settings: Values,
        expert_map: Tensor | None,
        sharded: bool,
    ) -> None:
        common = {"operation": f"building a {_NAME}", "sharded": sharded, **settings}
        common |= {"max_tokens": self._max_tokens, "device": self.device.type}
        if expert_map is not None:
            common["the length of expert_map"] = len(expert_map)
            if not sharded:
                common["a checksum of expert_map"] = _expert_shares.checksum(expert_map)
        facts = "".join(f"{name}={value}\n" for name, value in common.items())
        for name, stack in stacks.items():
            facts += _expert_shares.facts_of_stack(name, stack, is_whole=not sharded)
        handshake = handshake_of(group)
        handshake.meet(_NAME, facts, None)
        self._number = next(handshake.blocks)

    def _meet(self, group: "dist.ProcessGroup", dtype: torch.dtype, top_k: int, own: Any) -> Any:
        facts = (
            f"operation={_NAME}\nthe block's number={self._number}\ndtype={dtype}\n"
            f"top_k={top_k}\nbeing captured={is_capturing(self.device)}"
        )
        options = self._keywords["options"]
        return handshake_of(group).meet(_NAME, facts, options and options.timeout_s, own)

    def _run_in_group(
        self, group: "dist.ProcessGroup", call: _core.Call, x: Tensor, ids: Tensor, weights: Tensor
    ) -> Tensor:
        tokens = math.prod(x.shape[:-1]) if may_have_peers(_NAME, group, x.device) else None
        counts = self._meet(group, x.dtype, ids.size(-1), tokens)
        fits = None not in counts and _core.fits_expert_rows(call, sum(counts))
        if fits and (peers := peers_of(_NAME, group, x.device)):
            return peers.run_experts(call, handshake_of(group).rounds, self._owners, counts)
        return self._run_in_pytorch(x, ids, weights)

    def _run_in_pytorch(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        tokens, no_expert = math.prod(x.shape[:-1]), self._holds.size(1) - 1
        ids = ids.reshape(tokens, ids.size(-1))
        ids = ids.where((ids >= 0) & (ids < no_expert), no_expert)
        layout = _RowLayout(x.dtype, x.size(-1), ids.size(-1))
        rows = layout.pack(tokens, x, ids, weights)

        is_one_gpu = self._group is None and x.is_cuda and len(set(self._devices)) == 1
        routes: Sequence[Tensor | slice]
        if is_one_gpu or is_capturing(x.device):
            # The host cannot know the routing, or need not. A device's map skips the others' ids.
            routes = [slice(None)] * len(self._holds)
        else:
            is_sent = self._holds[:, ids].any(-1)
            routes = is_sent.nonzero()[:, 1].split(is_sent.sum(1).tolist())  # type: ignore[no-untyped-call, unused-ignore]
        sent = [rows[route] for route in routes]

        if self._group is None:
            # A copy makes both GPUs' streams wait, so all start ahead of the experts.
            arrived = [each.to(device) for each, device in zip(sent, self._devices, strict=True)]
            results = [self._experts(i, layout, each) for i, each in enumerate(arrived)]
        else:
            results = self._results_of_ranks(self._group, layout, sent)

        outputs = self._shares[0]["down"].shape[1]
        total = x.new_zeros(tokens, outputs, dtype=torch.float32)
        for route, result in zip(routes, results, strict=True):
            total[route] += result.to(x.device)
        return total.view(*x.shape[:-1], outputs).to(x.dtype)

    def _experts(self, index: int, layout: "_RowLayout", rows: Tensor) -> Tensor:
        x, ids, weights = layout.fields(rows)
        keywords: Values = self._shares[index] | self._keywords
        keywords["expert_map"] = self._maps[index]
        return moe(x, expert_ids=ids, expert_weights=weights, **keywords)

    def _results_of_ranks(
        self, group: "dist.ProcessGroup", layout: "_RowLayout", sent: list[Tensor]
    ) -> list[Tensor]:
        outgoing = [len(each) for each in sent]
        counts = self._meet(group, layout.dtypes[0], layout.widths[1], outgoing)
        incoming = [each[self._first] for each in counts]

        def exchange(rows: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
            received = rows.new_empty(sum(incoming), rows.size(1))
            # Not every backend knows BF16.
            as_bytes = received.view(torch.uint8), rows.view(torch.uint8)
            with handshake_of(group).collective(_NAME):
                dist.all_to_all_single(*as_bytes, incoming, outgoing, group=group)
            return received

        results = self._experts(0, layout, exchange(torch.cat(sent), outgoing, incoming))
        return list(exchange(results, incoming, outgoing).split(outgoing))  # type: ignore[no-untyped-call, unused-ignore]


_call_uncompiled = disable_dynamo(ParallelMoe.__call__)


class _RowLayout:
    """A token's x, ids and weights as one row of bytes, aligned for `moe` to read them in place."""

    def __init__(self, dtype: torch.dtype, hidden: int, top_k: int) -> None:
        self.dtypes, self.widths = (dtype, torch.int32, torch.float32), (hidden, top_k, top_k)
        rooms = (-(-size // 16) * 16 for size in (2 * hidden, 4 * top_k, 4 * top_k))
        *self._starts, self._bytes = itertools.accumulate(rooms, initial=0)

    def fields(self, rows: Tensor) -> list[Tensor]:
        places = zip(self._starts, self.dtypes, self.widths, strict=True)
        return [rows[:, start:].view(dtype)[:, :width] for start, dtype, width in places]

    def pack(self, tokens: int, *tensors: Tensor) -> Tensor:
        rows = tensors[0].new_zeros(tokens, self._bytes, dtype=torch.uint8)
        for field, tensor in zip(self.fields(rows), tensors, strict=True):
            field.copy_(tensor.reshape(field.shape))
        return rows


def _devices_of(
    devices: Iterable[Device | Partition] | None,
    group: "dist.ProcessGroup | None",
    of_weights: torch.device,
) -> tuple[list[int | Partition], list[torch.device]]:
    """As the extension takes them, and the memory of each."""
    if devices is None and group is None:
        raise TypeError(f"{_LABEL} neither devices nor group was given, but it needs one")
    lowered = lower_devices(_NAME, [of_weights] if devices is None else devices)
    gpus = [each.gpu if isinstance(each, Partition) else each for each in lowered]
    places = list(map(torch_device, gpus))
    label = f"{_LABEL} devices is [{', '.join(map(str, places))}], but"
    if len({each.type for each in places}) != 1:
        raise ValueError(f"{label} must hold at least one device, and only one kind")
    if max(gpus) != CPU and max(gpus) >= torch.cuda.device_count():
        raise ValueError(f"{label} PyTorch sees {torch.cuda.device_count()} GPUs")
    if group is not None:
        if len(lowered) != 1 or isinstance(lowered[0], Partition):
            raise ValueError(f"{label} with a group it must hold this rank's one GPU, or the CPU")
        require_backend(_NAME, group, places[0])
    return lowered, places
