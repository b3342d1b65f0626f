"""The parent's picture of its runners, and the exchange that every collecting call goes through."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mprunner import seeds as seeding
from mprunner.calls.assembly import Assembly
from mprunner.calls.central import Central
from mprunner.envs import make
from mprunner.envs.group import Rules
from mprunner.envs.spaces import require_alike
from mprunner.hosting import RunnerHost, Setup
from mprunner.pickling import ByValue
from mprunner.policy.calling import is_random
from mprunner.policy.publish import Publisher, Snapshot
from mprunner.shm import Catalog, Ring
from mprunner.stepping.jobs import Report, Token
from mprunner.stepping.schema import Schema
from mprunner.stepping.stepper import CENTRAL, Source
from mprunner.workers.pool import Call, Pool
from mprunner.workers.service import Recipe


@dataclass
class Blueprint:
    """What workers are built from, at the start and after a restart."""

    sources: list[make.Source]  # one for each env
    seeds: list[int]
    width: int
    shares: list[range]  # each worker's runners
    rules: Rules
    native: bool
    place: str
    attributes: dict[tuple[int, str], bytes] = field(default_factory=dict)  # pickled, by env and name

    def envs_of(self, worker: int) -> slice:
        return slice(self.shares[worker].start * self.width, self.shares[worker].stop * self.width)

    def worker_of(self, env: int) -> int:
        return ((env // self.width + 1) * len(self.shares) - 1) // self.shares[-1].stop

    def envs_are_alike(self) -> bool:
        """Whether every env was made the same way, and given the same values by `set_attr`."""
        envs, values = range(len(self.sources)), self.attributes
        names = {name for _, name in values}
        same_values = all(values.get((env, name)) == values.get((0, name)) for name in names for env in envs)
        return same_values and all(source is self.sources[0] for source in self.sources)

    def recipe(self, worker: int, generation: int) -> Recipe:
        envs = self.envs_of(worker)
        seeds = seeding.again(self.seeds[envs], "restart", generation) if generation else self.seeds[envs]
        attributes = [(*key, value) for key, value in self.attributes.items() if envs.start <= key[0] < envs.stop]
        setup = Setup(
            self.shares[worker], self.width, self.sources[envs], seeds, self.rules, self.native, self.place, attributes
        )
        return _Recipe(setup)


@dataclass(frozen=True)
class _Recipe:
    setup: Setup

    def __call__(self, pulse: Any) -> RunnerHost:
        return RunnerHost(self.setup, pulse)


class Policies:
    """Freezes what a call is given as its policy into one source of actions for each runner."""

    def __init__(self, catalog: Catalog, pool: Pool, n_runners: int) -> None:
        self._catalog, self._host, self._count = catalog, pool.host, n_runners
        self._ring, self._versions = Ring(catalog), itertools.count()
        self._publishers: dict[int, Publisher] = {}
        self._broadcast: dict[int, tuple[Snapshot, Any]] = {}

    def publish(self, policy: Any, slot: int = 0) -> Snapshot:
        if isinstance(policy, Snapshot):
            return policy
        if slot not in self._publishers:
            self._publishers[slot] = Publisher(self._ring, self._versions)
        return self._publishers[slot].publish(policy)

    def close(self) -> None:
        self._publishers.clear()
        self._broadcast.clear()
        self._ring.close()

    def freeze(self, policy: Any) -> Frozen:
        if not isinstance(policy, list | tuple):
            source, snapshot = self._source(policy, 0)
            return Frozen([source] * self._count, snapshot.version if snapshot else 0, (source, snapshot))
        if len(policy) != self._count:
            raise ValueError(
                f"policy: expected one policy or a list of {self._count}, one per runner, found {len(policy)}"
            )
        slots = {id(one): slot for slot, one in enumerate(policy)}
        frozen = {key: self._source(policy[slot], slot) for key, slot in slots.items()}
        version = max((snapshot.version for _, snapshot in frozen.values() if snapshot), default=0)
        return Frozen([frozen[id(one)][0] for one in policy], version, frozen)

    def _source(self, policy: Any, slot: int) -> tuple[Source, Snapshot | None]:
        if is_random(policy):
            return None, None
        snapshot = self.publish(policy, slot)
        if self._host.shares_memory:
            self._catalog.add(snapshot._segment)  # it may come from another runner
            return (snapshot._skeleton_id, snapshot._lease.block), snapshot
        if slot not in self._broadcast or self._broadcast[slot][0] is not snapshot:
            self._broadcast[slot] = (snapshot, self._host.broadcast(snapshot._lease.columns))
        return (snapshot._skeleton_id, self._broadcast[slot][1]), snapshot


@dataclass(slots=True)
class Frozen:
    sources: list[Source]
    version: int
    keep: Any  # the snapshots, which must last until every worker has read them


class Team:
    """Used only inside `with session`, so by one thread at a time."""

    def __init__(
        self, blueprint: Blueprint, pool: Pool, catalog: Catalog, max_bytes: int | None, restartable: bool
    ) -> None:
        self.blueprint, self.pool, self.catalog, self.restartable = blueprint, pool, catalog, restartable
        described = [runner for worker in pool.ask_all("describe") for runner in worker]
        observations, actions, self.spec = described[0]
        for index, (other_observations, other_actions, _) in enumerate(described):
            require_alike(observations, other_observations, 0, index * blueprint.width)
            require_alike(actions, other_actions, 0, index * blueprint.width)
        self.schema = Schema(observations, actions)
        self.agents = self.schema.agents
        self.n_runners, self.n_envs = len(described), len(blueprint.sources)
        self.ring, self.policies = Ring(catalog, max_bytes), Policies(catalog, pool, self.n_runners)
        self.central: Central | None = None
        self.done = [False] * self.n_envs
        self.stale = False  # the envs are wherever a failed or abandoned call left them
        self.counts = {"renewals": 0, "episodes": 0, "calls": 0}  # since the last seeded reset
        self.iteration: Generator[Any, None, None] | None = None  # an open `stream` or `episodes`
        self.iteration_dropped = False
        self.probed: list[str | None] = []  # what `control.remembering` found, once it has looked
        self.duration, self._calls, self.released = 0.0, 0, False

    def close_iteration(self) -> None:
        iteration, self.iteration = self.iteration, None
        if iteration is not None:
            try:
                iteration.close()
            finally:
                self.stale = True
        self.cancel_abandoned()

    def cancel_abandoned(self) -> None:
        """A Ctrl-C between starting a job and waiting for it leaves it running, ahead of the next call."""
        if self.stale and self.iteration is None and not self.released:
            self.pool.cancel()

    def prepare(self) -> None:
        """Before a call that goes on from where the envs are: start new episodes if that is unknown."""
        if self.stale or self.iteration is not None:
            self.close_iteration()
            self.reset_all(self.renewed_seeds(), None)

    def renewed_seeds(self) -> list[int]:
        self.counts["renewals"] += 1
        return seeding.again(self.blueprint.seeds, "renewal", self.counts["renewals"])

    def reset_all(self, seeds: list[int] | None, options: Any) -> None:
        shipped, self.stale = None if options is None else ByValue(options, "options"), True
        shares = [self.blueprint.envs_of(worker) for worker in range(len(self.pool))]
        calls = [self.pool.submit(w, "reset", seeds and seeds[envs], shipped) for w, envs in enumerate(shares)]
        self.pool.results(calls)
        if seeds is not None and self.central is not None:
            self.central.reseed(seeds)
        self.done, self.stale = [False] * self.n_envs, False

    def freeze(self, policy: Any) -> Frozen:
        if self.central is None:
            return self.policies.freeze(policy)
        version = self.central.use(policy)
        return Frozen([None if is_random(policy) else CENTRAL] * self.n_runners, version, None)

    def release(self) -> None:
        """Let go of all memory, once the workers are stopped or about to be."""
        self.released = True
        self.close_iteration()
        self.ring.close()
        self.policies.close()
        self.central = None

    def new_call(self) -> int:
        self._calls += 1
        self.counts["calls"] += 1
        return self._calls

    def jobs(self, method: str, frozen: Frozen, *args: Any, keep: Any = None) -> Exchange:
        """Start the same job on every runner."""
        shares, sources = self.blueprint.shares, frozen.sources
        jobs = {worker: (sources[share.start : share.stop], *args) for worker, share in enumerate(shares)}
        return Exchange(self, method, jobs, (frozen.keep, keep), (self.new_call(), 0))


class Exchange:
    """One job for each of some workers, from its start until its columns are in the ring.

    Until it has finished the team is stale, so a failure at any point leaves it marked as such.
    """

    def __init__(self, team: Team, method: str, jobs: dict[int, tuple[Any, ...]], keep: Any, token: Token) -> None:
        self._team, self._method, self._jobs, self._keep, self.token = team, method, jobs, keep, token
        self._began = time.perf_counter()
        team.stale = True
        self.calls = self._guarded(self._submit, list(jobs))

    def _submit(self, workers: Sequence[int]) -> list[Call]:
        submit = self._team.pool.submit
        return [submit(worker, self._method, self.token, *self._jobs[worker], keep=self._keep) for worker in workers]

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except BaseException:
            self._team.done = [False] * self._team.n_envs
            self._team.pool.cancel()
            raise

    def finish(self, plan: Callable[[dict[int, list[Report]]], Sequence[Assembly]]) -> dict[int, list[Report]]:
        """Each worker's reports, once the assemblies that `plan` makes of them are complete."""
        reports: dict[int, list[Report]] = self._guarded(self._finish, plan)
        self._team.duration = time.perf_counter() - self._began
        return reports

    def _finish(self, plan: Callable[[dict[int, list[Report]]], Sequence[Assembly]]) -> dict[int, list[Report]]:
        team, calls = self._team, self.calls
        reports: dict[int, list[Report]] = {worker: [] for worker in self._jobs}
        while calls:
            if team.central is None:
                reports.update(zip([call.worker for call in calls], team.pool.results(calls), strict=True))
            else:
                reports.update(team.central.serve(calls, self.token, self._submit))
            # A worker that was restarted in between does its job again, and that may move the others' rows.
            deliveries = deliver(team, self.token, plan(reports), not team.restartable)
            found = team.pool.results(deliveries) if deliveries else []
            calls = self._submit([call.worker for call, held in zip(deliveries, found, strict=True) if not held])
        return reports


def deliver(team: Team, token: Token, assemblies: Sequence[Assembly], release: bool) -> list[Call]:
    """Lease the assemblies' room and have workers fill it. A call gives False if its worker lost the job."""
    leases = [assembly.lease(team.ring) for assembly in assemblies]
    moves: dict[int, list[Any]] = {}
    for assembly in assemblies:
        for worker, some in assembly.moves.items():
            moves.setdefault(worker, []).extend(some)
    return [team.pool.submit(worker, "deliver", token, some, release, keep=leases) for worker, some in moves.items()]
