"""`layer` over a process group: each rank's shards, with two all-reduces between them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilepipe import _autocast, _core
from tilepipe._autograd import (
    forbid_backward,
    no_backward_message,
    refuse_tangents,
    without_gradient,
)
from tilepipe._devices import is_capturing
from tilepipe._experts import moe
from tilepipe._flat_parts import flatten, rebuild
from tilepipe._group import require_backend, require_group
from tilepipe._handshake import Sums, handshake_of
from tilepipe._layer_fields import fields_of, operation_for
from tilepipe._operations import chain, mlp
from tilepipe._options import Options, checked
from tilepipe._parts import Linear, Mlp, Moe, Norm, Router
from tilepipe._peers import may_have_peers, peers_of
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._registry import define
from tilepipe._routing import logits, route
from tilepipe._schema import Values
from tilepipe._torch_private import group_named, is_traced

_PARTS = ("out_proj", "out_norm", "norm", "block", "block_norm", "next_norm", "next_proj")


def layer_in_group(
    group: "dist.ProcessGroup",
    x: Tensor,
    residual: Tensor | None,
    parts: Values,
    options: Options | None,
) -> list[Tensor]:
    """Returns [r, *y]. `parts` are the keywords of `layer`."""
    require_group("layer", group)
    if not is_traced(x):
        return _run(group, x, residual, parts, options)
    fields_of(x, residual, **parts)  # It refuses parts of the wrong class.
    words: list[str] = []
    tensors: list[Tensor] = []
    numbers: list[float] = []
    flatten(
        (x, residual, checked("layer", options), *(parts[name] for name in _PARTS)),
        words,
        tensors,
        numbers,
    )
    refuse_tangents("layer", tensors)
    dtype = _autocast.target_dtype(x, None)
    return list(
        torch.ops.tilepipe._layer_in_group(tensors, words, numbers, dtype, group.group_name)
    )


def is_summed_in_launch(
    ranks: int, x: Tensor, residual: Tensor | None, parts: Values, options: Options
) -> bool:
    """If the ranks reach one another's memory, and all have such shards."""
    call = operation_for(parts["block"]).lower((*fields_of(x, residual, **parts), None, options))
    return _core.summed_layer_plan(call, ranks) is not None


def _run(
    group: "dist.ProcessGroup",
    x: Tensor,
    residual: Tensor | None,
    parts: Values,
    options: Options | None,
) -> list[Tensor]:
    handshake = handshake_of(group)
    try:
        operation = operation_for(parts["block"])
        arguments = operation.cast((*fields_of(x, residual, **parts), None, options))
        call = operation.lower(arguments)
        if options is not None and options.batch_invariant:
            raise ValueError(
                "tilepipe.layer: batch_invariant is set, but the order in which a group adds a "
                "row depends on its position"
            )
        require_backend("layer", group, x.device)
        plan = _core.summed_layer_plan(call, dist.get_world_size(group))
    except Exception as error:
        handshake.refuse("layer", error)
        raise
    dtype, out_proj = arguments[0].dtype, parts["out_proj"]
    shape = torch.Size(
        [*x.shape[:-1], x.size(-1) if out_proj is None else out_proj.weight.shape[0]]
    )
    facts = f"operation=layer\ndtype={dtype}\n" + "".join(map(_facts_of, parts, parts.values()))
    facts += f"the shape of r={list(shape)}\ndevice={x.device.type}\n"
    facts += f"being captured={is_capturing(x.device)}"
    if not may_have_peers("layer", group, x.device):
        plan = None
    elif plan is not None and isinstance(parts["block"], Mlp):
        plan = "any"  # Only a router needs the same bits on all ranks.

    with torch.no_grad(), handshake.watch("layer"):
        sums = Sums(1 if out_proj is None else 2, shape.numel(), x.device)
        timeout_s = None if options is None else options.timeout_s
        is_agreed = handshake.announce("layer", facts, timeout_s, sums, plan)
        if is_agreed and (peers := peers_of("layer", group, x.device)):
            results = peers.run_layer(call, handshake.rounds)
        else:
            results = _run_apart(group, arguments[0], residual, parts, options)
            # On the CPU the sums are done, so every rank has sent its note.
            handshake.confirm(waits=x.is_cpu)
    return [forbid_backward("layer", each, call.differentiable(0)) for each in results]


