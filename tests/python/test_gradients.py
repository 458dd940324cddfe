"""mlp's backward pass, against FP64."""

import itertools

import pytest
import torch

import tilepipe
from blocks import (
    ACTIVATIONS,
    CLAMP,
    DTYPES,
    EXTRAS,
    assert_same_bits,
    bits,
    random_mlp,
    random_values,
)
from fp8_blocks import RECIPES, quantized
from gradients import assert_gradients_right, reference_gradients, relative_error, trainable
from guards import assert_guards_intact, placed
from operators import OperatorCalls, compiled, map_tensors, random_block, with_tokens
from tilepipe import _core, _recompute

TENSORS = ("x", "up", "down", *EXTRAS, "norm_weight")
UNGATED = ("up_bias", "down_bias", "residual")


@pytest.fixture(params=["whole-1", "tokens-3", "columns-3", "columns-8"])
def _each_cut(request, monkeypatch):
    """Small blocks are cut as large ones are, with a shorter last chunk."""

    cut_axis, count = request.param.split("-")

    def choose(tokens, tensors, _wanted):
        sizes = {"tokens": tokens, "columns": len(tensors["up"])}
        return _recompute.Chunks(
            *(
                _recompute._cut(size, int(count)) if axis == cut_axis else [slice(None)]
                for axis, size in sizes.items()
            )
        )

    monkeypatch.setattr(_recompute, "choose_chunks", choose)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("extras", [EXTRAS, UNGATED], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(device, activation, extras, dtype):
    block = random_mlp(device, 67, 64, 104, activation=activation, extras=extras, dtype=dtype)
    assert_gradients_right(trainable(block))


@pytest.mark.usefixtures("_each_cut")
@pytest.mark.parametrize("extras", [EXTRAS, UNGATED, ["gate"], ["gate", "up_bias"]], ids="+".join)
def test_odd_sizes_in_chunks(device, extras):
    block = random_mlp(device, 67, 43, 101, outputs=29, activation="relu", extras=extras)
    assert_gradients_right(trainable(block))


def clamped_mlp(device, tokens, **keywords):
    """Its first layer is exact in 16 bits, so no rounding moves a value across the limit."""
    block = random_mlp(device, tokens, 64, 104, extras=EXTRAS, **keywords)
    for name, step in {"x": 2, "up": 16, "gate": 16, "up_bias": 32, "gate_bias": 32}.items():
        block[name].mul_(step).round_().div_(step)
    return block


@pytest.mark.usefixtures("_each_cut")
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("names", [*([name] for name in CLAMP), CLAMP], ids="+".join)
def test_the_clamp(device, names, dtype):
    clamp = {name: CLAMP[name] for name in names}
    assert_gradients_right(trainable(clamped_mlp(device, 67, dtype=dtype) | clamp))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_clamp_with_each_activation(device, activation):
    assert_gradients_right(trainable(clamped_mlp(device, 40, activation=activation) | CLAMP))


@pytest.mark.parametrize("name", ["x", "up", "gate", "down"])
def test_the_clamp_with_one_trainable_tensor(device, name):
    assert_gradients_right(trainable(clamped_mlp(device, 40) | CLAMP, [name]))


def test_the_clamp_under_compile(device):
    block = map_tensors(torch.clone, clamped_mlp(device, 40)) | CLAMP
    assert_gradients_right(trainable(block), compiled(tilepipe.mlp, device))


@pytest.mark.parametrize("limit", [1e5, float("inf")])
def test_a_limit_beyond_the_range_of_fp16(device, limit):
    block = random_mlp(device, 40, dtype=torch.float16)
    assert_gradients_right(trainable(block | {"limit": limit}))


@pytest.mark.usefixtures("_each_cut")
@pytest.mark.parametrize("names", [*([name] for name in TENSORS), TENSORS], ids="+".join)
def test_any_tensors_may_be_frozen(device, names):
    assert_gradients_right(trainable(random_block("mlp", device, 40), names))


@pytest.mark.parametrize(
    ("names", "products"), [(["x"], 5), (["down"], 3), (["up"], 4), (["residual", "down_bias"], 0)]
)
def test_only_the_products_that_are_needed_run(names, products):
    result = tilepipe.mlp(**trainable(random_mlp("cpu", 6, extras=EXTRAS), names))
    with torch.autograd.profiler.profile() as profile:
        result.sum().backward()
    events = [event.name for event in profile.function_events]
    assert sum(name in ("aten::mm", "aten::addmm", "aten::addmm_") for name in events) == products


def test_the_weights_gradients_lose_nothing_to_many_chunks(device, monkeypatch):
    block = random_mlp(device, 512, 32, 512, extras=["gate", "up_bias"])
    block = trainable(block, ["up", "down", "gate", "up_bias"])
    output_gradient = torch.randn_like(block["x"])
    expected = reference_gradients(block, output_gradient)
    whole, many = [slice(None)], _recompute._cut(512, 64)

    def errors(*chunks):
        monkeypatch.setattr(_recompute, "choose_chunks", lambda *_: _recompute.Chunks(*chunks))
        leaves = [block[name] for name in expected]
        found = torch.autograd.grad(tilepipe.mlp(**block), leaves, output_gradient)
        return torch.tensor([*map(relative_error, found, expected.values())])

    limits = 1.3 * errors(whole, whole)
    assert (errors(many, whole) < limits).all()
    assert (errors(whole, many) < limits).all()


@pytest.mark.parametrize(
    ("tokens", "wanted", "counts"),
    [
        (16384, ["x", "up", "gate", "down"], (1, 7)),
        (16384, ["x"], (8, 1)),
        (1 << 20, ["x", "up", "gate", "down"], (8, 1)),
        (512, ["x", "up", "gate", "down"], (1, 1)),
    ],
)
def test_the_cut_runs_the_way_that_needs_the_smaller_sums(tokens, wanted, counts):
    weight = torch.empty(14336, 4096, device="meta")
    tensors = {"up": weight, "gate": weight, "down": weight.T}
    assert tuple(map(len, _recompute.choose_chunks(tokens, tensors, wanted))) == counts


@pytest.mark.usefixtures("_each_cut")
def test_views_and_shared_tensors(device):
    """[batch, sequence, hidden] that is also the residual, merged and [in, out] weights, a sum."""
    block = random_mlp(device, 24, 64, 96)
    leaves = [block["x"].view(4, 6, 64), torch.cat([block["gate"], block["up"]]), block["down"].T]

    def gradients(function, leaves):
        x, gate_up, down = leaves = [each.clone().requires_grad_() for each in leaves]
        x, (gate, up) = x.transpose(0, 1), gate_up.chunk(2)
        return torch.autograd.grad(function(x, gate, up, down.T).sum(), leaves)

    def ours(x, gate, up, down):
        return tilepipe.mlp(x, up, down, gate=gate, activation="silu", residual=x)

    def plain(x, gate, up, down):
        return x + (ACTIVATIONS["silu"](x @ gate.T) * (x @ up.T)) @ down.T

    expected = gradients(plain, [each.double() for each in leaves])
    assert max(map(relative_error, gradients(ours, leaves), expected)) < 8e-3


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "frozen", [("up", "gate", "down"), ("up", "gate"), ("down",)], ids="+".join
)
def test_quantised_weights_are_frozen(device, recipe, frozen):
    block = quantized(random_mlp(device, 40, 160, 288, extras=EXTRAS), recipe, names=frozen)
    assert_gradients_right(trainable(block))


