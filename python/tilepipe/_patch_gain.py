"""Which calls of a dense block on a GPU are too small to gain.

Beyond the decode kernel, a small block takes cuBLASLt as PyTorch does, and only adds host time.
"""

import torch
from torch import Tensor, nn

_MOST_DECODED_TOKENS = 64
# An eager model waits for the host until a block takes about 200 us.
_LEAST_EAGER_FLOPS = 150e9
_LEAST_COMPILED_FLOPS = 20e9
TOO_SMALL = "it is too small to gain at that many tokens"


def flops_per_token(layers: list[nn.Module]) -> int:
    """Zero if a weight is quantised, as the layers' own code is then no rival."""
    weights = [layer._parameters.get("weight") for layer in layers]
    sizes = [each.numel() for each in weights if each is not None and each.element_size() > 1]
    return 2 * sum(sizes) if len(sizes) == len(layers) else 0


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def is_too_small(x: object, flops: int) -> bool:
    if not flops or type(x) is not Tensor or not is_on_gpu(x):
        return False
    tokens = x.shape[:-1].numel()
    if not torch.compiler.is_compiling():
        return _MOST_DECODED_TOKENS < tokens < _LEAST_EAGER_FLOPS / flops
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads sympy.

    # A graph for any token count must not be tied to one side.
    return statically_known_true(tokens > _MOST_DECODED_TOKENS) and statically_known_true(
        tokens * flops < int(_LEAST_COMPILED_FLOPS)
    )
