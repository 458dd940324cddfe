"""Finds, around a block, the longest run of steps that one `layer` can replace."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from torch import Tensor
from torch.fx import Node

from tilepipe._graph_calls import Step, outputs_of, value_of
from tilepipe._parts import Linear, Mlp, Moe, Norm

Part = Linear | Norm | Mlp | Moe
AnyStep = TypeVar("AnyStep", bound=Step)
# With more, `layer` is no faster on an H100 than cuBLAS with fused kernels between.
MOST_TOKENS, MOST_FP8_TOKENS = 64, 32
_MOST_PROJECTIONS = 4


@dataclass(frozen=True)
class Span(Generic[AnyStep]):
    """The calls that play `layer`'s parts. Without a residual, it is one `mlp`."""

    x: Node
    block: AnyStep
    results: tuple[Node | None, ...]
    """What `r` and each `y` replace, or None for one that nothing reads."""
    residual: Node | None = None
    out_proj: AnyStep | None = None
    out_norm: AnyStep | None = None
    norm: AnyStep | None = None
    block_norm: AnyStep | None = None
    next_norm: AnyStep | None = None
    next_proj: tuple[AnyStep, ...] = ()
    additions: tuple[Node, ...] = ()
    """Those that no norm's call includes."""

    @property
    def calls(self) -> list[AnyStep]:
        head = self.out_proj, self.out_norm, self.norm
        tail = self.block_norm, self.next_norm, *self.next_proj
        return [call for call in (*head, self.block, *tail) if call is not None]

    @property
    def weights(self) -> dict[Node, Tensor]:
        return {node: tensor for call in self.calls for node, tensor in call.weights.items()}

    @property
    def nodes(self) -> list[Node]:
        """In the graph's order."""
        return sorted([*self.additions, *(node for call in self.calls for node in call.nodes)])

    @property
    def activations(self) -> list[Node]:
        return [self.x] if self.residual is None else [self.x, self.residual]

    def is_closed(self) -> bool:
        """Whether one call, in the place of the first node, can do all that the others see."""
        nodes = self.nodes
        others = {user for each in self.activations for user in each.users} - set(nodes)
        return (
            set(outputs_of(nodes)) <= set(self.results)
            and all(each < nodes[0] for each in self.activations)
            # Such a user might change an input in place.
            and not any(nodes[0] < user < nodes[-1] for user in others)
        )


def _terms_of(node: Node) -> list[Node]:
    """Of a sum of two tensors, and otherwise none."""
    terms = [each for each in node.all_input_nodes if isinstance(value_of(each), Tensor)]
    return terms if node.target is operator.add and len(terms) == 2 else []


def _results_of(norm: Step) -> tuple[Node | None, Node | None]:
    """The normalised value, and the sum if the norm also adds the residual."""
    weighted = set(norm.weights)
    for node in norm.nodes:
        if weighted.intersection(node.all_input_nodes):
            weighted.add(node)

    def is_sum(node: Node) -> bool:
        # One operator that does both returns the sum second.
        return node not in weighted or (node.target is operator.getitem and node.args[1:] == (1,))

    return (
        next((node for node in norm.outputs if not is_sum(node)), None),
        next((node for node in norm.outputs if is_sum(node)), None),
    )


class SpanFinder(Generic[AnyStep]):
    """With `branch_norms`, it also takes norms at the branches' ends, as in Gemma 2 and OLMo 2."""

    def __init__(self, parts: Mapping[AnyStep, Part], *, branch_norms: bool = False) -> None:
        self._norms = [call for call, part in parts.items() if isinstance(part, Norm)]
        self._branch_norms = [
            norm for norm in self._norms if branch_norms and len(norm.inputs) == 1
        ]
        self._linears = [
            call
            for call, part in parts.items()
            if isinstance(part, Linear) and len(call.inputs) == len(call.outputs) == 1
        ]

    def around(self, block: AnyStep) -> Iterator[Span[AnyStep]]:
        """Longest first. The last is the block alone."""
        if len(block.inputs) != 1 or len(block.outputs) != 1:
            return
        alone = Span(block.inputs[0], block, (block.outputs[0],))
        layers = (span for head, r in self._heads(alone) for span in self._tails(head, r))
        yield from filter(Span.is_closed, (*layers, alone))

    def _heads(self, alone: Span[AnyStep]) -> Iterator[tuple[Span[AnyStep], Node]]:
        """Each way to begin, with the residual that the block's result must be added to."""
        for norm in self._norms:
            normed, r = _results_of(norm)
            if normed is not alone.x:
                continue
            terms, span = norm.inputs, replace(alone, norm=norm)
            if len(terms) == 1:
                r = terms[0]
                terms, span = _terms_of(r), replace(span, additions=(r,))
            if r is not None:
                yield from ((head, r) for head in self._with_terms(span, terms))
        if self._branch_norms:
            span = replace(alone, additions=(alone.x,))
            yield from ((head, alone.x) for head in self._with_terms(span, _terms_of(alone.x)))

    def _with_terms(self, span: Span[AnyStep], terms: list[Node]) -> Iterator[Span[AnyStep]]:
        if len(terms) != 2:
            return
        for branch, residual in (terms, terms[::-1]):
            norm = next((each for each in self._branch_norms if each.outputs == [branch]), None)
            for linear in self._linears:
                if linear.outputs == (norm.inputs if norm else [branch]):
                    head = replace(span, x=linear.inputs[0], out_proj=linear, out_norm=norm)
                    yield replace(head, residual=residual)
        yield replace(span, x=terms[0], residual=terms[1])

    def _tails(self, head: Span[AnyStep], r: Node) -> Iterator[Span[AnyStep]]:
        last = next((n for n in self._branch_norms if n.inputs == head.block.outputs), None)
        head, terms = replace(head, block_norm=last), {r, *(last or head.block).outputs}
        for norm in self._norms:
            if set(norm.inputs) == terms:
                yield from self._with_norm(head, norm, _results_of(norm)[1])
        for total in r.users:
            if set(_terms_of(total)) == terms:
                span = replace(head, additions=(*head.additions, total), results=(total,))
                for norm in self._norms:
                    if norm.inputs == [total]:
                        yield from self._with_norm(span, norm, total)
                if last:
                    yield from self._with_projections(span, total, total)
                yield span

    def _with_norm(
        self, span: Span[AnyStep], norm: AnyStep, r: Node | None
    ) -> Iterator[Span[AnyStep]]:
        normed = _results_of(norm)[0]
        span = replace(span, next_norm=norm, results=(r, normed))
        yield from self._with_projections(span, r, normed)
        yield span

    def _with_projections(
        self, span: Span[AnyStep], r: Node | None, source: Node | None
    ) -> Iterator[Span[AnyStep]]:
        linears = tuple(call for call in self._linears if call.inputs == [source])
        if 0 < len(linears) <= _MOST_PROJECTIONS:
            results = (r, *(call.outputs[0] for call in linears))
            yield replace(span, next_proj=linears, results=results)
