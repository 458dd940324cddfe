"""mlp, chain and grouped_gemm with quantised weights."""

import pytest
import torch

import tilepipe
from backends import each_kernel, sized
from blocks import (
    ACTIVATIONS,
    CLAMP,
    DTYPES,
    EXTRAS,
    assert_same_bits,
    call_guarded,
    call_overridden,
    poisoned_output,
    random_chain,
    random_mlp,
    random_values,
)
from experts import assert_groups_close, random_groups
from fp8_blocks import (
    FORMATS,
    PRECISIONS,
    RECIPES,
    ROUNDING_ERROR,
    Reference,
    assert_fp8_right,
    exact_values,
    fp8_chain,
    fp8_mlp,
    quantized,
    random_quantized,
    with_layout,
)
from guards import LAYOUTS, assert_guards_intact, placed, poisoned_bytes
from tilepipe import _testing


@pytest.mark.parametrize("tokens", [3, 140])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_one_layer(tiled_device, recipe, format, tokens, options):
    block = fp8_chain(tiled_device, recipe, tokens, [384, 256], format=format)
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize("extras", [(), ("gate",)], ids=["plain", "gated"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_every_recipe_and_format(tiled_device, recipe, format, dtype, extras, options):
    sizes = sized(tiled_device, cpu=(256, 256), gpu=(512, 1024))
    tokens = 20 if options.kernel == "decode" else sized(tiled_device, cpu=20, gpu=200)
    block = fp8_mlp(tiled_device, recipe, tokens, *sizes, format=format, dtype=dtype, extras=extras)
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_the_result_is_near_that_of_the_dequantised_weights(tiled_device, recipe, options):
    block = random_mlp(tiled_device, 24, 256, 384)
    block |= {name: tilepipe.quantize(block[name], recipe) for name in ("up", "gate", "down")}
    result, unrounded = tilepipe.mlp(**block, options=options), Reference(block, rounds=False)
    if recipe == "mxfp8" or options.kernel == "decode":
        unrounded.assert_matches(result)
        return
    unrounded.assert_matches(result, 2 * ROUNDING_ERROR)
    # The other tests' limit tells rounded activations from 16-bit ones.
    with pytest.raises(AssertionError, match="the relative error is"):
        Reference(block).assert_matches(unrounded.values.to(result.dtype))


@pytest.mark.parametrize("tokens", [32, 33])
def test_by_default_activations_are_rounded_only_beyond_32_tokens(tiled_device, tokens):
    block = fp8_mlp(tiled_device, "fp8_block", tokens, 256, 256)
    Reference(block, rounds=tokens > 32).assert_matches(call_guarded(block))


@each_kernel
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_the_clamp(tiled_device, recipe, options):
    block = fp8_mlp(tiled_device, recipe, 17, 144, 200, extras=EXTRAS)
    assert_fp8_right(block | CLAMP, options=options)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("recipe", ["fp8_row", "mxfp8"])
@each_kernel
def test_biases_and_a_residual(tiled_device, recipe, activation, options):
    block = fp8_mlp(tiled_device, recipe, 17, 144, 200, activation=activation, extras=EXTRAS)
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize("hidden", [131, 256, 20000])
@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_a_norm(tiled_device, recipe, hidden, options):
    tokens, hidden = sized(tiled_device, cpu=(9, min(hidden, 700)), gpu=(140, hidden))
    tokens = 9 if options.kernel == "decode" else tokens
    block = fp8_mlp(tiled_device, recipe, tokens, hidden, 128, extras=("gate", "residual"))
    block["x"] *= torch.logspace(-2, 2, tokens, device=tiled_device)[:, None]
    block |= {"norm_weight": random_values(hidden, device=tiled_device)}
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (7, 31, 33), (9, 129, 127), (65, 144, 257), (129, 200, 72)], ids=str
)
@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_partial_blocks(tiled_device, recipe, sizes, options):
    block = fp8_mlp(tiled_device, recipe, *sizes, outputs=sizes[1] + 3, extras=EXTRAS)
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize("tokens", [1, 8, 16, 33, 64, 65, 128, 200, 777, 1024, 4100])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_large_block(hopper, recipe, tokens):
    block = fp8_mlp(hopper, recipe, tokens, 2048, 5632, extras=("gate", "residual"))
    assert_fp8_right(block)
    if tokens <= 64:
        for kernel in ("hopper", "decode"):
            assert_fp8_right(block, options=tilepipe.Options(kernel=kernel))


