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

from mprunner.core import outbox
from mprunner.core.outbox import Manifest
from mprunner.core.schema import DONE, REWARD, TERMINATED, TRUNCATED
from mprunner.core.worker import Worker
from mprunner.envs.adapter import Totals
from mprunner.envs.serial import SerialGroup
from mprunner.infos.rows import STEP, RowWriter
from mprunner.jobs.takeover import Takeover
from mprunner.serialize import pickling
from mprunner.shm import Columns, ShmHandle, attach
from mprunner.workers.service import encode_result

OBS, ACTION, FINAL_OBS = ("obs",), ("action",), ("final_obs",)
_STEPS_BETWEEN_LOOKS = 64


class StepReply(NamedTuple):
    """What a worker has to show beyond the shared arrays."""

    formats: bytes | None  # the names of those in which it has written infos
    infos: dict[tuple[int, int], bytes]  # the pickles of the others, by slot and env
    final_obs: dict[int, bytes]  # by env, the pickles of last observations that do not fit the array `FINAL_OBS`
    items: Manifest | None  # the variable-size part of the observations
    rewards: dict[int, np.ndarray] | None = None  # by env, those that are arrays


StepAnswer: TypeAlias = StepReply | bytes | None
"""A reply, or only its `formats` if it has nothing else. Those need no pickle."""


class StepJob(NamedTuple):
    """The workers' half of a step."""

    obs: ShmHandle
    arrays: ShmHandle  # into which the parent has written the actions
    env: int | None = None  # None for all of the worker's
    items: Columns | None = None  # the variable-size part of those envs' actions
    takeovers: Sequence[Takeover] = ()

    def run(self, worker: Worker) -> StepAnswer:
        return PreparedStep(self, worker).run()

    def prepare(self, worker: Worker) -> Callable[[], StepAnswer]:
        prepared = PreparedStep(self, worker)
        # Only `Worker.run` tells the parent of envs that were made anew.
        return functools.partial(worker.run, prepared) if worker.may_remake else prepared.run


class PreparedStep:
    """A `StepJob` with its views made and its envs bound."""

    def __init__(self, job: StepJob, worker: Worker) -> None:
        assert worker.vector_mode is not None
        self._group = group = _group_of(worker, job.takeovers)
        self._job, self._worker = job, worker
        self._span = (
            range(group.width) if job.env is None else range(job.env - group.offset, job.env - group.offset + 1)
        )
        self._recorder = recorder = _StepRecorder(job, group, self._span)
        self._copies = _obs_copies(group, self._span, job.obs)
        self._bind = functools.partial(
            group.bind_from, self._span.start, recorder.actions, recorder, worker.vector_mode
        )
        self._steppers, self._step = group.shortened, self._bind(group.shortened)
        self._steps_to_look = _STEPS_BETWEEN_LOOKS

    def _follow_shortcuts(self) -> None:
        """Look for shortcuts now and then, and give them up as soon as a call may have changed a wrapper."""
        group = self._group
        self._steps_to_look -= 1
        if not self._steps_to_look:
            self._steps_to_look = _STEPS_BETWEEN_LOOKS
            group.find_shortcuts()
        if self._steppers is not group.shortened:
            self._steppers, self._step = group.shortened, self._bind(group.shortened)

    def run(self, worker: Worker | None = None) -> StepAnswer:
        recorder, infos = self._recorder, self._recorder.infos
        if self._steppers is None or self._steppers is not self._group.shortened:
            self._follow_shortcuts()
        self._step(0)
        vectors = None
        try:
            recorder.write_rewards(*recorder.rewards)
        except struct.error:
            vectors = recorder.take_vectors()
        for target, source in self._copies:
            target[:] = source
        if self._group.observations.fixed and not (infos.pickles or recorder.pickled_obs or vectors):
            return infos.names()
        items = _describe_items(self._worker, self._group, self._span, may_hold=self._job.env is None)
        return StepReply(infos.names(), infos.pickles, recorder.pickled_obs, items, vectors)


