"""`runner.fill`: the parent assigns slots, workers write into them, and the parent commits."""

from __future__ import annotations

import copy
import dataclasses
import weakref
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.collector import Collector
from mprunner.core.schema import REWARD, VALID
from mprunner.core.trajectory import Trajectory
from mprunner.errors import SpaceMismatch
from mprunner.jobs.fill import Sink
from mprunner.replay import extras
from mprunner.replay.rows import Breaks, Place, Rows, require_shifted, same
from mprunner.replay.store import Store, views
from mprunner.shm import Columns, Key, ShmHandle


class SentChunk(NamedTuple):
    """As much of a `Trajectory` as `BufferSink` reads."""

    steps: int
    width: int
    obs: list[np.ndarray]
    latest: list[np.ndarray]
    finals: list[Any]
    action: list[np.ndarray]
    first: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    columns: Columns


class SendingSink:
    """For workers that share no memory. The steps travel in their replies, and the parent writes them."""

    info_paths = ()

    def write(self, first_env: int, first_step: int, chunk: Trajectory) -> tuple[int, int, SentChunk]:
        parts = {name: getattr(chunk, name) for name in SentChunk._fields}
        parts["columns"] = {key: chunk.columns[key] for key in (REWARD, VALID)}
        return first_env, first_step, copy.deepcopy(SentChunk(**parts))  # the next chunk reuses this one's memory


class BufferSink(NamedTuple):
    """Writes one `fill`'s steps, in the workers. It keeps no state, so a job may be done again."""

    block: ShmHandle
    stacked: bool
    ticket: int
    place: tuple[int, int, int | None, int]  # a `Place`, which would double the cost of pickling

    @property
    def info_paths(self) -> tuple[Key, ...]:
        return ()

    def write(self, first_env: int, first_step: int, chunk: Trajectory | SentChunk) -> Breaks | None:
        rows, fence = views(self.block, self.stacked)
        place, next_obs, valid = Place(*self.place), _next_obs(chunk), chunk.columns[VALID]
        if self.stacked:
            require_shifted(chunk.obs, next_obs, valid, first_env)
        if chunk.steps == 1:
            slots = rows.slots(place.start + first_step * place.width + first_env, chunk.width)
        else:
            slots = (place.start + place.offsets(first_step, first_env, valid.shape)) % rows.size
        try:
            if not fence.enter(self.ticket):
                return None
            rows.put(slots, chunk.action, chunk.columns[REWARD], next_obs, chunk)
        finally:
            fence.leave()
        return _breaks(rows, place, first_env, first_step, chunk)


class ExtrasSink(NamedTuple):
    """Sends the extras along with whatever `inner` has to say."""

    inner: BufferSink | SendingSink
    names: tuple[str, ...]

    @property
    def info_paths(self) -> tuple[Key, ...]:
        return extras.info_paths(self.names)

    def write(self, first_env: int, first_step: int, chunk: Trajectory) -> tuple[extras.Patch, Any]:
        valid = chunk.columns[VALID]
        fields = dataclasses.replace(chunk.schema, info_paths=self.info_paths).optional_fields(
            chunk.optional, valid.shape, valid.shape
        )
        values = extras.chosen(self.names, fields, valid)  # unlike its other columns, the next chunk has new ones
        return extras.Patch(first_step, first_env, values), self.inner.write(first_env, first_step, chunk)


def _next_obs(chunk: Trajectory | SentChunk) -> list[np.ndarray]:
    if chunk.steps == 1 and not chunk.finals:
        return [leaf[None] for leaf in chunk.latest]
    next_obs = [np.concatenate([leaf[1:], last[None]]) for leaf, last in zip(chunk.obs, chunk.latest, strict=True)]
    for step, envs, final in chunk.finals:
        for leaf, values in zip(next_obs, final, strict=True):
            leaf[step, envs] = values
    return next_obs


def _breaks(rows: Rows, place: Place, first_env: int, first_step: int, chunk: Trajectory | SentChunk) -> Breaks | None:
    """Every step after an episode's end, a reset or a restart is marked by `first`, or is not valid."""
    valid, resumed = chunk.columns[VALID], True if first_step else _resumed(rows, place, first_env, chunk)
    # Searching a few bytes is several times quicker than `any` and `all`.
    if resumed is True and place.is_near_previous() and 1 not in chunk.first.tobytes() and 0 not in valid.tobytes():
        return None
    follows = ~chunk.first
    follows[0] &= resumed
    return place.breaks(place.offsets(first_step, first_env, valid.shape), follows, valid, chunk.obs)


def _resumed(rows: Rows, place: Place, first_env: int, chunk: Trajectory | SentChunk) -> bool | np.ndarray:
    """Whether each env still shows the frame with which its last `fill` ended."""
    if place.previous is None:
        return False
    slots = rows.slots(place.previous + first_env, chunk.width)
    newest = (0, slice(None), -1) if rows.stacked else 0
    for column, leaf in zip(rows.frames, chunk.obs):  # noqa: B905
        if column[slots].tobytes() != leaf[newest].tobytes():
            return same([c[slots] for c in rows.frames], [part[newest] for part in chunk.obs], (chunk.width,))
    return True


