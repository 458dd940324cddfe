"""Rewrites the measured part of the performance page, and its chart, from a benchmark report.

    tilepipe bench --json bench.json && python tools/performance_page.py bench.json

Only the text between the page's two bench markers changes.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BEGIN, END = "<!-- bench:begin -->", "<!-- bench:end -->"
DEFAULT_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
REPORT_VERSION = 1
PANELS_ACROSS = 3

Report = dict[str, Any]


class Cell(NamedTuple):
    model: str
    tokens: int
    cublaslt_us: float
    unpipelined_us: float
    tilepipe_us: float
    floor_us: float
    route: str

    @property
    def speedup(self) -> float:
        return self.cublaslt_us / self.tilepipe_us


def load_report(path: Path) -> Report:
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(report, dict) or report.get("verb") != "bench":
        raise ValueError(f"{path} is not a report of `tilepipe bench --json`")
    if report["format_version"] != REPORT_VERSION:
        raise ValueError(f"{path} has format {report['format_version']}, not {REPORT_VERSION}")
    if report["gpu"] is None:
        raise ValueError(f"{path} was measured on the CPU, so it has no cuBLASLt times")
    if any(cell.get("precision", report["dtype"]) != report["dtype"] for cell in report["cells"]):
        raise ValueError(f"{path} has quantised weights, but this page is about 16-bit ones")
    if report["wrong"]:
        raise ValueError(f"{path} timed wrong results: {report['wrong'][0]}")
    return report


def cells_of(report: Report) -> list[Cell]:
    return [
        Cell(
            model=cell["model"],
            tokens=cell["tokens"],
            cublaslt_us=cell["cublaslt"]["latency_us"],
            unpipelined_us=cell["unpipelined"]["latency_us"],
            tilepipe_us=cell["tilepipe"]["latency_us"],
            floor_us=cell["floor_us"],
            route=cell["tilepipe"]["backend"] + (", tuned" if cell["tilepipe"]["tuned"] else ""),
        )
        for cell in report["cells"]
    ]


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["---:"] * (len(headings) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rule, *rows])


def summary_table(report: Report) -> str:
    columns = {
        "Speed-up over cuBLASLt": "speedup_over_cublaslt",
        "Worst cell": "worst_over_cublaslt",
        "Over `pipelined=False`": "speedup_over_unpipelined",
        "Time over the floor": "times_floor",
    }
    rows = (
        [summary["tokens"], *(f"{summary[key]:.2f}x" for key in columns.values())]
        for summary in report["summary"]
    )
    return table(["Tokens", *columns], rows)


def cell_table(cells: Sequence[Cell]) -> str:
    def row(cell: Cell) -> list[str]:
        times_us = cell.cublaslt_us, cell.unpipelined_us, cell.tilepipe_us, cell.floor_us
        speedup = f"**{cell.speedup:.2f}x**" if cell.speedup < 1 else f"{cell.speedup:.2f}x"
        return [cell.model, str(cell.tokens), *(f"{t:.1f}" for t in times_us), speedup, cell.route]

    headings = ["cuBLASLt", "`pipelined=False`", "tilepipe", "Floor", "Speed-up", "Route"]
    return table(["Model", "Tokens", *headings], map(row, cells))


def measured_text(report: Report, cells: Sequence[Cell], chart_name: str) -> str:
    machine = report["machine"]
    losses = sum(cell.speedup < 1 for cell in cells)
    return f"""\
Measured by `tilepipe bench` {report["tilepipe_version"]} on one {report["gpu"]}, in \
{report["dtype"].upper()}.
Calls are replayed from CUDA graphs on random data, with weights colder than L2. Each time is the
median of {report["rounds"]} interleaved rounds, and each result was checked against FP32.
cuBLASLt runs the fastest of its heuristic's candidates, with gate and up merged and the activation
fused into one pass or into its epilogue. The floor is the longer of moving the bytes at
{machine["dram_gb_per_s"]:g} GB/s and doing the arithmetic at {machine["peak_tflops"]:g} TFLOP/s.

Geometric means over the models and token counts:

{summary_table(report)}

![Speed relative to cuBLASLt, by model and token count]({chart_name})

Microseconds for one block. tilepipe is slower than cuBLASLt in {losses} of {len(cells)} cells, \
shown in bold.

{cell_table(cells)}
"""


def draw_panel(axes: Axes, cells: Sequence[Cell]) -> None:
    tokens = [cell.tokens for cell in cells]
    floor = [cell.cublaslt_us / cell.floor_us for cell in cells]
    unpipelined = [cell.cublaslt_us / cell.unpipelined_us for cell in cells]
    axes.axhline(1, color="black", linewidth=1, label="cuBLASLt")
    axes.plot(tokens, unpipelined, "s--", color="tab:orange", markersize=3, label="pipelined=False")
    axes.plot(tokens, [cell.speedup for cell in cells], "o-", markersize=4, label="tilepipe")
    axes.plot(tokens, floor, ":", color="grey", label="floor")
    axes.set_xscale("log", base=4)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.tick_params(labelsize="small")
    axes.set(title=cells[0].model, xlabel="tokens")
    axes.grid(alpha=0.25)


def draw_chart(cells: Sequence[Cell], gpu: str, path: Path) -> None:
    models = list(dict.fromkeys(cell.model for cell in cells))
    columns = min(len(models), PANELS_ACROSS)
    rows = math.ceil(len(models) / columns)
    figure = Figure(figsize=(2.2 + 3.2 * columns, 0.8 + 2.8 * rows), layout="constrained")
    for index, model in enumerate(models, start=1):
        axes = figure.add_subplot(rows, columns, index)
        draw_panel(axes, sorted(cell for cell in cells if cell.model == model))
    figure.suptitle(gpu)
    figure.supylabel("speed relative to cuBLASLt", fontsize="medium")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    # The same report gives the same file.
    with matplotlib.rc_context({"svg.hashsalt": "tilepipe", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def rewrite(page: Path, report: Report) -> None:
    text = page.read_text("utf-8") if page.exists() else f"# Performance\n\n{BEGIN}\n{END}\n"
    before, _, rest = text.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} needs the line {BEGIN} and, after it, {END}")
    cells, chart = cells_of(report), page.with_suffix(".svg")
    measured = measured_text(report, cells, chart.name)
    draw_chart(cells, report["gpu"], chart)
    page.write_text(f"{before}{BEGIN}\n{measured}{END}{after}", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("report", type=Path, help="written by tilepipe bench --json")
    parser.add_argument("--page", type=Path, default=DEFAULT_PAGE, help="the chart goes beside it")
    arguments = parser.parse_args()
    try:
        rewrite(arguments.page, load_report(arguments.report))
    except KeyError as error:
        sys.exit(f"{arguments.report} lacks the field {error}")
    except (OSError, ValueError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
