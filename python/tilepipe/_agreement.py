"""Whether tilepipe's result may stand in for an engine's own."""

from collections import Counter

from torch import Tensor

# A wrong layout or formula is off by about 1. These leave room for the engine's own rounding,
# which with FP8 includes the input of each of up to four products in a row.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.15

Fates = Counter[tuple[str, str]]
"""How many of each kind of block met each fate."""


class Declined(Exception):
    """The engine keeps this piece of work. The message completes "left to the engine, as ..."."""


def reason_of(error: Exception) -> str:
    """One line, also for an error that nobody expected."""
    if isinstance(error, Declined):
        return str(error)
    return f"trying it raised {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def require_agreement(
    ours: Tensor, theirs: Tensor, *, quantized: bool, routed: bool = False
) -> None:
    """If each side has `routed` for itself, rounding may change a close choice in some rows."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        raise Declined("the engine's result has another shape or type")
    difference, theirs = ours.float() - theirs.float(), theirs.float()
    if routed:
        error = float((difference.norm(dim=-1) / theirs.norm(dim=-1)).quantile(0.25))
    else:
        error = float(difference.norm() / theirs.norm())
    # NaN fails too, as does a result of zeros, which would prove nothing.
    if not error <= (_FP8_TOLERANCE if quantized else _TOLERANCE):
        raise Declined(f"the result differs from the engine's by {error:.0%}")
