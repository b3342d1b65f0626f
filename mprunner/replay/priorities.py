"""Draws rows in proportion to their priorities.

Writers never touch this. Each use first follows the buffer's span: new rows get the highest priority, and dropped ones
none. That is exact, since the highest priority changes only during such a use.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mprunner.replay.links import Links
from mprunner.replay.storage import Storage
from mprunner.replay.sum_tree import SumTree
from mprunner.spaces.casting import as_array, describe

_LARGEST = 1e250  # so that no sum overflows


class Priorities:
    """Keeps each row's priority to the power of `alpha`, that of row r in leaf `r % capacity`. Not thread-safe."""

    def __init__(self, links: Links, alpha: float, storage: Storage) -> None:
        self._alpha = alpha
        self._links, self._tree = links, SumTree(links.capacity, storage)
        self._highest: Any = storage.array("highest", (1,), np.float64).data
        self._followed = storage.array("followed", (2,), np.int64).data  # the tail and the head that the leaves reflect
        if self._followed[1] or links.head:
            self._tree.rebuild()

    @property
    def highest(self) -> float:
        """The highest of all leaves so far, and at least 1."""
        return max(1.0, float(self._highest[0]))

    @property
    def nbytes(self) -> int:
        return self._tree.nbytes

    def leaves(self) -> np.ndarray:
        """Return a copy of the leaves, for a file."""
        self.follow_span()
        return self._tree.leaves[: self._links.capacity].copy()

    def restore(self, leaves: np.ndarray, highest: float) -> None:
        self._tree.leaves[: len(leaves)] = leaves
        self._tree.rebuild()
        self._highest[0], self._followed[0], self._followed[1] = highest, *self._links.span[:2]

    def draw(self, count: int, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw `count` rows, and return their numbers and their importance weights."""
        self.follow_span()
        least, tail = self._tree.least(), self._links.tail
        if least == math.inf:
            raise ValueError("sample: every priority is 0, so no row can be drawn. Add a small constant to them")
        index, leaves = self._tree.draw(count, rng)
        return (index - tail) % self._links.capacity + tail, ((least / leaves) ** beta).astype(np.float32)

    def update(self, numbers: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of the rows with these numbers, unless they have been dropped."""
        self.follow_span()
        if len(numbers) and numbers.min() < (tail := self._links.tail):
            is_kept = numbers >= tail
            numbers, priorities = numbers[is_kept], priorities[is_kept]
        if len(numbers):
            leaves = priorities**self._alpha
            self._highest[0] = max(self.highest, float(leaves.max()))
            self._tree.put(numbers % self._links.capacity, leaves)

    def follow_span(self) -> None:
        """Give new rows the highest priority, and dropped rows none."""
        links, (old_tail, old_head) = self._links, self._followed.tolist()
        tail, head, _ = links.span
        # A dropped row whose leaf a new row has taken needs nothing.
        dropped = range(max(old_tail, head - links.capacity), tail)
        if dropped:
            self._tree.put(np.arange(dropped.start, dropped.stop) % links.capacity, np.zeros(len(dropped)))
        if head > max(old_head, tail):
            new = np.arange(max(old_head, tail), head)
            self._tree.put(new % links.capacity, np.where(links.hole.take(new % links.rows.size), 0.0, self.highest))
        if (tail, head) != (old_tail, old_head):
            self._followed[0], self._followed[1] = tail, head


def checked_priorities(priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return priorities as flat float64, or raise. They may have a last axis of 1, as a critic's output has."""
    array = as_array(priorities)
    if array.dtype.kind not in "biuf" or array.shape not in (shape, (*shape, 1)):
        raise ValueError(f"priorities: expected numbers of shape {shape}, one for each row, found {describe(array)}")
    array = array.astype(np.float64).reshape(-1)
    if len(array) and not (array.min() >= 0 and array.max() <= _LARGEST):
        at = int(np.flatnonzero(~((array >= 0) & (array <= _LARGEST)))[0])
        hint = ". Pass absolute errors" if array[at] < 0 else ""
        raise ValueError(
            f"priorities: expected numbers from 0 to {_LARGEST:g}, found {array[at]} at position {at}{hint}"
        )
    return array
