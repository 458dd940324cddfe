"""Sets the simulator beside measured times, and fails if one is off by more than 10%.

    tilepipe bench --partitions 2,4,8 --json bench.json
    python scripts/check_simulator.py bench.json

It also takes reports of `tilepipe bench` on one whole GPU, or on several with --devices.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

TOLERANCE = 0.10
REPORT_VERSION = 1

Report = dict[str, Any]


class Pair(NamedTuple):
    problem: str
    strategy: str
    measured_us: float
    simulated_us: float

    @property
    def error(self) -> float:
        return self.simulated_us / self.measured_us - 1

    @property
    def holds(self) -> bool:
        return abs(self.error) <= TOLERANCE


def simulate(program: str, *flags: object) -> Report:
    command = [program, "simulate", "--json", "-", *map(str, flags)]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    if process.returncode != 0:
        raise ValueError(f"{' '.join(command)}: {process.stderr.strip()}")
    report: Report = json.loads(process.stdout)
    return report


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [headings, rule, *rows])


def load_report(path: Path) -> Report:
    report = json.loads(path.read_bytes())
    if not isinstance(report, dict) or report.get("verb") != "bench":
        raise ValueError(f"{path} is not a report of `tilepipe bench --json`")
    if report["format_version"] != REPORT_VERSION:
        raise ValueError(f"{path} has format {report['format_version']}, not {REPORT_VERSION}")
    if not any(card in (report["gpu"] or "") for card in ("H100", "H200")):
        raise ValueError(f"{path} was not measured on an H100 or an H200")
    if report["wrong"]:
        raise ValueError(f"{path} timed wrong results: {report['wrong'][0]}")
    return report


def flags_of(report: Report, cell: Report) -> list[object]:
    """The cell's problem as `bench` runs it: back to back, in one process."""
    if cell.get("precision", "bf16") not in ("bf16", "fp16"):
        raise ValueError(f"a cell has {cell['precision']} weights, which are not simulated")
    machine = "h200-nvswitch" if "H200" in report["gpu"] else "h100-nvswitch"
    flags: list[object] = ["--machine", machine, "--power", "sustained", "--tensors", "first"]
    flags += [f"--{key}={cell[key]}" for key in ("hidden", "intermediate", "activation", "tokens")]
    return [*flags, "--layers", cell.get("layers", 2), *["--gated"] * cell["gated"]]


def pairs_of(program: str, report: Report) -> Iterator[Pair]:
    for cell in report.get("cells", []):
        alone = simulate(program, *flags_of(report, cell), "--gpus", 1, "--strategy", "pipeline")
        for column, key in ("tilepipe", "latency_us"), ("cublaslt", "cublaslt_us"):
            problem = f"{cell['model']}, {cell['tokens']} tokens"
            yield Pair(problem, column, cell[column]["latency_us"], alone["one_gpu"][key])
    for cell in report.get("comparisons", []):
        count, is_split = cell["devices"]["count"], cell["devices"]["kind"] == "partition"
        devices = "partitions" if is_split else "gpus"
        simulated = simulate(program, *flags_of(report, cell), f"--{devices}", count)["strategies"]
        chain = f" x {cell['layers']} layers" if cell["layers"] != 2 else ""
        problem = f"{cell['model']}{chain}, {cell['tokens']} tokens, {count} {devices}"
        for name, each in cell["strategies"].items():
            yield Pair(problem, name, each["latency_us"], simulated[each["ran_as"]]["latency_us"])


def pair_table(pairs: Sequence[Pair]) -> str:
    """Measured and simulated microseconds, and the error. Misses are bold."""
    strategies = list(dict.fromkeys(pair.strategy for pair in pairs))
    rows: dict[str, dict[str, str]] = {}
    for pair in pairs:
        error = f"{pair.error:+.0%}" if pair.holds else f"**{pair.error:+.0%}**"
        text = f"{pair.measured_us:.0f} / {pair.simulated_us:.0f}, {error}"
        rows.setdefault(pair.problem, {})[pair.strategy] = text
    return table(
        ["Measured / simulated us", *strategies],
        ([problem, *(row.get(name, "") for name in strategies)] for problem, row in rows.items()),
    )


def summary_table(pairs: Sequence[Pair]) -> str:
    def row(strategy: str) -> list[str]:
        own = [pair for pair in pairs if pair.strategy == strategy]
        worst = max(own, key=lambda pair: abs(pair.error))
        return [
            strategy,
            f"{sum(pair.holds for pair in own)} of {len(own)}",
            f"{sum(abs(pair.error) for pair in own) / len(own):.1%}",
            f"{worst.error:+.0%}: {worst.problem}",
        ]

    headings = ["Simulated against measured", f"Within {TOLERANCE:.0%}", "Mean error", "Worst"]
    return table(headings, map(row, dict.fromkeys(pair.strategy for pair in pairs)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tilepipe", default="tilepipe", help="the program")
    parser.add_argument("reports", type=Path, nargs="+", help="written by tilepipe bench --json")
    arguments = parser.parse_args()
    try:
        reports = map(load_report, arguments.reports)
        pairs = [pair for report in reports for pair in pairs_of(arguments.tilepipe, report)]
    except KeyError as error:
        sys.exit(f"a report lacks the field {error}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    if not pairs:
        sys.exit("the reports hold no times")
    print(pair_table(pairs), summary_table(pairs), sep="\n\n")
    if misses := sum(not pair.holds for pair in pairs):
        sys.exit(f"{misses} of {len(pairs)} times are off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
