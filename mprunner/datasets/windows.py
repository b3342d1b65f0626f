"""Stretches of episodes with their returns to go, as a Decision Transformer learns from."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from mprunner import tree
from mprunner.datasets.columns import Batched, blank_rows, end_to_end, positions, put, take
from mprunner.formats import old_names
from mprunner.results import Episode

if not TYPE_CHECKING:
    __getattr__ = functools.partial(old_names.moved_class, __name__)


class Windows(Batched):
    """A map-style dataset that has for each step the `length` steps that begin there. `Dataset.windows` makes it.

    An item is a dict of "obs", "action", "reward", "returns_to_go", "timestep" and "mask", each `[length, ...]`.
    "returns_to_go" sums the rewards from a step to the episode's end, and "timestep" counts from the episode's start.
    Past the episode's end "mask" is False, and the other entries are zeros. An array of B indices gives a whole batch
    of `[B, length, ...]` at once.

    Attributes:
        length: The number of steps in each window.
    """

    def __init__(self, steps: int, length: int) -> None:
        self._count, self.length = steps, length

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Windows({len(self)} of {self.length} steps)"


class WindowsInMemory(Windows):
    """`Windows` that hold each step once, and gather a window when it is asked for."""

    def __init__(self, episodes: Iterable[Episode], steps: int, length: int) -> None:
        super().__init__(steps, length)
        self._ends = np.empty(steps, np.int64)  # of each step's episode
        for episode, rows in end_to_end(episodes, steps):
            fields = _fields(episode)
            if not rows.start:
                self._columns = blank_rows(fields, steps + 1)  # the last row stays blank
            self._columns = put(self._columns, fields, rows)
            self._ends[rows] = rows.stop

    def __getitem__(self, index: Any) -> dict[str, Any]:
        wanted = positions(index, len(self))[..., None]
        rows = wanted + np.arange(self.length)
        rows[rows >= self._ends[wanted]] = len(self)
        return dict(tree.apply(lambda column: column.take(rows, 0), self._columns))


def _fields(episode: Episode) -> dict[str, Any]:
    """Return the entries of an item for all steps of an episode."""
    return {
        "obs": take(episode.obs, slice(-1)),
        "action": episode.action,
        "reward": episode.reward,
        "returns_to_go": episode.reward[::-1].cumsum(0)[::-1],
        "timestep": np.arange(len(episode)),
        "mask": np.ones(len(episode), bool),
    }