class Mark(NamedTuple):
    """Where a runner's last `fill` ended. It is continued only if the runner has made no call since."""

    seed: int
    n_envs: int
    calls: int
    row: int


class FillMarks:
    """The runners that fill a buffer."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # With each mark goes the collector's `counts`, which a seeded reset or a loaded state replaces.
        self._marks: weakref.WeakKeyDictionary[Collector, tuple[Mark, object]] = weakref.WeakKeyDictionary()
        self.loaded: list[Mark] = []  # from a file, for runners that `load_state_dict` puts back there

    def marks(self) -> list[Mark]:
        current = [mark for collector, (mark, counts) in self._marks.items() if counts is collector.counts]
        return [mark for mark in current + self.loaded if self._store.links.remembers(mark.row)]

    def previous(self, collector: Collector) -> int | None:
        """The row that `collector`'s first env goes on from, if any. Raises if `collector` cannot fill this buffer."""
        known = self._marks.get(collector)
        if known is not None and known[1] is collector.counts:
            return known[0].row if known[0].calls == collector.counts.calls else None
        _require_suitable(collector, self._store)
        collector.session.catalog.add(self._store.segment)
        for mark in self.loaded:
            if mark[:3] == _position(collector):
                self.loaded.remove(mark)
                return mark.row
        return None

    def remember(self, collector: Collector, row: int) -> None:
        self._marks[collector] = Mark(*_position(collector), row), collector.counts


def _position(collector: Collector) -> tuple[int, int, int]:
    return collector.config.seeds[0], collector.config.n_envs, collector.counts.calls


def _require_suitable(collector: Collector, store: Store) -> None:
    if collector.schema.agents is not None:
        raise TypeError(
            f"fill: expected envs with one agent, found a multi-agent env with agents {list(collector.schema.agents)}"
        )
    for mine, theirs in (
        (store.observations, collector.schema.observations),
        (store.actions, collector.schema.actions),
    ):
        if mine != theirs:
            raise SpaceMismatch(f"fill: expected the buffer's {mine.name} space {mine.space}, found {theirs.space}")


class FillReservation:
    """One `fill`, as a context. Leaving it without `commit` loses only the rows that made room."""

    __slots__ = ("_collector", "_fill_marks", "_place", "_steps", "_store", "_writer", "sink")

    def __init__(self, store: Store, fill_marks: FillMarks, collector: Collector, steps: int) -> None:
        if steps * collector.config.n_envs > store.links.capacity:
            raise ValueError(
                f"steps: expected steps x n_envs to be at most the buffer's capacity of {store.links.capacity}, "
                f"found {steps} x {collector.config.n_envs}"
            )
        self._store = store
        self._fill_marks = fill_marks
        self._collector = collector
        self._steps = steps

    def __enter__(self) -> FillReservation:
        store, collector = self._store, self._collector
        store.require_owner()
        store.write_lock.acquire()
        try:
            store.revoke_failed_fill()
            previous = self._fill_marks.previous(collector)
            with store.lock:
                self._place = store.links.reserve(self._steps, collector.config.n_envs, previous)
            store.fill_is_open = True
            self._writer = BufferSink(store.block, store.rows.stacked, store.fence.ticket, self._place[:])
            sink = self._writer if collector.pool.host.shares_memory else SendingSink()
            self.sink: Sink[Any] = ExtrasSink(sink, store.extras.names) if store.extras.names else sink
        except BaseException:
            store.write_lock.release()
            raise
        return self

    def commit(self, notes: list[Any]) -> np.ndarray:
        """Call once every worker has answered, with all that the sink's `write` returned. Gives the rows' `index`."""
        store, place = self._store, self._place
        if store.fence.ticket != self._writer.ticket:
            raise RuntimeError("fill: a policy, env or signal handler wrote to the buffer during this call")
        if store.extras.names:
            self._put_extras([patch for patch, _ in notes])
            notes = [note for _, note in notes if note is not None]
        if not self._collector.pool.host.shares_memory:
            notes = [found for sent in notes if (found := self._writer.write(*sent)) is not None]
        store.fill_is_open, breaks = False, Breaks.joined(notes) if notes else None
        with store.lock:
            store.links.commit(place, self._steps, breaks)
        self._fill_marks.remember(self._collector, place.start + (self._steps - 1) * place.width)
        start, count, capacity = place.start % store.links.capacity, self._steps * place.width, store.links.capacity
        index = np.arange(start, start + count)
        if start + count > capacity:
            index %= capacity
        return np.delete(index, breaks.holes) if breaks is not None and len(breaks.holes) else index

    def _put_extras(self, patches: list[extras.Patch]) -> None:
        with self._store.lock:
            self._store.extras.prepare(patches)
        for patch in patches:
            self._store.extras.put(self._place, patch)

    def __exit__(self, *_: object) -> None:
        self._store.write_lock.release()
