"""`SerialGroup`: ordinary envs, stepped one after another."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner import seeds as seeding
from mprunner.envs import compatibility, log_calls, masks, rewards
from mprunner.envs.adapter import Shortcut, Totals, env_adapters
from mprunner.envs.agents import agents_in
from mprunner.envs.episode_stats import MIXED, EpisodeStatsTracker
from mprunner.envs.group import BatchRecorder, EnvGroup, EpisodeConfig, Recorder, Step
from mprunner.envs.inputs import rows_of
from mprunner.envs.log import EnvLog
from mprunner.envs.losses import LOST, Guard, Losses, TruncatingGuard
from mprunner.envs.sampling import Sampler
from mprunner.infos import entries
from mprunner.infos.asked import AskedInfos
from mprunner.spaces.casting import as_flag, as_rewards, blame, mismatch
from mprunner.spaces.codec import Codec, copy_of, require_alike
from mprunner.spaces.rows import MISFITS, RowWriters, full_writers

_SAME_STEP, _NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
_STEPS_TO_SHORTEN = 16  # fewer do not repay a look at the wrappers
_MOST_STEPS_TO_FINISH = 100_000  # a game that an earlier call has left
_BY_ENV = ("done", "returns", "lengths", "reported", "reset_infos")


def _stepper(step: Callable[[Any], Any]) -> tuple[Any, None]:
    """Return an env's `step` in the form of a `Shortcut` that skips no wrapper."""
    return SimpleNamespace(step=step), None


