"""`tilepipe trace`: its summary, and the file that it writes for Perfetto."""

import json
import subprocess
from collections import defaultdict
from itertools import pairwise

import pytest

from backends import OWN_KERNEL

HIDDEN, INTERMEDIATE = 320, 1000
BLOCK = ["--hidden", HIDDEN, "--intermediate", INTERMEDIATE, "--activation", "silu", "--gated"]
PHASES = ["ramp", "waiting", "main_loop", "reduction", "epilogue", "tail"]


def trace(cli, device, *arguments, **options):
    command = map(str, [cli, "trace", "--device", device, *BLOCK, *arguments])
    return subprocess.run(list(command), capture_output=True, text=True, timeout=100, **options)


def report_and_slices(cli, device, folder, *arguments):
    process = trace(cli, device, "--json", "-", "--output", folder / "trace.json", *arguments)
    assert process.returncode == 0, process.stderr
    file = json.loads((folder / "trace.json").read_text())
    assert file["otherData"] == {"format_version": 1}
    events = file["traceEvents"]
    return json.loads(process.stdout), [event for event in events if event["ph"] == "X"]


def grouped(slices, key):
    groups = defaultdict(list)
    for event in slices:
        groups[key(event)].append(event)
    return groups.values()


def assert_tracks_do_not_overlap(slices):
    for track in grouped(slices, lambda event: event["tid"]):
        for before, after in pairwise(track):
            assert round(before["ts"] + before["dur"], 3) <= after["ts"]


def assert_every_tile_covers_k(tasks, inputs):
    for pieces in grouped(tasks, lambda task: (task["row_tile"], task["column_tile"])):
        blocks = [k for piece in pieces for k in range(piece["k_begin"], piece["k_end"])]
        assert sorted(blocks) == list(range(-(-inputs // 64)))


def assert_every_cluster_covers_k(tasks, stage_plan, inputs, outputs, gated):
    """On the decode kernel a block's `k_end` counts its steps, which its cluster takes in turn."""
    width, cluster_size = map(int, stage_plan.split("/"))
    # Without a gate, a step of a narrow tile holds two K blocks.
    step = 128 if width <= 64 and not gated else 64
    clusters = grouped(tasks, lambda task: task["column_tile"])
    assert len(clusters) == -(-outputs // (width // 2 if gated else width))
    for blocks in clusters:
        assert sorted(block["rank"] for block in blocks) == list(range(cluster_size))
        assert sum(block["k_end"] - block["k_begin"] for block in blocks) == -(-inputs // step)


@pytest.mark.parametrize(
    "flags", [[], ["--no-pipelined"], ["--scheduler", "single_tile"]], ids=" ".join
)
@pytest.mark.parametrize(("tokens", "kernel"), [(3, "auto"), (3, OWN_KERNEL), (300, "auto")])
def test_the_summary_adds_up_and_agrees_with_the_file(
    cli, tiled_device, tmp_path, tokens, kernel, flags
):
    flags = ["--tokens", tokens, "--kernel", kernel, *flags]
    report, slices = report_and_slices(cli, tiled_device, tmp_path, *flags)
    is_decode = (tokens, kernel) == (3, "auto") and (
        tiled_device == "cpu" or OWN_KERNEL == "hopper"
    )
    assert (report["verb"], report["tokens"], report["passed"]) == ("trace", tokens, True)
    assert list(report["percent"]) == PHASES
    assert sum(report["percent"].values()) == pytest.approx(100)
    assert min(report["percent"].values()) >= 0
    for phase in PHASES[:-1]:
        total_us = sum(event["dur"] for event in slices if event["cat"] == phase)
        share = 100 * total_us / (report["span_us"] * report["workers"])
        assert share == pytest.approx(report["percent"][phase])

    assert_tracks_do_not_overlap(slices)
    main_loops = [event["args"] for event in slices if event["cat"] == "main_loop"]
    for stage, sizes in enumerate([(HIDDEN, INTERMEDIATE), (INTERMEDIATE, HIDDEN)]):
        tasks = [task for task in main_loops if task["stage"] == stage]
        assert len(tasks) == report["stages"][stage]["tasks"] > 0
        if is_decode:
            stage_plan = report["plan"].split(" | ")[stage]
            assert_every_cluster_covers_k(tasks, stage_plan, *sizes, gated=stage == 0)
        else:
            assert_every_tile_covers_k(tasks, sizes[0])
    up, down = report["stages"]
    assert report["pipelined"] == ("--no-pipelined" not in flags)
    assert report["pipelined"] or up["end_us"] <= down["begin_us"]


def test_a_limit_on_sms_limits_the_tracks(cli, tiled_device, tmp_path):
    report, slices = report_and_slices(cli, tiled_device, tmp_path, "--max-sms", 1)
    assert (report["workers"], report["busy_workers"]) == (1, 1)
    assert len({event["tid"] for event in slices if event["cat"] != "signal"}) == 1
    assert report["percent"]["main_loop"] > 10


def test_without_files_it_only_prints(cli, tmp_path):
    process = trace(cli, "cpu", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    shares = [line.split()[-1] for line in process.stdout.splitlines() if line.endswith("%")]
    assert len(shares) == len(PHASES)
    assert sum(float(share[:-1]) for share in shares) == pytest.approx(100, abs=0.31)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tokens", 0], "--tokens is 0"),
        (["--kernel", "cublaslt"], "'cublaslt'"),
        (["--json", "trace.json"], "same file"),
        (["--json", "missing/report.json"], "missing"),
    ],
)
def test_what_cannot_be_traced_is_refused(cli, tmp_path, flags, message):
    process = trace(cli, "cpu", "--output", "trace.json", *flags, cwd=tmp_path)
    assert process.returncode == 1
    assert message in process.stderr
    assert not list(tmp_path.iterdir())
