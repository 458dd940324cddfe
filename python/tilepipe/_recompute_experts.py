"""The gradients of a mixture of experts, from its inputs alone."""

from collections.abc import Collection

import torch
from torch import Tensor

from tilepipe import _core
from tilepipe._expert_rows import ExpertRows, with_column
from tilepipe._gating_gradient import step_back
from tilepipe._quantized_tensor import Weight
from tilepipe._schema import Values

# A large model's experts take tens of gigabytes in 16 bits, so they are dequantised in parts.
_DEQUANTIZED_BYTES = 1 << 30
# Every recipe's blocks end at its multiples.
_SCALE_BLOCK = max(side or 1 for recipe in _core.recipes.values() for side in recipe["block"])
_TOKEN_SCALE_VALUES = 128
_OUT, _IN = 1, 2


def _project(
    routing: ExpertRows, rows: Tensor, weight: Weight, onto: int, bias: Tensor | None = None
) -> Tensor:
    """Multiplies by [experts, out, in], so that the dimension `onto` gives the result's columns."""
    if bias is not None:
        # Biases join their products before rounding, or ReLU would open at other places than it
        # did in the forward pass.
        rows = with_column(rows, rows.new_ones(len(rows)))

    def product(part: slice) -> Tensor:
        matrices = weight[:, part] if onto == _OUT else weight[:, :, part]
        if not isinstance(matrices, Tensor):
            matrices = matrices.dequantize(rows.dtype)
        if bias is not None:
            matrices = with_column(matrices, bias[:, part])
        return routing.multiply(rows, matrices.mT if onto == _OUT else matrices)

    whole_bytes, size = 2 * weight.shape.numel(), weight.shape[onto]
    if isinstance(weight, Tensor) or whole_bytes <= _DEQUANTIZED_BYTES:
        return product(slice(None))
    step = _SCALE_BLOCK * max(1, size * _DEQUANTIZED_BYTES // whole_bytes // _SCALE_BLOCK)
    return torch.cat([product(slice(start, start + step)) for start in range(0, size, step)], 1)


def _step_back(values: Values, first: Tensor, hidden: Tensor) -> None:
    if not values["gated"]:
        step_back(values, first, None, hidden)
    elif values["interleaved"]:
        gate, up = first[:, ::2].contiguous(), first[:, 1::2].contiguous()
        step_back(values, up, gate, hidden)
        first[:, ::2], first[:, 1::2] = gate, up
    else:
        step_back(values, first[:, hidden.size(1) :], first[:, : hidden.size(1)], hidden)


def expert_gradients(
    output_gradient: Tensor, values: Values, wanted: Collection[str]
) -> dict[str, Tensor]:
    x, scales, weights = values["x"], values["x_scales"], values["expert_weights"]
    if scales is None and not values["weights_on_input"]:
        return _plain_gradients(output_gradient, values, wanted)
    x = x.reshape(x.shape[:-1].numel(), x.size(-1)).float()
    if scales is not None:
        if "x" in wanted or "x_scales" in wanted:
            raise RuntimeError("tilepipe.moe: x is quantised, so it has no gradient")
        scales = scales.reshape(len(x), scales.size(-1))
        if scales.size(1) > 1:
            scales = scales.repeat_interleave(_TOKEN_SCALE_VALUES, 1)[:, : x.size(1)]
        x = x * scales
    if not values["weights_on_input"] or weights.size(-1) == 0:
        return _plain_gradients(output_gradient, values | {"x": x.to(output_gradient)}, wanted)

    # The weight of an id of no expert may be anything.
    ids = _local_ids(values).reshape(len(x), 1)
    weights = weights.reshape(len(x), 1).where((ids >= 0) & (ids < len(values["down"])), 0)
    inputs = {"x": (x * weights).to(output_gradient), "expert_weights": torch.ones_like(weights)}
    found = _plain_gradients(output_gradient, values | inputs, {*wanted, "x"} - {"expert_weights"})
    return found | {"x": found["x"] * weights, "expert_weights": (found["x"] * x).sum(1)}


def _local_ids(values: Values) -> Tensor:
    ids: Tensor = values["expert_ids"]
    if (expert_map := values["expert_map"]) is None:
        return ids
    places = ids.where((ids >= 0) & (ids < len(expert_map)), len(expert_map))
    return torch.nn.functional.pad(expert_map, (0, 1), value=-1)[places]


def _plain_gradients(
    output_gradient: Tensor, values: Values, wanted: Collection[str]
) -> dict[str, Tensor]:
    gate_up, down, ids = values["gate_up"], values["down"], _local_ids(values)
    tokens = output_gradient.shape[:-1].numel()
    routing = ExpertRows(ids.reshape(tokens, ids.size(-1)), len(down), output_gradient)
    x, output_gradient = routing.of_tokens(values["x"]), routing.of_tokens(output_gradient)
    weights = routing.of_choices(values["expert_weights"]).float()

    first = _project(routing, x, gate_up, _OUT, values["gate_up_bias"])
    unweighted = _project(routing, output_gradient, down, _IN)
    hidden = torch.mul(unweighted, weights, out=unweighted.new_empty(unweighted.shape))
    _step_back(values, first, hidden)

    found = {}
    if "expert_weights" in wanted:
        # The output's gradient times the expert's result, without the GEMM that gives the result.
        slopes = unweighted.float().mul_(hidden).sum(1, keepdim=True).div_(values["alpha"])
        if (bias := values["down_bias"]) is not None:
            slopes += routing.multiply(output_gradient, bias[:, :, None])
        found["expert_weights"] = routing.to_choices(slopes)
    del unweighted
    if "down" in wanted:
        hidden.mul_(weights / values["alpha"])
        found["down"] = routing.sum_outer_products(output_gradient, hidden)
    if "down_bias" in wanted:
        found["down_bias"] = routing.sum_outer_products(output_gradient, weights.to(x.dtype))
    del hidden, output_gradient
    if "gate_up" in wanted:
        found["gate_up"] = routing.sum_outer_products(first, x)
    if "gate_up_bias" in wanted:
        found["gate_up_bias"] = routing.sum_outer_products(first, x.new_ones(len(x), 1))
    del x
    if "x" in wanted:
        choices = routing.to_choices(_project(routing, first, gate_up, _IN))
        found["x"] = choices.sum(1, dtype=torch.float32)
    return found
