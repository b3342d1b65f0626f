"""Finds runs of rows that follow one another in one env: an episode, or all episodes that came without a gap.

Writers never touch this. Each use first takes in the rows that are new. What is drawn depends only on the rows in the
buffer, and never on what is still known here of dropped ones. So a loaded buffer draws the same.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mprunner.replay.links import Links

_GROWTH = 8  # of the number of guesses, from round to round


class _Known(NamedTuple):
    """Says that rows `first` to `stop - 1` have been taken in, and form this many `runs`."""

    first: int
    stop: int
    runs: int


class Runs:
    """An index of the runs in a buffer. Rows are given by their numbers, and arrays are by slot. Not thread-safe."""

    def __init__(self, links: Links, within_episode: bool) -> None:
        self._links = links
        self._within_episode = within_episode
        self._size = links.rows.size
        self._known = _Known(0, 0, 0)
        self._gap = np.zeros(self._size, np.int64)  # to the row before. Where there is none, it leads past the tail
        self._place = np.zeros(self._size, np.int64)  # in its run. -1 for a hole
        self._run = np.zeros(self._size, np.int64)
        self._last = np.zeros(2 * links.capacity, np.int64)  # by run: its newest row

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self._gap, self._place, self._run, self._last))

    def sequences(self, count: int, length: int, rng: np.random.Generator) -> np.ndarray | None:
        """Draw the rows `[length, count]` of sequences, uniformly among all that there are. None if there is none.

        It guesses their last rows, which takes the same time in a buffer of any size unless few guesses are right.
        """
        self._take_in()
        tail, head, _ = self._links.span
        found, missing, guesses = [], count, 2 * count
        while missing and guesses * _GROWTH <= head - tail:
            found.append(self._first_whole(rng.integers(tail, head, guesses), length, missing))
            missing, guesses = missing - found[-1].shape[1], guesses * _GROWTH
        if missing:
            ends = firsts = self._far_enough(np.arange(tail, head), length)
            if not len(ends):
                return None
            for _ in range(length - 1):
                firsts = firsts - self._gap.take(firsts % self._size)
            if not len(ends := ends[firsts >= tail]):
                return None
            found.append(self._leading_to(ends[rng.integers(len(ends), size=missing)], length))
        return np.hstack(found)

    def _far_enough(self, ends: np.ndarray, length: int) -> np.ndarray:
        """Return those of `ends` that had `length - 1` rows before them, which may since have been dropped."""
        far_enough: np.ndarray = ends[self._place.take(ends % self._size) >= length - 1]
        return far_enough

    def _first_whole(self, ends: np.ndarray, length: int, most: int) -> np.ndarray:
        """Return the first `most` sequences that lead to one of `ends` and lie wholly in the buffer."""
        ends, found = self._far_enough(ends, length), [np.empty((length, 0), np.int64)]
        for start in range(0, len(ends), step := 2 * most):
            rows = self._leading_to(ends[start : start + step], length)
            found.append(rows[:, np.flatnonzero(rows[0] >= self._links.tail)[:most]])
            if not (most := most - found[-1].shape[1]):
                break
        return np.hstack(found)

    def _leading_to(self, ends: np.ndarray, length: int) -> np.ndarray:
        """Return the `length` rows that lead up to each of `ends`.

        Where a sequence has left the buffer its rows mean nothing, but they stay before the tail.
        """
        rows: np.ndarray = ends - np.arange(length - 1, -1, -1)[:, None] * self._gap.take(ends % self._size)
        gaps = self._gap.take(rows[1:] % self._size)
        if (gaps == gaps[-1:]).all():  # as when one runner fills the buffer
            return rows
        for step in range(length - 1, 0, -1):
            rows[step - 1] = rows[step] - self._gap.take(rows[step] % self._size)
        return rows

    def future(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw for each row one of the rows from there to its episode's newest, uniformly."""
        self._take_in()
        run, place = self._run.take(rows % self._size), self._place.take(rows % self._size)
        last = self._last.take(run)
        remaining = self._place.take(last % self._size) - place
        steps = rng.integers(remaining + 1)
        found: np.ndarray = rows + steps * ((last - rows) // np.maximum(remaining, 1))  # if they are evenly spaced
        slots = found % self._size
        uneven = np.flatnonzero((self._run.take(slots) != run) | (self._place.take(slots) != place + steps))
        if len(uneven):
            found[uneven] = self._walk(last[uneven], (remaining - steps)[uneven])
        return found

    def _walk(self, rows: np.ndarray, steps_back: np.ndarray) -> np.ndarray:
        """Return the row that lies `steps_back` steps before each of `rows`."""
        for step in range(steps_back.max()):
            rows = rows - self._gap.take(rows % self._size) * (step < steps_back)
        return rows

    def _take_in(self) -> None:
        """Add the new rows to the index. This may be interrupted and repeated.

        The index starts afresh before the runs could outnumber their table.
        """
        tail, head, _ = self._links.span
        if self._known.stop <= tail or head - self._known.first > len(self._last):
            self._known = _Known(tail, tail, 0)
        first, start, runs = self._known
        if start == head:
            return
        rows = np.arange(start, head)
        slots, before = rows % self._size, self._links.before(rows, self._within_episode)
        origin, distance = _origins(np.where(before >= start, before, rows) - start)
        # These matter only for the origins, each of which continues a run or begins one.
        continues, begins = before >= 0, before < 0
        place = np.where(continues, self._place.take(before % self._size) + 1, 0)
        run = np.where(continues, self._run.take(before % self._size), runs + begins.cumsum() - 1)
        self._gap[slots] = np.where(continues, rows - before, self._size)
        self._place[slots] = np.where(self._links.hole.take(slots), -1, place.take(origin) + distance)
        self._run[slots] = run.take(origin)
        all_runs = runs + int(np.count_nonzero(begins))
        self._last[runs:all_runs] = 0
        np.maximum.at(self._last, run.take(origin), rows)
        self._known = _Known(first, head, all_runs)


def _origins(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each chain of `parents` ends, at an entry that is its own parent, and after how many steps."""
    distance = (parents != np.arange(len(parents))).astype(np.int64)
    while (further := distance.take(parents)).any():
        distance += further
        parents = parents.take(parents)
    return parents, distance
