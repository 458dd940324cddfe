"""Finds the parts of a `layer` by their operators, in a Dynamo graph of any model.

A step is taken only if its nodes spell out the part's very formula. So whatever a hook or a
subclass adds stays outside it, however small its effect.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.nn import functional

from tilepipe._graph_calls import Step, value_of
from tilepipe._graph_spans import Part
from tilepipe._operations import MLP
from tilepipe._parts import Linear, Mlp, Norm
from tilepipe._torch_private import are_transforms_active

_PARAMETERS = {
    "add": ("input", "other"),
    "dropout": ("input", "p", "training", "inplace"),
    "linear": ("input", "weight", "bias"),
    "mean": ("input", "dim", "keepdim"),
    "mul": ("input", "other"),
    "pow": ("input", "exponent"),
    "rms_norm": ("input", "normalized_shape", "weight", "eps"),
    "rsqrt": ("input",),
    "square": ("input",),
}
_CASTS = ("float", "to", "type_as")
_VIEWS = ("chunk", "getitem", "permute", "reshape", "split", "transpose", "unflatten", "view")
_OTHER_READERS = ("clone", "contiguous", "detach", "item", "layer_norm", "size")
_READERS = {*_PARAMETERS.keys() - {"dropout"}, *_CASTS, *_VIEWS, *_OTHER_READERS}


@dataclass(frozen=True, eq=False)
class Match(Step):
    part: Callable[[Callable[[Node], Any]], Part]
    """Gets what gives the value of each weight, and of each number that is a node."""


def _name_of(node: Node) -> str | None:
    """Of a tensor's method, or of one of PyTorch's or Python's own functions."""
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    is_own = any(getattr(home, name, None) is node.target for home in (operator, torch, functional))
    return name if is_own else None


def only_reads(node: Node) -> bool:
    """Whether it is known to change neither a tensor nor a mode, such as that of autocast."""
    return _name_of(node) in _READERS and "out" not in node.kwargs


def _form(node: object) -> tuple[Any, ...]:
    """A known operator's name and all its arguments, with None for those left out."""
    if not isinstance(node, Node) or (name := _name_of(node)) not in _PARAMETERS:
        return ()
    names = _PARAMETERS[name]
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    is_known = len(node.args) <= len(names) and given.keys() <= set(names)
    return (name, *map(given.get, names)) if is_known else ()


def _operands(name: str, node: object) -> list[tuple[Any, Any]]:
    """Of a sum or a product, in both orders."""
    form = _form(node)
    return [(form[1], form[2]), (form[2], form[1])] if form[:1] == (name,) else []


def _is_number(value: object) -> bool:
    number = value_of(value) if isinstance(value, Node) else value
    return isinstance(number, int | float | torch.SymFloat)


def _uncast(node: Any) -> Any:
    while isinstance(node, Node) and _name_of(node) in _CASTS:
        node = node.args[0]
    return node


def _mean_square_of(node: object) -> Any:
    match _form(node):
        case ("mean", squares, -1 | [-1], True):
            match _form(squares):
                case ("pow", x, 2) | ("square", x):
                    return _uncast(x)
    return None


def _normalized(node: object) -> tuple[Node, Any] | None:
    """The x and eps of x / sqrt(mean(x * x) + eps)."""
    for x, factor in _operands("mul", _uncast(node)):
        match _form(factor):
            case ("rsqrt", total) | ("pow", total, -0.5):
                for mean, eps in _operands("add", total):
                    if _mean_square_of(mean) is _uncast(x) and _is_number(eps):
                        return _uncast(x), eps
    return None


def _norm_at(node: Node) -> tuple[Any, ...] | None:
    """The x, eps, weight and offset."""
    match _form(node):
        case ("rms_norm", x, [_], weight, eps) if _is_number(eps):
            return _uncast(x), eps, _uncast(weight), 0.0
    for scaled, scale in _operands("mul", node):
        if found := _normalized(scaled):
            for offset, weight in _operands("add", _uncast(scale)):
                if _is_number(offset):
                    return *found, _uncast(weight), offset
            return *found, _uncast(scale), 0.0
    return None


def _nodes_of(result: Node, given: list[Any]) -> set[Node]:
    if result in given:
        return set()
    sources = result.all_input_nodes[: 1 if _name_of(result) in _CASTS else None]
    return {result}.union(*(_nodes_of(each, given) for each in sources))


def _step(
    nodes: list[Node], x: Node, given: list[Any], part: Callable[[Callable[[Node], Any]], Part]
) -> Match:
    values = {each: value_of(each) for each in given if isinstance(each, Node)}
    weights = {node: value for node, value in values.items() if isinstance(value, Tensor)}
    return Match(nodes, [x], nodes[-1:], weights, part)


def _norm(node: Node) -> Match | None:
    if (found := _norm_at(node)) is None:
        return None
    x, eps, weight, offset = found
    if not all(
        isinstance(each, Node) and isinstance(value_of(each), Tensor) for each in (x, weight)
    ):
        return None
    if value_of(node).dtype != value_of(x).dtype and len(node.users) == 1:
        (user,) = node.users
        node = user if _uncast(user) is node else node

    def part(read: Callable[[Node], Any]) -> Norm:
        return Norm(read(weight), *map_arg((eps, offset), read))

    return _step(sorted(_nodes_of(node, list(found))), x, [weight], part)


def _linear(node: Node) -> Match | None:
    match _form(node):
        case ("linear", x, *weights):
            return _step([node], x, weights, lambda read: Linear(*map_arg(weights, read)))
    return None


def match_block(node: Node) -> Match:
    """Of a call of `torch.ops.tilepipe.mlp` without a norm or a residual."""
    names = [each.name for each in (*MLP.schema.first, *MLP.schema.added)]
    x, *weights = node.all_input_nodes

    def part(read: Callable[[Node], Any]) -> Mlp:
        given = [None, *map_arg(node.args[1:], read)]
        values = MLP.schema.unpack(dict(zip(names, given, strict=True)))
        return Mlp(**{each.name: values[each.name] for each in fields(Mlp)})

    return _step([node], x, weights, part)


def match_norms_and_linears(graph: Graph) -> Iterator[Match]:
    return filter(None, (_linear(node) or _norm(node) for node in graph.nodes))


def remove_idle_nodes(graph: Graph) -> None:
    """Dropouts that return their input, and answers that nothing reads, would end a span."""
    for node in reversed(graph.nodes):
        match _form(node):
            case ("dropout", x, _, False, _) | ("dropout", x, 0, _, _):
                node.replace_all_uses_with(x)
                graph.erase_node(node)
        is_query = node.target in (getattr, are_transforms_active, operator.getitem, "size")
        if is_query and node.op != "placeholder" and not node.users:
            graph.erase_node(node)
