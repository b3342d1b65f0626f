import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from mprunner import MultiEpisodeRunner
from tests.envs import Counting, cycle
from tests.reference import assert_same, fields


@pytest.mark.parametrize("mode", AutoresetMode)
def test_valid_rows_are_those_of_ordinary_envs(mode):
    def native(count):
        return SyncVectorEnv([Counting] * count, autoreset_mode=mode)

    options = {"envs_per_runner": 3, "info_keys": ["t"]}
    with MultiEpisodeRunner(native, native=True, **options) as runner, MultiEpisodeRunner(Counting, **options) as plain:
        batch, expected = runner.rollout(cycle, 30), plain.rollout(cycle, 30)
        runner.reset(seed=0)
        assert_same(fields(runner.rollout(cycle, 30, next_obs=False)), fields(batch))
    assert_same(~batch.valid[1:], batch.done[:-1] & (mode is AutoresetMode.NEXT_STEP))
    for env in range(6):
        valid = batch.valid[:, env]
        for name in ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first"):
            assert_same(getattr(batch, name)[valid, env], getattr(expected, name)[: valid.sum(), env])
        assert_same(batch.info["t"][valid, env], expected.info["t"][: valid.sum(), env])
        for name in ("episode_returns", "episode_lengths"):
            found = getattr(batch, name)[batch.episode_envs == env]
            assert len(found) == batch.done[:, env].sum()
            assert_same(found, getattr(expected, name)[expected.episode_envs == env][: len(found)])


def test_cartpole_by_its_vector_entry_point():
    def policy(obs):
        return (obs[:, 2] > 0).astype(np.int64)

    with MultiEpisodeRunner("CartPole-v1", 10, envs_per_runner=4, native=True) as runner:
        batch = runner.rollout(policy, 25)
        for name, call in {
            "collect": lambda: runner.collect(policy),
            "reset": lambda: runner.reset(0),
            "episodes": lambda: runner.episodes(policy, 1),
        }.items():
            with pytest.raises(TypeError, match=name):
                call()
    env = gym.make_vec("CartPole-v1", 4, max_episode_steps=10)
    obs = env.reset(seed=5)[0]
    for step in range(25):
        assert_same(batch.obs[step, 4:], obs)
        obs = env.step(policy(obs))[0]
    assert set(batch.episode_lengths) == {10}


def test_random_actions_for_an_env_that_declares_one_envs_action_space():
    def make(count):
        envs = gym.vector.VectorWrapper(gym.make_vec("CartPole-v1", count, "sync"))
        envs.action_space = envs.single_action_space  # as EnvPool does
        return envs

    with MultiEpisodeRunner(make, envs_per_runner=3, native=True) as runner:
        action = runner.rollout("random", 20).action
    assert (action[:, 0] != action[:, 1]).any()