class SerialGroup(EnvGroup):
    """Steps ordinary Gymnasium envs one after another. In its methods, `at` is an env's index in this group."""

    def __init__(self, envs: list[Any], offset: int, rules: EpisodeConfig, beating: Callable[[Any], Any]) -> None:
        """Take over `envs`, the first of which has the index `offset` among all envs.

        `beating` wraps each env's `step` and `reset`, so that each call shows that the worker makes progress.
        """
        span = range(offset, offset + len(envs))
        super().__init__(envs, span, rules, envs[0].observation_space, copy_of(envs[0].action_space))
        self.returns, self.lengths = [0.0] * self.width, [0] * self.width
        self._beating = beating
        self._guards: list[Guard] = []  # with `on_env_error="restart"`
        self._resets = [beating(compatibility.reset_of(env)) for env in envs]
        self._own_steppers = [_stepper(beating(env.step)) for env in envs]
        self._steppers = self._own_steppers.copy()  # the same, except after `cut_short`
        self.shortened: list[Any] | None = None  # what `find_shortcuts` has kept
        self._mask_methods: list[Callable[[], Any]] = []  # found on first use
        self._keeps_scores = True
        self._reset_early: set[int] = set()  # envs that count as done, although their next episode is ready
        self.last_infos: list[Any] = [{} for _ in envs]  # those that came with `obs`
        self.trackers = [EpisodeStatsTracker(env) for env in envs]
        self.has_tallies, self._is_tallying = any(tracker.tally for tracker in self.trackers), False
        self._has_agents = agents_in(self.observations.space) is not None
        if self._has_agents:
            for env in envs:
                env.max_steps = rules.max_steps
        self._sampled = self.actions.empty(self.width)
        self._obs_writers = RowWriters(self.observations, self.obs)

    @functools.cached_property
    def _samplers(self) -> list[Sampler]:
        """Each env's source of random actions, made on first use, since a vector env needs none."""
        return [Sampler(env) for env in self.envs]

    def survive_errors(self, losses: Losses, remake: Callable[[int], None], truncates: bool) -> None:
        """Guard each env, so that an env which raises is made anew.

        Args:
            losses: The worker's count of the envs that have failed.
            remake: A function that makes env `at` anew, and passes the new env to `replace_env`.
            truncates: Whether a failed step ends its episode as truncated, as in a vector env. Otherwise the step is
                left out.
        """
        for at, env in enumerate(self.envs):
            name, remake_it = f"env {self.offset + at}", functools.partial(remake, at)
            if truncates:
                guard: Guard = TruncatingGuard(name, losses, remake_it, functools.partial(self.copy_of_obs, at))
            else:
                guard = Guard(name, losses, remake_it, functools.partial(self._seed_after_loss, at))
            guard.watch(env, self._own_steppers[at][0].step, self._resets[at])
            self._guards.append(guard)
            self._resets[at], self._steppers[at] = guard.reset, _stepper(guard.step)
        self._own_steppers = self._steppers.copy()

    def replace_env(self, at: int, env: Any, log: EnvLog | None) -> None:
        self.envs[at], self.trackers[at] = env, EpisodeStatsTracker(env)
        self.trackers[at].set_tallying(self._is_tallying)
        if self.plays_whole_games:
            self._undo_scoring.enter_context(self.trackers[at].scoring())
        self._samplers[at] = Sampler(env, self._samplers[at].space, self._samplers[at].position())
        self.set_log(at, log)
        if self.plays_whole_games and log is not None:
            log.note("begin_scoring")

    def _connect(self, at: int) -> None:
        env, log = self.envs[at], self.logs.get(at)
        step, reset = self._beating(env.step), self._beating(compatibility.reset_of(env))
        if log is not None:
            step, reset = log.stepping(step), log.resetting(reset)
        if self._guards:
            self._guards[at].watch(env, step, reset)
        else:
            self._resets[at] = reset
            self._steppers[at] = self._own_steppers[at] = _stepper(step)

    def _seed_sampler(self, at: int, seed: int) -> None:
        self.logged(at, self._samplers[at].seed, log_calls.seed_actions, seed)(seed)

    def copy_of_obs(self, at: int) -> Any:
        return copy.deepcopy(self.observations.join([column[at] for column in self.obs]))

    def _seed_after_loss(self, at: int) -> int:
        """Return a seed for an env that has failed. It follows from the env's last seed, so no episode comes twice."""
        (seed,) = seeding.again([self._samplers[at].position()[0]], "lost", 1)
        self._seed_sampler(at, seed)
        return seed

    def keep_no_scores(self) -> None:
        """Stop tracking episode returns. A vector env calls this, because it leaves such statistics to wrappers."""
        self._keeps_scores = False
        for tracker in self.trackers:
            tracker.watches_resets = False

    def require_alike(self) -> None:
        """Raise unless the observations and actions of all envs fit the same columns."""
        for index, env in enumerate(self.envs[1:], self.offset + 1):
            require_alike(self.observations, Codec(env.observation_space, "obs"), self.offset, index)
            require_alike(self.actions, Codec(env.action_space, "action"), self.offset, index)

    def reset(self, which: Sequence[int], seeds: Sequence[int] | None, options: Sequence[Any]) -> None:
        needed_reset, self.needs_reset = self.needs_reset, True
        wanted: dict[int, dict[str, Any]] = {}

        def prepared() -> Iterator[tuple[int, dict[str, Any]]]:
            """Seed each env's space just before its reset, since envs of one class may share that space."""
            for position, at in enumerate(which):
                wanted[at] = {} if options[position] is None else {"options": copy.deepcopy(options[position])}
                if seeds is not None:
                    wanted[at]["seed"] = seeds[position]
                    self._seed_sampler(at, seeds[position])
                if self.plays_whole_games:
                    self.logged(at, self.trackers[at].give_up_game, log_calls.give_up_game)()
                if wanted[at] or at not in self._reset_early:
                    yield at, wanted[at]

        for at, info in self.reset_envs(prepared()):
            # A later call's policy may ask for this info, and by then the env may have changed it.
            self.last_infos[at] = entries.numbers_and_text(info) if info else {}
            if self.plays_whole_games and not self.trackers[at].game_is_new:
                self.on_env(at, self._finish_game, at, wanted[at])
        for at in which:
            self._reset_early.discard(at)
            self.done[at] = False
        self.starting[:] = sorted({*self.starting, *which})
        self.needs_reset = needed_reset and len(which) < self.width

    def _finish_game(self, at: int, keywords: Mapping[str, Any]) -> None:
        """Play random actions until a reset with `keywords` begins a new game, and not just the game's next life.

        An unknown wrapper that splits a game into episodes offers no other way to end the game.
        """
        for _ in range(_MOST_STEPS_TO_FINISH):
            if any(self.step_of(at)(self._samplers[at].next_space().sample())[2:4]):
                if "seed" in keywords:
                    self._seed_sampler(at, keywords["seed"])
                self.restart(at, self.obs, keywords)
                if self.trackers[at].game_is_new:
                    return
        raise RuntimeError(f"evaluate: expected a reset to reach the monitor within {_MOST_STEPS_TO_FINISH} steps")

    def reset_env(self, at: int, keywords: Mapping[str, Any]) -> Any:
        """Call one env's `reset` with exactly these keywords. Returns its info."""
        return self.on_env(at, self.restart, at, self.obs, keywords)

    def reset_envs(self, wanted: Iterable[tuple[int, Mapping[str, Any]]]) -> Iterator[tuple[int, Any]]:
        """Reset each env in `wanted` with its keywords, and yield its index and info before the next env is reset."""
        for at, keywords in wanted:
            yield at, self.reset_env(at, keywords)

    def call_reset(self, at: int, keywords: Mapping[str, Any] | None) -> Any:
        """Return what one env's `reset` does."""
        tracker = self.trackers[at]
        if self.reset_options is not None and (options := self.reset_options[at]) is not None:
            keywords = {**(keywords or {}), "options": copy.deepcopy(options)}
        if tracker.watches_resets:
            tracker.before_reset()
        result = self._resets[at](**keywords) if keywords else self._resets[at]()
        if tracker.watches_resets:
            tracker.after_reset()
        return result

    def restart(self, at: int, out: list[np.ndarray], keywords: Mapping[str, Any] | None = None) -> Any:
        """Reset one env, write its observation into `out`, and return its info."""
        began = perf_counter()
        result = self.call_reset(at, keywords)
        self.reset_seconds += perf_counter() - began
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise mismatch("reset", "(obs, info)", result)
        if out is self._obs_writers.columns:
            self._obs_writers.write(at, result[0])
        else:
            self.observations.write(out, at, result[0])
        if self.rules.info_paths:
            self.reset_infos[at] = entries.pick(result[1], self.rules.info_paths)
        self.last_infos[at] = result[1] if self.asked_infos is None else self.asked_infos.keep(at, result[1])
        self.returns[at] = 0.0
        self.lengths[at] = 0
        self.reported[at] = None
        self.done[at] = False
        self._steppers[at] = self._own_steppers[at]
        return result[1]

    def restart_unsaved(self, envs: Sequence[int], seeds: Sequence[int]) -> None:
        """Start new episodes in the `envs` that a checkpoint could not hold.

        An env that was done still counts as done. Its next plain reset is skipped, so that it plays the episode that
        was started here.
        """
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
        self._obs_writers = RowWriters(self.observations, self.obs)
        self._reset_early.clear()
        for guard in self._guards:
            guard.is_new = False
        self.last_infos[:] = state["last_infos"]
        self._samplers = list(map(Sampler, self.envs, state["samplers"], state["sampler_positions"]))
        for at, tracker in enumerate(self.trackers):
            tracker.restore(state["scorekeepers"][at])

    def row(self, at: int) -> dict[str, Any]:
        """Return the group's records of one env, without the env. They share its arrays, so pickle them at once."""
        return {name: getattr(self, name)[at] for name in _BY_ENV} | {
            "columns": [
                column[at : at + 1] if column.dtype.hasobject else column[at : at + 1].tobytes()  # is quicker to pickle
                for column in (*self.obs, *self.last_action, self.last_reward)
            ],
            "is_starting": at in self.starting,
            "is_reset_early": at in self._reset_early,
            "last_info": entries.numbers_and_text(self.last_infos[at]),
            "sampler": self._samplers[at].row(),
            "tracker": self.trackers[at].state(),
        }

    def set_row(self, at: int, row: Mapping[str, Any], has_same_layers: bool) -> None:
        """Give env `at` the records that `row` returned. Call this after the env itself has been loaded."""
        for name in _BY_ENV:
            getattr(self, name)[at] = row[name]
        for column, value in zip((*self.obs, *self.last_action, self.last_reward), row["columns"], strict=True):
            is_bytes = type(value) is bytes
            column[at : at + 1] = np.ndarray((1, *column.shape[1:]), column.dtype, value) if is_bytes else value
        self.starting[:] = sorted({*self.starting} - {at} | ({at} if row["is_starting"] else set()))
        (self._reset_early.add if row["is_reset_early"] else self._reset_early.discard)(at)
        self.lost.discard(at)
        self.last_infos[at] = row["last_info"]
        self._samplers[at].set_row(*row["sampler"])
        self.trackers[at].restore(row["tracker"], has_same_layers)
        if self._guards:
            self._guards[at].is_new = False
        self.forget_methods()

    def leave_all_but(self, playing: Sequence[int]) -> None:
        """Mark every env that is not in `playing` as done, without calling that env.

        The policy still gets a full batch, so each such env shows the observation of the first playing env.
        """
        for at in set(range(self.width)).difference(playing):
            self.done[at] = True
            for column in self.obs:
                column[at] = column[playing[0] if playing else 0]
        self.needs_reset = False

    def cut_short(self, at: int, obs: Any, ended: bool, info: Any) -> None:
        """Let a new env take over the episode of a lost env, whose last observation was `obs`.

        Unless that episode had `ended`, the next step does not call env `at`, and truncates the episode with `info`.
        """
        self.observations.write(self.obs, at, obs)
        self.done[at] = ended
        self._steppers[at], self.shortened = _stepper(lambda _: (obs, 0.0, False, True, info)), None

    def bind(self, recorder: BatchRecorder, mode: AutoresetMode) -> Step:
        is_long = recorder.action and len(recorder.action[0]) >= _STEPS_TO_SHORTEN
        steppers = self.shortened or (self.find_shortcuts() if is_long else None)
        return self.bind_from(0, self.actions.row_reader(recorder.action), recorder, mode, steppers)

    def find_shortcuts(self) -> list[Any] | None:
        """Return a stepper for each env, which skips the env's wrappers where an adapter knows a `Shortcut`.

        The result is None if no env has a shortcut. If every env has one, the list is kept until `forget_shortcuts`.
        """
        shortcuts: dict[int, Shortcut] = {}
        for adapter in env_adapters("shortcuts"):
            shortcuts |= adapter.shortcuts([env.step for env, _ in self._steppers])
        steppers = [tuple(shortcuts.get(at, own)) for at, own in enumerate(self._steppers)] if shortcuts else None
        self.shortened = steppers if len(shortcuts) == self.width else None
        return steppers

    def step_of(self, at: int) -> Callable[[Any], Any]:
        """Return the function that takes the next step of env `at`."""
        return self._steppers[at][0].step  # type: ignore[no-any-return]

    def forget_shortcuts(self) -> None:
        self.shortened = None

    def bind_from(
        self,
        first: int,
        actions: Callable[[int], Iterable[Any]],
        recorder: Recorder,
        mode: AutoresetMode,
        steppers: list[Any] | None = None,
    ) -> Step:
        """Return the function `step(t)`, which steps the envs one after another and records what they give.

        Args:
            first: The index of the first env to step.
            actions: A function that returns step t's actions, for env `first` and as many following envs as should
                step.
            recorder: Takes the observations, rewards, infos and ends of episodes.
            mode: When an env whose episode has ended is reset. With autoreset disabled, such an env keeps its last
                observation and earns nothing.
            steppers: The result of `find_shortcuts`, or None to step each env through all its wrappers.
        """
        envs, own = steppers or self._steppers, self._obs_writers
        done, returns, lengths, starting = self.done, self.returns, self.lengths, self.starting
        last_infos, max_steps = self.last_infos, self.rules.max_steps
        begin_step, add_reward, add_info = recorder.begin_step, recorder.rewards.append, recorder.add_info
        read_reward = self._reward_reader()
        keep_info = None if self.asked_infos is None else self.asked_infos.keep

        def step(t: int) -> None:
            self.needs_reset = True
            out = begin_step(t)
            if starting:
                starting.clear()
            writers = own.each if out is own.columns else full_writers(self.observations, out)
            at, terminated, truncated = first, False, False
            try:
                for at, action in enumerate(actions(t), first):
                    if done[at]:
                        add_reward(0.0)
                        if mode is _NEXT_STEP:
                            recorder.add_reset(t, at, self.restart(at, out), None)
                        continue
                    env, counts = envs[at]
                    obs, reward, terminated, truncated, info = env.step(action)
                    if counts is not None:  # of the wrappers that a `Shortcut` has passed
                        values, count, limit = counts
                        values[count] = elapsed = values[count] + 1
                        if elapsed >= values[limit]:
                            truncated = True
                    try:
                        writers[at](obs)
                    except MISFITS:
                        if out is not own.columns or not own.is_quick[at]:
                            raise
                        own.write_in_full(at, obs)
                    if type(reward) is not float:
                        reward = float(reward) if type(reward) is np.float64 else read_reward(reward)
                    add_reward(reward)
                    returns[at] += reward
                    lengths[at] = length = lengths[at] + 1
                    last_infos[at] = info if keep_info is None else keep_info(at, info)
                    if add_info is not None and info:
                        add_info(t, at, info)
                    if terminated or truncated or length >= max_steps:
                        self._end_episode(t, at, obs, terminated, truncated, info, out, recorder, mode)
            except Exception as error:
                self._blame_step(error, at, terminated, truncated)
                raise

        return step

    def _reward_reader(self) -> Callable[[Any], Any]:
        """Return the function that converts a reward which is not a float. A vector env accepts any array."""
        if self.reward_shape:
            return functools.partial(rewards.as_vector, self.reward_shape)
        return rewards.as_number if self._keeps_scores else as_rewards

    def _end_episode(
        self,
        t: int,
        at: int,
        obs: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
        out: list[np.ndarray],
        recorder: Recorder,
        mode: AutoresetMode,
    ) -> None:
        """Record the end of an episode, and reset the env if `mode` says so.

        A flag that is not a bool is converted first, and the episode goes on if both flags turn out to be false.
        """
        is_too_long, tracker = self.lengths[at] >= self.rules.max_steps, self.trackers[at]
        if type(terminated) is not bool or type(truncated) is not bool:
            if terminated is LOST:
                self._lose_episode(t, at, out, recorder, mode)
                return
            terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
            if not (terminated or truncated or is_too_long):
                return
        if self._keeps_scores:
            self.reported[at] = tracker.ended(info, (self.returns[at], self.lengths[at]), terminated)
            if self.plays_whole_games and not is_too_long and self._plays_on(at, terminated, out):
                return
        recorder.add_end(t, at, terminated, truncated or is_too_long)
        if mode is _SAME_STEP:
            recorder.add_final(t, at, obs, out)
            reset_info = self.restart(at, out)
            # The score is read only now, since some monitors count a game at its reset.
            recorder.add_reset(t, at, reset_info, tracker.score)
            self.starting.append(at)
        else:
            self.done[at] = True

    def _lose_episode(self, t: int, at: int, out: list[np.ndarray], recorder: Any, mode: AutoresetMode) -> None:
        """Record that a step has failed. The step does not count, so its episode has no last row."""
        self.lengths[at] -= 1
        if mode is _SAME_STEP:
            recorder.add_gap(t, at)
            self.restart(at, out)
            self.starting.append(at)
        else:
            self.done[at] = True
            self.lost.add(at)

    def _blame_step(self, error: Exception, at: int, terminated: Any, truncated: Any) -> None:
        """Add a note that names the env to `error`. If the env's flags were arrays, raise an error about the flags."""
        if type(error) in (ValueError, RuntimeError):
            self.on_env(at, as_flag, terminated, "terminated")
            self.on_env(at, as_flag, truncated, "truncated")
        blame(error, f"env {self.offset + at}")

    def _plays_on(self, at: int, terminated: bool, out: list[np.ndarray]) -> bool:
        """Reset an env whose episode may have been only one life of a game, and return whether the game goes on."""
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

    def _begin_scoring(self, undo: contextlib.ExitStack) -> None:
        self._undo_scoring = undo
        for tracker in self.trackers:
            undo.enter_context(tracker.scoring())

    def set_tallying(self, is_on: bool) -> None:
        self._is_tallying = is_on
        for tracker in self.trackers:
            tracker.set_tallying(is_on)

    def seed_samplers(self, which: Sequence[int], seeds: Sequence[int]) -> None:
        for at, seed in zip(which, seeds, strict=True):
            self._seed_sampler(at, seed)

    def game_totals(self, at: int) -> Totals:
        """Return the return and length of an env's game. A monitor's figures count, also for a game cut short."""
        monitor = self.trackers[at].monitor
        if monitor is None and self.trackers[at].spans_episodes:
            raise ValueError(MIXED)
        return self.totals(at) if monitor is None or self.reported[at] else monitor.running()

    def sample(self) -> list[np.ndarray]:
        """Return a random action for each env. Every call writes into the same arrays."""
        action, plain, at = self._sampled, self.actions.plain, 0
        try:
            for at, sampler in enumerate(self._samplers):
                space = sampler.next_space()
                # An env that has been made anew knows of no agents before its reset.
                asks_env = self._has_agents and not (self._guards and self._guards[at].is_new)
                value = self.envs[at].sample_action(space) if asks_env else space.sample()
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

    def ask_for_infos(self, keys: list[Any]) -> None:
        self.asked_infos = AskedInfos(keys, self.last_infos) if keys else None

    def info_values(self, key: str) -> Any:
        if self.asked_infos is not None and key in self.asked_infos.columns:
            return self.asked_infos.columns[key]
        if "." in key:
            return [entries.entry(info, key) for info in self.last_infos]
        return [info.get(key, ...) if isinstance(info, dict) else ... for info in self.last_infos]

    def _find_mask_methods(self) -> list[Callable[[], Any]]:
        return [self.logged(at, masks.method_of(env), masks.called_on) for at, env in enumerate(self.envs)]

    def called_masks(self) -> list[Any]:
        if not self._mask_methods:
            self._mask_methods = self._find_mask_methods()
        found: list[Any] = []
        try:
            for method, done in zip(self._mask_methods, self.done):  # noqa: B905
                found.append(... if done else method())
        except Exception as error:
            blame(error, f"env {self.offset + len(found)}")
            raise
        return found

    def forget_methods(self) -> None:
        self._mask_methods, self.shortened = [], None

    def may_have_lost(self, key: str) -> bool:
        holders = [
            value if isinstance(value, np.ndarray | list | dict) else info
            for info, value in zip(self.last_infos, self.info_values(key), strict=True)
            if value is not ...
        ]
        return len(set(map(id, holders))) < len(holders)
