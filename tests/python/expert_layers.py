"""Random calls of `layer` with a block of experts."""

import torch

from blocks import random_values, random_weight
from experts import random_moe
from fp8_blocks import random_quantized
from layers import random_layer, route, stream_reference
from tilepipe import Linear, Moe, Router

ROUTERS = {
    "softmax": {},
    "unnormalised": {"renormalize": False, "scale": 2.0},
    "biased": {"bias": True},
    "sigmoid": {"scoring": "sigmoid", "choice_bias": torch.float32, "scale": 2.5},
    "best_of_groups": {"groups": 4, "top_groups": 2},
    "best_two_of_groups": {
        "scoring": "sigmoid",
        "choice_bias": torch.bfloat16,
        "groups": 4,
        "top_groups": 3,
    },
}
# Rounding its input to BF16 moves a logit by a tenth of this.
LOGIT_SLACK = 0.03


def with_sure_rows(call, tokens):
    """Keeps so many of the tokens whose choice is no near tie."""
    *_, is_sure = route(stream_reference(call)[1], call["block"].router, LOGIT_SLACK)
    rows = is_sure.nonzero().flatten()[:tokens]
    assert len(rows) == tokens
    return call | {name: call[name][rows] for name in ("x", "residual") if call[name] is not None}


def random_expert_layer(
    device,
    tokens,
    hidden=192,
    width=96,
    *,
    experts=8,
    top_k=2,
    router=None,
    shared=None,
    recipe=None,
    moe=None,
    **keywords,
):
    """`shared` is None, "plain" or "gated", and `moe` has keywords of random_moe."""
    call = random_layer(device, 16 * tokens + 64, hidden, **keywords)
    where = {"device": device, "dtype": call["x"].dtype}
    block = random_moe(
        tokens=0, hidden=hidden, intermediate=width, experts=experts, **where, **moe or {}
    )
    for name in ("x", "expert_ids", "expert_weights"):
        del block[name]
    if recipe:
        block |= {
            name: random_quantized(block[name].shape, device, recipe)
            for name in ("gate_up", "down")
        }
    choices = len(block["expert_map"]) if "expert_map" in block else experts
    router = dict(router or {})
    if router.get("bias"):
        router["bias"] = random_values(choices, **where)
    if dtype := router.get("choice_bias"):
        dtype = dtype if dtype == torch.float32 else where["dtype"]
        router["choice_bias"] = (0.2 * torch.randn(choices, device=device)).to(dtype)
    gate = Linear(random_weight(1, hidden, **where), random_values(1, **where))
    call["block"] = Moe(
        **block,
        router=Router(random_weight(choices, hidden, **where), top_k, **router),
        shared=call["block"] if shared else None,
        shared_gate=gate if shared == "gated" else None,
    )
    return with_sure_rows(call, tokens)
