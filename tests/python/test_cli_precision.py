"""--precision on random weights, in every verb that takes it."""

import json
import os
import subprocess

import pytest

from backends import OWN_KERNEL

BLOCK = ["--hidden", 144, "--intermediate", 320, "--activation", "silu", "--gated"]
EXPERTS = ["--experts", 3, "--top-k", 2]
FORMS = pytest.mark.parametrize("form", [[], EXPERTS], ids=["dense", "experts"])
NOT_PORTABLE = pytest.mark.skipif(OWN_KERNEL == "portable", reason="it dequantises the weights")


def command(cli, *words, **environment):
    return subprocess.run(
        [cli, *map(str, words), "--json", "-"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=100,
    )


def report_and_text(cli, *words, **environment):
    process = command(cli, *words, **environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


@FORMS
@pytest.mark.parametrize(("precision", "limit"), [("fp8_block", 3e-2), ("mxfp8:e5m2", 8.1e-3)])
@pytest.mark.parametrize("verb", ["run", "trace"])
def test_one_call_is_checked_and_labelled(cli, tiled_device, verb, precision, limit, form):
    flags = ["--device", tiled_device, "--precision", precision, "--dtype", "fp16", "--tokens", 33]
    report, text = report_and_text(cli, verb, *BLOCK, *form, *flags)
    assert (report["precision"], report["dtype"]) == (precision, "fp16")
    assert 0 < report["relative_error"] < report["error_limit"] < limit
    assert not report["dequantizes"]
    assert precision in text
    if verb == "trace":
        assert sum(report["percent"].values()) == pytest.approx(100)


def test_a_route_that_dequantises_says_so(cli, device):
    flags = ["--device", device, "--precision", "fp8_row", "--kernel", "cublaslt", "--tokens", 9]
    report, text = report_and_text(cli, "run", *BLOCK, *flags)
    assert report["dequantizes"]
    assert ", dequantising" in text
    assert report["relative_error"] < 8e-3


def test_bench_takes_a_list_and_keeps_the_baseline_in_sixteen_bits(cli, tiled_device):
    precisions = ["bf16", "fp8_tensor", "mxfp8"]
    flags = ["--device", tiled_device, "--precision", ",".join(precisions), "--rounds", 1]
    many = 8192 if tiled_device == "cuda" else 2
    block = [*BLOCK[:1], 1024, BLOCK[2], 2048, *BLOCK[4:]] if tiled_device == "cuda" else BLOCK
    report, text = report_and_text(cli, "bench", *block, *flags, "--tokens", f"1,{many}")
    few_tokens, many_tokens = report["cells"][::2], report["cells"][1::2]
    assert [cell["precision"] for cell in few_tokens] == precisions
    assert {summary["precision"] for summary in report["summary"]} == set(precisions)
    assert all(precision in text for precision in precisions)
    if tiled_device == "cpu":
        return
    assert {cell["cublaslt"]["error_limit"] for cell in report["cells"]} == {8e-3}
    for cells, shares in ((few_tokens, [1, 0.5, 0.5]), (many_tokens, [1, 0.5, 1])):
        floors = [cell["floor_us"] / cells[0]["floor_us"] for cell in cells]
        assert floors == pytest.approx(shares, rel=0.01)


def test_bench_of_experts(cli, tiled_device):
    flags = ["--device", tiled_device, "--precision", "fp8_block,mxfp8", "--rounds", 1]
    report, _ = report_and_text(cli, "bench", *BLOCK, *EXPERTS, *flags, "--tokens", 5)
    assert [cell["precision"] for cell in report["expert_cells"]] == ["fp8_block", "mxfp8"]


@pytest.mark.parametrize("verb", ["bench", "trace"])
def test_several_devices(cli, tiled_device, verb):
    flags = ["--devices", "cpu,cpu"] if tiled_device == "cpu" else ["--partitions", 2]
    flags += ["--precision", "fp8_block", "--tokens", 130, *["--rounds", 1] * (verb == "bench")]
    report, text = report_and_text(cli, verb, *BLOCK, *flags)
    (problem,) = report.get("comparisons", [report])
    assert problem["precision"] == "fp8_block"
    assert "fp8_block" in text
    for result in problem.get("strategies", {"traced": problem}).values():
        assert result["fallback_reason"] is None
        assert 0 < result["relative_error"] < problem["error_limit"] < 3e-2


@FORMS
@NOT_PORTABLE
def test_each_precision_has_winners_of_its_own(cli, hopper, tmp_path, form):
    def cells(verb, *flags):
        words = [verb, *BLOCK, *form, "--tokens", 24, *flags]
        report, _ = report_and_text(cli, *words, TILEPIPE_CACHE_DIR=str(tmp_path))
        return report.get("cells") or report["expert_cells"]

    def tuned():
        found = cells("bench", "--rounds", 1, "--precision", "bf16,fp8_row,mxfp8")
        return [cell.get("tilepipe", cell)["tuned"] for cell in found]

    for precision, expected in ("fp8_block", [False, True, False]), ("mxfp8", [False, True, True]):
        (cell,) = cells("tune", "--precision", precision, "--budget-s", 0.5)
        assert (cell["precision"], cell["rejected"], cell["cublaslt_us"]) == (precision, [], None)
        assert cell["candidates"] > 1
        assert tuned() == expected


@NOT_PORTABLE
def test_the_selftest_of_quantised_weights(cli, tiled_device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if tiled_device == "cpu" else {}
    report, _ = report_and_text(cli, "selftest", "--suite", "fp8", **hidden)
    (suite,) = report["suites"]
    assert {"fp8_block", "mxfp8:e5m2"} < {check["subject"] for check in suite["checks"]}
    for check in suite["checks"]:
        assert (check["status"], check["fallback_reason"]) == ("passed", None), check
        assert check["relative_error"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --precision fp4", "must be one of: fp8_tensor"),
        ("run --precision mxfp8:e3m4", "must be one of: e4m3, e5m2"),
        ("run --precision bf16:e5m2", "--precision: 'bf16:e5m2'"),
        ("run --precision bf16,mxfp8", "--precision: 'bf16,mxfp8'"),
        ("run --precision fp16 --dtype bf16", "one 16-bit format"),
        ("bench --precision bf16,fp16", "one 16-bit format"),
        ("tune --precision mxfp8 --transposed", "--transposed is for 16-bit weights"),
        ("tune --precision mxfp8 --kernel cublaslt", "this route dequantises them"),
    ],
)
def test_refusals(cli, words, message):
    process = command(cli, *words.split(), *BLOCK, "--device", "cpu")
    assert process.returncode in (1, 2)
    assert message in process.stderr
