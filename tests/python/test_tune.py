"""Tuning from Python. A winner lasts for the process, so each test has a shape of its own."""

import json

import pytest
import torch

import tilepipe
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
from tilepipe import _testing

BUDGET_S = 0.3


def test_later_calls_take_the_winner(hopper, cache_directory):
    block = random_mlp(hopper, 37, 832, 1664, extras=EXTRAS)
    x, out = block["x"].clone(), poisoned_output(block)
    assert not _testing.route(**block).tuned

    report = tilepipe.tune(**block, out=out, budget_s=BUDGET_S)
    assert 0 < report.tuned_us <= report.untuned_us
    assert report.tuned_us == pytest.approx(getattr(report, f"{report.backend}_us"), rel=0.2)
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
    block = random_chain("cuda", 39 if kernel == "cublaslt" else 38, [832, 704, 576, 448])
    report = tilepipe.tune_chain(**block, options=gpu_backend.options, budget_s=BUDGET_S)
    # The winner also serves calls that leave the kernel open, so the untuned plan always races.
    assert (report.portable_us if kernel == "portable" else report.hopper_us) is not None
    assert (report.cublaslt_us is None) == (kernel != "cublaslt")
    assert report.backend == kernel or report.tuned_us == report.untuned_us
    route = _testing.route(**block, options=gpu_backend.options)
    assert (route.backend, route.tuned) == (kernel, report.backend == kernel)
    assert_right(block, options=gpu_backend.options)


@pytest.mark.parametrize("recipe", PRECISIONS)
def test_a_quantised_winner_serves_only_its_precision(hopper, recipe):
    wide = random_mlp(hopper, 43 + PRECISIONS.index(recipe), 832, 1664, extras=EXTRAS)
    blocks = {each: quantized(wide, each) for each in PRECISIONS} | {"bf16": wide}
    report = tilepipe.tune(**blocks[recipe], budget_s=BUDGET_S)
    assert (report.backend, report.cublaslt_us, report.rejected) == ("hopper", None, [])
    assert report.candidates > 1
    assert [name for name, block in blocks.items() if _testing.route(**block).tuned] == [recipe]
    Reference(blocks[recipe]).assert_matches(tilepipe.mlp(**blocks[recipe]))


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
