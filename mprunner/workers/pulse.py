"""Words of shared memory by which a worker shows progress and learns that a call is unwanted.

They are advisory, so they need no ordering: a late read only delays a timeout or a cancellation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

STRIDE = 64  # bytes for each worker: a cache line
BEATS, CANCELLED, ANSWERED = 0, 1, 2

F = TypeVar("F", bound=Callable[..., Any])


class Cancelled(BaseException):
    """The parent has given up on this call. No `except Exception` in user code may stop it."""


class Pulse:
    """A worker's side. The default one, for code in the caller's process, is never cancelled."""

    def __init__(self, words: memoryview | None = None, timed: bool = False) -> None:
        self.words = memoryview(bytearray(STRIDE)).cast("q") if words is None else words
        self.timed = timed
        self.call_id = 1

    def beat(self) -> None:
        """Say that something has finished: a step, a reset, a method call or an import."""
        self.words[BEATS] += 1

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


def words_of(memory: Any, worker: int) -> memoryview:
    """One worker's words in the pool's control memory."""
    return memoryview(memory)[worker * STRIDE : (worker + 1) * STRIDE].cast("q")
