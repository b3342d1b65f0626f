"""Whole episodes, in index order, from whichever workers are free.

Episodes run in fixed *blocks* of `envs_per_runner`. A block starts from its own seeds, random
streams and a fresh copy of the policy, so it gives the same bits wherever and however often it
runs. A *job* is some consecutive blocks, as many as keep the messages cheap.
"""

from __future__ import annotations

import collections
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mprunner import arguments
from mprunner import seeds as seeding
from mprunner.calls.assembly import Assembly, Part
from mprunner.calls.team import Exchange, Frozen, Team, deliver
from mprunner.pickling import ByValue
from mprunner.results import Episode
from mprunner.stepping.jobs import Report
from mprunner.stepping.schema import Kind
from mprunner.workers.pool import Call

_JOB_SECONDS = 0.01
_JOB_EPISODES = 64
_QUEUED_PER_WORKER = 2
_WINDOW_PER_WORKER = 16  # jobs, from the oldest that has not been handed out
_BYTES_AHEAD = 1 << 28  # of finished episodes that wait for an earlier one


@dataclass(frozen=True)
class Plan:
    """Episodes `start` to `stop - 1`, and where each one's seed and options come from."""

    start: int
    stop: int
    root: int
    seeds: list[int] | None
    options: Any

    @classmethod
    def checked(cls, n: int, seed: Any, options: Any, default_root: int, start: int = 0) -> Plan:
        n = arguments.integer("n", n)
        listed = seeding.listed(seed, n, "seed")
        root = default_root if seed is None else seeding.derive(listed[0]) if listed else seeding.root_of(seed, "seed")
        if not (options is None or isinstance(options, Mapping)):
            if not isinstance(options, list | tuple) or len(options) != n:
                raise ValueError(f"options: expected a dict or a list of {n}, one per episode, found {options!r:.80}")
            options = list(options)
        return cls(start, n, root, listed, options)

    def seed(self, k: int) -> int:
        return self.seeds[k] if self.seeds and k < self.stop else seeding.nth(self.root, k)

    def options_of(self, k: int) -> Any:
        return self.options[min(k, self.stop - 1)] if isinstance(self.options, list) else self.options


class Score(NamedTuple):
    """All that is kept of an episode that is not stored."""

    seed: int
    total_reward: float
    length: int


@dataclass
class _Job:
    worker: int
    blocks: range
    args: tuple[Any, ...]
    call: Call | None = None  # the run, and then the delivery
    reports: list[Report] | None = None
    assemblies: list[Assembly] = field(default_factory=list)
    nbytes: int = 0
    placed: bool = False


