"""`worker_init` runs once in each worker, before its envs are made."""

import os
import signal

import numpy as np
import pytest

from mprunner import MultiEpisodeRunner
from mprunner.vector import ShmVectorEnv, make_vec
from tests.envs import Counting, cycle
from tests.reference import assert_same


class Noisy(Counting):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.normal(), *rest


def mark(index):
    os.environ["MARKS"] = os.environ.get("MARKS", "") + str(index)


def marked(env=None):
    env = env or Counting()
    env.marks, env.draw = os.environ.get("MARKS"), np.random.rand()
    return env


def for_sb3(**options):
    from mprunner.vector.sb3 import ShmVecEnv  # or each spawned worker would import torch with this module

    return ShmVecEnv([marked] * 4, **options)


@pytest.mark.parametrize("start_method", ["fork", "spawn", "forkserver"])
def test_a_runners_workers_call_it_also_after_a_restart(start_method):
    options = {"n_runners": 4, "n_workers": 2, "start_method": start_method, "max_restarts": 1}
    with MultiEpisodeRunner(marked, worker_init=mark, **options) as runner:
        assert runner.get_attr("marks") == ["0", "0", "1", "1"]
        os.kill(runner.pids[1], signal.SIGKILL)
        with pytest.warns(RuntimeWarning, match="restart"):
            runner.rollout(cycle, 3)
        assert runner.get_attr("marks") == ["0", "0", "1", "1"]


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: ShmVectorEnv([marked] * 4, **options),
        for_sb3,
        lambda **options: make_vec("CartPole-v1", 4, wrappers=[marked], **options),
    ],
)
def test_a_vector_envs_workers_call_it_and_keep_the_seeds_that_it_sets(make):
    envs = make(n_workers=2, worker_init=lambda index: (mark(index), np.random.seed(index)))
    try:
        assert list(envs.get_attr("marks")) == ["0", "0", "1", "1"]
        assert list(envs.get_attr("draw")[2:]) == np.random.RandomState(1).rand(2).tolist()
    finally:
        envs.close()


def test_it_cannot_make_a_runners_data_depend_on_the_workers():
    calls, rewards = [], []
    for n_workers in (0, 1, 2):
        with MultiEpisodeRunner(
            Noisy, n_workers=n_workers, worker_init=lambda i: calls.append(np.random.seed(i) or i)
        ) as runner:
            rewards.append(runner.rollout(cycle, 5).reward)
    assert calls == [0]
    assert_same(rewards[1:], rewards[:-1])


def test_its_failure_is_named():
    with pytest.raises(ZeroDivisionError, match=r"worker_init\(1\)"):
        MultiEpisodeRunner(Counting, worker_init=lambda index: 1 / (index - 1))
    with pytest.raises(TypeError, match="worker_init: expected a function"):
        MultiEpisodeRunner(Counting, worker_init=[0, 1])
