"""`mprunner combine`."""

from __future__ import annotations

from typing import Any

import click

from mprunner.cli import extras, options


@click.command(short_help="Write the episodes of several datasets as a new one.")
@click.argument("sources", metavar="DATASET...", nargs=-1, required=True)
@options.target
@options.compression
@options.metadata
@options.root
@options.reporting
def combine(sources: tuple[str, ...], dataset: str, **given: Any) -> options.Printout:
    """Write the episodes of each DATASET, an id or a folder, as a new dataset. Every bit is kept."""
    extras.require(datasets=True)
    from mprunner import datasets
    from mprunner.datasets import locations

    stored = datasets.combine(sources, locations.id_or_path(dataset, given["root"]), **given)
    data = {"dataset": stored.id, "path": str(stored.path), "episodes": len(stored), "steps": stored.total_steps}
    return options.Printout(
        data, f"{stored.id}: {len(stored):,} episodes, {stored.total_steps:,} steps, in {stored.path}"
    )
