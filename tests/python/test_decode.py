"""The decode kernel's own plans, signals and replays."""

import math

import pytest
import torch

import tilepipe
from backends import SCHEDULERS, require_decode_kernel, sized
from blocks import DTYPES, assert_right, assert_same_bits, bits, random_chain, random_mlp
from fp8_blocks import FORMATS, exact_values, from_values, quantized
from graphs import capture
from guards import poisoned_bytes
from layers import (
    PARTS,
    USUAL,
    assert_layer_right,
    decode_plan,
    layer_guarded,
    random_layer,
    run_layer,
)
from tilepipe import _testing

each_parts = pytest.mark.parametrize("parts", [USUAL, PARTS], ids=["deferred_norms", "row_passes"])


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_decode_kernel()
    return request.param


def slowed(device, stage):
    return {"delayed_stage": stage, "delay_ns": sized(device, cpu=20_000_000, gpu=2_000_000)}


@pytest.mark.parametrize("cluster_size", [1, 2, 4])
@pytest.mark.parametrize("tokens", [1, 7, 16, 27, 64])
@pytest.mark.parametrize("recipe", [None, "fp8_block", "mxfp8"])
def test_every_tiling(device, cluster_size, tokens, recipe):
    sizes = sized(device, cpu=(136, 200, 264, 144), gpu=(1160, 3400, 2184, 1000))
    call = random_layer(device, tokens, *sizes, recipes=[recipe] * 4, biased=True)
    for widths in [(8, 128, 64, 72), (128, 8, 104, 24), (56, 72, 128, 128)]:
        assert_layer_right(call, plan=decode_plan(cluster_size, *widths, window_kib=48))


@pytest.mark.parametrize("window_kib", [1, 192])
def test_eight_layers_through_the_shortest_and_the_longest_window(device, window_kib):
    block = random_chain(device, 12, [sized(device, cpu=200, gpu=3000)] * 9)
    assert_right(block, plan=decode_plan(2, *[40, 128] * 4, window_kib=window_kib))


@each_parts
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers_and_separate_launches_give_the_same_bits(device, scheduler, parts):
    call = random_layer(device, 11, projected=(64, 32, 32), parts=parts)
    expected = assert_layer_right(call)
    for pipelined in (True, False):
        options = tilepipe.Options(scheduler=scheduler, pipelined=pipelined)
        for result, wanted in zip(layer_guarded(call, options=options), expected, strict=True):
            assert_same_bits(result, wanted)


@each_parts
@pytest.mark.parametrize("blocks", [1, 4, 12, 1000])
def test_any_number_of_resident_blocks(device, blocks, parts):
    call = random_layer(device, 9, parts=parts)
    plan = decode_plan(min(blocks, 4), 8, 8, 8, 8)
    assert_layer_right(call, plan=plan, workers=sized(device, cpu=min(blocks, 40), gpu=blocks))


@each_parts
@pytest.mark.parametrize("stage", range(5))
def test_a_slow_stage_is_waited_for(device, stage, parts):
    call = random_layer(device, 9, parts=parts)
    plan = decode_plan(2, 64, 128, 64, 64)
    assert_layer_right(call, plan=plan, workers=32, **slowed(device, stage))


@pytest.mark.parametrize("limit", [2**31, 2**32], ids=["2^31", "2^32"])
def test_the_epoch_may_wrap(device, limit):
    """The producers are slow, so a flag that wrongly looks published lets poison through."""
    call = random_layer(device, 9)
    forced = {"plan": decode_plan(2, 64, 128, 64, 64), "workers": 32, **slowed(device, 0)}
    for epoch in [limit - 2, *[None] * 4]:
        assert_layer_right(call, epoch=epoch, **forced)


def test_taking_the_wait_out_gives_a_wrong_result(device):
    """This shows that the other tests' poison and delays would catch a missing wait."""
    forced = {"plan": decode_plan(2, 64, 128, 64, 64), "workers": 32, **slowed(device, 0)}
    with pytest.raises(AssertionError, match="wrong values"):
        assert_layer_right(random_layer(device, 9), skip_waits=True, **forced)


@pytest.mark.parametrize(("parts", "ticket"), [(USUAL, 1), (PARTS, 3)], ids=["tile", "row"])
def test_a_task_that_never_ends_gives_nan_and_an_error(device, parts, ticket):
    call = random_layer(device, 9, parts=parts)
    options = tilepipe.Options(timeout_s=0.05, on_timeout="nan")
    plan = decode_plan(2, 64, 128, 64, 64)
    results = layer_guarded(call, options=options, plan=plan, dropped_ticket=ticket)
    assert all(each.isnan().all() for each in results)
    with pytest.raises(TimeoutError, match=r"of layer \d missed its deadline waiting for"):
        tilepipe.check()
    assert_layer_right(call, plan=plan)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recipe", ["fp8_row", "mxfp8"])
