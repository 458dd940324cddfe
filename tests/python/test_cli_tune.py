"""`tilepipe tune`, and what later processes make of its cache."""

import json
import os
import subprocess

import pytest

from backends import OWN_KERNEL
from processes import run_together

BLOCK = ["--hidden", "512", "--intermediate", "1024", "--activation", "silu", "--gated"]
QUICKLY = ["--budget-s", "0.5"]


def run(cli, cache, *arguments, **environment):
    return subprocess.run(
        [cli, *arguments, *BLOCK, "--json", "-"],
        env=os.environ | {"TILEPIPE_CACHE_DIR": str(cache), **environment},
        capture_output=True,
        text=True,
        timeout=100,
    )


def cells(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)["cells"]


def routes(cli, cache, tokens):
    process = run(cli, cache, "bench", "--rounds", "1", "--tokens", tokens)
    return [cell["tilepipe"] for cell in cells(process)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "needs a GPU"),
        (["--device", "cpu"], "the device is the CPU"),
        (["--device", "cpu", "--budget-s", "-1"], "'-1' must be a positive number"),
        (["--device", "cpu", "--max-sms", "8"], "not expected"),
    ],
)
def test_what_cannot_be_tuned_is_refused(cli, tmp_path, flags, message):
    process = run(cli, tmp_path / "cache", "tune", *flags, CUDA_VISIBLE_DEVICES="")
    assert process.returncode != 0
    assert message in process.stderr
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_a_later_process_takes_the_winner_until_its_entry_is_damaged(cli, hopper, tmp_path):
    (tuned,) = cells(run(cli, tmp_path, "tune", "--tokens", "24", *QUICKLY))
    assert tuned["rejected"] == []
    assert tuned["tuned_us"] <= tuned["untuned_us"]
    raced = ["hopper_us", "cublaslt_us"] if OWN_KERNEL == "hopper" else ["portable_us"]
    assert tuned["tuned_us"] <= 1.01 * min(tuned[field] for field in raced)

    same, other = routes(cli, tmp_path, "24,25")
    assert (same["tuned"], same["backend"], other["tuned"]) == (True, tuned["backend"], False)

    os.truncate(tuned["cache_file"], 100)
    process = run(cli, tmp_path, "bench", "--rounds", "1", "--tokens", "24")
    assert not cells(process)[0]["tilepipe"]["tuned"]
    assert f"{tuned['cache_file']} is damaged" in process.stderr


@pytest.mark.slow
def test_eight_processes_tune_into_one_empty_directory(cli, hopper, tmp_path):
    environment = {"TILEPIPE_CACHE_DIR": str(tmp_path / "cache")}
    command = [cli, "tune", *BLOCK, "--kernel", OWN_KERNEL, "--budget-s", "0.1", "--tokens"]
    for process in run_together([([*command, f"24,{own}"], environment) for own in range(1, 9)]):
        assert process.returncode == 0, process.stdout
    assert len(list((tmp_path / "cache").iterdir())) == 9


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_is_only_a_warning(cli, hopper, tmp_path):
    (tmp_path / "file").touch()
    process = run(cli, tmp_path / "file" / "cache", "tune", "--kernel", OWN_KERNEL, *QUICKLY)
    assert cells(process)[0]["cache_file"] is None
    assert "not saved" in process.stderr
