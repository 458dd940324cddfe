"""`layer` with a block of experts: in one launch of the decode kernel, and in several."""

import dataclasses
import importlib
import itertools

import pytest
import torch

import tilepipe
from backends import HOPPER_KERNELS, OWN_KERNELS, Backend
from blocks import DTYPES, assert_close, assert_same_bits
from expert_layers import LOGIT_SLACK, ROUTERS, random_expert_layer
from experts import GPT_OSS
from graphs import capture
from guards import placed
from layers import (
    PARTS,
    USUAL,
    assert_layer_right,
    assert_results_close,
    layer_guarded,
    layer_reference,
    map_layer,
    route,
    run_layer,
)
from tilepipe import Linear, Mlp, Moe, Router, _testing

# Each further rounding of the block's result adds to the error.
SLACK = 1.5


@pytest.fixture(params=[*(f"cpu-{k}" for k in HOPPER_KERNELS), *(f"cuda-{k}" for k in OWN_KERNELS)])
def backend(request):
    return Backend.named(request.param)


def check(backend, tokens, *sizes, slack=SLACK, **keywords):
    call = random_expert_layer(backend.device, tokens, *sizes, **keywords)
    return assert_layer_right(call, slack, options=backend.options)


@pytest.mark.parametrize("tokens", [1, 2, 7, 16, 33, 64, 65, 150])
def test_any_token_count(backend, tokens):
    check(backend, tokens, shared="gated")


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("router", ROUTERS.values(), ids=ROUTERS)
def test_each_router(backend, router, dtype):
    check(backend, 5, experts=24, top_k=3, router=router, dtype=dtype)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (3, 3), (129, 2), (260, 3), (520, 2)])
def test_any_number_of_experts(backend, experts, top_k):
    check(backend, 3, 72, 24, experts=experts, top_k=top_k)


@pytest.mark.parametrize(("hidden", "width"), [(8, 8), (100, 51), (520, 264), (64, 1100)])
def test_any_widths(backend, hidden, width):
    check(backend, 9, hidden, width, experts=3, shared="plain", slack=2)


@pytest.mark.parametrize("shared", [None, "plain", "gated"])
@pytest.mark.parametrize(
    "parts", [(), ("norm",), ("residual", "block_norm"), USUAL, PARTS], ids="+".join
)
def test_each_choice_of_parts(backend, parts, shared):
    check(backend, 6, parts=parts, shared=shared, biased=True, projected=(64, 40, 24))


@pytest.mark.parametrize(
    "moe",
    [
        {"gated": False},
        {"biases": ["gate_up_bias"]},
        {"biases": ["gate_up_bias", "down_bias"], "interleaved": True, **GPT_OSS},
    ],
    ids=["ungated", "biased", "gpt_oss"],
)
def test_each_kind_of_expert(backend, moe):
    check(backend, 6, moe=moe, shared="plain", limit=1.0)


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "fp8_block", "mxfp8"])
def test_fp8_experts(backend, recipe):
    rounds = backend.options.kernel != "decode" and recipe != "mxfp8"
    check(backend, 5, 256, 128, recipe=recipe, shared="plain", slack=12 if rounds else SLACK)


def test_an_expert_map_leaves_out_other_ranks_experts(backend):
    local = torch.tensor([-1, 2, -1, 0, -1, -1, 1, -1], dtype=torch.int32, device=backend.device)
    for expert_map in (local, torch.full_like(local, -1)):
        check(backend, 9, experts=3, moe={"expert_map": expert_map})


def test_a_tie_goes_to_the_lower_index(backend):
    for router in (ROUTERS["softmax"], ROUTERS["best_of_groups"]):
        call = random_expert_layer(backend.device, 4, experts=72, top_k=3, router=router)
        call["block"].router.weight.zero_()
        call["block"].gate_up[3:] = torch.nan
        assert_layer_right(call, SLACK, options=backend.options)


