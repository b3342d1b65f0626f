"""Envs and comparisons that the dataset tests share."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from mprunner import tree
from mprunner.spaces.ragged import Ragged

ID = "test/data-v0"
NO_SPEC = "ignore:.*cannot be rebuilt from its spec"


class Sampling(gym.Env):
    """Observes samples of any space for four steps, with `infos[t]` as step t's info."""

    def __init__(self, observation_space=None, action_space=None, infos=({}, {}, {}, {})):
        self.observation_space = spaces.Discrete(5) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.infos = infos

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return self.observation_space.sample(), self.np_random.normal(), self.t == 4, False, self.infos[self.t - 1]


def noisy(obs):
    return np.random.randint(2, size=len(obs))


def assert_same_episodes(found, expected):
    found, expected = list(found), list(expected)
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert (one.seed, one.total_reward) == (other.seed, other.total_reward)
        for field in ("obs", "action", "reward", "terminated", "truncated", "extras", "info", "reset_info"):
            assert len(tree.leaves(getattr(one, field))) == len(tree.leaves(getattr(other, field)))
            tree.apply(assert_same_rows, getattr(one, field), getattr(other, field))


def assert_same_rows(one, other):
    if isinstance(other, Ragged):
        assert list(one) == list(other)
    else:
        np.testing.assert_array_equal(one, other, strict=True)
