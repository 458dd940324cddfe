"""Every operation with 4-bit weights, against FP64 on the same codes."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tilepipe
from backends import require_decode_kernel, sized
from blocks import (
    CLAMP,
    DTYPES,
    EXTRAS,
    assert_close,
    assert_same_bits,
    least_workspace,
    random_values,
)
from expert_layers import random_expert_layer
from experts import GPT_OSS
from four_bit_weights import KINDS, four_bit_values, random_four_bit
from fp8_blocks import (
    Reference,
    assert_fp8_right,
    fp8_chain,
    fp8_mlp,
    fp8_moe,
    quantized,
    run_public,
)
from layers import (
    assert_layer_right,
    assert_results_close,
    decode_plan,
    layer_reference,
    random_layer,
    run_layer,
)
from operators import compiled
from tilepipe import QuantizedTensor, _testing

each_kind = pytest.mark.parametrize("kind", KINDS)
with_secondaries = pytest.mark.parametrize("kind", ["int4", "int4-64-zeros", "nvfp4-rows"])


def dequantized(block):
    def wide(value):
        if isinstance(value, list):
            return [wide(each) for each in value]
        return value.dequantize(block["x"].dtype) if isinstance(value, QuantizedTensor) else value

    return {name: wide(value) for name, value in block.items()}


@each_kind
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 13, 64, 512])
def test_a_block(device, kind, dtype, tokens):
    sizes = sized(device, cpu=(288, 600), gpu=(2880, 5000))
    block = fp8_mlp(device, kind, tokens, *sizes, extras=EXTRAS, dtype=DTYPES[dtype])
    assert_fp8_right(block | CLAMP)


@pytest.mark.parametrize("kind", ["int4-64-zeros", "nvfp4-rows"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [8, 24, 64, 88, 128, 136, 208])
def test_each_width_of_the_hopper_kernel(tiled_device, kind, dtype, tokens):
    block = fp8_mlp(
        tiled_device, kind, 2 * tokens - 3, 416, 544, extras=EXTRAS, dtype=DTYPES[dtype]
    )
    stages = [{"tile_width": 128}, {"tile_width": 128, "splits": 2}]
    assert_fp8_right(block, plan={"cluster_size": 2, "token_width": tokens, "stages": stages})


@pytest.mark.parametrize("tokens", [1, 8, 11])
@pytest.mark.parametrize("dtype", DTYPES)
def test_wide_groups_with_zero_points_and_a_long_k(device, dtype, tokens):
    """Values of one sign, since the offset of a code is then largest beside the result."""
    x = random_values(tokens, 5000, device=device, dtype=DTYPES[dtype]).abs()
    weight = tilepipe.quantize(
        random_values(72, 5000, device=device) / 64, "int4", zero_points=True
    )
    assert_close(tilepipe.chain(x, [weight]), x.double() @ four_bit_values(weight).T)


@with_secondaries
@pytest.mark.parametrize("kernel", ["hopper", "cublaslt", "portable"])
def test_the_other_routes(tiled_device, kind, kernel):
    block = fp8_mlp(tiled_device, kind, 9, 130, 270, extras=EXTRAS)
    assert_fp8_right(block, options=tilepipe.Options(kernel=kernel))


@each_kind
@pytest.mark.parametrize(("cluster_size", "widths"), [(1, (8, 8)), (2, (40, 72)), (4, (128, 64))])
def test_decode_plans(device, kind, cluster_size, widths):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is not a Hopper")
    block = fp8_mlp(device, kind, 19, 544, 1312)
    assert_fp8_right(
        block, plan=decode_plan(cluster_size, *widths), options=tilepipe.Options(kernel="decode")
    )


@pytest.mark.parametrize("tokens", [5, 70])
def test_each_weight_has_its_own_format(device, tokens):
    block = fp8_mlp(device, "int4-64-zeros", tokens, 160, 288)
    assert_fp8_right(quantized(quantized(block, "nvfp4", names=["gate"]), "mxfp8", names=["down"]))
    assert_fp8_right(quantized(block, "fp8_row", names=["gate"]), rounds=False)


@with_secondaries
@pytest.mark.parametrize("tokens", [5, 70])
def test_a_chain_and_groups(device, kind, tokens):
    assert_fp8_right(fp8_chain(device, kind, tokens, [96, 290, 128, 71]))
    inputs = [random_values(tokens, width, device=device) for width in (64, 130)]
    weights = [random_four_bit((40, x.size(1)), device, kind) for x in inputs]
    for x, weight, y in zip(inputs, weights, tilepipe.grouped_gemm(inputs, weights), strict=True):
        assert_close(y, x.double() @ four_bit_values(weight).T)


@each_kind
@pytest.mark.parametrize("tokens", [1, 20, 410])
@pytest.mark.parametrize("layout", ["merged", "interleaved", "gpt-oss", "ungated"])
def test_experts(device, kind, tokens, layout):
    keywords = {
        "merged": {"biases": ["gate_up_bias"]},
        "interleaved": {"interleaved": True},
        "gpt-oss": {"interleaved": True, "biases": ["gate_up_bias", "down_bias"], **GPT_OSS},
        "ungated": {"gated": False},
    }[layout]
    assert_fp8_right(fp8_moe(device, kind, tokens, 288, 160, experts=5, **keywords))


@with_secondaries
def test_experts_that_are_dequantised(device, kind):
    block = fp8_moe(device, kind, 70, 96, 160, interleaved=True)
    assert_fp8_right(block, options=tilepipe.Options(kernel="portable"))
    assert_fp8_right(quantized(block, "mxfp8", names=["down"]))


@each_kind
@pytest.mark.parametrize("tokens", [3, 80])
def test_a_layer(device, kind, tokens):
    assert_layer_right(random_layer(device, tokens, recipes=(kind,) * 4, projected=(96, 32)))
    assert_layer_right(random_layer(device, tokens, recipes=(None, kind, kind, "mxfp8")))


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize(("tokens", "kernel"), [(4, "auto"), (40, "decode")])
def test_four_bit_experts_beside_other_projections_are_one_launch(device, kind, tokens, kernel):
    if device == "cuda":
        require_decode_kernel()
    options = tilepipe.Options(kernel=kernel)
    call = random_expert_layer(device, tokens, recipe=kind, recipes=("fp8_row", None, None, None))
    assert_layer_right(call, options=options)
    assert _testing.route(**call, options=options).plan["decode"]


@pytest.mark.parametrize("kind", ["int4", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [5, 40, 100])
def test_a_layer_of_four_bit_experts(device, kind, tokens):
    assert_layer_right(random_expert_layer(device, tokens, recipe=kind))


@pytest.mark.parametrize("kind", [*KINDS, "mxfp8"])
@pytest.mark.parametrize(("tokens", "kernel"), [(1, "decode"), (100, "hopper")])
def test_no_call_copies_a_weight_or_its_scales(tiled_device, kind, tokens, kernel):
    """2880 is no multiple of a group, and its scales' rows are no multiple of four bytes."""
    block = fp8_mlp(tiled_device, kind, tokens, 2880, 2880)
    block["options"] = tilepipe.Options(kernel=kernel)
    assert least_workspace(block) == least_workspace(dequantized(block))


