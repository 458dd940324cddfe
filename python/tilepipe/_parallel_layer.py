"""`layer` over a process group: each rank's shards, with two all-reduces between them."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilepipe._devices import is_capturing
from tilepipe._experts import moe
from tilepipe._group import require_backend, require_group
from tilepipe._handshake import Sums, handshake_of
from tilepipe._operations import chain, mlp
from tilepipe._options import Options
from tilepipe._parts import Linear, Mlp, Moe, Norm, Router
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._registry import define
from tilepipe._routing import logits, route
from tilepipe._schema import Values
from tilepipe._torch_private import group_named, is_traced

Layer = Callable[..., tuple[Tensor, Any]]


def layer_in_group(
    layer: Layer,
    group: "dist.ProcessGroup",
    x: Tensor,
    residual: Tensor | None,
    parts: Values,
    options: Options | None,
) -> tuple[Tensor, Any]:
    """`layer` is the call on one device, and `parts` are its keywords."""
    require_group("layer", group)
    try:
        no_rows = _validate(layer, x, residual, parts, options)
        if options is not None and options.batch_invariant:
            raise ValueError(
                "tilepipe.layer: batch_invariant is set, but the order in which a group adds a "
                "row depends on its position"
            )
        if not is_dynamo_compiling():
            require_backend("layer", group, x.device)
    except Exception as error:
        if not is_traced(x):
            handshake_of(group).refuse("layer", error)
        raise
    # Around this block of no width, `layer` only adds, normalises and projects. Its weights carry
    # the history that makes a backward pass raise.
    nothing = Mlp(no_rows, no_rows.T, activation="identity")
    around = {"norm": None, "block": nothing, "options": options}
    ranks = _Ranks(group, parts, no_rows.dtype, options)

    with torch.no_grad(), nullcontext() if is_traced(x) else handshake_of(group).watch("layer"):
        if (out_proj := parts["out_proj"]) is not None:
            share = chain(x, [out_proj.weight], options=options)
            is_biased = ranks.is_first and out_proj.bias is not None
            x = ranks.sum(share.float() + out_proj.bias if is_biased else share)
        r, normed = layer(
            x, residual, out_norm=parts["out_norm"], next_norm=parts["norm"], **around
        )
        share = _block_share(r if normed is None else normed, parts["block"], ranks, options)
        branch = ranks.sum(share)
    last = {"next_norm": parts["next_norm"], "next_proj": parts["next_proj"]}
    return layer(branch, r, out_norm=parts["block_norm"], **last, **around)


def _validate(
    layer: Layer, x: Tensor, residual: Tensor | None, parts: Values, options: Options | None
) -> Tensor:
    """A rank's shards make a layer of their own, which runs on no tokens. Returns [0, hidden]."""

    def without_tokens(each: Any) -> Any:
        return each[None][:0] if isinstance(each, Tensor) and each.dim() > 0 else each

    try:
        r, _ = layer(without_tokens(x), without_tokens(residual), **parts, options=options)
    except (TypeError, ValueError, RuntimeError):
        layer(x, residual, **parts, options=options)  # Its message has the caller's shapes.
        raise
    return r.flatten(0, -2)


def _block_share(
    values: Tensor, block: Mlp | Moe, ranks: "_Ranks", options: Options | None
) -> Tensor:
    fields = {each.name: getattr(block, each.name) for each in dataclasses.fields(block)}
    # With a map, an expert and its bias lie on one rank.
    if not ranks.is_first and fields.get("expert_map") is None:
        fields["down_bias"] = None
    if isinstance(block, Mlp):
        return mlp(values, **fields, options=options)
    router, shared, gate = (fields.pop(name) for name in ("router", "shared", "shared_gate"))
    ids, weights = route(values, router)
    routed = moe(values, expert_ids=ids, expert_weights=weights, **fields, options=options)
    if shared is None:
        return routed
    addend = _block_share(values, shared, ranks, options).float()
    if gate is not None:
        addend = addend * logits(values, gate.weight, gate.bias).sigmoid()
    return routed + addend


