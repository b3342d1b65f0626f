import io

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils import EzPickle

from mprunner import MultiEpisodeRunner
from tests.envs import Counting, cycle
from tests.jobs.test_rollout import Noisy, Sampler, pong
from tests.reference import assert_same, fields
from tests.test_multi import Counter


def hopper():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Hopper-v5"))
    env.unwrapped.model.body_mass[1:] *= 1 + np.random.random()
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


CASES = {
    "streams": (Noisy, Sampler(), {}),
    "recurrent": (Counting, Counter(), {}),
    "central": (Noisy, lambda obs: np.random.randint(3, size=len(obs)), {"inference": "central"}),
    "classic": ("CartPole-v1", "random", {"max_steps": 15, "envs_per_runner": 2}),
    "native": ("CartPole-v1", "random", {"native": True, "envs_per_runner": 8}),
    "mujoco": (hopper, "random", {}),
    "ant": ("Ant-v5", "random", {}),
    "atari": (pong, "random", {}),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("case", CASES)
def test_another_runner_goes_on_bit_for_bit(case):
    env, policy, options = CASES[case]
    with (
        MultiEpisodeRunner(env, **options) as runner,
        MultiEpisodeRunner(env, base_seed=9, n_workers=1, **options) as other,
    ):
        for steps in (23, 1, 2, 1, 3):
            runner.rollout(policy, steps)
            file = io.BytesIO()
            torch.save(runner.state_dict(), file)
            other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            expected, found = runner.rollout(policy, 30), other.rollout(policy, 30)
            assert_same(fields(found), fields(expected))
            assert_same(found.episode_returns, expected.episode_returns)


class Forgetful(Counting, EzPickle):
    def __init__(self):
        Counting.__init__(self, 50)
        EzPickle.__init__(self)


def test_an_env_whose_pickle_drops_its_state_starts_again_with_one_warning():
    with MultiEpisodeRunner([Forgetful, Forgetful, lambda: Counting(50)], n_runners=3) as runner:
        runner.rollout(cycle, 5)
        with pytest.warns(RuntimeWarning, match="Forgetful pickles only") as warned:
            state = runner.state_dict()
        batches = []
        for _ in range(2):
            runner.load_state_dict(state)
            batches.append(runner.rollout(cycle, 2))
    assert len(warned) == 1
    assert batches[0].first[0].tolist() == [True, True, False]
    assert_same(fields(batches[0]), fields(batches[1]))


@pytest.mark.parametrize(
    ("options", "words"), [({"n_runners": 3}, "n_runners=3"), ({"env_id": "CartPole-v1"}, "expected envs made as")]
)
def test_another_layout_is_refused_by_name(options, words):
    with MultiEpisodeRunner(Counting) as runner, MultiEpisodeRunner(**{"env_id": Counting} | options) as other:
        with pytest.raises(ValueError, match=words):
            other.load_state_dict(runner.state_dict())
        with pytest.raises(ValueError, match="format 4"):
            runner.load_state_dict(runner.state_dict() | {"format": 4})


@pytest.mark.parametrize("place", [{}, {"n_workers": 0}, {"inference": "central"}])
@pytest.mark.parametrize("lag", [0, 1, 2])
def test_a_state_from_inside_a_stream_goes_on_after_the_batches_that_were_begun(lag, place):
    with MultiEpisodeRunner(Counting, **place) as runner, MultiEpisodeRunner(Counting, base_seed=9, **place) as other:
        stream = runner.stream(Counter(), 5, lag)
        next(stream)
        other.load_state_dict(runner.state_dict())
        expected = [next(stream) for _ in range(lag + 1)][-1]
        assert_same(fields(next(other.stream(Counter(), 5, lag))), fields(expected))
    assert not expected.first[0].all()


@pytest.mark.filterwarnings("ignore:state_dict")
@pytest.mark.parametrize("env", [Counting, Forgetful])
@pytest.mark.parametrize("call", ["evaluate", "collect"])
def test_is_done_is_the_same_after_loading(call, env):
    with MultiEpisodeRunner(env) as runner, MultiEpisodeRunner(env) as other:
        runner.evaluate(cycle, 3) if call == "evaluate" else (runner.collect(cycle), runner.reset(0))
        other.load_state_dict(runner.state_dict())
        assert other.is_done() == runner.is_done() == [False, call == "collect"]
        expected, found = runner.rollout(cycle, 9), other.rollout(cycle, 9)
    assert found.first[0].all()
    if env is Counting or call == "evaluate":
        assert_same(fields(found), fields(expected))
