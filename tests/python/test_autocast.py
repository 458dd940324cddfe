"""Under autocast, operands are cast as those of nn.Linear are."""

import pytest
import torch

import tilepipe
from blocks import DTYPES, assert_close, assert_same_bits, random_mlp
from operators import compiled, each_operation, expected_of, map_tensors, random_block, run


def in_fp32(block):
    return map_tensors(lambda each: each.float() if each.is_floating_point() else each, block)


@each_operation
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_fp32_operands_are_cast(device, operation, dtype):
    block = in_fp32(random_block(operation, device, 6))
    block.pop("residual", None)
    with torch.autocast(device, dtype):
        result = run(operation, block)
    assert result.dtype == dtype
    assert_close(result, expected_of(block))
    with pytest.raises(TypeError, match=r"x is torch\.float32"):
        run(operation, block)


def test_groups_are_cast(device):
    x, weight = torch.randn(5, 32, device=device), torch.randn(64, 32, device=device)
    with torch.autocast(device, torch.bfloat16):
        (result,) = tilepipe.grouped_gemm([x], [weight])
    assert_same_bits(result, tilepipe.grouped_gemm([x.bfloat16()], [weight.bfloat16()])[0])


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_an_fp32_stream_stays_fp32_and_may_exceed_fp16(device, compiles):
    block = in_fp32(random_block("mlp", device, 6))
    block |= {"x": block["x"] * 1e6, "residual": block["residual"] + 4096}
    function = compiled(tilepipe.mlp, device) if compiles else tilepipe.mlp
    with torch.autocast(device, torch.float16):
        result = function(**block)
    assert result.dtype == torch.float32
    assert_close((result - block["residual"]).half(), expected_of(block) - block["residual"])


def test_out_decides_the_dtype(device):
    block = in_fp32(random_block("mlp", device, 6))
    out = torch.full_like(block["x"], torch.nan, dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16):
        assert tilepipe.mlp(**block, out=out) is out
    assert_close(out, expected_of(block))


def test_bad_operands_are_still_refused(device):
    block = in_fp32(random_block("mlp", device, 6))
    with torch.autocast(device, torch.bfloat16):
        for name in ("residual", "norm_weight"):
            with pytest.raises(ValueError, match=f"tilepipe.mlp: {name}"):
                tilepipe.mlp(**block | {name: block[name][:1]})
            with pytest.raises(ValueError, match=f"tilepipe.mlp: {name} is on meta"):
                tilepipe.mlp(**block | {name: block[name].to("meta")})
        with pytest.raises(TypeError, match="norm_eps is of type NoneType"):
            tilepipe.mlp(**block | {"norm_eps": None})
        with pytest.raises(TypeError, match=r"up is torch\.float64"):
            tilepipe.mlp(**block | {"up": block["up"].double()})


def test_another_device_is_left_alone(hopper):
    block = random_mlp(hopper, 6, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        assert tilepipe.mlp(**block).dtype == torch.float16
