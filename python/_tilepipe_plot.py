"""`tilepipe-plot`: draws the reports of `tilepipe study NAME --json FILE`.

This module lies outside the package, so that the command does not pay for importing torch.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT_VERSION = 1

Row = dict[str, Any]
#: The rows of each table, by its name.
Tables = dict[str, list[Row]]


NAMES = {"tflops": "tuned", "cublas_tflops": "cuBLAS", "footprint_kib": "footprint, KiB"}


def words(key: str) -> str:
    key = NAMES.get(key, key)
    return key.removesuffix("_us").removesuffix("_percent").replace("_", " ")


@dataclass(frozen=True)
class Lines:
    """A line for each of `columns`, and for each value of the column `split`."""

    title: str
    table: str
    x: str
    columns: Sequence[str]
    unit: str
    log: str = ""
    split: str | None = None

    def __call__(self, axes: Axes, tables: Tables) -> None:
        rows = tables[self.table]
        for part in dict.fromkeys(row.get(self.split or "") for row in rows):
            chosen = [row for row in rows if row.get(self.split or "") == part]
            for column in self.columns:
                points = sorted((row[self.x], row[column]) for row in chosen)
                label = words(column) if part is None else f"{part}, {words(column)}"
                axes.plot(*zip(*points, strict=True), marker="o", markersize=3, label=label)
        axes.set(title=self.title, xlabel=words(self.x), ylabel=self.unit)
        if "x" in self.log:
            axes.set_xscale("log")
        if "y" in self.log:
            axes.set_yscale("log")
        else:
            axes.set_ylim(bottom=0)
        if len(axes.lines) > 1:
            axes.legend(fontsize=6)


@dataclass(frozen=True)
class Bars:
    """A bar for each of `columns` in each row, which `label` names."""

    title: str
    table: str
    label: str
    columns: Sequence[str]
    unit: str
    only: Callable[[Row], bool] = bool

    def __call__(self, axes: Axes, tables: Tables) -> None:
        rows = list(filter(self.only, tables[self.table]))
        height = 0.8 / len(self.columns)
        for index, column in enumerate(self.columns):
            places = [place - 0.4 + (index + 0.5) * height for place in range(len(rows))]
            values = [row[column] for row in rows]
            bars = axes.barh(places, values, height, label=words(column))
            labels = [f"{value:.{0 if value >= 100 else 1 + (value < 2)}f}" for value in values]
            axes.bar_label(bars, labels, padding=2, fontsize=6)
        axes.set_yticks(range(len(rows)), [self.label.format(**row) for row in rows])
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.set(title=self.title, xlabel=self.unit)
        if len(self.columns) > 1:
            axes.set_ylim(len(rows) - 0.5, -0.5 - 0.15 * len(rows))  # Room for the legend.
            axes.legend(loc="upper center", ncols=len(self.columns), fontsize=6, columnspacing=1)


def roofline(axes: Axes, tables: Tables) -> None:
    """Places steps by the bytes that ncu counted from L2, or else by the predicted ones."""
    roofs = tables["roofs"][0]
    steps = {row["step"]: row for row in tables["steps"]}
    is_counted = tables["traffic"][0]["from_l2_gb"] is not None
    ends = (0.1, 500)
    for level in ("L2", "DRAM"):
        slope = roofs[f"{level.lower()}_gb_per_s"] / 1e3
        axes.plot(ends, [slope * end for end in ends], color="gray", linewidth=0.8)
        axes.annotate(level, (ends[0] * 1.5, slope * ends[0] * (2.2 if level == "L2" else 1)))
    axes.axhline(roofs["fp32_tflops"], color="gray", linewidth=0.8)
    axes.annotate("FP32 lanes", (ends[0] * 1.5, roofs["fp32_tflops"] * 1.15))
    for name in ("cuBLAS FP32", "cuBLAS BF16"):
        axes.axhline(steps[name]["tflops"], color="black", linewidth=0.8, linestyle=":")
        axes.annotate(name, (ends[0] * 1.5, steps[name]["tflops"] * 0.65))
    for row, marker in zip(tables["traffic"], "ov^<>sDx*P+" * 2, strict=False):
        step = steps[row["step"]]
        if gigabytes := row["from_l2_gb" if is_counted else "predicted_global_gb"]:
            intensity = step["tflops"] * step["time_us"] / 1e3 / gigabytes
            axes.plot(intensity, step["tflops"], marker, markersize=4, label=row["step"])
    axes.set(
        title="Roofline",
        xscale="log",
        yscale="log",
        xlim=ends,
        ylim=(0.1, 3 * steps["cuBLAS BF16"]["tflops"]),
        xlabel=f"FLOP per byte, {'counted from L2' if is_counted else 'as predicted'}",
        ylabel="TFLOP/s",
    )
    axes.legend(loc="lower right", fontsize=6)


def block_at(tokens: int) -> Bars:
    def only(row: Row) -> bool:
        return bool(row["tokens"] == tokens)

    return Bars(f"{tokens} tokens", "block", "{format} {way}", ["time_us"], "us", only)


def machine_figures(axes: Axes, tables: Tables) -> None:
    ratios = [{**row, "ratio": row["measured"] / row["base"]} for row in tables["figures"]]
    Bars("Measured fields", "ratios", "{field}", ["ratio"], "over the base's")(
        axes, {"ratios": ratios}
    )


SMALL_PROBLEMS = ["block_each_us", "padded_to_warps_us", "batched_us"]
HOST_COPIES = ["kernel_us", "with_pinned_us", "with_pageable_us"]
LINK_LOSSES = ["together_loss_percent", "in_turns_loss_percent"]
SUM_ERRORS = ["bf16_error", "fp32_error"]

PANELS: dict[str, list[Callable[[Axes, Tables], None]]] = {
    "threads": [
        Lines("Scaling", "scaling", "threads", ["speedup"], "speed-up", "xy"),
        Lines("Block sizes", "block_sizes", "block_threads", ["time_us"], "us", "xy"),
        Bars("Small products", "small_problems", "{n} x {n}", SMALL_PROBLEMS, "us"),
    ],
    "memory": [
        Lines("Latency", "latency", "footprint_kib", ["latency_cycles"], "cycles", "x"),
        Lines("Vector add", "vector_add", "stride", HOST_COPIES, "us", "xy"),
        Bars("Bank conflicts", "bank_conflicts", "padding {padding_words}", ["gb_per_s"], "GB/s"),
    ],
    "warps": [
        Lines("Branches", "divergence", "paths", ["uniform_us", "divergent_us"], "us"),
        Bars("Combining", "combining", "{operation}", ["shared_memory_us", "shuffles_us"], "us"),
    ],
    "window": [Lines("Window sums", "radii", "radius", ["naive_us", "tiled_us"], "us", "xy")],
    "ladder": [
        Bars("Steps", "steps", "{step}", ["of_cublas_percent"], "% of cuBLAS in its format"),
        roofline,
        Bars("Autotuning", "tuning", "L {l}, V {v}, S {s}", ["tflops"], "TFLOP/s"),
        Bars("Sizes", "sizes", "N = {n}", ["tflops", "cublas_tflops"], "TFLOP/s"),
    ],
    "fusion": [
        block_at(16),
        block_at(2048),
        Lines("Long sums", "long_sums", "terms", SUM_ERRORS, "relative error", "xy", "kind"),
    ],
    "machine": [machine_figures],
    "link": [
        Bars("Loss to the link", "producer", "{tokens} x {inputs}", LINK_LOSSES, "%"),
        Bars("Flags ahead of their tiles", "order", "left out: {left_out}", ["early"], "flags"),
    ],
}


def draw(report: Any, target: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    if not isinstance(report, dict) or report.get("study") not in PANELS:
        raise ValueError("it is not a report of `tilepipe study NAME --json FILE`")
    if (version := report.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"its format_version is {version}, but must be {FORMAT_VERSION}")
    tables = {name: table["rows"] for name, table in report["tables"].items()}
    panels = PANELS[report["study"]]
    down = 2 if len(panels) > 3 else 1
    across = len(panels) // down
    with matplotlib.rc_context({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "study"}):
        size = (4.8 * across, 7) if down > 1 else (max(3.4 * across, 4.8), 2.9)
        figure = Figure(figsize=size, layout="constrained")
        for index, panel in enumerate(panels):
            panel(figure.add_subplot(down, across, index + 1), tables)
        verdict = "" if report["passed"] else ": WRONG RESULTS"
        figure.suptitle(f"{report['study']} on {report['gpu']}{verdict}")
        figure.savefig(target, metadata={"Date": None} if target.suffix == ".svg" else None)


def refuse_clashes(pictures: dict[Path, Path]) -> None:
    """Exits if a report's picture would replace a report, or another report's picture."""

    def identity(path: Path) -> object:
        if not path.exists():
            return os.path.realpath(path)
        return path.stat().st_dev, path.stat().st_ino

    taken = {identity(report): f"the report {report}" for report in pictures}
    for report, picture in pictures.items():
        if other := taken.get(identity(picture)):
            sys.exit(
                f"tilepipe-plot: {picture}, for {report}, must not be the same file as {other}"
            )
        taken[identity(picture)] = f"the picture for {report}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="tilepipe-plot", description="Draws each report of `tilepipe study` as one picture."
    )
    parser.add_argument("reports", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="default: beside each report")
    parser.add_argument("--format", choices=["png", "svg", "pdf"], default="png")
    flags = parser.parse_args(arguments)
    pictures = {
        path: (flags.output or path.parent) / f"{path.stem}.{flags.format}"
        for path in flags.reports
    }
    refuse_clashes(pictures)
    for path, target in pictures.items():
        try:
            report = json.loads(path.read_text())
            target.parent.mkdir(parents=True, exist_ok=True)
            draw(report, target)
        except ImportError as error:
            sys.exit(f"tilepipe-plot: {error}: run `pip install matplotlib`")
        except KeyError as error:
            sys.exit(f"tilepipe-plot: {path}: the report lacks {error}")
        except (OSError, ValueError) as error:
            sys.exit(f"tilepipe-plot: {path}: {error}")
        print(target)


if __name__ == "__main__":
    main()
