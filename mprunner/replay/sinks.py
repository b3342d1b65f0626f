"""The workers' half of `runner.fill`: sinks that write their steps into the buffer, or send them to the parent."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.schema import REWARD, VALID
from mprunner.core.trajectory import Trajectory
from mprunner.replay import extras
from mprunner.replay.rows import Breaks, Place, Rows, require_shifted, same
from mprunner.replay.store import views
from mprunner.shm import Columns, Key, ShmHandle
from mprunner.spaces import blobs

_Converter = Callable[[list[np.ndarray]], list[np.ndarray]]


class SentChunk(NamedTuple):
    """The parts of a `Trajectory` that `BufferSink` reads."""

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

    def with_items(self, obs: _Converter, others: _Converter, action: _Converter) -> SentChunk:
        """Return the chunk with its `obs`, its other observations and its `action` converted."""
        finals = [(step, envs, others(final)) for step, envs, final in self.finals]
        return self._replace(obs=obs(self.obs), latest=others(self.latest), finals=finals, action=action(self.action))


class SendingSink:
    """Sends the steps in the reply, for the parent to write. It serves workers that share no memory.

    It also serves variable-size items, for which only the parent can find room. Those travel as blobs.
    """

    info_paths = ()

    def write(self, first_env: int, first_step: int, chunk: Trajectory) -> tuple[int, int, SentChunk]:
        parts = {name: getattr(chunk, name) for name in SentChunk._fields}
        parts["columns"] = {key: chunk.columns[key] for key in (REWARD, VALID)}
        observed = functools.partial(blobs.encoded, chunk.schema.observations)
        sent = SentChunk(**parts).with_items(observed, observed, functools.partial(blobs.encoded, chunk.schema.actions))
        return first_env, first_step, copy.deepcopy(sent)  # the next chunk reuses this one's memory


class BufferSink(NamedTuple):
    """Writes one `fill`'s steps, in the workers. It keeps no state, so a job may be done again."""

    block: ShmHandle
    stacked: bool
    ticket: int

    @property
    def info_paths(self) -> tuple[Key, ...]:
        return ()

    def write(self, first_env: int, first_step: int, chunk: Trajectory | SentChunk) -> Breaks | None:
        rows, fence = views(self.block, self.stacked)
        next_obs, valid = _next_obs(chunk), chunk.columns[VALID]
        if self.stacked:
            require_shifted(chunk.obs, next_obs, valid, first_env)
        try:
            if (place := fence.enter(self.ticket)) is None:
                return None
            if chunk.steps == 1:
                slots = rows.slots(place.start + first_step * place.width + first_env, chunk.width)
            else:
                slots = (place.start + place.offsets(first_step, first_env, valid.shape)) % rows.size
            reward = chunk.columns[REWARD]
            rows.put(slots, chunk.action, reward, next_obs, chunk.terminated, chunk.truncated, chunk.first)
        finally:
            fence.leave()
        return _breaks(rows, place, first_env, first_step, chunk)


class ExtrasSink(NamedTuple):
    """Sends the extras in the reply, together with what `inner` returns."""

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
    """Build the `next_obs` of a chunk that was collected without them."""
    if chunk.steps == 1 and not chunk.finals:
        return [leaf[None] for leaf in chunk.latest]
    next_obs = [np.concatenate([leaf[1:], last[None]]) for leaf, last in zip(chunk.obs, chunk.latest, strict=True)]
    for step, envs, final in chunk.finals:
        for leaf, values in zip(next_obs, final, strict=True):
            leaf[step, envs] = values
    return next_obs


def _breaks(rows: Rows, place: Place, first_env: int, first_step: int, chunk: Trajectory | SentChunk) -> Breaks | None:
    """Return the rows of a chunk that cannot take their `obs` from the row before, if there are any.

    Every step after an episode's end, a reset or a restart is marked by `first`, or is not valid.
    """
    valid, resumed = chunk.columns[VALID], True if first_step else _resumed(rows, place, first_env, chunk)
    # Searching a few bytes is several times quicker than `any` and `all`.
    if resumed is True and place.is_near_previous() and 1 not in chunk.first.tobytes() and 0 not in valid.tobytes():
        return None
    follows = ~chunk.first
    follows[0] &= resumed
    return place.breaks(place.offsets(first_step, first_env, valid.shape), follows, valid, chunk.obs)


def _resumed(rows: Rows, place: Place, first_env: int, chunk: Trajectory | SentChunk) -> bool | np.ndarray:
    """Tell whether each env still shows the frame with which its last `fill` ended."""
    if place.previous is None:
        return False
    slots = rows.slots(place.previous + first_env, chunk.width)
    newest = (0, slice(None), -1) if rows.stacked else 0
    for column, leaf in zip(rows.frames, chunk.obs):  # noqa: B905
        if column[slots].tobytes() != leaf[newest].tobytes():
            return same([c[slots] for c in rows.frames], [part[newest] for part in chunk.obs], (chunk.width,))
    return True
