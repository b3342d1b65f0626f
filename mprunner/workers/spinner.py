"""The brief spin that precedes a blocking wait."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_SPIN_SECONDS = 400e-6
_CONTENDED_SECONDS = 1.5e-3
_BACK_OFF = 30


class Spinner:
    """Polls for a moment before its owner blocks, since waking up costs more than a short call.

    When a yield hands the core to a busy program, that program keeps it for a whole time slice,
    whereas a blocked process would be woken at once. So a slow yield suspends spinning.
    """

    def __init__(self) -> None:
        self._resume_at = 0.0

    def spin(self, poll: Callable[[], T]) -> T | None:
        """What `poll` returned, as soon as that is true or the spin is over."""
        clock = time.perf_counter
        before = clock()
        if before < self._resume_at:
            return None
        deadline = before + _SPIN_SECONDS
        while not (found := poll()) and before < deadline:
            os.sched_yield()
            now = clock()
            if now - before > _CONTENDED_SECONDS:
                self._resume_at = now + _BACK_OFF * min(now - before, 0.01)
            before = now
        return found
