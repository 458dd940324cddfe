"""The FP8 conversions give the same bits as ml_dtypes, on both back ends."""

import math

import numpy as np
import pytest
import torch

import fp8_reference as reference
import tilepipe
from backends import require_gpu
from fp8_reference import BLOCKS, FORMATS, LARGEST, TORCH_FORMATS, parts, uneven
from graphs import capture
from guards import LAYOUTS, POISON
from tilepipe import QuantizedTensor, _core

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
every_recipe = pytest.mark.parametrize("recipe", BLOCKS)
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(params=["cuda"])
def gpu(request):
    require_gpu()
    return request.param


def assert_same(actual, expected, note=""):
    """Bit for bit, but any NaN equals any other."""
    actual, expected = actual.cpu().float(), expected.cpu().float()
    np.testing.assert_array_equal(actual.numpy(), expected.numpy(), str(note), strict=True)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all(), note


def assert_quantizes(quantized, weight, note=""):
    recipe, format = quantized.recipe, quantized.format
    note = f"{recipe} {format} {weight.dtype} {list(weight.shape)} {note}"
    codes, scales = reference.quantize(weight, recipe, format)
    np.testing.assert_array_equal(parts(quantized)[1], scales, f"scales of {note}", strict=True)
    np.testing.assert_array_equal(parts(quantized)[0], codes, f"bytes of {note}", strict=True)
    assert_same(quantized.dequantize(), reference.dequantize(codes, scales, recipe, format), note)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)


@every_format
def test_every_code_under_every_scale_byte(device, format):
    codes = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].repeat(1, 8)
    quantized = QuantizedTensor(codes.view(TORCH_FORMATS[format]), scales, "mxfp8").to(device)
    expected = reference.dequantize(codes.numpy(), scales.numpy(), "mxfp8", format)
    for dtype in DTYPES:
        assert_same(quantized.dequantize(dtype), expected.to(dtype), dtype)


@every_format
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_every_16_bit_value(device, format, dtype):
    values = every_value(dtype)[:, None]
    beside_the_largest = torch.cat([values, torch.full_like(values, LARGEST[format])], 1)
    for recipe in ("fp8_row", "mxfp8"):
        # The first has a scale of one for every value in range, and the second every other scale.
        for weight in (beside_the_largest, values, values.view(-1, 32)):
            assert_quantizes(tilepipe.quantize(weight.to(device), recipe, format=format), weight)


def within_two_ulp(values):
    steps = torch.arange(-2, 3, dtype=torch.int32)
    return (values.view(torch.int32)[:, None] + steps).view(torch.float32)


@every_format
def test_fp32_values_next_to_every_tie(device, format):
    numbers = torch.arange(128, dtype=torch.uint8).view(TORCH_FORMATS[format]).float()
    numbers = numbers[numbers.isfinite()]
    near = within_two_ulp((numbers[1:] + numbers[:-1]) / 2)
    weight = torch.cat([near, -near, torch.full_like(near, LARGEST[format])], 1)
    quantized = tilepipe.quantize(weight.to(device), "fp8_tensor", format=format)
    assert quantized.scales.item() == 1
    assert_quantizes(quantized, weight)


@every_format
def test_peaks_next_to_every_scale_boundary(device, format):
    boundaries = torch.from_numpy(LARGEST[format] * reference.POWERS).float()
    weight = within_two_ulp(boundaries[boundaries.isfinite()]).view(-1, 1)
    quantized = tilepipe.quantize(weight.to(device), "mxfp8", format=format)
    assert_quantizes(quantized, weight)
    assert quantized.scales[:10, 0].tolist() == [0, 0, 0, 1, 1, 1, 1, 1, 2, 2]


def test_known_bytes(device):
    peaks = torch.tensor([0, 1, 448, 449, 512, math.inf, math.nan], device=device)[:, None]
    scales = tilepipe.quantize(peaks, "mxfp8").scales
    assert scales.flatten().tolist() == [0, 119, 127, 128, 128, 254, 255]
    row = torch.tensor([[448, math.inf, math.nan, -0.0, 2**-9, 2**-10, 17, 19]], device=device)
    codes = parts(tilepipe.quantize(row, "fp8_row"))[0]
    assert codes.tolist() == [[0x7E, 0x7E, 0x7F, 0x80, 0x01, 0x00, 0x58, 0x5A]]


@every_recipe
@every_format
def test_zero_subnormal_huge_and_infinite_blocks(device, recipe, format):
    weight = torch.randn(5, 3, 40)
    weight[0] = 0
    weight[1] *= 2.0**-135
    weight[2] *= torch.finfo().max / weight[2].abs().max() / 1.001
    weight[3, 1, 5], weight[3, 2, 35] = math.inf, -math.inf
    weight[4] = math.nan
    quantized = tilepipe.quantize(weight.to(device), recipe, format=format)
    assert_quantizes(quantized, weight)
    assert not quantized.dequantize()[0].any()


