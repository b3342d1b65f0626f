"""Writes the last `throughput` run into the README and the docs: `python -m benchmarks.publish`.

Its figures are kept in `benchmarks/published.json`, and a test checks that both pages still show just those.
"""

from __future__ import annotations

import json
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS, FIGURES = ROOT / "benchmarks" / "results", ROOT / "benchmarks" / "published.json"

Figures = dict[str, dict[str, float]]
"""Steps per second, by workload and contender."""

COLUMNS = {  # by the start of a table's title
    "CartPole-v1, 64x64 MLP, ": "CartPole",
    "HalfCheetah": "HalfCheetah",
    "Atari Pong": "Atari Pong",
    "224x224x3": "224×224×3 frames",  # noqa: RUF001
}
HEADLINE = {
    "mprunner `accelerate`": "**mprunner with `accelerate`**",
    "mprunner `rollout`": "**mprunner without it**",
    "Gymnasium SyncVectorEnv": "Gymnasium's `SyncVectorEnv`",
    "Gymnasium AsyncVectorEnv": "Gymnasium's `AsyncVectorEnv`",
    "SB3 SubprocVecEnv": "SB3's `SubprocVecEnv`",
    "TorchRL MultiSyncCollector": "TorchRL's `MultiSyncCollector`",
    "EnvPool": "EnvPool",
    "EnvPool, async": "EnvPool, async",
}


def table(figures: Figures, rows: dict[str, str], reference: str | None) -> str:
    """Steps per second, or their multiples of the contender `reference`."""

    def cell(rates: dict[str, float], contender: str) -> str:
        if contender not in rates:
            return ""
        return f"{rates[contender]:,.0f}" if reference is None else f"{rates[contender] / rates[reference]:.2f}"

    lines = [["", *figures], ["---"] * (1 + len(figures))]
    lines += [[label, *(cell(rates, contender) for rates in figures.values())] for contender, label in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _ours_first(contender: str) -> tuple[bool, str]:
    return not contender.startswith("mprunner"), contender.lower()


def pages(figures: Figures) -> dict[Path, str]:
    """Each page's text, with its table up to date."""
    contenders = sorted({name for rates in figures.values() for name in rates}, key=_ours_first)
    tables = {
        ROOT / "README.md": table(figures, HEADLINE, "Gymnasium SyncVectorEnv"),
        ROOT / "docs" / "benchmarks.md": table(figures, {name: name for name in contenders}, None),
    }
    written = r"(?s)(<!-- written by benchmarks/publish.py -->\n).*?(<!-- end -->)"
    return {
        page: re.sub(written, lambda found, text=text: f"{found[1]}\n{text}\n{found[2]}", page.read_text("utf-8"))
        for page, text in tables.items()
    }


def main() -> None:
    run = json.loads((RESULTS / "throughput.json").read_text())
    figures: Figures = {}
    for start, column in COLUMNS.items():
        (found,) = (one for one in run if one["title"].startswith(start))
        figures[column] = {row[0]: float(row[1].replace(",", "")) for row in found["rows"] if row[1][0].isdigit()}
    FIGURES.write_text(json.dumps(figures, indent=1) + "\n")
    for page, text in pages(figures).items():
        page.write_text(text, "utf-8")
    shutil.copy(RESULTS / "throughput.png", ROOT / "docs" / "images")


if __name__ == "__main__":
    main()
