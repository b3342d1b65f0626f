"""Lets a forked worker print with tqdm while its parent draws a progress bar."""

from __future__ import annotations

import tqdm.std

from mprunner.workers.process_adapter import ProcessAdapter


class TqdmProcess(ProcessAdapter):
    def after_fork(self) -> None:
        """Free the lock of `tqdm.write`, which the thread that draws the bar may have held."""
        if (lock := getattr(tqdm.std.TqdmDefaultWriteLock, "th_lock", None)) is not None:
            lock._at_fork_reinit()
