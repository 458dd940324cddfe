"""`tilepipe-node`: checks and times the GPUs of one node, and writes one report."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessException, start_processes

from tilepipe import _core
from tilepipe._node_ranks import FULL, SMALL, SUITES, Job, run_rank

FORMAT_VERSION = 1
PROGRAM = Path(__file__).with_name("bin") / "tilepipe"

Result = dict[str, Any]


def _run_verb(command: list[str], limit_s: int) -> Result:
    try:
        done = subprocess.run([*command, "--json", "-"], stdout=subprocess.PIPE, timeout=limit_s)
    except subprocess.TimeoutExpired:
        return {"passed": False, "error": f"it did not end in {limit_s} s"}
    result: Result = {"passed": done.returncode == 0}
    if done.returncode != 0:
        result["error"] = f"its exit status was {done.returncode}"
    if done.returncode >= 0 and done.stdout:
        result["report"] = json.loads(done.stdout)
    return result


def _run_ranks(job: Job, limit_s: int) -> Result:
    """Each suite has its own processes, so that one which fails or hangs spoils no other."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = start_processes(run_rank, (job, Path(folder)), len(job.devices), join=False)  # type: ignore[no-untyped-call, unused-ignore]
        deadline = time.monotonic() + limit_s
        try:
            while not ranks.join(timeout=1):
                if time.monotonic() > deadline:
                    return {"passed": False, "error": f"it did not end in {limit_s} s"}
        except ProcessException as error:
            return {"passed": False, "error": str(error).strip()}
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        rows = json.loads((Path(folder) / "rows.json").read_text())
    return {"passed": all(row["passed"] for row in rows), "rows": rows}


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number above 0")
    return int(text)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tilepipe-node", description=__doc__.partition(": ")[2])
    gpus = [str(gpu) for gpu in range(torch.cuda.device_count())]
    parser.add_argument("report", type=Path, metavar="FILE", help="a new file for the JSON report")
    parser.add_argument(
        "--devices",
        type=lambda text: text.split(","),
        default=gpus,
        help="GPUs (0,1) or cpu,cpu; default: all GPUs",
    )
    parser.add_argument(
        "--tokens",
        type=lambda text: [_positive(each) for each in text.split(",")],
        default=[1, 16, 128, 1024, 4096, 16384],
        help="default: 1,16,128,1024,4096,16384",
    )
    parser.add_argument("--small", action="store_true", help="tiny blocks, for a quick trial")
    parser.add_argument(
        "--limit-s", type=_positive, default=900, help="for each step; default: 900"
    )
    flags = parser.parse_args(arguments)
    devices = flags.devices
    are_gpus = set(devices) <= set(gpus) and len(set(devices)) == len(devices)
    if not 2 <= len(devices) <= 8 or not (are_gpus or set(devices) == {"cpu"}):
        parser.error(
            f"--devices is [{','.join(devices)}], but must name 2 to 8 different GPUs, or cpu "
            f"2 to 8 times; PyTorch sees {len(gpus)} GPUs"
        )
    return flags


def _steps(flags: argparse.Namespace, program: Path) -> dict[str, Callable[[int], Result]]:
    devices = ["--devices", ",".join(flags.devices)]
    tokens = ["--tokens", ",".join(map(str, flags.tokens))]
    tiny = ["--hidden", "256", "--intermediate", "256", "--activation", "identity"]
    block = tiny if flags.small else ["--model", "paper"]
    places = [each if each == "cpu" else f"cuda:{each}" for each in flags.devices]
    sizes = SMALL if flags.small else FULL
    return {
        "selftest": partial(_run_verb, [str(program), "selftest", *devices]),
        "paper": partial(_run_verb, [str(program), "bench", *devices, *block, *tokens]),
        **{each: partial(_run_ranks, Job(each, places, sizes, flags.tokens)) for each in SUITES},
    }


def main(arguments: Sequence[str] | None = None, program: Path = PROGRAM) -> int:
    flags = _parse(arguments)
    try:
        flags.report.touch(exist_ok=False)
    except OSError as error:
        sys.exit(f"tilepipe-node: {flags.report}: {error.strerror}")
    steps: dict[str, Result] = {}
    report = {
        "format_version": FORMAT_VERSION,
        "tilepipe_version": _core.version,
        "torch_version": torch.__version__,
        "verb": "node",
        "devices": flags.devices,
        "small": flags.small,
        "passed": False,
        "steps": steps,
    }
    try:
        for name, step in _steps(flags, program).items():
            print(f"{name} ...", flush=True)
            result = steps[name] = step(flags.limit_s)
            verdict = "passed" if result["passed"] else "FAILED"
            print(f"{name}: {verdict}. {result.get('error', '')}".strip(), flush=True)
        report["passed"] = all(result["passed"] for result in steps.values())
    finally:  # An interrupted run keeps its finished steps.
        flags.report.write_text(json.dumps(report, indent=2, allow_nan=False) + "\n")
    return 0 if report["passed"] else 1
