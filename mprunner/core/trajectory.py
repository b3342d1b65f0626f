"""`Trajectory`: the columns of a stretch of steps, as a group of envs writes them."""

from __future__ import annotations

import array
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mprunner.core.schema import DONE, FIRST, REWARD, TERMINATED, TRUNCATED, VALID, WITH_NEXT_OBS, Kind, Schema
from mprunner.envs.group import EnvGroup
from mprunner.errors import SpaceMismatch
from mprunner.infos import entries
from mprunner.infos.entries import Picked
from mprunner.infos.log import InfoLog, LastValues
from mprunner.policy.caller import Decision
from mprunner.shm import Columns, Key
from mprunner.spaces.casting import describe, mismatch
from mprunner.spaces.codec import Codec

_COPY_WHILE_CACHED = 1 << 14  # bytes in a row of observations, above which `next_obs` is written on every step
_FEW_ENDS = 8  # up to here, a loop is quicker than indexing by arrays
_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_EPISODE = struct.Struct("qqqd")  # the step on which it ended, its env, its length and its return


class Ends(NamedTuple):
    """Episodes of bare observations that have ended and were reset, one after another."""

    flags: list[int]  # four for each: the step, the env, `terminated` and `truncated`
    finals: bytearray  # their last observations
    scores: list[tuple[float, int] | None]


