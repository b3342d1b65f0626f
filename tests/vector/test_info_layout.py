"""Infos keep their arrays' memory order and the order of their keys, whichever way they reach the parent."""

import contextlib
import functools

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv

from mprunner.vector import ShmVectorEnv
from mprunner.vector.sb3 import ShmVecEnv


class Gives(gym.Wrapper):
    def __init__(self, info):
        super().__init__(gym.make("CartPole-v1"))
        self.info = info

    def step(self, action):
        return *self.env.step(action)[:4], self.info


def test_keys_come_in_the_order_in_which_the_envs_give_them():
    makers = [
        functools.partial(Gives, info) for info in ({"name": "text", "b": 1}, {"a": 1.0, "b": 2}, {"c": {"d": 1}})
    ]
    keys = []
    for env in (SyncVectorEnv(makers), ShmVectorEnv(makers, n_workers=1)):
        with contextlib.closing(env):
            env.reset(seed=0)
            keys.append(list(env.step(np.zeros(3, int))[4]))
    assert keys[0] == keys[1]


def test_a_fortran_array_stays_one():
    grid = np.arange(6.0).reshape(2, 3)
    makers = [functools.partial(Gives, {"grid": array}) for array in (grid, np.asfortranarray(grid))]
    with contextlib.closing(ShmVecEnv(makers, n_workers=1)) as env:
        env.reset()
        found = [info["grid"] for info in env.step(np.zeros(2, int))[3]]
    assert [array.flags.f_contiguous for array in found] == [False, True]
    assert all(np.array_equal(array, grid) for array in found)
