"""moe's gradients against FP64, and a forward pass that does not depend on them."""

import pytest
import torch

import tilepipe
from backends import require_hopper
from blocks import ACTIVATIONS, DTYPES, assert_same_bits
from experts import GPT_OSS, moe_reference, moe_with_rows, random_moe, rerouted, stacked
from fp8_blocks import RECIPES, quantized
from gradients import assert_gradients_right, leaves_of, trainable
from graphs import capture
from operators import OperatorCalls, compiled, map_tensors
from tilepipe import _expert_rows, _recompute_experts

BIASES = ["gate_up_bias", "down_bias"]
TENSORS = ["x", "gate_up", "down", "expert_weights", *BIASES]


@pytest.fixture(params=["cpu-loop", "cpu-grouped", "cuda-loop", "cuda-grouped"])
def place(request, monkeypatch):
    """A device, with either way to multiply. The CPU's grouped GEMM checks strides as a GPU's."""
    device, way = request.param.split("-")
    if device == "cuda":
        require_hopper()
    elif way == "grouped" and torch.__version__ < "2.9":
        pytest.skip("this torch has no grouped GEMM for the CPU")
    if (device, way) != ("cuda", "grouped"):
        monkeypatch.setattr(_expert_rows, "has_grouped_kernel", lambda _x: way == "grouped")
    # Memory that nothing has written then holds NaN.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield device
    torch.use_deterministic_algorithms(False)


def small(device, tokens=40, **keywords):
    return map_tensors(torch.clone, random_moe(device, tokens, 64, 96, biases=BIASES, **keywords))


def assert_right(block, function=tilepipe.moe, names=TENSORS, **keywords):
    block = trainable(block, [name for name in names if name in block])
    assert_gradients_right(block, function, reference=moe_reference, **keywords)


