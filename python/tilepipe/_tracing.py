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
_function_mode_count = torch._C._len_torch_function_stack


def is_traced(x: object) -> bool:
    """Whether something records the call, or its tensors have no values. Every call pays for it."""
    return (
        is_dynamo_compiling()
        or _dispatch_mode_count() > 0
        or _is_jit_tracing()
        or (_function_mode_count() > 0 and _is_pre_dispatch_tracing())
        or forward_ad._current_level >= 0
        or (x.is_meta if type(x) is Tensor else _has_no_values(x))
    )


def refuse_recording(operation: str) -> None:
    """For a launch that is no operator: a graph would hold only its result's allocation."""
    if is_dynamo_compiling():
        return  # It breaks the graph at the launch.
    if (
        _is_jit_tracing()
        or (_dispatch_mode_count() > 0 and _is_proxy_tracing())
        or (_function_mode_count() > 0 and _is_pre_dispatch_tracing())
    ):
        raise RuntimeError(
            f"tilepipe.{operation}: torch.export, make_fx or torch.jit.trace is recording, but "
            "cannot record this call; make it outside the traced function"
        )


def _is_proxy_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def _is_pre_dispatch_tracing() -> bool:
    """Such a tracer is not counted among the dispatch modes, but comes with a function mode."""
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def _has_no_values(x: object) -> bool:
    return isinstance(x, Tensor) and (isinstance(x, FakeTensor) or x.is_meta)
