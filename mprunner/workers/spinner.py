"""The brief spin that precedes a blocking wait."""

from __future__ import annotations

import os
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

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
        """What `poll` returned, as soon as that is true or the spin is over."""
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
