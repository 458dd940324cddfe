"""`layer` is right with any parts, formats and layouts, on the decode kernel and beyond it."""

import dataclasses
import io
import itertools
import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import tilepipe
from blocks import ACTIVATIONS, CLAMP, DTYPES, assert_same_bits, bits
from fp8_blocks import FORMATS, RECIPES
from guards import LAYOUTS, placed
from layers import (
    PARTS,
    USUAL,
    assert_layer_right,
    assert_results_close,
    flat_results,
    layer_guarded,
    layer_reference,
    map_layer,
    random_layer,
    run_layer,
)
from operators import OperatorCalls, compiled
from tilepipe import Linear, Norm

few_and_many = pytest.mark.parametrize("tokens", [5, 70])
each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
# Beyond 64 tokens, each FP8 layer rounds its input to E4M3.
ROUNDED_SLACK = 10


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 9, 16, 17, 32, 33, 63, 64, 65, 200])
@each_dtype
def test_any_token_count(device, tokens, dtype):
    call = random_layer(device, tokens, dtype=dtype, biased=True)
    for result, guarded in zip(run_layer(call), assert_layer_right(call), strict=True):
        assert_same_bits(result, guarded)


@few_and_many
@each_dtype
def test_every_choice_of_parts(device, tokens, dtype):
    for chosen in itertools.product([False, True], repeat=len(PARTS)):
        parts = list(itertools.compress(PARTS, chosen))
        call = random_layer(device, tokens, 64, 72, 40, 48, parts=parts, dtype=dtype, offset=1.0)
        assert_layer_right(call)


@few_and_many
def test_every_route(backend, tokens):
    call = random_layer(backend.device, tokens, projected=(64, 32), parts=PARTS, limit=1.0)
    assert_layer_right(call, options=backend.options)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_and_format(device, seed):
    choose = random.Random(seed).choice
    sizes = [1, 7, 24, 64, 65, 127, 200, 257, 520]
    call = random_layer(
        device,
        choose(range(1, 65)),
        *(choose(sizes[2:]) for _ in range(3)),
        tuple(choose(sizes[1:]) for _ in range(choose([1, 2, 3, 4]))),
        parts=[part for part in PARTS if choose([True, part in USUAL, False])],
        dtype=choose(list(DTYPES.values())),
        recipes=[choose([None, *RECIPES]) for _ in range(4)],
        format=choose(list(FORMATS)),
        biased=choose([False, True]),
        gated=choose([False, True]),
        activation=choose(["silu", "gelu", "gelu_tanh", "relu", "identity"]),
    )
    assert_layer_right(call, slack=1.5)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("tokens", [1, 20, 64, 130])
def test_fp8_weights_round_no_activation_up_to_64_tokens(device, recipe, tokens):
    call = random_layer(device, tokens, 256, 384, 640, 256, recipes=[recipe] * 4)
    assert_layer_right(call, slack=1 if tokens <= 64 else ROUNDED_SLACK)


@few_and_many
def test_a_gate_in_another_format_than_up(device, tokens):
    call = random_layer(device, tokens, recipes=[None, "fp8_row", None, None])
    other = random_layer(device, tokens, recipes=[None, "mxfp8", None, None])
    call["block"] = dataclasses.replace(call["block"], gate=other["block"].gate)
    assert_layer_right(call)


@few_and_many
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_clamp(device, tokens, activation):
    assert_layer_right(random_layer(device, tokens, activation=activation, biased=True, **CLAMP), 2)


@few_and_many
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, tokens, layout):
    call = random_layer(device, tokens, projected=(72, 40), parts=PARTS, biased=True)
    assert_layer_right(map_layer(lambda each: placed(each, layout), call), layout=layout)


@pytest.mark.parametrize("hidden", [4096 + 8, 9000 + 3])
@few_and_many
def test_rows_longer_than_a_norm_holds_at_once(device, tokens, hidden):
    assert_layer_right(random_layer(device, tokens, hidden, 16, 16, (16, 16), parts=PARTS))
    assert_layer_right(random_layer(device, tokens, hidden, 16, 16, 16))


@few_and_many
@pytest.mark.parametrize("target", ["x", "residual"])
@pytest.mark.parametrize("parts", [USUAL, PARTS, ("residual",)], ids=["usual", "all", "few"])
def test_the_new_residual_may_replace_an_input(device, tokens, target, parts):
    call = random_layer(device, tokens, attended=192, parts=parts)
    assert_layer_right(call, first_out=call[target])


@few_and_many
def test_results_are_new_and_arguments_unchanged(device, tokens):
    call = random_layer(device, tokens, parts=("norm",))
    before = call["x"].clone()
    r, y = tilepipe.layer(**call)
    assert y is None
    assert r.data_ptr() != call["x"].data_ptr()
    assert_same_bits(call["x"], before)


