"""`Runner`: a group of envs, the actor that plays them, and their random streams."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner.core.schema import Kind, Schema
from mprunner.core.trajectory import Trajectory
from mprunner.envs.agent_inputs import AgentInputs
from mprunner.envs.group import EnvGroup, Step
from mprunner.envs.inputs import Inputs, Source, check_first_step
from mprunner.envs.serial import SerialGroup
from mprunner.inference.client import CentralActor
from mprunner.infos.asked import AskedInfos
from mprunner.infos.summary import InfoSummary
from mprunner.policy.actor import Actor, PolicyActor, RandomActor
from mprunner.policy.calling import LEGAL
from mprunner.policy.determinism import Watch, random_agents_of
from mprunner.policy.own_changes import Changes, Loan
from mprunner.policy.pools import Pool
from mprunner.policy.replica import Replica, Replicas
from mprunner.policy.rng import RngState, rng_seed
from mprunner.shm import Columns, Key, ShmHandle


class SnapshotAddress(NamedTuple):
    """How a job names a snapshot."""

    structure_id: int
    where: ShmHandle | Columns  # its block, or for a worker that shares no memory the block's contents
    others: frozenset[int] | None  # the structures that a worker should keep beside it. None for any
    keeps: bool = False  # whether what the policy changes in itself is reported
    loan: Loan | None = None  # what it has changed so far, in the one runner that this address is for
    in_eval_mode: bool = False
    pools: tuple[Pool, ...] = ()  # of its mixtures
    deterministic: bool | None = None  # for a policy that has such a parameter, and was frozen without its value


@dataclass(slots=True)
class Timings:
    """What the last call took."""

    steps: list[int]  # of each env
    env_seconds: float = 0.0
    policy_seconds: float = 0.0
    reset_seconds: float = 0.0  # a part of `env_seconds`
    duration: float | None = None  # of an `EpisodeRunner`'s own `collect`. The parent times any other call


class Runner:
    """A batch of envs that one policy call serves. Several runners may take turns in one process."""

    def __init__(self, index: int, group: EnvGroup, rng: RngState, replicas: Replicas) -> None:
        self.index = index
        self.group = group
        self.rng = rng
        self.schema = Schema(group.observations, group.actions, group.rules.info_paths, group.reward_shape)
        self.local = PolicyActor(group.width, group.name)
        self.actor: Actor = self.local  # the one that the present call has chosen
        self.inputs: Inputs | None = None  # if that one wants any
        self.timings = Timings([0] * group.width)
        self.after_first_reset: Callable[[Runner], None] | None = None
        self.watch: Watch | None = None  # of the last policy that was not to sample
        self._replicas = replicas
        self._in_use: Replica | None = None  # for the present call
        self._postponed_seeds: Sequence[int] | None = None
        self._scratch: dict[tuple[Kind, int], Trajectory] = {}  # at most one

    def activate(self) -> None:
        """Make ready for anything that touches the envs or the policy."""
        self.rng.activate()
        if self._postponed_seeds is not None:
            self.reseed(self._postponed_seeds, self.index, [None] * self.group.width)

    @property
    def has_been_reset(self) -> bool:
        """Whether the envs have had their first reset, which `activate` makes up for."""
        return self._postponed_seeds is None

    def reseed(
        self, seeds: Sequence[int], label: int, options: Sequence[Any], only: Sequence[int] | None = None
    ) -> None:
        """Start over as a new runner would whose index is `label`. Reset an env for each seed, or `only` some."""
        self._postponed_seeds = None
        self.rng.reseed(rng_seed(seeds, label))
        self.rng.activate()
        which = range(len(seeds)) if only is None else only
        self.group.reset(which, [seeds[at] for at in which], [options[at] for at in which])
        if (call := self.after_first_reset) is not None:
            self.after_first_reset = None
            call(self)

    def postpone_first_reset(self, seeds: Sequence[int]) -> None:
        """Leave the first reset to the first `activate`. A `reseed` before that makes it unnecessary."""
        self._postponed_seeds = seeds

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None = None, options: Any = None) -> None:
        """Start new episodes in the envs `which`, by their places in the group."""
        self.activate()
        self.group.reset(which, seeds, [options] * len(which))

    def reset_ended(self) -> None:
        if True in self.group.done:
            self.reset([at for at, done in enumerate(self.group.done) if done])

    def act_with(self, source: SnapshotAddress | Actor | str) -> None:
        """Choose the actor of a call, which lasts until `end_call`. A string names a policy that samples.

        A snapshot's policy is as it was frozen, and its generators draw from this runner's streams.
        """
        group = self.group
        self.activate()
        if group.has_tallies:
            group.set_tallying(True)
        if group.needs_reset:
            self.reset(range(group.width))
        if isinstance(source, SnapshotAddress):
            self._use_snapshot(source)
        else:
            self.local.forget()
            self.actor = self._sampling_actor(source) if isinstance(source, str) else source
        if self.actor.sources:
            self._prepare_inputs(self.actor.sources)

    def _use_snapshot(self, address: SnapshotAddress) -> None:
        group, replica = self.group, self._replicas.find(address.structure_id, address.others, address.in_eval_mode)
        members, pools = self._replicas.members, address.pools
        if pools or members.known:
            pools = members.load(pools, address.in_eval_mode, self.rng.left_alone)
            members.tidy()
        loaded = replica.renew(address.where, self.rng.left_alone)
        self._in_use = replica
        replica.begin(address.keeps)
        caller = replica.caller(group.observations, group.actions, pools, address.deterministic)
        if address.deterministic and self.watch is not None:
            self.watch.random_agents = random_agents_of(loaded.policy)
        if address.loan is not None:
            replica.take_loan(address.loan)
        self.rng.lend(loaded.generators)
        self.local.use(caller, group.starting)
        self.actor = self.local

    def _sampling_actor(self, name: str) -> Actor:
        if name == LEGAL and self.schema.agents is None:  # agents' random actions obey their masks as it is
            return RandomActor(self.group.sample_legal, self.group.actions)
        return RandomActor(self.group.sample)

    def _prepare_inputs(self, sources: Sequence[Source]) -> None:
        self.inputs = (Inputs if self.schema.agents is None else AgentInputs)(sources)
        self.group.ask_for_infos(list({key for source in sources for key in source.outer_info_keys()}))
        check_first_step(self.group, sources)

    def bind(
        self, trajectory: Trajectory, mode: AutoresetMode, first_step: int
    ) -> tuple[Callable[[int], None], Step, Timings]:
        """Begin `trajectory`. Return what the loop needs: the actor's `act`, the envs' `step`, and their timings."""
        if self.group.reset_seconds:  # of resets before the loop, whose clock does not see them
            self.timings.env_seconds += self._count_resets()
        trajectory.begin(self.group.obs, self.group, first_step)
        if self.inputs is not None:
            trajectory.observed.gather = functools.partial(self._gather_inputs, trajectory)
        self.actor.bind(trajectory.observed, trajectory.decisions)
        step = self.group.bind(trajectory, mode)
        if type(self.actor) is CentralActor and self.actor.shares_streams:
            step = functools.partial(self._step_among_others, step)
        return self.actor.act, step, self.timings

    def _gather_inputs(self, trajectory: Trajectory, t: int) -> None:
        group, observed = self.group, trajectory.observed
        assert self.inputs is not None
        if t and self.inputs.needs_last_step:
            trajectory.show_last_step(group)
        self.rng.activate()  # it may call the envs
        observed.inputs = self.inputs.gather(group, observed.obs)
        trajectory.optional_columns.add_inputs(t, observed.inputs)
        if group.asked_infos is not None:
            if t == trajectory.steps - 1:  # the last infos outlast the call, so they are copied whole
                group.asked_infos.close_columns()
            elif t == 1:
                group.asked_infos.open_columns()
            elif self.inputs.masks_in_place is not None and group.asked_infos.columns:
                observed.gather = self._storing_masks(trajectory, self.inputs.masks_in_place, group.asked_infos)

    def _storing_masks(self, trajectory: Trajectory, masks: np.ndarray, asked: AskedInfos) -> Callable[[int], None]:
        """Return what takes the place of `_gather_inputs` while the envs write valid masks into the policy's input."""
        observed = trajectory.observed
        ((key, rows),) = observed.inputs.items()
        column, last, done = trajectory.optional_columns.inputs[key], trajectory.steps - 1, self.group.done

        def store(t: int) -> None:
            if t == last or not asked.columns or True in done or masks.tobytes().strip(b"\0\1"):
                observed.gather = functools.partial(self._gather_inputs, trajectory)
                observed.gather(t)
            else:
                column[t] = rows

        return store

    def _step_among_others(self, step: Step, t: int) -> None:
        """Step while other runners, or a policy in this very process, use the global random streams in between."""
        if False in self.group.done:
            self.rng.activate()
            step(t)

    def unbind(self, trajectory: Trajectory) -> None:
        """Close `trajectory`, once the loop has ended."""
        self.actor.unbind()
        trajectory.close()
        trajectory.show_last_step(self.group)
        if self.group.reset_seconds:
            self._count_resets()

    def _count_resets(self) -> float:
        seconds, self.group.reset_seconds = self.group.reset_seconds, 0.0
        self.timings.reset_seconds += seconds
        return seconds

    def clear_timings(self) -> None:
        timings = self.timings
        timings.env_seconds = timings.policy_seconds = timings.reset_seconds = self.group.reset_seconds = 0.0
        timings.duration = None

    def end_call(self, has_succeeded: bool = False) -> Changes | None:
        """Let go of the call's actor, also after a failure. Return what its policy has changed in itself."""
        if self.group.has_tallies:
            self.group.set_tallying(False)
        self.rng.take_back()
        self.local.end()
        self.actor = self.local
        self.inputs = None
        self.group.asked_infos = None
        replica, self._in_use = self._in_use, None
        return None if replica is None else replica.finish(has_succeeded)

    def private_trajectory(self, kind: Kind, steps: int) -> Trajectory:
        return Trajectory.private(self.schema, kind, steps, self.group.width)

    def scratch_trajectory(
        self, kind: Kind, steps: int, info_summary: InfoSummary | None = None, info_paths: tuple[Key, ...] = ()
    ) -> Trajectory:
        """Return a private trajectory that the next such call overwrites. Of the infos it stores only `info_paths`."""
        if (kind, steps) not in self._scratch:
            self._scratch = {(kind, steps): self.private_trajectory(kind, steps)}
        trajectory = self._scratch[kind, steps]
        trajectory.info_paths, trajectory.info_summary = info_paths, info_summary
        return trajectory

    def stats(self, duration: float) -> list[dict[str, Any]]:
        """Return each env's statistics, for a last call that took `duration` seconds."""
        group, timings = self.group, self.timings
        duration = duration if timings.duration is None else timings.duration
        sees_resets = isinstance(group, SerialGroup)
        shared = {
            "duration": duration,
            "env_time": timings.env_seconds,
            "step_time": timings.env_seconds - timings.reset_seconds if sees_resets else None,
            "reset_time": timings.reset_seconds if sees_resets else None,
            "policy_time": timings.policy_seconds,
            "wait_time": max(0.0, duration - timings.env_seconds - timings.policy_seconds),
        }
        return [
            shared | {"steps": steps, "episode_return": total, "episode_length": length}
            for steps, (total, length) in zip(timings.steps, map(group.totals, range(group.width)), strict=True)
        ]
