"""What engines pass to `moe` for its input: FP8 with its scales, and weights that scale it."""

import pytest
import torch

import tilepipe
from backends import HOPPER_KERNELS, Backend
from blocks import DTYPES, assert_close, assert_same_bits
from expert_layers import random_expert_layer
from experts import assert_moe_right, moe_guarded, moe_reference, random_moe
from fp8_blocks import FORMATS, Reference, plan_taken, quantized
from gradients import assert_gradients_right, trainable
from layers import assert_layer_right

BIASES = ("gate_up_bias", "down_bias")


@pytest.fixture(params=[f"{place}-{k}" for place in ("cpu", "cuda") for k in HOPPER_KERNELS])
def backend(request):
    return Backend.named(request.param)


def weighted_inputs(device, tokens, **keywords):
    block = random_moe(device, tokens, 136, 72, top_k=1, weights_on_input=True, **keywords)
    return block | {"expert_weights": 2 * torch.rand_like(block["expert_weights"])}


def with_fp8_x(block, per_token=False):
    """Also returns the block with the values that the bytes stand for."""
    tokens, hidden = block["x"].shape
    codes = (64 * torch.randn_like(block["x"])).clamp(-448, 448).to(FORMATS["e4m3"])
    codes[:, ::128] = 448  # So that the reference, which quantises again, finds the same scales.
    groups = 1 if per_token else -(-hidden // 128)
    scales = (torch.randint(-8, -5, (tokens, groups), device=codes.device).float()).exp2()
    values = codes.float() * scales.repeat_interleave(hidden if per_token else 128, 1)[:, :hidden]
    return block | {"x": codes, "x_scales": scales}, block | {"x": values.to(block["x"].dtype)}


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("tokens", [1, 9, 150])
def test_weights_on_the_input(backend, tokens, dtype):
    block = weighted_inputs(backend.device, tokens, dtype=dtype, biases=BIASES[: tokens // 5])
    assert_moe_right(block, options=backend.options)


def test_the_weight_of_a_skipped_token_may_be_anything(backend):
    block = weighted_inputs(backend.device, 8)
    block["expert_ids"][::2], block["expert_weights"][::2] = -1, torch.nan
    assert_moe_right(block, options=backend.options)


@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_weights_on_the_input_of_a_layers_experts(backend, tokens):
    router = {"scoring": "sigmoid", "renormalize": False}
    settings = {"top_k": 1, "router": router, "shared": "plain", "moe": {"weights_on_input": True}}
    call = random_expert_layer(backend.device, tokens, **settings)
    assert_layer_right(call, 1.5, options=backend.options)


def test_gradients_with_weights_on_the_input(tiled_device):
    block = trainable(weighted_inputs(tiled_device, 40), ["x", "gate_up", "down", "expert_weights"])
    assert_gradients_right(block, tilepipe.moe, reference=moe_reference)


@pytest.mark.parametrize("per_token", [False, True], ids=["groups", "tokens"])
@pytest.mark.parametrize("recipe", [None, "fp8_block", "fp8_row", "mxfp8", "int4"])
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 384), (40, 256), (150, 200)])
def test_fp8_input(backend, tokens, hidden, recipe, per_token):
    block = random_moe(backend.device, tokens, hidden, 128)
    block, wide = with_fp8_x(quantized(block, recipe) if recipe else block, per_token)
    keywords = {"out": torch.full_like(wide["x"], torch.nan), "options": backend.options}
    result = tilepipe.moe(**block, **keywords)
    rounds = not plan_taken(block, options=backend.options).get("decode")
    Reference(wide, rounds).assert_matches(result)


def test_fp8_experts_read_fp8_input_where_it_lies(tiled_device):
    block, wide = with_fp8_x(quantized(random_moe(tiled_device, 512, 1024, 128), "fp8_block"))
    saved = tilepipe.moe_workspace_size(**wide) - tilepipe.moe_workspace_size(**block)
    assert saved >= block["x"].numel()
    by_columns = block | {"x_scales": block["x_scales"].T.contiguous().T}
    assert_same_bits(tilepipe.moe(**by_columns), moe_guarded(wide))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_both_at_once_and_compiled(tiled_device, dtype):
    block, wide = with_fp8_x(weighted_inputs(tiled_device, 20, dtype=dtype))
    result = tilepipe.moe(**block)
    assert result.dtype == dtype
    assert_close(result, moe_reference(wide))
    assert_same_bits(torch.compile(tilepipe.moe, backend="eager", fullgraph=True)(**block), result)


def test_the_weights_gradients_with_fp8_input(tiled_device):
    block, wide = with_fp8_x(trainable(random_moe(tiled_device, 30), ["gate_up"]))
    found, expected = (
        torch.autograd.grad(tilepipe.moe(**each).sum(), each["gate_up"])[0]
        for each in (block, wide)
    )
    assert_same_bits(found, expected)


def test_tuning_takes_both(hopper):
    block, _ = with_fp8_x(quantized(weighted_inputs(hopper, 70), "fp8_row"))
    before = tilepipe.moe(**block)
    tilepipe.tune_moe(**block, budget_s=0.2)
    assert_close(tilepipe.moe(**block), before.double(), 4)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "needs a top_k of 1, not 2", lambda _: {"weights_on_input": True}),
        (TypeError, "with scales must be torch.float8_e4m3fn", lambda b: {"x": b["x"].bfloat16()}),
        (TypeError, "x is torch.float8_e4m3fn", lambda _: {"x_scales": None}),
        (TypeError, "must be torch.float32", lambda b: {"x_scales": b["x_scales"].half()}),
        (ValueError, "one for each 128 values", lambda b: {"x_scales": b["x_scales"][:, :2]}),
    ],
)
def test_refusals(tiled_device, error, message, change):
    block, _ = with_fp8_x(random_moe(tiled_device, 6, 384))
    with pytest.raises(error, match=message):
        tilepipe.moe(**block | change(block))
