"""Draws tables of speeds as bar charts."""

from __future__ import annotations

import math
import re
import textwrap
from pathlib import Path

from benchmarks.harness import Table

SPEED = "steps/s"


def draw(tables: list[Table], path: Path) -> None:
    """One panel for each table with a column `steps/s`. Without any, there is no file."""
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
        axes.set_title(textwrap.fill(title.replace("`", ""), 52), loc="left", fontsize=10)
        axes.set(xlabel="env steps per second", xlim=(0, 1.2 * speeds[-1]), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _bars(table: Table) -> list[tuple[float, str]]:
    if SPEED not in table.header:
        return []
    cells = [(row[table.header.index(SPEED)], row[0].replace("`", "")) for row in table.rows]
    return [(float(cell.replace(",", "")), name) for cell, name in cells if re.fullmatch(r"\d[\d,]*(\.\d+)?", cell)]
