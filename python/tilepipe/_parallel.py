"""MLP blocks and chains spread over several devices."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilepipe import _core
from tilepipe._arguments import integer, tensor_list
from tilepipe._autograd import forbid_backward, refuse_tangents
from tilepipe._core import Partition
from tilepipe._devices import CPU, Device, lower_devices, release_cached_memory, torch_device
from tilepipe._group import Membership
from tilepipe._operations import Activation
from tilepipe._options import Options, checked
from tilepipe._quantized_tensor import QuantizedTensor, Weight
from tilepipe._schema import Values
from tilepipe._shards import join_shards
from tilepipe._torch_private import disable_dynamo, refuse_recording

Strategy = Literal["auto", "pipeline", "micro_batch", "tensor", "tensor_pipelined", "hybrid"]


@dataclasses.dataclass(frozen=True)
class StrategyChoice:
    """What runs for the token counts above the previous choice's, up to `most_tokens`."""

    __module__ = "tilepipe"  # Pickles hold this name.

    most_tokens: int
    strategy: str
    micro_batches: int


class ParallelBlock:
    """What `ParallelMlp` and `ParallelChain` have in common."""

    _operation: str
    _block: _core.Block
    _description: str
    _overrides: object = None

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Returns the block's result for `x`, plus `residual`, by the conventions of `mlp`.

        The tensors lie on `self.device`, and `x` has at most `max_tokens` tokens. Calls on one
        block are ordered, and so are replays of graphs, which keep the block alive. Under
        torch.compile the call is a graph break.
        """
        if is_dynamo_compiling():
            result: Tensor = _call_uncompiled(self, x, residual, out)
            return result
        try:
            refuse_recording(self._operation)
            refuse_tangents(self._operation, (x, residual))
            call = _core.BlockCall(self._block, x, residual, out)
            result = call.run()
        except BaseException:
            self._block.note_refusal()
            raise
        return forbid_backward(self._operation, result, call.differentiable)

    @property
    def device(self) -> torch.device:
        """Where a call's tensors lie: the first device's memory, or this rank's."""
        return torch_device(self._block.gpu)

    @property
    def max_tokens(self) -> int:
        return self._max_tokens

    @property
    def choices(self) -> list[StrategyChoice]:
        """What runs for each range of token counts, in rising order."""
        return [StrategyChoice(*choice) for choice in self._block.choices]

    @property
    def fallback_reason(self) -> str | None:
        """Why the block does not run as it was asked to, or None if it does."""
        return self._block.fallback_reason or None

    @property
    def weight_bytes(self) -> list[int]:
        """The memory that each device of this process holds for this block's weights."""
        return self._block.weight_bytes

    def __repr__(self) -> str:
        # Neighbouring choices may differ only in their micro-batches.
        choices = self.choices
        ranges = ", ".join(
            f"{choice.strategy} up to {choice.most_tokens}"
            for choice, following in zip(choices, [*choices[1:], None], strict=True)
            if following is None or following.strategy != choice.strategy
        )
        return f"<{self._operation} {self._description} on {self._place}: {ranges} tokens>"

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"tilepipe.{self._operation}: a block holds its devices' memory, so it cannot be "
            "pickled or copied; keep the weights, and build another block from them"
        )

    def _build(
        self,
        weights: Values,
        activation: str,
        devices: Iterable[Device | Partition] | None,
        group: "dist.ProcessGroup | None",
        strategy: str,
        max_tokens: int,
        options: Options | None,
        share_with: "ParallelBlock | None",
        dtype: torch.dtype | None,
        sharded: bool = False,
    ) -> None:
        operation = self._operation
        label = f"tilepipe.{operation}:"
        if devices is None and group is None:
            raise TypeError(f"{label} neither devices nor group was given, but it needs one")
        if not isinstance(sharded, bool):
            raise TypeError(f"{label} sharded is {sharded!r}, but must be a bool")
        if not isinstance(strategy, str):
            raise TypeError(f"{label} strategy is {strategy!r}, but must be a str")
        if not isinstance(share_with, ParallelBlock | None):
            raise TypeError(f"{label} share_with is {share_with!r}, but must be another block")
        if not any(dtype is each for each in (None, torch.bfloat16, torch.float16)):
            raise TypeError(
                f"{label} dtype is {dtype!r}, but must be torch.bfloat16 or torch.float16"
            )
        self._max_tokens = integer(operation, "max_tokens", max_tokens, bits=64)
        lowered = [] if devices is None else lower_devices(operation, devices)

        if group is None:
            membership = None
            self._place = _describe_devices(lowered)
        else:
            if devices is None:
                weight = next(iter(_layers_of(weights)), None)
                values = weight.data if isinstance(weight, QuantizedTensor) else weight
                lowered = [values.get_device() if isinstance(values, Tensor) else CPU]
            if len(lowered) != 1 or isinstance(lowered[0], Partition):
                raise ValueError(
                    f"{label} devices is {_describe_devices(lowered)}, but with a group it must "
                    "hold this rank's one GPU, or the CPU"
                )
            membership, lowered = Membership(operation, group, lowered[0]), []
            self._place = f"{membership.device} as rank {membership.rank} of {membership.size}"
        setup = {
            "activation": activation,
            "devices": lowered,
            "group": membership.lowered() if membership else None,
            "strategy": strategy,
            "max_tokens": self._max_tokens,
            "options": checked(operation, options)._native,
            "share_with": share_with._block if share_with else None,
            "overrides": self._overrides,
            "dtype": dtype,
        }
        if sharded:
            if membership is None:
                raise ValueError(f"{label} sharded is True, but needs a group")
            weights = join_shards(membership, weights, dtype)
        release_cached_memory()
        signature = _core.Signature(operation, [*weights, *setup])
        self._block = _core.build_block(signature, (*weights.values(), *setup.values()))
        self._description = _describe_layers(weights, activation)
        # Of blocks that share one choice, only the first warns.
        if self.fallback_reason and share_with is None:
            warnings.warn(f"{label} {self.fallback_reason}", RuntimeWarning, stacklevel=3)


