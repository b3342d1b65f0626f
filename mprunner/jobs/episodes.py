"""`episodes`: hands out blocks of episodes in order, while the workers play the next ones."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from mprunner import arguments, seeds
from mprunner.core.collector import Collector
from mprunner.core.request import Effect, Stage
from mprunner.core.snapshots import Policies
from mprunner.core.worker import Worker
from mprunner.envs import wrappers
from mprunner.jobs.blocks import JOB_SECONDS, EpisodeSeries, EpisodesReply, EpisodesRequest, Score
from mprunner.jobs.iteration import Iteration
from mprunner.jobs.pipeline import JOBS_QUEUED, Pipeline
from mprunner.jobs.plan import Order, Plan, require_interchangeable, why_not_repeatable
from mprunner.jobs.scorecard import Wanted
from mprunner.jobs.starts import FirstSeen
from mprunner.jobs.unordered import Unordered
from mprunner.results import Episode
from mprunner.workers.transport import Jobs

BLOCKS_AHEAD = 24
"""How far each runner may get beyond the block that the caller is at. A change to the envs lands there."""

_JOB_EPISODES = 64


class _Queued(Pipeline):
    """Gives each block to its own runner, and hands out their episodes in order."""

    def __init__(self, series: EpisodeSeries) -> None:
        super().__init__(series)
        self.blocks = series.numbers()
        self._horizon = self.blocks.start  # blocks before this one may be started
        self._unsent = [collections.deque[int]() for _ in self.is_first_job]  # each worker's that have not been
        self._failures: dict[int, BaseException] = {}  # by block
        self._blocks_per_job = 1

    def results(self) -> Iterator[Episode | Score]:
        for block in self.blocks:
            self._extend_horizon(block + BLOCKS_AHEAD * self.collector.config.n_runners)
            self.look(block)
            while block not in self.finished:
                if block in self._failures:
                    raise self._failures.pop(block)
                self.work(block, wait=True)
            yield from self.hand_out(block)

    def finish_work_ahead(self) -> None:
        while any(self._unsent) or self.running():
            self.work(None, wait=True)

    def _extend_horizon(self, stop: int) -> None:
        config, stop = self.collector.config, min(stop, self.blocks.stop)
        for block in range(self._horizon, stop):
            envs = config.spans[block % self.series.blocks_each % config.n_runners]
            self._unsent[config.worker_of(envs.start)].append(block)
        self._horizon = stop

    def send(self, awaited: int | None) -> None:
        """Fill the workers' queues. Unless there is a hurry, a busy worker's next job waits until it is full."""
        hurry = awaited is None or self._horizon == self.blocks.stop
        queued = self.running()
        for worker, unsent in enumerate(self._unsent):
            while unsent and queued[worker] < JOBS_QUEUED:
                if queued[worker] and len(unsent) < self._blocks_per_job and not hurry:
                    break
                numbers = [unsent.popleft() for _ in range(min(len(unsent), self._blocks_per_job))]
                self.start(worker, self.series.job(numbers, self.is_first_job[worker]))
                queued[worker] += 1

    def advance(self, request: EpisodesRequest) -> None:
        """Take a request to its next stage. An error waits for its block, so that earlier episodes are handed out."""
        worker, call = self.requests[request], request.sent.calls[0]
        if request.stage is not Stage.REPORTED and call.error is not None:
            self._failures[request.jobs[worker].blocks[0].number], call.error = call.error, None
            del self.requests[request]
            return
        super().advance(request)
        if request.stage is Stage.REPORTED:
            self._adjust_job_size(request, request.replies[worker])

    def take(self, request: EpisodesRequest, worker: int) -> None:
        self.finished |= request.result()
        reply = request.replies[worker]
        if reply.failure is not None:
            failed = request.jobs[worker].blocks[len(reply.blocks)]
            self._failures[failed.number] = reply.failure.rebuild(self.collector.pool.names[worker])

    def _adjust_job_size(self, request: EpisodesRequest, reply: EpisodesReply) -> None:
        count, config = len(reply.blocks), self.collector.config
        limits = (
            8 * self._blocks_per_job,
            JOB_SECONDS * count / reply.seconds,
            _JOB_EPISODES / config.widths[0],
            BLOCKS_AHEAD * len(config.shares[0]) / (JOBS_QUEUED + 1),
            self.collector.ring.max_bytes / 64 / (sum(self.sizes(request).values()) / count + 1),
        )
        self._blocks_per_job = max(1, int(min(limits)))


class _Wave(EpisodesRequest):
    """One block for each runner, all answered by the parent's policy."""

    effect = Effect.INVALIDATES_EPISODES
    may_be_declined = True  # by a worker with an env that has been made anew

    def __init__(self, series: EpisodeSeries, blocks: range) -> None:
        shares = enumerate(series.collector.config.shares)
        numbers = {worker: blocks[share.start : share.stop] for worker, share in shares}
        super().__init__(series, {worker: series.job(some, True) for worker, some in numbers.items() if some})
        self._blocks = blocks
        self._reseed()
        series.collector.counts.calls += 1

    def _reseed(self) -> None:
        collector, episodes_of = self.series.collector, self.series.collector.config.episodes_of
        assert collector.central is not None
        episodes = range(episodes_of(self._blocks.start).start, episodes_of(self._blocks.stop).start)
        plan = self.series.plan
        collector.central.reseed(plan.noise(episodes) or list(map(plan.seed, episodes)), self._blocks.start)
        collector.central.begin_call()

    def again(self, lost: list[int]) -> Jobs[Worker, EpisodesReply]:
        """Start all runners over, since they share the policy's noise."""
        self._reseed()
        return self.jobs


