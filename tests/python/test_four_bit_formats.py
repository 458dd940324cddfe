"""What 4-bit codes stand for, how `quantize` chooses them, and the tensor that holds them."""

import io
import math
import pickle

import pytest
import torch

import tilepipe
from four_bit_weights import E2M1, KINDS, codes_of, four_bit_values, packed, random_four_bit
from tilepipe import QuantizedTensor

SETTINGS = {
    "int4": {},
    "int4-64": {"group_size": 64},
    "int4-32-zeros": {"group_size": 32, "zero_points": True},
    "int4-row": {"group_size": -1},
    "int4-row-zeros": {"group_size": -1, "zero_points": True},
    "mxfp4": {},
    "nvfp4": {},
}
each_setting = pytest.mark.parametrize("setting", SETTINGS)
each_kind = pytest.mark.parametrize("kind", KINDS)


def quantize(weight, setting):
    return tilepipe.quantize(weight, setting.split("-")[0], **SETTINGS[setting])


def assert_same_values(result, expected):
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True)


def all_codes(rows, device):
    """Each code, in both halves of a byte."""
    codes = torch.arange(16, device=device)
    return packed(torch.cat([codes, codes.flip(0)]).expand(rows, -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_int4_code_scale_and_zero_point_is_exact(device, dtype):
    scales = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    scales = scales[scales.isfinite(), None]
    data = all_codes(len(scales), device)
    for zero_point in (None, *range(17)):
        zeros = zero_point and torch.full_like(scales, zero_point, dtype=torch.uint8)
        zeros = torch.zeros_like(scales, dtype=torch.uint8) if zero_point == 0 else zeros
        weight = QuantizedTensor(data, scales, "int4", zero_points=zeros)
        assert_same_values(weight.dequantize(), four_bit_values(weight))


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_e2m1_code_and_scale_is_exact(device, recipe, dtype):
    scales = torch.arange(256, device=device).to(torch.uint8)[:, None]
    if recipe == "mxfp4":
        weight = QuantizedTensor(all_codes(256, device), scales, recipe)
    else:
        factor = torch.tensor(0.3, device=device)
        weight = QuantizedTensor(
            all_codes(256, device), scales.expand(-1, 2), recipe, global_scale=factor
        )
    assert_same_values(weight.dequantize(dtype), four_bit_values(weight).float())


@each_setting
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_value_gets_the_nearest_code(device, setting, dtype):
    sizes = torch.rand(3, 21, 1, device=device) * 4 + torch.rand(3, 1, 202, device=device)
    source = (torch.randn(3, 21, 202, device=device) * sizes).to(dtype).mT.contiguous().mT
    weight = quantize(source, setting)
    assert weight.shape == source.shape
    error = (four_bit_values(weight) - source).abs()
    extras = {"zero_points": weight.zero_points, "global_scale": weight.global_scale}
    for code in range(16):
        data = torch.full_like(weight.data, 17 * code)
        other = four_bit_values(QuantizedTensor(data, weight.scales, weight.recipe, **extras))
        assert (error <= (other - source).abs() + 1e-6 * source.abs()).all()
    # A scale that is too large or too small would show here.
    assert error.norm() < (0.145 if "row" in setting else 0.125) * source.double().norm()


def test_ties_of_e2m1_go_to_the_even_code(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6], device=device)
    weight = tilepipe.quantize(torch.cat([ties, -ties])[None], "mxfp4")
    assert codes_of(weight)[0].tolist() == [0, 2, 2, 4, 4, 6, 6, 7, 8, 10, 10, 12, 12, 14, 14, 15]


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
def test_values_that_the_format_holds_are_kept(device, recipe):
    scales = [448.0, 7, 0.875] if recipe == "nvfp4" else [64.0, 1, 0.125]
    source = torch.outer(torch.tensor(scales), torch.tensor(E2M1 * 2)).to(device)
    assert_same_values(tilepipe.quantize(source, recipe).dequantize(), source)


@each_setting
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_zeros_stay_zeros_and_extremes_stay_near(device, setting, dtype):
    limits = torch.finfo(dtype)
    assert (
        quantize(torch.zeros(2, 64, device=device, dtype=dtype), setting).dequantize() == 0
    ).all()
    for size in (limits.max / 2, limits.tiny * 2**12):
        source = (torch.linspace(-1, 1, 64, device=device)[None] * size).to(dtype)
        error = (four_bit_values(quantize(source, setting)) - source).abs().max()
        assert error < 0.2 * size


@each_setting
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_no_code_holds_makes_its_own_group_nan(device, setting, bad):
    source = torch.randn(3, 256, device=device)
    source[1, 130] = bad
    weight = quantize(source, setting)
    expected = torch.zeros_like(source, dtype=torch.bool)
    first = 130 // weight.group_size * weight.group_size
    expected[1, first : first + weight.group_size] = True
    assert weight.dequantize().isnan().equal(expected)
    assert weight.dequantize()[~expected].isfinite().all()


@each_setting
def test_the_cpu_and_a_gpu_give_the_same_bits(hopper, setting):
    source = torch.randn(2, 77, 330).bfloat16()
    on_cpu, on_gpu = quantize(source, setting), quantize(source.to(hopper), setting)
    assert on_gpu.data.cpu().equal(on_cpu.data)
    assert_same_values(on_gpu.dequantize().cpu(), on_cpu.dequantize())


@each_setting
@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 4, 32)])
def test_empty_weights(device, setting, shape):
    assert quantize(torch.zeros(shape, device=device), setting).dequantize().shape == shape


