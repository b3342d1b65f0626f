"""`collect`: some steps of every env, or fewer where an episode ends. It never resets."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mprunner.core import loop, pieces
from mprunner.core.collector import Collector
from mprunner.core.delivery import Delivery, Share
from mprunner.core.outbox import Manifest
from mprunner.core.request import Effect, Report, Request
from mprunner.core.runner import Runner
from mprunner.core.schema import Kind, is_guessed
from mprunner.core.snapshots import Policies
from mprunner.core.trajectory import Trajectory
from mprunner.core.worker import PolicyAddress, Worker
from mprunner.errors import EpisodeEnded
from mprunner.jobs.reset import renew
from mprunner.results import History, rows_of
from mprunner.shm import Columns, ShmHandle, attach

_LARGEST_GUESS = 1 << 26  # bytes that are leased on the chance that no episode ends early


class EnvHistory(NamedTuple):
    steps: int
    manifest: Manifest


class Renderer:
    """Renders every env after each step, and then waits until the next frame is due."""

    def __init__(self, fps: float) -> None:
        self._period, self._due = 1 / fps, time.monotonic()

    def __call__(self, runners: Sequence[Runner]) -> None:
        for runner in runners:
            runner.activate()
            for at, env in enumerate(runner.group.envs):
                runner.group.on_env(at, env.render)
        self._due = max(self._due + self._period, time.monotonic())
        time.sleep(max(0.0, self._due - time.monotonic()))


class CollectJob(NamedTuple):
    policies: tuple[PolicyAddress, ...]
    steps: int | None
    block: ShmHandle | None  # `[n_envs, steps, ...]`, which is right if no episode ends early
    max_bytes: int | None  # None to store nothing
    fps: float | None  # None to render nothing

    def run(self, worker: Worker) -> Report[list[EnvHistory]]:
        worker.begin_call()
        by_runner = worker.act(self.policies, worker.runners, functools.partial(self._collect, worker))
        return Report(worker.ended(), [history for some in by_runner for history in some])

    def _collect(self, worker: Worker, runners: list[Runner]) -> list[list[EnvHistory]]:
        playouts = [loop.Playout(runner, runner.group.width, self._room(runner)) for runner in runners]
        render = None if self.fps is None else Renderer(self.fps)
        loop.play_out(playouts, Kind.HISTORY, self.steps, self.max_bytes, worker.heartbeat, render)
        return [self._histories(worker, playout) if playout.chunks else [] for playout in playouts]

    def _room(self, runner: Runner) -> Trajectory | None:
        if self.block is None:
            return None
        own = {key: column[runner.group.span] for key, column in attach(self.block).items() if not is_guessed(key)}
        return runner.trajectory(Kind.HISTORY, {key: column.swapaxes(0, 1) for key, column in own.items()})

    def _histories(self, worker: Worker, playout: loop.Playout) -> list[EnvHistory]:
        runner, histories = playout.runner, []
        shared = None if self.block is None else attach(self.block)
        for at, steps in enumerate(runner.timings.steps):
            rows = pieces.of_env(runner.schema, playout.chunks, at, steps)
            histories.append(EnvHistory(steps, worker.outbox.describe(rows, 1, shared, runner.group.offset + at)))
        return histories


class CollectRequest(Request[Report[list[EnvHistory]], list[History | None]]):
    effect = Effect.MOVES

    def __init__(
        self, collector: Collector, policies: Policies, steps: int | None, fps: float | None, store: bool
    ) -> None:
        self._collector, self._store = collector, store
        self._room, ring, n_envs = collector.rooms[Kind.HISTORY], collector.ring, collector.config.n_envs
        lease, largest = None, min(_LARGEST_GUESS, ring.max_bytes // 8)
        if store and steps is not None and collector.pool.host.shares_memory:  # noqa: SIM102
            if steps * n_envs * collector.schema.row_bytes(Kind.HISTORY) <= largest:
                lease = ring.lease(self._room.layout((n_envs, steps)))
        self._leased = {} if lease is None else lease.columns
        self._columns: Columns = {}
        self._shares: list[Share] = []
        job = CollectJob(policies.addresses, steps, lease and lease.block, ring.max_bytes if store else None, fps)
        super().__init__(job, lease, policies)
        collector.counts.calls += 1

    def deliveries(self) -> Sequence[Delivery]:
        """The envs' rows lie one after another, so that merging their histories copies nothing."""
        if not self._store:
            return ()
        self._shares, total = [], 0
        for worker, report in self.replies.items():
            for steps, manifest in report.value:
                self._shares.append(Share(worker, manifest, slice(total, total + steps)))
                total += steps
        guess = {key: c.reshape(c.shape[0] * c.shape[1], *c.shape[2:]) for key, c in self._leased.items()}
        delivery = Delivery()
        delivery.add("steps", (total,), self._shares, guess)
        self._columns = delivery.tables["steps"]
        return [delivery]

    def result(self) -> list[History | None]:
        if not self._store:
            return [None] * self._collector.config.n_envs
        self._room.remember(self._columns, 1)
        merged = self._collector.schema.history(self._columns)
        return [rows_of(merged, share.place.start, share.place.stop) for share in self._shares]


def collect(
    collector: Collector, policy: Any, steps: int | None, fps: float | None, store: bool
) -> list[History | None]:
    if collector.config.native:
        raise TypeError("collect: a native env resets itself and cannot stop at an episode's end; use rollout")
    renew(collector)
    if ended := collector.ended():
        raise EpisodeEnded(f"the episode has ended in envs {ended}; call reset(i) on each env i that is_done()")
    return collector.run(CollectRequest(collector, collector.snapshot_store.freeze(policy), steps, fps, store))
