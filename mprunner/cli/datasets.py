"""`mprunner info`."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from mprunner import installing
from mprunner.cli import extras, options

if TYPE_CHECKING:
    from mprunner.datasets import Dataset

_BINS, _BAR = 10, 40


@click.command(short_help="Summarise a dataset and plot its returns.")
@click.argument("dataset")
@click.option("--plot", metavar="FILE", help="Also draw the returns as a .png, .svg or .pdf.")
@options.root
@options.reporting
def info(dataset: str, plot: str | None, root: str | None) -> options.Printout:
    """Summarise DATASET, the id or the folder of a Minari dataset, with a histogram of its returns."""
    extras.require(datasets=True, plot=plot is not None)
    from mprunner import datasets

    stored = datasets.load(dataset, root)
    data = _summary(stored)
    if plot is not None:
        _draw(stored, plot)
    rows = [[name.replace("_", " "), _shown(value)] for name, value in data.items() if value is not None]
    return options.Printout(data, "\n\n".join(filter(None, [options.table(rows), _histogram(stored.returns)])))


def _summary(dataset: Dataset) -> dict[str, Any]:
    metadata = dataset.metadata
    return {
        "dataset": dataset.id,
        "path": str(dataset.path),
        "env": json.loads(metadata.get("env_spec") or "{}").get("id"),
        "algorithm_name": metadata.get("algorithm_name"),
        "observation_space": str(dataset.observation_space),
        "action_space": str(dataset.action_space),
        "episodes": len(dataset),
        "steps": dataset.total_steps,
        "megabytes": metadata.get("dataset_size"),
        "complete": metadata.get("mprunner", {}).get("complete"),
        "return": _statistics(dataset.returns),
        "length": _statistics(dataset.lengths),
    }


def _statistics(values: Any) -> dict[str, float] | None:
    if not len(values):
        return None
    std = float(values.std(ddof=1)) if len(values) > 1 else 0.0
    return {"mean": float(values.mean()), "std": std, "min": values.min().item(), "max": values.max().item()}


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {number:.5g}" for name, number in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no: it is being recorded, or needs --resume"
    return f"{value:,}" if isinstance(value, int) else " ".join(str(value).split())


def _histogram(returns: Any) -> str:
    import numpy as np

    finite = returns[np.isfinite(returns)]
    if not len(finite):
        return ""
    low, high = finite.min(), finite.max()
    edges = np.linspace(low, high, 1 + min(_BINS, len(np.unique(finite))))
    counts, _ = np.histogram(finite, edges)
    rows = [
        [f"{left:.5g} to {right:.5g}", f"{count:,}", "#" * int(np.ceil(_BAR * count / counts.max()))]
        for left, right, count in zip(edges, edges[1:], counts, strict=False)
    ]
    return options.table([["return", "episodes", ""], *rows])


def _draw(dataset: Dataset, path: str) -> None:
    import numpy as np

    figure = installing.require("matplotlib.figure", "datasets").Figure((9, 3.5), layout="constrained")
    in_order, spread = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    in_order.plot(dataset.returns, ".", markersize=3)
    in_order.set(xlabel="episode", ylabel="return", title=dataset.id)
    spread.hist(dataset.returns[np.isfinite(dataset.returns)], bins=30, orientation="horizontal")
    spread.set(xlabel="episodes")
    figure.savefig(path)
