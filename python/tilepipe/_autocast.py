"""Casts a call's operands as autocast would cast those of nn.Linear.

This happens before the operator, so a compiler sees the casts and autograd undoes them.
"""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilepipe._recipes import WIDE_DTYPES
from tilepipe._schema import Values


def target_dtype(x: object, out: object) -> torch.dtype | None:
    """What the operands become, or None where autocast is off for the device of `x`."""
    if not isinstance(x, Tensor):
        return None
    device_type = x.device.type
    if device_type not in ("cuda", "cpu") or not torch.is_autocast_enabled(device_type):
        return None
    if isinstance(out, list) and out:
        out = out[0]
    if isinstance(out, Tensor) and out.dtype in (torch.bfloat16, torch.float16):
        return out.dtype
    return torch.get_autocast_dtype(device_type)


def _needs_cast(operand: object, dtype: torch.dtype) -> bool:
    return isinstance(operand, Tensor) and operand.dtype != dtype and operand.dtype in WIDE_DTYPES


def cast(values: Values, names: Iterable[str], dtype: torch.dtype, to: torch.dtype) -> None:
    """All but BF16, FP16 and FP32 tensors pass unchanged, for the call to take or refuse."""
    for name in names:
        if (value := values[name]) is None:
            continue
        if type(value) is list:
            values[name] = [each.to(to) if _needs_cast(each, dtype) else each for each in value]
        elif _needs_cast(value, dtype):
            values[name] = value.to(to)


def before_mlp(values: Values, dtype: torch.dtype) -> Tensor | None:
    """Takes out a residual that is added to the result instead, so an FP32 stream stays FP32."""
    x, residual = values["x"], values["residual"]
    if values["norm_weight"] is not None:
        values["x"], values["norm_weight"] = _normalize(
            x, values["norm_weight"], values["norm_eps"]
        )
    if residual is None or values["out"] is not None or not _needs_cast(residual, dtype):
        return None
    outputs = getattr(values["down"], "shape", ())[:1]
    if residual.shape != (*x.shape[:-1], *outputs) or residual.device != x.device:
        return None
    values["residual"] = None
    return residual  # type: ignore[no-any-return]


def _normalize(x: Tensor, norm_weight: Any, norm_eps: Any) -> tuple[Tensor, Any]:
    """Applies the norm to an FP32 `x` before the cast, which could overflow FP16 otherwise."""
    fits = isinstance(norm_weight, Tensor) and norm_weight.shape == x.shape[-1:]
    fits = fits and norm_weight.device == x.device and isinstance(norm_eps, Real)
    if not fits or x.dtype != torch.float32 or norm_weight.dtype not in WIDE_DTYPES:
        return x, norm_weight
    return x * (x.square().mean(-1, keepdim=True) + norm_eps).rsqrt() * norm_weight, None
