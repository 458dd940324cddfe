"""Blocks with quantised weights, and an FP64 reference that quantises activations as they do."""

import math

import torch
import torch.nn.functional as F

import tilepipe
from blocks import (
    ACTIVATIONS,
    ERROR_LIMITS,
    call_guarded,
    clamped_product,
    random_chain,
    random_mlp,
    weights_of,
)
from experts import describe_errors, moe_guarded, random_moe
from four_bit_weights import KINDS, four_bit_values, random_four_bit
from guards import placed
from tilepipe import QuantizedTensor, _testing

# Rows and columns that share a scale. No size reaches 2^31.
BLOCKS = {
    "fp8_tensor": (2**31, 2**31),
    "fp8_row": (1, 2**31),
    "fp8_block": (128, 128),
    "mxfp8": (1, 32),
}
RECIPES = list(BLOCKS)
# One recipe for each way of multiplying.
PRECISIONS = ["fp8_block", "mxfp8"]
FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
WEIGHT_NAMES = ("up", "gate", "down", "gate_up")
# What rounding one layer's input to E4M3 adds to the relative error, with room to spare.
ROUNDING_ERROR = 0.04
# A sum that is off by 1e-3 rounds the other way once in a hundred times, which costs this much.
OTHER_ROUNDING_ERROR = 0.015


