"""`tilepipe bench` on dense blocks."""

import json
import subprocess
from statistics import geometric_mean

import pytest

SMALL_BLOCK = ["--hidden", "72", "--intermediate", "200", "--activation", "silu", "--gated"]


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=100)


def bench(cli, *flags):
    process = run(cli, "bench", "--rounds", 1, "--json", "-", *flags)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_cell_is_timed_checked_and_summarised(cli, device, dtype):
    flags = ["--device", device, "--dtype", dtype, "--bias", "--tokens", "1,128,129,1024,1025"]
    report, text = bench(cli, *SMALL_BLOCK, *flags)
    cells = report["cells"]
    assert [cell["tokens"] for cell in cells] == [1, 128, 129, 1024, 1025]
    columns = ["unpipelined", "tilepipe"] + (["cublaslt"] if device == "cuda" else [])
    for cell in cells:
        for column in columns:
            assert cell[column]["latency_us"] > 0
            assert 0 < cell[column]["relative_error"] < 8e-3
            assert f"{cell[column]['latency_us']:.1f}" in text
        assert cell["tilepipe"]["choice"] in text

    for summary, inside in zip(report["summary"], [cells[:2], cells[2:4], cells[4:]], strict=True):
        for rival in set(columns) - {"tilepipe"}:
            ratios = [cell[rival]["latency_us"] / cell["tilepipe"]["latency_us"] for cell in inside]
            assert summary[f"speedup_over_{rival}"] == pytest.approx(geometric_mean(ratios))


def test_on_the_cpu_it_says_so_and_claims_no_baseline(cli):
    report, text = bench(cli, "--device", "cpu", "--tokens", "2")
    assert "CPU back end" in text
    assert [cell["model"] for cell in report["cells"]] == ["gpt2", "smollm2-135m"]
    for cell in report["cells"]:
        assert (cell["cublaslt"], cell["floor_us"]) == (None, None)
        assert cell["tilepipe"]["backend"] == "cpu"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", "16,0"], "at least one token"),
        (["--rounds", "0"], "--rounds"),
        (["--model", "gpt2,nonsense"], "nonsense"),
        (["--json", "/no/such/folder/bench.json"], "/no/such/folder"),
    ],
)
def test_bad_flags_are_refused_before_any_work(cli, flags, message):
    process = run(cli, "bench", *flags)
    assert process.returncode != 0
    assert message in process.stderr
    assert process.stdout == ""
