"""A runner's envs as one natively vectorised env, in whichever autoreset mode it has."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner import seeds as seeding
from mprunner.envs.casting import as_array, blame, fit
from mprunner.envs.group import BatchRecorder, EnvGroup, Rules
from mprunner.shm import Key

_BOOL = np.dtype(bool)


class NativeGroup(EnvGroup):
    STORED = (*EnvGroup.STORED, "resetting")

    def __init__(self, env: Any, offset: int, rules: Rules, beating: Callable[[Any], Any]) -> None:
        span = range(offset, offset + env.num_envs)
        super().__init__([env], span, rules, env.single_observation_space, env.single_action_space)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._step, self._reset = beating(env.step), beating(env.reset)
        self.samplers = [copy.deepcopy(env.action_space)]
        self.returns, self.lengths = np.zeros(self.width), np.zeros(self.width, np.int64)
        self.starting = np.empty(0, np.intp)
        self.resetting = np.empty(0, np.intp)  # the envs that will spend their next step on a reset

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        kwargs = {} if options[0] is None else {"options": copy.deepcopy(options[0])}
        if seeds is not None:
            kwargs["seed"] = seeds[0]
            for space in (self.envs[0].action_space, self.samplers[0]):
                space.seed(seeding.for_actions(seeds[0]))
        self.torn = True
        try:
            self._write(self.obs, self._reset(**kwargs)[0])
        except Exception as error:
            blame(error, self.name)
            raise
        self.returns[:], self.lengths[:] = 0, 0
        self.starting, self.resetting = np.arange(self.width), self.resetting[:0]
        self.torn = False

    def restart_unsaved(self, envs: Sequence[int], seeds: Sequence[int]) -> None:
        self.reset(range(self.width), seeds, [None])

    def _write(self, out: list[np.ndarray], batch: Any) -> None:
        for column, value in zip(out, self.observations.fit(batch, self.width), strict=True):
            column[...] = value

    def step(
        self, action: list[np.ndarray], out: list[np.ndarray], recorder: BatchRecorder, mode: AutoresetMode
    ) -> None:
        try:
            obs, reward, terminated, truncated, info = self._step(self.actions.batch(action))
            self._write(out, obs)
            ended = self._record(recorder, as_array(reward), terminated, truncated)
            if self.rules.info_paths:
                self._record_infos(recorder, info)
            self.starting, self.resetting = self.resetting, ended[:0]
            if len(ended):
                self._score(recorder, ended, info)
                self._after_end(recorder, ended, out, info)
        except Exception as error:
            blame(error, self.name)
            raise

    def _record(self, recorder: BatchRecorder, reward: np.ndarray, terminated: Any, truncated: Any) -> np.ndarray:
        """Returns the envs whose episodes have ended."""
        shape = (self.width,)
        reward = fit(reward, shape, reward.dtype, "reward")
        terminated = fit(terminated, shape, _BOOL, "terminated")
        truncated = fit(truncated, shape, _BOOL, "truncated")
        recorder.add_batch(reward, terminated, truncated, self.resetting)
        self.returns += reward
        self.lengths += 1
        if len(self.resetting):
            self.returns[self.resetting] = self.lengths[self.resetting] = 0
        ended: np.ndarray = (terminated | truncated).nonzero()[0]
        return ended

    def _record_infos(self, recorder: BatchRecorder, info: dict[str, Any]) -> None:
        final = info.get("final_info", {})
        live = ~info["_final_info"] if final else np.ones(self.width, bool)
        for path in self.rules.info_paths:
            for source, rows in ((info, live), (final, ~live)):
                _record_info(recorder, source, (), path, rows)

    def _score(self, recorder: BatchRecorder, ended: np.ndarray, info: dict[str, Any]) -> None:
        """Report the episodes' returns and lengths. A monitor's figures count before the group's own."""
        source = info if "episode" in info else info.get("final_info", {})
        if "episode" in source:
            self.monitored[0] = True
            envs = ended[source["_episode"][ended]] if "_episode" in source else ended
            recorder.add_episodes(envs, source["episode"]["r"][envs], source["episode"]["l"][envs])
        elif not self.monitored[0]:
            recorder.add_episodes(ended, self.returns[ended], self.lengths[ended])

    def _after_end(self, recorder: BatchRecorder, ended: np.ndarray, out: list[np.ndarray], info: Any) -> None:
        if self._mode is AutoresetMode.NEXT_STEP:
            self.resetting = ended
            recorder.add_finals(ended, out, replaced=False)
            return
        if self._mode is AutoresetMode.SAME_STEP:
            final = self.observations.empty(self.width)
            for at in ended:
                self.observations.write(final, at, info["final_obs"][at])
            recorder.add_finals(ended, final, replaced=True)
        else:
            recorder.add_finals(ended, out, replaced=True)
            self._write(out, self._reset(options={"reset_mask": np.isin(np.arange(self.width), ended)})[0])
        self.returns[ended] = self.lengths[ended] = 0
        self.starting = ended

    def sample(self) -> list[np.ndarray]:
        return self.actions.fit(self.samplers[0].sample(), self.width)


def _record_info(recorder: BatchRecorder, info: dict[str, Any], path: Key, wanted: Key, rows: np.ndarray) -> None:
    """Record the entries of a vector env's `info` at and below `wanted`, for the envs in `rows`."""
    for key in wanted[:1] or [key for key in info if not (str(key).startswith("_") and key[1:] in info)]:
        if key not in info:
            continue
        having = rows & info.get(f"_{key}", True)
        if isinstance(info[key], dict):
            recorder.add_info_entry((*path, key), having.nonzero()[0], {})
            _record_info(recorder, info[key], (*path, key), wanted[1:], having)
        elif len(wanted) <= 1:
            recorder.add_info_entry((*path, key), having.nonzero()[0], np.asarray(info[key])[having])
