"""A vector env's `step` and `reset`, in which the caller takes the place of the actor.

Observations go into a lease of their own. Actions, rewards and flags pass through arrays that every
step reuses, so a caller who keeps rewards or infos holds no shared memory. A reply has only what
those arrays have no room for.
"""

from __future__ import annotations

import abc
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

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
from mprunner.jobs.step_infos import KeptInfo
from mprunner.jobs.takeover import LastSeen, Takeover
from mprunner.shm import Block, Columns, Lease, attach
from mprunner.shm.layout import derived
from mprunner.workers.messenger import Jobs
from mprunner.workers.service import Job, encode_result

OBS, ACTION = ("obs",), ("action",)


Final: TypeAlias = tuple[int, bytes | list[bytes], KeptInfo]
"""An env that was reset in the same step, its last observation, and its last info.

The observation is an array's bytes if it is just like its space, and otherwise a list that holds its pickle.
"""


class StepReply(NamedTuple):
    infos: list[KeptInfo]
    finals: list[Final]
    items: Manifest | None  # the variable-size part of the observations


class StepRecorder:
    """The `Recorder` for the envs `span`, by their places in a group. It has their rows of the step's arrays."""

    wants_infos = True
    wants_episodes = False

    def __init__(self, group: SerialGroup, span: range, arrays: Columns) -> None:
        self._codec, self._offset, self._first, self._count = group.observations, group.offset, span.start, len(span)
        rows = slice(group.offset + span.start, group.offset + span.stop)
        self.reward, self._terminated, self._truncated = (arrays[key][rows] for key in (REWARD, TERMINATED, TRUNCATED))
        # None stands for a leaf of variable size.
        found = [arrays.get((*ACTION, at)) for at in range(len(group.actions.leaves))]
        self.action = [None if column is None else column[rows] for column in found]

    def begin(self) -> None:
        self._terminated.fill(False)
        self._truncated.fill(False)
        self.rewards: list[float] = []
        self.infos: list[KeptInfo] = [None] * self._count
        self.finals: list[Final] = []

    def add_info(self, at: int, info: Any) -> None:
        self.infos[at - self._first] = step_infos.keep(info) if info else None

    add_reset = add_info

    def add_end(self, at: int, terminated: bool, truncated: bool) -> None:
        self._terminated[at - self._first] = terminated
        self._truncated[at - self._first] = truncated

    def add_final(self, at: int, obs: Any, columns: list[np.ndarray]) -> None:
        plain = self._codec.plain
        is_like = plain is not None and type(obs) is np.ndarray and (obs.dtype, obs.shape) == (plain.dtype, plain.shape)
        kept = obs.tobytes() if is_like else [encode_result(obs)]
        self.finals.append((self._offset + at, kept, self.infos[at - self._first]))

    def add_episode(self, at: int, total: float, length: int) -> None:
        """A vector env leaves episode statistics to wrappers."""


class StepJob(NamedTuple):
    obs: Block
    arrays: Block  # into which the parent has written the actions
    env: int | None = None  # None for all of the worker's
    items: Columns | None = None  # the variable-size part of those envs' actions
    takeovers: Sequence[Takeover] = ()

    def run(self, worker: Worker) -> StepReply | None:
        group = _group_of(worker, self.takeovers)
        assert worker.vector_mode is not None
        if self.env is None:
            span = range(group.width)
            recorder = derived(self.arrays, group.offset, lambda arrays: StepRecorder(group, span, arrays))
        else:
            span = range(self.env - group.offset, self.env - group.offset + 1)
            recorder = StepRecorder(group, span, attach(self.arrays))
            worker.outbox.allowance = sys.maxsize  # nothing delivers the steps of single envs
        recorder.begin()
        group.step_some(
            span.start, self._actions(group.actions, recorder, len(span)), group.obs, recorder, worker.vector_mode
        )
        recorder.reward[:] = recorder.rewards
        return _reply(worker, group, span, self.obs, recorder.infos, recorder.finals)

    def _actions(self, codec: Codec, recorder: StepRecorder, count: int) -> Iterable[Any]:
        """Each env's action, which it may keep or change. Scalars are numpy's, as in Gymnasium's vector envs."""
        leaves: list[Any] = []
        for at, column in enumerate(recorder.action):
            if column is None:
                assert self.items is not None
                leaves.append(codec.leaves[at].rows(self.items[*ACTION, at]))
            else:
                leaves.append(column.flat if column.ndim == 1 else codec.leaves[at].rows(column))
        return (
            leaves[0] if codec.plain is not None else [codec.join([leaf[at] for leaf in leaves]) for at in range(count)]
        )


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
    if items is None and not finals and not any(infos):
        return None
    return StepReply(infos, finals, items)


class VectorOrder(Order[StepReply | None, list[StepReply | None]]):
    """A step or a reset of all envs. It leaves the columns of their observations in `columns`."""

    may_leave_ended = False

    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, keep: object, jobs: Any = None) -> None:
        self.columns = obs.columns
        self._collector, self._seen, self._obs = collector, seen, obs.block
        self._items: Columns = {}
        self.may_deliver = not collector.schema.observations.fixed
        super().__init__(jobs or self.again(list(range(len(collector.pool)))), (obs, keep))

    @abc.abstractmethod
    def job_for(self, envs: range) -> Job[Worker, StepReply | None]:
        """For the worker that has `envs`."""

    def again(self, lost: list[int]) -> Jobs[Worker, StepReply | None]:
        return {worker: self.job_for(self._collector.blueprint.envs_of_worker[worker]) for worker in lost}

    def deliveries(self) -> Sequence[Delivery]:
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
    may_deliver = False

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
