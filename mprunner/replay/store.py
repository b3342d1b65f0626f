"""A buffer's memory, and the locks by which its writers and readers take turns."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mprunner import tree
from mprunner.errors import ClosedError
from mprunner.replay import rows
from mprunner.replay.extras import Extras
from mprunner.replay.fence import Fence
from mprunner.replay.items import Items
from mprunner.replay.links import Links
from mprunner.replay.priorities import Priorities
from mprunner.replay.runs import Runs
from mprunner.replay.sample import Sample, Sequences, new_sample
from mprunner.replay.storage import Storage, nbytes_of
from mprunner.shm import Layout, Segment, ShmHandle, attach
from mprunner.spaces.codec import Codec

_REACH_BYTES = 1 << 25
_LEAST_REACH, _MOST_REACH = 1 << 10, 1 << 16


class Settings(NamedTuple):
    """The checked arguments of a `ReplayBuffer` that a file's header holds under the same names."""

    capacity: int
    n_step: int
    gamma: float
    frame_stack: int | None
    extras: tuple[str, ...]
    alpha: float | None


def views(block: ShmHandle, stacked: bool) -> tuple[rows.Rows, Fence]:
    """Return this process's views of a buffer, which are cached for as long as it has the segment."""
    segment = Segment.find(block[0])
    found: tuple[rows.Rows, Fence] | None = segment.views.get(__name__)
    if found is None:
        columns = attach(block)
        found = segment.views[__name__] = rows.Rows(columns, stacked), Fence(segment.file, columns[rows.TICKET])
    return found


