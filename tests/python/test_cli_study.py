"""`tilepipe study`, its plots, and the planner's use of a machine file."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from backends import require_gpu

ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "tests" / "formats" / "v1" / "studies"
STUDIES = ["threads", "memory", "warps", "window", "ladder", "fusion", "machine", "link"]
BLOCK = ["--hidden", 256, "--intermediate", 4096, "--activation", "relu", "--tokens", 8]


def command(cli, *arguments, cwd=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    words = [cli, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=environment, cwd=cwd)


def report_of(cli, *arguments, **options):
    process = command(cli, *arguments, "--json", "-", **options)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def plot():
    spec = importlib.util.spec_from_file_location("plot", ROOT / "python" / "_tilepipe_plot.py")
    sys.modules["plot"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield lambda *arguments: module.main(list(map(str, arguments)))
    del sys.modules["plot"]


@pytest.mark.parametrize("name", STUDIES)
def test_without_a_gpu_a_study_says_so_and_writes_nothing(cli, tmp_path, name):
    process = command(cli, "study", name, "--json", "a.json", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert process.returncode == 1
    assert f"study {name}: there is no GPU: " in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name is required"),
        (["lader"], 2, "ladder"),
        (["warps", "--output", "x.json"], 1, "belong to the study `machine`"),
        (["warps", "--device", "cpu"], 1, "a study needs a GPU"),
        (["machine", "--output", "absent/x.json"], 1, "absent"),
        (["machine", "--json", "measured-machine.json"], 1, "must not be the same file"),
    ],
)
def test_refuses_bad_flags(cli, tmp_path, arguments, status, message):
    process = command(cli, "study", *arguments, cwd=tmp_path)
    assert process.returncode == status
    assert message in process.stderr


@pytest.mark.parametrize("name", STUDIES)
def test_cuda_study_passes_its_checks_and_names_a_missing_ncu(cli, plot, tmp_path, name):
    require_gpu()
    report = report_of(cli, "study", name, cwd=tmp_path, PATH=tmp_path)
    assert report["passed"]
    assert all(check["error"] <= check["limit"] for check in report["checks"])
    assert all(table["rows"] and table["meaning"] for table in report["tables"].values())
    lacks_ncu = any("not on PATH" in gap for gap in report["missing"])
    assert lacks_ncu == (name in ("threads", "ladder", "fusion"))
    if name == "machine":
        assert json.loads((tmp_path / "measured-machine.json").read_text()) == report["machine"]
    (tmp_path / "report.json").write_text(json.dumps(report))
    plot(tmp_path / "report.json")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_the_planner_reads_the_flag_or_else_the_variable(cli, tmp_path):
    machine = json.loads((ROOT / "machines" / "h100.json").read_text())
    path = tmp_path / "costly_tasks.json"
    path.write_text(json.dumps(machine | {"task_us": 1000, "split_us": 1000}))

    def plan(*flags, named=""):
        run = ["run", *BLOCK, "--device", "cpu", "--kernel", "hopper", *flags]
        return report_of(cli, *run, TILEPIPE_MACHINE=named)["plan"]

    shipped, changed = plan(), plan(named=path)
    assert changed != shipped
    assert plan("--machine", path) == changed
    assert plan("--machine", "h100", named=path) == shipped


def test_a_bad_machine_in_the_variable_is_refused(cli, tmp_path):
    path = tmp_path / "machine.json"
    path.write_text('{"format_version": 2}')
    for named, message in [(path, "format_version is 2"), (tmp_path / "x", "neither a file")]:
        process = command(cli, "run", *BLOCK, "--device", "cpu", TILEPIPE_MACHINE=named)
        assert process.returncode == 1
        assert "TILEPIPE_MACHINE" in process.stderr
        assert message in process.stderr


def test_the_simulator_reads_a_measured_file_and_its_report(cli, tmp_path):
    machine = recorded("machine")["machine"]
    (tmp_path / "machine.json").write_text(json.dumps(machine))
    measured, in_report, shipped = (
        report_of(cli, "simulate", "--model", "gpt2", "--gpus", 2, "--machine", name)
        for name in (tmp_path / "machine.json", RECORDED / "machine.json", "h100-nvswitch")
    )
    assert measured["machine"] == machine["name"]
    assert measured["strategies"] == in_report["strategies"] != shipped["strategies"]


def test_plots_every_recorded_study(plot, tmp_path):
    plot(*(RECORDED / f"{name}.json" for name in STUDIES), "--output", tmp_path, "--format", "svg")
    for name in STUDIES:
        assert f"{name} on NVIDIA H100" in (tmp_path / f"{name}.svg").read_text()
    assert "counted from L2" in (tmp_path / "ladder.svg").read_text()


def test_the_roofline_falls_back_on_predicted_traffic(plot, tmp_path):
    report = recorded("ladder")
    for row in report["tables"]["traffic"]["rows"]:
        row["from_l2_gb"] = None
    (tmp_path / "ladder.json").write_text(json.dumps(report))
    plot(tmp_path / "ladder.json", "--format", "svg")
    assert "as predicted" in (tmp_path / "ladder.svg").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "Expecting value"),
        ('{"verb": "run"}', "not a report of"),
        ('{"study": "warps", "format_version": 2}', "format_version is 2"),
        ('{"study": "warps", "format_version": 1, "tables": {}}', "lacks 'divergence'"),
    ],
)
def test_plotting_refuses_other_files(plot, tmp_path, text, message):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        plot(tmp_path / "other.json")


def test_plotting_overwrites_no_report_and_no_picture_of_its_own(plot, tmp_path):
    text = (RECORDED / "warps.json").read_text()
    for name in ("a.json", "a.txt", "b.json", "c.svg"):
        (tmp_path / name).write_text(text)
    (tmp_path / "b.svg").hardlink_to(tmp_path / "a.json")
    for names in (["c.svg"], ["a.json", "b.json"], ["a.json", "a.txt"]):
        with pytest.raises(SystemExit, match="must not be the same file as"):
            plot(*(tmp_path / name for name in names), "--format", "svg")
    assert {file.read_text() for file in tmp_path.iterdir()} == {text}