@pytest.mark.parametrize("router", ["softmax", "best_two_of_groups"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_row_harms_no_other(backend, value, router):
    call = random_expert_layer(
        backend.device, 5, experts=32, router=ROUTERS[router], shared="gated"
    )
    clean = layer_guarded(call, options=backend.options)
    call["x"][2, 5] = value
    for result, wanted in zip(layer_guarded(call, options=backend.options), clean, strict=True):
        assert not result[2].isfinite().any()
        assert_same_bits(result[[0, 1, 3, 4]], wanted[[0, 1, 3, 4]])


@pytest.mark.parametrize("name", ["x", "residual"])
def test_the_new_residual_may_replace_an_input(backend, name):
    call = random_expert_layer(backend.device, 9, attended=192, shared="plain")
    call[name] = placed(call[name])
    expected = layer_reference(call)
    results = layer_guarded(call, first_out=call[name], options=backend.options)
    assert_results_close(results, expected, SLACK)


def test_every_scheduler_and_count_of_blocks_gives_the_same_bits(backend):
    if backend.options.kernel != "decode":
        pytest.skip("only the decode kernel takes the layer as one launch")
    call = random_expert_layer(backend.device, 6, experts=16, shared="gated")
    plan = _testing.route(**call, options=backend.options).plan
    expected = assert_layer_right(call, SLACK, plan=plan)
    ways = itertools.product(["auto", "dynamic", "single_tile"], [None, 4, 1000], [True, False])
    for scheduler, workers, pipelined in ways:
        options = tilepipe.Options(scheduler=scheduler, pipelined=pipelined)
        results = layer_guarded(call, plan=plan, options=options, workers=workers)
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)


@pytest.mark.parametrize("dropped", [0, 1], ids=["logits", "choice"])
def test_a_choice_that_never_comes_gives_nan_and_an_error(backend, dropped):
    if backend.options.kernel != "decode":
        pytest.skip("only the decode kernel waits for the choice")
    # A row of NaN chooses the first experts, which this map leaves out.
    local = torch.tensor([-1] * 4 + [0, 1, 2, 3], dtype=torch.int32, device=backend.device)
    call = random_expert_layer(backend.device, 3, parts=(), experts=4, moe={"expert_map": local})
    options = tilepipe.Options(kernel="decode", timeout_s=0.05, on_timeout="nan")
    stages = [{"tile_width": 64}] * 3
    plan = {"decode": True, "cluster_size": 4, "stages": stages}
    # The router has one tile, and the next ticket chooses.
    (result,) = layer_guarded(call, options=options, plan=plan, dropped_ticket=dropped)
    with pytest.raises(TimeoutError):
        tilepipe.check()
    assert result.isnan().all()
    assert_layer_right(call, SLACK, options=backend.options)


def test_a_workspace_serves_fewer_tokens(backend):
    call = random_expert_layer(backend.device, 70, shared="gated")
    calls = [call | {"x": call["x"][:n], "residual": call["residual"][:n]} for n in range(71)]
    for options in (None, backend.options):
        sizes = [_testing.workspace_size(**each, options=options) for each in calls]
        assert sizes == sorted(sizes)


@pytest.mark.parametrize("tokens", [1, 16, 100])
def test_a_graph_follows_the_routing(hopper, tokens):
    call = random_expert_layer(hopper, tokens, experts=32, top_k=4, shared="gated")
    graph, results = capture(lambda: run_layer(call))
    for _ in range(20):
        call["x"].normal_()
        graph.replay()
        for result, wanted in zip(results, run_layer(call), strict=True):
            assert_same_bits(result, wanted)


def test_it_compiles_and_autocasts():
    call = random_expert_layer("cpu", 5, router=ROUTERS["sigmoid"], shared="gated")
    expected = run_layer(call)
    compiled = torch.compile(run_layer, fullgraph=True, backend="aot_eager")(call)
    with torch.autocast("cpu", torch.bfloat16):
        cast = run_layer(map_layer(torch.Tensor.float, call))
    for results in (compiled, cast):
        for result, wanted in zip(results, expected, strict=True):
            assert_same_bits(result, wanted)


@pytest.mark.parametrize(
    ("router", "moe", "error", "message"),
    [
        ({"top_k": 9}, {}, ValueError, "router.top_k is 9, but must be from 1 to the 8 experts"),
        ({"top_k": 0}, {}, ValueError, "router.top_k is 0"),
        ({"top_k": 2.0}, {}, TypeError, "top_k"),
        ({"groups": 3}, {}, ValueError, "router.groups is 3, but must divide the 8 experts"),
        ({"groups": 2, "top_groups": 3}, {}, ValueError, "router.top_groups is 3"),
        ({"groups": 8}, {}, ValueError, "router.top_k is 2, but must be from 1 to the 1 experts"),
        ({"scoring": "tanh"}, {}, ValueError, "scoring is 'tanh'"),
        ({"scale": torch.inf}, {}, ValueError, "router.scale is inf"),
        ({"choice_bias": torch.zeros(7)}, {}, ValueError, "router.choice_bias has 7 values"),
        ({"weight": torch.zeros(7, 192).bfloat16()}, {}, ValueError, "block.gate_up has 8 experts"),
        ({"weight": torch.zeros(8, 64).bfloat16()}, {}, ValueError, r"router.weight is \[8, 64\]"),
        ({}, {"expert_map": torch.zeros(7).int()}, ValueError, "block.expert_map has 7 values"),
        ({}, {"expert_map": torch.zeros(8).long()}, TypeError, "expert_map is torch.int64"),
        ({}, {"shared_gate": Linear(torch.zeros(1, 192).bfloat16())}, ValueError, "needs shared"),
        ({}, {"shared": 3}, TypeError, "block.shared"),
    ],
)
def test_bad_input_is_refused_by_name(router, moe, error, message):
    call = random_expert_layer("cpu", 2)
    router = dataclasses.replace(call["block"].router, **router)
    call["block"] = dataclasses.replace(call["block"], router=router, **moe)
    with pytest.raises(error, match=message):
        run_layer(call)


def _mlp(module):
    weights = module.up_proj.weight, module.down_proj.weight
    return Mlp(*weights, gate=module.gate_proj.weight, activation="silu")


def _moe(module, router, **keywords):
    weights = module.experts.gate_up_proj, module.experts.down_proj
    return Moe(*weights, activation="silu", router=router, **keywords)


def _softmax(module):
    return _moe(module, Router(module.gate.weight, 3))


def _qwen3_next(module):
    gate = Linear(module.shared_expert_gate.weight)
    return dataclasses.replace(
        _softmax(module), shared=_mlp(module.shared_expert), shared_gate=gate
    )


def _deepseek(module):
    router = Router(
        module.gate.weight,
        3,
        scoring="sigmoid",
        choice_bias=module.gate.e_score_correction_bias,
        groups=4,
        top_groups=2,
        scale=2.5,
    )
    return _moe(module, router, shared=_mlp(module.shared_experts))


def _gpt_oss(module):
    experts = module.experts
    return Moe(
        experts.gate_up_proj.mT,
        experts.down_proj.mT,
        activation="silu",
        router=Router(module.router.weight, 3, bias=module.router.bias),
        gate_up_bias=experts.gate_up_proj_bias,
        down_bias=experts.down_proj_bias,
        interleaved=True,
        **GPT_OSS,
    )


GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
FAMILIES = {
    "qwen3_moe": ("Qwen3MoeSparseMoeBlock", {"num_experts": 16}, _softmax),
    "mixtral": ("MixtralSparseMoeBlock", {"num_local_experts": 16}, _softmax),
    "gpt_oss": ("GptOssMLP", {"num_local_experts": 16}, _gpt_oss),
    "deepseek_v3": ("DeepseekV3MoE", GROUPED, _deepseek),
    "glm4_moe": ("Glm4MoeMoE", GROUPED, _deepseek),
    "qwen3_next": ("Qwen3NextSparseMoeBlock", {"num_experts": 16}, _qwen3_next),
}


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_it_matches_transformers(backend, family):
    transformers = pytest.importorskip("transformers")
    name, sizes, describe = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=128,
        intermediate_size=64,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=96,
        num_experts_per_tok=3,
        norm_topk_prob=True,
        experts_implementation="eager",
        **sizes,
    )
    modeling = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module = getattr(modeling, name)(config).eval().to(backend.device)
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.copy_((torch.randn_like(tensor) / 11).bfloat16())
    block = map_layer(torch.Tensor.bfloat16, {"block": describe(module)})["block"]
    x = torch.randn(200, 128, device=backend.device).bfloat16()
    x = x[route(x.double(), block.router, LOGIT_SLACK)[2]][:12]
    expected = module(x[None].float())
    expected = (expected[0] if isinstance(expected, tuple) else expected)[0]
    result, _ = tilepipe.layer(x, None, norm=None, block=block, options=backend.options)
    assert len(x) == 12
    assert_close(result, x.double() + expected, SLACK)
    assert (result.double() - x - expected).norm() < 0.03 * expected.norm()
