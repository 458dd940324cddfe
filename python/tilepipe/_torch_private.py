"""Every private entry point of PyTorch that the package or its extension calls.

Each has no public form, or one that costs microseconds on every call. A new version of PyTorch
may move any of them.
"""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
are_transforms_active = torch._C._are_functorch_transforms_active
check_value: Callable[[Any, Callable[[], str]], None] = torch._check_value
# torch.compiler.disable would import Dynamo at once, which takes seconds.
disable_dynamo = _disable_dynamo
# These three are None before PyTorch 2.8, 2.9 and 2.9.
grouped_mm: Any = getattr(torch, "_grouped_mm", None)
fused_rms_norm: Any = getattr(torch.ops.aten, "_fused_rms_norm", None)
fused_rms_norm_backward: Any = getattr(torch.ops.aten, "_fused_rms_norm_backward", None)

# For the extension. They are None if PyTorch was built without CUDA.
current_gpu = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
allocate_block = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
free_block = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)

_BACK_ENDS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
_dispatch_mode_count = torch._C._len_torch_dispatch_stack
# torch.jit.trace refuses the operators, but would record a direct launch as an empty tensor.
# It is being removed, and bool() is False.
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)
_function_mode_count = torch._C._len_torch_function_stack
_top_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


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


def is_plain_fake(value: object) -> bool:
    """Whether a traced value stands for a dense tensor of no subclass."""
    return type(value) is FakeTensor and value.layout is torch.strided


def run_while_tracing(function: Callable[[Any], None]) -> None:
    """Dynamo calls a global `function` rather than trace it, with what `Tracing` takes."""
    from torch._dynamo.comptime import comptime

    comptime(function)


class Tracing:
    """The graph that Dynamo is making."""

    def __init__(self, context: Any) -> None:
        self._output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        self.graph: Graph = context.graph()
        self.is_export: bool = self._output.export

    def when_complete(self, edit: Callable[[GraphModule], None]) -> None:
        """That is before any back end, or its cache, sees the graph."""
        self._output.add_graph_finalizer(edit)

    def drop_guards(self, names: re.Pattern[str]) -> None:
        """Those so far on values whose path from the frame matches."""
        guards = self._output.guards
        for guard in [each for each in guards if names.match(each.name)]:
            guards.inner.discard(guard)

    def has_marked_sizes(self) -> bool:
        """Whether `mark_dynamic` was used, after which a guard on a size may be an error."""
        contexts = (each.symbolic_context for each in self._output.tracked_fakes)
        rules = (
            rule for each in contexts for rule in getattr(each, "constraint_sizes", None) or ()
        )
        return any(rule is not None and not rule.warn_only for rule in rules)


def has_saved_tensor_hooks() -> bool:
    """As in a checkpoint that is not reentrant. Before PyTorch 2.8 there is no way to tell."""
    return _top_saved_tensor_hooks is not None and _top_saved_tensor_hooks(False) is not None


def has_tangents() -> bool:
    """Whether forward-mode differentiation is active."""
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """By torch.func, or by forward-mode differentiation."""
    return forward_ad._current_level >= 0 or are_transforms_active()


def run_below_autograd(
    operator: Any, run: Callable[..., Any], keys: Any, arguments: Any, keywords: Any
) -> Any:
    """Goes on with a call that has reached autograd's key. `run` is the back ends' kernel."""
    keys = keys & torch._C._after_autograd_keyset
    with torch._C._AutoDispatchBelowAutograd():
        if keys.highestPriorityTypeId() in _BACK_ENDS:
            return run(*arguments, **keywords)
        return operator.redispatch(keys, *arguments, **keywords)


def timeout_of(group: Any, device: torch.device) -> timedelta:
    """Of a process group. Not every backend has one."""
    options = getattr(group._get_backend(device), "options", None)
    return getattr(options, "_timeout", timedelta(minutes=10))


def store_of(group: Any) -> Any:
    """The key-value store in which a process group's ranks met."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def group_named(name: str) -> Any:
    """An operator cannot take a process group, only its `group_name`."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(name)
