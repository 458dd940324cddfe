"""The pass that puts `layer` and `mlp` into a Dynamo graph, without any engine."""

import contextlib

import pytest
import torch
from torch import nn

import tilepipe
from tilepipe._graph_rewrite import Rewriter

pytestmark = pytest.mark.slow
WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    """It also returns the inner value that `leak` names."""

    def __init__(self, leak=None):
        super().__init__()
        self.leak, self.block = leak, Block()
        self.out_proj, self.q, self.k = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norm, self.next_norm = nn.RMSNorm(WIDTH, 1e-5), nn.RMSNorm(WIDTH, 1e-5)
        nn.init.normal_(self.norm.weight, 1, 0.25)

    def forward(self, x, residual):
        inner = {None: x, "projected": self.out_proj(x)}
        inner["first sum"] = residual + inner["projected"]
        r = inner["first sum"] + self.block(self.norm(inner["first sum"]))
        inner["normed"] = self.next_norm(r)
        return r, self.q(inner["normed"]), self.k(inner["normed"]), inner[self.leak]


class Reader:
    def __init__(self, activation="silu"):
        self.activation = activation

    def part_of(self, call, read):
        match call.module:
            case nn.Linear(weight=weight, bias=bias):
                return tilepipe.Linear(read(weight), read(bias))
            case nn.RMSNorm(weight=weight, eps=eps):
                return tilepipe.Norm(read(weight), eps)
            case Block(gate=gate, up=up, down=down):
                linears = {"gate": gate, "up": up, "down": down}
                return tilepipe.Mlp(
                    activation=self.activation,
                    **{name: read(each.weight) for name, each in linears.items()},
                    **{f"{name}_bias": read(each.bias) for name, each in linears.items()},
                )
        return None

    def is_collective(self, node):
        return False

    def running(self, tokens):
        return contextlib.nullcontext()

    def probe_size(self, module):
        return 1.0


@torch.no_grad()
def rewrite_and_check(model, reader, device):
    """Returns the outcome for the block, and how many linears the graph still has."""
    model, found = model.to(device, torch.bfloat16), []

    def backend(graph, inputs):
        names = [node.name for node in graph.graph.nodes if node.op == "placeholder"]
        given = dict(zip(names, inputs, strict=True))
        graph, (outcome,) = Rewriter(model).rewrite(graph, reader, lambda node: given[node.name])
        linears = sum(node.target is nn.functional.linear for node in graph.graph.nodes)
        found.append((outcome, linears))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for tokens in (5, 7):
        x, residual = (torch.randn(tokens, WIDTH, device=device).bfloat16() for _ in range(2))
        for each in (x, residual):
            torch._dynamo.mark_dynamic(each, 0)
        for ours, theirs in zip(compiled(x, residual), model(x, residual), strict=True):
            assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm()
    (only,) = found
    return only


@pytest.mark.parametrize(
    ("leak", "operation", "linears"),
    [
        (None, "layer", 0),
        ("projected", "layer", 1),
        ("normed", "layer", 2),
        ("first sum", "mlp", 3),
    ],
)
def test_a_span_ends_where_a_value_is_read_elsewhere(leak, operation, linears, device):
    outcome, left = rewrite_and_check(Layer(leak), Reader(), device)
    assert (outcome.operation, outcome.reason, left) == (operation, None, linears)


def test_a_block_that_is_misread_stays(device):
    outcome, left = rewrite_and_check(Layer(), Reader("relu"), device)
    assert (outcome.operation, left) == (None, 6)
    assert outcome.reason.startswith("the result differs from the engine's by")
