"""The ring: shared memory that is leased out, and reused once nothing refers to a lease.

A lease's memory belongs to one array, its *owner*, made directly on the `mmap`. numpy stops
collapsing `.base` there, so every view, slice or tensor keeps the owner alive. The ring holds
only a weak reference and looks at it when it needs room. No callback ever changes the ring, so
a garbage collection or a Ctrl-C at any point leaves it sound.
"""

from __future__ import annotations

import collections
import contextlib
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mprunner.errors import RingFull
from mprunner.shm import forks, system
from mprunner.shm.layout import ALIGNMENT, Block, Columns, Layout
from mprunner.shm.segment import Catalog, Segment

_SMALLEST_SEGMENT = 1 << 18
_RECENT = 8
_BYTE = np.dtype(np.uint8)


class Lease(NamedTuple):
    """Arrays in the ring. The lease lasts while this tuple or any view of them does."""

    columns: Columns
    block: Block
    owner: np.ndarray


@dataclass(slots=True)
class _Slot:
    segment: Segment
    start: int
    size: int
    owner: weakref.ref[np.ndarray] | None = None
    listed: bool = True  # False once the sweep has given its room back

    def holder(self) -> np.ndarray | None:
        return None if self.owner is None else self.owner()


@dataclass(slots=True)
class _Lane:
    """A segment and its slots, in order of address."""

    segment: Segment
    slots: list[_Slot] = field(default_factory=list)
    cursor: int = 0  # the sweep goes on before this slot

    def sweep(self, size: int) -> _Slot | None:
        """The next gap of `size` bytes, stepping over held leases. None at the segment's end."""
        slots = self.slots
        while True:
            at = min(self.cursor, len(slots))
            start = slots[at - 1].start + slots[at - 1].size if at else 0
            end = slots[at].start if at < len(slots) else self.segment.size
            if end - start >= size:
                slots.insert(at, _Slot(self.segment, start, size))
                self.cursor = at + 1
                return slots[at]
            if at == len(slots):
                return None
            if slots[at].holder() is None:
                slots[at].listed = False
                del slots[at]
            else:
                self.cursor = at + 1

    def held(self) -> list[_Slot]:
        return [slot for slot in self.slots if slot.holder() is not None]


class Ring:
    """Leases shared memory, growing geometrically up to `max_bytes`. Not thread-safe."""

    def __init__(self, catalog: Catalog, max_bytes: int | None = None) -> None:
        """New segments go into `catalog`. `max_bytes=None` is half of the memory available."""
        self.max_bytes = system.available_memory() // 2 if max_bytes is None else max_bytes
        self._catalog = catalog
        self._lanes: list[_Lane] = []
        self._lane = 0
        self._recent: collections.deque[_Slot] = collections.deque(maxlen=_RECENT)
        self._pins: list[tuple[forks.Child, list[np.ndarray]]] = []
        forks.rings.add(self)

    @property
    def capacity(self) -> int:
        return sum(lane.segment.size for lane in self._lanes)

    def lease(self, layout: Layout) -> Lease:
        """Arrays of `layout` with arbitrary contents. Raises `RingFull` if there is no room."""
        size = layout.nbytes or ALIGNMENT
        if self._pins:
            self._unpin()
        # A steady loop drops what it just had. That slot is still in the caches, and workers
        # have their views of it.
        for slot in self._recent:
            if slot.size == size and slot.listed and (slot.owner is None or slot.owner() is None):
                break
        else:
            slot = self._find_room(size)
            self._recent.appendleft(slot)
        owner = np.ndarray(size, _BYTE, slot.segment.memory, slot.start)
        slot.owner = weakref.ref(owner)
        return Lease(layout.views(owner), (slot.segment.id, slot.start, layout.wire), owner)

    def owners(self) -> list[np.ndarray]:
        """The owner of every live lease."""
        slots = [slot for lane in list(self._lanes) for slot in list(lane.slots)]
        return [owner for slot in slots if (owner := slot.holder()) is not None]

    def pin(self, child: forks.Child, owners: list[np.ndarray]) -> None:
        """Keep these leases until `child` has gone."""
        self._unpin()
        self._pins.append((child, owners))

    def close(self) -> None:
        """Let go of the memory. A segment with live leases lasts until the last of them ends."""
        self._recent.clear()
        self._lanes, self._pins = [], []

    def _unpin(self) -> None:
        for pin in list(self._pins):
            if pin[0].has_gone():
                with contextlib.suppress(ValueError):  # another thread forked, and was here first
                    self._pins.remove(pin)

    def _find_room(self, size: int) -> _Slot:
        if size > self.max_bytes:
            raise RingFull(
                f"this result needs {_readable(size)}, more than max_bytes ({_readable(self.max_bytes)}). "
                "Ask for fewer steps in one call, or raise max_bytes."
            )
        slot = self._sweep(size)
        # A ring that is nearly all held would be swept whole for each lease, so it grows early.
        if slot is None and (self._held_bytes() * 8 < self.capacity * 7 or not self._try_to_grow(size)):
            self._lane = 0
            for lane in self._lanes:
                lane.cursor = 0
        slot = slot or self._sweep(size)
        if slot is None:
            self._grow(size)
            slot = self._sweep(size)
        assert slot is not None
        return slot

    def _sweep(self, size: int) -> _Slot | None:
        while self._lane < len(self._lanes):
            if (slot := self._lanes[self._lane].sweep(size)) is not None:
                return slot
            self._lane += 1
        return None

    def _try_to_grow(self, size: int) -> bool:
        try:
            self._add_lane(size)
        except (OSError, MemoryError):
            return False
        return True

    def _grow(self, size: int) -> None:
        if self._try_to_grow(size):
            return
        self._recent.clear()  # Segments that hold nothing are too small for this lease: drop them.
        self._lanes = [lane for lane in self._lanes if lane.held()]
        try:
            self._add_lane(size)
        except (OSError, MemoryError) as error:
            count = sum(len(lane.held()) for lane in self._lanes)
            raise RingFull(
                f"no room for a result of {_readable(size)}: {error}. {count} earlier results hold "
                f"{_readable(self._held_bytes())}. Drop them, or keep a .copy() instead: any array, "
                "slice or tensor of a result holds all of it."
            ) from None

    def _add_lane(self, size: int) -> None:
        """Add a segment of at least `size` bytes, and move the sweep there."""
        allowed, available = self.max_bytes - self.capacity, system.available_memory()
        if size > allowed:
            raise MemoryError(f"max_bytes is {_readable(self.max_bytes)}")
        if size > available:  # reserving it anyway would wake the kernel's out-of-memory killer
            raise MemoryError(f"the machine has {_readable(available)} available")
        wanted = min(max(self.capacity // 2, _SMALLEST_SEGMENT), allowed, available // 2)
        wanted = max(size, wanted - wanted % size)
        try:
            segment = Segment.create(wanted)
        except OSError:
            if wanted == size:
                raise
            segment = Segment.create(size)
        self._catalog.add(segment)
        self._lanes.append(_Lane(segment))
        self._lane = len(self._lanes) - 1

    def _held_bytes(self) -> int:
        return sum(slot.size for lane in self._lanes for slot in lane.held())


def _readable(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