def test_quantised_weights_are_frozen_under_compile(device):
    block = quantized(random_mlp(device, 40, 128, 256), "fp8_block")
    assert_gradients_right(trainable(block), compiled(tilepipe.mlp, device))


@pytest.mark.parametrize("sizes", [(0, 16, 24), (5, 16, 0), (1, 1, 1)], ids=str)
def test_the_smallest_sizes(device, sizes):
    block = random_mlp(device, *sizes, extras=EXTRAS, activation="identity", dtype=torch.float16)
    if 0 in sizes:
        block["norm_weight"] = random_values(sizes[1], device=device, dtype=torch.float16)
    assert_gradients_right(trainable(block))


def test_the_forward_pass_keeps_only_its_inputs(device):
    block, saved = trainable(random_block("mlp", device, 6)), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tilepipe.mlp(**block)
    kept = set(TENSORS) - {"residual", "down_bias"}
    assert {each.data_ptr() for each in saved} == {block[name].data_ptr() for name in kept}


def test_a_changed_input_is_noticed(device):
    block = trainable(random_mlp(device, 6), ["up"])
    result = tilepipe.mlp(**block)
    block["x"].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_out_may_be_x(device, compiles):
    def in_place(x, residual, **rest):
        state = x * 1
        tilepipe.mlp(state, residual=residual, out=state, **rest)
        return state

    function = compiled(in_place, device) if compiles else in_place
    assert_gradients_right(trainable(random_block("mlp", device, 40)), function)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_fp32_leaves_under_autocast(device, compiles):
    block = trainable(map_tensors(torch.Tensor.float, random_block("mlp", device, 40)))
    function = compiled(tilepipe.mlp, device) if compiles else tilepipe.mlp
    assert_gradients_right(block, torch.autocast(device, torch.float16)(function), torch.float16)


