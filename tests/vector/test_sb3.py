"""`ShmVecEnv` beside `DummyVecEnv`."""

import copy
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mprunner.vector import sb3
from mprunner.vector.sb3 import ShmVecEnv
from tests.envs import Counting
from tests.vector.envs import INFOS, Noisy, assert_same, box


@pytest.fixture(autouse=True)
def one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def test_public_names():
    assert sb3.__all__ == ["ShmVecEnv"]


@pytest.mark.parametrize("infos", INFOS)
@pytest.mark.parametrize("space", [box(2), gym.spaces.Dict(a=box(2, dtype=np.uint8), b=gym.spaces.Discrete(3))])
def test_returns_what_dummy_vec_env_does(space, infos):
    def run(envs):
        envs.seed(3)
        envs.set_options([{"level": 1}, {}, {"level": 2}])
        results = [envs.reset(), copy.deepcopy(envs.reset_infos)]
        envs.set_attr("scale", 3.0, indices=[0, -1])
        for actions in np.random.default_rng(0).random((30, 3, 1)):
            results += [envs.step(actions), copy.deepcopy(envs.reset_infos), envs.get_attr("seen", 1)]
        results += [envs.env_method("draw", 2, offset=1, indices=[2, 0]), envs.reset(), envs.reset_infos]
        results += [envs.has_attr("draw"), envs.has_attr("paint"), envs.render_mode]
        envs.close()
        return results

    env_fns = [lambda: Noisy(copy.deepcopy(space), box(1), infos)] * 3
    assert_same(run(ShmVecEnv(env_fns, n_workers=2)), run(DummyVecEnv(env_fns)))


@pytest.mark.parametrize(
    ("algorithm", "env_id", "settings"),
    [
        (PPO, "CartPole-v1", {"n_steps": 32, "n_epochs": 2}),
        (SAC, "Pendulum-v1", {"learning_starts": 128, "batch_size": 16, "buffer_size": 500, "train_freq": 2}),
    ],
)
def test_training_ends_with_the_same_weights(algorithm, env_id, settings, tmp_path):
    def train(kind):
        folder = str(tmp_path / kind.__name__)
        made = make_vec_env(env_id, 4, 1, monitor_dir=folder, env_kwargs={"max_episode_steps": 20}, vec_env_cls=kind)
        envs = VecNormalize(made)
        model = algorithm("MlpPolicy", envs, seed=1, policy_kwargs={"net_arch": [8]}, device="cpu", **settings)
        before = model.policy.parameters_to_vector()
        weights = model.learn(256).policy.parameters_to_vector()
        assert (weights != before).any()
        scores = evaluate_policy(model, envs, 4, return_episode_rewards=True)
        model.save(f"{folder}/model")
        envs.close()
        logged = np.loadtxt(f"{folder}/3.monitor.csv", delimiter=",", skiprows=2, usecols=(0, 1))
        return weights, envs.obs_rms.mean, scores, logged

    assert_same(train(ShmVecEnv), train(DummyVecEnv))


def test_envs_can_be_reached_while_a_step_is_pending():
    envs = ShmVecEnv([lambda: Counting(length=9)] * 2)
    envs.reset()
    envs.step(np.zeros(2, np.int64))
    envs.step_async(np.zeros(2, np.int64))
    assert envs.get_attr("t") == [2, 2]
    assert envs.step_wait()[0][:, 2].tolist() == [2, 2]
    assert envs.step(np.zeros(2, np.int64))[0][:, 2].tolist() == [3, 3]
    envs.close()


def test_wrappers_attributes_and_images():
    class Local(gym.Wrapper):
        pass

    envs = ShmVecEnv([lambda: Local(Monitor(gym.make("CartPole-v1", render_mode="rgb_array")))] * 2)
    envs.reset()
    kinds = (Monitor, Local, gym.Wrapper, gym.wrappers.ClipAction)
    assert [envs.env_is_wrapped(kind, 1) for kind in kinds] == [[True], [True], [True], [False]]
    assert envs.render().shape == (800, 600, 3)
    with pytest.raises(AttributeError):
        envs.get_attr("missing")
    with pytest.raises(IndexError, match="indices: expected indices into 2 envs"):
        envs.get_attr("gravity", [2])
    envs.close()
    envs.close()


def test_a_lost_episode_is_cut_short_like_one_at_its_time_limit():
    envs = ShmVecEnv([Counting] * 2, n_workers=2, max_restarts=1)
    envs.seed(0)
    before = envs.reset()
    os.kill(envs.pids[1], signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="restart 1 of 1"):
        _, _, done, infos = envs.step(np.zeros(2, np.int64))
    envs.close()
    assert (done.tolist(), envs.restarts) == ([False, True], 1)
    assert_same(infos[1], {"TimeLimit.truncated": True, "terminal_observation": before[1], "worker_restarted": True})


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("kind", [spaces.Tuple, lambda parts: spaces.Dict(a=parts[0], b=parts[1])])
def test_a_list_has_one_action_for_each_env(kind, as_array):
    space = kind([spaces.Discrete(9), spaces.Discrete(9)])
    envs = ShmVecEnv([lambda: Noisy(box(1), space)] * 2)
    envs.reset()
    actions = [(1, 2), (3, 4)] if kind is spaces.Tuple else [{"a": 1, "b": 2}, {"b": 4, "a": 3}]
    envs.step_async(np.array(actions) if as_array else actions)
    assert (envs.waiting, envs.closed) == (True, False)
    envs.step_wait()
    assert envs.get_attr("seen") == actions
    with pytest.raises(ValueError, match="expected one for each of 2 envs, found 3"):
        envs.step([*actions, actions[0]])
    envs.close()
    assert (envs.waiting, envs.closed) == (False, True)