_call_uncompiled = disable_dynamo(ParallelBlock.__call__)


class ParallelMlp(ParallelBlock):
    """An MLP block whose weights are spread over several devices.

    Building it blocks, and copies each device's share of the weights. The originals may then be
    freed, and later changes to them are not seen.

    Args:
        up, down, activation, gate, up_bias, gate_bias, down_bias: As for `mlp`. They lie on the
            CPU or on any one GPU.
        devices: One to eight of one kind: GPUs (0, "cuda:1" or a torch.device), `partitions`, or
            "cpu" for threads. With a group, this rank's one device, by default that of `up`.
        group: A torch.distributed group with any backend. Every rank builds its blocks, and calls
            them, in the same order with the same values. All raise if samples of those differ.
        sharded: Each rank passes only its rows of up, gate and their biases, and its columns of
            down. Shards may be uneven, and down_bias stays whole.
        strategy: How the work is spread. "auto" measures the others while it builds.
        max_tokens: The most tokens in one call.
        options: How calls run.
        share_with: A block of the same shape and set-up, whose workspace and measured choice this
            one takes. Calls on the two are then ordered like calls on one.
        dtype: That of x, for quantised weights without a bias. Such a block takes BF16 and FP16
            alike, unless it has to dequantise them: to this dtype, or else to BF16.
    """

    _operation = "ParallelMlp"

    def __init__(
        self,
        up: Weight,
        down: Weight,
        *,
        activation: Activation,
        gate: Weight | None = None,
        up_bias: Tensor | None = None,
        gate_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        devices: Iterable[Device | Partition] | None = None,
        group: "dist.ProcessGroup | None" = None,
        sharded: bool = False,
        strategy: Strategy = "auto",
        max_tokens: int = 8192,
        options: Options | None = None,
        share_with: "ParallelMlp | None" = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        weights = {"up": up, "down": down, "gate": gate}
        weights |= {"up_bias": up_bias, "gate_bias": gate_bias, "down_bias": down_bias}
        setup = (devices, group, strategy, max_tokens, options, share_with, dtype)
        self._build(weights, activation, *setup, sharded)


class ParallelChain(ParallelBlock):
    """1 to 8 layers spread over several devices, with the activation between them.

    `weights` and `activation` are as for `chain`, and the rest as for `ParallelMlp`.
    """

    _operation = "ParallelChain"

    def __init__(
        self,
        weights: Iterable[Weight],
        *,
        activation: Activation = "identity",
        devices: Iterable[Device | Partition] | None = None,
        group: "dist.ProcessGroup | None" = None,
        strategy: Strategy = "auto",
        max_tokens: int = 8192,
        options: Options | None = None,
        share_with: "ParallelChain | None" = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        layers = {"weights": tensor_list("ParallelChain", "weights", weights)}
        setup = (devices, group, strategy, max_tokens, options, share_with, dtype)
        self._build(layers, activation, *setup)


def _layers_of(weights: Values) -> list[Any]:
    return weights["weights"] if "weights" in weights else [weights["up"], weights["down"]]


def _describe_layers(weights: Values, activation: str) -> str:
    layers = _layers_of(weights)
    if weights.get("gate") is not None:
        activation = f"gated {activation}"
    widths = [layers[0].shape[1], *map(len, layers)]
    kinds = dict.fromkeys(
        str(each.dtype) if isinstance(each, Tensor) else each.recipe for each in layers
    )
    return f"{' -> '.join(map(str, widths))} ({activation}, {' and '.join(kinds)})"


def _describe_devices(devices: list[int | Partition]) -> str:
    def name(device: int | Partition) -> str:
        if isinstance(device, Partition):
            return f"{device.sms} SMs of cuda:{device.gpu}"
        return str(torch_device(device))

    names = [name(device) for device in devices]
    alike = len(names) > 1 and len(set(names)) == 1
    return f"{len(names)} x {names[0]}" if alike else f"[{', '.join(names)}]"
