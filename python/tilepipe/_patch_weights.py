"""Reads a module's tensors anew for each call. What a call cannot take is a ValueError."""

from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from tilepipe._packings import GPTQMODEL_LAYERS, packing_of
from tilepipe._patch_packed import LOAN, read_borrowed, read_borrowed_bias
from tilepipe._patch_proof import AGAIN
from tilepipe._patch_wrappers import OFFLOADED
from tilepipe._quantized_tensor import QuantizedTensor
from tilepipe._recipes import Recipe
from tilepipe._torch_private import is_transformed

# How a class holds its weights: [out, in], [in, out], as transformers' fine-grained FP8, or as
# FP8 with a row of scales.
Storage = Literal["plain", "transposed", "fp8", "fp8_row"]

LINEAR_LAYERS: dict[str, Storage] = {
    "torch.nn.modules.linear.Linear": "plain",
    "transformers.integrations.compressed_tensors.CompressedTensorsFP8Linear": "fp8_row",
    "transformers.integrations.finegrained_fp8.FP8Linear": "fp8",
    "transformers.pytorch_utils.Conv1D": "transposed",
    **dict.fromkeys(GPTQMODEL_LAYERS, "plain"),
}
OWN_FP8 = "_tilepipe_fp8"
BLOCK_ROWS = 128
_FP8 = torch.float8_e4m3fn
_USE_FP8 = "load a 16-bit checkpoint, or one with FP8 scales by tensor, row or 128 x 128 block"


class Place(NamedTuple):
    """Where a block keeps a weight. A merged one is cut in two, for the gate and for up."""

    owner: nn.Module
    name: str
    storage: Storage
    is_merged: bool = False


def require_input(x: Tensor) -> None:
    if type(x) is not Tensor:
        raise ValueError(f"its input is a {type(x).__name__}; pass a plain tensor")
    if is_transformed():
        raise ValueError("torch.func or forward-mode differentiation is active; call it outside")
    dtype = x.dtype
    if dtype is not torch.bfloat16 and dtype is not torch.float16:
        raise ValueError(
            f"it runs in {dtype}, and tilepipe takes BF16, FP16 or FP8; use dtype=torch.bfloat16"
        )
    device = "cuda" if x.is_cuda else "cpu"
    if x.is_meta:
        raise ValueError(f"its weights are on the meta device, so not loaded or {OFFLOADED}")
    if device == "cpu" and not x.is_cpu:
        raise ValueError(f"it runs on {x.device}; move it to a CUDA device or the CPU")
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) is not dtype:
        raise ValueError(f"autocast is on with another type than its own; autocast to {dtype}")


