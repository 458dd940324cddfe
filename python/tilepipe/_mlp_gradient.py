"""Connects mlp to autograd. The forward pass keeps only its inputs.

The backward pass is an operator too. A compiler thus cannot move the recomputation back into the
forward pass, and its graph does not depend on the number of chunks.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilepipe._autograd import without_gradient
from tilepipe._norm_gradient import RecomputedNorm
from tilepipe._recompute import block_gradients
from tilepipe._registry import define, join_weight

# The leading arguments of the forward operator, and those that the backward one takes of them.
_FORWARD = (
    *("x", "up", "down", "gate", "up_bias", "gate_bias", "down_bias", "residual", "norm_weight"),
    *("up_scales", "down_scales", "gate_scales"),
)
_SAVED = tuple(name for name in _FORWARD if name not in ("down_bias", "residual"))
_SAVED_PLACES = tuple(map(_FORWARD.index, _SAVED))
_WEIGHTS = ("up", "down", "gate")


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def _run(output_gradient: Tensor, *arguments: Any) -> list[Tensor]:
    *saved, recipes, activation, norm_eps, wanted = arguments
    tensors = {name: each for name, each in zip(_SAVED, saved, strict=True) if each is not None}
    x = tensors["x"]
    for name, recipe in zip(_WEIGHTS, recipes, strict=True):
        if (scales := tensors.pop(f"{name}_scales", None)) is not None:
            tensors[name] = join_weight(tensors[name], scales, recipe).dequantize(x.dtype)
    # Each GEMM would otherwise copy these anew, as for the expanded gradient of a sum.
    output_gradient, tensors["x"] = (_as_rows(each).contiguous() for each in (output_gradient, x))

    in_block = [name for name in wanted if name != "norm_weight"]
    norm = None
    with torch.autocast(x.device.type, enabled=False):
        if "norm_weight" in tensors:
            norm = RecomputedNorm(tensors["x"], tensors["norm_weight"], norm_eps)
            tensors["x"] = norm.result()
            if "norm_weight" in wanted and "x" not in wanted:
                in_block.append("x")
        gradients = block_gradients(output_gradient, tensors, activation, in_block)
        del tensors
        if norm and "x" in gradients:
            gradients["x"], gradients["norm_weight"] = norm.gradients(gradients["x"])
    return [gradients[name].view(x.shape) if name == "x" else gradients[name] for name in wanted]


def _fake(output_gradient: Tensor, *arguments: Any) -> list[Tensor]:
    return [
        output_gradient.new_empty(arguments[_SAVED.index(name)].shape) for name in arguments[-1]
    ]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[[], Tensor], *arguments: Any) -> Tensor:
        context.save_for_backward(*[arguments[place] for place in _SAVED_PLACES])
        context.settings = arguments[len(_FORWARD) :]
        return run()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        needed = list(itertools.compress(_FORWARD, context.needs_input_grad[1:]))
        settings = context.settings
        for name, recipe in zip(_WEIGHTS, settings[0], strict=True):
            if f"{name}_scales" in needed or (recipe and name in needed):
                raise RuntimeError(f"tilepipe.mlp: {name} is quantised, so it has no gradient")
        gradients = {}
        if wanted := [name for name in needed if name in _SAVED]:
            saved = context.saved_tensors
            found = torch.ops.tilepipe._mlp_backward(output_gradient, *saved, *settings, wanted)
            gradients = dict(zip(wanted, found, strict=True))
        if "down_bias" in needed:
            gradients["down_bias"] = _as_rows(output_gradient).sum(0).to(output_gradient.dtype)
        if "residual" in needed:
            gradients["residual"] = output_gradient
        return None, *map(gradients.get, _FORWARD), *[None] * len(settings)


# It takes the call to run, and then the arguments of the forward operator.
run_with_history: Callable[..., Tensor] = _Recomputed.apply

define(
    "_mlp_backward",
    f"(Tensor output_gradient, {', '.join(f'Tensor? {name}' for name in _SAVED)}, "
    "str[] recipes, str activation, float norm_eps, str[] wanted) -> Tensor[]",
    _run,
    _fake,
    without_gradient(
        "tilepipe.mlp has no second derivative. Use PyTorch's own layers where a gradient is "
        "itself differentiated."
    ),
)
