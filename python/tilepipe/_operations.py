"""The operations. The extension validates their arguments, in one pass."""

from collections.abc import Iterable
from typing import Literal

from torch import Tensor

from tilepipe import _autocast, _core, _library, _mlp_gradient
from tilepipe._arguments import tensor_list
from tilepipe._autograd import forbid_backward
from tilepipe._options import Options, lower_options
from tilepipe._quantized_tensor import Weight
from tilepipe._registry import split_weights
from tilepipe._tracing import is_traced

Activation = Literal["identity", "relu", "relu2", "gelu", "gelu_tanh", "silu"]


def mlp(
    x: Tensor,
    up: Weight,
    down: Weight,
    *,
    activation: Activation,
    gate: Weight | None = None,
    up_bias: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """Returns residual + down(act(gate(n)) * up(n)), or down(act(up(n))) without a gate.

    n is `x`, or with a `norm_weight`, its RMSNorm.

    All tensors are BF16, or all FP16, and lie on one device, with any strides. On a GPU the call
    is queued on the current stream; on the CPU it returns when done.

    It works under torch.compile and autocast. Its backward pass rebuilds the hidden activations
    rather than keeping them.

    Any weight may be a `QuantizedTensor` instead. Unless its recipe is "mxfp8", the activations
    that it multiplies are rounded to FP8 too, with a scale for each 128 values of a token.

    Args:
        x: [..., hidden].
        up: [intermediate, hidden], as nn.Linear holds it.
        down: [outputs, intermediate].
        activation: Applied to the gate's product if there is a gate, and otherwise to up's.
        gate: [intermediate, hidden].
        up_bias: [intermediate].
        gate_bias: [intermediate]; it needs a gate.
        down_bias: [outputs].
        residual: [..., outputs].
        norm_weight: [hidden]. Then n = x / sqrt(mean(x * x) + norm_eps) * norm_weight.
        norm_eps: Not negative.
        out: [..., outputs]. It may be `x` or `residual` itself; any other overlap is refused.
        options: How the call runs.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    traced = is_traced(x)
    if (traced or _autocast.is_any_enabled()) and (dtype := _autocast.target_dtype(x, out)):
        x, norm_weight = _autocast.normalize_first(x, norm_weight, norm_eps)
        x, up, down, gate, up_bias, gate_bias, down_bias, norm_weight = _autocast.cast(
            dtype, x, up, down, gate, up_bias, gate_bias, down_bias, norm_weight
        )
        if residual is not None and out is None and _autocast.adds_later(residual, x, down, dtype):
            return residual + mlp(
                x,
                up,
                down,
                activation=activation,
                gate=gate,
                up_bias=up_bias,
                gate_bias=gate_bias,
                down_bias=down_bias,
                norm_weight=norm_weight,
                norm_eps=norm_eps,
                options=options,
            )
        (residual,) = _autocast.cast(dtype, residual)

    if not traced:
        call = _core.lower_mlp(
            x,
            up,
            down,
            activation,
            gate,
            up_bias,
            gate_bias,
            down_bias,
            residual,
            norm_weight,
            norm_eps,
            out,
            lower_options("mlp", options),
        )
        if not call.needs_gradient:
            return call.run()

    weights, scales, recipes = split_weights([up, down, gate])
    extras = (up_bias, gate_bias, down_bias, residual, norm_weight)
    arguments = (x, *weights, *extras, *scales, recipes, activation, norm_eps)
    if not traced and out is None:
        return _mlp_gradient.run_with_history(call.run, *arguments)
    return _library.call("mlp", arguments, out, options)


def chain(
    x: Tensor,
    weights: Iterable[Weight],
    *,
    activation: Activation = "identity",
    out: Tensor | None = None,
    options: Options | None = None,
) -> Tensor:
    """Applies 1 to 8 weights, each [out, in], to `x` in turn, with the activation between them.

    It has no backward pass. Everything else is as for `mlp`.
    """
    weights = tensor_list("chain", "weights", weights)
    traced = is_traced(x)
    if (traced or _autocast.is_any_enabled()) and (dtype := _autocast.target_dtype(x, out)):
        x, *weights = _autocast.cast(dtype, x, *weights)
    if traced:
        return _library.call("chain", (x, *split_weights(weights), activation), out, options)
    call = _core.lower_chain(x, weights, activation, out, lower_options("chain", options))
    result = call.run()
    return forbid_backward(result, call) if call.needs_gradient else result


def check() -> None:
    """Waits for every GPU that tilepipe has used.

    Raises:
        TimeoutError: Once, if a call missed its deadline since the last check. The output that
            depended on the late tile holds NaN.
    """
    _core.check()
