"""A runner's envs, stepped together."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mprunner import seeds as seeding
from mprunner.envs import adapters
from mprunner.envs.casting import as_reward, mismatch
from mprunner.envs.spaces import Codec, require_alike
from mprunner.envs.tape import Tape
from mprunner.errors import SpaceMismatch

_MONITORS = ("RecordEpisodeStatistics", "Monitor")


@dataclass(frozen=True)
class Rules:
    """What every group of a runner goes by."""

    max_steps: int
    info_paths: tuple[tuple[Any, ...], ...] = ()


class Group:
    """Envs `offset` to `offset + width - 1`, with their latest observations and running episodes."""

    returns: Any  # of each env's running or just ended episode
    lengths: Any

    def __init__(self, envs: list[Any], offset: int, width: int, rules: Rules, spaces: tuple[Any, Any]) -> None:
        self.envs, self.offset, self.width, self.rules = envs, offset, width, rules
        self.span = slice(offset, offset + width)
        self.observations, self.actions = Codec(spaces[0], "obs"), Codec(spaces[1], "action")
        self.obs = self.observations.empty(width)
        self.done = [False] * width  # ended and not reset
        self.starting: Any = []  # the envs whose next step begins an episode
        self.reported: list[tuple[float, int] | None] = [None] * width  # by the env, for the episode just ended
        self.monitored = [any(type(layer).__name__ in _MONITORS for layer in adapters.layers(env)) for env in envs]

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        """Start new episodes in the envs `which`, with one seed and one options for each."""
        raise NotImplementedError

    def step(self, action: list[np.ndarray], tape: Tape, step: int, out: list[np.ndarray], autoreset: bool) -> bool:
        """Step the envs that are not done, into row `step` of `tape`, with their observations into `out`.

        Returns whether any env can go on.
        """
        raise NotImplementedError

    def sample(self) -> list[np.ndarray]:
        """Random actions."""
        raise NotImplementedError

    def totals(self, at: int) -> tuple[float, int]:
        """The return and length of env `at`'s running or just ended episode."""
        return self.reported[at] or (float(self.returns[at]), int(self.lengths[at]))

    def close(self) -> None:
        """Close every env once, also when some of them raise."""
        envs, self.envs = self.envs, []
        with contextlib.ExitStack() as stack:
            for at in reversed(range(len(envs))):
                stack.callback(self.on_env, at, getattr(envs[at], "close", lambda: None))

    def on_env(self, at: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            self.blame(error, at)
            raise

    def blame(self, error: Exception, at: int | None = None) -> None:
        """Name env `at`, or all of the group, on `error`."""
        last = self.offset + self.width - 1
        name = f"envs {self.offset}-{last}" if at is None and self.width > 1 else f"env {self.offset + (at or 0)}"
        blame(error, name)


def blame(error: Exception, name: str) -> None:
    if type(error) is SpaceMismatch:
        error.args = (f"{name}: {error}",)
    with contextlib.suppress(AttributeError):  # a frozen dataclass takes no notes
        error.add_note(f"in {name}")


class SerialGroup(Group):
    """Ordinary envs, stepped one after another."""

    def __init__(self, envs: list[Any], offset: int, rules: Rules, beating: Callable[[Any], Any]) -> None:
        super().__init__(envs, offset, len(envs), rules, (envs[0].observation_space, envs[0].action_space))
        for at, env in enumerate(envs[1:], offset + 1):
            require_alike(self.observations, Codec(env.observation_space, "obs"), offset, at)
            require_alike(self.actions, Codec(env.action_space, "action"), offset, at)
        self.returns, self.lengths = [0.0] * self.width, [0] * self.width
        # Envs of one class may share a space, and then its stream would depend on who shares a worker.
        self.samplers = [copy.deepcopy(env.action_space) for env in envs]
        self._steps, self._resets = [beating(env.step) for env in envs], [beating(env.reset) for env in envs]
        plain = self.observations.plain
        self._plain = (None, None) if plain is None else (plain.dtype, plain.shape)

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        for position, at in enumerate(which):
            kwargs = {} if options[position] is None else {"options": copy.deepcopy(options[position])}
            if seeds is not None:
                kwargs["seed"] = seeds[position]
                for space in (self.envs[at].action_space, self.samplers[at]):
                    space.seed(seeding.for_actions(seeds[position]))
            self.on_env(at, self._reset, at, self.obs, kwargs)
            self.done[at] = False
        self.starting = sorted({*self.starting, *which})

    def _reset(self, at: int, out: list[np.ndarray], kwargs: dict[str, Any]) -> None:
        result = self._resets[at](**kwargs)
        if not isinstance(result, tuple) or len(result) != 2:
            raise mismatch("reset", "(obs, info)", result)
        self.observations.write(out, at, result[0])
        self.returns[at], self.lengths[at], self.reported[at] = 0.0, 0, None

    def step(self, action: list[np.ndarray], tape: Tape, step: int, out: list[np.ndarray], autoreset: bool) -> bool:
        if self.starting:
            for at in self.starting:
                tape.first[step, at] = True
            self.starting = []
        first, ndarray, (dtype, shape) = out[0] if out else None, np.ndarray, self._plain
        done, returns, lengths, steps = self.done, self.returns, self.lengths, self._steps
        max_steps, info_paths, add_reward = self.rules.max_steps, self.rules.info_paths, tape.rewards.append
        at = 0
        try:
            for at, value in enumerate(self.actions.rows(action)):
                if done[at]:
                    add_reward(0.0)
                    _copy_row(self.obs, out, at)
                    continue
                obs, reward, terminated, truncated, info = steps[at](value)
                if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    first[at] = obs  # type: ignore[index]
                else:
                    self.observations.write(out, at, obs)
                if type(reward) is not float:
                    reward = float(reward) if type(reward) is np.float64 else as_reward(reward)
                add_reward(reward)
                returns[at] += reward
                lengths[at] = length = lengths[at] + 1
                if info_paths:
                    self._record_info(tape, step, at, info)
                if terminated or truncated or length >= max_steps:
                    if terminated:
                        tape.terminated[step, at] = True
                    if truncated or length >= max_steps:
                        tape.truncated[step, at] = True
                    self._end(tape, step, at, out, info, bool(terminated or truncated), autoreset)
        except Exception as error:
            self.blame(error, at)
            raise
        return autoreset or not all(done)

    def _end(
        self, tape: Tape, step: int, at: int, out: list[np.ndarray], info: Any, own: bool, autoreset: bool
    ) -> None:
        episode = info.get("episode") if isinstance(info, dict) else None
        if isinstance(episode, dict) and "r" in episode and "l" in episode:
            reported = self.reported[at] = (as_reward(episode["r"]), int(as_reward(episode["l"])))
            self.monitored[at] = True
            tape.episodes.append((step, self.offset + at, *reported))
        elif not (own and self.monitored[at]):  # a monitor that stays silent saw only a life end
            tape.episodes.append((step, self.offset + at, self.returns[at], self.lengths[at]))
        if autoreset:
            tape.finals.append((step, slice(at, at + 1), [column[at : at + 1].copy() for column in out]))
            self._reset(at, out, {})
            self.starting.append(at)
        else:
            self.done[at] = True
            _copy_row(out, self.obs, at)

    def _record_info(self, tape: Tape, step: int, at: int, info: Any) -> None:
        for path in self.rules.info_paths:
            value = info
            for key in path:
                if not isinstance(value, dict) or key not in value:
                    break
                value = value[key]
            else:
                for depth in range(1, len(path)):
                    tape.add_info(path[:depth], step, at, {})
                tape.add_info(path, step, at, value)

    def sample(self) -> list[np.ndarray]:
        action = self.actions.empty(self.width)
        masked = getattr(self.envs[0], "sample_action", None) is not None
        for at, sampler in enumerate(self.samplers):
            value = self.envs[at].sample_action(sampler) if masked else sampler.sample()
            if self.actions.plain is not None and getattr(value, "dtype", None) == action[0].dtype:
                action[0][at] = value
            else:
                self.actions.write(action, at, value)
        return action


def _copy_row(source: list[np.ndarray], target: list[np.ndarray], at: int) -> None:
    if source is not target:
        for column, into in zip(source, target, strict=True):
            into[at] = column[at]
