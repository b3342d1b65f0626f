"""The main calls with numpy and Gymnasium alone, as `.ci/other-pythons` has them."""

import copy
import itertools
import pickle
import random

import gymnasium as gym
import numpy as np
import pytest

from mprunner import MultiEpisodeRunner
from mprunner.replay import ReplayBuffer
from tests.reference import assert_same, fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LAYOUTS = [{"n_workers": 1}, {"start_method": "spawn"}, {"inference": "central", "batch": False}]


class Linear:
    def __init__(self):
        self.weights, self.noise = np.array([0.1, 0.5, 1.0, 0.5]), 0.1

    def __call__(self, obs):
        scores = obs @ self.weights + self.noise * np.random.randn(len(obs)) * random.random()
        return {"action": (scores > 0).astype(int), "score": scores}


def make_env():
    return gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")))


def program(**layout):
    policy, results = Linear(), []
    with MultiEpisodeRunner(make_env, envs_per_runner=3, **layout) as runner:
        for turn in range(10):
            policy.weights[0] += 0.1
            policy.noise = 1.0 if turn == 7 else 0.1
            results.append(fields(runner.rollout(policy, 20)))
        saved, expected = pickle.dumps(runner.state_dict()), fields(runner.rollout(policy, 30))
    with MultiEpisodeRunner(make_env, envs_per_runner=3, **layout) as runner:
        runner.load_state_dict(pickle.loads(saved))
        assert_same(fields(runner.rollout(policy, 30)), expected)
        buffer = ReplayBuffer(200, runner.observation_space, runner.action_space)
        runner.fill(buffer, policy, 25)
        results += [tuple(buffer.sample(20)), *map(fields, itertools.islice(runner.stream(policy, 9), 4))]
    return copy.deepcopy(results)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_gives_the_same_data(layout):
    inference = {key: layout[key] for key in layout.keys() & {"inference", "batch"}}
    assert_same(program(**layout), program(n_workers=0, **inference))


@pytest.mark.parametrize("limit", [5, 500])
def test_a_long_rollout_is_what_the_envs_own_wrappers_give(limit):
    with MultiEpisodeRunner(lambda: gym.make("CartPole-v1", limit), n_runners=1) as runner:
        batches = [runner.rollout(Linear(), 40) for _ in range(8)]
    env = gym.make("CartPole-v1", limit)
    env.reset(seed=1)
    for batch in batches:
        for row in zip(batch.action, batch.next_obs, batch.reward, batch.terminated, batch.truncated, strict=True):
            assert_same(env.step(row[0][0])[:4], [column[0] for column in row[1:]])
            if row[3] or row[4]:
                env.reset()


def test_a_patched_wrapper_is_not_stepped_around(monkeypatch):
    with MultiEpisodeRunner("CartPole-v1", n_runners=1, n_workers=0) as runner:
        runner.rollout(Linear(), 40)
        step = gym.wrappers.OrderEnforcing.step
        with monkeypatch.context() as patch:
            patch.setattr(gym.wrappers.OrderEnforcing, "step", lambda env, a: (step(env, a)[0], 7.0, True, False, {}))
            assert (runner.rollout(Linear(), 40).reward == 7).all()
        assert (runner.rollout(Linear(), 40).reward == 1).all()