@pytest.mark.parametrize("layers", [3, 8])
@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_a_long_chain(tiled_device, recipe, layers, options):
    widths = [136, 256, 72, 300, 128, 144, 200, 64, 129][: layers + 1]
    block = fp8_chain(tiled_device, recipe, 30, widths, activation="identity")
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", PRECISIONS)
@each_kernel
def test_the_layout_changes_no_bit(tiled_device, recipe, layout, options):
    block = fp8_mlp(tiled_device, recipe, 10, 160, 272)
    moved = {name: with_layout(block[name], layout, layout) for name in ("up", "gate", "down")}
    moved["x"] = placed(block["x"], layout)
    result = call_guarded(block | moved, out=poisoned_output(block, layout), options=options)
    assert_same_bits(result, assert_fp8_right(block, options=options))


@pytest.mark.parametrize("recipe", RECIPES)
def test_aligned_weights_are_read_where_they_lie(tiled_device, recipe):
    block = random_mlp(tiled_device, 1, 512, 1024)
    block |= {name: tilepipe.quantize(block[name], recipe) for name in ("up", "gate", "down")}
    transposed = block | {"up": with_layout(block["up"], "transposed")}
    extra = _testing.workspace_size(**transposed) - _testing.workspace_size(**block)
    assert extra == block["up"].data.nbytes


@pytest.mark.parametrize("recipe", RECIPES)
@each_kernel
def test_a_gate_and_up_from_one_tensor(tiled_device, recipe, options):
    gate, up = random_quantized((512, 128), tiled_device, recipe).chunk(2)
    block = fp8_mlp(tiled_device, recipe, 9, 128, 256) | {"gate": gate, "up": up}
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize(
    "recipes",
    [
        ("fp8_row", "fp8_block", "fp8_tensor"),
        ("fp8_block", "fp8_tensor", "fp8_row"),
        ("fp8_tensor", "fp8_row", "fp8_block"),
        ("fp8_block", "fp8_block", None),
        ("mxfp8", "mxfp8", None),
        (None, None, "fp8_block"),
        (None, None, "mxfp8"),
        ("mxfp8", "mxfp8", "fp8_row"),
        ("fp8_row", "fp8_row", "mxfp8"),
    ],
    ids=lambda recipes: "-".join(map(str, recipes)),
)
@each_kernel
def test_each_weight_has_its_own_recipe(tiled_device, recipes, options):
    block = random_mlp(tiled_device, 40, 144, 268, extras=EXTRAS)
    for name, recipe in zip(("gate", "up", "down"), recipes, strict=True):
        if recipe:
            block = quantized(block, recipe, "e5m2" if name == "down" else "e4m3", [name])
    assert_fp8_right(block, options=options)
    assert_fp8_right(block, out=block["residual"], options=options)


@each_kernel
def test_a_chain_may_change_precision_often(tiled_device, options):
    block = random_chain(tiled_device, 20, [128, 144, 72, 200, 136, 64], activation="relu")
    for layer, recipe in {0: "mxfp8", 2: "fp8_row", 3: "fp8_block"}.items():
        shape = block["weights"][layer].shape
        block["weights"][layer] = random_quantized(shape, tiled_device, recipe)
    assert_fp8_right(block, options=options)


