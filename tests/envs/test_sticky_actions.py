"""Atari's last action lies outside the emulator's state. These tests fail if the emulator changes how it sticks."""

import gymnasium as gym
import numpy as np
import pytest

from mprunner.envs import log_calls, wrappers
from mprunner.envs.state import quick

RIGHT, LEFT = 2, 3
A_WHOLE_TWISTER = 320  # frames, after which its words have been renewed once


def made(game, chance, seed):
    env = gym.make(f"ale_py:ALE/{game}-v5", obs_type="ram", frameskip=1, repeat_action_probability=chance)
    env.reset(seed=seed)
    return env


def copy_into(target, source):
    log_calls.load_quickly(target, quick.save(wrappers.layers(source)))


@pytest.mark.parametrize(("game", "chance"), [("Breakout", 0.25), ("SpaceInvaders", 0.8), ("Pong", 0.5), ("Pong", 1)])
def test_a_copy_at_any_moment_goes_on_as_an_env_that_nobody_has_touched(game, chance):
    untouched, source, target = made(game, chance, 1), made(game, chance, 1), made(game, chance, 2)
    for action in np.random.default_rng(0).integers(source.action_space.n, size=A_WHOLE_TWISTER):
        for _ in range(3):
            target.step(LEFT)
        copy_into(target, source)
        expected = untouched.step(action)[0]
        np.testing.assert_array_equal(source.step(action)[0], expected)
        np.testing.assert_array_equal(target.step(action)[0], expected)


def test_a_seed_does_not_make_an_action_stick_that_was_never_given():
    source, target = made("Breakout", 0.5, 1), made("Breakout", 0.5, 2)
    for moment in range(A_WHOLE_TWISTER):
        action = (RIGHT, LEFT)[moment // 16 % 2]
        copy_into(target, source)
        log_calls.seed_generators(target, moment)
        found, expected = (env.step(action)[0] for env in (target, source))
        if moment % 16 > 10:  # by now the action has taken over, so no draw can change what happens
            np.testing.assert_array_equal(found, expected)
