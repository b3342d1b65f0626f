"""Writes results from the caller's process, for `ReplayBuffer.add`, and joins each to the rows that it follows."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.replay import extras
from mprunner.replay.moves import Side
from mprunner.replay.rows import require_shifted, same
from mprunner.replay.steps import Steps, steps_of
from mprunner.replay.store import Store
from mprunner.results import Episode, Rollout, agent_of, stamps_of, turns_of
from mprunner.results.stamps import Position, Stamp


class Lane(NamedTuple):
    """The name of some sequences that are written side by side."""

    stream: Hashable
    agent: Hashable = None
    env: int | None = None  # in a turn-based game, where each env has moves at its own pace
    position: Position | None = None  # at which rollouts without a `stream` stopped, when another runner's came


class End(NamedTuple):
    """Where a lane of N sequences has ended."""

    row: int  # the first of its last step
    running: np.ndarray  # [N], False where the episode is over. It is empty before the lane's first row
    stamp: Stamp
    waiting: Steps | None = None  # a move whose transition is still under way


class Adder:
    """Writes steps, and remembers where each lane ended for as long as that row lasts."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.ends: OrderedDict[Lane, End] = OrderedDict()  # oldest first
        self._written: list[np.ndarray] = []  # the numbers of the valid rows of the last `add`

    def check(self, data: Any) -> Steps:
        """Return a result's steps for `add`, or raise if they do not fit the spaces or lack an extra."""
        store, capacity = self._store, self._store.links.capacity
        steps = steps_of(data, store.observations, store.actions, store.extras.names)
        if (width := steps.valid.shape[1]) > capacity:
            raise ValueError(f"data: expected at most as many envs as the capacity of {capacity}, found {width}")
        return steps

    def add(self, data: Any, steps: Steps, stream: Hashable) -> np.ndarray:
        """Add one result with its checked steps, and return their `index`. If it does not fit, nothing changes."""
        store, links, length = self._store, self._store.links, len(steps.valid)
        stamps = [Stamp.unknown(length)] if isinstance(data, Episode) else stamps_of(data)
        lane, side = None if stream is None else Lane(stream), None
        if isinstance(data, Rollout):
            lane = Lane(stream, agent_of(data))
            if (turns := turns_of(data)) is not None:
                side = Side(steps, turns, data.info, store.extras.names)
        store.require_owner()
        with store.write_lock, store.lock:
            store.begin_write()
            self._written = [np.zeros(0, np.int64)]
            if lane is not None and side is not None:
                self._add_moves(side, lane, stamps[0])
            else:
                self._prepare([steps])
                if length:
                    self._add_steps(steps, lane, stamps)
            while self.ends and not links.remembers(next(iter(self.ends.values())).row):
                self.ends.popitem(last=False)
            return np.asarray(np.concatenate(self._written) % links.capacity)

    def _prepare(self, parts: Sequence[Steps]) -> None:
        """Raise unless these steps can be stored, and make room for their extras."""
        if self._store.rows.stacked:
            for env, steps in enumerate(parts):
                require_shifted(steps.obs, steps.next_obs, steps.valid, env)
        if self._store.extras.names:
            self._store.extras.prepare([extras.Patch(0, 0, steps.extras) for steps in parts])

    def _add_steps(self, steps: Steps, lane: Lane | None, stamps: list[Stamp]) -> None:
        earlier = None if lane is None else self._find(lane, stamps[0])
        gaps = []
        if len(stamps) > 1:  # a merged History
            starts = itertools.accumulate(stamp.steps for stamp in stamps)
            gaps = [row for row, (one, later) in zip(starts, itertools.pairwise(stamps)) if not later.may_follow(one)]  # noqa: B905
        if lane is None:
            self._write_all(steps, None, stamps[-1], gaps)
        else:
            end = self._take(lane, earlier)
            self.ends[lane] = self._write_all(steps, end, stamps[-1], gaps)

    def _add_moves(self, side: Side, lane: Lane, stamp: Stamp) -> None:
        """Add each env's finished transitions as a lane of their own, and keep its last move if that is unfinished."""
        lanes = [lane._replace(env=env) for env in range(side.width)]
        earlier = [self._find(one, stamp) for one in lanes]
        moves = [side.moves(env, one and self.ends[one].waiting) for env, one in enumerate(earlier)]
        self._prepare([finished for finished, _ in moves])
        for own, before, (finished, waiting) in zip(lanes, earlier, moves, strict=True):
            end = self._take(own, before) or End(self._store.links.head, np.zeros(0, bool), stamp)
            if len(finished.reward):
                end = self._write_all(finished, end, stamp, [])
            self.ends[own] = end._replace(stamp=stamp, waiting=waiting)

    def _find(self, lane: Lane, stamp: Stamp) -> Lane | None:
        """Return the name of the end that steps with this stamp come after, if there is one."""
        if lane in self.ends and stamp.may_follow(self.ends[lane].stamp):
            return lane
        aside = lane._replace(position=stamp.start)
        return aside if aside in self.ends else None

    def _take(self, lane: Lane, earlier: Lane | None) -> End | None:
        """Remove and return the end that `_find` has named, and clear `lane` for the next."""
        end = None if earlier is None else self.ends.pop(earlier)
        if (other := self.ends.pop(lane, None)) is not None and lane.stream is None and other.stamp.end is not None:
            self.ends[lane._replace(position=other.stamp.end)] = other
        return end

    def _write_all(self, steps: Steps, end: End | None, stamp: Stamp, gaps: list[int]) -> End:
        """Write any number of steps, after `end` where they continue it. Nothing is joined to the steps `gaps`."""
        length, width = steps.valid.shape
        most = self._store.links.capacity // width
        if length <= most:
            return self._write(steps, end, stamp, gaps)
        for start in range(0, length, most):
            inside = [gap - start for gap in gaps if start < gap < start + most]
            end = self._write(steps.part(slice(start, start + most)), None if start in gaps else end, stamp, inside)
        assert end is not None
        return end

    def _write(self, steps: Steps, end: End | None, stamp: Stamp, gaps: list[int]) -> End:
        """Write steps that fit the capacity, and return their own end.

        A row takes its `obs` from the row before, so the two are joined only if they agree on it. Between rows without
        stamps, nothing else shows where one env gives way to another.
        """
        rows, links, (length, width) = self._store.rows, self._store.links, steps.valid.shape
        place = links.reserve(length, width, end.row if end is not None and len(end.running) == width else None)
        if (items := self._store.items) is not None:
            steps = steps._replace(
                obs=items.handles_after(steps.obs, place.previous),
                action=items.handles(steps.action),
                next_obs=items.handles(steps.next_obs),
            )
        running = steps.valid & ~(steps.terminated | steps.truncated)
        follows = ~steps.first
        if end is None or place.previous is None:
            follows[0] = False
        else:
            stored = links.next_obs(np.arange(end.row, end.row + width) % rows.size)
            follows[0] &= end.running & same(stored, [leaf[0] for leaf in steps.obs], (width,))
        if length > 1:
            joined = same([leaf[1:] for leaf in steps.obs], [leaf[:-1] for leaf in steps.next_obs], (length - 1, width))
            follows[1:] &= running[:-1] & joined
        if gaps:
            follows[gaps] = False
        offsets = place.offsets(0, 0, (length, width))
        slots = (place.start + offsets) % rows.size
        rows.put(slots, steps.action, steps.reward, steps.next_obs, steps.terminated, steps.truncated, steps.first)
        if steps.extras:
            self._store.extras.put(place, extras.Patch(0, 0, steps.extras))
        links.commit(place, length, place.breaks(offsets, follows, steps.valid, steps.obs), gaps)
        self._written.append(place.start + offsets[steps.valid])
        return End(place.start + (length - 1) * width, running[-1].copy(), stamp)
