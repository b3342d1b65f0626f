"""The `mprunner` command. Its modules import numpy and the rest only once a command runs, so help is quick."""

from __future__ import annotations

from collections.abc import Sequence

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit code."""
    from mprunner.cli import app

    return app.run(argv)
