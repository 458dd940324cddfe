"""A method that computes `mlp`, perhaps between norms and sums: its proof and its call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

import tilepipe
from tilepipe._operations import Activation
from tilepipe._options import Options
from tilepipe._patch_gain import flops_per_token
from tilepipe._patch_gating import match_activated, match_gating
from tilepipe._patch_packed import sort_input
from tilepipe._patch_parallel import local_shards, parallel_wrapper, require_megatron_plan
from tilepipe._patch_proof import Premises, layers_of, path_of, require_unchanged
from tilepipe._patch_symbols import INPUT, REWRITE, Term, parts_of
from tilepipe._patch_trace import input_names, trace
from tilepipe._patch_weights import (
    LINEAR_LAYERS,
    Place,
    Storage,
    make_trial_input,
    read_bias,
    read_weight,
    require_input,
)
from tilepipe._registry import needs_gradient
from tilepipe._torch_private import Tracing, run_while_tracing

_RESULT: Term = ("result",)


class _Projection(NamedTuple):
    """`half` picks the first or second half of a merged layer's rows."""

    layer: int
    storage: Storage
    half: int | None = None


class _Block(NamedTuple):
    """The arguments of `mlp`."""

    x: Term
    gate: _Projection | None
    up: _Projection
    down: _Projection
    activation: Activation
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


class MlpForm(NamedTuple):
    """The method returns `around`, in which `_RESULT` stands for the block's."""

    premises: Premises
    input_names: tuple[str, ...]
    block: _Block
    around: Term
    flops: int
    """For each token, or zero if small calls are not to run the block's own code."""

    def places(self, layers: list[Any]) -> list[Place]:
        parts = (self.block.up, self.block.gate, self.block.down)
        return [
            Place(layers[each.layer], "weight", each.storage, each.half is not None)
            for each in parts
            if each is not None
        ]

    def try_out(self, module: nn.Module, options: Options | None) -> None:
        layers = require_unchanged(module, self.premises)
        _run_block(self.block, layers, make_trial_input(self.places(layers)), options, True)

    def is_trained(self, module: nn.Module, inputs: tuple[Any, ...]) -> bool:
        """Whether the call needs a gradient that its own code can give, as it cannot with FP8."""
        if not torch.is_grad_enabled():
            return False
        layers = require_unchanged(module, self.premises)
        weights = [each.owner._parameters.get(each.name) for each in self.places(layers)]
        if any(each is None or each.element_size() == 1 for each in weights):
            return False
        parameters = [each for layer in layers[1:] for each in layer._parameters.values()]
        return needs_gradient([*inputs, *parameters])

    def run(self, module: nn.Module, inputs: tuple[Any, ...], options: Options | None) -> Tensor:
        layers = require_unchanged(module, self.premises)
        if len(inputs) == 1 and self.around == _RESULT and self.block.x == INPUT:
            return _run_block(self.block, layers, inputs[0], options)
        for each in inputs:
            require_input(each)
            if each.dtype is not inputs[0].dtype:
                raise ValueError("its inputs differ in dtype; cast them to that of its weights")
        x = _evaluate(self.block.x, layers, inputs, None)
        if x.dtype is not inputs[0].dtype:
            x = x.to(inputs[0].dtype)  # Autocast widened a norm, and would narrow it again.
        result = _run_block(self.block, layers, x, options)
        return _evaluate(self.around, layers, inputs, result)  # type: ignore[no-any-return]


def _evaluate(term: Any, layers: list[Any], inputs: tuple[Any, ...], result: Tensor | None) -> Any:
    if not isinstance(term, tuple):
        return term
    if term[0] == "result":
        return result
    if term[0] == "input":
        return inputs[term[1]]
    last = _evaluate(term[2], layers, inputs, result)
    if term[0] == "norm":
        return layers[term[1]](last)
    first = _evaluate(term[1], layers, inputs, result)
    return first + last if term[0] == "add" else first * last


def _can_evaluate(term: Term) -> bool:
    return all(part[0] in ("input", "result", "norm", "add", "multiply") for part in parts_of(term))


def _read(layers: list[Any], projection: _Projection, x: Tensor) -> tuple[Any, Tensor | None]:
    layer = layers[projection.layer]
    is_merged = projection.half is not None
    return read_weight(layer, "weight", projection.storage, x, is_merged), read_bias(layer, x)


