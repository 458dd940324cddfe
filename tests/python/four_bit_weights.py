"""Random 4-bit weights, and their values in FP64 from the formats' definitions."""

import math

import torch
import torch.nn.functional as F

from tilepipe import QuantizedTensor

E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6.0)]
E8M0 = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]
# Each kind's recipe, its group size, and the dtype of its scales if it has a choice.
KINDS = {
    "int4": ("int4", 128, torch.bfloat16),
    "int4-64-zeros": ("int4", 64, torch.float16),
    "int4-32": ("int4", 32, torch.float32),
    "int4-row-zeros": ("int4", 2**31, torch.bfloat16),
    "mxfp4": ("mxfp4", 32, None),
    "nvfp4": ("nvfp4", 16, None),
    "nvfp4-rows": ("nvfp4", 16, None),
}


def packed(codes):
    """In rows of a multiple of 16 bytes, with other codes between them."""
    data = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return F.pad(data, (0, 16 - data.size(-1) % 16), value=0x77)[..., : data.size(-1)]


def codes_of(weight):
    return torch.stack([weight.data & 15, weight.data >> 4], -1).flatten(-2).long()


def random_four_bit(shape, device, kind):
    """Each group has a scale of its own, so that a wrong one shows. It keeps a token's size."""
    recipe, group_size, dtype = KINDS[kind]
    grid = (*shape[:-1], 1 if "row-" in kind else -(-shape[-1] // group_size))
    data = packed(torch.randint(16, shape, device=device))
    exponents = torch.rand(grid, device=device) * 3 - 2
    size = 1 / ((5 if recipe == "int4" else 3) * max(shape[-1], 1) ** 0.5)
    if recipe == "mxfp4":
        scales = (exponents + math.log2(size)).round() + 127
        return QuantizedTensor(data, scales.to(torch.uint8), recipe)
    if recipe == "nvfp4":
        rows = shape[-2] if "rows" in kind else 1
        factors = (torch.rand(*shape[:-2], rows, 1, device=device) + 0.5) * size / 64
        scales = (64 * exponents.exp2()).to(torch.float8_e4m3fn)
        return QuantizedTensor(data, scales, recipe, global_scale=factors)
    zeros = torch.randint(4, 12, grid, device=device).to(torch.uint8) if "zeros" in kind else None
    return QuantizedTensor(data, (size * exponents.exp2()).to(dtype), recipe, zero_points=zeros)


def four_bit_values(weight):
    groups = torch.arange(weight.shape[-1], device=weight.device) // max(weight.group_size, 1)
    codes, table = codes_of(weight), weight.data.new_empty(0, dtype=torch.float64).new_tensor
    if weight.recipe == "mxfp4":
        return table(E2M1)[codes] * table(E8M0)[weight.scales.long()][..., groups]
    scales = weight.scales.float().double()[..., groups]
    if weight.recipe == "nvfp4":
        return table(E2M1)[codes] * (scales * weight.global_scale).float()
    return (codes - (8 if weight.zero_points is None else weight.zero_points[..., groups])) * scales
