"""The derivative of an activation, with a gate and its clamp."""

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._schema import Values


def step_back(
    values: Values, up: Tensor, gate: Tensor | None, hidden: Tensor, wants_hidden: bool = True
) -> None:
    """In place, turns the first layer's results into their gradients, and the gradient of the
    hidden activations into alpha times those themselves. `values` are the call's arguments.
    """
    activation, limit, alpha = values["activation"], values["limit"], values["alpha"]
    if gate is None:
        _core.activation_gradient(activation, up, None, hidden, wants_hidden)
        return
    if limit is not None:
        limit = min(limit, torch.finfo(up.dtype).max)
        is_gate_held, is_up_held = gate > limit, up.abs() > limit
        gate.clamp_(max=limit)
        up.clamp_(-limit, limit)
    if alpha != 1:
        gate.mul_(alpha)
    if values["up_offset"] != 0:
        up.add_(values["up_offset"])
    _core.activation_gradient(activation, up, gate, hidden, wants_hidden)
    # In the gate's gradient, the alpha inside the activation cancels the one outside.
    if alpha != 1:
        up.div_(alpha)
    if limit is not None:
        gate.masked_fill_(is_gate_held, 0)
        up.masked_fill_(is_up_held, 0)
