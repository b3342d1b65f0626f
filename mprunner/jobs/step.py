"""A vector env's `step` and `reset`, in which the caller takes the place of the actor.

Observations go into a lease of their own. Actions, rewards and flags pass through arrays that every
step reuses, so a caller who keeps rewards or infos holds no shared memory. A reply has only what
those arrays have no room for.
"""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner import pickling, seeds
from mprunner.engine import pieces
from mprunner.engine.collector import Collector
from mprunner.engine.delivery import Delivery, Share
from mprunner.engine.order import Effect, Order
from mprunner.engine.outbox import Manifest
from mprunner.engine.schema import REWARD, TERMINATED, TRUNCATED
from mprunner.engine.worker import Worker
from mprunner.envs.serial import SerialGroup
from mprunner.envs.spaces import Codec
from mprunner.jobs import step_infos
from mprunner.jobs.step_infos import KeptInfo, PackedInfos
from mprunner.jobs.takeover import LastSeen, Takeover
from mprunner.shm import Block, Columns, Lease, attach
from mprunner.workers.messenger import Jobs
from mprunner.workers.service import Job, encode_result

OBS, ACTION = ("obs",), ("action",)


class Final(NamedTuple):
    """The last observation and info of an episode that was reset in the same step."""

    env: int
    obs: bytes  # pickled
    info: KeptInfo


class StepReply(NamedTuple):
    infos: PackedInfos
    finals: list[Final]
    items: Manifest | None  # the variable-size part of the observations


class StepRecorder:
    """The `Recorder` for one step of the envs `span`, by their places in a group."""

    wants_infos = True
    wants_episodes = False

    def __init__(self, group: SerialGroup, span: range, arrays: Columns) -> None:
        self.rewards: list[float] = []
        self.infos: list[KeptInfo] = [None] * len(span)
        self.finals: list[Final] = []
        self._offset, self._first, self._arrays = group.offset, span.start, arrays

    def add_info(self, at: int, info: Any) -> None:
        self.infos[at - self._first] = step_infos.keep(info)

    add_reset = add_info

    def add_end(self, at: int, terminated: bool, truncated: bool) -> None:
        self._arrays[TERMINATED][self._offset + at] = terminated
        self._arrays[TRUNCATED][self._offset + at] = truncated

    def add_final(self, at: int, obs: Any, columns: list[np.ndarray]) -> None:
        self.finals.append(Final(self._offset + at, encode_result(obs), self.infos[at - self._first]))

    def add_episode(self, at: int, total: float, length: int) -> None:
        """A vector env leaves episode statistics to wrappers."""


class StepJob(NamedTuple):
    obs: Block
    arrays: Block  # the parent has written the actions, and cleared the flags
    env: int | None = None  # None for all of the worker's
    items: Columns | None = None  # the variable-size part of those envs' actions
    takeovers: Sequence[Takeover] = ()

    def run(self, worker: Worker) -> StepReply | None:
        group, arrays = _group_of(worker, self.takeovers), attach(self.arrays)
        assert worker.vector_mode is not None
        span = range(group.width) if self.env is None else range(self.env - group.offset, self.env - group.offset + 1)
        rows = slice(group.offset + span.start, group.offset + span.stop)
        recorder = StepRecorder(group, span, arrays)
        group.step_some(span.start, self._actions(group.actions, arrays, rows), group.obs, recorder, worker.vector_mode)
        arrays[REWARD][rows] = recorder.rewards
        if self.env is not None:
            worker.outbox.allowance = 1 << 62  # nothing delivers the steps of single envs
        return _reply(worker, group, span, self.obs, recorder.infos, recorder.finals)

    def _actions(self, codec: Codec, arrays: Columns, rows: slice) -> Sequence[Any]:
        """Each env's action, which it may keep or change. Scalars are numpy's, as in Gymnasium's vector envs."""
        leaves = []
        for at, leaf in enumerate(codec.leaves):
            if self.items is not None and (*ACTION, at) in self.items:
                leaves.append(leaf.rows(self.items[*ACTION, at]))
            else:
                column = arrays[*ACTION, at][rows]
                leaves.append(leaf.rows(column) if leaf.shape else list(column.flat))
        if codec.plain is not None:
            return leaves[0]
        return [codec.join([leaf[at] for leaf in leaves]) for at in range(rows.stop - rows.start)]


class ResetJob(NamedTuple):
    obs: Block
    keywords: list[bytes | None]  # for each of the worker's envs: pickled, or None to leave it as it is
    rng_seed: int | None
    takeovers: Sequence[Takeover]

    def run(self, worker: Worker) -> StepReply | None:
        group, infos = _group_of(worker, self.takeovers), []
        if self.rng_seed is not None:
            worker.runners[0].rng.reseed(self.rng_seed)
        for at, keywords in enumerate(self.keywords):
            worker.pulse.check()
            infos.append(None if keywords is None else step_infos.keep(group.reset_env(at, pickling.loads(keywords))))
        return _reply(worker, group, range(group.width), self.obs, infos, [])


