"""Quantised weights that a call refuses, before it writes anything."""

import pytest
import torch

import tilepipe
from blocks import least_workspace
from fp8_blocks import PRECISIONS, fp8_chain, fp8_mlp, fp8_moe, random_quantized, run_public
from tilepipe import QuantizedTensor, _testing

BLOCKS = {
    "mlp": lambda device, recipe: fp8_mlp(device, recipe, 4, 128, 128),
    "moe": lambda device, recipe: fp8_moe(device, recipe, 4, 128, 128),
}
PLACES = [("mlp", "up"), ("mlp", "gate"), ("mlp", "down"), ("moe", "gate_up"), ("moe", "down")]
every_place = pytest.mark.parametrize(("operation", "name"), PLACES)


def moved_into(memory, weight, part):
    """The weight with its data or its scales at the start of `memory`."""
    parts = {"data": weight.data, "scales": weight.scales}
    old = parts[part]
    parts[part] = memory[: old.nbytes].view(old.dtype).view(old.shape).copy_(old)
    return QuantizedTensor(**parts, recipe=weight.recipe)


@every_place
def test_fp8_data_without_scales(device, operation, name):
    block = BLOCKS[operation](device, "fp8_row")
    with pytest.raises(TypeError, match=rf"{name} is torch.float8_e4m3fn.*QuantizedTensor\(data"):
        run_public(block | {name: block[name].data})


@pytest.mark.parametrize("name", ["x", "residual", "down_bias", "out"])
def test_only_a_weight_can_be_quantised(device, name):
    block = BLOCKS["mlp"](device, "fp8_row")
    with pytest.raises(TypeError, match=f"{name} is of type QuantizedTensor, but must be a torch"):
        run_public(block | {name: tilepipe.quantize(block["x"], "fp8_row")})


@every_place
def test_a_wrong_shape(device, operation, name):
    block = BLOCKS[operation](device, "fp8_row")
    with pytest.raises(ValueError, match=rf"{name}.* is \[.*64\]"):
        run_public(block | {name: block[name].chunk(2, dim=-1)[0]})
    other_rank = (
        block[name][0] if operation == "moe" else random_quantized((1, 8, 8), device, "mxfp8")
    )
    with pytest.raises(ValueError, match=f"{name} has the shape .* dimensions"):
        run_public(block | {name: other_rank})


def test_a_weight_on_another_device(hopper):
    block = BLOCKS["mlp"](hopper, "fp8_row")
    with pytest.raises(ValueError, match="down is on cpu and x is on cuda"):
        run_public(block | {"down": block["down"].to("cpu")})


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.scales.resize_(1, 1),
        lambda weight: setattr(weight.scales, "data", weight.scales.double()),
        lambda weight: setattr(weight.data, "data", weight.data.half()),
    ],
    ids=["scale_shape", "scale_dtype", "data_dtype"],
)
def test_parts_that_were_changed_in_place(device, change):
    block = fp8_chain(device, "fp8_row", 4, [32, 32, 32])
    change(block["weights"][1])
    with pytest.raises(ValueError, match=r"weights\[1\] has data or scales .* 32 x 1 scales"):
        run_public(block)


@pytest.mark.parametrize("part", ["data", "scales"])
@pytest.mark.parametrize("recipe", PRECISIONS)
@every_place
def test_an_overlap_with_the_last_byte(tiled_device, operation, name, recipe, part):
    block = BLOCKS[operation](tiled_device, recipe)
    needed = _testing.workspace_size(**block)
    size = getattr(block[name], part).nbytes
    memory = torch.zeros(size + needed, dtype=torch.uint8, device=tiled_device)
    block[name] = moved_into(memory, block[name], part)
    run = getattr(_testing, operation)

    def out_from(start):
        return memory[start : start + block["x"].nbytes].view(torch.bfloat16).view(4, 128)

    with pytest.raises(ValueError, match=f"out .* overlaps {name}"):
        run(**block, out=out_from(size - 2))
    with pytest.raises(ValueError, match=r"the workspace .* overlaps"):
        run(**block, workspace=memory[size - 2 :])
    assert not memory[size:].any()
    assert torch.equal(run(**block, workspace=memory[size:]), run(**block, out=out_from(size)))


def test_an_overlap_with_another_group(device):
    x = torch.ones(4, 32, dtype=torch.bfloat16, device=device)
    memory = torch.zeros(x.nbytes, dtype=torch.uint8, device=device)
    weight = random_quantized((32, 32), device, "fp8_row")
    outs = [memory.view(x.dtype).view(x.shape), torch.empty_like(x)]
    with pytest.raises(ValueError, match=r"output of group 0 .* overlaps an operand of group 1"):
        tilepipe.grouped_gemm([x, x], [weight, moved_into(memory, weight, "scales")], outs=outs)


@pytest.mark.parametrize("kernel", ["auto", "hopper", "cublaslt"])
def test_a_small_workspace(tiled_device, kernel):
    block = BLOCKS["mlp"](tiled_device, "fp8_block") | {"options": tilepipe.Options(kernel=kernel)}
    block["down"] = block["down"].dequantize(torch.bfloat16)
    needed = least_workspace(block)
    assert needed <= _testing.workspace_size(**block)
    workspace = torch.zeros(needed - 1, dtype=torch.uint8, device=tiled_device)
    with pytest.raises(ValueError, match=f"the workspace has {needed - 1} bytes .* {needed}"):
        _testing.mlp(**block, workspace=workspace)
    assert not workspace.any()
