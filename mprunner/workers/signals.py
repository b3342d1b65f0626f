"""Has workers leave Ctrl-C, and the signals by which a scheduler ends a job, to their parent."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType

from mprunner import interrupts
from mprunner.interrupts import ENDING_JOBS
from mprunner.workers import system


def handled_here() -> list[int]:
    """Return the signals by which a job is ended and for which this process has a handler."""
    return [int(number) for number in ENDING_JOBS if callable(signal.getsignal(number))]


@contextlib.contextmanager
def blocked_in_new_programs() -> Iterator[None]:
    """Block the signals that end a job in each interpreter started here, until it has called `leave_to`."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING_JOBS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def leave_to(parent: int, handled: list[int]) -> None:
    """Ignore Ctrl-C, and any such signal that the parent had `handled` at the start or handles when it comes.

    Slurm and systemd signal every process of a job. Unlike `SIG_IGN`, a handler does not pass to the programs that an
    env starts. A process that it forks follows this rule too, except that SIGTERM, which `terminate()` sends, ends it.
    """
    pid = os.getpid()

    def unless_handled(number: int, _: FrameType | None) -> None:
        if (os.getpid() != pid and number == signal.SIGTERM) or not (
            number in handled or system.catches(parent, number)
        ):
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    signal.signal(signal.SIGINT, lambda *_: None)
    for number in ENDING_JOBS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, unless_handled)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, ENDING_JOBS)
    interrupts.are_ignored = True
