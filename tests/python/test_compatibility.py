"""What a release must keep: the command's flags, its reports' fields, and users' stored files.

tests/formats/v1 holds them as version 1 had them. Add to it, but never change or remove a line.
"""

import json
import re
import subprocess
from pathlib import Path

import pytest

VERSION_1 = Path(__file__).parents[1] / "formats" / "v1"
FLAGS = json.loads((VERSION_1 / "flags.json").read_text())
FIELDS = json.loads((VERSION_1 / "report_fields.json").read_text())
BLOCK = ["--hidden", "64", "--intermediate", "64", "--activation", "relu", "--tokens", "4"]
KINDS = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}


def output_of(cli, *words):
    process = subprocess.run([cli, *words], capture_output=True, text=True, timeout=100)
    assert process.returncode == 0, process.stderr
    return process.stdout


def report_of(cli, command):
    words = command.replace("BLOCK", " ".join(BLOCK)).split()
    return json.loads(output_of(cli, *words, "--json", "-"))


def fields_of(value, path=""):
    """Such as `cells[].tokens: number`. A field that is null here has no kind."""
    fields = {path, f"{path}: {KINDS[type(value)]}"} if value is not None else {path}
    if isinstance(value, dict):
        for key, each in value.items():
            fields |= fields_of(each, f"{path}.{key}".lstrip("."))
    elif isinstance(value, list):
        for each in value:
            fields |= fields_of(each, f"{path}[]")
    return fields


@pytest.mark.parametrize("verb", FLAGS["verbs"])
def test_a_verb_has_just_its_pinned_flags(cli, verb):
    flags = re.findall(r"^  (--[a-z-]+)", output_of(cli, verb, "--help"), re.MULTILINE)
    assert set(flags) == set(FLAGS["verbs"][verb].split())


def test_every_verb_and_preset_is_pinned(cli):
    verbs = output_of(cli, "--help").lower().split("subcommands:")[1]
    assert set(re.findall(r"^  (\w+) ", verbs, re.MULTILINE)) == set(FLAGS["verbs"])
    presets = output_of(cli, "run", "--help").split("Presets:")[1].replace(",", " ")
    assert set(presets.split()) == set(FLAGS["presets"].split())


@pytest.mark.parametrize("command", FIELDS)
def test_a_report_keeps_its_fields(cli, command):
    report = report_of(cli, command)
    assert report["format_version"] == 1
    assert set(FIELDS[command]) - fields_of(report) == set()


@pytest.mark.parametrize(
    "words",
    [
        "run --model gpt2 --dtype x",
        "run --model gpt2 --precision x",
        "run --model gpt2 --kernel x",
        "run --model gpt2 --scheduler x",
        "run --hidden 8 --intermediate 8 --activation x",
        "run --model gpt2 --timeout-s nan",
        "tune --model gpt2 --budget-s 0",
        "trace --model gpt2 --devices cpu,cpu --strategy x",
        "simulate --model gpt2 --strategy x",
        "bench --devices 0,x",
        "study warps --device x",
        "selftest --device 00",
    ],
)
def test_a_value_that_a_flag_never_takes_gives_status_2(cli, words):
    process = subprocess.run([cli, *words.split()], capture_output=True, text=True, timeout=100)
    assert process.returncode == 2
    assert process.stderr.startswith(f"tilepipe: {words.split()[-2]}: ")


def test_a_machine_file_of_version_1_still_loads(cli):
    def simulated(machine):
        words = ["simulate", *BLOCK, "--machine", VERSION_1 / machine, "--json", "-"]
        report = json.loads(output_of(cli, *words))
        return report["machine"], report["gpus"]

    assert simulated("machine.json") == ("Four cards", 4)
    assert simulated("studies/machine.json") == ("NVIDIA H100 80GB HBM3", 8)