def read_tensor(module: nn.Module, name: str, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """The parameter, which must lie beside `x` and have `dtype`, if there is one."""
    tensor = module._parameters.get(name)
    if tensor is None:
        _refuse_missing(module, name)
    # torch.func.functional_call puts plain tensors in the parameters' place.
    if type(tensor) is not nn.Parameter and type(tensor) is not Tensor:
        raise ValueError(
            f"its {name} is a {type(tensor).__name__}; load it as a plain tensor, neither "
            "tensor-parallel nor quantised by another library"
        )
    if dtype is not None and tensor.dtype is not dtype:
        raise ValueError(f"its {name} is {tensor.dtype}, where {dtype} is needed; cast it")
    if tensor.device != x.device:
        raise ValueError(
            f"its {name} is on {tensor.device} and the rest on {x.device}; put them on one device"
        )
    return tensor


def _refuse_missing(module: nn.Module, name: str) -> NoReturn:
    if packing_of(module) is not None:
        raise ValueError(f"its packed {name} is back with its own library; {AGAIN}")
    raise ValueError(f"its {name} is parametrised, pruned or flattened; make it a plain parameter")


def read_bias(layer: nn.Module, x: Tensor) -> Tensor | None:
    if LOAN in layer.__dict__:
        return read_borrowed_bias(layer, x)
    if layer._parameters.get("bias", x) is None:
        return None
    return read_tensor(layer, "bias", x, x.dtype)


def has_own_fp8(module: nn.Module, name: str) -> bool:
    """Whether `patch` has quantised this weight."""
    return name in module.__dict__.get(OWN_FP8, ())


def read_weight(
    module: nn.Module, name: str, storage: Storage, x: Tensor, is_merged: bool = False
) -> Any:
    """As [..., out, in]."""
    if module._parameters.get(name) is None:
        if has_own_fp8(module, name):
            return module.__dict__[OWN_FP8][name].read(module, x)
        if LOAN in module.__dict__:
            return read_borrowed(module)
    weight = read_tensor(module, name, x, None)
    dtype = weight.dtype
    if dtype is x.dtype and storage != "fp8_row":
        return weight.mT if storage == "transposed" else weight
    if dtype is not _FP8 or storage == "transposed":
        remedy = _USE_FP8 if weight.element_size() == 1 else "cast it"
        raise ValueError(f"its {name} is {dtype}, beside {x.dtype}; {remedy}")
    scales = read_tensor(
        module, f"{name}_scale_inv" if storage == "fp8" else f"{name}_scale", x, None
    )
    if torch.is_grad_enabled():
        weight, scales = weight.detach(), scales.detach()  # transformers leaves them frozen too.
    if storage == "fp8_row":
        return QuantizedTensor._unchecked(weight, scales.float().reshape(-1, 1), "fp8_row")
    block = module.block_size if storage == "fp8" else _block_of_scheme(module, weight)
    return _with_scales(weight, scales, block, is_merged)


def _block_of_scheme(layer: Any, weight: Tensor) -> Any:
    """The rows and columns that share a scale in a layer of compressed-tensors."""
    scheme = getattr(getattr(layer, "quantization_scheme", None), "weights", None)
    if scheme is None or not scheme.symmetric or "weight_global_scale" in layer._parameters:
        raise ValueError(f"its weight is FP8 in a form that tilepipe does not know; {_USE_FP8}")
    if scheme.strategy == "tensor":
        return None
    if scheme.strategy == "block":
        return scheme.block_structure
    return 1, weight.size(-1) if scheme.strategy == "channel" else scheme.group_size


def _with_scales(data: Tensor, scales: Tensor, block: Any, is_merged: bool) -> QuantizedTensor:
    rows = data.shape[-2]
    size = None if block is None else (block[0], block[1])
    recipe: Recipe
    if size == (1, 32) and scales.element_size() == 1:
        recipe, scales = "mxfp8", scales.view(torch.uint8)
    elif not scales.is_floating_point():
        raise ValueError(f"its FP8 scales are {scales.dtype}; {_USE_FP8}")
    elif size == (BLOCK_ROWS, BLOCK_ROWS):
        if is_merged and rows % (2 * BLOCK_ROWS) != 0:
            raise ValueError(
                "a block of its FP8 scales spans the gate and the up projection; use scales by row"
            )
        recipe, scales = "fp8_block", scales.float()
    elif size == (1, data.size(-1)):
        recipe, scales = "fp8_row", scales.float()
    elif size is None and data.dim() == 3 and is_merged:
        # The gate and the up projection each have a scale of their own.
        if scales.shape[1:] != (2, 1):
            raise ValueError(f"its gate and up do not have one FP8 scale each; {_USE_FP8}")
        recipe, scales = "fp8_row", scales.float().repeat_interleave(rows // 2, dim=1)
    elif size is None:
        recipe, scales = "fp8_tensor", scales.float().reshape(*data.shape[:-2], 1, 1)
    else:
        raise ValueError(f"its FP8 scales have blocks of {size}; {_USE_FP8}")
    # The constructor would wait for the GPU to read the scales.
    return QuantizedTensor._unchecked(data, scales, recipe)


def make_trial_input(places: list[Place]) -> Tensor:
    """An input for the block with these weights. A GPU's routes need a token to refuse."""
    owner, name, storage, _ = places[0]
    weight: Any = read_borrowed(owner) if LOAN in vars(owner) else owner._parameters.get(name)
    if weight is None:
        _refuse_missing(owner, name)
    like = weight.scales if isinstance(weight, QuantizedTensor) else weight
    dtype = like.dtype
    if like.element_size() == 1:
        others = (each for place in places for each in place.owner.parameters(recurse=False))
        is_half = any(each.dtype is torch.float16 for each in others)
        dtype = torch.float16 if is_half else torch.bfloat16
    shape = (int(like.is_cuda), weight.shape[-2 if storage == "transposed" else -1])
    return torch.zeros(shape, dtype=dtype, device=weight.device)