class _InWaves(Iteration[Episode | Score]):
    """Plays blocks under central inference, where nothing runs while the caller has control."""

    def __init__(self, series: EpisodeSeries) -> None:
        super().__init__(series.collector)
        self.series, self.blocks = series, series.numbers()

    def results(self) -> Iterator[Episode | Score]:
        collector, n_runners = self.collector, self.collector.config.n_runners
        assert collector.central is not None
        collector.central.server.blank_observations()
        for first in range(self.blocks.start - self.blocks.start % n_runners, self.blocks.stop, n_runners):
            request = _Wave(self.series, range(first, min(first + n_runners, self.blocks.stop)))
            episodes = collections.deque(episode for block in collector.run(request).values() for episode in block)
            while episodes:
                yield episodes.popleft()

    def finish_work_ahead(self) -> None:
        pass


def episodes(collector: Collector, policy: Any, plan: Plan) -> Iteration[Any]:
    collector.end_iteration()
    frozen = [collector.snapshot_store.freeze(policy, keeps=False)]
    return play(collector, frozen, plan, [Wanted(starts=plan.repeats > 1)], store=True)


def play(
    collector: Collector, policies: list[Policies], plan: Plan, wanted: list[Wanted], store: bool
) -> Iteration[Any]:
    """Return an iteration of `Episode`s, or without `store` of `Score`s. Central inference takes one policy."""
    blocks_each = collector.config.block_of(plan.stop - 1) + 1
    series = EpisodeSeries(collector, policies, plan, store, wanted, FirstSeen(plan.repeats), blocks_each)
    collector.give_up_episodes()
    collector.counts.calls += len(policies)
    if plan.order is not Order.FIXED:
        return Unordered(series)
    return _Queued(series) if collector.central is None else _InWaves(series)


class FindRemembering(NamedTuple):
    """The job that looks for a wrapper which remembers earlier episodes. It goes by types, and touches nothing."""

    def run(self, worker: Worker) -> str | None:
        found = (wrappers.remembering(env) for runner in worker.runners for env in runner.group.envs)
        return next(filter(None, found), None)


def plan_for(
    collector: Collector,
    call: str,
    n: int,
    seed: seeds.Seed,
    options: Any,
    ordered: bool = True,
    repeats: int = 1,
    policy_seed: Any = None,
) -> Plan:
    """Check the arguments of `call`. Without a seed, each call gets other episodes, and `evaluate` its own."""
    family = "evaluate" if call == "evaluate" else "episodes"
    default_root = seeds.derive(collector.config.seeds[0], family, collector.counts.episodes)
    plan = Plan.checked(n, seed, options, default_root, repeats, policy_seed)
    if plan.repeats > 1 and call != "evaluate" and (reason := why_not_repeatable(collector.config)):
        raise ValueError(f"repeats: {reason}")
    if collector.config.native and (plan.seeds or isinstance(plan.options, list)):
        name = "seed" if plan.seeds else "options"
        raise ValueError(f"{name}: a native env resets all its envs together, so {call} takes one for all, not a list")
    if not ordered:
        require_interchangeable(collector.config, collector.central is not None)
        plan = dataclasses.replace(plan, order=Order.ANY if call == "episodes" else Order.SORTED)
    collector.counts.episodes += seed is None
    return plan


def warn_if_known_to_remember(collector: Collector, call: str) -> bool:
    """Warn of a wrapper that remembers earlier episodes, and tell whether there is one."""
    collector.end_iteration()
    layer = next(filter(None, collector.ask(FindRemembering()).values()), None)
    if layer is not None:
        warn_of_remembering(call, layer)
    return layer is not None


def warn_of_remembering(call: str, layer: str) -> None:
    arguments.warn(
        f"{call}: {layer} remembers earlier episodes through a seeded reset, so an episode depends on those that "
        "its env ran before and cannot be replayed from its seed. Leave it out, or freeze a normaliser's "
        'statistics with runner.set_attr("update_running_mean", False, wrapper=TheWrapper).'
    )
