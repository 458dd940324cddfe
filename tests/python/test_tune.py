"""Tuning from Python. A winner lasts for the process, so each test has a shape of its own."""

import json

import pytest
import torch

import tilepipe
from backends import HOPPER_KERNELS
from blocks import (
    EXTRAS,
    assert_right,
    assert_same_bits,
    poisoned_output,
    random_chain,
    random_mlp,
)
from fp8_blocks import PRECISIONS, Reference, fp8_mlp, fp8_moe, quantized
from graphs import capture
from layers import PARTS, USUAL, assert_layer_right, random_layer
from tilepipe import _testing

BUDGET_S = 0.3


def test_later_calls_take_the_winner(hopper, cache_directory):
    block = random_mlp(hopper, 37, 832, 1664, extras=EXTRAS)
    x, out = block["x"].clone(), poisoned_output(block)
    assert not _testing.route(**block).tuned

    report = tilepipe.tune(**block, out=out, budget_s=BUDGET_S)
    assert 0 < report.tuned_us <= report.untuned_us
    field = "hopper_us" if report.backend in HOPPER_KERNELS else f"{report.backend}_us"
    assert report.tuned_us == pytest.approx(getattr(report, field), rel=0.2)
    assert report.candidates > 1
    assert report.cache_file.is_file()
    assert report.cache_file.is_relative_to(cache_directory)
    assert_same_bits(block["x"], x)
    assert out.isnan().all()

    route = _testing.route(**block)
    assert (route.tuned, route.backend) == (True, report.backend)
    assert_right(block)


def test_the_kernel_option_limits_the_search_of_a_chain(gpu_backend):
    kernel = gpu_backend.options.kernel
    tokens = {"cublaslt": 39, "decode": 36}.get(kernel, 38)
    block = random_chain("cuda", tokens, [832, 704, 576, 448])
    report = tilepipe.tune_chain(**block, options=gpu_backend.options, budget_s=BUDGET_S)
    # The winner may also serve calls that leave the kernel open, so the untuned plan always races.
    assert (report.portable_us if kernel == "portable" else report.hopper_us) is not None
    assert (report.cublaslt_us is None) == (kernel != "cublaslt")
    assert report.backend == kernel or report.tuned_us == report.untuned_us
    route = _testing.route(**block, options=gpu_backend.options)
    assert (route.backend, route.tuned) == (kernel, report.backend == kernel)
    assert_right(block, options=gpu_backend.options)


@pytest.mark.parametrize("recipe", PRECISIONS)
@pytest.mark.parametrize(("kernel", "tokens"), [("auto", 23), ("hopper", 45)])
def test_a_quantised_winner_serves_only_its_precision(hopper, recipe, kernel, tokens):
    options = tilepipe.Options(kernel=kernel)
    wide = random_mlp(hopper, tokens + PRECISIONS.index(recipe), 832, 1664, extras=EXTRAS)
    blocks = {each: quantized(wide, each) for each in PRECISIONS} | {"bf16": wide}
    report = tilepipe.tune(**blocks[recipe], options=options, budget_s=BUDGET_S)
    # The Hopper kernel must not win a call from the decode kernel, since it rounds activations.
    takes_decode = (kernel, recipe) == ("auto", "fp8_block")
    assert report.backend == ("decode" if takes_decode else "hopper")
    assert (report.cublaslt_us, report.rejected) == (None, [])
    assert report.candidates > 1
    tuned = [name for name, each in blocks.items() if _testing.route(**each, options=options).tuned]
    assert tuned == [recipe]
    expected = Reference(blocks[recipe], rounds=kernel == "hopper")
    expected.assert_matches(tilepipe.mlp(**blocks[recipe], options=options))


@pytest.mark.parametrize(
    ("tokens", "parts", "recipe"),
    [(21, USUAL, None), (22, PARTS, None), (23, ("norm",), None), (21, USUAL, "fp8_block")],
    ids=["usual", "all_norms", "block_alone", "fp8"],
)
def test_later_calls_of_a_layer_take_the_winner(decode_gpu, cache_directory, tokens, parts, recipe):
    sizes = (832, 1664, 768, (512, 128, 128))
    call = random_layer(decode_gpu, tokens, *sizes, parts=parts, recipes=[recipe] * 4)
    x = call["x"].clone()
    assert not _testing.route(**call).tuned

    report = tilepipe.tune_layer(**call, budget_s=BUDGET_S)
    assert (report.backend, report.cublaslt_us, report.rejected) == ("decode", None, [])
    assert 0 < report.tuned_us <= report.untuned_us
    assert report.candidates > 1
    assert report.cache_file.is_file()
    assert report.cache_file.is_relative_to(cache_directory)
    assert_same_bits(call["x"], x)

    route = _testing.route(**call)
    assert (route.tuned, route.backend) == (True, "decode")
    assert_layer_right(call)


