"""Recognises tilepipe's activations and gating in a term."""

from typing import NamedTuple

from tilepipe._operations import Activation
from tilepipe._patch_symbols import Term


class Gating(NamedTuple):
    """act(alpha * g) / alpha * (u + up_offset), with g and u held to `limit`."""

    gate: Term
    up: Term
    activation: Activation
    limit: float | None
    alpha: float
    up_offset: float


def match_activated(term: Term) -> tuple[Term, Activation, float] | None:
    """The g, act and alpha of act(alpha * g) / alpha."""
    match term:
        case ("activate", activation, gate):
            return gate, activation, 1.0
        case ("multiply", gate, ("sigmoid", ("multiply", same, int() | float() as alpha))):
            return (gate, "silu", float(alpha)) if same == gate and alpha > 0 else None
        case ("multiply", gate, ("sigmoid", same)) if same == gate:
            return gate, "silu", 1.0
    return None


def match_gating(term: Term) -> Gating | None:
    if term[0] != "multiply":
        return None
    for activated, up in (term[1:], term[:0:-1]):
        if (found := match_activated(activated)) is None or not isinstance(up, tuple):
            continue
        gate, activation, alpha = found
        limit, up_offset = None, 0.0
        match up:
            case ("add", inner, int() | float() as offset):
                up, up_offset = inner, float(offset)
        match gate, up:
            case ("clamp", g, None, int() | float() as cap), ("clamp", u, low, high):
                if (low, high) == (-cap, cap):
                    gate, up, limit = g, u, float(cap)
        return Gating(gate, up, activation, limit, alpha, up_offset)
    return None
