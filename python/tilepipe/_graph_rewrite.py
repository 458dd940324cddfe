"""Rewrites a Dynamo graph to call `layer` and `mlp`. It knows no engine: a `Reader` does."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.fx import GraphModule, Interpreter, Node

from tilepipe._agreement import Declined, reason_of, require_agreement
from tilepipe._graph_calls import (
    Call,
    Owners,
    find_calls,
    inputs_of,
    read_sizes_from_placeholders,
    value_of,
)
from tilepipe._graph_replace import PartOf, compute, replace_span
from tilepipe._graph_spans import Part, Span, SpanFinder
from tilepipe._options import Options
from tilepipe._parts import Mlp, Moe
from tilepipe._quantized_tensor import QuantizedTensor

# Gives what stands for one of a module's tensors, or None if the call does not read that tensor.
Read = Callable[[Tensor | None], Any]
# Tokens, and the sizes of x and the residual. The second lets the block outweigh the residual.
_PROBES = ((16, 1.0, 1.0), (3, 1 / 16, 1 / 256))


class Reader(Protocol):
    """What an engine knows about its modules."""

    def part_of(self, call: Call, read: Read) -> Part | None:
        """What the call computes, with every tensor passed through `read`. It may decline."""

    def is_collective(self, node: Node) -> bool: ...

    def running(self, tokens: int) -> AbstractContextManager[None]:
        """What the engine's operators need around them."""

    def probe_size(self, module: nn.Module) -> float:
        """A standard deviation of inputs that the module does not clip."""


@dataclass(frozen=True)
class Outcome:
    """For one block: the operation that took it, if any, and why a longer span was not taken."""

    block: nn.Module
    operation: str | None
    reason: str | None


def _reading(call: Call, values: Callable[[Node], Any]) -> Read:
    placeholders = {id(tensor): node for node, tensor in call.weights.items()}
    return lambda tensor: values(placeholders[id(tensor)]) if id(tensor) in placeholders else None


def _parts_by(reader: Reader) -> PartOf[Call]:
    return lambda call, values: reader.part_of(call, _reading(call, values.__getitem__))


def _kind_of(span: Span[Call]) -> Hashable:
    """Equal for spans that differ only in their weights' values."""
    steps = [
        (str(node.target), *(each for each in node.args if isinstance(each, int | float | str)))
        for node in span.nodes
    ]
    layouts = [(each.shape, each.stride(), each.dtype) for each in span.weights.values()]
    return (*steps, *layouts, *(each is None for each in span.results))


def _at(size: int | torch.SymInt, tokens: int) -> int:
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, tokens)))


def _probes(
    span: Span[Call], reader: Reader, given: dict[Node, object]
) -> Iterator[tuple[int, dict[Node, Any]]]:
    # A generator of its own leaves the engine's sampling as it would be without us.
    generator = torch.Generator().manual_seed(0)
    scale = reader.probe_size((span.out_proj or span.block).module)
    inputs = inputs_of(span.nodes)
    sizes = [node for node in inputs if isinstance(value_of(node), torch.SymInt)]
    for tokens, *deviations in _PROBES:
        values: dict[Node, Any] = {node: given[node] for node in inputs if node in given}
        values |= {node: _at(value_of(node), tokens) for node in sizes}
        for node, deviation in zip(span.activations, deviations, strict=False):
            fake = value_of(node)
            noise = torch.randn([_at(each, tokens) for each in fake.shape], generator=generator)
            values[node] = (scale * deviation * noise).to(fake.device, fake.dtype)
        yield tokens, values


def _is_quantized(part: object) -> bool:
    return any(isinstance(each, QuantizedTensor) for each in vars(part).values())


