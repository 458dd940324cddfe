"""How a call runs."""

import dataclasses
import functools
from numbers import Integral, Real
from typing import Any, Literal

from torch.compiler import is_dynamo_compiling

from tilepipe import _core

_LARGEST_INT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Options:
    """How a call runs. No option changes what it computes.

    Attributes:
        scheduler: Who gets the next tile.
        kernel: Which GPU code runs. The CPU back end ignores the choice.
        pipelined: False runs the same kernel once for each GEMM.
        max_sms: The most SMs, or CPU threads, that the call occupies.
        timeout_s: How long a tile waits for its input before the call gives up; see `check`.
    """

    __module__ = "tilepipe"  # Pickles hold this name.

    scheduler: Literal["auto", "single_tile", "static", "dynamic"] = "auto"
    kernel: Literal["auto", "hopper", "portable", "cublaslt"] = "auto"
    pipelined: bool = True
    max_sms: int | None = None
    timeout_s: float = 10.0

    def __post_init__(self) -> None:
        # Dynamo cannot trace the extension. The operator validates what it is given.
        if not is_dynamo_compiling():
            _ = self._native

    @functools.cached_property
    def _native(self) -> _core.Options:
        """Lowered once, so that a call pays for neither parsing nor validation."""
        self._require("scheduler", str, "a str")
        self._require("kernel", str, "a str")
        self._require("pipelined", bool, "a bool")
        self._require("timeout_s", Real, "a number")
        if self.max_sms is not None:
            self._require("max_sms", Integral, "an int or None")
        return _core.make_options(**self._keywords())

    def _keywords(self) -> dict[str, Any]:
        max_sms = self.max_sms
        if max_sms is not None:
            max_sms = max(-_LARGEST_INT, min(int(max_sms), _LARGEST_INT))
        return {
            "scheduler": self.scheduler,
            "kernel": self.kernel,
            "pipelined": self.pipelined,
            "max_sms": max_sms,
            "timeout_s": float(self.timeout_s),
        }

    def __reduce__(self) -> tuple[type["Options"], tuple[Any, ...]]:
        # Pickles hold the fields in order, so a new one comes last.
        return type(self), dataclasses.astuple(self)

    def _require(self, field: str, kind: type, description: str) -> None:
        value = getattr(self, field)
        if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
            raise TypeError(f"tilepipe.Options: {field} is {value!r}, but must be {description}")


_DEFAULT = Options()._native


def lower_options(operation: str, options: Options | None) -> _core.Options:
    if options is None:
        return _DEFAULT
    if not isinstance(options, Options):
        raise _wrong_type(operation, options)
    return options._native


def operator_keywords(operation: str, options: Options | None) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Options):
        raise _wrong_type(operation, options)
    return options._keywords()


def _wrong_type(operation: str, options: object) -> TypeError:
    return TypeError(f"tilepipe.{operation}: options is {options!r}, but must be an Options")