class _Ranks:
    """One call's sums. Dynamo turns their all-reduces into functional collectives."""

    def __init__(
        self, group: "dist.ProcessGroup", parts: Values, dtype: torch.dtype, options: Options | None
    ) -> None:
        self._group, self._parts, self._dtype = group, parts, dtype
        self._timeout_s = None if options is None else options.timeout_s
        self._sums, self._done = 1 if parts["out_proj"] is None else 2, 0
        self.is_first = dist.get_rank(group) == 0

    def sum(self, share: Tensor) -> Tensor:
        name = self._group.group_name
        if self._done == 0:
            numbers: list[float] = []
            sizes: list[int] = []
            facts = f"operation=layer\ndtype={self._dtype}\n"
            for part, value in self._parts.items():
                facts += _facts_of(part, value, numbers, sizes)
            notes = facts, numbers, sizes, self._sums, self._timeout_s
            total: Tensor = torch.ops.tilepipe._announce(share, name, *notes)
        else:
            total = share.float()
        with nullcontext() if is_traced(total) else handshake_of(self._group).collective("layer"):
            dist.all_reduce(total, group=self._group)
        self._done += 1
        if self._done < self._sums:
            return total.to(self._dtype)
        return torch.ops.tilepipe._confirm(total, name, self._dtype)  # type: ignore[no-any-return]


def _facts_of(name: str, value: Any, numbers: list[float], sizes: list[int]) -> str:
    """All but the shards' widths and formats. Numbers may be symbolic, so they are set apart."""
    if value is None:
        return ""
    if isinstance(value, str | bool):
        return f"{name}={value}\n"
    if isinstance(value, Linear | Norm | Mlp | Moe | Router):
        facts = f"{name}=a {type(value).__name__}\n"
        if isinstance(value, Router):
            facts += f"the count of experts={{sizes[{len(sizes)}]}}\n"
            sizes.append(value.weight.size(0))
        for each in dataclasses.fields(value):
            facts += _facts_of(f"{name}.{each.name}", getattr(value, each.name), numbers, sizes)
        return facts
    if isinstance(value, Tensor | QuantizedTensor | tuple | list):
        return f"{name}=given\n"
    numbers.append(float(value))
    return f"{name}={{numbers[{len(numbers) - 1}]:.9g}}\n"


def _announce(
    share: Tensor,
    group: str,
    facts: str,
    numbers: list[float],
    sizes: list[int],
    sums: int,
    timeout_s: float | None,
) -> Tensor:
    facts = facts.format(numbers=numbers, sizes=sizes)
    facts += f"the shape of r={list(share.shape)}\ndevice={share.device.type}\n"
    facts += f"being captured={is_capturing(share.device)}"
    handshake = handshake_of(group_named(group))
    handshake.announce("layer", facts, timeout_s, Sums(sums, share.numel(), share.device))
    return share.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _confirm(total: Tensor, group: str, dtype: torch.dtype) -> Tensor:
    # On the CPU the sums are done, so every rank has sent its note.
    handshake_of(group_named(group)).confirm(waits=total.is_cpu)
    return total.to(dtype)


# As operators, these also run in compiled code. The data that they pass on keeps them in order.
define(
    "_announce",
    "(Tensor share, str group, str facts, float[] numbers, SymInt[] sizes, int sums, "
    "float? timeout_s) -> Tensor",
    _announce,
    lambda share, *_arguments: share.new_empty(share.shape, dtype=torch.float32),
    lambda run, *_arguments: run(),
)
define(
    "_confirm",
    "(Tensor total, str group, ScalarType dtype) -> Tensor",
    _confirm,
    lambda total, _group, dtype: total.to(dtype),
    lambda run, *_arguments: run(),
)
