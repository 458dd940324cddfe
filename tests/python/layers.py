"""Random calls of `layer` and their FP64 references. A call is the keywords of `layer`."""

import dataclasses

import torch

import tilepipe
from blocks import ACTIVATIONS, assert_close, clamped_product, random_values, random_weight
from experts import moe_reference
from fp8_blocks import exact_values, random_quantized
from guards import assert_guards_intact, placed, poisoned, poisoned_bytes
from tilepipe import Linear, Mlp, Moe, Norm, Router, _testing

USUAL = ("residual", "out_proj", "norm", "next_norm", "next_proj")
PARTS = (*USUAL, "out_norm", "block_norm")


def random_layer(
    device,
    tokens,
    hidden=192,
    intermediate=320,
    attended=256,
    projected=288,
    *,
    parts=USUAL,
    dtype=torch.bfloat16,
    recipes=(None,) * 4,
    format="e4m3",
    biased=False,
    gated=True,
    offset=0.0,
    **block,
):
    """`recipes` are those of out_proj, up and the gate, down, and next_proj. `projected` is one
    width, or a tuple of them.
    """
    where = {"device": device, "dtype": dtype}

    def weight(place, outputs, inputs):
        if recipes[place] is None:
            return random_weight(outputs, inputs, **where)
        return random_quantized((outputs, inputs), device, recipes[place], format)

    def bias(size):
        return random_values(size, scale=0.5, **where) if biased else None

    def norm(eps):
        return Norm(placed(random_values(hidden, scale=0.3, **where) + 1 - offset), eps, offset)

    def projection(width):
        return Linear(weight(3, width, hidden), bias(width))

    # Each norm has an eps of its own, which is large enough to show.
    makers = {
        "residual": lambda: random_values(tokens, hidden, **where),
        "out_proj": lambda: Linear(weight(0, hidden, attended), bias(hidden)),
        "out_norm": lambda: norm(0.5),
        "norm": lambda: norm(0.25),
        "block_norm": lambda: norm(0.125),
        "next_norm": lambda: norm(1.0),
        "next_proj": lambda: (
            tuple(map(projection, projected))
            if isinstance(projected, tuple)
            else projection(projected)
        ),
    }
    if gated:
        block |= {"gate": weight(1, intermediate, hidden), "gate_bias": bias(intermediate)}
    return {
        "x": random_values(tokens, attended if "out_proj" in parts else hidden, **where),
        "residual": None,
        "norm": None,
        "block": Mlp(
            weight(1, intermediate, hidden),
            weight(2, hidden, intermediate),
            up_bias=bias(intermediate),
            down_bias=bias(hidden),
            **{"activation": "silu"} | block,
        ),
    } | {name: makers[name]() for name in parts}


def _linear(values, weight, bias=None):
    return values @ exact_values(weight).T + (0 if bias is None else bias.double())


