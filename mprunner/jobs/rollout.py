"""`rollout`: exactly `steps` steps of every env, written straight into one lease."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner.core import loop, pieces
from mprunner.core.collector import Collector
from mprunner.core.delivery import Delivery, Share
from mprunner.core.outbox import Manifest
from mprunner.core.plain_loop import PlainLoop, suits
from mprunner.core.request import Effect, Request
from mprunner.core.runner import Runner, SnapshotAddress
from mprunner.core.schema import DONE, FIRST, REWARD, STATES, TERMINATED, TRUNCATED, VALID, Kind, is_guessed
from mprunner.core.snapshots import Policies
from mprunner.core.trajectory import Trajectory, episode_stats
from mprunner.core.worker import PolicyAddress, Worker
from mprunner.jobs.reset import renew
from mprunner.policy.state_form import Nesting, States
from mprunner.results import Rollout
from mprunner.shm import Columns, ShmHandle, attach

_NOTHING = Manifest({}, 0)
_bare_columns = operator.itemgetter(
    ("obs", 0), ("action", 0), REWARD, ("next_obs", 0), TERMINATED, TRUNCATED, DONE, FIRST, VALID
)


class RolloutReply(NamedTuple):
    """What one runner has to show, beyond what it wrote into the lease."""

    episodes: bytes  # `Trajectory.episodes`
    tables: dict[str, Manifest]  # any of "steps", "state", and without `next_obs` also "last" and "final"
    nesting: Nesting | None  # of the state


RolloutReplies: TypeAlias = list[RolloutReply] | bytes | None
"""A worker's. After `PlainLoop` has written all else into the lease, only the `episodes`, or None for none."""


class RolloutJob(NamedTuple):
    policies: tuple[PolicyAddress, ...]
    steps: int
    next_obs: bool
    block: ShmHandle | None  # `[steps, n_envs, ...]`. None for workers that share no memory

    def run(self, worker: Worker) -> RolloutReplies:
        return PreparedRollout(self, worker).run()

    def prepare(self, worker: Worker) -> Callable[[], RolloutReplies]:
        """Its trajectories would keep variable-size items alive from call to call."""
        if worker.runners[0].schema.fixed:
            return PreparedRollout(self, worker).run_again
        return functools.partial(worker.run, self)


