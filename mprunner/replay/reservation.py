"""The parent's half of `runner.fill`: it reserves slots for the workers to write, and then commits their rows."""

from __future__ import annotations

import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.collector import Collector, Counts
from mprunner.errors import SpaceMismatch
from mprunner.jobs.fill import Sink
from mprunner.replay import extras
from mprunner.replay.rows import Breaks
from mprunner.replay.sinks import BufferSink, ExtrasSink, SendingSink, SentChunk
from mprunner.replay.store import Store
from mprunner.results.stamps import Position, position_from
from mprunner.spaces.codec import Codec


class Mark(NamedTuple):
    """Where a runner's last `fill` ended, as a file has it. Only a runner at that very position continues it."""

    seed: int
    n_envs: int
    calls: int
    row: int
    position: Position | None = None  # older files have only the first three to know it by

    def is_where(self, collector: Collector) -> bool:
        if self.position is None:
            return self[:3] == (collector.config.seeds[0], collector.config.n_envs, collector.counts.calls)
        return self.position == collector.position


@dataclass(slots=True)
class Cursor:
    """Where one runner's last `fill` of a buffer ended."""

    counts: Counts  # the runner's. A seeded reset or a loaded state replaces them, which ends this cursor
    end: tuple[Position | None, int] = None, 0  # the runner's position, and the row of its first env's last step


class Cursors:
    """Keeps a cursor for each runner that fills a buffer."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cursors: weakref.WeakKeyDictionary[Collector, Cursor] = weakref.WeakKeyDictionary()
        self._loaded: list[Mark] = []  # from a file, for runners that `load_state_dict` puts back there

    def marks(self) -> list[Mark]:
        """Return the marks that a runner could still go on from, for a file."""
        current = []
        for collector, cursor in self._cursors.items():
            config, (position, row) = collector.config, cursor.end
            if position is not None and cursor.counts is collector.counts:
                _, calls = position
                current.append(Mark(config.seeds[0], config.n_envs, calls, row, position))
        return [mark for mark in current + self._loaded if self._store.links.remembers(mark.row)]

    def restore(self, saved: list[list[Any]]) -> None:
        """Take in what `marks` returned, after its trip through JSON."""
        marks = (Mark(*fields) for fields in saved)
        self._loaded = [mark._replace(position=position_from(mark.position)) for mark in marks]

    def of(self, collector: Collector) -> Cursor:
        """Return a runner's cursor. Raises if the runner cannot fill this buffer."""
        cursor = self._cursors.get(collector)
        if cursor is not None and cursor.counts is collector.counts:
            return cursor
        _require_spaces(self._store, collector.schema.observations, collector.schema.actions)
        collector.session.catalog.add(self._store.segment)
        cursor = self._cursors[collector] = Cursor(collector.counts)
        for mark in self._loaded:
            if mark.is_where(collector):
                self._loaded.remove(mark)
                cursor.end = collector.position, mark.row
                break
        return cursor


def _require_spaces(store: Store, observations: Codec, actions: Codec, hint: str = "") -> None:
    for mine, theirs in ((store.observations, observations), (store.actions, actions)):
        if mine != theirs:
            raise SpaceMismatch(
                f"fill: expected the buffer's {mine.name} space {mine.space}, found {theirs.space}{hint}"
            )


def _require_capacity(store: Store, factors: dict[str, int]) -> None:
    if math.prod(factors.values()) > store.links.capacity:
        raise ValueError(
            f"steps: expected {' x '.join(factors)} to be at most the buffer's capacity of {store.links.capacity}, "
            f"found {' x '.join(map(str, factors.values()))}"
        )


def require_room_for_agents(store: Store, collector: Collector, steps: int, agents: list[Any]) -> None:
    """Raise unless one buffer can take `steps` steps of these agents."""
    store.require_owner()
    schema: Any = collector.schema
    for agent in agents:
        own = Codec(schema.observation_space[agent], "obs"), Codec(schema.action_space[agent], "action")
        hint = f" for the agent {agent!r}. A buffer has one agent's spaces; for unlike agents pass a dict of buffers"
        _require_spaces(store, *own, hint)
    at_once = {} if schema.observations.space.in_turns else {"agents": len(agents)}
    _require_capacity(store, {"steps": steps, "n_envs": collector.config.n_envs, **at_once})


class FillReservation:
    """Holds the slots of one `fill`, as a context. Leaving it without `commit` loses only the rows that made room."""

    def __init__(self, store: Store, cursors: Cursors, collector: Collector, steps: int) -> None:
        if steps * collector.config.n_envs > store.links.capacity:
            _require_capacity(store, {"steps": steps, "n_envs": collector.config.n_envs})
        self._store = store
        self._cursors = cursors
        self._collector = collector
        self._steps = steps
        self._workers_write = collector.pool.host.shares_memory and store.items is None

    def __enter__(self) -> FillReservation:
        store, collector = self._store, self._collector
        store.require_owner()
        store.write_lock.acquire()
        try:
            store.begin_write()
            self._cursor = self._cursors.of(collector)
            position, row = self._cursor.end
            previous = row if position == collector.position else None
            with store.lock:
                self._place = store.links.reserve(self._steps, collector.config.n_envs, previous)
            store.fill_is_open = True
            self._writer = BufferSink(store.block, store.rows.stacked, store.fence.open(self._place))
            sink = self._writer if self._workers_write else SendingSink()
            self.sink: Sink[Any] = ExtrasSink(sink, store.extras.names) if store.extras.names else sink
        except BaseException:
            store.write_lock.release()
            raise
        return self

    def commit(self, notes: list[Any]) -> np.ndarray:
        """Let the new rows be sampled, and return their `index`.

        Call this once every worker has answered, with all that the sink's `write` returned.
        """
        store, place = self._store, self._place
        if store.fence.ticket != self._writer.ticket:
            raise RuntimeError("fill: a policy, env or signal handler wrote to the buffer during this call")
        if store.extras.names:
            self._put_extras([patch for patch, _ in notes])
            notes = [note for _, note in notes if note is not None]
        if not self._workers_write:
            notes = [found for sent in notes if (found := self._write(*sent)) is not None]
        store.fill_is_open, breaks = False, Breaks.joined(notes) if notes else None
        with store.lock:
            store.links.commit(place, self._steps, breaks)
        self._cursor.end = self._collector.position, place.start + (self._steps - 1) * place.width
        start, count, capacity = place.start % store.links.capacity, self._steps * place.width, store.links.capacity
        index = np.arange(start, start + count)
        if start + count > capacity:
            index %= capacity
        return np.delete(index, breaks.holes) if breaks is not None and len(breaks.holes) else index

    def _write(self, first_env: int, first_step: int, chunk: SentChunk) -> Breaks | None:
        """Write steps that a worker has sent."""
        if (items := self._store.items) is not None:
            previous = None if first_step or self._place.previous is None else self._place.previous + first_env
            obs = functools.partial(items.handles_after, previous=previous)
            chunk = chunk.with_items(obs, items.handles, items.handles)
        return self._writer.write(first_env, first_step, chunk)

    def _put_extras(self, patches: list[extras.Patch]) -> None:
        with self._store.lock:
            self._store.extras.prepare(patches)
        for patch in patches:
            self._store.extras.put(self._place, patch)

    def __exit__(self, *_: object) -> None:
        self._store.write_lock.release()
