"""Keeps the workers of a failed `fill` out of slots that have since been given to someone else.

Such a worker may be deep in a slow step, so the parent cannot wait for its answer. Instead each
write shows a ticket, under a shared lock on the segment's file. The parent changes the ticket under
the exclusive lock, which waits for a copy at most. The kernel frees the lock of a worker that dies.
"""

from __future__ import annotations

import fcntl
import time

import numpy as np

from mprunner.errors import WorkerTimeout
from mprunner.replay.rows import Place

_PATIENCE = 10.0


class Fence:
    """The ticket that writers must show, and the place that it is for.

    They lie in `cell`, five shared integers in the segment whose file is `fd`. So one `fill` after another sends the
    same job, which needs no pickle.
    """

    def __init__(self, fd: int, cell: np.ndarray) -> None:
        self._fd, self._cell = fd, cell.data

    @property
    def ticket(self) -> int:
        return self._cell[0]

    def open(self, place: Place) -> int:
        """Name the place of the next write, and return the ticket for it."""
        cell = self._cell
        cell[1], cell[2], previous, cell[4] = place
        cell[3] = -1 if previous is None else previous
        return cell[0]

    def enter(self, ticket: int) -> Place | None:
        """Take the shared lock, and return where `ticket` may write, if anywhere. Call `leave` in either case."""
        fcntl.lockf(self._fd, fcntl.LOCK_SH)
        current, start, width, previous, reach = self._cell.tolist()
        return Place(start, width, None if previous < 0 else previous, reach) if ticket == current else None

    def leave(self) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN)

    def revoke(self) -> None:
        """Change the ticket. Once this returns, nobody writes with an earlier one."""
        deadline = time.monotonic() + _PATIENCE
        try:
            while not self._try_to_lock():
                if time.monotonic() > deadline:
                    raise WorkerTimeout(
                        "a worker of a failed fill is frozen in the middle of a write; close its runner"
                    )
                time.sleep(0.001)
            self._cell[0] += 1
        finally:
            self.leave()

    def _try_to_lock(self) -> bool:
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        return True
