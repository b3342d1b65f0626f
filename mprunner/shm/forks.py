"""Keeps the leases that a user's forked child (a `DataLoader` worker, say) may still read.

The child inherits the only write end of a pipe. Until the parent sees that pipe close, it holds
a reference to every lease that was alive at the fork.
"""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mprunner.shm.ring import Ring

rings: weakref.WeakSet[Ring] = weakref.WeakSet()
_forking = threading.local()


class Child:
    """A forked process, as far as the parent can tell whether it has gone."""

    def __init__(self) -> None:
        self._read_end: int | None = None
        with contextlib.suppress(OSError):  # without a pipe it counts as alive for ever
            self._read_end, _forking.write_end = os.pipe()
            os.set_blocking(self._read_end, False)
            weakref.finalize(self, os.close, self._read_end).atexit = False

    def has_gone(self) -> bool:
        try:
            return self._read_end is not None and os.read(self._read_end, 1) == b""
        except BlockingIOError:
            return False


@contextlib.contextmanager
def own_fork() -> Iterator[None]:
    """Marks a fork by mprunner, whose child reads no result that the parent might drop."""
    _forking.own = True
    try:
        yield
    finally:
        _forking.own = False


def _before_fork() -> None:
    _forking.write_end = None
    if getattr(_forking, "own", False):
        return
    held: list[tuple[Ring, Any]] = [(ring, owners) for ring in list(rings) if (owners := ring.owners())]
    if held:
        child = Child()
        for ring, owners in held:
            ring.pin(child, owners)


def _after_fork_in_parent() -> None:
    if _forking.write_end is not None:
        os.close(_forking.write_end)


def _after_fork_in_child() -> None:
    _forking.own = False
    for ring in list(rings):
        ring.close()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