def test_every_fp8_code_is_widened_exactly(device, dtype, format, recipe):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(FORMATS[format]).float()
    values = torch.zeros(256, 16, device=device)
    values[torch.arange(256), torch.arange(256) % 16] = codes
    weight = from_values(values, 127 if recipe == "mxfp8" else 1.0, recipe, format)
    result = tilepipe.chain(torch.ones(1, 16, dtype=dtype, device=device), [weight])
    expected = exact_values(weight).sum(1)
    torch.testing.assert_close(result[0].double(), expected, rtol=0, atol=0, equal_nan=True)


def test_a_workspace_serves_fewer_tokens_on_either_kernel(device):
    call = random_layer(device, 65, 64, 64, 64, 64, recipes=["fp8_row"] * 4)
    workspace = poisoned_bytes(_testing.workspace_size(**call), device)
    for tokens in (64, 1):
        fewer = call | {name: call[name][:tokens] for name in ("x", "residual")}
        results = _testing.layer(**fewer, workspace=workspace)
        for result, expected in zip(results, run_layer(fewer), strict=True):
            assert_same_bits(result, expected)


def test_the_planner_takes_it_up_to_64_tokens(device):
    def takes_it(tokens, **keywords):
        plan = _testing.route(**random_mlp(device, tokens), **keywords).plan
        return plan is not None and plan.get("decode", False)

    assert [takes_it(tokens) for tokens in (1, 64, 65)] == [True, True, False]
    assert not takes_it(1, options=tilepipe.Options(kernel="hopper"))


@pytest.mark.parametrize(
    ("recipe", "tokens", "takes_it"),
    [("fp8_block", 32, True), ("fp8_row", 33, False), ("mxfp8", 1, False)],
)
def test_a_quantised_block_takes_it_only_where_it_is_known_to_win(device, recipe, tokens, takes_it):
    block = quantized(random_mlp(device, tokens), recipe)
    assert _testing.route(**block).plan.get("decode", False) == takes_it
    assert _testing.route(**block, options=tilepipe.Options(kernel="decode")).plan["decode"]


@pytest.mark.parametrize("tokens", [1, 64, 65])
def test_fp8_weights_let_hidden_values_pass_the_range_of_fp16(device, tokens):
    def weight(*shape, scale):
        return tilepipe.quantize(torch.randn(shape, device=device) * scale, "fp8_block")

    x = (torch.randn(tokens, 256, device=device) * 60).half()
    gate, up = weight(512, 256, scale=0.6), weight(512, 256, scale=0.6)
    down = weight(256, 512, scale=1e-4)
    hidden = (x.double() @ exact_values(gate).T).relu() * (x.double() @ exact_values(up).T)
    assert hidden.abs().max() > torch.finfo(torch.float16).max
    expected = hidden @ exact_values(down).T
    result = tilepipe.mlp(x, up, down, gate=gate, activation="relu")
    assert (result - expected).norm() < 0.1 * expected.norm()


@each_parts
@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_a_call_is_one_launch(hopper, tokens, dtype, parts):
    recipes = ["fp8_row", "fp8_block", None, "mxfp8"]
    call = random_layer(
        hopper, tokens, 256, 384, 256, (128, 64, 64), parts=parts, dtype=dtype, recipes=recipes
    )
    options = tilepipe.Options(kernel="decode")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        tilepipe.layer(**call, options=options)
        torch.cuda.synchronize()
    kernels = [each.name for each in profile.events() if "tilepipe" in each.name]
    assert len(kernels) == 1
    assert "decode_kernel" in kernels[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokens", "recipe"), [(1, None), (8, "fp8_row"), (33, None), (64, "fp8_block")]
)
def test_a_million_replays_beside_other_work_equal_eager_calls(hopper, tokens, recipe):
    """The four cases make the million. No call has the input of the one before."""
    inputs, calls_in_graph, replays = 7, 250, 1000
    call = random_layer(hopper, tokens, 512, 1024, 512, 768, recipes=[recipe] * 4)
    xs = torch.randn(inputs, *call["x"].shape, device=hopper).bfloat16()
    expected = torch.stack([torch.cat(run_layer(call | {"x": x}), 1) for x in xs])
    turns = torch.arange(calls_in_graph, device=hopper)
    wrong = torch.zeros((), dtype=torch.int64, device=hopper)

    def replayed():
        chosen = turns.add_(1) % inputs
        results = zip(*(run_layer(call | {"x": x}) for x in xs[chosen]), strict=True)
        together = torch.cat([torch.stack(each) for each in results], 2)
        wrong.add_((bits(together) != bits(expected[chosen])).sum())

    graph, _ = capture(replayed)
    other, square = torch.cuda.Stream(), torch.randn(2048, 2048, device=hopper).bfloat16()
    torch.cuda.synchronize()
    for _ in range(replays):
        graph.replay()
        with torch.cuda.stream(other):
            for _ in range(10):
                (square @ square).relu_()
    torch.cuda.synchronize()
    assert turns[0] == replays
    assert wrong == 0
    assert not math.isnan(expected.float().sum())
