"""Ordinary envs, stepped one after another."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner.envs import compatibility, masks
from mprunner.envs.adapter import Totals
from mprunner.envs.agents import agents_in
from mprunner.envs.episode_stats import EpisodeStatsTracker
from mprunner.envs.group import EnvGroup, EpisodeConfig, Recorder
from mprunner.envs.inputs import rows_of
from mprunner.envs.sampling import Sampler
from mprunner.infos import entries
from mprunner.spaces.casting import as_flag, as_reward, blame, mismatch
from mprunner.spaces.codec import Codec, copy_of, require_alike

_SAME_STEP, _NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
_MOST_STEPS_TO_FINISH = 100_000  # a game that an earlier call has left


class SerialGroup(EnvGroup):
    def __init__(self, envs: list[Any], offset: int, rules: EpisodeConfig, beating: Callable[[Any], Any]) -> None:
        """`beating` wraps each env's `step` and `reset`, to show that the worker makes progress."""
        span = range(offset, offset + len(envs))
        super().__init__(envs, span, rules, envs[0].observation_space, copy_of(envs[0].action_space))
        self.returns, self.lengths = [0.0] * self.width, [0] * self.width
        self._resets = [beating(compatibility.reset_of(env)) for env in envs]
        self._own_steps = [beating(env.step) for env in envs]
        self.steps = self._own_steps.copy()  # the same, except after `cut_short`
        self._reset_early: set[int] = set()  # envs that count as done, although their next episode is ready
        self.last_infos: list[Any] = [{} for _ in envs]  # those that came with `obs`
        self.trackers = [EpisodeStatsTracker(env) for env in envs]
        self._has_agents = agents_in(self.observations.space) is not None
        for env in envs if self._has_agents else ():
            env.max_steps = rules.max_steps
        self._sampled = self.actions.empty(self.width)
        plain = self.observations.plain
        self._plain = (None, None) if plain is None else (plain.dtype, plain.shape)

    @functools.cached_property
    def _samplers(self) -> list[Sampler]:
        """A vector env has no need of them."""
        return [Sampler(env) for env in self.envs]

    def keep_no_scores(self) -> None:
        """For a vector env, which leaves them to wrappers."""
        for tracker in self.trackers:
            tracker.watches_resets = False

    def require_alike(self) -> None:
        """Raise unless all envs' values fit the same columns."""
        for index, env in enumerate(self.envs[1:], self.offset + 1):
            require_alike(self.observations, Codec(env.observation_space, "obs"), self.offset, index)
            require_alike(self.actions, Codec(env.action_space, "action"), self.offset, index)

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        needed_reset, self.needs_reset = self.needs_reset, True
        for position, at in enumerate(which):
            keywords = {} if options[position] is None else {"options": copy.deepcopy(options[position])}
            if seeds is not None:
                keywords["seed"] = seeds[position]
                self._samplers[at].seed(seeds[position])
            if self.plays_whole_games:
                self.trackers[at].give_up_game()
            if keywords or at not in self._reset_early:
                # Nobody knows yet whether a policy will ask for it.
                self.last_infos[at] = entries.numbers_and_text(self.reset_env(at, keywords))
            if self.plays_whole_games and not self.trackers[at].game_is_new:
                self.on_env(at, self._finish_game, at, keywords)
            self._reset_early.discard(at)
            self.done[at] = False
        self.starting = sorted({*self.starting, *which})
        self.needs_reset = needed_reset and len(which) < self.width

    def _finish_game(self, at: int, keywords: Mapping[str, Any]) -> None:
        """Play at random until a reset with `keywords` begins a game. An unknown wrapper offers no other way."""
        for _ in range(_MOST_STEPS_TO_FINISH):
            if any(self.steps[at](self._samplers[at].next_space().sample())[2:4]):
                if "seed" in keywords:
                    self._samplers[at].seed(keywords["seed"])
                self.restart(at, self.obs, keywords)
                if self.trackers[at].game_is_new:
                    return
        raise RuntimeError(f"evaluate: expected a reset to reach the monitor within {_MOST_STEPS_TO_FINISH} steps")

    def reset_env(self, at: int, keywords: Mapping[str, Any]) -> Any:
        """Call one env's `reset` with exactly these keywords. Returns its info."""
        return self.on_env(at, self.restart, at, self.obs, keywords)

    def restart(self, at: int, out: list[np.ndarray], keywords: Mapping[str, Any] | None = None) -> Any:
        """Reset one env, write its observation into `out`, and return its info."""
        tracker = self.trackers[at]
        if tracker.watches_resets:
            tracker.before_reset()
        result = self._resets[at](**keywords) if keywords else self._resets[at]()
        if tracker.watches_resets:
            tracker.after_reset()
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise mismatch("reset", "(obs, info)", result)
        obs = result[0]
        if type(obs) is np.ndarray and obs.dtype is self._plain[0] and obs.shape == self._plain[1]:
            out[0][at] = obs
        else:
            self.observations.write(out, at, obs)
        if self.rules.info_paths:
            self.reset_infos[at] = entries.pick(result[1], self.rules.info_paths)
        self.last_infos[at] = entries.numbers_and_text(result[1]) if self.copies_infos else result[1]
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

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "sampler_positions": [sampler.position() for sampler in self._samplers],
            "samplers": [sampler.space for sampler in self._samplers],
            "last_infos": [entries.numbers_and_text(info) for info in self.last_infos],
            "scorekeepers": [tracker.state() for tracker in self.trackers],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._reset_early.clear()
        self.last_infos[:] = state["last_infos"]
        self._samplers = list(map(Sampler, self.envs, state["samplers"], state["sampler_positions"]))
        for at, tracker in enumerate(self.trackers):
            tracker.restore(state["scorekeepers"][at])

    def leave_out(self, envs: range) -> None:
        """Have `envs` count as done without touching them, once all others are reset. They show what the first does."""
        for at in envs:
            self.done[at] = True
            for column in self.obs:
                column[at] = column[0]
        self.needs_reset = False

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
        terminated = truncated = False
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
                    self.last_infos[at] = entries.numbers_and_text(info) if self.copies_infos else info
                if wants_infos and info:
                    recorder.add_info(at, info)
                if terminated or truncated or is_too_long:
                    self.end_episode(at, (obs, reward, terminated, truncated, info), is_too_long, out, recorder, mode)
        except Exception as error:
            self.blame_step(error, at, terminated, truncated)
            raise

    def end_episode(
        self,
        at: int,
        step: tuple[Any, ...],
        is_too_long: bool,
        out: list[np.ndarray],
        recorder: Recorder,
        mode: AutoresetMode,
    ) -> None:
        """After a `step` whose flags look true, or which has made the episode too long."""
        obs, _, terminated, truncated, info = step
        if type(terminated) is not bool or type(truncated) is not bool:
            terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
            if not (terminated or truncated or is_too_long):
                return
        if recorder.wants_episodes:
            self.note_end(at, info, terminated)
            if self.plays_whole_games and not is_too_long and self._plays_on(at, terminated, out):
                return
        recorder.add_end(at, terminated, truncated or is_too_long)
        if mode is _SAME_STEP:
            recorder.add_final(at, obs, out)
            recorder.add_reset(at, self.restart(at, out))
            self.starting.append(at)
            if recorder.wants_episodes and (score := self.trackers[at].score):
                recorder.add_episode(at, *score)
        else:
            self.done[at] = True
            _copy_row(out, self.obs, at)

    def blame_step(self, error: Exception, at: int, terminated: Any, truncated: Any) -> None:
        """Name the env on `error`. If the last flags are arrays, which have no truth value, raise that instead."""
        if type(error) in (ValueError, RuntimeError):
            self.on_env(at, as_flag, terminated, "terminated")
            self.on_env(at, as_flag, truncated, "truncated")
        blame(error, f"env {self.offset + at}")

    def note_end(self, at: int, info: Any, terminated: bool) -> None:
        """Once env `at` has been reset after this, its keeper has the `score` to report, if there is any."""
        self.reported[at] = self.trackers[at].ended(info, (self.returns[at], self.lengths[at]), terminated)

    def _plays_on(self, at: int, terminated: bool, out: list[np.ndarray]) -> bool:
        """Reset an env whose game may not be over. Returns whether that goes on."""
        tracker = self.trackers[at]
        if not (tracker.in_doubt and (terminated or tracker.lives)):
            return False
        so_far: Totals = self.returns[at], self.lengths[at]
        self.restart(at, out)
        self.returns[at], self.lengths[at] = so_far
        if tracker.game_is_new:
            self.reported[at] = tracker.score
            return False
        self.starting.append(at)
        return True

    def mixes_games(self, at: int) -> bool:
        return self.trackers[at].spans_episodes

    def game_totals(self, at: int) -> Totals:
        """`totals` after `plays_whole_games`, which are the monitor's also for a game that was cut short."""
        monitor = self.trackers[at].monitor
        return self.totals(at) if monitor is None or self.reported[at] else monitor.running()

    def _pass_over(self, at: int, out: list[np.ndarray], recorder: Recorder, mode: AutoresetMode) -> None:
        """Spend a step on an env whose episode is over."""
        if mode is _NEXT_STEP:
            recorder.add_reset(at, self.restart(at, out))
        else:
            _copy_row(self.obs, out, at)

    def sample(self) -> list[np.ndarray]:
        """The arrays are the same ones on every call."""
        action, plain, at = self._sampled, self.actions.plain, 0
        try:
            for at, sampler in enumerate(self._samplers):
                space = sampler.next_space()
                value = self.envs[at].sample_action(space) if self._has_agents else space.sample()
                if plain is not None and getattr(value, "dtype", None) == plain.dtype:
                    action[0][at] = value
                else:
                    self.actions.write(action, at, value)
        except Exception as error:
            blame(error, f"env {self.offset + at}")
            raise
        return action

    def sample_legal(self, legal: Any) -> list[np.ndarray]:
        for at, (sampler, mask) in enumerate(zip(self._samplers, rows_of(legal, self.width), strict=True)):
            value = self.on_env(at, masks.sample, self.on_env(at, sampler.next_space), mask)
            self.actions.write(self._sampled, at, value)
        return self._sampled

    def idle(self) -> Sequence[int]:
        return [at for at, done in enumerate(self.done) if done] if True in self.done else ()

    def info_values(self, key: str) -> list[Any]:
        return [entries.entry(info, key) for info in self.last_infos]

    def called_masks(self) -> list[Any]:
        return [... if self.done[at] else self.on_env(at, masks.called_on, env) for at, env in enumerate(self.envs)]

    def may_have_lost(self, key: str) -> bool:
        holders = [
            value if isinstance(value, np.ndarray | list | dict) else info
            for info, value in zip(self.last_infos, self.info_values(key), strict=True)
            if value is not ...
        ]
        return len(set(map(id, holders))) < len(holders)


def _copy_row(source: list[np.ndarray], target: list[np.ndarray], at: int) -> None:
    if source is not target:
        for column, into in zip(source, target, strict=True):
            into[at] = column[at]
