"""A zoo of envs and wrappers as people really write them. Each observes a few numbers."""

import collections

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers


class Engine:
    __slots__ = ("ticks",)

    def __init__(self):
        self.ticks = 0

    def step(self):
        self.ticks += 1


class Walk(gym.Env):
    """Returns one array again and again, keeps a view of it, and holds its simulator in `env`.

    `score` is the raw return and length of the present game, and `starts` counts its resets.
    """

    gain = 1
    action_space = spaces.Discrete(3)  # shared by all

    def __init__(self):
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.state, self.env, self.starts = np.zeros(3), Engine(), 0
        self.position = self.state[:1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state[:], self.env.ticks, self.score = self.np_random.integers(9, size=3), 0, (0.0, 0)
        self.window, self.starts = collections.deque([int(self.np_random.integers(2, 12))], 2), self.starts + 1
        return self.state, {"odd": self.state.astype(int)[: int(self.state[0]) % 3]}

    def step(self, action):
        self.env.step()
        self.position += self.gain * (action + self.np_random.integers(2))
        self.state[1] = self.env.ticks
        reward, over = float(self.state[0] % 5), self.env.ticks >= self.window[0]
        self.score = self.score[0] + reward, self.score[1] + 1
        odd = [None, 1, 0.5, "text", np.ones(2), {f"key{self.state[0]}": 1}][int(self.state[0]) % 6]
        info = {"episode": self.env.ticks, "odd": odd} if self.state[2] else {}
        return self.state, reward, np.bool_(over and self.state[2] < 5), over and self.state[2] >= 5, info


class Lives(gym.Wrapper):
    """Ends an episode every `period` steps. Only a game that is over is really reset."""

    def __init__(self, env, period):
        super().__init__(env)
        self.period, self.steps, self.is_over = period, 0, True

    def step(self, action):
        self.obs, reward, terminated, truncated, info = super().step(action)
        self.steps, self.is_over = self.steps + 1, terminated or truncated
        return self.obs, reward, terminated or (self.steps % self.period == 0 and not truncated), truncated, info

    def reset(self, *, seed=None, options=None):
        if not self.is_over:
            return self.obs, {}
        self.steps = 0
        return super().reset(seed=seed, options=options)


class Monitor(gym.Wrapper):
    """Only by name. It also replaces the action space, and has a `reset` without defaults."""

    def reset(self, seed, options):
        obs, info = super().reset(seed=seed, options=options)
        self.action_space = spaces.Discrete(1 + int(obs[0]) % 3)
        return obs, info


class InTurn(gym.Wrapper):
    """Wraps another of its envs after each reset."""

    def __init__(self, envs):
        self.envs, self.turn = envs, 0
        super().__init__(envs[0])

    def reset(self, *, seed=None, options=None):
        self.turn = self.turn + 1 if seed is None else seed
        self.env = self.envs[self.turn % len(self.envs)]
        return self.env.reset(seed=self.turn)


def monitored(env):
    return wrappers.TransformReward(wrappers.RecordEpisodeStatistics(env, stats_key="raw"), np.sign)


Entry = collections.namedtuple("Entry", "make has_monitor remembers")
ZOO = {
    "bare": Entry(Walk, False, False),
    "named like a monitor": Entry(lambda: Monitor(Walk()), False, False),
    "a time limit outside the monitor": Entry(lambda: wrappers.TimeLimit(monitored(Walk()), 6), True, False),
    "lives": Entry(lambda: Lives(monitored(Walk()), 3), True, True),
    "normalised": Entry(lambda: wrappers.NormalizeReward(wrappers.NormalizeObservation(monitored(Walk()))), True, True),
    "stacked": Entry(lambda: wrappers.FrameStackObservation(wrappers.DelayObservation(Walk(), 1), 2), False, False),
}
