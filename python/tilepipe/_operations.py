"""The operations. The extension validates their arguments, in one pass."""

from collections.abc import Iterable
from typing import Literal

from torch import Tensor

from tilepipe import _autocast, _core, _fakes, _recompute
from tilepipe._arguments import tensor_list
from tilepipe._handshake import confirm_all
from tilepipe._library import Operation
from tilepipe._options import Options
from tilepipe._quantized_tensor import Weight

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
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Returns residual + down(act(gate(n)) * up(n)), or down(act(up(n))) without a gate.

    n is `x`, or with a `norm_weight`, its RMSNorm.

    All tensors are BF16, or all FP16, and lie on one device, with any strides. On a GPU the call
    is queued on the current stream; on the CPU it returns when done.

    It works under torch.compile and autocast. Its backward pass rebuilds the hidden activations
    rather than keeping them.

    Any weight may be a `QuantizedTensor` instead. Outside the decode kernel, and unless its recipe
    is "mxfp8", the activations that it multiplies are rounded to FP8 too, with a scale for each 128
    values of a token.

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
        limit: Caps the gate at this before the activation, and keeps up within it of zero.
        alpha: The activation becomes act(alpha * gate) / alpha.
        up_offset: Added to up after the limit. These three need a gate.

    Raises:
        TypeError, ValueError: For bad arguments, before anything is launched.
    """
    return MLP.call(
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
        options,
        limit,
        alpha,
        up_offset,
    )


MLP: Operation[Tensor] = Operation(mlp, _fakes.mlp, _recompute.BACKWARD, _autocast.before_mlp)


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
    return CHAIN.call(x, tensor_list("chain", "weights", weights), activation, out, options)


CHAIN: Operation[Tensor] = Operation(chain, _fakes.chain)


def check() -> None:
    """Waits for every GPU that tilepipe has used.

    Raises:
        TimeoutError: Once, if a call missed its deadline. Another thread's miss is still raised
            in that thread too.
        ValueError: Once, if ranks disagreed about a call of `layer` that has not raised it.
    """
    confirm_all()
    _core.check()
