"""`tilepipe simulate`: its report, its trace, its refusals, and the tool behind its page."""

import json
import resource
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STRATEGIES = ["pipeline", "micro_batch", "tensor", "tensor_pipelined", "hybrid"]
SMALL = ["--model", "gpt2", "--tokens", 700]


def simulate(cli, *arguments):
    command = [cli, "simulate", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def report_of(cli, *arguments):
    process = simulate(cli, *arguments, "--json", "-")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def latencies(report):
    return {name: each["latency_us"] for name, each in report["strategies"].items()}


def machine_file(folder, change):
    machine = json.loads((ROOT / "machines" / "h100-nvswitch.json").read_text())
    change(machine)
    (folder / "machine.json").write_text(json.dumps(machine))
    return folder / "machine.json"


def test_reports_every_strategy_and_names_the_best(cli, tmp_path):
    block = ["--hidden", 8192, "--intermediate", 8192, "--activation", "identity", "--tokens", 8192]
    machine = ["--machine", "h100-nvswitch", "--gpus", 2]
    process = simulate(cli, *machine, *block, "--json", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    times_us = latencies(report)
    assert list(times_us) == STRATEGIES
    assert report["simulated"] is True
    assert report["best"] == min(times_us, key=times_us.get)
    assert report["one_gpu"]["latency_us"] / 2 < min(times_us.values())
    assert "simulated us" in process.stdout
    assert f"is {report['best']}." in process.stdout
    assert all(f"{time_us:.1f}" in process.stdout for time_us in times_us.values())


@pytest.mark.parametrize(
    ("tokens", "published_us"), [(1024, 321), (2048, 509), (4096, 892), (8192, 1650)]
)
def test_micro_batching_is_by_default_the_published_baseline(cli, tokens, published_us):
    """The times are from results/fig5_node1.md of github.com/garv901/cta-pipelining."""
    problem = ["--model", "paper", "--tokens", tokens]
    report = report_of(cli, "--machine", "h100-nvswitch", "--gpus", 2, *problem)
    assert latencies(report)["micro_batch"] == pytest.approx(published_us, rel=0.2)


def test_serial_copies_cost_the_time_that_the_link_takes(cli, tmp_path):
    def with_rate(gb_per_s):
        machine = machine_file(tmp_path, lambda m: m["links"].update(copy_gb_per_s=gb_per_s))
        problem = ["--model", "paper", "--tokens", 8192, "--strategy", "micro_batch"]
        report = report_of(cli, "--machine", machine, "--gpus", 2, *problem)
        return report["serial_copies"]["latency_us"] - latencies(report)["micro_batch"]

    sending_us = 8192 * 8192 * 2 / 200e3
    assert 0.6 * sending_us < with_rate(200) < 1.2 * sending_us
    assert with_rate(1e6) < 0.1 * sending_us
    assert report_of(cli, *SMALL, "--partitions", 2)["serial_copies"] is None


def test_an_odd_number_of_gpus_has_no_hybrid(cli):
    assert list(latencies(report_of(cli, *SMALL, "--gpus", 3))) == STRATEGIES[:-1]


def test_one_strategy_alone_gets_the_same_time(cli):
    alone = latencies(report_of(cli, *SMALL, "--strategy", "hybrid"))
    assert alone == {"hybrid": latencies(report_of(cli, *SMALL))["hybrid"]}


@pytest.mark.parametrize(
    ("strategy", "flag", "faster", "slower"),
    [
        ("tensor", "--tensors", "every", "first"),
        ("micro_batch", "--tensors", "first", "every"),
        ("tensor", "--power", "burst", "sustained"),
        ("pipeline", "--layers", 2, 3),
        ("pipeline", "--machine", "b200-nvswitch", "h200-nvswitch"),
    ],
)
def test_each_flag_has_its_effect(cli, strategy, flag, faster, slower):
    problem = ["--model", "paper", "--tokens", 4096, "--gpus", 2, "--strategy", strategy]
    first, second = (latencies(report_of(cli, *problem, flag, each)) for each in (faster, slower))
    assert first[strategy] < second[strategy]


def test_partitions_need_no_links(cli):
    report = report_of(cli, *SMALL, "--machine", "h100", "--partitions", 4)
    assert (report["gpus"], report["partitions"], report["power"]) == (1, 4, "sustained")
    assert latencies(report) == latencies(report_of(cli, *SMALL, "--partitions", 4))


def test_a_machine_file_sets_the_links(cli, tmp_path):
    path = machine_file(tmp_path, lambda machine: machine["links"].update(store_gb_per_s=12))
    shipped, slow = report_of(cli, *SMALL), report_of(cli, *SMALL, "--machine", path)
    assert slow["one_gpu"] == shipped["one_gpu"]
    assert latencies(slow)["pipeline"] > 2 * latencies(shipped)["pipeline"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_trace_shows_every_device_up_to_its_end(cli, tmp_path, strategy):
    flags = ["--gpus", 4, "--strategy", strategy]
    report = report_of(cli, *SMALL, *flags, "--trace", tmp_path / "trace.json")
    file = json.loads((tmp_path / "trace.json").read_text())
    assert file["otherData"] == {"format_version": 1, "simulated": True}
    events = file["traceEvents"]
    titles = {event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert titles == {f"simulated GPU {index}" for index in range(4)}
    tracks, ends_us = defaultdict(list), [0] * 4
    for event in (event for event in events if event["ph"] == "X"):
        end_us = round(event["ts"] + event["dur"], 3)
        tracks[event["pid"], event["tid"]].append((event["ts"], end_us))
        ends_us[event["pid"] - 1] = max(ends_us[event["pid"] - 1], end_us)
    assert ends_us == pytest.approx(report["strategies"][strategy]["device_end_us"], abs=0.01)
    for track in tracks.values():
        assert all(before[1] <= after[0] for before, after in pairwise(track))


@pytest.mark.parametrize("problem", [["paper"], ["paper", "--layers", 8], ["llama3-70b"]], ids=str)
def test_eight_gpus_and_16384_tokens_take_under_two_seconds(cli, problem):
    def spent_s():  # Processor time, which a busy machine does not stretch.
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before_s = spent_s()
    report = report_of(cli, "--gpus", 8, "--tokens", 16384, "--model", *problem)
    assert spent_s() - before_s < 2
    assert list(report["strategies"]) == STRATEGIES


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--machine", "a100"], "neither a file nor one of h100, h200, h100-nvswitch"),
        (["--machine", "/"], "/: "),
        (["--machine", __file__], "must hold one JSON object"),
        (["--machine", "h100", "--gpus", 2], "links, which is missing"),
        (["--gpus", 9], "links.gpus of the machine h100-nvswitch is 8"),
        (["--gpus", 0], "from 1 to 72"),
        (["--gpus", 2, "--partitions", 2], "excludes"),
        (["--partitions", 2, "--tensors", "every"], "partitions share one x and one y"),
        (["--strategy", "ring"], "tensor_pipelined"),
        (["--strategy", "hybrid", "--gpus", 3], "needs an even number of devices"),
        (["--layers", 4], "a gated block has 2"),
        (["--tokens", 0], "must be at least 1"),
        (["--tokens", 2**30], "can be played"),
        (["--trace", "-", "--json", "-"], "must not be the same file"),
    ],
)
def test_refuses_bad_arguments(cli, arguments, reason):
    process = simulate(cli, "--model", "llama3-8b", *arguments)
    assert process.returncode in (1, 2)
    assert reason in process.stderr
    assert process.stdout == ""


def test_names_the_file_and_its_missing_field(cli, tmp_path):
    path = machine_file(tmp_path, lambda machine: machine["links"].pop("fence_us"))
    process = simulate(cli, *SMALL, "--machine", path)
    assert process.returncode == 1
    assert f"{path}: a machine file's links.fence_us is missing" in process.stderr


@pytest.mark.parametrize(("factor", "status"), [(1.05, 0), (1.25, 1)])
def test_the_check_against_a_bench_report_can_fail(cli, tmp_path, factor, status):
    report = report_of(cli, *SMALL, "--partitions", 2)
    report["devices"] = {"kind": "partition", "count": 2}
    for name, each in report["strategies"].items():
        each.update(
            ran_as=name, latency_us=each["latency_us"] * (factor if name == "tensor" else 1)
        )
    bench = {"verb": "bench", "format_version": 1, "gpu": "NVIDIA H100", "wrong": []}
    (tmp_path / "bench.json").write_text(json.dumps(bench | {"comparisons": [report]}))
    tool = [sys.executable, ROOT / "scripts" / "check_simulator.py", "--tilepipe", cli]
    process = subprocess.run([*tool, tmp_path / "bench.json"], capture_output=True, text=True)
    assert process.returncode == status, process.stderr
    assert f"{1 / factor - 1:+.0%}" in process.stdout


def test_experts_send_only_the_rows_that_a_rank_needs(cli, tmp_path):
    problem = ["--model", "mixtral-8x7b", "--tokens", 8192, "--gpus", 8]
    report = report_of(cli, *problem, "--trace", tmp_path / "trace.json")
    ours, gathered = (report["strategies"][name] for name in ("ParallelMoe", "all_gather"))
    # Each rank holds one expert, and a quarter of the tokens choose it.
    sent_us = 7 * 1024 / 4 * 4096 * 2 / 369e3
    assert sent_us < ours["dispatch_us"] < sent_us + 20
    assert gathered["dispatch_us"] > 4 * sent_us
    assert 1 < report["one_gpu"]["latency_us"] / ours["latency_us"] < 8
    assert report["best"] == "ParallelMoe"
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ends = [each["ts"] + each["dur"] for each in events if "dur" in each]
    assert max(ends) == pytest.approx(ours["latency_us"], abs=0.01)


@pytest.mark.parametrize(
    ("tokens", "whole_us", "split_us"),
    [(16, 244, 256), (128, 412, 426), (1024, 493, 511), (8192, 1167, 1341)],
)
def test_experts_are_near_their_times_on_an_h100(cli, tokens, whole_us, split_us):
    report = report_of(cli, "--model", "qwen3-30b-a3b", "--tokens", tokens, "--partitions", 2)
    assert report["one_gpu"]["latency_us"] == pytest.approx(whole_us, rel=0.2)
    assert latencies(report) == {"ParallelMoe": pytest.approx(split_us, rel=0.2)}
