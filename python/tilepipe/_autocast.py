"""Casts a call's operands as autocast would cast those of nn.Linear.

This happens before the operator, so a compiler sees the casts and autograd undoes them.
"""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilepipe._recipes import WIDE_DTYPES

is_any_enabled = torch._C._is_any_autocast_enabled


def target_dtype(x: object, out: object = None) -> torch.dtype | None:
    """What the operands become, or None where autocast is off for the device of `x`."""
    if not isinstance(x, Tensor):
        return None
    device_type = x.device.type
    if device_type not in ("cuda", "cpu") or not torch.is_autocast_enabled(device_type):
        return None
    if isinstance(out, Tensor) and out.dtype in (torch.bfloat16, torch.float16):
        return out.dtype
    return torch.get_autocast_dtype(device_type)


def needs_cast(operand: object, dtype: torch.dtype) -> bool:
    return isinstance(operand, Tensor) and operand.dtype != dtype and operand.dtype in WIDE_DTYPES


def cast(dtype: torch.dtype, *operands: Any) -> list[Any]:
    """All but BF16, FP16 and FP32 tensors pass unchanged, for the call to take or refuse."""
    return [each.to(dtype) if needs_cast(each, dtype) else each for each in operands]


def normalize_first(x: Tensor, norm_weight: Any, norm_eps: float) -> tuple[Tensor, Any]:
    """Applies the norm to an FP32 `x` before the cast, which could overflow FP16 otherwise."""
    fits = isinstance(norm_weight, Tensor) and norm_weight.shape == x.shape[-1:]
    fits = fits and norm_weight.device == x.device and isinstance(norm_eps, Real)
    if not fits or x.dtype != torch.float32 or norm_weight.dtype not in WIDE_DTYPES:
        return x, norm_weight
    return x * (x.square().mean(-1, keepdim=True) + norm_eps).rsqrt() * norm_weight, None


def adds_later(residual: Any, x: Tensor, down: Any, dtype: torch.dtype) -> bool:
    """Whether `residual` is added to the result instead, so that an FP32 stream stays FP32."""
    outputs = getattr(down, "shape", ())[:1]
    return (
        needs_cast(residual, dtype)
        and residual.shape == (*x.shape[:-1], *outputs)
        and residual.device == x.device
    )
