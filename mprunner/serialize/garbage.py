"""Calls of the garbage collector, for the copies of a policy that refer to themselves and so outlive their use."""

from __future__ import annotations

import gc
import weakref

import numpy as np

_DEAD_BYTES = 1 << 23  # of weights that only the collector can free, past which it is called


def collect() -> None:
    """Free every object that only a cycle keeps alive."""
    gc.collect()


class DroppedMemory:
    """Keeps count of dropped arrays that are still alive, since a full collection may otherwise never come."""

    def __init__(self) -> None:
        self._dropped: list[weakref.ref[np.ndarray]] = []

    def add(self, memory: np.ndarray) -> None:
        """Note an array that its owner is about to drop."""
        self._dropped.append(weakref.ref(memory))

    def sweep(self) -> None:
        """Collect garbage if the dropped arrays that are still alive have grown large."""
        self._dropped = [one for one in self._dropped if one() is not None]
        if sum(getattr(one(), "nbytes", 0) for one in self._dropped) > _DEAD_BYTES:
            self._dropped = []
            collect()
