"""Tells a worker that is busy from one that will never answer.

A worker whose heartbeat has stopped for `timeout` seconds is stuck. So is a forked worker whose threads all wait for
one another, which happens because a fork copies locks and thread pools, but not their threads.
"""

from __future__ import annotations

import contextlib
import os
import platform
import signal
from dataclasses import dataclass
from pathlib import Path

from mprunner import arguments, interrupts
from mprunner.shm.system import is_linux
from mprunner.workers import system
from mprunner.workers.link import Link

TICK = 0.05  # seconds between two looks at the workers' health
START_PATIENCE = 20.0  # after which a silent start is reported
_BOOT_PATIENCE = 60.0  # starting an interpreter does not count towards `timeout`
_DEADLOCK_PERIOD = 1.0


@dataclass
class Watchdog:
    """Watches one worker's heartbeat while someone waits for that worker."""

    beats: int = 0
    silence: float | None = None  # seconds since `beats` moved, while someone waits for the worker
    looked_at: float = 0.0  # the `silence` at the last look for a deadlock
    standstill: object = None  # what that found
    has_warned: bool = False  # of this silence

    def update(self, link: Link, elapsed: float, timeout: float | None) -> str | None:
        """Count `elapsed` more seconds of waiting. Return why the worker must be killed, or None."""
        beats = link.beats()
        if self.silence is None or beats != self.beats:
            self.beats = beats
            self.silence = 0.0
            self.looked_at = 0.0
            self.standstill, self.has_warned = None, False
            return None
        # A long gap means that this process was away or suspended, perhaps with the worker.
        self.silence += min(elapsed, max((timeout or 0) / 4, 2 * TICK))
        if timeout is not None and self.silence > (timeout if beats else max(timeout, _BOOT_PATIENCE)):
            return f"made no progress for {timeout:g} s and was killed"
        if self.silence - self.looked_at >= _DEADLOCK_PERIOD:
            before, self.standstill, self.looked_at = self.standstill, link.standstill(), self.silence
            if before is not None and before == self.standstill:
                return f"was deadlocked and was killed. {ADVICE}"
        return None

    def warn_of_stuck_start(self, link: Link, name: str) -> None:
        """Warn once, with the worker's stack, if its start has made no progress for long."""
        if self.beats and (self.silence or 0.0) > START_PATIENCE and not self.has_warned:
            self.has_warned = True
            arguments.warn(f"the start of {name} has made no progress for {START_PATIENCE:g} s\n{link.stack()}")


ADVICE = (
    "Every thread of it waits for another. A forked worker has its parent's locks and thread pools, but none of their "
    'threads: if the parent has used JAX or another library with threads, pass start_method="forkserver"'
)
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())  # the system call
_PRIVATE_WAITS = (128, 128 | 9)  # FUTEX_WAIT and FUTEX_WAIT_BITSET, from which no other process can wake
_REALTIME = 256


def standstill(pid: int) -> list[str] | None:
    """Describe a process's threads if each waits without a time limit for another. Otherwise return None.

    The threads are looked at in turn, so it takes two equal results to be sure.
    """
    if not is_linux() or _FUTEX is None:
        return None
    found = []
    with interrupts.held(), contextlib.suppress(OSError):  # it has ended, or the system does not tell
        for thread in sorted(os.listdir(f"/proc/{pid}/task"), key=int):
            folder = Path(f"/proc/{pid}/task/{thread}")
            call = (folder / "syscall").read_text().split()
            if call[:1] != [_FUTEX] or int(call[2], 16) & ~_REALTIME not in _PRIVATE_WAITS or int(call[4], 16):
                return None
            found += [thread, *(line for line in (folder / "status").read_text().splitlines() if "switches" in line)]
        return None if system.catches(pid, signal.SIGALRM) else found  # an alarm is a time limit too
    return None