class PreparedRollout:
    """A `RolloutJob` with its views made."""

    def __init__(self, job: RolloutJob, worker: Worker) -> None:
        self._job, self._worker = job, worker
        self._trajectories = {runner: self._trajectory(runner) for runner in worker.runners}
        self._steps_of_envs = [job.steps] * worker.runners[0].group.width
        self._plain: tuple[PlainLoop, SnapshotAddress] | None = None
        self._was_plain = False  # whether the last call's only runner suited `PlainLoop`

    def _trajectory(self, runner: Runner) -> Trajectory:
        job = self._job
        kind = Kind.ROLLOUT if job.next_obs else Kind.LEAN_ROLLOUT
        if job.block is None:
            return runner.private_trajectory(kind, job.steps)
        shared = attach(job.block).items()
        return runner.trajectory(kind, {key: c[:, runner.group.span] for key, c in shared if not is_guessed(key)})

    def run(self) -> RolloutReplies:
        worker = self._worker
        worker.begin_call()
        for runner in worker.runners:
            runner.reset_ended()
        return worker.act(self._job.policies, worker.runners, self._roll)

    def run_again(self) -> RolloutReplies:
        """`run` for a job that keeps coming. With one runner and bare arrays, it keeps the loop that it has set up."""
        runner = self._worker.runners[0]
        if self._plain is None or True in runner.group.done:
            replies = self.run()
            self._plain = self._set_up_plain_loop(runner)
            return self._worker.noticed(replies)
        plain, policy = self._plain
        self._worker.begin_call()
        try:
            runner.act_with(policy)
            plain.advance(0)
        finally:
            runner.end_call()
        runner.group.needs_reset = False
        trajectory = plain.trajectory
        if trajectory.optional:
            return self._worker.noticed([self._reply(runner, trajectory, {})])
        runner.timings.steps = self._steps_of_envs
        trajectory.forget()
        return self._worker.noticed(bytes(trajectory.episodes) or None)

    def _set_up_plain_loop(self, runner: Runner) -> tuple[PlainLoop, SnapshotAddress] | None:
        job, trajectory = self._job, self._trajectories[runner]
        policy = job.policies[runner.index % len(job.policies)]
        if self._was_plain and job.next_obs and isinstance(policy, SnapshotAddress):
            return PlainLoop(runner, trajectory, self._worker.heartbeat), policy.attached()
        return None

    def _roll(self, runners: list[Runner]) -> list[RolloutReply]:
        states = [self._stored_state(runner, STATES[0]) for runner in runners]
        own = [self._trajectories[runner] for runner in runners]
        self._was_plain = len(self._trajectories) == 1 and suits(runners[0], own[0])
        loop.advance(runners, own, AutoresetMode.SAME_STEP, self._worker.heartbeat)
        return [self._reply(*each) for each in zip(runners, own, states, strict=True)]

    def _stored_state(self, runner: Runner, name: str) -> pieces.Pieces:
        """A copy of the hidden state as it is now. It goes straight into the lease, if the parent has guessed it."""
        stored: pieces.Pieces = {}
        for at, leaf in enumerate(runner.local.hidden.leaves()):
            column = attach(self._job.block).get((name, at)) if self._job.block else None
            fits = column is not None and (column.shape[1:], column.dtype) == (leaf.shape[1:], leaf.dtype)
            room = column[runner.group.span] if column is not None and fits else np.empty(leaf.shape, leaf.dtype)
            room[...] = leaf
            stored[name, at] = [room]
        return stored

    def _reply(self, runner: Runner, trajectory: Trajectory, state: pieces.Pieces) -> RolloutReply:
        job, group, outbox, tables = self._job, runner.group, self._worker.outbox, {}
        runner.timings.steps = self._steps_of_envs
        left = trajectory.optional if job.block else trajectory.optional | trajectory.columns
        if not runner.schema.fixed:
            packed = runner.schema.pack(trajectory.obs, trajectory.action, trajectory.next_obs)
            left = left | {key: column for key, column in packed.items() if key not in trajectory.columns}
        shared = attach(job.block) if job.block and (left or state) else None
        if left:
            tables["steps"] = outbox.describe(pieces.whole(left), 2, shared, (slice(None), group.span))
        if state:
            tables["state"] = outbox.describe(state | self._stored_state(runner, STATES[1]), 1, shared, group.span)
        if not job.next_obs:
            finals = zip((column[:0] for column in group.obs), *(obs for _, _, obs in trajectory.finals), strict=True)
            tables["final"] = outbox.describe(
                {("obs", at): [np.concatenate(same)] for at, same in enumerate(finals)}, 1
            )
            tables["last"] = outbox.describe({("obs", at): [column.copy()] for at, column in enumerate(group.obs)}, 1)
        trajectory.forget()
        return RolloutReply(bytes(trajectory.episodes), tables, runner.local.hidden.nesting)