@with_secondaries
def test_strided_weights(device, kind):
    block = fp8_mlp(device, kind, 4, 160, 96)
    for name in ("up", "gate", "down"):
        block[name] = block[name]._map(
            lambda part: (
                part.view(torch.uint8 if part.element_size() == 1 else part.dtype)
                .mT.contiguous()
                .mT.view(part.dtype)
            )
        )
    assert_fp8_right(block)


@with_secondaries
def test_an_output_over_any_part_of_a_weight_is_refused(kind):
    block = fp8_mlp("cpu", kind, 1, 64, 256, outputs=2)
    for part in block["up"]._tensors():
        out = torch.empty(0, dtype=torch.bfloat16).set_(part.untyped_storage(), 0, (1, 2))
        with pytest.raises(ValueError, match="overlaps up"):
            run_public(block, out=out)


def test_a_message_counts_values_not_bytes():
    block = fp8_mlp("cpu", "int4", 1, 64, 96)
    with pytest.raises(ValueError, match=r"up is \[96, 64\], but must be \[out, 32\]"):
        run_public(block | {"x": block["x"][:, :32]})


@with_secondaries
@pytest.mark.parametrize("make", [fp8_mlp, fp8_moe, fp8_chain])
def test_compiled_calls_and_their_flops(device, kind, make):
    block = make(device, kind, 5, [64, 96, 32]) if make is fp8_chain else make(device, kind, 5)
    operation = {fp8_mlp: tilepipe.mlp, fp8_moe: tilepipe.moe, fp8_chain: tilepipe.chain}[make]
    assert_same_bits(compiled(operation, device)(**block), operation(**block))
    counts = []
    for each in (block, dequantized(block)):
        with FlopCounterMode(display=False) as counter:
            operation(**each)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_compiled_layer(device):
    call = random_layer(
        device, 3, recipes=("nvfp4", "int4-64-zeros", "mxfp4", "nvfp4"), projected=(64, 32)
    )
    plain = dataclasses.replace(
        call["next_proj"][0], weight=random_four_bit((64, 192), device, "int4")
    )
    call["next_proj"] = (plain, call["next_proj"][1])
    assert_results_close(compiled(run_layer, device)(call), layer_reference(call))


@with_secondaries
@pytest.mark.parametrize("make", [fp8_mlp, fp8_moe])
def test_the_gradient_of_x(device, kind, make):
    block = make(device, kind, 7)
    gradients = []
    for each in (block, dequantized(block)):
        x = block["x"].clone().requires_grad_()
        run_public(each | {"x": x}).sum().backward()
        gradients.append(x.grad)
    assert_close(gradients[0], gradients[1].double())


@with_secondaries
def test_parallel_blocks(kind):
    block = fp8_mlp("cpu", kind, 9, 128, 256)
    x, weights = block["x"], {name: value for name, value in block.items() if name != "x"}
    parallel = tilepipe.ParallelMlp(**weights, devices=["cpu"] * 2, max_tokens=16)
    Reference(block).assert_matches(parallel(x))
    block = fp8_chain("cpu", kind, 9, [128, 64, 128])
    parallel = tilepipe.ParallelChain(
        block["weights"], activation="relu", devices=["cpu"] * 2, max_tokens=16
    )
    Reference(block).assert_matches(parallel(block["x"]))


@pytest.mark.parametrize("recipe", ["int4", "int4_g32", "mxfp4", "nvfp4"])
@torch.no_grad()
def test_patch_quantises_as_it_goes(device, recipe):
    def make():
        block = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128))
        return nn.ModuleDict({"mlp": block}).to(device, torch.bfloat16)

    def assert_computes(source):
        exact = copy.deepcopy(source["mlp"]).double()
        for index in (0, 2):
            exact[index].weight.copy_(
                four_bit_values(tilepipe.quantize(source["mlp"][index].weight, recipe))
            )
        assert_close(model["mlp"](x), exact(x.double()))

    first, second, x = make(), make(), random_values(5, 128, device=device)
    tilepipe.patch(model := copy.deepcopy(first), quantize=recipe, strict=True)
    assert_computes(first)
    model.load_state_dict(second.state_dict())
    assert_computes(second)
