"""Lets a forked worker print with rich while its parent draws a progress bar."""

from __future__ import annotations

import rich

from mprunner.workers.process_adapter import ProcessAdapter


class RichProcess(ProcessAdapter):
    def __init__(self) -> None:
        self._inherited: list[object] = []  # which must not be finalised in a worker

    def after_fork(self) -> None:
        """Drop the global console, whose lock the thread that draws the bar may have held. rich makes a new one."""
        self._inherited.append(vars(rich).get("_console"))
        vars(rich)["_console"] = None
