"""A ring's segments, and the slots that leases take in them."""

from __future__ import annotations

import mmap
import os
import weakref
from dataclasses import dataclass, field

import numpy as np

from mprunner.shm import forks, system
from mprunner.shm.segment import Segment

_WORTH_A_FINALIZER = 1 << 18  # bytes


@dataclass(slots=True)
class Slot:
    segment: Segment
    start: int
    size: int
    owner: weakref.ref[np.ndarray] | None = None
    listed: bool = True  # False once it may not be used again
    children: tuple[forks.Child, ...] = ()  # forked while it was leased, so they may still read it

    def holder(self) -> np.ndarray | None:
        return None if self.owner is None else self.owner()

    def is_taken(self) -> bool:
        return self.holder() is not None or not all(child.has_gone() for child in self.children)

    def is_held(self) -> bool:
        """By the user. A worker is given every result that there is at its fork, and most likely wants none."""
        return self.holder() is not None or any(not (one.is_worker or one.has_gone()) for one in self.children)


@dataclass(slots=True, eq=False)
class Arena:
    """A segment and its slots, in order of address."""

    segment: Segment
    slots: list[Slot] = field(default_factory=list)
    cursor: int = 0  # the sweep goes on before this slot

    def sweep(self, size: int) -> Slot | None:
        """The next gap of `size` bytes, stepping over held leases. None at the segment's end."""
        slots = self.slots
        while True:
            at = min(self.cursor, len(slots))
            start = slots[at - 1].start + slots[at - 1].size if at else 0
            end = slots[at].start if at < len(slots) else self.segment.size
            if end - start >= size:
                slots.insert(at, Slot(self.segment, start, size))
                self.cursor = at + 1
                return slots[at]
            if at == len(slots):
                return None
            if slots[at].is_taken():
                self.cursor = at + 1
            else:
                slots[at].listed = False
                del slots[at]

    def held_bytes(self) -> int:
        return sum(slot.size for slot in self.slots if slot.is_held())

    def trim(self) -> None:
        """Give the system all pages that no lease has. Nothing may be put into this arena afterwards."""
        self.slots = [slot for slot in self.slots if slot.is_taken()]
        edges = [0, *(edge for slot in self.slots for edge in (slot.start, slot.start + slot.size)), self.segment.size]
        for start, stop in zip(edges[::2], edges[1::2], strict=True) if self.slots else ():
            system.give_back(self.segment.memory, start, stop)

    def trim_as_leases_end(self) -> None:
        """For an arena that no ring will look at again."""
        self.trim()
        for slot in self.slots if len(self.slots) > 1 else ():
            if slot.size >= _WORTH_A_FINALIZER and not slot.children and (owner := slot.holder()) is not None:
                span = self.segment.memory, slot.start, slot.start + slot.size
                weakref.finalize(owner, _give_back_unless_forked, *span, os.getpid(), forks.count).atexit = False


def _give_back_unless_forked(memory: mmap.mmap, start: int, stop: int, pid: int, fork_count: int) -> None:
    if (os.getpid(), forks.count) == (pid, fork_count):
        system.give_back(memory, start, stop)
