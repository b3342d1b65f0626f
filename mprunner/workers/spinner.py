"""The brief spin that precedes a blocking wait, and the placement that gives each spinning worker its own core."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import numpy as np

from mprunner.workers import system

T = TypeVar("T")

_SPIN_SECONDS = 400e-6
_LONG_SPIN_SECONDS = 1.5e-3  # outlasts the forward pass of a small network
_TURN_SECONDS = 50e-6  # the most that one yield counts towards that
_CONTENDED_SECONDS = 1.5e-3
_BACK_OFF = 30
_WARY_SECONDS = 0.02


class Spinner:
    """Polls for a moment before its owner blocks, since waking up costs more than a short call.

    When a yield hands the core to a busy program, that program keeps it for a whole time slice,
    whereas a blocked process would be woken at once. So slow yields suspend spinning. It takes two
    in short succession, since a single one is most often the kernel or a hypervisor at work.
    """

    def __init__(self) -> None:
        self._seconds = _SPIN_SECONDS
        self._resume_at = 0.0
        self._wary_until = 0.0

    def spin(self, poll: Callable[[], T]) -> T | None:
        """Call `poll` until its result is true or the spin is over, and return the last result."""
        before = perf_counter()
        if before < self._resume_at:
            return None
        left = self._seconds
        while not (found := poll()) and left > 0:
            os.sched_yield()
            now = perf_counter()
            left -= now - before if now - before < _TURN_SECONDS else _TURN_SECONDS
            if now - before > _CONTENDED_SECONDS:
                left = 0.0
                pause = _BACK_OFF * min(now - before, 0.01) if before < self._wary_until else 0.0
                self._resume_at = now + pause
                self._wary_until = now + pause + _WARY_SECONDS
            before = now
        return found

    def slept(self, seconds: float) -> None:
        """Say how long the wait went on after a spin. Later spins are long if a long one would have sufficed."""
        self._seconds = _LONG_SPIN_SECONDS if self._seconds + seconds < _LONG_SPIN_SECONDS else _SPIN_SECONDS


MAX_CORES = 1024  # higher numbers are left to the kernel
_PAUSE = 0.05  # seconds between two moves, should the other core be busy with another program


class Placement:
    """Keeps workers that take short turns from settling on one core.

    A spinning parent makes its core look busy. Two workers on one core and the parent on another is
    then as balanced to the kernel as any other order, and it keeps that order for a fifth of the
    time. So a worker that finds another on its core moves to a free one. It is not pinned there.
    """

    def __init__(self, worker: int, core_of_worker: np.ndarray, worker_on_core: np.ndarray) -> None:
        """Place worker number `worker`. All workers share both arrays, which hold numbers plus one."""
        self._worker = worker + 1
        self._core_of_worker, self._worker_on_core = core_of_worker.data, worker_on_core.data
        self._current_core = system.core_getter()
        self._next_move = 0.0

    def check(self) -> None:
        """Record this worker's core, and move to a free one if another worker is there. Call this when work arrives."""
        core = self._current_core()
        if not 0 <= core < MAX_CORES:
            return
        other = self._worker_on_core[core]
        if other and self._core_of_worker[other - 1] == core + 1:
            if other == self._worker or perf_counter() < self._next_move:
                return
            self._next_move = perf_counter() + _PAUSE
            system.move_away_from({taken - 1 for taken in self._core_of_worker})
            core = self._current_core()
        if core < MAX_CORES:
            self._core_of_worker[self._worker - 1] = core + 1
            self._worker_on_core[core] = self._worker
