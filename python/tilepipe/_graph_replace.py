"""Computes a span with `layer` or `mlp`, and puts that call in its place in the graph."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from tilepipe._graph_calls import value_of
from tilepipe._graph_spans import AnyStep, Part, Span
from tilepipe._layer import layer
from tilepipe._operations import mlp
from tilepipe._options import Options

# Gives what a step computes, from real or fake values of its weights.
PartOf = Callable[[AnyStep, dict[Node, Any]], Part | None]


def compute(
    span: Span[AnyStep],
    part_of: PartOf[AnyStep],
    values: dict[Node, Any],
    options: Options | None = None,
    group: ProcessGroup | None = None,
) -> list[Tensor]:
    """tilepipe's version of `span.results`, from real or fake values of the span's inputs."""

    def part(step: AnyStep | None) -> Any:
        return step and part_of(step, values)

    block = part(span.block)
    if span.residual is None:
        arguments = {each.name: getattr(block, each.name) for each in fields(block)}
        return [mlp(values[span.x], **arguments, options=options)]
    r, y = layer(
        values[span.x],
        values[span.residual],
        out_proj=part(span.out_proj),
        out_norm=part(span.out_norm),
        norm=part(span.norm),
        block=block,
        block_norm=part(span.block_norm),
        next_norm=part(span.next_norm),
        next_proj=tuple(map(part, span.next_proj)) or None,
        options=options,
        group=group,
    )
    return [r] if y is None else [r, *y] if span.next_proj else [r, y]


def late_sources(span: Span[AnyStep]) -> list[Node]:
    """What makes the span's weights after it has begun, such as the halving of a merged one."""
    first, found, open_nodes = span.nodes[0], set[Node](), list(span.weights)
    while open_nodes:
        if not (node := open_nodes.pop()) < first and node not in found:
            found.add(node)
            open_nodes += node.all_input_nodes
    return sorted(found)


def replace_span(
    span: Span[AnyStep],
    part_of: PartOf[AnyStep],
    options: Options | None = None,
    group: ProcessGroup | None = None,
) -> None:
    nodes, given = span.nodes, [*span.activations, *span.weights]

    def call(*values: Tensor) -> list[Tensor]:
        return compute(span, part_of, dict(zip(given, values, strict=True)), options, group)

    # Tracing the public functions keeps the operators' schemas out of this file.
    x = value_of(span.x)
    with x.fake_mode, torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        traced = make_fx(call)(*map(value_of, given)).graph
    for node in late_sources(span):
        nodes[0].prepend(node)
    placeholders = (node for node in traced.nodes if node.op == "placeholder")
    copies = dict(zip(placeholders, given, strict=True))
    graph = span.x.graph
    with graph.inserting_before(nodes[0]):
        results: Any = graph.graph_copy(traced, copies)
    # Dynamo notes a node's stream among its annotations.
    annotations = {key: value for key, value in nodes[0].meta.items() if key == "custom"}
    for node in set(copies.values()) - set(given):
        node.meta = {"example_value": node.meta.get("val"), **annotations}
    for old, new in zip(span.results, results, strict=True):
        if old is not None:
            old.replace_all_uses_with(new)
    for node in reversed(nodes):
        graph.erase_node(node)