def test_a_backward_pass_under_autocast_keeps_its_dtype(device):
    block = trainable(random_mlp(device, 40, dtype=torch.float16))
    outside = torch.autocast(device, enabled=False)(tilepipe.mlp)
    with torch.autocast(device, torch.bfloat16):
        assert_gradients_right(block, outside)


def test_one_compiled_graph_trains_at_every_token_count(device):
    function = compiled(tilepipe.mlp, device, dynamic=True)
    block = map_tensors(torch.clone, random_block("mlp", device, 40))
    assert_gradients_right(trainable(block), function)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_gradients_right(trainable(with_tokens("mlp", block, 77)), function)


def test_training_in_reduce_overhead_mode(hopper):
    function = compiled(tilepipe.mlp, hopper, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        block = map_tensors(torch.clone, random_block("mlp", hopper, 40))
        assert_gradients_right(trainable(block), function)


def test_opcheck_with_gradients(device):
    block = trainable(map_tensors(torch.clone, random_block("mlp", device, 6)))
    with OperatorCalls() as recorded:
        tilepipe.mlp(**block).sum().backward()
    forward, (operator, arguments, keywords) = recorded.calls
    backward = operator, map_tensors(torch.Tensor.detach, arguments), keywords
    for call in (forward, backward):
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_the_same_input_gives_the_same_bits(device):
    block = trainable(random_block("mlp", device, 40))
    result, leaves = tilepipe.mlp(**block), [block[name] for name in TENSORS]
    output_gradient = torch.randn_like(result)
    runs = [torch.autograd.grad(result, leaves, output_gradient, retain_graph=True) for _ in "ab"]
    for first, second in zip(*runs, strict=True):
        assert_same_bits(first, second)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_fused_step_at_every_value(device, activation):
    values = torch.arange(-(1 << 15), 1 << 15, device=device).short().view(torch.bfloat16)
    values = values[values.abs() < 1e18][None]
    up, hidden = placed(values), placed(torch.ones_like(values))
    _core.activation_gradient(activation, up, None, hidden, True)
    exact = values.double().requires_grad_()
    expected = ACTIVATIONS[activation](exact)
    (slope,) = torch.autograd.grad(expected.sum(), exact)
    # A GPU may take a subnormal for zero, which only ReLU's slope would show.
    normal = (values == 0) | (values.abs() > 1e-37)
    for found, wanted in [(hidden, expected), (up, slope)]:
        assert_guards_intact(found)
        torch.testing.assert_close(found.double()[normal], wanted[normal], rtol=4e-3, atol=4e-6)


def test_the_fused_step_refuses_what_it_cannot_write():
    up, gate, hidden = torch.ones(3, 8, 8, dtype=torch.bfloat16)
    bad = [(up, gate[1:], hidden), (up, gate, hidden.T), (up, gate, up), (up, hidden, hidden)]
    for matrices in bad:
        with pytest.raises(ValueError, match="contiguous rows and lie apart"):
            _core.activation_gradient("silu", *matrices, True)
    assert all((bits(each) == 0x3F80).all() for each in itertools.chain(*bad))
