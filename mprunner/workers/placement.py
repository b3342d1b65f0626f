"""Keeps workers that take short turns from settling on one core."""

from __future__ import annotations

import time

import numpy as np

from mprunner.workers import system

MAX_CORES = 1024  # higher numbers are left to the kernel
_PAUSE = 0.05  # seconds between two moves, should the other core be busy with another program


class Placement:
    """One worker's view of where all of them last ran.

    A spinning parent makes its core look busy. Two workers on one core and the parent on another is
    then as balanced to the kernel as any other order, and it keeps that order for a fifth of the
    time. So a worker that finds another on its core moves to a free one. It is not pinned there.
    """

    def __init__(self, worker: int, core_of_worker: np.ndarray, worker_on_core: np.ndarray) -> None:
        """Both arrays are shared, and hold numbers plus one."""
        self._worker = worker + 1
        self._core_of_worker, self._worker_on_core = core_of_worker.data, worker_on_core.data
        self._current_core = system.core_getter()
        self._next_move = 0.0

    def check(self) -> None:
        """Call this when work arrives."""
        core = self._current_core()
        if not 0 <= core < MAX_CORES:
            return
        other = self._worker_on_core[core]
        if other and self._core_of_worker[other - 1] == core + 1:
            if other == self._worker or time.monotonic() < self._next_move:
                return
            self._next_move = time.monotonic() + _PAUSE
            system.move_away_from({taken - 1 for taken in self._core_of_worker})
            core = self._current_core()
        if core < MAX_CORES:
            self._core_of_worker[self._worker - 1] = core + 1
            self._worker_on_core[core] = self._worker


def worker_on_this_core(worker_on_core: np.ndarray) -> int:
    """The worker that was last seen on the caller's core, or -1."""
    core = system.core_getter()()
    return int(worker_on_core[core]) - 1 if 0 <= core < MAX_CORES else -1