def _normed(values, norm):
    if norm is None:
        return values
    scale = (values.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    return values * scale * (norm.offset + norm.weight.double())


def route(values, router, slack=0.0):
    """Each token's ids and weights, and whether its ids hold if every logit moves by `slack`."""
    logits = _linear(values, router.weight, router.bias)
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    doubt = slack * (2 * scores if router.scoring == "softmax" else scores * (1 - scores))
    keys = scores + (0 if router.choice_bias is None else router.choice_bias.double())

    def best(keys, low, high, count):
        order = keys.sort(descending=True, stable=True).indices
        if count == keys.shape[1]:
            return order, order[:, 0] >= 0
        gap = low.gather(1, order[:, :count]).amin(1) - high.gather(1, order[:, count:]).amax(1)
        return order[:, :count], gap > 0

    def of_groups(keys):
        groups = keys.unflatten(1, (router.groups, -1))
        return groups.topk(1 if router.choice_bias is None else min(2, groups.shape[2]))[0].sum(2)

    bounds = keys, keys - doubt, keys + doubt
    groups, are_groups_sure = best(*map(of_groups, bounds), router.top_groups)
    mask = torch.full_like(keys[:, : router.groups], -torch.inf).scatter(1, groups, 0)
    mask = mask.repeat_interleave(keys.shape[1] // router.groups, 1)
    ids, are_ids_sure = best(*(each + mask for each in bounds), router.top_k)
    weights = scores.gather(1, ids)
    if router.renormalize:
        weights = weights / weights.sum(1, keepdim=True)
    return ids, weights * router.scale, are_groups_sure & are_ids_sure


def routed_reference(values, moe):
    ids, weights, _ = route(values, moe.router)
    fields = {name: value for name, value in vars(moe).items() if value is not None}
    fields |= {name: exact_values(fields[name]) for name in ("gate_up", "down")}
    ids = ids if moe.expert_map is None else moe.expert_map[ids]
    result = moe_reference(fields | {"x": values, "expert_ids": ids, "expert_weights": weights})
    if moe.shared is None:
        return result
    gate = moe.shared_gate
    share = 1 if gate is None else _linear(values, gate.weight, gate.bias).sigmoid()
    return result + share * block_reference(values, moe.shared)


def block_reference(values, block):
    if isinstance(block, Moe):
        return routed_reference(values, block)
    activate, up = ACTIVATIONS[block.activation], _linear(values, block.up, block.up_bias)
    if block.gate is None:
        return _linear(activate(up), block.down, block.down_bias)
    hidden = clamped_product(vars(block), _linear(values, block.gate, block.gate_bias), up)
    return _linear(hidden, block.down, block.down_bias)


def projections_of(call):
    given = call.get("next_proj") or ()
    return [given] if isinstance(given, Linear) else list(given)


def stream_reference(call):
    """The residual ahead of the block, and what the block takes."""
    r = call["x"].double()
    if out_proj := call.get("out_proj"):
        r = _linear(r, out_proj.weight, out_proj.bias)
    r = _normed(r, call.get("out_norm"))
    if call["residual"] is not None:
        r = r + call["residual"].double()
    return r, _normed(r, call["norm"])


def layer_reference(call):
    """[r, *y]."""
    r, normed = stream_reference(call)
    branch = block_reference(normed, call["block"])
    r = r + _normed(branch, call.get("block_norm"))
    normed = _normed(r, call.get("next_norm"))
    y = [_linear(normed, each.weight, each.bias) for each in projections_of(call)]
    return [r, *(y or ([normed] if call.get("next_norm") else []))]


def flat_results(results):
    r, y = results
    return [r, *(y if isinstance(y, tuple) else [] if y is None else [y])]


def run_layer(call, **keywords):
    return flat_results(tilepipe.layer(**call, **keywords))


def layer_guarded(call, *, layout="dense", first_out=None, options=None, **overrides):
    """Runs it on poisoned outputs and workspace, and checks the guards around them."""
    x, hidden = call["x"], call["block"].down.shape[-2]
    widths = [len(each.weight) for each in projections_of(call)]
    widths = [hidden, *(widths or ([hidden] if call.get("next_norm") else []))]
    outs = [poisoned(len(x), width, x, layout) for width in widths]
    if first_out is not None:
        outs[0] = first_out
    size = _testing.workspace_size(**call, outs=outs, options=options)
    workspace = poisoned_bytes(size, x.device)
    _testing.layer(**call, outs=outs, options=options, workspace=workspace, **overrides)
    for each in (*outs, workspace):
        assert_guards_intact(each)
    return outs


def assert_results_close(results, expected, slack=1.0):
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, slack)


def assert_layer_right(call, slack=1.0, **keywords):
    expected = layer_reference(call)
    results = layer_guarded(call, **keywords)
    assert_results_close(results, expected, slack)
    return results


def map_layer(function, call):
    """Applies `function` to each plain tensor."""

    def mapped(value):
        if isinstance(value, tuple):
            return tuple(map(mapped, value))
        if isinstance(value, Linear | Norm | Mlp | Moe | Router):
            return dataclasses.replace(value, **{k: mapped(v) for k, v in vars(value).items()})
        return function(value) if torch.is_tensor(value) else value

    return {name: mapped(value) for name, value in call.items()}


def decode_plan(cluster_size, *widths, **stage):
    stages = [{"tile_width": width, **stage} for width in widths]
    return {"decode": True, "cluster_size": cluster_size, "stages": stages}
