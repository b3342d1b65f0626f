"""Words of shared memory by which a worker shows progress and learns that a call is unwanted.

They are advisory, so they need no ordering: a late read only delays a timeout or a cancellation.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

STRIDE = 64  # bytes for each worker: a cache line
BEATS, CANCELLED, ANSWERED, EXCUSED, CLOSED, LOG_WRITTEN, LOG_READ, LOG_ORIGIN = range(8)
CLEARED_AT_START = BEATS, ANSWERED, EXCUSED, LOG_WRITTEN, LOG_READ, LOG_ORIGIN

_timed: weakref.WeakSet[Heartbeat] = weakref.WeakSet()  # this process's

F = TypeVar("F", bound=Callable[..., Any])


class Cancelled(BaseException):
    """The parent has given up on this call. No `except Exception` in user code may stop it."""


class Heartbeat:
    """A worker's side. The default one, for code in the caller's process, is never cancelled."""

    def __init__(self, words: memoryview | None = None, timed: bool = False) -> None:
        self.words = memoryview(bytearray(STRIDE)).cast("q") if words is None else words
        self.timed = timed
        self.call_id = 1
        if timed:
            _timed.add(self)

    def beat(self) -> None:
        """Say that something has finished: a step, a reset, a method call or an import."""
        self.words[BEATS] += 1

    def closed_one(self) -> None:
        """Say that an env or another object is closed, so that the next one gets the whole time for that."""
        self.words[CLOSED] += 1
        self.beat()

    def check(self) -> None:
        if self.words[CANCELLED] >= self.call_id:
            raise Cancelled

    def beating(self, function: F) -> F:
        """`function` followed by a beat. Costs nothing unless there is a timeout."""
        if not self.timed:
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            self.beat()
            return result

        return call  # type: ignore[return-value]


@contextlib.contextmanager
def kept_beating() -> Iterator[None]:
    """Around long work of mprunner's own, which a timeout for the user's code must not cut off."""
    pulses = list(_timed)
    try:
        for heartbeat in pulses:
            heartbeat.words[EXCUSED] += 1
        yield
    finally:
        for heartbeat in pulses:
            heartbeat.words[EXCUSED] -= 1
            heartbeat.beat()


def progress(words: memoryview) -> int:
    """A count that moves with each beat, and all the time inside `kept_beating`, even while that holds the GIL."""
    return words[BEATS] + (time.monotonic_ns() if words[EXCUSED] else 0)


def words_of(memory: Any, worker: int) -> memoryview:
    """One worker's words in the pool's control memory."""
    return memoryview(memory)[worker * STRIDE : (worker + 1) * STRIDE].cast("q")


def log_flag_of(memory: Any) -> memoryview:
    """The words that follow the last worker's, and that all of them share."""
    return words_of(memory, len(memory) // STRIDE - 1)