def test_y_has_the_form_of_next_proj(device):
    call = random_layer(device, 6, projected=(64,))
    call |= {name: call[name].unflatten(0, (2, 3)) for name in ("x", "residual")}
    r, (y,) = tilepipe.layer(**call)
    assert (r.shape, y.shape) == ((2, 3, 192), (2, 3, 64))
    assert_same_bits(tilepipe.layer(**call | {"next_proj": call["next_proj"][0]})[1], y)


LEADING_VIEWS = {
    "one_token": lambda tensor: tensor[0, 0],
    "last_position": lambda tensor: tensor[:, -1:],
    "permuted": lambda tensor: tensor.transpose(0, 1),
    "sliced": lambda tensor: tensor[:, 1:4],
    "expanded": lambda tensor: tensor[:1].expand(3, -1, -1),
    "no_tokens": lambda tensor: tensor[:, :0],
}


@pytest.mark.parametrize("view", LEADING_VIEWS.values(), ids=LEADING_VIEWS)
def test_leading_dimensions(device, view):
    call = random_layer(device, 3 * 5, projected=(64, 32))
    call |= {name: view(call[name].view(3, 5, -1)) for name in ("x", "residual")}
    results = run_layer(call)
    assert all(each.is_contiguous() for each in results)
    assert_results_close(results, layer_reference(call))


@pytest.mark.parametrize(
    "sizes", [(0, 64, 64, 64, 64), (3, 64, 0, 64, 64), (3, 64, 64, 0, 64), (3, 64, 64, 64, (0, 8))]
)
def test_sizes_of_zero(device, sizes):
    call = random_layer(device, *sizes, biased=True)
    for result, expected in zip(run_layer(call), layer_reference(call), strict=True):
        assert result.shape == expected.shape
        assert (result.double() - expected).norm() <= 8e-3 * expected.norm()


@few_and_many
@each_dtype
@pytest.mark.parametrize("nan", [-1, 0x7FFF, 0x7FC1])
def test_a_nan_stays_in_its_row(device, tokens, dtype, nan):
    call = random_layer(device, tokens, dtype=dtype)
    clean = layer_guarded(call)
    bits(call["x"])[2, 5] = nan
    others = torch.arange(tokens) != 2
    for result, before in zip(layer_guarded(call), clean, strict=True):
        assert result[2].isnan().all()
        assert_same_bits(result[others], before[others])


@few_and_many
def test_a_large_fp16_residual_times_a_large_weight_does_not_overflow(device, tokens):
    call = random_layer(device, tokens, dtype=torch.float16)
    call["residual"][:, 3] = 30000
    call["norm"].weight[3] = call["next_norm"].weight[3] = 4
    assert_layer_right(call)


@few_and_many
@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_it_compiles_for_any_token_count(device, tokens, recipe):
    call = random_layer(device, tokens, projected=(64, 32), parts=PARTS, recipes=[recipe] * 4)
    weight, projections = call["norm"].weight, call["next_proj"]

    def function(x, residual):
        made_here = {
            "norm": Norm(weight, 0.25),
            "next_proj": tuple(Linear(p.weight) for p in projections),
        }
        return tilepipe.layer(**call | made_here | {"x": x, "residual": residual})

    traced = compiled(function, device, dynamic=True)
    for count in (tokens, 3):
        x, residual = call["x"][:count].clone(), call["residual"][:count].clone()
        expected = flat_results(function(x, residual))
        for result, eager in zip(flat_results(traced(x, residual)), expected, strict=True):
            assert_same_bits(result, eager)


def test_the_operator_passes_opcheck(device):
    call = map_layer(torch.clone, random_layer(device, 4, projected=(64, 32), biased=True))
    with OperatorCalls() as recorded:
        tilepipe.layer(**call)
    ((operator, arguments, keywords),) = recorded.calls
    torch.library.opcheck(operator, arguments, keywords)


@pytest.mark.parametrize("parts", [PARTS, ("next_norm",), ()], ids=["all", "next_norm", "none"])
def test_meta_tensors_give_the_layout_of_the_results(parts):
    call = random_layer("cpu", 4, projected=(64, 32), parts=parts)
    results = run_layer(map_layer(lambda each: each.to("meta"), call))
    for result, real in zip(results, run_layer(call), strict=True):
        assert result.is_meta
        assert (result.shape, result.stride()) == (real.shape, real.stride())
        assert result.dtype == real.dtype


def test_a_tracer_of_real_tensors_records_the_call():
    call = random_layer("cpu", 4, projected=(64, 32))
    traced = make_fx(lambda x: run_layer(call | {"x": x}))(call["x"])
    x = torch.randn_like(call["x"])
    for result, eager in zip(traced(x), run_layer(call | {"x": x}), strict=True):
        assert_same_bits(result, eager)