class Episodes:
    """One call of `episodes` or `evaluate`. Without `store`, it yields `Score`s."""

    def __init__(self, team: Team, frozen: Frozen, plan: Plan, store: bool) -> None:
        self._team, self._frozen, self._plan, self._store = team, frozen, plan, store
        self._width, self._call = team.blueprint.width, team.new_call()
        self._next, self._end = plan.start // self._width, -(-plan.stop // self._width)
        # Where runners differ, block b belongs to runner b % n_runners.
        self._pinned = not (team.blueprint.envs_are_alike() and all(one is frozen.sources[0] for one in frozen.sources))
        self._blocks_per_job = 1
        self._row_bytes = team.schema.row_bytes(Kind.EPISODE)

    def run(self) -> Generator[Any, None, None]:
        team = self._team
        team.stale, team.done = True, [False] * team.n_envs
        try:
            yield from self._in_waves() if team.central is not None else self._as_they_come()
        except BaseException:
            if not team.released:
                team.pool.cancel()
            raise

    def _block(self, block: int, runner: int) -> tuple[Any, ...]:
        plan, episodes = self._plan, range(block * self._width, (block + 1) * self._width)
        options: Any = [plan.options_of(k) for k in episodes]
        options = options if plan.options is None else ByValue(options, "options")
        wanted = min(self._width, plan.stop - episodes.start)
        return runner, self._frozen.sources[runner], (block, [plan.seed(k) for k in episodes], options, wanted)

    def _job(self, worker: int, blocks: range, pinned: bool) -> _Job:
        first = self._team.blueprint.shares[worker].start
        described = [self._block(block, block % self._team.n_runners if pinned else first) for block in blocks]
        return _Job(worker, blocks, (described, self._team.ring.max_bytes if self._store else None))

    def _as_they_come(self) -> Iterator[Any]:
        pool = self._team.pool
        jobs: collections.deque[_Job] = collections.deque()
        while True:
            self._dispatch(jobs)
            if not jobs:
                return
            if not jobs[0].placed:
                pool.ready([job.call for job in jobs if job.call is not None])
                self._advance(jobs)
                continue
            for episode in self._results(jobs.popleft()):
                pool.ready([job.call for job in jobs if job.call is not None], timeout=0)
                self._advance(jobs)
                self._dispatch(jobs)
                yield episode
                del episode

    def _dispatch(self, jobs: collections.deque[_Job]) -> None:
        team = self._team
        queued = [0] * len(team.pool)
        for job in jobs:
            queued[job.worker] += job.reports is None
        while self._next < self._end and len(jobs) < _WINDOW_PER_WORKER * len(queued):
            if self._pinned:
                worker, count = team.blueprint.worker_of(self._next % team.n_runners * self._width), 1
            else:
                worker = queued.index(min(queued))
                count = max(1, min(self._blocks_per_job, (self._end - self._next) // (2 * len(queued))))
            depth = len(team.blueprint.shares[worker]) + 1 if self._pinned else _QUEUED_PER_WORKER
            if queued[worker] >= depth:
                return
            jobs.append(self._job(worker, range(self._next, self._next + count), self._pinned))
            self._submit(jobs[-1])
            self._next += count
            queued[worker] += 1

    def _submit(self, job: _Job) -> None:
        job.reports = None
        token = (self._call, job.blocks.start)
        job.call = self._team.pool.submit(job.worker, "episodes", token, *job.args, keep=self._frozen.keep)

    def _advance(self, jobs: collections.deque[_Job]) -> None:
        """Take in the replies, and give finished jobs their room."""
        room = min(_BYTES_AHEAD, self._team.ring.max_bytes // 4)
        for job in jobs:
            if job.call is not None and job.call.done and job.call.error is None:
                call, job.call = job.call, None
                if job.reports is None:
                    self._take_reports(job, call.value)
                elif call.value:
                    job.placed = True
                else:  # its worker was restarted in between
                    self._submit(job)
            room -= job.nbytes
            if job.call is None and not job.placed and (room >= 0 or job is jobs[0]):
                calls = deliver(self._team, (self._call, job.blocks.start), self._assemble(job), release=True)
                job.call, job.placed = calls[0] if calls else None, not calls

    def _take_reports(self, job: _Job, reports: list[Report]) -> None:
        job.reports = reports
        if self._store:
            job.nbytes = self._row_bytes * sum(steps for _, _, (_, totals) in reports for steps, _, _ in totals)
        seconds = sum(facts[0] for _, _, facts in reports) / len(reports)
        fitting = min(_JOB_SECONDS / seconds, _JOB_EPISODES / self._width, 2 * self._blocks_per_job)
        self._blocks_per_job = max(
            1, int(min(fitting, self._team.ring.max_bytes / 64 / (job.nbytes / len(reports) + 1)))
        )

    def _assemble(self, job: _Job) -> list[Assembly]:
        """One lease for each episode, so that keeping one keeps no other."""
        job.assemblies = []
        for position, (manifests, _, (_, totals)) in enumerate(job.reports or () if self._store else ()):
            for at, (steps, _, _) in enumerate(totals):
                job.assemblies.append(Assembly())
                for name, rows in (("obs", steps + 1), ("steps", steps)):
                    part = Part(job.worker, (position, (at, name)), manifests[at, name], slice(None))
                    job.assemblies[-1].add(name, (rows,), [part])
        return job.assemblies

    def _results(self, job: _Job) -> Iterator[Any]:
        assert job.reports is not None
        totals = [total for _, _, (_, some) in job.reports for total in some]
        job.assemblies.reverse()
        for k, (steps, total, length) in enumerate(totals, job.blocks.start * self._width):
            result = (
                self._episode(job.assemblies.pop(), k, steps, total)
                if self._store
                else Score(self._plan.seed(k), total, length)
            )
            if k >= self._plan.start:
                yield result

    def _episode(self, assembly: Assembly, k: int, steps: int, total: float) -> Episode:
        fields = self._team.schema.fields(Kind.EPISODE, assembly.tables["obs"] | assembly.tables["steps"], (steps,))
        return Episode(**fields, seed=self._plan.seed(k), options=self._plan.options_of(k), total_reward=total)

    def _in_waves(self) -> Iterator[Any]:
        """Central inference gives every runner one block, and waits for all of them."""
        pool, n_runners = self._team.pool, self._team.n_runners
        for first in range(self._next - self._next % n_runners, self._end, n_runners):
            restarts = -1
            while restarts != pool.restarts:  # runners share the policy's noise, so after a restart all go again
                restarts, jobs = pool.restarts, self._wave(first)
            for job in jobs:
                yield from self._results(job)

    def _wave(self, first: int) -> list[_Job]:
        team = self._team
        assert team.central is not None
        shares = [range(first + share.start, min(first + share.stop, self._end)) for share in team.blueprint.shares]
        jobs = {worker: self._job(worker, blocks, True) for worker, blocks in enumerate(shares) if blocks}
        episodes = range(first * self._width, min(first + team.n_runners, self._end) * self._width)
        team.central.reseed([self._plan.seed(k) for k in episodes], first)

        def plan(reports: dict[int, list[Report]]) -> list[Assembly]:
            for worker, some in reports.items():
                jobs[worker].reports = some
            return [assembly for job in jobs.values() for assembly in self._assemble(job)]

        args = {worker: job.args for worker, job in jobs.items()}
        Exchange(team, "episodes", args, None, (team.new_call(), first)).finish(plan)
        return list(jobs.values())