class Store:
    """Holds all parts of one buffer, and copies chosen rows out of them.

    `write_lock` is held for the whole of an `add`, `fill` or `save`. `lock` guards `links` and all that builds on them,
    and is held only briefly, so sampling goes on while workers write. Both are re-entrant, so that a signal handler can
    save.
    """

    def __init__(
        self, settings: Settings, observations: Codec, actions: Codec, storage: Storage, reward_shape: tuple[int, ...]
    ) -> None:
        self.settings, self.observations, self.actions, self.storage = settings, observations, actions, storage
        capacity, frame_stack, alpha = settings.capacity, settings.frame_stack, settings.alpha
        stacked, depth = frame_stack is not None, frame_stack or 1
        obs_bytes = sum(nbytes_of(leaf.shape, leaf.dtype) for leaf in observations.leaves)
        reach = min(capacity, _MOST_REACH, max(_LEAST_REACH, _REACH_BYTES // max(1, obs_bytes)))
        size = capacity + depth * reach
        layout = Layout(rows.specs(size, observations, actions, stacked, reward_shape))
        storage.expect(
            layout.nbytes + size * (8 * depth + 17 + 9 * (alpha is not None)),
            f"capacity: {capacity} transitions",
            "Lower it" if stacked else "Lower it, or pass frame_stack if observations are stacks of frames",
        )
        self.segment = storage.segment(layout.nbytes)
        self.block: ShmHandle = (self.segment.id, 0, layout.wire)
        self.rows, self.fence = views(self.block, stacked)
        self.links, self.lock = Links(self.rows, capacity, depth, reach, storage), threading.RLock()
        self.extras = Extras(settings.extras, size, storage)
        self.priorities = None if alpha is None else Priorities(self.links, alpha, storage)
        self.items = None if observations.fixed and actions.fixed else Items(self.links, observations, actions, storage)
        self._obs_of, self._action_of = map(self._batch_maker, (observations, actions))
        self._runs: dict[bool, Runs] = {}
        # Whether workers may have slots and have not all answered. Those of a killed process may live a little longer.
        self.fill_is_open = storage.path is not None
        self.write_lock = threading.RLock()
        self.owner: int | None = os.getpid()  # None once it is closed

    def _batch_maker(self, codec: Codec) -> Callable[[list[np.ndarray]], Any]:
        return codec.join if self.items is None else functools.partial(self.items.batch, codec)

    def require_owner(self) -> None:
        """Raise after `close`, and in a forked process, whose copy would read rows that change under its links."""
        if os.getpid() != self.owner:
            if self.owner is None:
                raise ClosedError("this ReplayBuffer has been closed")
            raise ClosedError(f"this ReplayBuffer belongs to process {self.owner}; sample there and send the samples")

    def locked(self) -> threading.RLock:
        """Return `lock`, after checking that this process owns the buffer."""
        self.require_owner()
        return self.lock

    def transitions(self, numbers: np.ndarray) -> Sample:
        """Copy out the transitions that begin at the rows `numbers`. The caller holds `lock`."""
        rows, links, join = self.rows, self.links, self._obs_of
        slots = numbers % rows.size
        if self.storage.outgrows_memory:
            self._prefetch_rows(slots)
        last, reward, discount = links.follow(slots, self.settings.n_step, self.settings.gamma)
        if self.storage.outgrows_memory:
            self._prefetch_frames(slots, last)
        obs, next_obs, terminated = join(links.obs(slots)), join(links.next_obs(last)), rows.terminated.take(last)
        action = self._action_of([column.take(slots, 0) for column in rows.actions])
        discount[terminated] = 0
        fields = obs, action, reward, next_obs, terminated, discount, numbers % links.capacity
        sample = new_sample(fields, self.storage.key, numbers)
        if self.extras.names:
            sample.extras = self.extras.take(slots)
        return sample

    def sequences(self, numbers: np.ndarray) -> Sequences:
        """Copy out the steps in the rows `numbers`, `[length, batch_size]`. The caller holds `lock`."""
        rows, links, join = self.rows, self.links, self._obs_of
        slots = numbers % rows.size
        if self.storage.outgrows_memory:
            self._prefetch_rows(slots)
            self._prefetch_frames(slots, slots)
        terminated, truncated = rows.terminated.take(slots), rows.truncated.take(slots)
        return Sequences(
            obs=join(links.obs(slots)),
            action=self._action_of([column.take(slots, 0) for column in rows.actions]),
            reward=rows.reward.take(slots, 0),
            next_obs=join(links.next_obs(slots)),
            terminated=terminated,
            truncated=truncated,
            done=terminated | truncated,
            first=rows.first.take(slots),
            valid=np.ones(slots.shape, bool),
            extras=self.extras.take(slots),
            index=numbers % links.capacity,
        )

    def _prefetch_rows(self, slots: np.ndarray) -> None:
        """Ask the disk for all of these rows at once, but for their frames. Otherwise each would wait for the last."""
        rows, links = self.rows, self.links
        columns = links.sources, links.after, rows.reward, rows.terminated, *rows.actions
        self.storage.prefetch([*columns, *tree.leaves(self.extras.columns)], slots)

    def _prefetch_frames(self, slots: np.ndarray, last: np.ndarray) -> None:
        """Do the same for the `obs` of `slots` and the `next_obs` of `last`."""
        links = self.links
        sources = np.concatenate([links.sources[slots], links.sources[last][..., 1:], last[..., None]], -1)
        self.storage.prefetch(self.rows.frames, sources[sources >= 0])
        self.storage.prefetch(links.spare.frames, ~sources[sources < 0] % links.spare.size)

    def runs(self, within_episode: bool) -> Runs:
        """Return the index of runs, which is made at its first use."""
        if within_episode not in self._runs:
            self._runs[within_episode] = Runs(self.links, within_episode)
        return self._runs[within_episode]

    def begin_write(self) -> None:
        """Shut out the workers of a `fill` that never committed, and tidy up. Every writer does this first."""
        if self.owner is None:  # closed while this writer waited for `write_lock`
            self.require_owner()
        self.storage.begin_change()
        if self.fill_is_open:
            self.fence.revoke()
            self.fill_is_open = False
        if self.items is not None:
            with self.lock:
                self.items.drop_unused()

    @property
    def nbytes(self) -> int:
        links = self.links
        arrays = [links.sources, links.after, links.back, links.hole, *links.spare.frames]
        parts = [self.extras, self.priorities, self.items, *self._runs.values()]
        return self.segment.size + sum(array.nbytes for array in arrays) + sum(part.nbytes for part in parts if part)
