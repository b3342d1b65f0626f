"""The `mprunner` command. Its modules import numpy and the rest only once a command runs, so help is quick."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from mprunner import arguments

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, by default that of `sys.argv`, and return its exit code."""
    try:
        arguments.require("click", "cli")
    except ModuleNotFoundError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    from mprunner.cli import app

    return app.run(argv)
