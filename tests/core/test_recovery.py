"""After a failure no call goes on from an old observation or a frozen env, and a replacement is like the original."""

import contextlib
import warnings

import numpy as np
import pytest
from gymnasium import spaces

from mprunner import EpisodeEnded, EpisodeRunner, MultiEpisodeRunner, WorkerDied
from mprunner.vector import ShmVectorEnv
from tests.envs import Counting, check_rollout, cycle
from tests.workers.watching import kill


def fails_at(step):
    return lambda obs: cycle(obs) + 0 // int(obs[0, 2] - step)


@pytest.mark.parametrize("n_workers", [0, 1, 2])
def test_a_failed_exec_remote_leaves_no_env_frozen(n_workers):
    with MultiEpisodeRunner(Counting, n_workers=n_workers) as runner:
        runner.exec_remote("collect", (cycle,), proc=1)
        assert runner.is_done() == [False, True]
        with pytest.raises(EpisodeEnded):
            runner.exec_remote("collect", (cycle,))
        batch = runner.rollout(cycle, 20)
    check_rollout(batch)
    assert batch.first[0].all()


def test_an_episode_runner_starts_a_new_episode_after_a_failure():
    with EpisodeRunner(Counting(9), seed=1) as runner:
        with pytest.raises(ZeroDivisionError):
            runner.collect(fails_at(3))
        assert runner.collect(cycle, 2, store=True).obs[:, 1:3].tolist() == [[1, 0], [1, 1]]
        with pytest.raises(ZeroDivisionError):
            runner.collect(fails_at(2))  # nothing has moved
        assert runner.collect(cycle, 1, store=True).obs[:, 1:3].tolist() == [[1, 2]]


def test_an_episode_runner_whose_reset_failed_resets_again():
    class Flaky(Counting):
        def reset(self, **kwargs):
            result = super().reset(**kwargs)
            return result if self.episode != 1 else None

    with EpisodeRunner(Flaky(9), seed=1) as runner:
        runner.collect(cycle, 2)
        with pytest.raises(ValueError, match="reset"):
            runner.reset()
        assert runner.collect(cycle, 1, store=True).obs[:, 1:3].tolist() == [[2, 0]]


class Levelled(Counting):
    """Reads its level at a reset. Setting `stage` sets the level too, and no level is negative."""

    _level = 0

    @property
    def level(self):
        return self._level

    @level.setter
    def level(self, value):
        if value < 0:
            raise ValueError("no such level")
        self._level = value

    stage = property(None, lambda self, value: setattr(self, "level", 10 * value))

    def reset(self, **kwargs):
        self.playing = self.level
        return super().reset(**kwargs)


@pytest.mark.filterwarnings("ignore:restart")
@pytest.mark.parametrize("vector", [False, True])
def test_a_replacement_gets_its_values_in_the_order_last_given_and_before_its_first_reset(vector):
    with (
        ShmVectorEnv([Levelled] * 2, n_workers=2, max_restarts=1)
        if vector
        else MultiEpisodeRunner(Levelled, max_restarts=1) as envs
    ):
        envs.set_attr("level", 1)
        envs.set_attr("stage", 2)
        envs.set_attr("level", 7)
        with pytest.raises(ValueError, match="no such level"):
            envs.set_attr("level", -1)
        envs.reset()
        kill(envs.pids[1])
        assert list(envs.get_attr("playing")) == [7, 7]
        assert envs.restarts == 1


@pytest.mark.parametrize("n_workers", [0, 1, 3])
def test_set_attr_reaches_every_env_that_takes_it(n_workers):
    with MultiEpisodeRunner(Levelled, n_runners=3, n_workers=n_workers) as runner:
        with pytest.raises(ValueError, match="no such level") as caught:
            runner.set_attr("level", [1, -1, 3])
        assert "in env 1" in caught.value.__notes__
        assert runner.get_attr("level") == [1, 0, 3]


@pytest.mark.parametrize(("failures", "survives"), [(2, True), (3, False)])
def test_a_replacement_that_fails_to_build_counts_as_another_death(failures, survives, tmp_path):
    def make():
        for flag in tmp_path.iterdir():
            flag.unlink()
            raise OSError("address already in use")
        return Counting()

    with MultiEpisodeRunner(make, max_restarts=3) as runner, warnings.catch_warnings(action="ignore"):
        for number in range(failures):
            (tmp_path / str(number)).touch()
        kill(runner.pids[0])
        with contextlib.nullcontext() if survives else pytest.raises(WorkerDied, match="address already in use"):
            check_rollout(runner.rollout(cycle, 8))
        assert runner.restarts == 3


@pytest.mark.filterwarnings("ignore:restart")
@pytest.mark.parametrize("victim", [0, 3, 8])
@pytest.mark.parametrize("inference", ["local", "central"])
def test_many_workers_go_on_when_one_that_wakes_others_dies(inference, victim):
    with MultiEpisodeRunner(Counting, n_runners=18, inference=inference, max_restarts=1, timeout=30) as runner:
        for _ in range(8):
            check_rollout(runner.rollout(cycle, 2))
        kill(runner.pids[victim])
        for _ in range(8):
            check_rollout(runner.rollout(cycle, 2))
        assert runner.restarts == 1


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("portable", ["0", "1"])
def test_central_inference_carries_notes_of_any_size(batch, portable, monkeypatch):
    class Echo(Counting):
        def __init__(self):
            super().__init__()
            self.observation_space = self.action_space = spaces.Text(10**6, min_length=0)

        def observe(self, action):
            return (action or "") + str(self.tag) * 40_000

    def policy(obs):
        return {"action": obs, "wide": np.full((len(obs), 30_000), len(obs[0]))}

    monkeypatch.setenv("MPRUNNER_PORTABLE", portable)
    with MultiEpisodeRunner(Echo, inference="central", batch=batch, start_method="fork") as runner:
        found = runner.rollout(policy, 3)
    assert [list(row) for row in found.action] == [[tag * 40_000 * step for tag in "12"] for step in (1, 2, 3)]
    assert (found.extras["wide"] == np.array([40_000, 80_000, 120_000])[:, None, None]).all()
