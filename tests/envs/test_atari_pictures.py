"""Atari's state lacks a part of the video chip's. Copies must go on exactly all the same."""

import functools

import gymnasium as gym
import numpy as np
import pytest

from mprunner import MultiEpisodeRunner
from mprunner.envs import log_calls, wrappers
from mprunner.envs.state import quick


def made(game, chance):
    return gym.make(f"ale_py:ALE/{game}-v5", obs_type="grayscale", frameskip=1, repeat_action_probability=chance)


@pytest.mark.parametrize("chance", [0, 0.9])
@pytest.mark.parametrize("game", ["Qbert", "Tetris", "Amidar"])
def test_a_copy_from_or_into_a_game_that_has_just_been_reset_goes_on_exactly(game, chance):
    untouched, source, target = (made(game, chance) for _ in range(3))
    for env in (untouched, source, target):
        env.reset(seed=1)
    for source_frames, target_frames in [(0, 30), (1, 30), (1, 0), (2, 0), (30, 0), (0, 0)]:
        for env, frames in ((untouched, source_frames), (source, source_frames), (target, target_frames)):
            env.reset()
            for _ in range(frames):
                env.step(2)
        log_calls.load_quickly(target, quick.save(wrappers.layers(source)))
        for frame in range(20):
            expected = untouched.step(frame % 4)[0]
            for env in (source, target):
                np.testing.assert_array_equal(env.step(frame % 4)[0], expected)
                np.testing.assert_array_equal(env.unwrapped.ale.getRAM(), untouched.unwrapped.ale.getRAM())


@pytest.mark.parametrize(("game", "chance"), [("Qbert", 0), ("YarsRevenge", 0), ("MiniatureGolf", 0.9)])
def test_a_game_resumes_and_branches_exactly(game, chance):
    make = functools.partial(made, game, chance)
    with MultiEpisodeRunner(make, n_envs=1) as runner, MultiEpisodeRunner(make, n_envs=1) as resumed:
        runner.rollout("random", 51)
        checkpoint, state = runner.state_dict(), runner.get_env_state(0)
        expected = runner.rollout("random", 20).obs
        resumed.load_state_dict(checkpoint)
        np.testing.assert_array_equal(resumed.rollout("random", 20).obs, expected)
        resumed.reset()
        resumed.set_env_state(state)
        np.testing.assert_array_equal(resumed.rollout("random", 20).obs, expected)


def preprocessed(env):
    return gym.wrappers.AtariPreprocessing(env)


@pytest.mark.parametrize(("wrap", "is_logged"), [(lambda env: env, True), (preprocessed, False)])
def test_alien_is_copied_only_where_nobody_sees_the_first_frames(wrap, is_logged):
    with MultiEpisodeRunner(lambda: wrap(made("Alien", 0.25)), n_envs=1) as runner:
        runner.rollout("random", 30)
        state = runner.get_env_state(0)
        expected = runner.rollout("random", 20).obs
        runner.set_env_state(state)
        np.testing.assert_array_equal(runner.rollout("random", 20).obs, expected)
    assert ("log" in state.parts["env"]) == is_logged
