"""`Runner`: a group of envs, the actor that plays them, and their random streams."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.rng import RngState, rng_seed
from mprunner.core.schema import Kind, Schema
from mprunner.core.trajectory import Trajectory
from mprunner.envs.agent_inputs import AgentInputs
from mprunner.envs.group import EnvGroup
from mprunner.envs.inputs import Inputs, Source, warn_of_gaps
from mprunner.infos.log import LastValues
from mprunner.policy.actor import Actor, LegalActor, LocalActor, RandomActor
from mprunner.policy.calling import LEGAL
from mprunner.policy.shipping import Replica, Replicas
from mprunner.shm import Columns, Key, ShmHandle, attach


class SnapshotAddress(NamedTuple):
    """How a job names a snapshot."""

    structure_id: int
    where: ShmHandle | Columns  # its block, or for a worker that shares no memory the block's contents
    others: frozenset[int] | None  # the structures that a worker should keep beside it. None for any

    def attached(self) -> SnapshotAddress:
        """The same with the contents. In a worker they are valid for as long as the parent holds the snapshot."""
        return self._replace(where=attach(self.where)) if isinstance(self.where, tuple) else self


@dataclass(slots=True)
class Timings:
    """What the last call took."""

    steps: list[int]  # of each env
    env_seconds: float = 0.0
    policy_seconds: float = 0.0


class Runner:
    """Number `index` among the runners of a call. Several may take turns in one process."""

    def __init__(self, index: int, group: EnvGroup, rng: RngState, replicas: Replicas) -> None:
        self.index = index
        self.group = group
        self.rng = rng
        self.schema = Schema(group.observations, group.actions, group.rules.info_paths)
        self.local = LocalActor(group.width, group.name)
        self.actor: Actor = self.local  # the one that the present call has chosen
        self.inputs: Inputs | None = None  # if that one wants any
        self.timings = Timings([0] * group.width)
        self._replicas = replicas
        self._in_use: tuple[Replica, Columns] | None = None  # for the present call
        self._postponed_seeds: Sequence[int] | None = None
        self._scratch: dict[tuple[Kind, int], Trajectory] = {}  # at most one

    def activate(self) -> None:
        """Make ready for anything that touches the envs or the policy."""
        self.rng.activate()
        if self._postponed_seeds is not None:
            self.reseed(self._postponed_seeds, self.index, [None] * self.group.width)

    def reseed(self, seeds: Sequence[int], label: int, options: Sequence[Any]) -> None:
        """Start over as a new runner would whose index is `label`, and reset one env for each of `seeds`."""
        self._postponed_seeds = None
        self.rng.reseed(rng_seed(seeds, label))
        self.rng.activate()
        self.group.reset(range(len(seeds)), seeds, options)

    def postpone_first_reset(self, seeds: Sequence[int]) -> None:
        """Leave it to the first `activate`. A `reseed` before that makes it unnecessary."""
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
        if group.needs_reset:
            self.reset(range(group.width))
        if isinstance(source, SnapshotAddress):
            self._use_snapshot(source)
        else:
            self.local.hidden.forget()
            self.actor = self._sampling_actor(source) if isinstance(source, str) else source
        if self.actor.sources:
            self._prepare_inputs(self.actor.sources)

    def _use_snapshot(self, address: SnapshotAddress) -> None:
        group, replica = self.group, self._replicas.find(address.structure_id, address.others)
        columns = attach(address.where) if isinstance(address.where, tuple) else address.where
        loaded = replica.renew(columns, self.rng.left_alone)
        caller = replica.caller(group.observations, group.actions)
        self._in_use = replica, columns
        self.rng.lend(loaded.generators)
        self.local.use(caller, group.starting)
        self.actor = self.local

    def _sampling_actor(self, name: str) -> Actor:
        if name == LEGAL and self.schema.agents is None:  # agents' random actions obey their masks as it is
            return LegalActor(self.group.sample_legal, self.group.actions)
        return RandomActor(self.group.sample)

    def _prepare_inputs(self, sources: Sequence[Source]) -> None:
        tell = self._replicas.notices.tell
        self.inputs = (Inputs if self.schema.agents is None else AgentInputs)(sources, tell)
        self.group.copies_infos = any(source.info_key is not None for source in sources)
        warn_of_gaps(self.group, sources, tell)

    def gather_inputs(self, obs: list[np.ndarray]) -> Columns:
        """For the observations that the envs are at."""
        assert self.inputs is not None
        self.rng.activate()  # it may call the envs
        return self.inputs.gather(self.group, obs)

    def end_call(self) -> None:
        """Also after a failure."""
        self.rng.take_back()
        self.local.end()
        self.actor = self.local
        self.inputs = None
        self.group.copies_infos = False
        if self._in_use is not None:
            (replica, columns), self._in_use = self._in_use, None
            replica.finish(columns)

    def trajectory(self, kind: Kind, columns: Columns) -> Trajectory:
        """One for this runner's envs, on `columns`."""
        return Trajectory(self.schema, kind, columns)

    def private_trajectory(self, kind: Kind, steps: int) -> Trajectory:
        return Trajectory.private(self.schema, kind, steps, self.group.width)

    def scratch_trajectory(
        self, kind: Kind, steps: int, last_values: LastValues | None = None, info_paths: tuple[Key, ...] = ()
    ) -> Trajectory:
        """A private one that the next such request overwrites. Of the infos it stores only `info_paths`."""
        if (kind, steps) not in self._scratch:
            self._scratch = {(kind, steps): self.private_trajectory(kind, steps)}
        self._scratch[kind, steps].choose_infos(info_paths, last_values)
        return self._scratch[kind, steps]

    def stats(self, duration: float) -> list[dict[str, Any]]:
        """Each env's statistics, for a last call that took `duration` seconds."""
        group, timings = self.group, self.timings
        shared = {
            "duration": duration,
            "env_time": timings.env_seconds,
            "policy_time": timings.policy_seconds,
            "wait_time": max(0.0, duration - timings.env_seconds - timings.policy_seconds),
        }
        return [
            shared | {"steps": steps, "episode_return": total, "episode_length": length}
            for steps, (total, length) in zip(timings.steps, map(group.totals, range(group.width)), strict=True)
        ]