class Rewriter:
    """Rewrites the graphs of one model, and compares each kind of span once."""

    def __init__(
        self, model: nn.Module, options: Options | None = None, group: ProcessGroup | None = None
    ) -> None:
        self.owners, self._options, self._group = Owners(model), options, group
        self._objections: dict[Hashable, str | None] = {}

    def rewrite(
        self, original: GraphModule, reader: Reader, input_of: Callable[[Node], object]
    ) -> tuple[GraphModule, list[Outcome]]:
        """Leaves `original` as it is. `input_of` gives what a placeholder will be called with."""
        module = copy.deepcopy(original)
        read_sizes_from_placeholders(module.graph)
        given = {node: input_of(node) for node in module.graph.nodes if node.op == "placeholder"}
        weights = {n: t for n, t in given.items() if isinstance(t, Tensor) and self.owners.of(t)}
        calls = find_calls(module.graph, weights, self.owners, partial(self._ends_call, reader))
        with torch.no_grad():
            spans, outcomes = self._choose(module, calls, reader, given)
        # From the end, since a span's result is the next one's residual.
        for span in reversed(spans):
            replace_span(span, _parts_by(reader), self._options, self._group)
        module.graph.lint()  # type: ignore[no-untyped-call, unused-ignore]
        module.recompile()
        return module if spans else original, outcomes

    def _ends_call(self, reader: Reader, node: Node) -> bool:
        return reader.is_collective(node)

    def _has_operation(self, span: Span[Call], block: Part) -> bool:
        """Only `layer` has a router."""
        return span.residual is not None or isinstance(block, Mlp)

    def _run_node(self, engine: Interpreter, node: Node) -> Any:
        return engine.run_node(node)

    def _choose(
        self, module: GraphModule, calls: list[Call], reader: Reader, given: dict[Node, object]
    ) -> tuple[list[Span[Call]], list[Outcome]]:
        parts, outcomes = {}, []
        for call in calls:
            try:
                if part := reader.part_of(call, _reading(call, call.weights.__getitem__)):
                    parts[call] = part
            except Declined as error:
                outcomes.append(Outcome(call.module, None, str(error)))

        finder, spans = SpanFinder(parts), list[Span[Call]]()
        for block in (call for call, part in parts.items() if isinstance(part, Mlp | Moe)):
            objection = None
            claimed = {call for span in spans for call in span.calls}
            for span in (each for each in finder.around(block) if claimed.isdisjoint(each.calls)):
                if not self._has_operation(span, parts[block]):
                    continue
                if latest := self._objection(module, span, reader, parts, given):
                    objection = latest
                    continue
                spans.append(span)
                outcomes.append(Outcome(block.module, "layer" if span.norm else "mlp", objection))
                break
            else:
                reason = objection or "the block has other inputs or results than in a layer"
                outcomes.append(Outcome(block.module, None, reason))
        return spans, outcomes

    def _objection(
        self,
        module: GraphModule,
        span: Span[Call],
        reader: Reader,
        parts: dict[Call, Part],
        given: dict[Node, object],
    ) -> str | None:
        if (kind := _kind_of(span)) not in self._objections:
            self._objections[kind] = self._compare(module, span, reader, parts, given)
        return self._objections[kind]

    def _compare(
        self,
        module: GraphModule,
        span: Span[Call],
        reader: Reader,
        parts: dict[Call, Part],
        given: dict[Node, object],
    ) -> str | None:
        """Runs the span's own nodes and tilepipe on the model's weights."""
        quantized = any(_is_quantized(parts[call]) for call in span.calls)
        routed = isinstance(parts[span.block], Moe)
        engine = Interpreter(module, garbage_collect_values=False)
        try:
            for tokens, values in _probes(span, reader, given):
                # First, as the engine may overwrite its inputs.
                ours = compute(span, _parts_by(reader), values, self._options)
                engine.env = values
                with reader.running(tokens):
                    for node in span.nodes:
                        values[node] = self._run_node(engine, node)
                for result, wanted in zip(ours, span.results, strict=True):
                    if wanted is not None:
                        require_agreement(
                            result, values[wanted], quantized=quantized, routed=routed
                        )
        except Exception as error:  # The engine's kernels may raise anything.
            return reason_of(error)
        return None
