"""`rollout`: exactly `steps` steps of every env, written straight into one lease."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner.engine import loop, pieces
from mprunner.engine.collector import Collector
from mprunner.engine.delivery import Delivery, Share
from mprunner.engine.order import Effect, Order
from mprunner.engine.outbox import Manifest
from mprunner.engine.policies import Policies
from mprunner.engine.runner import Runner
from mprunner.engine.schema import DONE, Kind, is_guessed
from mprunner.engine.trajectory import Trajectory, episode_stats
from mprunner.engine.worker import PolicyAddress, Worker
from mprunner.jobs.reset import renew
from mprunner.policy.hidden import arrange
from mprunner.results import Rollout
from mprunner.shm import Block, Columns, attach

_NOTHING = Manifest({}, 0)
_SHORT = 16  # steps


class RolloutReply(NamedTuple):
    """What one runner has to show, beyond what it wrote into the lease."""

    episodes: bytes  # `Trajectory.episodes`
    tables: dict[str, Manifest]  # any of "steps", "state", and without `next_obs` also "last" and "final"
    state_axes: Any  # `HiddenState.axes`


class RolloutJob(NamedTuple):
    policies: tuple[PolicyAddress, ...]
    steps: int
    next_obs: bool
    block: Block | None  # `[steps, n_envs, ...]`. None for workers that share no memory

    def run(self, worker: Worker) -> list[RolloutReply]:
        return self._run(worker, self._trajectories(worker))

    def prepare(self, worker: Worker) -> Callable[[], list[RolloutReply]]:
        """Making the views costs a short rollout a tenth of its time. A long one would keep its extras alive."""
        if self.steps > _SHORT:
            return functools.partial(self.run, worker)
        return functools.partial(self._run, worker, self._trajectories(worker))

    def _trajectories(self, worker: Worker) -> dict[Runner, Trajectory]:
        kind = Kind.ROLLOUT if self.next_obs else Kind.LEAN_ROLLOUT
        if self.block is None:
            return {runner: runner.private_trajectory(kind, self.steps) for runner in worker.runners}
        shared = {key: column for key, column in attach(self.block).items() if not is_guessed(key)}
        return {
            runner: runner.trajectory(kind, {key: column[:, runner.group.span] for key, column in shared.items()})
            for runner in worker.runners
        }

    def _run(self, worker: Worker, trajectories: dict[Runner, Trajectory]) -> list[RolloutReply]:
        def roll(runners: list[Runner]) -> list[RolloutReply]:
            states = [[leaf.copy() for leaf in runner.local.hidden.leaves] for runner in runners]
            own = [trajectories[runner] for runner in runners]
            loop.advance(runners, own, AutoresetMode.SAME_STEP, worker.pulse)
            return [self._reply(worker, *each) for each in zip(runners, own, states, strict=True)]

        worker.begin_call()
        for runner in worker.runners:
            runner.reset_ended()
        return worker.act(self.policies, worker.runners, roll)

    def _reply(self, worker: Worker, runner: Runner, trajectory: Trajectory, state: list[np.ndarray]) -> RolloutReply:
        group, outbox, tables = runner.group, worker.outbox, {}
        runner.effort.steps = [self.steps] * group.width
        left = trajectory.optional if self.block else trajectory.optional | trajectory.columns
        if not runner.schema.fixed:
            packed = runner.schema.pack(trajectory.obs, trajectory.action, trajectory.next_obs)
            left = left | {key: column for key, column in packed.items() if key not in trajectory.columns}
        shared = attach(self.block) if self.block and (left or state) else None
        if left:
            tables["steps"] = outbox.describe(pieces.whole(left), 2, shared, (slice(None), group.span))
        if state:
            leaves: pieces.Pieces = {("state", at): [leaf] for at, leaf in enumerate(state)}
            tables["state"] = outbox.describe(leaves, 1, shared, group.span)
        if not self.next_obs:
            finals = zip((column[:0] for column in group.obs), *(obs for _, _, obs in trajectory.finals), strict=True)
            tables["final"] = outbox.describe(
                {("obs", at): [np.concatenate(same)] for at, same in enumerate(finals)}, 1
            )
            tables["last"] = outbox.describe({("obs", at): [column.copy()] for at, column in enumerate(group.obs)}, 1)
        return RolloutReply(trajectory.episodes.tobytes(), tables, runner.local.hidden.axes)


class RolloutOrder(Order[list[RolloutReply], Rollout]):
    effect = Effect.MOVES
    may_leave_ended = False
    policies: Policies

    def __init__(self, collector: Collector, policies: Policies, steps: int, next_obs: bool) -> None:
        self._collector = collector
        self._kind = Kind.ROLLOUT if next_obs else Kind.LEAN_ROLLOUT
        self._rows = (steps, collector.blueprint.n_envs)
        self._room = collector.rooms[self._kind]
        # Workers that share no memory cannot use the lease, but taking it refuses a result that could never fit.
        lease = collector.ring.lease(self._room.layout(self._rows))
        shared = collector.pool.host.shares_memory
        self._leased = lease.columns if shared else {}
        self._tables: dict[str, Columns] = {}
        job = RolloutJob(policies.addresses, steps, next_obs, lease.block if shared else None)
        super().__init__(job, lease if shared else None, policies)
        collector.counts.calls += 1

    def deliveries(self) -> Sequence[Delivery]:
        if not any(reply.tables for some in self.replies.values() for reply in some):
            return ()
        delivery, envs = Delivery(), self._rows[1:]
        steps = self._shares("steps", lambda span: (slice(None), span))
        delivery.add("steps", self._rows, steps, self._leased)
        delivery.add("state", envs, self._shares("state", lambda span: span), self._leased)
        if self._kind is Kind.LEAN_ROLLOUT:
            done = self._leased[DONE] if self._leased else np.hstack([s.manifest.columns[DONE].array() for s in steps])
            ranks = np.cumsum(done).reshape(done.shape) - 1  # each ended episode's row in `final_obs`
            delivery.add("last", envs, self._shares("last", lambda span: span))
            finals = self._shares("final", lambda span: ranks[:, span][done[:, span]])
            delivery.add("final", (int(ranks[-1, -1]) + 1,), finals)
        self._tables = delivery.tables
        return [delivery]

    def _shares(self, table: str, place: Callable[[slice], Any]) -> list[Share]:
        """Each runner's share of a table, at `place(its envs)`."""
        blueprint, shares = self._collector.blueprint, []
        for worker, some in self.replies.items():
            for runner, reply in zip(blueprint.shares[worker], some, strict=True):
                span = blueprint.spans[runner]
                shares.append(Share(worker, reply.tables.get(table, _NOTHING), place(slice(span.start, span.stop))))
        return shares

    def result(self) -> Rollout:
        schema, tables, columns = self._collector.schema, self._tables, self._leased
        replies = [reply for some in self.replies.values() for reply in some]
        if tables or self._room.guesses:
            columns = {key: column for key, column in columns.items() if not is_guessed(key)}
            columns |= tables.get("steps", {}) | tables.get("state", {})
            self._room.remember(columns, 2)
        fields = schema.fields(self._kind, columns, self._rows)
        fields["_next_obs"] = fields.pop("next_obs", None)
        if self._kind is Kind.LEAN_ROLLOUT:
            fields["last_obs"] = schema.observations.view(("obs",), tables["last"], ())
            fields["final_obs"] = schema.observations.view(("obs",), tables["final"], ())
        if self.central is not None:
            fields["initial_state"] = self.central.initial_state()
        elif state := tables.get("state"):
            axes = next(reply.state_axes for reply in replies if reply.state_axes is not None)
            fields["initial_state"] = arrange(axes, [state[key] for key in sorted(state)])
        return Rollout(
            **fields,
            **episode_stats([reply.episodes for reply in replies], self._rows[0]),
            version=self.policies.version,
        )


def require_storable(collector: Collector, next_obs: bool) -> None:
    if not next_obs and not (collector.schema.observations.fixed and collector.schema.agents is None):
        raise ValueError("next_obs=False: expected one agent and observations of a fixed size")


def rollout(collector: Collector, policy: Any, steps: int, next_obs: bool) -> Rollout:
    require_storable(collector, next_obs)
    renew(collector)
    return collector.run(RolloutOrder(collector, collector.freezer.freeze(policy), steps, next_obs))
