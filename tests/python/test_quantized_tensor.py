"""A QuantizedTensor from a user's own data: its scales, views, pickles and refusals."""

import io
import math
import pickle

import numpy as np
import pytest
import torch

import fp8_reference as reference
import tilepipe
from fp8_reference import BLOCKS, uneven
from tilepipe import QuantizedTensor

SHAPE = (130, 260)
every_recipe = pytest.mark.parametrize("recipe", BLOCKS)


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("recipe", "grid", "spellings"),
    [
        ("fp8_tensor", (1, 1), [(), (1,), (1, 1)]),
        ("fp8_row", (130, 1), [(130,), (130, 1)]),
        ("fp8_block", (2, 3), [(2, 3), (2, 1, 3, 1)]),
        ("mxfp8", (130, 9), [(130, 9)]),
    ],
)
@pytest.mark.parametrize("stack", [(), (2,)], ids=["matrix", "experts"])
def test_scales_are_taken_as_checkpoints_shape_them(device, recipe, grid, spellings, stack):
    data = fp8(*stack, *SHAPE)
    scales = 0.3 + torch.rand(*stack, *grid)
    if recipe == "mxfp8":
        scales = (100 * scales).to(torch.uint8)
    expected = reference.dequantize(data.view(torch.uint8).numpy(), scales.numpy(), recipe)
    for shape in spellings:
        quantized = QuantizedTensor(data.to(device), scales.view(stack + shape).to(device), recipe)
        assert quantized.scales.shape == scales.shape
        assert quantized.device.type == device
        assert torch.equal(quantized.dequantize().cpu(), expected)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e8m0fnu"])
def test_narrow_scales_keep_their_values(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    data, scales = fp8(2, 3), torch.tensor([[0.25], [8.0]])
    for recipe in ["fp8_row", "mxfp8"] if "e8m0" in name else ["fp8_row"]:
        quantized = QuantizedTensor(data, scales.to(getattr(torch, name)), recipe)
        assert torch.equal(quantized.dequantize(), data.float() * scales)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"recipe": "mxfp6"}, ValueError, "recipe is 'mxfp6'"),
        ({"data": torch.zeros(SHAPE).to(torch.float8_e4m3fnuz)}, TypeError, "data is .*fnuz"),
        ({"data": torch.zeros(SHAPE, dtype=torch.uint8)}, TypeError, "data is torch.uint8"),
        ({"data": fp8(5)}, ValueError, r"data has the shape \[5\]"),
        ({"scales": None}, TypeError, "scales for fp8_block is of type NoneType"),
        ({"scales": torch.ones(1, 2)}, ValueError, r"\[1, 2\], .* needs \[2, 3\] or"),
        ({"scales": torch.ones(3, 2)}, ValueError, r"scales has the shape \[3, 2\]"),
        ({"scales": torch.ones(2, 3, dtype=torch.uint8)}, TypeError, "is torch.uint8"),
        ({"scales": torch.ones(2, 3, device="meta")}, ValueError, "scales is on meta"),
        ({"scales": torch.full((2, 3), math.nan)}, ValueError, "scales holds nan"),
        ({"scales": -torch.ones(2, 3)}, ValueError, "scales holds -1"),
        ({"scales": torch.ones(130, 9), "recipe": "mxfp8"}, TypeError, "mxfp8 is torch.float32"),
    ],
)
def test_bad_parts_are_refused_by_name(change, error, words):
    good = {"data": fp8(*SHAPE), "scales": torch.ones(2, 3), "recipe": "fp8_block"}
    with pytest.raises(error, match=f"tilepipe.QuantizedTensor: .*{words}"):
        QuantizedTensor(**good | change)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"weight": [[1.0]]}, TypeError, "weight is of type list"),
        ({"weight": fp8(2, 2)}, TypeError, "weight is torch.float8_e4m3fn"),
        ({"weight": torch.ones(2, 2).to_sparse()}, TypeError, "weight is sparse"),
        ({"weight": (1j * torch.ones(2, 2)).conj().imag}, ValueError, "weight is a negated view"),
        ({"weight": torch.ones(2)}, ValueError, r"weight has the shape \[2\]"),
        ({"weight": torch.ones(2, 2, device="meta")}, ValueError, "weight is on meta"),
        ({"recipe": None}, TypeError, "recipe is None"),
        ({"format": "e4m3fnuz"}, ValueError, "format is 'e4m3fnuz', .* e4m3, e5m2"),
    ],
)
def test_quantize_refuses_bad_arguments(change, error, words):
    with pytest.raises(error, match=f"tilepipe.quantize: {words}"):
        tilepipe.quantize(**{"weight": torch.ones(2, 2), "recipe": "mxfp8"} | change)


