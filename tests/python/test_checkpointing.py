"""Under saved-tensor hooks, a call keeps its inputs before it runs, with the same gradients."""

import functools
import weakref

import pytest
import torch
from torch.utils import checkpoint

import tilepipe


def block(x, up, down):
    return tilepipe.mlp(x.sin(), up, down, activation="gelu")


def checkpointed(*inputs, **keywords):
    return checkpoint.checkpoint(block, *inputs, use_reentrant=False, **keywords)


def selective(*inputs):
    kept = [torch.ops.tilepipe.mlp.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)
    return checkpointed(*inputs, context_fn=contexts)


def offloaded(*inputs):
    with torch.autograd.graph.save_on_cpu():
        return block(*inputs)


def compiled(*inputs):
    torch.compiler.reset()
    return torch.compile(checkpointed, backend="aot_eager", fullgraph=True)(*inputs)


@pytest.fixture
def leaves(device):
    shapes = [(5, 32), (48, 32), (32, 48)]
    return [torch.randn(each, device=device).bfloat16().requires_grad_() for each in shapes]


@pytest.mark.parametrize("run", [checkpointed, selective, offloaded, compiled])
def test_the_gradients_are_the_same(leaves, run):
    expected = torch.autograd.grad(block(*leaves).sum(), leaves)
    found = torch.autograd.grad(run(*leaves).sum(), leaves)
    assert all(map(torch.equal, found, expected))


def test_a_retained_graph_runs_twice(leaves):
    loss = checkpointed(*leaves).sum()
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_the_backward_pass_frees_what_was_kept(leaves):
    copies = []

    def pack(tensor):
        copies.append(weakref.ref(kept := tensor.detach().clone()))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept):
        loss = block(*leaves).sum()
    assert sum(each() is not None for each in copies) == 4
    loss.backward()
    assert all(each() is None for each in copies)
