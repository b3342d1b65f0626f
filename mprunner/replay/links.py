"""The parent's private record of which rows are in the buffer, and of how they hang together.

            tail - depth * reach      tail                    head        head + count
    ... overwritten │  frames to lean on │  rows that are sampled │  being written │

The ring is `depth * reach` slots longer than the capacity, so the oldest rows still find the frames
of their `obs`. Writers touch only what `reserve` gave them, and nothing of it shows before `commit`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mprunner.replay.rows import Breaks, Place, Rows
from mprunner.replay.spares import SpareFrames
from mprunner.replay.storage import Storage
from mprunner.spaces.casting import as_array, describe


class Links:
    """Knows for each row where its `obs` lies, and which rows come before and after it. It is not thread-safe."""

    def __init__(self, rows: Rows, capacity: int, depth: int, reach: int, storage: Storage) -> None:
        self.rows = rows
        self.capacity = capacity
        self.reach = reach
        self.spare = SpareFrames(rows.frames, storage)
        # Where each frame of `obs` lies: in a slot, or in ~(a spare's number).
        self.sources = storage.array("sources", (rows.size, depth), np.int64)
        # The slot of the sequence's next step, or -1.
        self.after = storage.array("after", (rows.size,), np.int64)
        # The distance to the same env's row before, or 0 if that is unknown.
        self.back = storage.array("back", (rows.size,), np.int64)
        self.hole = storage.array("hole", (rows.size,), bool)
        self._ends = storage.array("span", (2,), np.int64).data
        tail, head = self._ends.tolist()
        if not 0 <= tail <= head <= tail + capacity:
            raise ValueError(f"it claims the rows {tail} to {head}")
        start = tail % rows.size
        stretches = self.hole[start : start + head - tail], self.hole[: max(0, start + head - tail - rows.size)]
        # The rows `tail` to `head - 1`, and how many of them are holes, which are no transitions.
        # It is replaced as a whole, so that a Ctrl-C never leaves half of a change.
        self.span = tail, head, sum(int(np.count_nonzero(stretch)) for stretch in stretches)

    @property
    def tail(self) -> int:
        return self.span[0]

    @property
    def head(self) -> int:
        return self.span[1]

    def move(self, tail: int, head: int, holes: int) -> None:
        """Set the span, in the storage too. Only one end moves at a time, so the storage never has half of a change."""
        self.span = tail, head, holes
        self._ends[0], self._ends[1] = tail, head

    def __len__(self) -> int:
        tail, head, holes = self.span
        return head - tail - holes

    def reserve(self, steps: int, width: int, previous: int | None) -> Place:
        """Drop the oldest rows to make room for at most `capacity` new ones."""
        tail, head, holes = self.span
        dropped = head + steps * width - self.capacity - tail
        if dropped > 0:
            if holes:
                holes -= int(np.count_nonzero(self.hole[self.rows.slots(tail, dropped)]))
            tail += dropped
        self.move(tail, head, holes)  # in any case, since a Ctrl-C may have cut the last `move` short
        return Place(head, width, previous if previous is not None and self.remembers(previous) else None, self.reach)

    def remembers(self, row: int) -> bool:
        """Tell whether the `next_obs` of `row` is still whole."""
        tail, _, _ = self.span
        return row >= tail - self.reach

    def commit(self, place: Place, steps: int, breaks: Breaks | None, gaps: Sequence[int] = ()) -> None:
        """Link the rows that were written at `place`, and let them be sampled.

        `gaps` are those of them that do not come after the row before, not even as its env's next episode.
        """
        (start, width, previous, _), (tail, _, holes) = place, self.span
        before: int | np.ndarray
        slots: int | np.ndarray
        if steps * width == 1 and breaks is None and previous is not None:
            # One step that continues an episode, as a textbook DQN adds them. Arrays would cost ten times as much.
            before, slots = previous % self.rows.size, start % self.rows.size
            if self.rows.stacked:
                self.sources[slots, :-1] = self.sources[before, 1:]
            self.sources[slots, -1], self.back[slots] = before, start - previous
            self.after[slots], self.hole[slots] = -1, False
        else:
            before, slots = self._link_back(place, steps, breaks, gaps)
        self.move(tail, start + steps * width, holes + (0 if breaks is None else len(breaks.holes)))
        self.after[before] = slots  # last, so that no row ever leads past the head

    def _link_back(
        self, place: Place, steps: int, breaks: Breaks | None, gaps: Sequence[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Link new rows to earlier ones. Returns the slots that are continued, and the slots that continue them."""
        (start, width, previous, _), size, count = place, self.rows.size, steps * place.width
        slots = np.arange(start, start + count) % size
        before = np.concatenate([(np.arange(width) + (previous or 0)) % size, slots[:-width]])
        self.after[slots], self.hole[slots] = -1, False
        self.back[slots] = width
        if previous != start - width:
            self.back[slots[:width]] = 0 if previous is None else start - previous
        if gaps:
            self.back[slots[gaps]] = 0
        self._link_frames(slots, before, breaks)
        if breaks is None:
            return before, slots
        follows = np.ones(count, bool)
        follows[breaks.starts], follows[breaks.holes] = breaks.follows, False
        self.hole[slots[breaks.holes]] = True
        return before[follows], slots[follows]

    def _link_frames(self, slots: np.ndarray, before: np.ndarray, breaks: Breaks | None) -> None:
        """Note for each new row where the frames of its `obs` lie, and store those that no row holds."""
        sources, depth = self.sources, self.sources.shape[1]
        if breaks is not None:
            stacks = breaks.obs if self.rows.stacked else [leaf[:, None] for leaf in breaks.obs]
            own = ~self.spare.add(stacks, self._oldest_spare)
        for at in reversed(range(depth)):  # a row's frame is the next newer frame of the row before
            column = before.copy() if at == depth - 1 else sources[before, at + 1]
            if breaks is not None:
                column[breaks.starts], column[breaks.holes] = own[:, at], 0
            sources[slots, at] = column

    def _oldest_spare(self) -> int | None:
        """Return the number of the oldest spare frame that a row still uses, if there is one."""
        first = max(0, self.tail - self.reach)
        sources = self.sources[self.rows.slots(first, self.head - first)]
        spares = sources[sources < 0]
        return int(~spares.max()) if len(spares) else None

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw the numbers of `count` rows, uniformly and with replacement. The buffer must not be empty."""
        tail, head, holes = self.span
        drawn = rng.integers(tail, head, count)
        if holes:
            again = np.arange(count)
            while len(again := again[self.hole[drawn[again] % self.rows.size]]):
                drawn[again] = rng.integers(tail, head, len(again))
        return drawn

    def numbers_at(self, index: Any) -> np.ndarray:
        """Return the numbers of the rows that are now at `index`. Raises `IndexError` where there is none."""
        array = as_array(index)
        if array.dtype.kind not in "iu" and array.size:
            raise TypeError(f"index: expected integers, such as sample.index, found {describe(array)}")
        array, (tail, head, holes) = array.astype(np.int64), self.span
        numbers: np.ndarray = np.asarray((array - tail) % self.capacity + tail)
        is_empty = (array < 0) | (array >= self.capacity) | (numbers >= head)
        if holes:
            is_empty |= self.hole.take(numbers % self.rows.size)
        if is_empty.any():
            raise IndexError(
                f"index: there is no transition at {array[is_empty].flat[0]}. Expected places that a sample or a fill "
                f"has named, from 0 to {self.capacity - 1}"
            )
        return numbers

    def before(self, numbers: np.ndarray, within_episode: bool) -> np.ndarray:
        """Return for each row the number of its env's step before, or -1 if the buffer does not have that."""
        rows, size = self.rows, self.rows.size
        slots = numbers % size
        before = numbers - self.back.take(slots)
        is_linked = self.after.take(before % size) == slots
        if not within_episode:
            is_known = (before < numbers) & rows.first.take(slots) & ~self.hole.take(slots)
            # A native env's reset is passed over. A hole that is marked `first` is an episode whose first step failed.
            is_reset = self.hole.take(before % size) & ~rows.first.take(before % size)
            before = before - self.back.take(before % size) * is_reset
            earlier = before % size
            is_linked |= (
                is_known & (rows.terminated.take(earlier) | rows.truncated.take(earlier)) & ~self.hole.take(earlier)
            )
        return np.where(is_linked & (before >= self.tail), before, -1)

    def follow(self, slots: np.ndarray, n_step: int, gamma: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Go up to `n_step` steps from each slot. Returns the last step's slot, the return, and the discount."""
        reward, last = self.rows.reward, slots
        if n_step == 1:
            return last, reward.take(slots, 0), np.full(slots.shape, gamma, np.float32)
        total, discount = reward.take(slots, 0).astype(np.float64), np.full(slots.shape, gamma)
        for _ in range(n_step - 1):
            after = self.after.take(last)
            going = after >= 0
            if not going.any():
                break
            last = np.where(going, after, last)
            total += (discount.T * np.where(going.T, reward.take(last, 0).T, 0)).T  # a reward may be a vector
            discount *= np.where(going, gamma, 1.0)
        return last, total.astype(np.float32), discount.astype(np.float32)

    def obs(self, slots: np.ndarray) -> list[np.ndarray]:
        """Return copies of the `obs` of these slots, one for each leaf."""
        sources = self.sources.take(slots, 0)
        return self._frames(sources if self.rows.stacked else sources[..., 0])

    def next_obs(self, slots: np.ndarray) -> list[np.ndarray]:
        """Return copies of the `next_obs` of these slots, one for each leaf."""
        if not self.rows.stacked:
            return [column.take(slots, 0) for column in self.rows.frames]
        return self._frames(np.concatenate([self.sources[slots, 1:], slots[..., None]], -1))

    def _frames(self, sources: np.ndarray) -> list[np.ndarray]:
        leaves = [column.take(sources, 0, mode="clip") for column in self.rows.frames]
        elsewhere = (sources < 0).nonzero()
        if len(elsewhere[0]):
            at = ~sources[elsewhere] % self.spare.size
            for leaf, column in zip(leaves, self.spare.frames, strict=True):
                leaf[elsewhere] = column.take(at, 0)
        return leaves
