"""Finds the calls of a model's modules in a graph that Dynamo has traced.

A call is known by its module, not by its operators, which differ with every quantisation kernel.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node


def value_of(node: Node) -> Any:
    """The fake tensor or symbolic size that stood for the node while it was traced."""
    return node.meta.get("example_value")


def inputs_of(nodes: Iterable[Node]) -> list[Node]:
    inside = dict.fromkeys(nodes)
    read = dict.fromkeys(each for node in inside for each in node.all_input_nodes)
    return [each for each in read if each not in inside]


def outputs_of(nodes: Iterable[Node]) -> list[Node]:
    inside = dict.fromkeys(nodes)
    return [node for node in inside if any(user not in inside for user in node.users)]


@dataclass(frozen=True, eq=False)
class Step:
    """Nodes that may play one part of a `layer`."""

    nodes: list[Node]
    inputs: list[Node]
    """Its activations."""
    outputs: list[Node]
    weights: dict[Node, Tensor]
    """The nodes of the model's own tensors that it reads."""


@dataclass(frozen=True, eq=False)
class Call(Step):
    """One call of a module, up to any collective in it."""

    module: nn.Module
    only_delegates: bool
    """Whether submodules do all its work."""


class Owners:
    """The modules that hold each tensor of a model, innermost first."""

    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[int, list[nn.Module]] = defaultdict(list)
        self._visit(model, [])

    def _visit(self, module: nn.Module, outer: list[nn.Module]) -> None:
        chain = [module, *outer]
        for each in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
            if isinstance(each, Tensor):
                self._modules[id(each)] += chain
        for child in module.children():
            self._visit(child, chain)

    def of(self, tensor: object) -> list[nn.Module]:
        return self._modules.get(id(tensor), [])


def read_sizes_from_placeholders(graph: Graph) -> None:
    """A tensor that is only asked for its size would otherwise look like a result in use."""
    sizes = [node for node in graph.nodes if isinstance(value_of(node), torch.SymInt)]
    given = {value_of(node).node.expr: node for node in sizes if node.op == "placeholder"}
    for node in reversed(sizes):
        if node.op != "placeholder" and (same := given.get(value_of(node).node.expr)):
            node.replace_all_uses_with(same)
            graph.erase_node(node)


def find_calls(
    graph: Graph,
    weights: Mapping[Node, Tensor],
    owners: Owners,
    is_collective: Callable[[Node], bool],
) -> list[Call]:
    """Every call that reads one of `weights`, which maps placeholders to the model's tensors."""
    scopes: dict[tuple[str, type], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op not in ("placeholder", "output"):
            for key, (_, kind) in node.meta.get("nn_module_stack", {}).items():
                scopes[key, kind].append(node)

    calls = []
    for (key, kind), scope in scopes.items():
        end = next((i for i, node in enumerate(scope) if is_collective(node)), len(scope))
        nodes = scope[:end]
        given = inputs_of(nodes)
        read = {node: weights[node] for node in given if node in weights}
        holders = (module for tensor in read.values() for module in owners.of(tensor))
        module = next((each for each in holders if type(each) is kind), None)
        if module is not None:
            tensors = [n for n in given if n not in read and isinstance(value_of(n), Tensor)]
            delegates = all(list(node.meta["nn_module_stack"])[-1] != key for node in nodes)
            calls.append(Call(nodes, tensors, outputs_of(nodes), read, module, delegates))
    return calls