def test_an_exported_program_is_saved_and_takes_any_token_count(device):
    call = map_layer(torch.clone, random_layer(device, 70, projected=(64, 32)))

    class Module(torch.nn.Module):
        def forward(self, x, residual):
            return run_layer(call | {"x": x, "residual": residual})

    def inputs(tokens):
        return call["x"][:tokens].clone(), call["residual"][:tokens].clone()

    shapes = [{0: torch.export.Dim("tokens")}] * 2
    program = torch.export.export(Module(), inputs(6), dynamic_shapes=shapes, strict=False)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    for tokens in (1, 70):
        for result, eager in zip(loaded(*inputs(tokens)), Module()(*inputs(tokens)), strict=True):
            assert_same_bits(result, eager)


@each_dtype
@pytest.mark.parametrize(("compiles", "recipe"), [(False, None), (False, "fp8_row"), (True, None)])
def test_autocast_casts_every_part(device, compiles, recipe, dtype):
    keywords = {"parts": PARTS, "biased": True, "dtype": dtype, "recipes": [None, recipe] * 2}
    call = random_layer(device, 4, projected=(64, 32), **keywords)
    function = compiled(run_layer, device) if compiles else run_layer
    with torch.autocast(device, dtype):
        results = function(map_layer(torch.Tensor.float, call))
    assert {each.dtype for each in results} == {dtype}
    assert_results_close(results, layer_reference(call))


def assert_backward_raises(results):
    for result in results:
        with pytest.raises(RuntimeError, match=r"tilepipe\.layer has no backward pass"):
            result.sum().backward()


@pytest.mark.parametrize("casts", [False, True], ids=["plain", "autocast"])
def test_a_gradient_of_any_tensor_is_refused_for_every_result(device, casts):
    call = random_layer(device, 4, projected=(64, 32), parts=PARTS, biased=True)
    call, tensors = map_layer(lambda each: each.float() if casts else each.clone(), call), []
    map_layer(tensors.append, call)
    assert len(tensors) == 18
    for tensor in tensors:
        tensor.requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=casts):
            assert_backward_raises(run_layer(call))
            with torch.no_grad():
                assert not any(each.requires_grad for each in run_layer(call))
        tensor.requires_grad_(False)


def test_a_compiled_call_runs_and_only_its_backward_pass_raises(device):
    call = map_layer(torch.clone, random_layer(device, 4))
    call["block"].up.requires_grad_()
    results = compiled(run_layer, device)(call)
    assert_results_close(results, layer_reference(call))
    assert_backward_raises(results[-1:])


def test_a_tangent_is_refused():
    call = random_layer("cpu", 4)
    with forward_ad.dual_level():
        x = forward_ad.make_dual(call["x"].clone(), torch.ones_like(call["x"]))
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            run_layer(call | {"x": x})


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


BAD_PARTS = [
    ({"out_proj": Linear(zeros(192, 8))}, ValueError, r"out_proj.weight is \[192, 8\].*256"),
    ({"out_proj": Linear(zeros(192, 256), zeros(3))}, ValueError, "out_proj.bias has 3 values"),
    ({"out_proj": zeros(192, 256)}, TypeError, "out_proj is of type Tensor.*tilepipe.Linear"),
    ({"out_proj": Linear(None)}, TypeError, "out_proj.weight is of type NoneType"),
    ({"out_proj": None}, ValueError, r"block.up is \[320, 192\].*256"),
    ({"residual": zeros(4, 8)}, ValueError, r"residual is \[4, 8\].*\[4, 192\]"),
    ({"norm": Norm(zeros(8))}, ValueError, "norm.weight has 8 values, but must have 192"),
    ({"norm": Norm(zeros(192), eps=-1)}, ValueError, "norm.eps is -1"),
    ({"next_norm": Norm(zeros(192), offset=float("inf"))}, ValueError, "next_norm.offset is inf"),
    (
        {"block_norm": Norm(zeros(192, dtype=torch.float16))},
        TypeError,
        "block_norm is torch.float16",
    ),
    ({"block": None}, TypeError, "block is of type NoneType.*tilepipe.Mlp"),
    (
        {"block": tilepipe.Mlp(zeros(8, 192), zeros(64, 8), activation="relu")},
        ValueError,
        r"block.down is \[64, 8\].*\[192, 8\]",
    ),
    (
        {"block": tilepipe.Mlp(zeros(8, 192), zeros(192, 8), activation="relu", limit=1)},
        ValueError,
        "limit, alpha or up_offset was given, but needs a gate",
    ),
    ({"next_proj": ()}, ValueError, "next_proj is empty"),
    ({"next_proj": (Linear(zeros(8, 192)),) * 5}, ValueError, "next_proj has 5 projections"),
    (
        {"next_proj": (Linear(zeros(8, 192)), Linear(zeros(8, 16)))},
        ValueError,
        r"next_proj\[1\].weight is \[8, 16\].*192",
    ),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_PARTS)
def test_bad_input_is_refused_with_the_part_and_its_shape(change, error, message):
    with pytest.raises(error, match=f"tilepipe.layer: {message}"):
        tilepipe.layer(**random_layer("cpu", 4) | change)
