"""A vector env's `step` and `reset`, in which the caller takes the place of the actor.

Actions, rewards and flags pass through arrays that every step reuses, so a caller who keeps rewards
or infos holds no shared memory. Observations have a block of their own. A reply has only what those
arrays have no room for.
"""

from __future__ import annotations

import functools
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mprunner.core import pieces
from mprunner.core.outbox import Manifest
from mprunner.core.schema import DONE, REWARD, TERMINATED, TRUNCATED
from mprunner.core.worker import Worker
from mprunner.envs.serial import SerialGroup
from mprunner.jobs import step_infos
from mprunner.jobs.step_infos import IN_PLACE, INFO_ROWS, KeptInfo, SharedRows
from mprunner.jobs.takeover import Takeover
from mprunner.serialize import pickling
from mprunner.shm import Columns, ShmHandle, attach
from mprunner.workers.service import encode_result

OBS, ACTION, FINAL_OBS = ("obs",), ("action",), ("final_obs",)


KeptFinal: TypeAlias = tuple[bytes | None, KeptInfo]
"""The pickle of an episode's last observation, or None if that is in the array `FINAL_OBS`, and its last info."""


class StepReply(NamedTuple):
    infos: list[KeptInfo]
    finals: dict[int, KeptFinal]  # by env. Left out if both parts are None
    items: Manifest | None  # the variable-size part of the observations


StepAnswer: TypeAlias = StepReply | bytes | None
"""None if the arrays say it all. The name of a `RowFormat` if `INFO_ROWS` has a row of it for each env."""


class StepJob(NamedTuple):
    obs: ShmHandle
    arrays: ShmHandle  # into which the parent has written the actions
    env: int | None = None  # None for all of the worker's
    items: Columns | None = None  # the variable-size part of those envs' actions
    takeovers: Sequence[Takeover] = ()

    def run(self, worker: Worker) -> StepAnswer:
        return self.prepare(worker)()

    def prepare(self, worker: Worker) -> Callable[[], StepAnswer]:
        return PreparedStep(self, worker).run


class PreparedStep:
    """A `StepJob` with its views made, and the `Recorder` of its envs.

    It writes through memoryviews where it can, since each call of numpy costs a hundredth of a quick step.
    """

    wants_infos = True
    wants_episodes = False

    def __init__(self, job: StepJob, worker: Worker) -> None:
        assert worker.vector_mode is not None
        group, arrays = _group_of(worker, job.takeovers), attach(job.arrays)
        self._job = job
        self._worker = worker
        self._group = group
        self._mode = worker.vector_mode
        self._first = 0 if job.env is None else job.env - group.offset
        self._count = group.width if job.env is None else 1
        self._span = range(self._first, self._first + self._count)
        rows = slice(group.offset + self._span.start, group.offset + self._span.stop)
        self._terminated, self._truncated, self._done = (
            _bytes_of(arrays[key][rows]) for key in (TERMINATED, TRUNCATED, DONE)
        )
        self._no_flags = bytes(self._count)
        self._write_rewards = functools.partial(
            struct.Struct(f"{self._count}d").pack_into, _bytes_of(arrays[REWARD][rows]), 0
        )
        self._final_obs = arrays[FINAL_OBS][rows] if FINAL_OBS in arrays else None
        found = [arrays.get((*ACTION, at)) for at in range(len(group.actions.leaves))]
        self._actions = [None if column is None else column[rows] for column in found]  # None for a variable size
        is_scalar = group.actions.plain is not None and not group.actions.plain.shape
        self._scalars = self._actions[0] if is_scalar else None
        self._rows = SharedRows(arrays[INFO_ROWS][rows])
        self._copies = _obs_copies(group, self._span, job.obs)

    def run(self) -> StepAnswer:
        self._terminated[:] = self._truncated[:] = self._done[:] = self._no_flags
        self.rewards: list[float] = []
        self._infos: list[KeptInfo] = [None] * self._count
        self._finals: dict[int, KeptFinal] = {}
        group = self._group
        actions = self._each_action() if self._scalars is None else self._scalars.flat
        group.step_some(self._first, actions, group.obs, self, self._mode)
        self._write_rewards(*self.rewards)
        for target, source in self._copies:
            target[:] = source
        if not group.observations.fixed:
            items = _describe_items(self._worker, group, self._span, may_hold=self._job.env is None)
            return self._reply(items)
        if not self._finals:
            if not any(self._infos):
                return None
            if self._infos.count(IN_PLACE) == self._count and self._job.env is None:
                return self._rows.form.name
        return self._reply(None)

    def _reply(self, items: Manifest | None) -> StepReply:
        if IN_PLACE in self._infos:
            return StepReply(list(map(self._rows.taken_out, range(self._count), self._infos)), self._finals, items)
        self._rows.expect(self._infos[-1])
        return StepReply(self._infos, self._finals, items)

    def _each_action(self) -> Iterable[Any]:
        """An env may keep or change its action. Scalars are numpy's, as in Gymnasium's vector envs."""
        codec, leaves = self._group.actions, list[Any]()
        if codec.plain is not None and (column := self._actions[0]) is not None:
            return codec.plain.rows(column)
        for at, (leaf, column) in enumerate(zip(codec.leaves, self._actions, strict=True)):
            if column is None:
                assert self._job.items is not None
                column = self._job.items[*ACTION, at]
            leaves.append(column.flat if column.ndim == 1 and not column.dtype.hasobject else leaf.rows(column))
        return [codec.join([leaf[at] for leaf in leaves]) for at in range(self._count)]

    def add_info(self, at: int, info: Any) -> None:
        self._infos[at - self._first] = self._rows.keep(at - self._first, info)

    def add_reset(self, at: int, info: Any) -> None:
        self._infos[at - self._first] = step_infos.keep(info)

    def add_end(self, at: int, terminated: bool, truncated: bool) -> None:
        self._terminated[at - self._first] = terminated
        self._truncated[at - self._first] = truncated
        self._done[at - self._first] = True

    def add_final(self, at: int, obs: Any, columns: list[np.ndarray]) -> None:
        """The caller gets the observation as the env gave it, so only one that is just like its space has room."""
        room, row, pickled = self._final_obs, at - self._first, None
        if room is not None and type(obs) is np.ndarray and obs.dtype is room.dtype and obs.shape == room.shape[1:]:
            room[row] = obs
        else:
            pickled = encode_result(obs)
        if pickled is not None or self._infos[row] is not None:
            self._finals[self._group.offset + at] = pickled, self._rows.taken_out(row, self._infos[row])

    def add_episode(self, at: int, total: float, length: int) -> None:
        """A vector env leaves episode statistics to wrappers."""


