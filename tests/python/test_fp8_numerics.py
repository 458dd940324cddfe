"""Cases of quantised weights with a known answer: exact sums, long ones, and extreme scales."""

import math

import pytest
import torch

import tilepipe
from backends import each_kernel, sized
from blocks import DTYPES, assert_same_bits, call_guarded, random_values
from fp8_blocks import (
    FORMATS,
    PRECISIONS,
    RECIPES,
    Reference,
    assert_fp8_right,
    fp8_mlp,
    from_values,
    scale_shape,
)
from plans import swapped_plan, uniform_plan


def product_of(x, *weights):
    return {"x": x, "weights": list(weights), "activation": "identity"}


def with_scale(values, scale, recipe, format="e4m3"):
    """`scale` holds powers of two."""
    exponents = torch.as_tensor(scale, dtype=torch.float64).log2().round()
    return from_values(values, exponents + 127 if recipe == "mxfp8" else scale, recipe, format)


def assert_exact(block, options):
    result = call_guarded(block, options=options)
    expected = Reference(block, rounds=False).values.to(result.dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_small_integers_are_exact(tiled_device, recipe, format, dtype, layers, options):
    """Each 128 values of a token peak at 7 times a power of two, so FP8 holds them all."""
    tokens, width, outputs = sized(tiled_device, cpu=(9, 256, 136), gpu=(140, 640, 392))
    tokens = 9 if options.kernel == "decode" else tokens
    x = torch.randint(-7, 8, (tokens, width)) * 2.0 ** torch.randint(-2, 2, (tokens, 1))
    integers = torch.randint(-2, 3, (outputs, width), device=tiled_device).float()
    scales = 2.0 ** torch.randint(-2, 3, scale_shape(recipe, integers.shape))
    shuffle = torch.eye(width, device=tiled_device)[torch.randperm(width)]
    weights = [with_scale(shuffle, 0.5, recipe), with_scale(integers, scales, recipe, format)]
    assert_exact(product_of(x.to(tiled_device, dtype), *weights[-layers:]), options=options)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_every_code_keeps_its_number(tiled_device, recipe, format, dtype, options):
    """Row i holds code i once, so a NaN or an infinity reaches just its own column."""
    numbers = torch.arange(256, dtype=torch.uint8).view(FORMATS[format]).float()
    weight = with_scale(numbers.diag().to(tiled_device), 1.0, recipe, format)
    assert_exact(
        product_of(torch.full((3, 256), 0.875, dtype=dtype, device=tiled_device), weight),
        options=options,
    )


@pytest.mark.parametrize("depth", [28672, 32768])
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "mxfp8"])
def test_a_long_positive_sum_is_as_accurate_as_a_short_one(tiled_device, recipe, depth):
    """A tensor core's own FP8 sums keep about 14 bits, and always round down."""
    plan = swapped_plan(16, 1) if recipe == "mxfp8" else uniform_plan(1, tile_width=128)

    def mean_error(inputs):
        x = (0.5 + torch.rand(16, inputs, device=tiled_device) / 2).half()
        values = 0.25 + torch.rand(sized(tiled_device, cpu=16, gpu=256), inputs, device=x.device)
        block = product_of(x, with_scale(values, 1.0, recipe))
        return (call_guarded(block, plan=plan).double() / Reference(block).values - 1).mean().abs()

    assert mean_error(depth) <= mean_error(128) + 1e-4


@pytest.mark.parametrize(
    ("dtype", "scale_byte", "number", "x"),
    [
        (torch.bfloat16, 0, 256, 2.0**100),
        (torch.bfloat16, 254, 2.0**-9, 2.0**-110),
        (torch.bfloat16, 254, 0, 1),
        (torch.bfloat16, 255, 1, 1),
        (torch.bfloat16, 255, 0, 0),
        (torch.float16, 0, 256, 1),
        (torch.float16, 254, 0, 1),
        (torch.float16, 255, 1, 1),
        # These two weights lie outside FP16's range, but their products do not.
        (torch.float16, 127 + 14, 448, 2.0**-14),
        (torch.float16, 127 - 28, 1.125, 2.0**15),
    ],
    ids=str,
)
@each_kernel
def test_an_extreme_scale_byte(tiled_device, dtype, scale_byte, number, x, options):
    values, scales = torch.zeros(130, 160, device=tiled_device), torch.full((130, 5), 127)
    for row, group in ((3, 1), (129, 4)):
        values[row, 32 * group : 32 * group + 32] = number
        scales[row, group] = scale_byte
    inputs = torch.full((2, 160), x, dtype=dtype, device=tiled_device)
    assert_exact(product_of(inputs, from_values(values, scales, "mxfp8")), options=options)


@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_zero_tokens_and_zero_blocks_give_exact_zeros(tiled_device, recipe, options):
    x, up, down = (random_values(rows, 256, device=tiled_device) for rows in (5, 256, 256))
    x[2], x[3, :128], up[:128, 128:], down[128:] = 0, 0, 0, 0
    weights = {"up": tilepipe.quantize(up, recipe), "down": tilepipe.quantize(down, recipe)}
    result = assert_fp8_right({"x": x, "activation": "relu"} | weights, options=options)
    assert (result[2] == 0).all()
    assert (result[:, 128:] == 0).all()


@pytest.mark.parametrize("size", [2.0**-100, 1000, 2.0**100], ids=["tiny", "1000", "huge"])
@each_kernel
def test_activations_of_any_size_keep_their_precision(tiled_device, size, options):
    block = fp8_mlp(tiled_device, "fp8_block", 9, 256, 256, activation="relu", extras=())
    assert_fp8_right(block | {"x": block["x"] * size}, options=options)


@pytest.mark.parametrize(
    ("recipe", "gate_scale", "up_scale"), [("fp8_block", 0.3, 0.3), ("fp8_tensor", 0.01, 0.04)]
)
@each_kernel
def test_scales_are_used_as_given(tiled_device, recipe, gate_scale, up_scale, options):
    block = fp8_mlp(tiled_device, recipe, 9, 256, 256, dtype=torch.float16)
    for name, scale in (("gate", gate_scale), ("up", up_scale)):
        block[name] = from_values(torch.randn(256, 256, device=tiled_device), scale, recipe)
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize("poison", [math.nan, math.inf], ids=str)
@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_a_bad_token_spoils_only_itself(tiled_device, recipe, poison, options):
    block = fp8_mlp(tiled_device, recipe, 20, 256, 256)
    clean = call_guarded(block, options=options)
    block["x"][5, 130] = poison
    result = call_guarded(block, options=options)
    assert result[5].isnan().all()
    assert_same_bits(result[:5], clean[:5])
    assert_same_bits(result[6:], clean[6:])


@pytest.mark.parametrize("name", ["gate", "up"])
@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_a_nan_byte_in_the_first_layer_is_not_lost(tiled_device, recipe, name, options):
    block = fp8_mlp(tiled_device, recipe, 4, 128, 256)
    block[name].data.view(torch.uint8)[200, 7] = 0x7F
    assert call_guarded(block, options=options).isnan().all()


@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_a_call_sees_weights_and_scales_that_were_changed_in_place(tiled_device, recipe, options):
    block, other = (fp8_mlp(tiled_device, recipe, 9, 256, 256) for _ in range(2))
    tilepipe.mlp(**block, options=options)
    for name in ("gate", "up", "down"):
        block[name].data.copy_(other[name].data)
        block[name].scales.copy_(other[name].scales)
    assert_same_bits(
        tilepipe.mlp(**block, options=options),
        tilepipe.mlp(**other | {"x": block["x"]}, options=options),
    )
