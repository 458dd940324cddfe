"""Reads a module's tensors anew for each call. What a call cannot take is a ValueError."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import Recipe

_BLOCK_ROWS = 128


def require_input(x: Tensor) -> None:
    if type(x) is not Tensor:
        raise ValueError("its input is no plain tensor")
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        raise ValueError("a torch.func transform or forward-mode differentiation is active")
    dtype = x.dtype
    if dtype is not torch.bfloat16 and dtype is not torch.float16:
        raise ValueError(f"its weights are {dtype}, and tilepipe takes BF16, FP16 or FP8")
    device = "cuda" if x.is_cuda else "cpu"
    if x.is_meta:
        raise ValueError("its weights are on the meta device, as offloaded ones are")
    if device == "cpu" and not x.is_cpu:
        raise ValueError(f"its weights are on {x.device}, and tilepipe runs on CUDA and the CPU")
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is not dtype:
        raise ValueError("autocast is on, with another type than that of its weights")


def read_tensor(module: nn.Module, name: str, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The parameter, which must lie beside `x` and have `dtype`, if there is one."""
    tensor = module._parameters.get(name)
    if tensor is None:
        raise ValueError(f"its {name} is parametrised, pruned or missing")
    # torch.func.functional_call puts plain tensors in the parameters' place.
    if type(tensor) is not nn.Parameter and type(tensor) is not Tensor:
        raise ValueError(f"its {name} is a {type(tensor).__name__}, and no plain tensor")
    if dtype is not None and tensor.dtype is not dtype:
        raise ValueError(f"its {name} is {tensor.dtype}, where {dtype} is needed")
    if tensor.device != x.device:
        raise ValueError(f"its {name} is on {tensor.device}, and the rest on {x.device}")
    return tensor


def read_bias(layer: nn.Module, x: Tensor) -> Tensor | None:
    if layer._parameters.get("bias", x) is None:
        return None
    return read_tensor(layer, "bias", x, x.dtype)


def read_fp8(module: nn.Module, name: str, x: Tensor, *, merged: bool) -> QuantizedTensor:
    """An FP8Linear's or FP8Experts' weight. A `merged` one has the gate's rows, then up's."""
    if module.activation_scheme != "dynamic":
        raise ValueError("it clips its activations to static FP8 scales")
    data = read_tensor(module, name, x, torch.float8_e4m3fn)
    scales = read_tensor(module, f"{name}_scale_inv", x, None)
    if torch.is_grad_enabled():
        data, scales = data.detach(), scales.detach()  # transformers leaves them frozen too.
    rows = data.shape[-2]
    block = module.block_size
    size = None if block is None else (block[0], block[1])  # type: ignore[index]
    recipe: Recipe
    if size == (_BLOCK_ROWS, _BLOCK_ROWS):
        if merged and rows % (2 * _BLOCK_ROWS) != 0:
            raise ValueError("a block of its FP8 scales spans the gate and the up projection")
        recipe, scales = "fp8_block", scales.float()
    elif size == (1, 32) and scales.element_size() == 1:
        recipe, scales = "mxfp8", scales.view(torch.uint8)
    elif size is None and data.dim() == 3 and merged:
        # The gate and the up projection each have a scale of their own.
        if scales.shape[1:] != (2, 1):
            raise ValueError("its gate and up projections do not have one FP8 scale each")
        recipe, scales = "fp8_row", scales.float().repeat_interleave(rows // 2, dim=1)
    elif size is None:
        recipe, scales = "fp8_tensor", scales.float().reshape(*data.shape[:-2], 1, 1)
    else:
        raise ValueError(f"its FP8 scales have blocks of {size}")
    # The constructor would wait for the GPU to read the scales.
    return QuantizedTensor._unchecked(data, scales, recipe)


def make_trial_input(weight: object, width_dimension: int) -> Tensor:
    """An input for the block whose first weight this is. A GPU's routes need a token to refuse."""
    if not isinstance(weight, Tensor):
        raise ValueError("its weights are no parameters, as pruned or flattened ones are")
    dtype = torch.bfloat16 if weight.element_size() == 1 else weight.dtype
    shape = (int(weight.is_cuda), weight.shape[width_dimension])
    return torch.zeros(shape, dtype=dtype, device=weight.device)