def gradients_of(block, output_gradient):
    leaves = leaves_of(block)
    found = torch.autograd.grad(tilepipe.moe(**block), list(leaves.values()), output_gradient)
    return dict(zip(leaves, found, strict=True))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("gated", [True, False], ids=["gated", "plain"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(place, activation, gated, dtype):
    assert_right(small(place, activation=activation, gated=gated, dtype=dtype))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "gating", [{"limit": 1.5}, {"alpha": 1.702}, {"up_offset": 1.0}, GPT_OSS | {"limit": 1.5}]
)
def test_clamped_gating(place, gating, interleaved):
    """The first layer's results are exact, so that none is rounded across the limit."""
    block = small(place, interleaved=interleaved, **gating)
    for name, step in [("x", 1), ("gate_up", 1 / 8), ("gate_up_bias", 1 / 8)]:
        block[name] = (block[name] / step).round() * step
    assert_right(block)


@pytest.mark.parametrize("biases", [[], BIASES], ids=["bare", "biased"])
@pytest.mark.parametrize("sizes", [(37, 43, 101, 29), (1, 64, 36, 64), (50, 40, 1, 9)])
def test_any_width(place, sizes, biases):
    assert_right(random_moe(place, *sizes[:3], outputs=sizes[3], biases=biases, dtype=torch.half))
    if 1 not in sizes:  # So few values would not average out the rounding of BF16.
        assert_right(random_moe(place, *sizes[:3], outputs=sizes[3], biases=biases))


@pytest.mark.parametrize("layout", ["in_out", "spaced", "experts_inside"])
def test_any_layout(place, layout):
    block = random_moe(place, 40, 64, 96)
    block["x"] = block["x"].T.contiguous().T
    assert_right(block | {name: stacked(block[name], layout) for name in ("gate_up", "down")})


@pytest.mark.parametrize("name", TENSORS)
def test_any_tensors_may_be_frozen(place, name):
    assert_right(small(place), names=[name])


@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
def test_skipped_and_repeated_ids(place, ids):
    block = small(place, top_k=3)
    block["expert_ids"] = torch.randint(-2, 7, (40, 3), device=place, dtype=ids)
    block["expert_ids"][0] = torch.iinfo(ids).max
    is_skipped = (block["expert_ids"] < 0) | (block["expert_ids"] >= 4)
    block["expert_weights"] = block["expert_weights"].bfloat16().masked_fill(is_skipped, torch.nan)
    block["x"][0] = torch.nan
    assert_right(block)


def test_an_idle_expert_gets_zeros_whatever_it_holds(place):
    block = moe_with_rows(place, [0, 17, 0, 0, 1, 130, 0], 64, 96, biases=BIASES)
    idle = [0, 2, 3, 6]
    for name in ("gate_up", "down", *BIASES):
        block[name][idle] = torch.nan
    assert_right(block)
    found = gradients_of(trainable(block, ["gate_up", "down", *BIASES]), block["x"])
    assert not any(each[idle].any() for each in found.values())


@pytest.mark.parametrize("empty", ["tokens", "top_k", "choices", "intermediate"])
def test_nothing_to_multiply(place, empty):
    sizes = {"tokens": 5, "intermediate": 16, "top_k": 2}
    block = random_moe(place, hidden=16, **sizes | ({empty: 0} if empty in sizes else {}))
    if empty == "choices":
        block["expert_ids"].fill_(-1)
    found = gradients_of(trainable(block, TENSORS[:4]), block["x"])
    for name, gradient in found.items():
        assert torch.equal(gradient, torch.zeros_like(block[name]))


def test_more_experts_than_a_grouped_gemm_takes(place):
    assert_right(random_moe(place, 40, 16, 16, experts=1024))


@pytest.mark.parametrize("leading", [(4, 10), (40,)], ids=["like_x", "flat"])
def test_leading_dimensions_and_the_gradient_of_a_sum(device, leading):
    block = trainable(small(device), TENSORS)
    expected = gradients_of(block, torch.ones_like(block["x"]))
    shaped = {name: block[name].view(*leading, 2) for name in ("expert_ids", "expert_weights")}
    tilepipe.moe(**block | shaped | {"x": block["x"].view(4, 10, 64)}).sum().backward()
    for name, gradient in expected.items():
        assert torch.equal(block[name].grad, gradient)


@pytest.mark.parametrize("in_parts", [False, True], ids=["whole", "in_parts"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_quantised_weights_are_frozen(place, monkeypatch, recipe, in_parts):
    if in_parts:
        monkeypatch.setattr(_recompute_experts, "_DEQUANTIZED_BYTES", 1)
    block = quantized(random_moe(place, 40, 160, 192, biases=BIASES), recipe)
    assert_right(block, names=["x", "expert_weights", *BIASES])


def test_the_forward_pass_keeps_its_bits_and_only_its_inputs(device):
    block, saved = small(device, **GPT_OSS), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        result = tilepipe.moe(**trainable(block, TENSORS))
    assert_same_bits(result.detach(), tilepipe.moe(**block))
    inputs = [block[name].data_ptr() for name in (*TENSORS, "expert_ids")]
    assert sorted(each.data_ptr() for each in saved) == sorted(inputs)


@pytest.mark.parametrize("name", ["expert_ids", "down"])
def test_a_changed_input_is_noticed(device, name):
    block = trainable(small(device), ["x"])
    result = tilepipe.moe(**block)
    block[name].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_second_derivative_raises(device):
    block = trainable(small(device), ["x", "down"])
    (gradient,) = torch.autograd.grad(tilepipe.moe(**block).sum(), block["x"], create_graph=True)
    with pytest.raises(RuntimeError, match=r"tilepipe\.moe has no second derivative"):
        (gradient.sum() + block["down"].sum()).backward()


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_out_may_be_x(device, compiles):
    def in_place(x, **rest):
        state = x * 1
        tilepipe.moe(state, out=state, **rest)
        return state

    assert_right(small(device), compiled(in_place, device) if compiles else in_place)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_fp32_leaves_under_autocast(device, compiles):
    block = small(device)
    block |= {name: block[name].float() for name in TENSORS}
    function = compiled(tilepipe.moe, device) if compiles else tilepipe.moe
    assert_right(block, torch.autocast(device, torch.float16)(function), dtype=torch.float16)


def test_a_backward_pass_under_autocast_keeps_its_dtype(device):
    block = small(device, dtype=torch.float16)
    with torch.autocast(device, torch.bfloat16):
        assert_right(block, torch.autocast(device, enabled=False)(tilepipe.moe))


def test_one_compiled_graph_trains_at_every_token_count(device):
    function = compiled(tilepipe.moe, device, dynamic=True)
    assert_right(small(device), function)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_right(small(device, 77), function)


def test_opcheck_with_gradients(device):
    with OperatorCalls() as recorded:
        tilepipe.moe(**trainable(small(device, 6, **GPT_OSS), TENSORS)).sum().backward()
    forward, (operator, arguments, keywords) = recorded.calls
    backward = operator, map_tensors(torch.Tensor.detach, arguments), keywords
    for call in (forward, backward):
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def test_training_in_reduce_overhead_mode(hopper):
    function = compiled(tilepipe.moe, hopper, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_right(small(hopper), function)


@pytest.mark.parametrize("widths", [(64, 96), (43, 101)])
def test_a_captured_step_follows_the_routing(hopper, widths):
    """So it never waits for the host, and the same input gives the same bits."""
    block = random_moe(hopper, 40, *widths, biases=BIASES, interleaved=True, **GPT_OSS)
    output_gradient = torch.randn_like(block["x"])

    def step():
        return gradients_of(trainable(block, TENSORS), output_gradient)

    step()
    graph, found = capture(step)
    for name, value in rerouted(block).items():
        if name in ("x", "expert_ids", "expert_weights"):
            block[name].copy_(value)
    graph.replay()
    for name, gradient in step().items():
        assert torch.equal(found[name], gradient), name


def test_a_step_that_must_read_the_routing_refuses_a_capture(hopper):
    block = small(hopper, dtype=torch.float16)
    with pytest.raises(RuntimeError, match="must read the routing on the host"):
        capture(lambda: gradients_of(trainable(block, TENSORS), block["x"]))
