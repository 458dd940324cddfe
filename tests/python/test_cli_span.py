"""--span, which makes the problem a whole `layer`, in every verb that takes it."""

import json
import os
import subprocess

import pytest

from backends import OWN_KERNEL, require_decode_kernel
from run_verb import HIDDEN, TinyLlama

BLOCK = ["--hidden", 512, "--intermediate", 576, "--activation", "silu", "--gated"]
ATTENDED, PROJECTED = 640, 200
LAYER = [*BLOCK, "--span", f"{ATTENDED},{PROJECTED}"]
VERBS = ["run", "bench", "trace", "tune"]
few_and_many = pytest.mark.parametrize("tokens", [3, 70])


def command(cli, *words, cwd=None, **environment):
    return subprocess.run(
        [cli, *map(str, words)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=100,
    )


def report_and_text(cli, *words, **environment):
    process = command(cli, *words, "--json", "-", **environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


def widths_of(cell):
    return cell["attended"], cell["projected"]


@few_and_many
@pytest.mark.parametrize(
    ("flags", "limit"),
    [([], 8e-3), (["--dtype", "fp16", "--bias"], 1e-3), (["--precision", "mxfp8"], 8e-3)],
    ids=["bf16", "fp16", "mxfp8"],
)
def test_run_checks_and_describes_the_layer(cli, device, tokens, flags, limit):
    flags = ["--device", device, "--tokens", tokens, *flags]
    report, text = report_and_text(cli, "run", *LAYER, *flags)
    assert (report["passed"], widths_of(report)) == (True, (ATTENDED, PROJECTED))
    assert 0 < report["relative_error"] < limit
    assert report["latency_us"] > 0
    assert f"between projections from {ATTENDED} and to {PROJECTED}" in text
    assert f"random, {tokens} x {ATTENDED}" in text


@few_and_many
@pytest.mark.parametrize("kernel", ["decode", "hopper", "cublaslt"])
def test_run_takes_each_kernel(cli, device, tokens, kernel):
    if device == "cuda" and kernel != "cublaslt":
        require_decode_kernel()
    flags = ["--device", device, "--tokens", tokens, "--kernel", kernel]
    report, _ = report_and_text(cli, "run", *LAYER, *flags, "--precision", "fp8_block")
    taken = "hopper" if kernel == "decode" and tokens > 64 else kernel
    assert (report["passed"], report["backend"]) == (True, "cpu" if device == "cpu" else taken)
    assert report["dequantizes"] == (kernel == "cublaslt")
    # Only the Hopper kernel rounds activations to FP8.
    assert report["relative_error"] < 8e-3 or taken == "hopper"


def test_odd_widths_and_zero_tokens(cli, device):
    block = ["--hidden", 67, "--intermediate", 131, "--activation", "gelu", "--span", "1,77"]
    for tokens in (0, 5, 130):
        report, _ = report_and_text(cli, "run", *block, "--device", device, "--tokens", tokens)
        assert (report["passed"], report["tokens"], widths_of(report)) == (True, tokens, (1, 77))


def test_a_checkpoint_gives_only_its_shape(cli, tmp_path):
    model = TinyLlama(tmp_path / "model")
    flags = ["--model", model.folder, "--span", "32,16", "--device", "cpu"]
    report, text = report_and_text(cli, "run", *flags)
    assert (report["passed"], report["hidden"], report["layer"]) == (True, HIDDEN, None)
    assert "random weights" in text


def test_bench_times_and_checks_every_cell(cli, device):
    flags = ["--device", device, "--tokens", "1,65", "--precision", "bf16,fp8_row", "--rounds", 1]
    report, text = report_and_text(cli, "bench", *LAYER, *flags)
    assert report["wrong"] == []
    cells = [(cell["precision"], cell["tokens"], widths_of(cell)) for cell in report["cells"]]
    assert cells == [(p, n, (ATTENDED, PROJECTED)) for p in ("bf16", "fp8_row") for n in (1, 65)]
    for cell in report["cells"]:
        assert (cell["cublaslt"] is None) == (device == "cpu")
        for column in ["unpipelined", "tilepipe"] + ["cublaslt"] * (device == "cuda"):
            assert 0 < cell[column]["relative_error"] < cell[column]["error_limit"]
            assert f"{cell[column]['latency_us']:.1f}" in text
        assert device == "cpu" or cell["cublaslt"]["backend"] == "cublaslt"


@few_and_many
@pytest.mark.parametrize(
    "flags", [[], ["--no-pipelined"], ["--dtype", "fp16"], ["--precision", "fp8_row"]], ids=" ".join
)
def test_trace_shows_four_stages_in_order(cli, tiled_device, tmp_path, tokens, flags):
    file = tmp_path / "trace.json"
    flags = ["--device", tiled_device, "--tokens", tokens, "--output", file, *flags]
    report, _ = report_and_text(cli, "trace", *LAYER, *flags)
    assert (report["passed"], widths_of(report)) == (True, (ATTENDED, PROJECTED))
    assert sum(report["percent"].values()) == pytest.approx(100)
    assert min(report["percent"].values()) >= 0

    ends_us = [stage["end_us"] for stage in report["stages"]]
    assert len(ends_us) == 4
    assert ends_us == sorted(ends_us)
    events = json.loads(file.read_text())["traceEvents"]
    slices = [event["args"] for event in events if event["ph"] == "X"]
    for index, stage in enumerate(report["stages"]):
        tasks = {(each["ticket"], each["rank"]) for each in slices if each["stage"] == index}
        assert len(tasks) == stage["tasks"] > 0


@pytest.mark.slow
@few_and_many
def test_a_later_process_takes_the_winner(cli, hopper, tmp_path, tokens):
    def report_of(verb, *flags):
        words = [verb, *LAYER, "--tokens", tokens, *flags]
        return report_and_text(cli, *words, TILEPIPE_CACHE_DIR=str(tmp_path))[0]

    assert not report_of("run")["tuned"]
    (cell,) = report_of("tune", "--budget-s", 0.6)["cells"]
    assert (cell["rejected"], widths_of(cell)) == ([], (ATTENDED, PROJECTED))
    assert 0 < cell["tuned_us"] <= cell["untuned_us"]
    is_one_launch = tokens <= 64 and OWN_KERNEL == "hopper"
    assert len(list(tmp_path.iterdir())) == (1 if is_one_launch else 3)

    later = report_of("run")
    assert (later["tuned"], later["passed"]) == (True, True)
    if is_one_launch:
        assert (later["backend"], later["plan"]) == ("decode", cell["choice"])


def refusal(cli, folder, *words):
    process = command(cli, *words, "--json", "report.json", cwd=folder)
    assert process.stdout == ""
    assert not list(folder.iterdir())
    return process.returncode, process.stderr


@pytest.mark.parametrize("verb", VERBS)
@pytest.mark.parametrize(
    "value", ["64", "64,64,64", "64,", "0,64", "64,-8", "a,b", "64x64", "1.5,64", f"64,{2**70}", ""]
)
def test_a_bad_value_gives_status_2(cli, tmp_path, verb, value):
    status, message = refusal(cli, tmp_path, verb, *BLOCK, "--device", "cpu", "--span", value)
    assert status == 2
    assert message.startswith("tilepipe: --span: ")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *((f"{verb} --experts 4 --top-k 2", "--span") for verb in VERBS),
        ("run --layer 1", "excludes"),
        ("run --input x.npy", "excludes"),
        ("run --output y.npy", "excludes"),
        ("bench --devices cpu,cpu", "excludes"),
        ("trace --partitions 2", "excludes"),
        ("tune --transposed", "excludes"),
        ("tune --device cpu", "only calls on a GPU can be tuned"),
        ("simulate", "not expected"),
    ],
)
def test_what_it_does_not_go_with_is_refused(cli, tmp_path, words, message):
    status, text = refusal(cli, tmp_path, *words.split(), *LAYER)
    assert status in (1, 2)
    assert message in text
