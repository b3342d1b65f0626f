"""The parent's half of a vector env's `step` and `reset`. `step` has the workers'."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any

from mprunner import seeds
from mprunner.core.collector import Collector
from mprunner.core.delivery import Delivery, Merger, Share
from mprunner.core.request import Effect, Request
from mprunner.core.schema import DONE, REWARD, TERMINATED, TRUNCATED
from mprunner.core.worker import Worker
from mprunner.jobs.step import ResetJob, StepAnswer, StepJob, StepReply
from mprunner.jobs.takeover import LastSeen
from mprunner.serialize import pickling
from mprunner.shm import Columns, Lease
from mprunner.workers.service import Job
from mprunner.workers.transport import Jobs, Pace


class VectorRequest(Request[StepAnswer, list[StepAnswer]]):
    """A step or a reset of all envs. It leaves the columns of their observations in `columns`."""

    may_leave_ended = False

    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, keep: object, job: StepJob | None) -> None:
        """`job` is for all workers. With None, each gets its `job_for`."""
        self.columns = obs.columns
        self.may_deliver = not collector.schema.observations.fixed
        self._collector = collector
        self._seen = seen
        self._obs = obs.block
        self._items: Columns = {}
        super().__init__(job or self.again(list(range(len(collector.pool)))), (obs, keep))

    @abc.abstractmethod
    def job_for(self, envs: range) -> Job[Worker, StepAnswer]:
        """Return the job for the worker that has `envs`."""

    def again(self, lost: list[int]) -> Jobs[Worker, StepAnswer]:
        return {worker: self.job_for(self._collector.config.envs_of_worker[worker]) for worker in lost}

    def deliveries(self) -> Sequence[Delivery]:
        config, delivery, shares = self._collector.config, Merger(), []
        for worker, reply in self.replies.items():
            assert isinstance(reply, StepReply) and reply.items is not None
            envs = config.envs_of_worker[worker]
            shares.append(Share(worker, reply.items, slice(envs.start, envs.stop)))
        delivery.add("obs", (config.n_envs,), shares)
        self._items = delivery.tables["obs"]
        return [delivery]

    def result(self) -> list[StepAnswer]:
        if self._items:
            self.columns = self.columns | self._items
        return list(self.replies.values())


class StepRequest(VectorRequest):
    """A step of all envs."""

    effect = Effect.MOVES
    pace = Pace.STEADY

    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, arrays: Lease, items: Columns) -> None:
        """`items` are the variable-size columns of the actions."""
        self.arrays, self._action_items = arrays, items
        columns = arrays.columns
        self.reward = columns[REWARD]
        self.done = columns[DONE]
        self.terminated, self.truncated = columns[TERMINATED], columns[TRUNCATED]
        self.can_repeat = not items and not seen.has_untold()  # whether all it needs lies in the two leases
        super().__init__(collector, seen, obs, arrays, StepJob(obs.block, arrays.block) if self.can_repeat else None)

    def job_for(self, envs: range) -> StepJob:
        items = {key: column[envs.start : envs.stop] for key, column in self._action_items.items()}
        takeovers = list(map(self._seen.takeover, self._seen.tell(envs)))
        return StepJob(self._obs, self.arrays.block, None, items, takeovers)


class ResetEnvsRequest(VectorRequest):
    """A reset of some or all envs."""

    def __init__(self, collector: Collector, seen: LastSeen, obs: Lease, wanted: Mapping[int, dict[str, Any]]) -> None:
        """`wanted` has the keywords of each env that is to be reset."""
        self.effect = Effect.RESTARTS if len(wanted) == collector.config.n_envs else Effect.MOVES
        self.wanted = wanted
        self._keywords = {env: pickling.ByValue(keywords, "options").data for env, keywords in wanted.items()}
        self._seeds = {env: keywords["seed"] for env, keywords in wanted.items() if keywords.get("seed") is not None}
        for env, seed in self._seeds.items():
            collector.config.seeds[env] = seed
        super().__init__(collector, seen, obs, None, None)

    def job_for(self, envs: range) -> ResetJob:
        all_seeded = all(env in self._seeds for env in envs)
        rng_seed = seeds.derive(*(self._seeds[env] for env in envs)) if all_seeded else None
        takeovers = [self._seen.takeover(env) for env in self._seen.tell(envs) if env not in self.wanted]
        return ResetJob(self._obs, [self._keywords.get(env) for env in envs], rng_seed, takeovers)


class SendRequest(Request[StepAnswer, StepAnswer]):
    """A step of one env, while others may be in flight. Its row of `obs` and `arrays` is its alone."""

    pace = Pace.OVERLAPPING
    may_deliver = False

    def __init__(self, worker: int, job: StepJob, seen: LastSeen, obs: Lease, arrays: Lease) -> None:
        self.arrays = arrays
        self._worker = worker
        self._job = job
        self._seen = seen
        super().__init__(self.again([worker]), (obs, arrays))

    def again(self, lost: list[int]) -> Jobs[Worker, StepAnswer]:
        assert self._job.env is not None
        untold = self._seen.tell(range(self._job.env, self._job.env + 1))
        return {
            self._worker: self._job._replace(takeovers=list(map(self._seen.takeover, untold))) if untold else self._job
        }

    def result(self) -> StepAnswer:
        return self.replies[self._worker]
