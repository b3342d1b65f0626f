"""An episode's true return and length, which a monitor may know better than the rewards that reach the runner.

A *game* is an episode as the monitor sees it. A wrapper outside the monitor may end an episode within
a game, as one-life Atari does, or cut a game short, as a time limit does. Either way the monitor
stays silent. What tells them apart is whether the next reset reaches the monitor.
"""

from __future__ import annotations

import itertools
from typing import Any, Protocol, TypeAlias

from mprunner.envs import known, wrappers
from mprunner.libraries import loaded_types
from mprunner.spaces.casting import as_reward

Totals: TypeAlias = tuple[float, int]
"""A return and a length."""

KEY = "episode"
_STEADY = ("gymnasium.", "stable_baselines3.", "ale_py.")
_GYMNASIUM_MONITOR = ("gymnasium.wrappers.common", "RecordEpisodeStatistics")


class Monitor(Protocol):
    layer: Any
    key: Any  # of its report in the info

    def start(self) -> object:
        """An object that is replaced whenever the monitor is reset."""

    def games(self) -> int:
        """How many it has seen end."""

    def running(self) -> Totals:
        """Of the present game, also once that has ended."""

    def last(self) -> Totals | None:
        """Of the last game that has ended, if it remembers."""


class _GymnasiumMonitor:
    def __init__(self, layer: Any) -> None:
        self.layer, self.key = layer, layer._stats_key

    def start(self) -> object:
        return self.layer.episode_start_time

    def games(self) -> int:
        return int(self.layer.episode_count)

    def running(self) -> Totals:
        return as_reward(self.layer.episode_returns), int(self.layer.episode_lengths)

    def last(self) -> Totals | None:
        layer = self.layer
        return (as_reward(layer.return_queue[-1]), int(layer.length_queue[-1])) if layer.return_queue else None


class _Sb3Monitor:
    key = KEY

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def start(self) -> object:
        return self.layer.rewards

    def games(self) -> int:
        return len(self.layer.episode_returns)

    def running(self) -> Totals:
        return sum(self.layer.rewards), len(self.layer.rewards)

    def last(self) -> Totals | None:
        return self.layer.episode_returns[-1], self.layer.episode_lengths[-1]


def monitor_of(layers: list[Any]) -> Monitor | None:
    """The outermost monitor that reports under the usual key, or else the innermost under any."""
    gymnasium, sb3 = loaded_types(_GYMNASIUM_MONITOR), loaded_types(known.SB3_MONITOR)
    layers = [layer for layer in layers if isinstance(layer, gymnasium + sb3)]
    monitors: list[Monitor] = [_Sb3Monitor(one) if isinstance(one, sb3) else _GymnasiumMonitor(one) for one in layers]
    return next((monitor for monitor in monitors if monitor.key == KEY), monitors[-1] if monitors else None)


def sees_whole_games(env: Any) -> bool:
    """Whether the env's monitor lies inside every one-life wrapper that is known by type."""
    monitor = monitor_of(wrappers.layers(env))
    return monitor is not None and not _one_life_wrappers(wrappers.layers(monitor.layer))


def _one_life_wrappers(layers: list[Any]) -> list[Any]:
    kinds = loaded_types(known.ONE_LIFE)
    return [layer for layer in layers if isinstance(layer, kinds)]


def report_in(info: Any, key: Any = KEY) -> Totals | None:
    """A monitor's figures. An env may well use the key for something else, such as the episode's number."""
    report = info.get(key) if isinstance(info, dict) else None
    if not (isinstance(report, dict) and "r" in report and "l" in report):
        return None
    try:
        return as_reward(report["r"]), int(as_reward(report["l"]))
    except (ValueError, OverflowError):
        return None


class EpisodeStatsTracker:
    """For one env. Tell it when an episode has `ended`, and call `before_reset` and `after_reset` around each reset."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._look()
        self.game_is_new = True  # whether the last reset began a game
        self.in_doubt = False  # whether the episode has ended, and only the next reset can show if its game has
        self.score: Totals | None = None  # to report, once that is settled
        # Of a monitor that is not known by type, only the reports show.
        self.unreported = 0  # steps in the episodes since the last report
        self.spans_episodes = False  # whether a report has covered several episodes
        self._before: tuple[object, int, Totals] | None = None

    def _look(self) -> None:
        layers = wrappers.layers(self._env)
        self.monitor = monitor_of(layers)
        self.lives = _one_life_wrappers(layers)
        # Only a user's own wrapper may put another env, with another monitor, in place of the one inside it.
        self._links = [pair for pair in itertools.pairwise(layers) if not type(pair[0]).__module__.startswith(_STEADY)]
        self.watches_resets = bool(self._links) or self.monitor is not None

    def ended(self, info: Any, own: Totals, terminated: bool) -> Totals | None:
        """Returns the monitor's figures for the episode, if it has any. `own` are the runner's."""
        monitor = self.monitor
        report = report_in(info, KEY if monitor is None else monitor.key) if info else None
        if monitor is not None:
            self.score, self.in_doubt = report, report is None
            return monitor.running() if report is None and self.game_is_new and not terminated else report
        if report is not None:
            self.spans_episodes |= self.unreported > 0 and report[1] >= self.unreported + own[1]
            self.score, self.unreported = report, 0
        else:
            self.score = None if self.spans_episodes and terminated else own
            self.unreported = self.unreported + own[1] if terminated else 0
        return report

    def give_up_game(self) -> None:
        """Have the next reset begin a game, where the one-life wrapper is known and the monitor allows that."""
        if self.lives and self.monitor is not None and not known.reset_has_side_effects([self.monitor.layer]):
            for layer in self.lives:
                layer.was_real_done = True

    def before_reset(self) -> None:
        monitor = self.monitor
        self._before = None if monitor is None else (monitor.start(), monitor.games(), monitor.running())

    def after_reset(self) -> None:
        monitor, before, self._before = self.monitor, self._before, None
        for layer, inner in self._links:
            if wrappers.inside(layer) is not inner:
                self._look()
                break
        if monitor is None or before is None:
            self.game_is_new = True
            return
        start, games, running = before
        self.game_is_new = (
            monitor.start() is not start or self.monitor is None or self.monitor.layer is not monitor.layer
        )
        if self.in_doubt and self.game_is_new:
            # A one-life wrapper's reset takes a step, which may end the game.
            self.score = (monitor.last() if monitor.games() > games else None) or running
        self.in_doubt = False

    def state(self) -> tuple[bool, int, bool]:
        return self.game_is_new, self.unreported, self.spans_episodes

    def restore(self, state: tuple[bool, int, bool]) -> None:
        self.game_is_new, self.unreported, self.spans_episodes = state
        self._look()
        self.in_doubt = False
