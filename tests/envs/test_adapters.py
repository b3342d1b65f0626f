"""What an `EnvAdapter` tells mprunner, and the searches through wrappers that are made only once."""

import gymnasium as gym
import numpy as np

from mprunner.envs import masks


class Masked(gym.Env):
    observation_space = gym.spaces.Discrete(3)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, legal=0):
        self.legal = legal

    def reset(self, *, seed=None, options=None):
        return self.legal, {}

    def action_masks(self):
        return np.arange(3) == self.legal


class NewTasks(gym.Wrapper):
    def reset(self, **keywords):
        self.env = gym.wrappers.TimeLimit(Masked((self.unwrapped.legal + 1) % 3), 5)
        return self.env.reset(**keywords)


def test_the_mask_method_follows_a_wrapper_that_replaces_its_env():
    env = gym.wrappers.RecordEpisodeStatistics(NewTasks(Masked()))
    mask = masks.method_of(env)
    seen = [mask().argmax()]
    for _ in range(3):
        env.reset()
        seen.append(mask().argmax())
    assert seen == [0, 1, 2, 0]


def test_a_mask_that_is_an_attribute_is_read_anew_also_if_it_comes_late():
    env = gym.make("CartPole-v1")
    early = masks.method_of(env)
    assert early() is ...
    env.unwrapped.action_masks = [1, 0]
    late = masks.method_of(env)
    env.unwrapped.action_masks = [0, 1]
    assert early() == late() == [0, 1]
