"""Widens a patched block's `mlp` to a `layer`, in the graphs that torch.compile makes.

A block asks for this while Dynamo traces it. So there is no global pass or setting, any back end
gets the result, and a back end's cache is keyed by the graph as it is rewritten.
"""

import os
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    statically_known_true,
)
from torch.fx.node import map_arg

from tilepipe._graph_calls import read_sizes_from_placeholders, value_of
from tilepipe._graph_operators import (
    Match,
    match_block,
    match_norms_and_linears,
    only_reads,
    remove_idle_nodes,
)
from tilepipe._graph_replace import late_sources, replace_span
from tilepipe._graph_spans import MOST_FP8_TOKENS, MOST_TOKENS, Part, Span, SpanFinder
from tilepipe._options import Options
from tilepipe._parts import Linear, Mlp, Norm
from tilepipe._quantized_tensor import QuantizedTensor, Weight
from tilepipe._torch_private import Tracing, is_plain_fake

_OFFERED = "tilepipe_offered"
_DEADLINES = ("timeout_s", "on_timeout")
_FP8_RECIPES = ("fp8_tensor", "fp8_row", "fp8_block")
# The package's own globals, `mlp`'s schema and the blocks' formulas never change. Checking them
# before every run would cost a small model more than its blocks gain.
_CONSTANTS = re.compile(
    r"G\['__import_tilepipe\w*'\]\.(\w+$|\w+\.__code__$|MLP\.|_FORMS\[\d+\]\.(block|around))"
)


def offer_last_block(tracing: Tracing) -> None:
    nodes = tracing.graph.nodes
    block = next(iter(reversed(nodes)), None)
    # A saved program may run on any device. After a graph break, the call is in another graph.
    if tracing.is_export or block is None or block.target is not torch.ops.tilepipe.mlp:
        return
    if not any(_OFFERED in node.meta for node in nodes):
        tracing.when_complete(lambda module: _widen(module, not tracing.has_marked_sizes()))
        tracing.when_complete(lambda _: tracing.drop_guards(_CONSTANTS))
    block.meta[_OFFERED] = True


def _number(node: Node) -> float:
    """One that Dynamo has made an input of the graph. This guards on its value."""
    return float(value_of(node))


def _part_of(step: Match, values: dict[Node, Any]) -> Part:
    return step.part(lambda node: values[node] if node in step.weights else _number(node))


def _options_of(block: Node) -> Options | None:
    """None unless they set deadlines at most. The others choose how an `mlp` runs."""
    given = {"kernel" if name == "gpu_kernel" else name: v for name, v in block.kwargs.items()}
    keywords: Any = map_arg(given, _number)
    options = Options(**keywords)
    return options if options == Options(**{n: getattr(options, n) for n in _DEADLINES}) else None


def _has_decode_kernel(device: torch.device) -> bool:
    """The CPU back end stands in for a Hopper."""
    if device.type == "cpu":
        return True
    is_hopper = not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and os.environ.get("TILEPIPE_PORTABLE") != "1"


def _is_read_in_place(weight: Weight, x: Tensor) -> bool:
    """By the decode kernel, and in a format with which that is faster."""
    if isinstance(weight, QuantizedTensor):
        is_fast, data = weight.recipe in _FP8_RECIPES and x.dtype is torch.bfloat16, weight.data
    else:
        is_fast, data = weight.dtype is x.dtype, weight
    if not is_fast or data.dim() != 2 or data.stride(1) != 1:
        return False
    return all(size * data.itemsize % 16 == 0 for size in (*data.shape, data.stride(0)))


def _takes(part: Part, step: Match) -> bool:
    """Whether `layer` gives what the step gives: no broadcast, no other type and no gradient."""
    x, y = value_of(step.inputs[0]), value_of(step.outputs[0])
    values = [x, *step.weights.values(), *map(value_of, step.nodes)]
    if not all(is_plain_fake(each) and each.device == x.device for each in values):
        return False
    if y.requires_grad or y.dtype is not x.dtype or x.dim() == 0:
        return False
    # Comparing such sizes would raise, or add guards.
    if free_unbacked_symbols(x) or free_symbols(list(step.weights.values())):
        return False
    if isinstance(part, Mlp):
        return all(
            _is_read_in_place(w, x) for w in (part.gate, part.up, part.down) if w is not None
        )
    assert isinstance(part, Linear | Norm)
    vector = part.bias if isinstance(part, Linear) else part.weight
    if vector is not None and (vector.dtype is not x.dtype or vector.shape != y.shape[-1:]):
        return False
    if isinstance(part, Linear):
        return _is_read_in_place(part.weight, x)
    return {value_of(node).dtype for node in step.nodes} <= {x.dtype, torch.float32}


def _layout_of(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.dim(), tensor.shape


def _can_replace(span: Span[Match]) -> bool:
    nodes, y = span.nodes, value_of(span.block.outputs[0])
    for total in span.additions:
        for value in map(value_of, (total, *total.all_input_nodes)):
            if not is_plain_fake(value) or value.requires_grad or free_unbacked_symbols(value):
                return False
            if _layout_of(value) != _layout_of(y):
                return False
    inside, node = set(nodes), nodes[0]
    while node is not nodes[-1]:
        node = node.next
        # `layer` takes the first node's place, so it would miss a hook's write to the residual.
        if node not in inside and not only_reads(node):
            return False
    return (
        inside.isdisjoint(late_sources(span))
        and all(node.meta.get("custom") == nodes[0].meta.get("custom") for node in nodes)
        and all(value_of(each).is_contiguous() for each in span.results if each is not None)
    )


def _has_few_tokens(x: Tensor, block: Part, may_guard: bool) -> bool:
    """A dynamic count gets a guard, and so one graph on each side of the limit."""
    is_fp8 = any(isinstance(each, QuantizedTensor) for each in vars(block).values())
    is_few = x.numel() // x.size(-1) <= (MOST_FP8_TOKENS if is_fp8 else MOST_TOKENS)
    return bool(is_few) if may_guard else statically_known_true(is_few)


def _widen(module: GraphModule, may_guard: bool) -> None:
    graph = module.graph
    offered = [node for node in graph.nodes if node.meta.pop(_OFFERED, False)]
    blocks = [
        node
        for node in offered
        if _has_decode_kernel(value_of(node).device) and not value_of(node).requires_grad
    ]
    if not blocks:
        return
    read_sizes_from_placeholders(graph)
    remove_idle_nodes(graph)
    steps = [*map(match_block, blocks), *match_norms_and_linears(graph)]
    # Numbers decide nothing here, and reading them would add guards.
    parts = {s: part for s in steps if _takes(part := s.part(value_of), s)}
    finder, chosen, claimed = SpanFinder(parts, branch_norms=True), [], set[Node]()
    for block, part in parts.items():
        if isinstance(part, Mlp) and (options := _options_of(block.nodes[0])):
            spans = (each for each in finder.around(block) if each.residual is not None)
            span = next((s for s in spans if claimed.isdisjoint(s.nodes) and _can_replace(s)), None)
            if span and _has_few_tokens(value_of(span.x), part, may_guard):
                chosen.append((span, options))
                claimed.update(span.nodes)
    # From the end, since a span's result is the next one's residual.
    for span, options in reversed(chosen):
        replace_span(span, _part_of, options)
    graph.lint()  # type: ignore[no-untyped-call, unused-ignore]
    module.recompile()
