"""Ordinary envs, stepped one after another."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode

from mprunner import seeds as seeding
from mprunner.envs.casting import as_reward, blame, mismatch
from mprunner.envs.group import EnvGroup, Recorder, Rules
from mprunner.envs.spaces import Codec, copy_of, require_alike

_SAME_STEP, _NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP


class SerialGroup(EnvGroup):
    def __init__(self, envs: list[Any], offset: int, rules: Rules, beating: Callable[[Any], Any]) -> None:
        """`beating` wraps each env's `step` and `reset`, to show that the worker makes progress."""
        span = range(offset, offset + len(envs))
        super().__init__(envs, span, rules, envs[0].observation_space, copy_of(envs[0].action_space))
        self.returns, self.lengths = [0.0] * self.width, [0] * self.width
        self._resets = [beating(env.reset) for env in envs]
        self._own_steps = [beating(env.step) for env in envs]
        self.steps = self._own_steps.copy()  # the same, except after `cut_short`
        self._reset_early: set[int] = set()  # envs that count as done, although their next episode is ready
        self._has_masks = getattr(envs[0], "sample_action", None) is not None
        self._sampled = self.actions.empty(self.width)
        plain = self.observations.plain
        self._plain = (None, None) if plain is None else (plain.dtype, plain.shape)

    @functools.cached_property
    def samplers(self) -> list[Space[Any]]:  # type: ignore[override]
        """Copies, because envs of one class may share a space, whose stream would depend on who shares a worker."""
        return [copy_of(env.action_space) for env in self.envs]

    def require_alike(self) -> None:
        """Raise unless all envs' values fit the same columns."""
        for index, env in enumerate(self.envs[1:], self.offset + 1):
            require_alike(self.observations, Codec(env.observation_space, "obs"), self.offset, index)
            require_alike(self.actions, Codec(env.action_space, "action"), self.offset, index)

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        was_torn, self.torn = self.torn, True
        for position, at in enumerate(which):
            keywords = {} if options[position] is None else {"options": copy.deepcopy(options[position])}
            if seeds is not None:
                keywords["seed"] = seeds[position]
                _seed_both(self.envs[at].action_space, self.samplers[at], seeding.for_actions(seeds[position]))
            if keywords or at not in self._reset_early:
                self.reset_env(at, keywords)
            self._reset_early.discard(at)
            self.done[at] = False
        self.starting = sorted({*self.starting, *which})
        self.torn = was_torn and len(which) < self.width

    def reset_env(self, at: int, keywords: Mapping[str, Any]) -> Any:
        """Call one env's `reset` with exactly these keywords. Returns its info."""
        return self.on_env(at, self.restart, at, self.obs, keywords)

    def restart(self, at: int, out: list[np.ndarray], keywords: Mapping[str, Any] | None = None) -> Any:
        """Reset one env, write its observation into `out`, and return its info."""
        result = self._resets[at](**keywords) if keywords else self._resets[at]()
        if not isinstance(result, tuple) or len(result) != 2:
            raise mismatch("reset", "(obs, info)", result)
        obs = result[0]
        if type(obs) is np.ndarray and obs.dtype is self._plain[0] and obs.shape == self._plain[1]:
            out[0][at] = obs
        else:
            self.observations.write(out, at, obs)
        self.returns[at] = 0.0
        self.lengths[at] = 0
        self.reported[at] = None
        self.done[at] = False
        self.steps[at] = self._own_steps[at]
        return result[1]

    def restart_unsaved(self, envs: Sequence[int], seeds: Sequence[int]) -> None:
        """One that was done stays so, and its next reset only gives way to the episode that is started here."""
        ended = [at for at in envs if self.done[at]]
        self.reset(envs, [seeds[at] for at in envs], [None] * len(envs))
        self._reset_early.update(ended)
        for at in ended:
            self.done[at] = True

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._reset_early.clear()

    def leave_out(self, envs: range) -> None:
        """Have `envs` count as done without touching them, once all others are reset. They show what the first does."""
        for at in envs:
            self.done[at] = True
            for column in self.obs:
                column[at] = column[0]
        self.torn = False

    def cut_short(self, at: int, obs: Any, ended: bool, info: Any) -> None:
        """Take over an episode that another env was playing, and that last showed `obs`.

        Unless it had `ended`, the next step leaves env `at` alone and truncates that episode, with `info`.
        """
        self.observations.write(self.obs, at, obs)
        self.done[at] = ended
        self.steps[at] = lambda _: (obs, 0.0, False, True, info)

    def step(self, action: list[np.ndarray], out: list[np.ndarray], recorder: Recorder, mode: AutoresetMode) -> None:
        plain = self.actions.plain
        self.step_some(0, self.actions.rows(action) if plain is None else plain.rows(action[0]), out, recorder, mode)

    def step_some(
        self, first: int, actions: Iterable[Any], out: list[np.ndarray], recorder: Recorder, mode: AutoresetMode
    ) -> None:
        """Step the envs from `first` on, as far as `actions` reaches.

        With autoreset disabled, an env that is done keeps its last observation and earns nothing.
        """
        if self.starting:
            self.starting = []
        only_column, ndarray, (dtype, shape) = out[0] if out else None, np.ndarray, self._plain
        done, returns, lengths, steps = self.done, self.returns, self.lengths, self.steps
        wants_infos, wants_episodes, add_reward = recorder.wants_infos, recorder.wants_episodes, recorder.rewards.append
        at, max_steps, is_too_long = first, self.rules.max_steps, False
        try:
            for at, action in enumerate(actions, first):
                if done[at]:
                    add_reward(0.0)
                    self._pass_over(at, out, recorder, mode)
                    continue
                obs, reward, terminated, truncated, info = steps[at](action)
                if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    only_column[at] = obs  # type: ignore[index]
                else:
                    self.observations.write(out, at, obs)
                if type(reward) is not float:
                    reward = float(reward) if type(reward) is np.float64 else as_reward(reward)
                add_reward(reward)
                if wants_episodes:
                    returns[at] += reward
                    lengths[at] += 1
                    is_too_long = lengths[at] >= max_steps
                if wants_infos and info:
                    recorder.add_info(at, info)
                if terminated or truncated or is_too_long:
                    recorder.add_end(at, bool(terminated), bool(truncated) or is_too_long)
                    if wants_episodes and (score := self.score(at, info, bool(terminated or truncated))):
                        recorder.add_episode(at, *score)
                    self._after_end(at, obs, out, recorder, mode)
        except Exception as error:
            blame(error, f"env {self.offset + at}")
            raise

    def _pass_over(self, at: int, out: list[np.ndarray], recorder: Recorder, mode: AutoresetMode) -> None:
        """Spend a step on an env whose episode is over."""
        if mode is _NEXT_STEP:
            recorder.add_reset(at, self.restart(at, out))
        else:
            _copy_row(self.obs, out, at)

    def _after_end(self, at: int, obs: Any, out: list[np.ndarray], recorder: Recorder, mode: AutoresetMode) -> None:
        if mode is _SAME_STEP:
            recorder.add_final(at, obs, out)
            recorder.add_reset(at, self.restart(at, out))
            self.starting.append(at)
        else:
            self.done[at] = True
            _copy_row(out, self.obs, at)

    def score(self, at: int, info: Any, ended_by_env: bool) -> tuple[float, int] | None:
        """The return and length to report for an episode that has just ended. A monitor's figures come first."""
        episode = info.get("episode") if isinstance(info, dict) else None
        if isinstance(episode, dict) and "r" in episode and "l" in episode:
            self.reported[at] = (as_reward(episode["r"]), int(as_reward(episode["l"])))
            self.monitored[at] = True
        elif ended_by_env and self.monitored[at]:
            return None  # a monitor that stays silent saw only a life end
        return self.totals(at)

    def sample(self) -> list[np.ndarray]:
        """The arrays are the same ones on every call."""
        action, plain = self._sampled, self.actions.plain
        for at, sampler in enumerate(self.samplers):
            value = self.envs[at].sample_action(sampler) if self._has_masks else sampler.sample()
            if plain is not None and getattr(value, "dtype", None) == plain.dtype:
                action[0][at] = value
            else:
                self.actions.write(action, at, value)
        return action


def _seed_both(space: Space[Any], sampler: Space[Any], seed: int) -> None:
    """Seeding costs as much as two quick steps. Where a generator is all that it sets, copying that is cheaper."""
    space.seed(seed)
    if type(space) is type(sampler) and type(space) in (spaces.Discrete, spaces.Box):
        own, other = sampler.np_random.bit_generator, space.np_random.bit_generator
        if type(own) is type(other):
            own.state = other.state
            return
    sampler.seed(seed)


def _copy_row(source: list[np.ndarray], target: list[np.ndarray], at: int) -> None:
    if source is not target:
        for column, into in zip(source, target, strict=True):
            into[at] = column[at]
