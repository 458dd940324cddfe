"""Connects mlp to autograd. The forward pass keeps only its inputs.

The backward pass is an operator too. A compiler thus cannot move the recomputation back into the
forward pass, and its graph does not depend on the number of chunks.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilepipe._autograd import register_no_gradient
from tilepipe._norm_gradient import RecomputedNorm
from tilepipe._recompute import block_gradients
from tilepipe._registry import LIBRARY, define, join_weight

# The leading arguments of the forward operator, and those that the backward one takes of them.
_FORWARD = (
    *("x", "up", "down", "gate", "up_bias", "gate_bias", "down_bias", "residual", "norm_weight"),
    *("up_scales", "down_scales", "gate_scales"),
)
_SAVED = tuple(name for name in _FORWARD if name not in ("down_bias", "residual"))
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


def _keep(ctx: Any, inputs: Sequence[Any], keyword_only_inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*(inputs[_FORWARD.index(name)] for name in _SAVED))
    ctx.settings = inputs[len(_FORWARD) :]


def _backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
    saved = context.saved_tensors
    needed = [
        name for name, needs in zip(_FORWARD, context.needs_input_grad, strict=False) if needs
    ]
    for name in _WEIGHTS:
        if saved[_SAVED.index(f"{name}_scales")] is not None and {name, f"{name}_scales"} & {
            *needed
        }:
            raise RuntimeError(f"tilepipe.mlp: {name} is quantised, so it has no gradient")
    gradients = {}
    if wanted := [name for name in needed if name in _SAVED]:
        found = torch.ops.tilepipe._mlp_backward(output_gradient, *saved, *context.settings, wanted)
        gradients = dict(zip(wanted, found, strict=True))
    if "down_bias" in needed:
        gradients["down_bias"] = _as_rows(output_gradient).sum(0).to(output_gradient.dtype)
    if "residual" in needed:
        gradients["residual"] = output_gradient
    return (*map(gradients.get, _FORWARD), *[None] * len(context.settings))


def register() -> None:
    tensors = ", ".join(f"Tensor? {name}" for name in _SAVED)
    settings = "str[] recipes, str activation, float norm_eps, str[] wanted"
    schema = f"(Tensor output_gradient, {tensors}, {settings}) -> Tensor[]"
    define("_mlp_backward", schema, _run, _fake)
    register_no_gradient(
        "_mlp_backward",
        "tilepipe.mlp has no second derivative. Use PyTorch's own layers where a gradient is "
        "itself differentiated.",
    )
    torch.library.register_autograd("tilepipe::mlp", _backward, setup_context=_keep, lib=LIBRARY)
