"""Runs a rank's share of a block that transformers has made tensor- or expert-parallel.

transformers wraps each sharded layer's forward. A wrapper puts the rank's plain shards in the
parameters' place for the call, and that of `down` then sums over the ranks and adds the bias. A
patched call has the same wrappers do both, so a rank that falls back runs the same collective.
"""

import contextlib
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

_HOMES = ("transformers.distributed.tensor_parallel", "transformers.distributed.expert_parallel")


class Wrapper(NamedTuple):
    style: Any
    mesh: Any
    forward: Any
    """What it wraps."""


def parallel_wrapper(module: Any) -> Wrapper | None:
    forward = module.__dict__.get("forward")
    if type(forward) is not FunctionType or forward.__globals__.get("__name__") not in _HOMES:
        return None
    cells = zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    if "implementation" in held:
        return Wrapper(held["self"], held["ep_mesh"], held["implementation"].experts_forward)
    return Wrapper(held["self"], held["mesh"], held["original_forward"])


@contextlib.contextmanager
def local_shards(modules: Iterable[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in modules:
            if wrapper := parallel_wrapper(module):
                stack.enter_context(wrapper.style.context_around_forward(module, wrapper.mesh))
        yield


def _role_of(layer: Any) -> str | None:
    """Of a layer whose wrapper leaves both its input and its product on the rank as they are."""
    if (wrapper := parallel_wrapper(layer)) is None:
        return None
    style, name = wrapper.style, type(wrapper.style).__name__
    if type(style).__module__ not in _HOMES or not getattr(style, "use_local_output", False):
        return None
    if name == "RowwiseParallel" and style.input_layouts.is_shard(-1):
        return "rowwise" if style.output_layouts.is_replicate() else None
    is_colwise = name == "ColwiseParallel" and style.output_layouts.is_shard(-1)
    return "colwise" if is_colwise or name == "PackedColwiseParallel" else None


def require_megatron_plan(inner: list[Any], down: Any) -> None:
    """`inner` are the block's gate and up."""
    if torch.is_grad_enabled():
        raise ValueError("it is tensor-parallel and gradients are on; use torch.no_grad()")
    if any(_role_of(each) != "colwise" for each in inner) or _role_of(down) != "rowwise":
        raise ValueError('its tensor-parallel plan is not "colwise" and then "rowwise"; use those')