def _run_block(
    block: _Block, layers: list[Any], x: Tensor, options: Options | None, is_trial: bool = False
) -> Tensor:
    down = layers[block.down.layer]
    if "forward" not in down.__dict__ or (wrapper := parallel_wrapper(down)) is None:
        return _run_locally(block, layers, x, options)
    inner = [layers[each.layer] for each in (block.gate, block.up) if each]
    require_megatron_plan(inner, down)
    with local_shards([*inner, down]):
        share = _run_locally(block, layers, x, options)
    if is_trial:  # Ranks need not patch in step.
        return share
    total: Tensor = wrapper.style.transform_output_post_forward(down, share, wrapper.mesh)
    return total


def _run_locally(block: _Block, layers: list[Any], x: Tensor, options: Options | None) -> Tensor:
    require_input(x)
    up, up_bias = _read(layers, block.up, x)
    down, down_bias = _read(layers, block.down, x)
    gate = gate_bias = None
    gating = layers[(block.gate or block.up).layer]
    x = sort_input(x, layers[block.up.layer], gating, layers[block.down.layer])
    if (half := block.up.half) is not None:
        halves = up.chunk(2)
        gate, up = halves[1 - half], halves[half]
        if up_bias is not None:
            biases = up_bias.chunk(2)
            gate_bias, up_bias = biases[1 - half], biases[half]
    elif block.gate is not None:
        gate, gate_bias = _read(layers, block.gate, x)
    elif (alpha := block.alpha) != 1:
        # `mlp` takes alpha only with a gate. These passes skip the wide hidden values.
        up_bias = None if up_bias is None else up_bias * alpha
        y = tilepipe.mlp(
            x * alpha, up, down, activation=block.activation, up_bias=up_bias, options=options
        )
        return y / alpha if down_bias is None else torch.add(down_bias, y, alpha=1 / alpha)
    y = tilepipe.mlp(
        x,
        up,
        down,
        activation=block.activation,
        gate=gate,
        up_bias=up_bias,
        gate_bias=gate_bias,
        down_bias=down_bias,
        options=options,
        limit=block.limit,
        alpha=block.alpha,
        up_offset=block.up_offset,
    )
    if is_dynamo_compiling():
        run_while_tracing(_offer_for_layer)
    return y


def _offer_for_layer(context: object) -> None:
    from tilepipe._patch_compile import offer_last_block  # It loads sympy, which takes long.

    offer_last_block(Tracing(context))


def _match_block(term: Term, premises: Premises) -> _Block | None:
    def projection(layer: int, half: int | None = None) -> _Projection:
        storage = LINEAR_LAYERS.get(path_of(premises.layers[layer - 1].kind), "plain")
        return _Projection(layer, storage, half)

    if term[0] != "linear":
        return None
    down, hidden = projection(term[1]), term[2]
    match match_activated(hidden):
        case (("linear", up, x), activation, alpha):
            return _Block(x, None, projection(up), down, activation, alpha=alpha)
    if (gating := match_gating(hidden)) is None:
        return None
    match gating.gate, gating.up:
        case ("linear", gate, x), ("linear", up, same) if x == same:
            return _Block(x, projection(gate), projection(up), down, *gating[2:])
        case ("half", half, ("linear", both, x)), up:
            if up == ("half", 1 - half, ("linear", both, x)):
                return _Block(x, None, projection(both, 1 - half), down, *gating[2:])
    return None


def _replace(term: Any, old: Term, new: Term) -> Any:
    if not isinstance(term, tuple):
        return term
    return new if term == old else tuple(_replace(each, old, new) for each in term)


def prove_mlp(module: nn.Module, method: Any) -> MlpForm:
    term, premises, weights_read = trace(module, method)
    for part in parts_of(term):
        if (block := _match_block(part, premises)) is None:
            continue
        around = _replace(term, part, _RESULT)
        # Only a projection's weight is sure to have the dtype that the proof took it to have.
        projections = {each.layer for each in (block.gate, block.up, block.down) if each}
        if _can_evaluate(around) and _can_evaluate(block.x) and weights_read <= projections:
            layers = layers_of(module, premises)
            flops = flops_per_token([layers[each] for each in projections])
            return MlpForm(premises, input_names(method), block, around, flops)
    kinds = ", ".join(dict.fromkeys(each.kind.__name__ for each in premises.layers))
    raise ValueError(
        f"with its layers ({kinds}) it computes neither down(act(gate(x)) * up(x)) nor "
        f"down(act(up(x))); {REWRITE}"
    )