class Trajectory:
    """Room for `steps` steps of `width` envs, as columns `[steps, width, ...]`. It is the envs' `Recorder`.

        begin ─► (add_decision ─► the group records its step ─► end_step) for each step ─► close

    An observation is written once, into the next step's row of `obs`. `next_obs` is that column
    shifted by one, with the true last observations of episodes put back. What is cheaper to keep
    in lists reaches the columns in `close`. After that, `begin` may be called again.
    """

    wants_episodes = True

    def __init__(self, schema: Schema, kind: Kind, columns: Columns) -> None:
        """`columns` are those of `schema.specs`, wherever they lie."""
        self.schema, self.columns = schema, columns
        self.terminated = columns[TERMINATED]
        self.truncated = columns[TRUNCATED]
        self.first = columns[FIRST]
        self.steps, self.width = self.first.shape
        self.reward, self.valid = columns[REWARD], columns.get(VALID)
        self.done = columns[DONE] if DONE in columns else np.empty_like(self.first)
        self.obs = self._leaves("obs", schema.observations)
        self.action = self._leaves("action", schema.actions)
        self.next_obs = self._leaves("next_obs", schema.observations) if kind in WITH_NEXT_OBS else []
        self.info_paths = schema.info_paths
        self._last_values: LastValues | None = None
        self.wants_infos = bool(self.info_paths)
        self._sparse_extras = schema.agents is not None  # a policy is not called while its agents are absent
        self.shifts_each_step = bool(self.next_obs) and sum(c[:1].nbytes for c in self.obs) > _COPY_WHILE_CACHED

    @classmethod
    def private(cls, schema: Schema, kind: Kind, steps: int, width: int) -> Trajectory:
        """One in this process's own memory."""
        specs = schema.specs(kind, (steps, width))
        return cls(schema, kind, {key: np.empty(shape, dtype) for key, (shape, dtype) in specs.items()})

    def choose_infos(self, paths: tuple[Key, ...], last_values: LastValues | None) -> None:
        """Store these in place of the schema's, or else only show the infos to `last_values`."""
        self.info_paths, self._last_values = paths, last_values
        self.wants_infos = bool(paths) or last_values is not None

    def _leaves(self, name: str, codec: Codec) -> list[np.ndarray]:
        found = [self.columns.get((name, at)) for at in range(len(codec.leaves))]
        return [np.empty(self.first.shape, object) if column is None else column for column in found]

    def begin(
        self, obs: list[np.ndarray], first_env: int = 0, first_step: int = 0, reset_infos: Sequence[Picked] = ()
    ) -> None:
        """Start from the observations `obs`. `close` leaves the latest ones there.

        `first_env` and `first_step` say where this stretch lies in its call, for `episodes`. `reset_infos`
        are the group's, which it keeps up to date.
        """
        self.filled = 0
        self.latest = self._outside = obs  # the observations that the next decision is for
        self.optional: Columns = {}  # extras and infos, whose shapes show only when they first appear
        self._inputs: Columns = {}
        self.rewards: list[float] = []  # step by step, and env by env
        self.finals: list[tuple[Any, Any, list[np.ndarray]]] = []  # steps, envs, and their last observations
        self.episodes = bytearray()  # those that have ended, for `episode_stats`
        self._first_env, self._first_step = first_env, first_step
        self._logs = (InfoLog("info"), InfoLog("reset_info")) if self.info_paths else None
        self._reset_infos = reset_infos
        for at, column in enumerate(self.obs):
            column[0] = obs[at]
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.done.fill(False)
        self.first.fill(False)
        if self.valid is not None:
            self.valid.fill(True)

    def add_inputs(self, inputs: Columns) -> None:
        """Store what the policy is given with this step's observations. An info may turn from int to float."""
        for key, value in inputs.items():
            column = self._inputs.get(key)
            if column is None:
                column = self._inputs[key] = np.zeros((self.steps, *value.shape), value.dtype)
            elif value.shape != column.shape[1:] or (value.dtype == object) != (column.dtype == object):
                raise mismatch(f"the policy's input {key[-1]!r}", f"{describe(column[0])} as before", value)
            elif value.dtype != column.dtype:
                column = self._inputs[key] = column.astype(np.result_type(column, value), copy=False)
            column[self.filled] = value

    def show_last_step(self, group: EnvGroup) -> None:
        """Leave the group the last step's actions and rewards, which this policy or the next may ask for."""
        step = self.filled - 1
        for at, column in enumerate(self.action):
            group.last_action[at][...] = column[step]
        group.last_reward[...] = self.rewards[-self.width :] if self.rewards else self.reward[step]

    def add_decision(self, decision: Decision, starting: Any) -> list[np.ndarray]:
        """Store a step's actions. Returns the rows into which the observations that they lead to must go."""
        step = self.filled
        for at, column in enumerate(self.action):
            column[step] = decision.action[at]
        if decision.extras or self.optional:
            self._add_extras(decision.extras)
        if len(starting):
            self.mark_first(starting)
        if step + 1 == self.steps:
            self.latest = self._outside
        elif len(self.obs) == 1:  # a comprehension would cost a twentieth of a quick env's step
            self.latest = [self.obs[0][step + 1]]
        else:
            self.latest = [column[step + 1] for column in self.obs]
        return self.latest

    def mark_first(self, envs: Any) -> None:
        """Note that these envs begin an episode with the present step."""
        if type(envs) is np.ndarray:
            self.first[self.filled, envs] = True
        else:
            for at in envs:  # much quicker than indexing by a list
                self.first[self.filled, at] = True
        if self._logs is not None:
            for at in envs:
                self._logs[1].add(self.filled, int(at), self._reset_infos[at])

    def _add_extras(self, extras: Columns) -> None:
        step, optional = self.filled, self.optional
        if step == 0 or self._sparse_extras:
            for key, value in extras.items():
                if key not in optional:
                    optional[key] = np.zeros((self.steps, *value.shape), value.dtype)
        elif len(extras) != len(optional):
            raise _extras_changed(optional, extras)
        for key, value in extras.items():
            column = optional.get(key)
            if column is None or value.dtype != column.dtype or value.shape != column.shape[1:]:
                raise _extras_changed(optional, extras)
            column[step] = value

    def end_step(self) -> None:
        if self.shifts_each_step:
            for column, rows in zip(self.next_obs, self.latest, strict=True):
                column[self.filled] = rows
        self.filled += 1

    def add_ends(self, ends: Ends) -> None:
        """For a loop that has filled the other columns by itself."""
        flags, (obs,) = ends.flags, self.obs
        finals = np.ndarray((len(ends.scores), *obs.shape[2:]), obs.dtype, ends.finals)
        if len(finals) <= _FEW_ENDS:
            for row, (step, at) in enumerate(zip(flags[::4], flags[1::4], strict=True)):
                self.filled = step
                self.add_end(at, bool(flags[4 * row + 2]), bool(flags[4 * row + 3]))
                self.finals.append((step, slice(at, at + 1), [finals[row : row + 1]]))
        else:
            steps, envs, terminated, truncated = np.frombuffer(array.array("q", flags), _INT64).reshape(-1, 4).T
            self.terminated[steps, envs], self.truncated[steps, envs] = terminated, truncated
            self.done[steps, envs] = True
            self.finals.append((steps, envs, [finals]))
        pack, first_step, first_env = _EPISODE.pack, self._first_step, self._first_env
        for step, at, score in zip(flags[::4], flags[1::4], ends.scores, strict=True):
            if score is not None:
                self.episodes += pack(first_step + step, first_env + at, score[1], score[0])

    def close(self) -> None:
        """Complete the filled rows."""
        filled = self.filled
        if self.rewards:
            self.reward.flat[: len(self.rewards)] = self.rewards
        for at, following in enumerate(self.next_obs):
            if not self.shifts_each_step:
                if filled > 1:
                    following[: filled - 1] = self.obs[at][1:filled]
                following[filled - 1] = self.latest[at]
            for step, envs, final in self.finals:
                following[step, envs] = final[at]
        if self.latest is not self._outside:
            for column, rows in zip(self._outside, self.latest, strict=True):
                column[...] = rows
            self.latest = self._outside
        if self._inputs:
            self.optional |= self._inputs
        for log in self._logs or ():
            self.optional |= log.columns(self.first.shape)

    def forget(self) -> None:
        """Let go of the private memory that the last stretch took, for a trajectory that is kept for the next."""
        self.optional = {}
        self._inputs = {}
        self.rewards = []
        self.finals = []
        self._logs = None

    # What a group of envs calls during a step. `envs.group.BatchRecorder` explains each.

    def add_info(self, at: int, info: Any) -> None:
        if self._last_values is not None:
            self._last_values.add(at, info)
        else:
            self.add_picked(at, entries.pick(info, self.info_paths))

    def add_picked(self, envs: np.ndarray | int, picked: Picked) -> None:
        if self._logs is not None:
            self._logs[0].add(self.filled, envs, picked)

    def add_end(self, at: int, terminated: bool, truncated: bool) -> None:
        self.terminated[self.filled, at] = terminated
        self.truncated[self.filled, at] = truncated
        self.done[self.filled, at] = True

    def add_batch(self, reward: np.ndarray, terminated: np.ndarray, truncated: np.ndarray, idle: np.ndarray) -> None:
        step = self.filled
        self.reward[step] = reward
        self.terminated[step] = terminated
        self.truncated[step] = truncated
        self.done[step] = self.terminated[step] | self.truncated[step]
        if len(idle) and self.valid is not None:
            self.valid[step][idle] = False

    def add_episode(self, at: int, total: float, length: int) -> None:
        self.episodes += _EPISODE.pack(self._first_step + self.filled, self._first_env + at, length, total)

    def add_episodes(self, envs: np.ndarray, totals: np.ndarray, lengths: np.ndarray) -> None:
        rows = np.empty((len(envs), 4), np.int64)
        rows[:, 0] = self._first_step + self.filled
        rows[:, 1] = self._first_env + envs
        rows[:, 2] = lengths
        rows.view(np.float64)[:, 3] = totals
        self.episodes += rows.tobytes()

    def add_final(self, at: int, obs: Any, columns: list[np.ndarray]) -> None:
        self.finals.append((self.filled, slice(at, at + 1), [column[at : at + 1].copy() for column in columns]))

    def add_finals(self, envs: np.ndarray, columns: list[np.ndarray], replaced: bool) -> None:
        if replaced or not self.next_obs:  # otherwise the next row of `obs` gives them to `next_obs`
            self.finals.append((self.filled, envs, [column[envs] for column in columns]))

    def add_reset(self, at: int, info: Any) -> None:
        """Its info is stored with the step that follows, which may be in the next call."""


def _extras_changed(columns: Columns, extras: Columns) -> SpaceMismatch:
    before = {key[-1]: f"{column.dtype}{column.shape[1:]}" for key, column in columns.items()}
    now = {key[-1]: f"{value.dtype}{value.shape}" for key, value in extras.items()}
    return SpaceMismatch(f"the policy's extras: expected {before} as on the first step, found {now}")


def episode_stats(ended: bytes, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A result's returns, lengths, envs and steps, from its trajectories' `episodes` in the order of their envs."""
    table = np.ndarray((4, len(ended) // _EPISODE.size), _INT64, ended, 0, None, "F")
    table = table.take(table[0].argsort(kind="stable"), 1) if steps > 1 else table.copy()
    return table[3].view(_FLOAT64), table[2], table[1], table[0]