class _StepRecorder:
    """The `Recorder` of some of a worker's envs, which also reads their actions from the shared arrays.

    It writes through memoryviews where it can, since each call of numpy costs a hundredth of a quick step.
    """

    def __init__(self, job: StepJob, group: SerialGroup, span: range) -> None:
        arrays, rows = attach(job.arrays), slice(group.offset + span.start, group.offset + span.stop)
        self.rewards: list[Any] = []
        self.write_rewards = functools.partial(
            struct.Struct(f"{len(span)}d").pack_into, _bytes_of(arrays[REWARD][rows]), 0
        )
        self.infos = RowWriter(arrays, rows)
        self.pickled_obs: dict[int, bytes] = {}
        self._group, self._first, self._items = group, span.start, job.items
        self._terminated, self._truncated, self._done = (
            _bytes_of(arrays[key][rows]) for key in (TERMINATED, TRUNCATED, DONE)
        )
        self._no_flags = bytes(len(span))
        self._clear_flags()
        self._final_obs = arrays[FINAL_OBS][rows] if FINAL_OBS in arrays else None
        found = [arrays.get((*ACTION, at)) for at in range(len(group.actions.leaves))]
        self._actions = [None if column is None else column[rows] for column in found]  # None for a variable size
        column = None if group.actions.plain is None else self._actions[0]
        self._scalars = column if column is not None and column.ndim == 1 else None
        self._rows = list(column) if column is not None and column.ndim > 1 else None

    def take_vectors(self) -> dict[int, np.ndarray]:
        """Write the rewards that are numbers, and return the others by their envs."""
        self.write_rewards(*(reward if type(reward) is float else 0.0 for reward in self.rewards))
        by_env = enumerate(self.rewards, self._group.offset + self._first)
        return {env: reward for env, reward in by_env if type(reward) is not float}

    def actions(self, t: int) -> Iterable[Any]:
        """Return a private action for each env. Scalars are numpy's, as in Gymnasium's vector envs."""
        if self._scalars is not None:
            return self._scalars.flat
        if self._rows is not None:
            return map(np.ndarray.copy, self._rows)
        codec, leaves = self._group.actions, list[Any]()
        for at, (leaf, column) in enumerate(zip(codec.leaves, self._actions, strict=True)):
            if column is None:
                assert self._items is not None
                column = self._items[*ACTION, at]
            leaves.append(column.flat if column.ndim == 1 and not column.dtype.hasobject else leaf.rows(column))
        return [codec.join([leaf[at] for leaf in leaves]) for at in range(len(self._no_flags))]

    @property
    def latest(self) -> list[np.ndarray]:
        return self._group.obs

    def _clear_flags(self) -> None:
        self._terminated[:] = self._truncated[:] = self._done[:] = self._no_flags

    def begin_step(self, t: int) -> list[np.ndarray]:
        if self._done != self._no_flags:  # a write would take these cache lines away from the other workers
            self._clear_flags()
        self.rewards.clear()
        self.infos.begin()
        if self.pickled_obs:
            self.pickled_obs = {}
        return self._group.obs

    def add_info(self, t: int, at: int, info: Any) -> None:
        self.infos.write(at - self._first, info)

    def add_reset(self, t: int, at: int, info: Any, score: Totals | None) -> None:
        self.infos.write(at - self._first, info)

    def add_end(self, t: int, at: int, terminated: bool, truncated: bool) -> None:
        self._done[at - self._first] = True
        self._terminated[at - self._first] = terminated
        self._truncated[at - self._first] = truncated

    def add_final(self, t: int, at: int, obs: Any, columns: list[np.ndarray]) -> None:
        """Keep the observation as the env gave it. So only one that is just like its space fits the shared array."""
        room, row = self._final_obs, at - self._first
        if room is not None and type(obs) is np.ndarray and obs.dtype is room.dtype and obs.shape == room.shape[1:]:
            room[row] = obs
        else:
            self.pickled_obs[self._group.offset + at] = encode_result(obs)
        self.infos.make_final(row)


class ResetJob(NamedTuple):
    """The workers' half of a reset."""

    obs: ShmHandle
    keywords: list[bytes | None]  # for each of the worker's envs: pickled, or None to leave it as it is
    rng_seed: int | None
    takeovers: Sequence[Takeover]

    def run(self, worker: Worker) -> StepReply | None:
        group, infos = _group_of(worker, self.takeovers), {}
        if self.rng_seed is not None:
            worker.runners[0].rng.reseed(self.rng_seed)
        wanted = {at: pickling.loads(keywords) for at, keywords in enumerate(self.keywords) if keywords is not None}
        worker.heartbeat.check()
        for at, info in group.reset_envs(wanted.items()):
            worker.heartbeat.check()
            if info:
                infos[STEP, group.offset + at] = encode_result(info)
        for target, source in _obs_copies(group, range(group.width), self.obs):
            target[:] = source
        return StepReply(None, infos, {}, _describe_items(worker, group, range(group.width), may_hold=True))


def _group_of(worker: Worker, takeovers: Sequence[Takeover]) -> SerialGroup:
    """Return the worker's only group, once it has taken over any lost episodes."""
    group = worker.runners[0].group
    assert isinstance(group, SerialGroup)
    for takeover in takeovers:
        takeover.apply(group)
    return group


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _obs_copies(group: SerialGroup, span: range, obs: ShmHandle) -> list[tuple[memoryview, memoryview]]:
    """Return where the observations of `span` go, and where the group keeps its own, which no caller can change."""
    own, rows = slice(span.start, span.stop), slice(group.offset + span.start, group.offset + span.stop)
    return [(_bytes_of(column[rows]), _bytes_of(group.obs[at][own])) for (_, at), column in attach(obs).items()]


def _describe_items(worker: Worker, group: SerialGroup, span: range, may_hold: bool) -> Manifest | None:
    """Describe any variable-size part of the observations. Unless the worker `may_hold` it, it travels in the reply."""
    if group.observations.fixed:
        return None
    worker.outbox.clear()
    if not may_hold:
        worker.outbox.allowance = sys.maxsize
    packed = group.observations.pack(OBS, [column[span.start : span.stop] for column in group.obs])
    return worker.outbox.describe(outbox.whole({key: column for key, column in packed.items() if len(key) > 2}))
