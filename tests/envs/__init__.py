"""Envs for tests. Every value of `Counting` is a function of (env, episode, step), so any wrong row shows."""

import gymnasium as gym
import numpy as np


class Counting(gym.Env):
    """Observes `[tag, episode, step, last action]`, where `tag` is its latest seed modulo 1000.

    Episodes last 3 to 7 steps, or `length`. Even ones terminate and odd ones are truncated. A
    seeded reset starts again from episode 0.
    """

    def __init__(self, length=None):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)
        self.action_space = gym.spaces.Discrete(3)
        self.length, self.tag, self.episode, self.t = length, 0, -1, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.tag, self.episode = seed % 1000, -1
        self.episode, self.t = self.episode + 1, 0
        return self.observe(0), {}

    def step(self, action):
        self.t += 1
        over = self.t >= (self.length or episode_length(self.tag, self.episode))
        even = self.episode % 2 == 0
        return self.observe(action), self.t + 0.1 * self.tag, over and even, over and not even, {"t": self.t}

    def observe(self, action):
        return np.array([self.tag, self.episode, self.t, action], np.float32)


def episode_length(tag, episode):
    return 3 + (tag + episode) % 5


def cycle(obs):
    """A deterministic numpy policy for `Counting`."""
    return (obs[:, 0] + obs[:, 2]).astype(np.int64) % 3


def check_rollout(batch):
    """Asserts that a rollout of `Counting` has no lost, doubled, torn or misplaced row."""
    obs, next_obs = batch.obs, batch.next_obs
    np.testing.assert_array_equal(next_obs[..., :2], obs[..., :2])
    np.testing.assert_array_equal(next_obs[..., 2], obs[..., 2] + 1)
    np.testing.assert_array_equal(next_obs[..., 3], batch.action)
    np.testing.assert_array_equal(batch.first, obs[..., 2] == 0)
    np.testing.assert_array_equal(batch.first[1:], batch.done[:-1])
    np.testing.assert_array_equal(obs[1:][~batch.done[:-1]], next_obs[:-1][~batch.done[:-1]])
    expected = next_obs[..., 2].astype(np.float64) + 0.1 * obs[..., 0].astype(np.float64)
    np.testing.assert_array_equal(batch.reward, expected.astype(np.float32))
