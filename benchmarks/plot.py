"""Draws tables of speeds as bar charts, or as curves against the number of cores."""

from __future__ import annotations

import math
import re
import textwrap
from pathlib import Path

from benchmarks.harness import Table

SPEED = "steps/s"


def draw(tables: list[Table], path: Path) -> None:
    """One panel for each table with a column `steps/s`. Without any, there is no file."""
    if tables and tables[0].header[1] == "1 core":
        _draw_curves(tables[0], path)
        return
    panels = [(table.title, bars) for table in tables if (bars := _bars(table))]
    path.unlink(missing_ok=True)
    if not panels:
        return
    from matplotlib.figure import Figure

    columns = min(2, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(6.5 * columns, 3.8 * rows), layout="constrained")
    for at, (title, bars) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, at + 1)
        speeds, names = zip(*sorted(bars), strict=True)
        colours = ["#1f6fb2" if "mprunner" in name else "#b8b8b8" for name in names]
        axes.bar_label(axes.barh(range(len(names)), speeds, tick_label=names, color=colours), fmt="{:,.0f}", padding=3)
        axes.set_title(textwrap.fill(title.replace("`", ""), 38), loc="left", fontsize=10)
        axes.set(xlabel="env steps per second", xlim=(0, 1.2 * speeds[-1]), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _bars(table: Table) -> list[tuple[float, str]]:
    if SPEED not in table.header:
        return []
    cells = [(row[table.header.index(SPEED)], row[0].replace("`", "")) for row in table.rows]
    return [(speed, name) for cell, name in cells if not math.isnan(speed := _number(cell))]


def _number(cell: str) -> float:
    return float(cell.replace(",", "")) if re.fullmatch(r"\d[\d,]*(\.\d+)?", cell) else math.nan


def _draw_curves(table: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes, cores = figure.add_subplot(), [int(name.split()[0]) for name in table.header[1:]]
    for name, *cells in table.rows:
        axes.plot(cores, list(map(_number, cells)), "o-" if "mprunner" in name else ".--", label=name.replace("`", ""))
    axes.set_title(table.title, loc="left", fontsize=10)
    axes.set(xlabel="cores", ylabel="env steps per second", xticks=cores, ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
