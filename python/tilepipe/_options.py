"""How a call runs."""

import dataclasses
import functools
from typing import Any, Literal

from torch.compiler import is_dynamo_compiling

from tilepipe import _core
from tilepipe._schema import KINDS, describe

_LARGEST_INT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Options:
    """How a call runs. No option changes what it computes, but for rounding.

    Attributes:
        scheduler: Who gets the next tile.
        kernel: Which GPU code runs. "decode" takes dense calls of up to 64 tokens, and leaves the
            others to "hopper". The CPU back end follows the schedule of either.
        pipelined: False runs the same kernel once for each GEMM.
        max_sms: The most SMs, or CPU threads, that the call occupies.
        timeout_s: How long one wait lasts before the call gives up. By default 10 s within a
            launch on a GPU, the group's own timeout between ranks, and otherwise ten minutes.
        on_timeout: With "error", a call that gives up raises TimeoutError on the CPU, the next
            call does on a GPU, and a graph's replay ends in a CUDA error. With "nan", its output
            holds NaN and only `check` raises.
        batch_invariant: A row has the same bits at any token count and position. Such a call takes
            neither the decode kernel, cuBLASLt nor a tuned plan.
    """

    __module__ = "tilepipe"  # Pickles hold this name.

    scheduler: Literal["auto", "single_tile", "static", "dynamic"] = "auto"
    kernel: Literal["auto", "decode", "hopper", "portable", "cublaslt"] = "auto"
    pipelined: bool = True
    max_sms: int | None = None
    timeout_s: float | None = None
    on_timeout: Literal["error", "nan"] = "error"
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        # Dynamo cannot trace the extension. The operator validates what it is given.
        if not is_dynamo_compiling():
            _ = self._native

    @functools.cached_property
    def _native(self) -> _core.Options:
        """Lowered once, so that a call pays for neither parsing nor validation."""
        for name, kind, is_optional, *_ in FIELDS:
            value, (accepted, expected) = getattr(self, name), KINDS[kind]
            fits = isinstance(value, accepted) and isinstance(value, bool) == (kind is bool)
            if not fits and not (is_optional and value is None):
                expected += " or None" * is_optional
                raise TypeError(f"tilepipe.Options: {name} is {value!r}, but must be {expected}")
        return _core.make_options(**self._keywords())

    def _keywords(self) -> dict[str, Any]:
        return {each.name: _plain(each.kind, getattr(self, each.name)) for each in FIELDS}

    def __reduce__(self) -> tuple[type["Options"], tuple[Any, ...]]:
        # Pickles hold the fields in order, so a new one comes last.
        return type(self), dataclasses.astuple(self)


def _plain(kind: type, value: Any) -> Any:
    """A number of any type, as one that the extension and the operators take."""
    if value is not None and kind is int:
        return max(-_LARGEST_INT, min(int(value), _LARGEST_INT))
    return float(value) if value is not None and kind is float else value


FIELDS = tuple(describe(each.name, each.type, each.default) for each in dataclasses.fields(Options))
_DEFAULT = Options()


def checked(operation: str, options: Options | None) -> Options:
    if options is None:
        return _DEFAULT
    if not isinstance(options, Options):
        raise TypeError(f"tilepipe.{operation}: options is {options!r}, but must be an Options")
    return options
