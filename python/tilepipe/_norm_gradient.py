"""RMSNorm again, and its gradients, for mlp's backward pass."""

from torch import Tensor

from tilepipe._torch_private import fused_rms_norm, fused_rms_norm_backward


class RecomputedNorm:
    """Of x as [tokens, hidden]. PyTorch has fused kernels only for GPUs, from version 2.9."""

    def __init__(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._x, self._weight, self._eps = x, weight.contiguous(), eps
        self._is_fused = fused_rms_norm_backward is not None and x.is_cuda and x.numel() > 0

    def result(self) -> Tensor:
        x, weight = self._x, self._weight
        if self._is_fused:
            both: tuple[Tensor, Tensor] = fused_rms_norm(x, weight.shape, weight, self._eps)
            result, self._scale = both
            return result
        wide = x.float()
        self._scale = (wide.square().mean(1, keepdim=True) + self._eps).rsqrt()
        return wide.mul_(self._scale).mul_(weight).to(x.dtype)

    def gradients(self, result_gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Those of x and of the weight. `result` comes first."""
        x, weight, scale = self._x, self._weight, self._scale
        if self._is_fused:
            both: tuple[Tensor, Tensor] = fused_rms_norm_backward(
                result_gradient, x, weight.shape, scale, weight, [True, True]
            )
            return both
        unit = x * scale
        weight_gradient = (unit * result_gradient).sum(0)
        unit_gradient = result_gradient.float().mul_(weight)
        along_x = (unit_gradient * unit).mean(1, keepdim=True)
        x_gradient = unit_gradient.addcmul_(unit, along_x, value=-1).mul_(scale)
        return x_gradient.to(x.dtype), weight_gradient.to(x.dtype)