@each_kind
def test_views_share_the_memory_and_keep_the_values(device, kind):
    weight = random_four_bit((3, 10, 300), device, kind)
    values = four_bit_values(weight).float()
    keys = [
        1,
        slice(1, 3),
        (2, slice(1, None, 2)),
        (..., slice(128, None)),
        (0, slice(3, 4), slice(0, 256)),
    ]
    for key in keys:
        assert (
            weight[key].data.untyped_storage().data_ptr()
            == weight.data.untyped_storage().data_ptr()
        )
        assert_same_values(weight[key].dequantize(), values[key])
    for part, expected in zip(weight.chunk(2), values.chunk(2, -2), strict=True):
        assert_same_values(part.dequantize(), expected)
    with pytest.raises(ValueError, match=r"cut through a (block|byte)"):
        weight[..., 3:]


@each_kind
def test_it_is_stored_whole(kind):
    weight = random_four_bit((2, 6, 160), "cpu", kind)[:, 1:]
    torch.save(weight, file := io.BytesIO())
    file.seek(0)
    for copy in (
        torch.load(file, weights_only=True),
        pickle.loads(pickle.dumps(weight)),
        weight.to("cpu"),
    ):
        assert (copy.recipe, copy.group_size, copy.nbytes) == (
            weight.recipe,
            weight.group_size,
            weight.nbytes,
        )
        assert_same_values(copy.dequantize(), weight.dequantize())


def test_it_takes_four_bits_and_its_scales():
    source = torch.randn(8, 256).bfloat16()
    bits = {name: 8 * quantize(source, name).nbytes / source.numel() for name in SETTINGS}
    assert bits == {
        "int4": 4 + 16 / 128,
        "int4-64": 4 + 16 / 64,
        "int4-32-zeros": 4 + 24 / 32,
        "int4-row": 4 + 16 / 256,
        "int4-row-zeros": 4 + 24 / 256,
        "mxfp4": 4 + 8 / 32,
        "nvfp4": 4 + 8 / 16 + 32 / 2048,
    }


@pytest.mark.parametrize(
    ("columns", "recipe", "keywords", "message"),
    [
        (33, "int4", {}, "needs an even number"),
        (64, "int4", {"group_size": 48}, "group_size is 48, but int4 takes: 128, 64, 32, -1"),
        (64, "mxfp4", {"group_size": 16}, "group_size is 16, but mxfp4 takes: 32"),
        (64, "int4", {"group_size": 32.0}, "group_size .* must be an int"),
        (64, "nvfp4", {"zero_points": True}, "nvfp4 has none"),
        (64, "int4", {"format": "e5m2"}, "int4 is not FP8"),
    ],
)
def test_quantize_refuses(columns, recipe, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tilepipe.quantize(torch.ones(4, columns), recipe, **keywords)


BYTES = torch.zeros(4, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("recipe", "scales", "keywords", "message"),
    [
        ("int4", torch.ones(4, 3), {}, r"scales has the shape \[4, 3\]"),
        ("int4", torch.full((4, 2), math.inf), {}, "must be finite"),
        ("int4", torch.ones(4, 2), {"zero_points": BYTES + 17}, "holds 17, but must be at most 16"),
        ("int4", torch.ones(4, 1), {"zero_points": BYTES}, "zero_points has the shape"),
        ("int4", torch.ones(4, 2), {"global_scale": torch.ones(())}, "int4_g32 has none"),
        ("mxfp4", torch.ones(4, 2), {}, "scales for mxfp4"),
        ("nvfp4", BYTES.repeat(1, 2), {}, "global_scale for nvfp4"),
        ("nvfp4", BYTES.repeat(1, 2), {"global_scale": -torch.ones(())}, "not negative"),
    ],
)
def test_the_constructor_refuses(recipe, scales, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        QuantizedTensor(torch.zeros(4, 32, dtype=torch.uint8), scales, recipe, **keywords)


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        ("int4", "data"),
        ("int4", "scales"),
        ("int4-64-zeros", "zero_points"),
        ("nvfp4-rows", "global_scale"),
    ],
)
def test_a_part_that_was_cut_in_place_is_refused(kind, part):
    weight = random_four_bit((8, 256), "cpu", kind)
    getattr(weight, part).data = getattr(weight, part)[:4]
    with pytest.raises(ValueError, match="was changed"):
        weight.dequantize()
