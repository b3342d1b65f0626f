"""A policy with chunks plans several actions at once, and is asked only about the envs that need a plan."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from mprunner import EpisodeRunner, MultiEpisodeRunner, Policy, SpaceMismatch, accelerate
from tests.envs import Counting
from tests.reference import assert_same, fields

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LENGTH = 3
LAYOUTS = [{}, {"n_workers": 0}, {"inference": "central"}, {"inference": "central", "cohorts": 2}]


class Planner(nn.Module):
    """Plans five actions for `Counting`, and tells what it saw."""

    def plan(self, obs):
        return {"action": (obs[:, :1] + obs[:, 2:3] * 2 + torch.arange(5)).long() % 3, "planned_at": obs[:, 2]}


class Remembering(Planner):
    def initial_state(self, count):
        return torch.zeros(1, count)

    def plan(self, obs, state):
        return super().plan(obs) | {"state": state + 1, "earlier_plans": state[0]}


def check(batch):
    t = batch.obs[..., 2]
    step, planned_at = t % LENGTH, t - t % LENGTH
    np.testing.assert_array_equal(batch.action, (batch.obs[..., 0] + 2 * planned_at + step) % 3)
    np.testing.assert_array_equal(batch.extras["plan_step"], step)
    np.testing.assert_array_equal(batch.extras["planned_at"], planned_at)
    if "earlier_plans" in batch.extras:
        np.testing.assert_array_equal(batch.extras["earlier_plans"], t // LENGTH)


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("kind", [Planner, Remembering])
@pytest.mark.parametrize("wrap", [lambda policy: policy, accelerate], ids=["eager", "accelerated"])
def test_plans_go_on_across_calls_and_checkpoints_and_end_with_their_episodes(options, kind, wrap):
    policy = wrap(Policy(kind(), "plan").with_chunks(LENGTH))
    options = options | {"envs_per_runner": 3}
    with MultiEpisodeRunner(Counting, **options) as runner, MultiEpisodeRunner(Counting, **options) as resumed:
        for steps in (1, 1, 7, 2):
            check(runner.rollout(policy, steps))
        resumed.load_state_dict(runner.state_dict())
        assert_same(fields(resumed.rollout(policy, 9)), fields(runner.rollout(policy, 9)))
        for batch in itertools.islice(runner.stream(policy, 2), 5):
            check(batch)
        for episode in runner.episodes(policy, 7):
            assert episode.extras["plan_step"].tolist() == [t % LENGTH for t in range(len(episode))]


def test_it_is_asked_only_about_the_envs_that_need_a_plan():
    class Noting:
        def __init__(self):
            self.asked = []

        def __call__(self, obs):
            self.asked += obs[:, [0, 2]].tolist()
            return np.zeros((len(obs), LENGTH), int)

    for call in ("rollout", "collect"):
        planner = Noting()
        with MultiEpisodeRunner(Counting, n_runners=1, envs_per_runner=4) as runner:
            policy = Policy(planner).with_chunks(LENGTH)
            if call == "rollout":
                obs = runner.rollout(policy, 20).flat().obs
            else:
                obs = np.concatenate([history.obs for history in runner.collect(policy, store=True)])
        assert sorted(planner.asked) == sorted(obs[obs[:, 2] % LENGTH == 0][:, [0, 2]].tolist())


def test_another_actor_or_a_reset_drops_the_plans():
    policy = accelerate(Policy(Planner(), "plan")).with_chunks(LENGTH)
    with MultiEpisodeRunner(lambda: Counting(99)) as runner:
        runner.rollout(policy, 1), runner.rollout("random", 1)
        assert runner.rollout(policy, 1).extras["plan_step"].tolist() == [[0, 0]]
        runner.reset(1)
        assert runner.rollout(policy, 1).extras["plan_step"].tolist() == [[1, 0]]


def test_act_shows_the_next_action_without_playing_it():
    policy = Policy(Planner(), "plan").with_chunks(LENGTH)
    with EpisodeRunner(Counting(99), seed=1) as runner:
        for expected in (1, 2, 0, 1):
            assert runner.act(policy) == runner.act(policy) == runner.collect(policy, 1, store=True).action == expected


def test_inputs_and_a_dict_of_actions_work_too():
    class Paired(gym.ActionWrapper):
        action_space = gym.spaces.Dict(push=gym.spaces.Discrete(3), force=gym.spaces.Box(-9, 9, (2,)))

        def action(self, action):
            return action["push"]

    def plan(obs, env_id):
        return {"push": np.tile([0, 1], (len(obs), 1)), "force": np.add.outer(env_id, [[0.0, 1], [2, 3]])}

    with MultiEpisodeRunner(lambda: Paired(Counting(99))) as runner:
        action = runner.rollout(Policy(plan).with_chunks(2).with_inputs("env_id"), 2).action
    assert action["push"].tolist() == [[0, 0], [1, 1]]
    assert action["force"].tolist() == [[[0, 1], [1, 2]], [[2, 3], [3, 4]]]


@pytest.mark.parametrize("shape", [(1,), (1, 2), (2, 3), (1, 3, 2)])
def test_a_plan_of_another_shape_is_refused(shape):
    with MultiEpisodeRunner(Counting) as runner, pytest.raises(SpaceMismatch, match="the policy's"):
        runner.rollout(Policy(lambda obs: np.zeros(shape, int)).with_chunks(LENGTH), 1)


@pytest.mark.parametrize("length", [0, -1, 2.5, "8", None])
def test_a_length_must_be_a_positive_integer(length):
    with pytest.raises((TypeError, ValueError), match="with_chunks"):
        Policy(Planner(), "plan").with_chunks(length)
