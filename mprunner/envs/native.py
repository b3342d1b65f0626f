"""A runner's envs as one natively vectorised env, in whichever autoreset mode it has."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner import seeds as seeding
from mprunner.envs.casting import as_array, fit
from mprunner.envs.group import Group, Rules
from mprunner.envs.tape import REWARD, VALID, Tape
from mprunner.shm import Key

_BOOL = np.dtype(bool)


class NativeGroup(Group):
    def __init__(self, env: Any, offset: int, rules: Rules, beating: Callable[[Any], Any]) -> None:
        super().__init__([env], offset, env.num_envs, rules, (env.single_observation_space, env.single_action_space))
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._step, self._reset = beating(env.step), beating(env.reset)
        self.samplers = [copy.deepcopy(env.action_space)]
        self.returns, self.lengths = np.zeros(self.width), np.zeros(self.width, np.int64)
        self.resetting = self.starting = np.empty(0, np.intp)  # `resetting` spend the next row on that

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        kwargs = {} if options[0] is None else {"options": copy.deepcopy(options[0])}
        if seeds is not None:
            kwargs["seed"] = seeds[0]
            for space in (self.envs[0].action_space, self.samplers[0]):
                space.seed(seeding.for_actions(seeds[0]))
        try:
            self._write(self.obs, self._reset(**kwargs)[0])
        except Exception as error:
            self.blame(error)
            raise
        self.returns[:], self.lengths[:] = 0, 0
        self.starting, self.resetting = np.arange(self.width), self.resetting[:0]

    def _write(self, out: list[np.ndarray], batch: Any) -> None:
        for column, value in zip(out, self.observations.fit(batch, self.width), strict=True):
            column[...] = value

    def step(self, action: list[np.ndarray], tape: Tape, step: int, out: list[np.ndarray], autoreset: bool) -> bool:
        try:
            obs, reward, terminated, truncated, info = self._step(self.actions.batch(action))
            self._write(out, obs)
            self._record(tape, step, reward, terminated, truncated, info)
            ended = (tape.terminated[step] | tape.truncated[step]).nonzero()[0]
            self.starting, self.resetting = self.resetting, ended[:0]
            if len(ended):
                self._end(tape, step, ended, out, info)
        except Exception as error:
            self.blame(error)
            raise
        return True

    def _record(self, tape: Tape, step: int, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        shape = (self.width,)
        reward = as_array(reward)
        tape.columns[REWARD][step] = fit(reward, shape, reward.dtype, "reward")
        tape.terminated[step] = fit(terminated, shape, _BOOL, "terminated")
        tape.truncated[step] = fit(truncated, shape, _BOOL, "truncated")
        tape.first[step][self.starting] = True
        self.returns += reward
        self.lengths += 1
        if len(self.resetting):
            tape.columns[VALID][step][self.resetting] = False
            self.returns[self.resetting] = self.lengths[self.resetting] = 0
        for path in self.rules.info_paths:
            final = info.get("final_info", {})
            live = ~info["_final_info"] if final else np.ones(shape, bool)
            for source, rows in ((info, live), (final, ~live)):
                _record_info(tape, step, source, (), path, rows)

    def _end(self, tape: Tape, step: int, ended: np.ndarray, out: list[np.ndarray], info: dict[str, Any]) -> None:
        rows = np.empty((len(ended), 4))
        rows[:, 0], rows[:, 1], rows[:, 2], rows[:, 3] = (
            step,
            ended + self.offset,
            self.returns[ended],
            self.lengths[ended],
        )
        source = info if "episode" in info else info.get("final_info", {})
        if "episode" in source:
            self.monitored[0] = True
            rows[:, 2], rows[:, 3] = source["episode"]["r"][ended], source["episode"]["l"][ended]
            tape.episodes.append(rows[source["_episode"][ended]] if "_episode" in source else rows)
        elif not self.monitored[0]:
            tape.episodes.append(rows)
        if self._mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
            if not tape.next_obs:  # otherwise the next row has them already
                tape.finals.append((step, ended, [column[ended] for column in out]))
            return
        final = [column[ended] for column in out]
        if self._mode is AutoresetMode.SAME_STEP:
            for row, at in enumerate(ended):
                self.observations.write(final, row, info["final_obs"][at])
        else:
            self._write(out, self._reset(options={"reset_mask": np.isin(np.arange(self.width), ended)})[0])
        tape.finals.append((step, ended, final))
        self.returns[ended] = self.lengths[ended] = 0
        self.starting = ended

    def sample(self) -> list[np.ndarray]:
        return self.actions.fit(self.samplers[0].sample(), self.width)


def _record_info(tape: Tape, step: int, info: dict[str, Any], path: Key, wanted: Key, rows: np.ndarray) -> None:
    """Record the entries of a vector env's `info` at and below `wanted`, for the envs in `rows`."""
    for key in wanted[:1] or [key for key in info if not (str(key).startswith("_") and key[1:] in info)]:
        if key not in info:
            continue
        having = rows & info.get(f"_{key}", True)
        if isinstance(info[key], dict):
            tape.add_info((*path, key), step, having.nonzero()[0], {})
            _record_info(tape, step, info[key], (*path, key), wanted[1:], having)
        elif len(wanted) <= 1:
            tape.add_info((*path, key), step, having.nonzero()[0], np.asarray(info[key])[having])