class ResetJob(NamedTuple):
    obs: ShmHandle
    keywords: list[bytes | None]  # for each of the worker's envs: pickled, or None to leave it as it is
    rng_seed: int | None
    takeovers: Sequence[Takeover]

    def run(self, worker: Worker) -> StepReply | None:
        group, infos = _group_of(worker, self.takeovers), []
        if self.rng_seed is not None:
            worker.runners[0].rng.reseed(self.rng_seed)
        for at, keywords in enumerate(self.keywords):
            worker.heartbeat.check()
            infos.append(None if keywords is None else step_infos.keep(group.reset_env(at, pickling.loads(keywords))))
        for target, source in _obs_copies(group, range(group.width), self.obs):
            target[:] = source
        items = None if group.observations.fixed else _describe_items(worker, group, range(group.width), may_hold=True)
        return StepReply(infos, {}, items)


def _group_of(worker: Worker, takeovers: Sequence[Takeover]) -> SerialGroup:
    """A vector env's worker has one runner, with all its envs."""
    group = worker.runners[0].group
    assert isinstance(group, SerialGroup)
    for takeover in takeovers:
        takeover.apply(group)
    return group


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _obs_copies(group: SerialGroup, span: range, obs: ShmHandle) -> list[tuple[memoryview, memoryview]]:
    """Where the observations of `span` go, and where they are. The group keeps its own, which no caller can change."""
    own, rows = slice(span.start, span.stop), slice(group.offset + span.start, group.offset + span.stop)
    return [(_bytes_of(column[rows]), _bytes_of(group.obs[at][own])) for (_, at), column in attach(obs).items()]


def _describe_items(worker: Worker, group: SerialGroup, span: range, may_hold: bool) -> Manifest:
    """The variable-size part of the observations. Nothing would fetch it for a single env, so that always travels."""
    worker.outbox.clear()
    if not may_hold:
        worker.outbox.allowance = sys.maxsize
    packed = group.observations.pack(OBS, [column[span.start : span.stop] for column in group.obs])
    return worker.outbox.describe(pieces.whole({key: column for key, column in packed.items() if len(key) > 2}), 1)