def scale_shape(recipe, shape):
    blocks = zip(shape[-2:], BLOCKS[recipe], strict=True)
    return *shape[:-2], *(1 if block == 2**31 else -(-size // block) for size, block in blocks)


def in_padded_rows(tensor, step):
    """A copy whose rows are a multiple of `step` apart, with NaN between them."""
    columns = tensor.shape[-1]
    poison = 0xFF if tensor.dtype == torch.uint8 else math.nan
    return F.pad(tensor, (0, step - columns % step), value=poison)[..., :columns]


def from_values(values, scales, recipe, format="e4m3"):
    """`values` are the bytes' numbers. One number may stand for all scales, or all scale bytes."""
    codes = values.to(FORMATS[format]).view(torch.uint8)
    dtype = torch.uint8 if recipe == "mxfp8" else torch.float32
    scales = torch.as_tensor(scales, device=values.device).to(dtype)
    scales = scales.expand(scale_shape(recipe, values.shape))
    data = in_padded_rows(codes, 16).view(FORMATS[format])
    return QuantizedTensor(data, in_padded_rows(scales, 4), recipe)


def random_quantized(shape, device, recipe, format="e4m3"):
    """Each block has a scale of its own, so that a wrong one shows. It keeps a token's size."""
    if recipe in KINDS:
        return random_four_bit(shape, device, recipe)
    exponents = torch.rand(scale_shape(recipe, shape), device=device) * 3 - 2
    exponents -= math.log2(64 * max(shape[-1], 1) ** 0.5)
    scales = exponents.round() + 127 if recipe == "mxfp8" else exponents.exp2()
    values = (64 * torch.randn(shape, device=device)).clamp(-448, 448)
    return from_values(values, scales, recipe, format)


def quantized(block, recipe, format="e4m3", names=WEIGHT_NAMES):
    """The block with new weights of the same shapes."""

    def like(weight):
        return random_quantized(weight.shape, weight.device, recipe, format)

    if "weights" in block:
        return block | {"weights": [like(weight) for weight in block["weights"]]}
    return block | {name: like(block[name]) for name in names if name in block}


def fp8_mlp(device, recipe, *sizes, format="e4m3", **keywords):
    return quantized(random_mlp(device, *sizes, **keywords), recipe, format)


def fp8_chain(device, recipe, *sizes, format="e4m3", **keywords):
    return quantized(random_chain(device, *sizes, **keywords), recipe, format)


def fp8_moe(device, recipe, *sizes, format="e4m3", **keywords):
    return quantized(random_moe(device, *sizes, **keywords), recipe, format)


def with_layout(weight, data="dense", scales="dense"):
    """The same weight in layouts of guards.py. Experts follow one another, row after row."""

    def moved(tensor, layout):
        if tensor.dtype == torch.float32:  # guards.py places at most two bytes to an element.
            return tensor.mT.contiguous().mT if layout == "transposed" else tensor.contiguous()
        rows = placed(tensor.view(torch.uint8).flatten(0, -2), layout)
        return rows.unflatten(0, tensor.shape[:-1]).view(tensor.dtype)

    return QuantizedTensor(moved(weight.data, data), moved(weight.scales, scales), weight.recipe)


def exact_values(weight):
    if torch.is_tensor(weight):
        return weight.double()
    if weight.recipe not in BLOCKS:
        return four_bit_values(weight)
    scales = weight.scales.double()
    if weight.recipe == "mxfp8":
        powers = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]
        scales = scales.new_tensor(powers)[weight.scales.long()]
    rows, columns = (
        torch.arange(size, device=weight.device) // block
        for size, block in zip(weight.shape[-2:], BLOCKS[weight.recipe], strict=True)
    )
    return weight.data.float().double() * scales[..., rows, :][..., columns]


def rounded_to_fp8(values):
    """Each 128 values of a token get a scale. FP32 makes ties fall as they do in a kernel."""
    columns = values.shape[1]
    groups = F.pad(values.float(), (0, -columns % 128)).unflatten(1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    codes = (groups * scales.reciprocal()).clamp(-448, 448).to(FORMATS["e4m3"])
    return (codes.float().double() * scales).flatten(1)[:, :columns]


class Reference:
    """A block's FP64 result, and how far from it a right answer may lie.

    With `rounds`, activations are rounded to FP8 ahead of each weight that has FP32 scales.
    """

    def __init__(self, block, rounds=True):
        self._block, self._rounds = block, rounds
        self._activate = ACTIVATIONS[block["activation"]]
        self._depth = len(block["weights"]) if "weights" in block else 2
        # The most that one hidden value changes an output by, if it is rounded the other way.
        self._one_step = self._one_step_in_norm = 0.0
        self._rounded_layers = set()
        self.values = self._moe() if "gate_up" in block else self._dense()

    def assert_matches(self, result, limit=None):
        limit = limit or self._limit(result.dtype)
        assert result.shape == self.values.shape
        error = (result.double() - self.values).abs()
        typical = self.values.square().mean().sqrt()
        allowed = limit * (self.values.abs() + 6 * typical) + self._one_step
        size = self.values.norm()
        is_near = error.norm() <= limit * size + self._one_step_in_norm
        assert is_near & (error <= allowed).all(), (
            f"the relative error is {error.norm() / size:.2e} for a limit of {limit:.1e}, and "
            f"{(~(error <= allowed)).sum()} values are out of bounds; "
            f"{describe_errors(result, self.values)[0]}"
        )

    def _limit(self, dtype):
        hidden_roundings = len(self._rounded_layers - {0})
        if hidden_roundings == 0:
            return ERROR_LIMITS[dtype] * max(1, self._depth / 3)
        # Over more layers, each value that is rounded the other way makes many more.
        return OTHER_ROUNDING_ERROR if self._depth == 2 else ROUNDING_ERROR * self._depth**0.5

    def _takes_fp8(self, weight):
        return self._rounds and getattr(weight, "recipe", "").startswith("fp8")

    def _linear(self, layer, values, weight, bias=None):
        matrix = exact_values(weight)
        if self._takes_fp8(weight) and values.numel() and matrix.numel():
            values = rounded_to_fp8(values)
            self._rounded_layers.add(layer)
            if layer > 0:
                step = values.abs().max().item() / 14
                self._one_step = max(self._one_step, step * matrix.abs().max().item())
                in_norm = step * matrix.norm(dim=0).max().item()
                self._one_step_in_norm = max(self._one_step_in_norm, in_norm)
        return values @ matrix.T + (0 if bias is None else bias.double())

    def _passed_on(self, values, weight):
        return values if self._takes_fp8(weight) else values.to(self._block["x"].dtype).double()

    def _dense(self):
        block, values = self._block, self._block["x"].double()
        if "weights" in block:
            *inner, last = block["weights"]
            for layer, weight in enumerate(inner):
                values = self._activate(self._linear(layer, values, weight))
                values = self._passed_on(values, weight)
            return self._linear(len(inner), values, last)
        if "norm_weight" in block:
            values = values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
            values = values * block["norm_weight"].double()
        up = self._linear(0, values, block["up"], block.get("up_bias"))
        if "gate" in block:
            up = clamped_product(
                block, self._linear(0, values, block["gate"], block.get("gate_bias")), up
            )
        hidden = self._passed_on(up if "gate" in block else self._activate(up), block["up"])
        result = self._linear(1, hidden, block["down"], block.get("down_bias"))
        return result + block["residual"].double() if "residual" in block else result

    def _expert(self, expert, x):
        block = self._block

        def linear(layer, values, name):
            bias = block[f"{name}_bias"][expert] if f"{name}_bias" in block else None
            return self._linear(layer, values, block[name][expert], bias)

        first = linear(0, x, "gate_up")
        if not block.get("gated", True):
            return linear(1, self._activate(first), "down")
        gate, up = (
            (first[:, ::2], first[:, 1::2]) if block.get("interleaved") else first.chunk(2, 1)
        )
        return linear(1, clamped_product(block, gate, up), "down")

    def _moe(self):
        x, ids = self._block["x"].double(), self._block["expert_ids"]
        count, outputs, _ = self._block["down"].shape
        result = x.new_zeros(len(x), outputs)
        for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
            tokens, choices = (ids == expert).nonzero().T
            weights = self._block["expert_weights"][tokens, choices, None].double()
            result.index_add_(0, tokens, self._expert(expert, x[tokens]) * weights)
        return result


def run_guarded(block, **keywords):
    return (moe_guarded if "gate_up" in block else call_guarded)(block, **keywords)


def plan_taken(block, plan=None, options=None, **_overrides):
    return plan or _testing.route(**block, options=options).plan


def reference_of(block, **keywords):
    """That of the kernel which takes the call: those for few tokens round no activations."""
    if plan := plan_taken(block, **keywords):
        return Reference(block, rounds=not plan.get("decode"))
    route = _testing.route(**block, options=keywords.get("options"))
    return Reference(block, rounds=route.backend != "gemv")


def assert_fp8_right(block, *, rounds=True, **keywords):
    expected = reference_of(block, **keywords) if rounds else Reference(block, rounds=False)
    result = run_guarded(block, **keywords)
    try:
        expected.assert_matches(result)
    except AssertionError as error:
        plan = plan_taken(block, **keywords)
        weights = [block["gate_up"], block["down"]] if "gate_up" in block else weights_of(block)
        shapes = [list(each.shape) for each in (block["x"], *weights)]
        raise AssertionError(f"{error}; the shapes are {shapes} and the plan is {plan}") from None
    return result


def run_public(block, **keywords):
    operation = "moe" if "gate_up" in block else "chain" if "weights" in block else "mlp"
    return getattr(tilepipe, operation)(**block, **keywords)
