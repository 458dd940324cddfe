"""The operators behind `layer`, which take the fields of its parts."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, get_args

from torch import Tensor

from tilepipe import _fakes
from tilepipe._arguments import refuse_type, require_name
from tilepipe._library import Operation
from tilepipe._operations import Activation
from tilepipe._options import Options
from tilepipe._parts import Linear, Mlp, Moe, Norm, Router, Scoring
from tilepipe._quantized_tensor import Weight
from tilepipe._schema import Values


def _layer(
    x: Tensor,
    residual: Tensor | None,
    out_proj: Weight | None,
    out_proj_bias: Tensor | None,
    out_norm: Tensor | None,
    norm: Tensor | None,
    block_norm: Tensor | None,
    next_norm: Tensor | None,
    norm_settings: Iterable[float],
    up: Weight,
    down: Weight,
    activation: Activation,
    gate: Weight | None,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    limit: float | None,
    alpha: float,
    up_offset: float,
    next_proj: Iterable[Weight],
    next_proj_bias: Iterable[Tensor | None],
    outs: Iterable[Tensor] | None = None,
    options: Options | None = None,
) -> None:
    """The signature of the operator, which takes the parts' fields and returns [r, *y].

    An operator may have 64 arguments, so `norm_settings` lists each norm's eps and offset.
    """


LAYER: Operation[list[Tensor]] = Operation(_layer, _fakes.layer, name="layer")


def _expert_layer(
    x: Tensor,
    residual: Tensor | None,
    out_proj: Weight | None,
    out_proj_bias: Tensor | None,
    out_norm: Tensor | None,
    norm: Tensor | None,
    block_norm: Tensor | None,
    next_norm: Tensor | None,
    norm_settings: Iterable[float],
    up: Weight | None,
    down: Weight | None,
    activation: Activation,
    gate: Weight | None,
    up_bias: Tensor | None,
    gate_bias: Tensor | None,
    down_bias: Tensor | None,
    limit: float | None,
    alpha: float,
    up_offset: float,
    next_proj: Iterable[Weight],
    next_proj_bias: Iterable[Tensor | None],
    gate_up: Weight,
    experts_down: Weight,
    experts_activation: Activation,
    gate_up_bias: Tensor | None,
    experts_down_bias: Tensor | None,
    gated: bool,
    interleaved: bool,
    experts_limit: float | None,
    experts_alpha: float,
    experts_up_offset: float,
    expert_map: Tensor | None,
    weights_on_input: bool,
    router: Tensor,
    top_k: int,
    scoring: Scoring,
    renormalize: bool,
    router_bias: Tensor | None,
    choice_bias: Tensor | None,
    group_counts: Iterable[int],
    scale: float,
    shared_gate: Tensor | None,
    shared_gate_bias: Tensor | None,
    outs: Iterable[Tensor] | None = None,
    options: Options | None = None,
) -> None:
    """The same for a block of experts. The fields of an Mlp are its shared expert's.

    `group_counts` lists the router's `groups` and `top_groups`.
    """


EXPERT_LAYER: Operation[list[Tensor]] = Operation(
    _expert_layer, _fakes.expert_layer, fp32=("choice_bias",), name="expert_layer"
)


def operation_for(block: object) -> Operation[list[Tensor]]:
    return EXPERT_LAYER if isinstance(block, Moe) else LAYER


def _checked(name: str, part: Any, kind: type[Linear | Norm | Mlp | Router]) -> Any:
    if not isinstance(part, kind):
        refuse_type("layer", name, part, f"a tilepipe.{kind.__name__}")
    # The operator would take a weight of None for a part that is left out.
    field = "up" if isinstance(part, Mlp) else "weight"
    if getattr(part, field) is None:
        refuse_type("layer", f"{name}.{field}", None, "a torch.Tensor")
    return part


def _norm_fields(**norms: Norm | None) -> tuple[Any, ...]:
    weights = []
    settings: list[float] = []
    for name, norm in norms.items():
        weights.append(None if norm is None else _checked(name, norm, Norm).weight)
        settings += (0.0, 0.0) if norm is None else (norm.eps, norm.offset)
    return *weights, settings


def _mlp_fields(mlp: Mlp | None) -> tuple[Any, ...]:
    if mlp is None:
        return None, None, "identity", None, None, None, None, None, 1.0, 0.0
    biases = mlp.up_bias, mlp.gate_bias, mlp.down_bias
    return mlp.up, mlp.down, mlp.activation, mlp.gate, *biases, mlp.limit, mlp.alpha, mlp.up_offset


def _moe_fields(moe: Moe) -> tuple[Any, ...]:
    router = _checked("block.router", moe.router, Router)
    require_name("layer", "scoring", router.scoring, get_args(Scoring))
    gate = moe.shared_gate
    return (
        moe.gate_up,
        moe.down,
        moe.activation,
        moe.gate_up_bias,
        moe.down_bias,
        moe.gated,
        moe.interleaved,
        moe.limit,
        moe.alpha,
        moe.up_offset,
        moe.expert_map,
        moe.weights_on_input,
        router.weight,
        router.top_k,
        router.scoring,
        router.renormalize,
        router.bias,
        router.choice_bias,
        [router.groups, router.top_groups],
        router.scale,
        None if gate is None else _checked("block.shared_gate", gate, Linear).weight,
        None if gate is None else gate.bias,
    )


def fields_of(
    x: Tensor,
    residual: Tensor | None,
    *,
    out_proj: Linear | None = None,
    out_norm: Norm | None = None,
    norm: Norm | None,
    block: Mlp | Moe,
    block_norm: Norm | None = None,
    next_norm: Norm | None = None,
    next_proj: Linear | Sequence[Linear] | None = None,
) -> tuple[Any, ...]:
    """The operator's arguments ahead of `outs`, from those of `layer`."""
    if isinstance(next_proj, tuple | list):
        if not next_proj:
            raise ValueError("tilepipe.layer: next_proj is empty, but needs a Linear or is None")
        linears = [_checked(f"next_proj[{i}]", each, Linear) for i, each in enumerate(next_proj)]
    else:
        linears = [] if next_proj is None else [_checked("next_proj", next_proj, Linear)]
    if isinstance(block, Moe):
        mlp = None if block.shared is None else _checked("block.shared", block.shared, Mlp)
    else:
        mlp = _checked("block", block, Mlp)
    return (
        x,
        residual,
        None if out_proj is None else _checked("out_proj", out_proj, Linear).weight,
        None if out_proj is None else out_proj.bias,
        *_norm_fields(out_norm=out_norm, norm=norm, block_norm=block_norm, next_norm=next_norm),
        *_mlp_fields(mlp),
        [each.weight for each in linears],
        [each.bias for each in linears],
        *(_moe_fields(block) if isinstance(block, Moe) else ()),
    )


def bind_parts(caller: str, arguments: Sequence[Any], keywords: Values) -> tuple[Any, ...]:
    """The same, for a `caller` that passes on what `layer` would get, but for `options`."""
    try:
        inspect.signature(fields_of).bind(*arguments, **keywords)
    except TypeError as mismatch:
        raise TypeError(f"tilepipe.{caller}: {mismatch}") from None
    return fields_of(*arguments, **keywords)
