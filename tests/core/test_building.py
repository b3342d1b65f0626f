"""Envs that share a process never share anything else."""

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

from mprunner import MultiEpisodeRunner
from mprunner.vector import ShmVectorEnv
from mprunner.vector.sb3 import ShmVecEnv
from tests.envs import Counting, check_rollout, cycle
from tests.released.zoo import Pair


@pytest.mark.parametrize("layout", [{"n_runners": 1, "envs_per_runner": 2}, {"n_workers": 1}, {"n_workers": 0}])
def test_one_env_in_two_slots_of_a_process_is_refused(layout):
    env = Counting()
    with pytest.raises(ValueError, match="same one twice, as envs 0 and 1"):
        MultiEpisodeRunner(lambda: TimeLimit(env, 9), **layout)


def test_one_env_in_each_worker_is_a_copy():
    env = Counting()
    with MultiEpisodeRunner(lambda: env) as runner:
        check_rollout(runner.rollout(cycle, 9))


@pytest.mark.parametrize("kind", [ShmVectorEnv, ShmVecEnv])
def test_a_vector_env_refuses_pettingzoo(kind):
    with pytest.raises(TypeError, match="PettingZoo"):
        kind([Pair] * 2)


class Sharing(Counting):
    """All instances return the same array and the same dict."""

    obs, info = np.zeros(4, np.float32), {}

    def observe(self, action):
        self.obs[:] = super().observe(action)
        self.info.update(tag=self.tag, **({"array": self.obs} if self.t % 2 else {}))
        return self.obs

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info

    def step(self, action):
        return *super().step(action)[:4], self.info

    def report(self, name):
        self.observe(0)
        return getattr(self, name)


def test_a_vector_envs_neighbours_never_show_through_an_object_that_they_both_return():
    with ShmVectorEnv([Sharing] * 3, n_workers=1) as envs:
        assert envs.reset(seed=1)[1]["tag"].tolist() == [1, 2, 3]
        obs, *_, info = envs.step([0, 0, 0])
        assert obs[:, 0].tolist() == info["tag"].tolist() == info["array"][:, 0].tolist() == [1, 2, 3]
        assert envs.reset(options={"reset_mask": np.array([False, True, False])})[0][:, 0].tolist() == [1, 2, 3]
        assert [obs[0] for obs in envs.call("report", "obs")] == [1, 2, 3]
        assert [info["tag"] for info in envs.call("report", "info")] == [1, 2, 3]


def test_nor_do_a_runners():
    with MultiEpisodeRunner(Sharing, envs_per_runner=2, n_workers=1, info_keys=["tag"]) as runner:
        batch = runner.rollout(cycle, 9)
        check_rollout(batch)
        assert batch.info["tag"].tolist() == [[1, 2, 3, 4]] * 9
        assert [obs[0] for obs in runner.call("report", "obs")] == [1, 2, 3, 4]