def test_a_layer_of_many_tokens_is_tuned_branch_by_branch(hopper):
    call = random_layer(hopper, 150, 832, 1664, 768, (512, 128))
    hidden = call["residual"]
    branches = [
        {"x": call["x"], "weights": [call["out_proj"].weight]},
        {"x": hidden} | vars(call["block"]),
        *({"x": hidden, "weights": [each.weight]} for each in call["next_proj"]),
    ]
    assert not any(_testing.route(**branch).tuned for branch in branches)

    report = tilepipe.tune_layer(**call, budget_s=4 * BUDGET_S)
    assert report.rejected == []
    assert all(_testing.route(**branch).tuned for branch in branches)
    assert _testing.route(**branches[1]).backend == report.backend
    assert _testing.route(**call).tuned
    assert_layer_right(call)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_quantised_experts_can_be_tuned(hopper, recipe):
    block = fp8_moe(hopper, recipe, 47, 256, 384)
    report = tilepipe.tune_moe(**block, budget_s=BUDGET_S)
    assert report.rejected == []
    assert json.loads(report.cache_file.read_text())["problem"]["precision"] in recipe
    Reference(block).assert_matches(tilepipe.moe(**block))


def test_only_one_launch_on_quantised_weights_can_be_tuned(device):
    with pytest.raises(ValueError, match="differ in precision"):
        tilepipe.tune(**quantized(random_mlp(device, 4), "fp8_row", names=["down"]))
    with pytest.raises(ValueError, match="this route dequantises them"):
        tilepipe.tune(**fp8_mlp(device, "mxfp8", 4), options=tilepipe.Options(kernel="cublaslt"))


def test_tuning_is_refused_in_a_capture(gpu_backend):
    block = random_mlp("cuda", 41)

    def refused():
        with pytest.raises(ValueError, match="being captured"):
            tilepipe.tune(**block, options=gpu_backend.options)
        return block["x"] + 1

    graph, result = capture(refused)
    graph.replay()
    assert torch.equal(result, block["x"] + 1)


def test_the_cpu_cannot_be_tuned():
    with pytest.raises(ValueError, match="only calls on a GPU can be tuned"):
        tilepipe.tune(**random_mlp("cpu", 4))
    with pytest.raises(ValueError, match="only calls on a GPU can be tuned"):
        tilepipe.tune_chain(**random_chain("cpu", 4, [64, 64]))
    for tokens in (4, 70):
        with pytest.raises(ValueError, match="only calls on a GPU can be tuned"):
            tilepipe.tune_layer(**random_layer("cpu", tokens))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"budget_s": 0}, ValueError, "budget_s is 0"),
        ({"budget_s": None}, TypeError, "budget_s is None"),
        ({"options": tilepipe.Options(max_sms=8)}, ValueError, "max_sms is 8"),
        ({"options": tilepipe.Options(pipelined=False)}, ValueError, "pipelined is false"),
        ({"gates": None}, TypeError, "^tilepipe.tune: .*unexpected keyword argument 'gates'"),
        ({"gate": 1}, TypeError, "gate is of type int"),
    ],
)
def test_bad_arguments(device, changes, error, message):
    with pytest.raises(error, match=message):
        tilepipe.tune(**random_mlp(device, 4) | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"budget_s": 0}, ValueError, "budget_s is 0"),
        ({"budget_s": None}, TypeError, "budget_s is None"),
        ({"options": tilepipe.Options(max_sms=8)}, ValueError, "max_sms is 8"),
        ({"norms": None}, TypeError, "^tilepipe.tune_layer: .*unexpected keyword argument 'norms'"),
        ({"outs": None}, TypeError, "^tilepipe.tune_layer: .*unexpected keyword argument 'outs'"),
        ({"up": None}, TypeError, "^tilepipe.tune_layer: .*unexpected keyword argument 'up'"),
        ({"block": None}, TypeError, "block is of type NoneType"),
        ({"out_proj": None}, ValueError, r"block.up is \[320, 192\]"),
    ],
)
def test_bad_arguments_of_a_layer(device, changes, error, message):
    with pytest.raises(error, match=message):
        tilepipe.tune_layer(**random_layer(device, 4) | changes)


def test_a_layer_that_lacks_a_part_or_mixes_precisions_is_refused(device):
    call = random_layer(device, 4, recipes=["fp8_row", None, None, None])
    with pytest.raises(ValueError, match="differ in precision"):
        tilepipe.tune_layer(**call)
    del call["block"]
    with pytest.raises(TypeError, match=r"^tilepipe\.tune_layer: missing a required .*'block'"):
        tilepipe.tune_layer(**call)
