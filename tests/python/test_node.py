"""`tilepipe-node`, on CPU ranks."""

import json
import math

import pytest
import torch
import torch.distributed as dist

from processes import LOOPBACK_ONLY
from tilepipe import _node, _node_ranks

TRIAL = ["--devices", "cpu,cpu,cpu", "--small", "--tokens", "5"]


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    for name, value in LOOPBACK_ONLY.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_one_report_has_every_step(cli, tmp_path):
    assert _node.main([str(tmp_path / "node.json"), *TRIAL], cli) == 0
    report = json.loads((tmp_path / "node.json").read_text())
    assert report["passed"]
    steps = report["steps"]
    assert steps["selftest"]["report"]["passed"]
    assert [each["tokens"] for each in steps["paper"]["report"]["comparisons"]] == [5]
    for step, names, tokens in [
        ("strategies", ["all_reduce", "pipeline", "micro_batch", "tensor", "tensor_pipelined"], 5),
        ("layer", ["all_reduce", "layer"], 5),
        ("experts", ["all_gather", "ParallelMoe"], 6),
    ]:
        rows = steps[step]["rows"]
        assert [(row["name"], row["tokens"]) for row in rows] == [(each, tokens) for each in names]
        assert all(0 < row["relative_error"] < 1e-2 and row["latency_us"] > 0 for row in rows)


@pytest.mark.slow
def test_steps_that_fail_or_hang_are_reported_and_the_others_still_run(tmp_path):
    program = tmp_path / "tilepipe"
    program.write_text('#!/bin/sh\n[ "$1" = selftest ] && exec sleep 60\necho "{}"; exit 1\n')
    program.chmod(0o755)
    # No rank can multiply this many tokens in a second.
    flags = ["--devices", "cpu,cpu", "--small", "--tokens", "100000", "--limit-s", "1"]
    assert _node.main([str(tmp_path / "node.json"), *flags], program) == 1
    report = json.loads((tmp_path / "node.json").read_text())
    late = {"passed": False, "error": "it did not end in 1 s"}
    assert not report["passed"]
    assert report["steps"] == {
        **dict.fromkeys(["selftest", *_node_ranks.SUITES], late),
        "paper": {"passed": False, "error": "its exit status was 1", "report": {}},
    }


@pytest.mark.slow
def test_a_ranks_error_is_reported():
    job = _node_ranks.Job("no such suite", ["cpu"] * 2, _node_ranks.SMALL, [1])
    result = _node._run_ranks(job, 100)
    assert not result["passed"]
    assert "KeyError: 'no such suite'" in result["error"]


@pytest.mark.parametrize(("first", "later"), [(1, 1), (1.1, 1), (1, 1.1), (1, math.nan)])
def test_a_wrong_result_fails_in_the_first_call_or_a_timed_one(first, later):
    expected, factors = torch.randn(3, 8), iter([first])
    case = _node_ranks.Case("made up", 3, lambda: expected * next(factors, later), expected)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        row = _node_ranks.measure(case, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
    assert row["passed"] == (first == later)
    assert (row["relative_error"] is None) == math.isnan(later)


@pytest.mark.parametrize(
    "flags",
    [["--devices", each] for each in ("cpu", "0,0", "0,cpu", "0,99", ",".join(["cpu"] * 9))]
    + [[*TRIAL, "--tokens", "1,0"], [*TRIAL, "--limit-s", "soon"]],
)
def test_bad_flags_are_refused_before_any_file_is_made(flags, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        _node.main([str(tmp_path / "node.json"), *flags])
    assert flags[-2] in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_an_existing_file_is_kept(tmp_path):
    (path := tmp_path / "node.json").write_text("earlier")
    with pytest.raises(SystemExit, match="File exists"):
        _node.main([str(path), *TRIAL])
    assert path.read_text() == "earlier"