def _run_apart(
    group: "dist.ProcessGroup",
    x: Tensor,
    residual: Tensor | None,
    parts: Values,
    options: Options | None,
) -> list[Tensor]:
    """As separate calls, with the group's own all-reduce."""
    is_first = dist.get_rank(group) == 0

    def total(share: Tensor) -> Tensor:
        wide = share.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        with handshake_of(group).collective("layer"):
            dist.all_reduce(wide, group=group)
        return wide.to(x.dtype)

    def join(branch: Tensor, stream: Tensor | None, **norms: Any) -> list[Tensor]:
        """Around a block of no width, `layer` only adds, normalises and projects."""
        no_rows = branch.new_empty(0, branch.size(-1))
        nothing = Mlp(no_rows, no_rows.T, activation="identity")
        fields = fields_of(branch, stream, norm=None, block=nothing, **norms)
        return operation_for(nothing).call(*fields, None, options)

    if (out_proj := parts["out_proj"]) is not None:
        share = chain(x, [out_proj.weight], options=options)
        x = total(
            share.float() + out_proj.bias if is_first and out_proj.bias is not None else share
        )
    r, *normed = join(x, residual, out_norm=parts["out_norm"], next_norm=parts["norm"])
    branch = total(_block_share(normed[0] if normed else r, parts["block"], is_first, options))
    last = {"next_norm": parts["next_norm"], "next_proj": parts["next_proj"]}
    return join(branch, r, out_norm=parts["block_norm"], **last)


def _block_share(
    values: Tensor, block: Mlp | Moe, is_first: bool, options: Options | None
) -> Tensor:
    fields = {each.name: getattr(block, each.name) for each in dataclasses.fields(block)}
    # With a map, an expert and its bias lie on one rank.
    if not is_first and fields.get("expert_map") is None:
        fields["down_bias"] = None
    if isinstance(block, Mlp):
        return mlp(values, **fields, options=options)
    router, shared, gate = (fields.pop(name) for name in ("router", "shared", "shared_gate"))
    ids, weights = route(values, router)
    routed = moe(values, expert_ids=ids, expert_weights=weights, **fields, options=options)
    if shared is None:
        return routed
    addend = _block_share(values, shared, is_first, options).float()
    if gate is not None:
        addend = addend * logits(values, gate.weight, gate.bias).sigmoid()
    return routed + addend


def _facts_of(name: str, value: Any) -> str:
    """All but the shards' widths and formats."""
    if value is None:
        return ""
    if isinstance(value, str | bool):
        return f"{name}={value}\n"
    if isinstance(value, Linear | Norm | Mlp | Moe | Router):
        facts = f"{name}=a {type(value).__name__}\n"
        if isinstance(value, Router):
            facts += f"the count of experts={len(value.weight)}\n"
        fields = (each.name for each in dataclasses.fields(value))
        return facts + "".join(_facts_of(f"{name}.{each}", getattr(value, each)) for each in fields)
    if isinstance(value, Tensor | QuantizedTensor | tuple | list):
        return f"{name}=given\n"
    return f"{name}={float(value):.9g}\n"


def _operator(run: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
    def on_flat_parts(
        tensors: list[Tensor],
        words: list[str],
        numbers: list[float],
        dtype: torch.dtype | None,
        group: str,
    ) -> list[Tensor]:
        x, residual, options, *parts = rebuild(iter(words), iter(tensors), iter(numbers))
        with torch.autocast("cuda" if x.is_cuda else "cpu", dtype, enabled=dtype is not None):
            return run(group, x, residual, dict(zip(_PARTS, parts, strict=True)), options)

    return on_flat_parts


def _run_alone(
    _group: str, x: Tensor, residual: Tensor | None, parts: Values, options: Options
) -> list[Tensor]:
    """A rank's shards make a layer of their own, with results of the same shapes."""
    return operation_for(parts["block"]).call(*fields_of(x, residual, **parts), None, options)


# One operator, so that compiled code too chooses between the two ways when it runs.
define(
    "_layer_in_group",
    "(Tensor[] tensors, str[] words, float[] numbers, ScalarType? autocast, str group) -> Tensor[]",
    _operator(lambda name, *arguments: _run(group_named(name), *arguments)),
    _operator(_run_alone),
    without_gradient(no_backward_message("layer")),
)
