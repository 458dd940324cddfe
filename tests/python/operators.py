"""One random call of each operation, and ways to trace it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilepipe
from blocks import EXTRAS, random_chain, random_mlp, random_values, reference
from experts import GPT_OSS, moe_reference, random_moe

each_operation = pytest.mark.parametrize("operation", ["mlp", "chain", "moe"])
PER_TOKEN = ("x", "residual", "expert_ids", "expert_weights")


def random_block(operation, device, tokens):
    """With every optional argument, and a result as wide as x."""
    if operation == "chain":
        return random_chain(device, tokens, [64, 96, 64])
    if operation == "moe":
        return random_moe(device, tokens, 64, 96, biases=["gate_up_bias", "down_bias"], **GPT_OSS)
    block = random_mlp(device, tokens, 64, 96, extras=EXTRAS)
    return block | {"norm_weight": random_values(64, device=device), "norm_eps": 0.25}


def expected_of(block):
    return moe_reference(block) if "gate_up" in block else reference(block)


def run(operation, block, **keywords):
    return getattr(tilepipe, operation)(**block, **keywords)


def map_tensors(function, block):
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, block)


def with_tokens(operation, block, tokens):
    """The same weights with new tokens."""
    other = random_block(operation, block["x"].device, tokens)
    return block | {name: other[name].clone() for name in PER_TOKEN if name in other}


def compiled(function, device, **keywords):
    """Inductor takes seconds for each graph, so only a GPU uses it."""
    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    return torch.compile(function, **{"backend": backend, "fullgraph": True} | keywords)


class OperatorCalls(TorchDispatchMode):
    """Records (operator, arguments, keywords) for each of the package's operators."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "tilepipe":
            self.calls.append((operator, arguments, keywords or {}))
        return operator(*arguments, **keywords or {})
