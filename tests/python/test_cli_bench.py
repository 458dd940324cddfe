"""`tilepipe bench`, and the performance page that is made from its report."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

import pytest

PAGE_SCRIPT = Path(__file__).parents[2] / "tools" / "performance_page.py"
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


@pytest.fixture
def report(cli):
    """A real report, given the fields that only a GPU fills in: one win and one loss."""
    report, _ = bench(cli, *SMALL_BLOCK, "--device", "cpu", "--tokens", "4,16")
    report["gpu"] = "Imaginary GPU"
    report["machine"] = {"name": "it", "dram_gb_per_s": 3000.0, "peak_tflops": 800.0}
    report["summary"][0].update(speedup_over_cublaslt=1, worst_over_cublaslt=0.8, times_floor=2)
    for cell, (ours_us, theirs_us) in zip(report["cells"], [(40, 50), (100, 80)], strict=True):
        cell.update(floor_us=32, cublaslt={"latency_us": theirs_us})
        cell["tilepipe"]["latency_us"] = ours_us
        cell["unpipelined"]["latency_us"] = ours_us + 1
    return report


def make_page(report, page):
    source = page.with_name("bench.json")
    source.write_text(json.dumps(report))
    return run(sys.executable, PAGE_SCRIPT, source, "--page", page)


@pytest.mark.slow
def test_the_page_shows_losses_and_keeps_its_own_text(report, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text("Before\n<!-- bench:begin -->\nstale\n<!-- bench:end -->\nAfter\n")
    assert make_page(report, page).returncode == 0

    text = page.read_text()
    assert text.startswith("Before\n<!-- bench:begin -->\n")
    assert text.endswith("<!-- bench:end -->\nAfter\n")
    assert "stale" not in text
    assert "Imaginary GPU" in text
    assert "| 72x200 | 4 | 50.0 | 41.0 | 40.0 | 32.0 | 1.25x |" in text
    assert "| 72x200 | 16 | 80.0 | 101.0 | 100.0 | 32.0 | **0.80x** |" in text
    assert "(performance.svg)" in text
    assert "pipelined=False" in (tmp_path / "performance.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [({"gpu": None}, "on the CPU"), ({"wrong": ["a cell"]}, "wrong results"), ({}, "bench:begin")],
)
def test_the_page_is_left_alone_when_it_cannot_be_made(report, tmp_path, change, message):
    page = tmp_path / "performance.md"
    page.write_text("No markers\n")
    process = make_page(report | change, page)
    assert process.returncode != 0
    assert message in process.stderr
    assert page.read_text() == "No markers\n"
