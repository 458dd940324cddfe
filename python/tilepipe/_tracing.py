"""Tells the calls that PyTorch must see as an operator from those that can launch directly."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_dispatch_mode_count = torch._C._len_torch_dispatch_stack
# torch.jit.trace refuses the operators, but would record a direct launch as an empty tensor.
# It is being removed, and bool() is False.
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)


def is_traced(x: object) -> bool:
    """Whether something records the call, or its tensors have no values. Every call pays for it."""
    return (
        is_dynamo_compiling()
        or _dispatch_mode_count() > 0
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
        or (x.is_meta if type(x) is Tensor else _has_no_values(x))
    )


def _has_no_values(x: object) -> bool:
    return isinstance(x, Tensor) and (isinstance(x, FakeTensor) or x.is_meta)
