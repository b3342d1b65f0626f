"""The frames that no row holds: those of the observations with which sequences start."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mprunner.replay.rows import same

_SMALLEST = 16


class SpareFrames:
    """A private ring that grows, since nobody knows beforehand how short episodes will be.

    Frames are numbered from the first on, and frame f lies at `f % size`.
    """

    def __init__(self, like: list[np.ndarray], size: int = _SMALLEST) -> None:
        """`like` has a column of frames for each leaf."""
        self.frames = [np.zeros((size, *column.shape[1:]), column.dtype) for column in like]
        self.oldest = self.end = 0

    @property
    def size(self) -> int:
        return len(self.frames[0])

    def add(self, stacks: list[np.ndarray], oldest_in_use: Callable[[], int | None]) -> np.ndarray:
        """Store stacks `[S, K, ...]` and return each frame's number. Repeated padding is stored once."""
        count, depth = stacks[0].shape[:2]
        new = np.ones((count, depth), bool)
        if depth > 1:
            new[:, 1:] = ~same([leaf[:, 1:] for leaf in stacks], [leaf[:, :-1] for leaf in stacks], (count, depth - 1))
        numbers: np.ndarray = (new.cumsum() + (self.end - 1)).reshape(count, depth)
        stored = numbers[new]
        if self.end + len(stored) - self.oldest > self.size:
            oldest = oldest_in_use()
            self.oldest = self.end if oldest is None else oldest
            self._make_room(self.end + len(stored) - self.oldest)
        for column, leaf in zip(self.frames, stacks, strict=True):
            column[stored % len(column)] = leaf[new]
        self.end += len(stored)
        return numbers

    def _make_room(self, needed: int) -> None:
        """Leave a margin too, since finding the oldest frame in use means reading every link."""
        if needed + needed // 8 <= self.size:
            return
        grown, kept = SpareFrames(self.frames, needed + needed // 4), np.arange(self.oldest, self.end)
        for old, new in zip(self.frames, grown.frames, strict=True):
            new[kept % len(new)] = old[kept % len(old)]
        self.frames = grown.frames