def _group_of(worker: Worker, takeovers: Sequence[Takeover]) -> SerialGroup:
    """A vector env's worker has one runner, with all its envs."""
    group = worker.runners[0].group
    assert isinstance(group, SerialGroup)
    for takeover in takeovers:
        takeover.apply(group)
    return group


def _reply(
    worker: Worker, group: SerialGroup, span: range, obs: Block, infos: list[KeptInfo], finals: list[Final]
) -> StepReply | None:
    """Copy the observations of `span` into the block `obs`. The group keeps its own, which the caller cannot change."""
    own, rows = slice(span.start, span.stop), slice(group.offset + span.start, group.offset + span.stop)
    for (_, at), column in attach(obs).items():
        column[rows] = group.obs[at][own]
    items = None
    if not group.observations.fixed:
        worker.outbox.clear()
        packed = group.observations.pack(OBS, [column[own] for column in group.obs])
        items = worker.outbox.describe(pieces.whole({key: c for key, c in packed.items() if len(key) > 2}), 1)
    packed_infos = step_infos.pack(infos)
    return None if packed_infos is None and items is None and not finals else StepReply(packed_infos, finals, items)


class VectorOrder(Order[StepReply | None, list[StepReply | None]]):
    """A step or a reset of all envs. It leaves the columns of their observations in `columns`."""

    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, keep: object, jobs: Any = None) -> None:
        self.columns = obs.columns
        self._collector, self._seen, self._obs = collector, seen, obs.block
        self._items: Columns = {}
        super().__init__(jobs or self.again(list(range(len(collector.pool)))), (obs, keep))

    @abc.abstractmethod
    def job_for(self, envs: range) -> Job[Worker, StepReply | None]:
        """For the worker that has `envs`."""

    def again(self, lost: list[int]) -> Jobs[Worker, StepReply | None]:
        return {worker: self.job_for(self._collector.blueprint.envs_of_worker[worker]) for worker in lost}

    def deliveries(self) -> Sequence[Delivery]:
        if self._collector.schema.observations.fixed:
            return ()
        blueprint, delivery, shares = self._collector.blueprint, Delivery(), []
        for worker, reply in self.replies.items():
            assert reply is not None and reply.items is not None
            envs = blueprint.envs_of_worker[worker]
            shares.append(Share(worker, reply.items, slice(envs.start, envs.stop)))
        delivery.add("obs", (blueprint.n_envs,), shares)
        self._items = delivery.tables["obs"]
        return [delivery]

    def result(self) -> list[StepReply | None]:
        if self._items:
            self.columns = self.columns | self._items
        return list(self.replies.values())


class StepOrder(VectorOrder):
    effect = Effect.MOVES

    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, arrays: Lease, items: Columns) -> None:
        """`items` are the variable-size columns of the actions."""
        self.arrays, self._action_items = arrays, items
        same_for_all = not items and not seen.has_untold()
        super().__init__(collector, seen, obs, arrays, StepJob(obs.block, arrays.block) if same_for_all else None)

    def job_for(self, envs: range) -> StepJob:
        items = {key: column[envs.start : envs.stop] for key, column in self._action_items.items()}
        takeovers = list(map(self._seen.takeover, self._seen.tell(envs)))
        return StepJob(self._obs, self.arrays.block, None, items, takeovers)


class ResetEnvsOrder(VectorOrder):
    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, wanted: Mapping[int, dict[str, Any]]) -> None:
        """`wanted` has the keywords of each env that is to be reset."""
        self.effect = Effect.RESTARTS if len(wanted) == collector.blueprint.n_envs else Effect.MOVES
        self.wanted = wanted
        self._keywords = {env: pickling.ByValue(keywords, "options").data for env, keywords in wanted.items()}
        self._seeds = {env: keywords["seed"] for env, keywords in wanted.items() if keywords.get("seed") is not None}
        for env, seed in self._seeds.items():
            collector.blueprint.seeds[env] = seed
        super().__init__(collector, seen, obs, None)

    def job_for(self, envs: range) -> ResetJob:
        all_seeded = all(env in self._seeds for env in envs)
        rng_seed = seeds.derive(*(self._seeds[env] for env in envs)) if all_seeded else None
        takeovers = [self._seen.takeover(env) for env in self._seen.tell(envs) if env not in self.wanted]
        return ResetJob(self._obs, [self._keywords.get(env) for env in envs], rng_seed, takeovers)


class SendOrder(Order[StepReply | None, StepReply | None]):
    """A step of one env, while others may be in flight. Its row of `obs` and `arrays` is its alone."""

    alone = False

    def __init__(self, worker: int, job: StepJob, seen: LastSeen, obs: Lease, arrays: Lease) -> None:
        self.arrays = arrays
        self._worker, self._job, self._seen = worker, job, seen
        super().__init__(self.again([worker]), (obs, arrays))

    def again(self, lost: list[int]) -> Jobs[Worker, StepReply | None]:
        assert self._job.env is not None
        untold = self._seen.tell(range(self._job.env, self._job.env + 1))
        return {
            self._worker: self._job._replace(takeovers=list(map(self._seen.takeover, untold))) if untold else self._job
        }

    def result(self) -> StepReply | None:
        return self.replies[self._worker]