@pytest.mark.parametrize(
    ("gate", "up"),
    [
        (None, ("fp8_block", "e4m3")),
        (("fp8_row", "e4m3"), None),
        (("mxfp8", "e4m3"), ("fp8_row", "e4m3")),
        (("fp8_row", "e5m2"), ("fp8_row", "e4m3")),
    ],
    ids=str,
)
def test_a_gate_unlike_up_is_dequantised_with_it(device, gate, up):
    block = random_mlp(device, 12, 144, 200, extras=EXTRAS)
    for name, kind in (("gate", gate), ("up", up)):
        block = quantized(block, *kind, [name]) if kind else block
    assert_fp8_right(block, rounds=False)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_cublaslt_gets_dequantised_weights(device, recipe, dtype):
    block = fp8_mlp(device, recipe, 12, 131, 200, extras=EXTRAS, dtype=dtype)
    assert_fp8_right(block, rounds=False, options=tilepipe.Options(kernel="cublaslt"))


def test_grouped_gemm_dequantises(backend):
    groups = random_groups(backend.device, [(9, 130, 200), (0, 8, 8), (5, 7, 0), (40, 64, 33)] * 2)
    for index, recipe in enumerate([*RECIPES, "mxfp8"]):
        shape = groups["weights"][index].shape
        groups["weights"][index] = random_quantized(shape, backend.device, recipe)
    expected = [x.double() @ exact_values(w).T for x, w in zip(*groups.values(), strict=True)]
    size = _testing.workspace_size(**groups, options=backend.options)
    workspace = poisoned_bytes(size, backend.device)
    results = _testing.grouped_gemm(**groups, options=backend.options, workspace=workspace)
    assert_groups_close(results, expected)
    assert_guards_intact(workspace)


@pytest.mark.parametrize("empty", ["tokens", "hidden", "intermediate", "outputs"])
@pytest.mark.parametrize("recipe", ["fp8_tensor", "mxfp8"])
@each_kernel
def test_an_empty_size(tiled_device, recipe, empty, options):
    sizes = {"tokens": 5, "hidden": 32, "intermediate": 48, "outputs": 24} | {empty: 0}
    assert_fp8_right(fp8_mlp(tiled_device, recipe, **sizes, extras=EXTRAS), options=options)


@pytest.mark.parametrize("pipelined", [True, False], ids=["pipelined", "unpipelined"])
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_out_may_be_x(tiled_device, recipe, pipelined):
    tokens, width = sized(tiled_device, cpu=(130, 144), gpu=(3000, 1024))
    options = tilepipe.Options(pipelined=pipelined)
    one_layer = fp8_chain(tiled_device, recipe, tokens, [width, width])
    assert_fp8_right(one_layer, out=one_layer["x"], options=options)
    for names in (["up", "gate", "down"], ["down"]):
        block = quantized(random_mlp(tiled_device, tokens, width, width), recipe, names=names)
        assert_fp8_right(block | {"residual": block["x"]}, out=block["x"], options=options)


@pytest.mark.parametrize("names", [("up", "gate", "down"), ("up",), ("down",)], ids="-".join)
@pytest.mark.parametrize("recipe", PRECISIONS)
def test_a_workspace_serves_fewer_tokens(tiled_device, recipe, names):
    block = quantized(random_mlp(tiled_device, 300, 136, 200), recipe, names=names)
    sizes = [_testing.workspace_size(**block | {"x": block["x"][:n]}) for n in range(0, 301, 25)]
    assert sizes == sorted(sizes)
    fewer = block | {"x": block["x"][:9]}
    result = call_overridden(fewer, workspace=poisoned_bytes(sizes[-1], tiled_device))
    assert_same_bits(result, tilepipe.mlp(**fewer))


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_hidden_values_past_2_to_the_31(hopper, recipe):
    block = fp8_mlp(hopper, recipe, 131200, 128, 16384, extras=())
    result = tilepipe.mlp(**block)
    for rows in (slice(64), slice(-200, None)):
        Reference(block | {"x": block["x"][rows]}).assert_matches(result[rows])
