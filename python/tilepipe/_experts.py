"""Mixture-of-experts blocks and grouped GEMMs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tilepipe import _autocast, _core, _library
from tilepipe._arguments import tensor_list
from tilepipe._autograd import forbid_backward
from tilepipe._operations import Activation
from tilepipe._options import Options, lower_options
from tilepipe._quantized_tensor import Weight
from tilepipe._registry import split_weights
from tilepipe._tracing import is_traced


def moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: Activation,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """Returns, for each token, the weighted sum of the MLP blocks of the experts that it chose.

    The routing is read on the device, so the call never waits for it and a captured graph follows
    it. Everything else is as for `mlp`.

    Quantised weights are dequantised on each call unless both are "mxfp8" or both have FP32
    scales. They also are if `gate_up` is "fp8_block", its gate's rows come first, and
    `intermediate` is no multiple of 64.

    Args:
        x: [..., hidden].
        gate_up: [experts, 2 * intermediate, hidden], the gate's rows first.
        down: [experts, outputs, intermediate].
        expert_ids: [..., top_k] or [tokens, top_k], int32 or int64. An id below 0 or from
            `experts` up adds nothing, and a repeated one counts each time.
        expert_weights: Of the same shape, FP32 or of x's dtype.
        activation: Applied to the gate's product if there is a gate, and otherwise to up's.
        gate_up_bias: [experts, rows of gate_up].
        down_bias: [experts, outputs]. It is weighted with the rest of the expert's result.
        gated: If False, `gate_up` holds only up's rows.
        interleaved: The rows of `gate_up` alternate: gate, up, gate, up.
        limit: Caps the gate at this before the activation, and keeps up within it of zero.
        alpha: The activation becomes act(alpha * gate) / alpha.
        up_offset: Added to up after the limit.
        out: [..., outputs]. It may be `x` itself; any other overlap is refused.
        options: How the call runs.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    traced = is_traced(x)
    if (traced or _autocast.is_any_enabled()) and (dtype := _autocast.target_dtype(x, out)):
        x, gate_up, down, gate_up_bias, down_bias = _autocast.cast(
            dtype, x, gate_up, down, gate_up_bias, down_bias
        )
        if _autocast.needs_cast(expert_weights, dtype):
            expert_weights = expert_weights.to(torch.float32)

    gating = (gated, interleaved, limit, alpha, up_offset)
    if traced:
        weights, scales, recipes = split_weights([gate_up, down])
        extras = (expert_ids, expert_weights, gate_up_bias, down_bias)
        arguments = (x, *weights, *extras, *scales, recipes, activation, *gating)
        return _library.call("moe", arguments, out, options)
    tensors = (x, gate_up, down, expert_ids, expert_weights)
    native = lower_options("moe", options)
    call = _core.lower_moe(*tensors, activation, gate_up_bias, down_bias, *gating, out, native)
    result = call.run()
    return forbid_backward(result, call) if call.needs_gradient else result


def grouped_gemm(
    inputs: Iterable[Tensor],
    weights: Iterable[Weight],
    *,
    outs: Iterable[Tensor] | None = None,
    options: Options | None = None,
) -> list[Tensor]:
    """Returns `input @ weight.T` for each pair, each with its own sizes. 64 pairs share a launch.

    An input is [..., in] and its weight [out, in]. One of `outs` may be its own input, and must be
    apart from everything else. A quantised weight is dequantised on each call. Everything else is
    as for `mlp`.
    """
    inputs = tensor_list("grouped_gemm", "inputs", inputs)
    weights = tensor_list("grouped_gemm", "weights", weights)
    outs = None if outs is None else tensor_list("grouped_gemm", "outs", outs)
    if inputs:
        if dtype := _autocast.target_dtype(inputs[0], outs[0] if outs else None):
            inputs, weights = _autocast.cast(dtype, *inputs), _autocast.cast(dtype, *weights)
        if is_traced(inputs[0]):
            return _library.call_grouped((inputs, *split_weights(weights)), outs, options)

    call = _core.lower_grouped_gemm(inputs, weights, outs, lower_options("grouped_gemm", options))
    results = call.run()
    if call.needs_gradient:
        for index, result in enumerate(results):
            if (group := call.group(index)).needs_gradient:
                results[index] = forbid_backward(result, group)
    return results
