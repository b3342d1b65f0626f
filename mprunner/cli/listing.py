"""`mprunner list`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import click

from mprunner.cli import extras, options


@click.command("list", short_help="List the datasets on this machine.")
@options.root
@options.reporting
def list_datasets(root: str | None) -> options.Printout:
    """List the Minari datasets in Minari's folder, or in --root."""
    extras.require(datasets=True)
    from mprunner.datasets import locations

    top = locations.root_of(root)
    if root is not None and not top.is_dir():
        raise FileNotFoundError(f"--root: there is no folder {top}")
    found = [_summary(name, top / name) for name in locations.names_in(top)]
    rows = [
        [one["dataset"], one["env"] or "", *map(_shown, (one["episodes"], one["steps"], one["megabytes"])), _state(one)]
        for one in found
    ]
    text = options.table([["dataset", "env", "episodes", "steps", "MB", ""], *rows])
    return options.Printout({"root": str(top), "datasets": found}, text if found else f"There is no dataset in {top}")


def _summary(name: str, path: Path) -> dict[str, Any]:
    """One that cannot be read has only its name and path."""
    try:
        metadata = dict(json.loads((path / "data" / "metadata.json").read_bytes()))
        env = json.loads(metadata.get("env_spec") or "{}").get("id")
    except (OSError, TypeError, ValueError):
        metadata, env = {}, None
    sizes = {"episodes": "total_episodes", "steps": "total_steps", "megabytes": "dataset_size"}
    summary = {"dataset": name, "path": str(path), "env": env} | {
        ours: metadata.get(key) for ours, key in sizes.items()
    }
    return summary | {"complete": metadata.get("mprunner", {}).get("complete")}


def _shown(number: Any) -> str:
    return f"{number:,}" if isinstance(number, int | float) else ""


def _state(summary: dict[str, Any]) -> str:
    return "unreadable" if summary["episodes"] is None else "unfinished" if summary["complete"] is False else ""