def test_misuse_of_a_good_tensor_is_refused():
    with pytest.raises(ValueError, match="recipe is 'fp8_row', but must be one of: mxfp8"):
        tilepipe.quantize_with_transpose(torch.ones(2, 2), "fp8_row")
    quantized = tilepipe.quantize(torch.nn.Parameter(torch.ones(4, 4)), "fp8_row")
    with pytest.raises(TypeError, match="takes a device"):
        quantized.to(torch.bfloat16)
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        quantized.dequantize(torch.int8)
    with pytest.raises(TypeError, match="QuantizedTensor: chunks is of type float, but must be"):
        quantized.chunk(2.0)
    quantized.scales.resize_(2, 1)
    with pytest.raises(ValueError, match=r"scales is \[1, 2, 1\], but must be \[1, 4, 1\]"):
        quantized.dequantize()


@every_recipe
def test_views_keep_their_values(device, recipe):
    quantized = tilepipe.quantize(uneven(2, 512, 200).to(device), recipe)
    whole = quantized.dequantize()
    every = slice(None)
    keys = [
        -1,
        np.int64(1),
        slice(1, 2),
        (0, slice(128, None)),
        (every, slice(-128), slice(128, 999)),
    ]
    keys += [..., (..., slice(128)), (1, ..., slice(128, None)), (0, every, every, ...)]
    for key in [*keys, (1, slice(5, 5))]:
        assert torch.equal(quantized[key].dequantize(), whole[key]), key
    for part, wide in [(quantized, whole), (quantized[1], whole[1])]:
        for half, expected in zip(part.chunk(2), wide.chunk(2, -2), strict=True):
            assert torch.equal(half.dequantize(), expected)
    assert quantized.chunk(2)[0].data.data_ptr() == quantized.data.data_ptr()


def test_a_cut_through_a_block_is_refused():
    blocks = tilepipe.quantize(torch.randn(768, 64), "fp8_block")
    with pytest.raises(ValueError, match="rows 0:192:1 cut through a block of fp8_block"):
        blocks.chunk(4)
    with pytest.raises(ValueError, match="rows 0:768:2 cut through"):
        blocks[::2]
    with pytest.raises(ValueError, match="divide 768"):
        blocks.chunk(5)
    with pytest.raises(TypeError, match="must be a slice"):
        blocks[0]
    rows = tilepipe.quantize(torch.randn(6, 64), "mxfp8")
    with pytest.raises(ValueError, match="columns 16:64:1 cut through a block of mxfp8"):
        rows[:, 16:]
    assert torch.equal(rows[1::2].dequantize(), rows.dequantize()[1::2])


@every_recipe
def test_pickles(device, recipe):
    quantized = tilepipe.quantize(uneven(*SHAPE).to(device), recipe, format="e5m2")[128:]
    file = io.BytesIO()
    torch.save(quantized, file)
    file.seek(0)
    for copy in (pickle.loads(pickle.dumps(quantized)), torch.load(file, weights_only=True)):
        assert repr(copy) == repr(quantized)
        assert torch.equal(copy.dequantize(), quantized.dequantize())


def test_a_loader_may_fill_the_tensors_afterwards():
    """As torch.load does for files that are no zip archives."""
    quantized = tilepipe.quantize(uneven(*SHAPE), "fp8_row")
    state = quantized.__getstate__()
    late = {name: torch.full_like(state[name], 127).neg_() for name in ("data", "scales")}
    loaded = QuantizedTensor.__new__(QuantizedTensor)
    loaded.__setstate__(state | late)
    for name, tensor in late.items():
        tensor.copy_(state[name])
    assert torch.equal(loaded.dequantize(), quantized.dequantize())


def test_version_1_stays_readable_and_a_later_one_is_refused():
    data, scales = torch.tensor([[0x38, 0xC0]], dtype=torch.uint8), torch.tensor([[0.5]])
    state = {"version": 1, "recipe": "fp8_row", "format": "e4m3", "data": data, "scales": scales}
    loaded = pickle.loads(b"ctilepipe\nQuantizedTensor\n)\x81.")
    loaded.__setstate__(state)
    assert loaded.dequantize().tolist() == [[0.5, -1]]
    assert b"_quantized_tensor" not in pickle.dumps(loaded)
    with pytest.raises(ValueError, match="has version 2"):
        loaded.__setstate__(state | {"version": 2})