class RolloutRequest(Request[RolloutReplies, Rollout]):
    effect = Effect.MOVES
    may_leave_ended = False
    policies: Policies

    def __init__(self, collector: Collector, policies: Policies, steps: int, next_obs: bool) -> None:
        self._collector = collector
        self._kind = Kind.ROLLOUT if next_obs else Kind.LEAN_ROLLOUT
        self._rows = (steps, collector.config.n_envs)
        self._room = collector.rooms[self._kind]
        # Workers that share no memory cannot use the lease, but taking it refuses a result that could never fit.
        lease = collector.ring.lease(self._room.layout(self._rows))
        shared = collector.pool.host.shares_memory
        self._leased = lease.columns if shared else {}
        self._tables: dict[str, Columns] = {}
        job = RolloutJob(policies.addresses, steps, next_obs, lease.block if shared else None)
        super().__init__(job, lease if shared else None, policies)
        collector.counts.calls += 1

    @property
    def may_deliver(self) -> bool:  # type: ignore[override]
        return list in map(type, self.replies.values())

    def deliveries(self) -> Sequence[Delivery]:
        if not any(reply.tables for _, _, reply in self._each_reply()):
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

    def _each_reply(self) -> list[tuple[int, range, RolloutReply]]:
        """Each after its worker and its envs."""
        config, found = self._collector.config, []
        for worker, some in self.replies.items():
            if isinstance(some, list):
                spans = [config.spans[runner] for runner in config.shares[worker]]
                found += [(worker, span, reply) for span, reply in zip(spans, some, strict=True)]
            else:
                found.append((worker, config.envs_of_worker[worker], RolloutReply(some or b"", {}, None)))
        return found

    def _shares(self, table: str, place: Callable[[slice], Any]) -> list[Share]:
        """Each runner's share of a table, at `place(its envs)`."""
        return [
            Share(worker, reply.tables.get(table, _NOTHING), place(slice(envs.start, envs.stop)))
            for worker, envs, reply in self._each_reply()
        ]

    def result(self) -> Rollout:
        if not self.may_deliver and not self._room.guesses:
            return self._bare_result()
        schema, tables, columns = self._collector.schema, self._tables, self._leased
        replies = [reply for _, _, reply in self._each_reply()]
        if tables or self._room.guesses:
            columns = {key: column for key, column in columns.items() if not is_guessed(key)}
            columns |= tables.get("steps", {}) | tables.get("state", {})
            self._room.remember(columns, 2)
        fields = schema.fields(self._kind, columns, self._rows)
        fields["_next_obs"] = fields.pop("next_obs", None)
        if self._kind is Kind.LEAN_ROLLOUT:
            fields["last_obs"] = schema.observations.view(("obs",), tables["last"], ())
            fields["final_obs"] = schema.observations.view(("obs",), tables["final"], ())
        if states := self._states(replies):
            fields |= zip(STATES, map(states.nesting.arrange, states[1:]), strict=True)
            fields["_is_bfloat16"] = states.nesting.is_bfloat16
        stats = episode_stats(b"".join([reply.episodes for reply in replies]), self._rows[0])
        fields |= zip(("episode_returns", "episode_lengths", "episode_envs", "episode_steps"), stats, strict=True)
        return Rollout(**fields, version=self.policies.version)

    def _states(self, replies: list[RolloutReply]) -> States | None:
        if self.central is not None:
            return self.central.states()
        if not (table := self._tables.get("state")):
            return None
        nesting = next(reply.nesting for reply in replies if reply.nesting is not None)
        return States(nesting, *([table[key] for key in sorted(table) if key[0] == name] for name in STATES))

    def _bare_result(self) -> Rollout:
        """The same for less, which matters to a rollout of one step."""
        obs, action, reward, next_obs, terminated, truncated, done, first, valid = _bare_columns(self._leased)
        ended = b"".join(filter(None, self.replies.values()))  # type: ignore[arg-type]
        version, stats = self.policies.version, episode_stats(ended, self._rows[0])
        return Rollout(
            obs, action, reward, next_obs, terminated, truncated, done, first, valid, {}, {}, version, *stats
        )


def require_storable(collector: Collector, next_obs: bool) -> None:
    if not next_obs and not (collector.schema.observations.fixed and collector.schema.agents is None):
        raise ValueError("next_obs=False: expected one agent and observations of a fixed size")


def rollout(collector: Collector, policy: Any, steps: int, next_obs: bool) -> Rollout:
    require_storable(collector, next_obs)
    renew(collector)
    return collector.run(RolloutRequest(collector, collector.snapshot_store.freeze(policy), steps, next_obs))
