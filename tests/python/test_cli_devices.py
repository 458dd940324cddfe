"""`tilepipe bench`, `trace` and `selftest` on several devices."""

import json
import subprocess

import pytest

from backends import require_hopper

BLOCK = ["--hidden", 264, "--intermediate", 520, "--activation", "silu", "--gated", "--bias"]
EQUAL_LAYERS = ["--hidden", 264, "--intermediate", 264, "--activation", "relu"]
STRATEGIES = ["micro_batch", "tensor", "pipeline", "tensor_pipelined"]


def run(*command, **options):
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, timeout=100, **options)


def report_and_text(*command):
    process = run(*command, "--json", "-")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


@pytest.fixture(params=["cpu", "partition"], ids=["cpu", "cuda"])
def kind(request):
    if request.param == "partition":
        require_hopper()
    return request.param


def devices(kind, count):
    return ["--devices", ",".join(["cpu"] * count)] if kind == "cpu" else ["--partitions", count]


@pytest.mark.parametrize(
    ("count", "block", "layers"),
    [(2, BLOCK, 2), (4, EQUAL_LAYERS, 4)],
    ids=["mlp", "chain"],
)
def test_bench_times_checks_and_compares_every_strategy(cli, kind, count, block, layers):
    flags = [*devices(kind, count), *block, "--layers", layers, "--tokens", "3,260", "--rounds", 1]
    report, text = report_and_text(cli, "bench", *flags)
    assert ("CPU back end" if kind == "cpu" else "no NVLink") in text
    assert [race["tokens"] for race in report["comparisons"]] == [3, 260]
    for race in report["comparisons"]:
        where, strategies = race["devices"], race["strategies"]
        assert (where["kind"], where["count"], race["layers"]) == (kind, count, layers)
        assert (where["sms_per_device"] is None) == (race["one_device"] is None) == (kind == "cpu")
        assert list(strategies) == STRATEGIES + ["hybrid"] * (count == 4)
        for name, each in strategies.items():
            assert (each["ran_as"], each["fallback_reason"]) == (name, None)
            assert 0 < each["relative_error"] < race["error_limit"]
            assert each["latency_us"] > 0
            assert f"{each['latency_us']:.1f}" in text
        for rival in ("micro_batch", "tensor"):
            cut = 1 - strategies["pipeline"]["latency_us"] / strategies[rival]["latency_us"]
            assert race["pipeline_cut"][rival] == pytest.approx(cut)
            assert f"{cut:+.1%}" in text


@pytest.mark.parametrize(
    ("strategy", "count"), [("pipeline", 2), ("tensor_pipelined", 2), ("hybrid", 4)]
)
def test_trace_gives_each_device_a_process_on_one_time_line(cli, kind, tmp_path, strategy, count):
    file = tmp_path / "trace.json"
    flags = [*devices(kind, count), *BLOCK, "--tokens", 260, "--strategy", strategy]
    report, _ = report_and_text(cli, "trace", *flags, "--output", file)
    assert (report["ran_as"], report["passed"], report["clocks_aligned"]) == (strategy, True, True)
    events = json.loads(file.read_text())["traceEvents"]
    processes = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
    assert list(processes) == report["devices"]["names"]
    assert len(processes) == count

    traces = report["traces"]
    assert min(trace["begin_us"] for trace in traces) == 0
    for trace in traces:
        assert sum(trace["percent"].values()) == pytest.approx(100)
        assert 0 <= trace["overlapped_us"] <= trace["multiplying_us"] <= trace["span_us"]
        assert trace["stages"]
        own = [e for e in events if e["pid"] == processes[trace["name"]]]
        for stage in trace["stages"]:
            loops = [e for e in own if e["name"] == f"main_loop {stage['layer']}"]
            assert len(loops) == stage["tasks"]
            assert min(loop["ts"] for loop in loops) == pytest.approx(stage["begin_us"])

    def first_begin_us(layer):
        return min(s["begin_us"] for t in traces for s in t["stages"] if s["layer"] == layer)

    assert first_begin_us(0) < first_begin_us(1)


@pytest.mark.slow
def test_selftest_passes_every_strategy(cli, kind):
    report, text = report_and_text(cli, "selftest", *devices(kind, 4 if kind == "cpu" else 2))
    *others, suite = report["suites"]
    assert [other["name"] for other in others] == ["portable kernel", "quantised weights"] * (
        kind != "cpu"
    )
    subjects = {check["subject"] for check in suite["checks"]}
    assert subjects == {*STRATEGIES, "auto", *["hybrid"] * (kind == "cpu")}
    for check in suite["checks"]:
        if kind == "cpu" and check["check"] == "graph replays":
            assert (check["status"], check["relative_error"]) == ("skipped", None)
        else:
            assert (check["status"], check["fallback_reason"]) == ("passed", None), check
            assert check["relative_error"] > 0
    assert report["passed"]
    assert " 0 failed" in text


@pytest.mark.slow
def test_selftest_fails_when_tiles_miss_their_deadline(cli):
    process = run(cli, "selftest", *devices("cpu", 2), "--timeout-s", 1e-9, "--json", "-")
    assert process.returncode == 1
    report = json.loads(process.stdout)
    assert not report["passed"]
    failed = [check for check in report["suites"][0]["checks"] if check["status"] == "failed"]
    assert failed
    for check in failed:
        assert "deadline" in check["reason"]
        assert f"FAILED: {check['subject']}, {check['check']}: {check['reason']}" in process.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench --devices cpu", "2 to 8 devices"),
        ("bench --devices cpu,0", "only GPUs or only cpu"),
        ("bench --devices 0,cuda:0", "twice"),
        ("bench --devices 0,one", "'one'"),
        ("bench --devices 62,63", "GPU"),
        ("bench --devices cpu,cpu --device cpu", "excludes"),
        ("bench --devices cpu,cpu --partitions 2", "excludes"),
        ("bench --partitions 2,9", "from 2 to 8"),
        ("bench --partitions 2 --device cpu", "--partitions"),
        ("bench --layers 4", "--layers needs"),
        ("bench --devices cpu,cpu --layers 4 --model gpt2", "equal widths"),
        ("bench --devices cpu,cpu --tokens 0", "at least one token"),
        ("trace --model gpt2 --strategy pipeline", "--strategy needs"),
        ("trace --model gpt2 --devices cpu,cpu --strategy tensor", "cuBLASLt"),
        ("trace --model gpt2 --devices cpu,cpu --strategy ring", "ring"),
        ("selftest --timeout-s 0", "must be a positive number"),
        ("selftest --suite portable --device cpu", "needs a GPU"),
        ("selftest --device 63", "GPU"),
        ("bench --devices cpu,cpu --no-pipelined", "excludes"),
        ("selftest --suite portable --devices cpu,cpu", "needs a GPU"),
    ],
)
def test_bad_flags_are_refused_before_any_work(cli, tmp_path, words, message):
    process = run(cli, *words.split(), "--json", "report.json", cwd=tmp_path)
    assert process.returncode != 0
    assert message in process.stderr
    assert process.stdout == ""
    assert not list(tmp_path.iterdir())