@every_recipe
def test_nan_spoils_its_own_block_at_most(device, recipe):
    weight = torch.randn(130, 200)
    weight[129, 70] = math.nan
    spoiled = tilepipe.quantize(weight.to(device), recipe).dequantize().isnan().nonzero().tolist()
    assert spoiled == [[129, column] for column in (range(64, 96) if recipe == "mxfp8" else [70])]


@every_recipe
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_shape(device, recipe, dtype):
    shapes = [(1, 1), (33, 31), (128, 128), (127, 257), (257, 144), (3, 130, 161), (2, 256, 64)]
    for shape in shapes:
        weight = uneven(*shape).to(device, dtype)
        assert_quantizes(tilepipe.quantize(weight, recipe), weight)
        if recipe == "mxfp8":
            straight, transposed = tilepipe.quantize_with_transpose(weight, recipe, format="e5m2")
            assert_quantizes(straight, weight, "beside its transpose")
            assert_quantizes(transposed, weight.mT, "as a transpose")


@every_recipe
def test_empty_weights(device, recipe):
    for shape in [(0, 5), (5, 0), (0, 5, 5), (2, 0, 0)]:
        quantized = tilepipe.quantize(torch.empty(shape, device=device), recipe)
        assert quantized.dequantize().shape == shape
        assert (quantized.scales == torch.finfo().tiny).all()


class InPoison:
    """A stack of matrices in one of the layouts, with poison in and around it."""

    def __init__(self, like, layout):
        _, rows, columns = like.shape
        row_stride, column_stride, offset = LAYOUTS[layout](rows, columns)
        step = (rows * row_stride + columns * column_stride) // 64 * 64 + 128
        self.place = (like.shape, (step, row_stride, column_stride), step + offset)
        count = (len(like) + 2) * step * like.itemsize
        self.bytes = torch.full((count,), POISON, dtype=torch.uint8, device=like.device)
        self.view = self.bytes.view(like.dtype).as_strided(*self.place)

    def assert_holds(self, expected, note):
        words = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[expected.itemsize]
        wanted = torch.full_like(self.bytes, POISON).view(words)
        wanted.as_strided(*self.place).copy_(expected.view(words))
        wrong = (self.bytes.view(words) != wanted).nonzero()[:4].tolist()
        assert not wrong, f"{note} in {self.place} is wrong at the offsets {wrong}"


@every_recipe
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_and_no_stray_access(device, recipe, layout):
    for dtype in (torch.bfloat16, torch.float32):
        weight = uneven(2, 133, 152).to(device, dtype)
        source = InPoison(weight, layout)
        # FP32 scales ignore NaN, so a stray read has to find something large.
        source.bytes.view(dtype).fill_(1e30)
        source.view.copy_(weight)
        expected = [tilepipe.quantize(weight, recipe)]
        if recipe == "mxfp8":
            expected.append(tilepipe.quantize(weight.mT.contiguous(), recipe))
        outs = [(InPoison(each.data, layout), InPoison(each.scales, layout)) for each in expected]
        views = [QuantizedTensor._unchecked(data.view, each.view, recipe) for data, each in outs]
        _core.quantize(source.view, *views)
        for (data, scales), each in zip(outs, expected, strict=True):
            scales.assert_holds(each.scales, f"the scales of {each} from {dtype}")
            data.assert_holds(each.data, f"the data of {each} from {dtype}")

        wide = InPoison(weight, layout)
        _core.dequantize(views[0], wide.view)
        wide.assert_holds(expected[0].dequantize().to(dtype), f"{recipe} as {dtype}")


@every_recipe
def test_a_graph_follows_its_input(gpu, recipe):
    weight = torch.empty(2, 300, 400, device=gpu, dtype=torch.bfloat16)

    def round_trip():
        quantized = tilepipe.quantize(weight, recipe)
        return quantized, quantized.dequantize()

    graph, (quantized, wide) = capture(round_trip)
    for size in (100, 0.01):  # A scale that is left over from the first would be too large.
        weight.copy_(size * uneven(*weight.shape))
        graph.replay()
        assert_quantizes(quantized, weight, f"at size {size}")
        assert_same(wide, quantized.dequantize())


@every_recipe
def test_offsets_past_32_bits_and_more_squares_than_blocks(gpu, recipe):
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("the GPU has under 16 GiB free")
    expert = uneven(2048, 1024).to(gpu, torch.bfloat16)
    quantized = tilepipe.quantize(expert.expand(2049, -1, -1), recipe)
    assert_quantizes(quantized[-1], expert)
    assert_same(quantized.dequantize(torch.bfloat16)[-1], quantized[0].dequantize(torch.bfloat16))
    del quantized
    torch.cuda.empty_cache()
