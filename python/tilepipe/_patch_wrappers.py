"""The forwards that other libraries put on a module, and which of them leave its result alone."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from tilepipe._patch_parallel import parallel_wrapper

_ACCELERATE = "accelerate.hooks"
_COMPRESSED_TENSORS = "compressed_tensors.quantization.lifecycle.forward"
_DISPATCHED = "compressed_tensors.offload.module"
OFFLOADED = "offloaded; give the layer a GPU in device_map"
# What a layer holds from when `patch` borrows its packed weight until the layer runs by itself.
LOAN_HOOKS, LOANED_SCHEME = "_tilepipe_loan_hooks", "_tilepipe_loaned_scheme"


def home_of(function: object) -> str:
    """The module that holds its code. A wrapper may have copied `__module__` from another."""
    return str(getattr(function, "__globals__", {}).get("__name__"))


def has_own(module: nn.Module, method: str) -> bool:
    """Whether the instance overrides it. Only the look-up makes torch.compile watch for that."""
    return getattr(module, method) is None or method in module.__dict__


def _is_accelerated(module: nn.Module) -> bool:
    forward = module.forward
    return (
        type(forward) is functools.partial
        and home_of(forward.func) == _ACCELERATE
        and forward.args[0] is module
    )


def _function_behind(method: Any, module: Any) -> object:
    """Of a method of this module. Once it has decompressed, compressed-tensors wraps every one."""
    if type(method) is not MethodType:
        return None
    function = method.__func__
    if home_of(function) == _DISPATCHED:
        function = module._original_forward_func
    return function if method.__self__ is module else None


def scheme_of(layer: Any) -> Any:
    """How compressed-tensors has quantised it."""
    return layer.__dict__.get(LOANED_SCHEME) or layer.quantization_scheme


def _require_rounding_only(layer: Any, name: str) -> None:
    """compressed-tensors' forward may round the input to FP8 or FP4. A patched call has its way."""
    scheme = scheme_of(layer)
    if layer.quantization_status.value not in ("compressed", "decompressed"):
        raise ValueError(f"{name} simulates quantised weights; compress the model first")
    if scheme.output_activations is not None:
        raise ValueError(f"{name} quantises its output; use a checkpoint that does not")
    if (inputs := scheme.input_activations) is None:
        return
    if inputs.type != "float" or inputs.num_bits not in (4, 8) or not inputs.symmetric:
        raise ValueError(
            f"{name} rounds its input to {inputs.num_bits}-bit {inputs.type}; use an FP8, FP4 or "
            "weight-only checkpoint"
        )
    if layer.training:
        raise ValueError(f"{name} is being trained with rounded inputs; call model.eval()")


def require_plain_forward(layer: Any, name: str) -> None:
    """For an inner layer with a forward of its own, which a patched call passes over."""
    forward = layer.forward
    if _is_accelerated(layer):
        # This hook only moves the input to the weights, and a call finds it there or falls back.
        hook = layer._hf_hook
        if type(hook).__module__ != _ACCELERATE or type(hook).__name__ != "AlignDevicesHook":
            raise ValueError(f"{name} has accelerate's {type(hook).__name__}; remove that hook")
        if hook.offload:
            raise ValueError(f"{name} is {OFFLOADED}")
        if hook.no_grad:
            raise ValueError(f"{name} has a hook that stops gradients; remove that hook")
        forward = layer._old_forward
    tensors = layer._parameters
    # A call refuses a DTensor, unless the wrapper itself has put the shard in its place.
    if wrapper := parallel_wrapper(layer):
        if type(tensors.get("weight")).__name__ != "DTensor":
            raise ValueError(f"{name} is sharded, but is no linear layer; load it on one device")
        forward = wrapper.forward
    is_managed = type(tensors) is not dict and hasattr(tensors, "onload_device")
    if is_managed and str(tensors.onload_device) != str(tensors.offload_device):
        raise ValueError(f"{name} is {OFFLOADED}")
    function = _function_behind(forward, layer)
    if function is type(layer).forward:
        return
    if home_of(function) != _COMPRESSED_TENSORS:
        raise ValueError(
            f"{name} has had its forward replaced; remove that wrapper, or if it is a kernel from "
            "the Hub, load with use_kernels=False"
        )
    _require_rounding_only(layer, name)


def require_reachable_forward(block: Any, keeps_class: bool) -> None:
    """A block's own hook from accelerate still runs, around the patched forward.

    So does transformers' wrapper around sharded experts, but it would miss a change of class.
    """
    forward = block._old_forward if _is_accelerated(block) else block.forward
    if keeps_class and (wrapper := parallel_wrapper(block)):
        forward = wrapper.forward
    if _function_behind(forward, block) is not type(block).forward:
        raise ValueError("it has had its forward replaced; remove that wrapper, or patch before it")


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """The wrappers keep the forward of the class that they found, even once they are gone."""
    former: Callable[..., Any] = type(module).forward
    module.__class__ = kind
    own = vars(module)
    for name in ("forward", "_old_forward"):
        if type(method := own.get(name)) is MethodType and method == MethodType(former, module):
            own[name] = MethodType(kind.forward, module)
    if own.get("_original_forward_func") is former:
        own["_original_forward_func"] = kind.forward
