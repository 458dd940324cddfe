"""Mixture-of-experts blocks and grouped GEMMs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tilepipe import _fakes
from tilepipe._arguments import tensor_list
from tilepipe._autograd import Backward
from tilepipe._library import Operation
from tilepipe._operations import Activation
from tilepipe._options import Options
from tilepipe._quantized_tensor import Weight
from tilepipe._recompute_experts import expert_gradients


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
    expert_map: Tensor | None = None,
    workspace: Tensor | None = None,
    weights_on_input: bool = False,
    x_scales: Tensor | None = None,
) -> Tensor:
    """Returns, for each token, the weighted sum of the MLP blocks of the experts that it chose.

    The routing is read on the device, so the call never waits for it and a captured graph follows
    it. Everything else is as for `mlp`, the backward pass too. `expert_weights` has a gradient.

    Outside the decode kernel, quantised weights are dequantised on each call unless both are
    4-bit, both "mxfp8", or both FP8 with FP32 scales. They also are if `gate_up` is "fp8_block",
    its gate's rows come first, and `intermediate` is no multiple of 64.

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
        expert_map: Int32. With it an id stands for expert expert_map[id], and one outside the map
            adds nothing.
        workspace: Contiguous memory of at least `moe_workspace_size` bytes, which the call uses
            instead of borrowing from PyTorch's allocator. A traced call ignores it.
        weights_on_input: A token's weight multiplies its input rather than the expert's result, as
            in Llama-4. It needs a top_k of 1.
        x_scales: For an `x` of torch.float8_e4m3fn. FP32, and [..., 1] or with one for each 128
            values. The result has the dtype of the 16-bit arguments, or else BF16.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    return MOE.call(
        x,
        gate_up,
        down,
        expert_ids,
        expert_weights,
        activation,
        gate_up_bias,
        down_bias,
        gated,
        interleaved,
        limit,
        alpha,
        up_offset,
        out,
        options,
        expert_map,
        workspace,
        weights_on_input,
        x_scales,
    )


MOE: Operation[Tensor] = Operation(
    moe, _fakes.moe, Backward(expert_gradients), fp32=("expert_weights", "x_scales")
)


def moe_workspace_size(*arguments: Any, **keywords: Any) -> int:
    """The bytes of `workspace` that serve `moe` with these arguments, or with fewer tokens."""
    values = MOE.schema.bind("moe_workspace_size", arguments, keywords)
    return MOE.lower(MOE.cast(values)).workspace_size()


def grouped_gemm(
    inputs: Iterable[Tensor],
    weights: Iterable[Weight],
    *,
    outs: Iterable[Tensor] | None = None,
    options: Options | None = None,
) -> list[Tensor]:
    """Returns `input @ weight.T` for each pair, each with its own sizes. 64 pairs share a launch.

    An input is [..., in] and its weight [out, in]. One of `outs` may be its own input, and must be
    apart from everything else. A quantised weight is dequantised on each call. It has no backward
    pass. Everything else is as for `mlp`.
    """
    inputs = tensor_list("grouped_gemm", "inputs", inputs)
    weights = tensor_list("grouped_gemm", "weights", weights)
    outs = None if outs is None else tensor_list("grouped_gemm", "outs", outs)
    return GROUPED_GEMM.call(inputs, weights, outs, options)


GROUPED_GEMM: Operation[list[Tensor]] = Operation(grouped_gemm, _fakes.grouped_gemm)
