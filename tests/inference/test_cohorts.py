"""Cohorts: one forward pass for each, in turn, whatever the workers and the timing."""

import itertools
import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, Policy, accelerate
from mprunner.replay import ReplayBuffer
from tests.envs import Counting, check_rollout, cycle
from tests.reference import assert_same, fields
from tests.test_multi import Counter, Lstm


def central(env=Counting, **options):
    return MultiEpisodeRunner(env, **{"n_runners": 5, "envs_per_runner": 2, "inference": "central"} | options)


class Noisy(Counting):
    """It draws from every global stream, and takes a time that nobody can repeat."""

    def step(self, action):
        time.sleep(os.urandom(1)[0] * 1e-6)
        obs, _, *rest = super().step(action)
        return obs, np.random.normal() + random.gauss() + torch.rand(()).item(), *rest


class Sampling(torch.nn.Linear):
    def forward(self, obs):
        choice = torch.distributions.Categorical(logits=super().forward(obs).tanh())
        action = choice.sample()
        return {"action": action, "logprob": choice.log_prob(action), "draw": np.random.rand(len(obs))}


def with_inputs(obs, env_id, prev_action):
    return {"action": (env_id + prev_action + 1) % 3, "env": env_id}


def every_call(runner, policy):
    results = [fields(runner.rollout(policy, steps)) for steps in (1, 9)]
    results += map(fields, runner.collect(policy, store=True))
    runner.reset()
    buffer = ReplayBuffer(1000, runner.observation_space, runner.action_space)
    runner.fill(buffer, policy, 70)
    results += [tuple(buffer.sample(50)), *map(fields, runner.episodes(policy, 13))]
    return [*results, runner.evaluate(policy, 7).returns]


@pytest.mark.parametrize("cohorts", [2, 3])
@pytest.mark.parametrize("make_policy", [lambda: Sampling(4, 3), Lstm], ids=["sampling", "recurrent"])
def test_data_never_depends_on_the_workers(cohorts, make_policy):
    policy, runs = make_policy(), []
    for n_workers in (None, 0, 1, 3, 5):
        with central(Noisy, cohorts=cohorts, n_workers=n_workers) as runner:
            runs.append(every_call(runner, policy))
    for run in runs[1:]:
        assert_same(run, runs[0])


@pytest.mark.parametrize(
    "policy", [cycle, Counter(), Policy(with_inputs).with_inputs("env_id", "prev_action"), "random"]
)
def test_a_policy_without_noise_gives_what_local_inference_gives(policy):
    with central(Noisy, cohorts=2) as runner, central(Noisy, inference="local") as local:
        assert_same(every_call(runner, policy), every_call(local, policy))


def test_each_cohort_has_one_pass_for_each_step():
    seen = []

    def policy(obs):
        seen.append((obs[:, 0].astype(int) - 1).tolist())
        return cycle(obs)

    with central(cohorts=2) as runner:
        assert len(runner.pids) == 2
        check_rollout(runner.rollout(policy, 6))
        assert runner.latency()["agent"]["latency"][50] > 0
    assert seen == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7]] * 6


def test_a_cohort_steps_while_the_other_is_answered(tmp_path):
    class Telling(Counting):
        def step(self, action):
            (tmp_path / f"{self.tag}-{self.t}").touch()
            return super().step(action)

    def policy(obs):
        """It does not answer until the other cohort has taken the step that it was last answered."""
        tag, t = int(obs[0, 0]), int(obs[0, 2])
        awaited, deadline = tmp_path / (f"1-{t}" if tag == 2 else f"2-{t - 1}"), time.monotonic() + 20
        while (tag, t) != (1, 0) and not awaited.exists():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        return cycle(obs)

    with central(lambda: Telling(100), n_runners=2, envs_per_runner=1, cohorts=2) as runner:
        check_rollout(runner.rollout(policy, 5))


def test_states_come_in_the_order_of_the_envs():
    with central(cohorts=2) as runner:
        runner.rollout(Counter(), 5)
        batch = runner.rollout(Counter(), 2)
    assert_same(batch.initial_state["n"], batch.obs[0, :, 2].astype(float))
    assert_same(batch.final_state["n"], batch.next_obs[-1, :, 2].astype(float))


def test_items_of_variable_size_reach_their_own_rows():
    class Spelling(Counting):
        def __init__(self):
            super().__init__()
            self.observation_space = self.action_space = gym.spaces.Text(30, charset="0123456789:")

        def observe(self, action):
            return f"{self.tag}:{self.t}"

    with central(Spelling, cohorts=2) as runner:
        batch = runner.rollout(lambda obs: list(obs), 6)
    assert [batch.action[3, env] for env in range(10)] == [batch.obs[3, env] for env in range(10)]


def test_an_accelerated_policy_serves_cohorts_of_two_sizes():
    class Greedy(torch.nn.Linear):
        def forward(self, obs):
            logits = super().forward(obs)
            return {"action": logits.argmax(1), "logits": logits}

    net = Greedy(4, 3)
    with central(cohorts=2) as runner:
        batch = runner.rollout(accelerate(net), 6).torch()
    torch.testing.assert_close(batch.extras["logits"], net(batch.obs)["logits"])


def test_a_checkpoint_goes_on_with_other_workers_but_not_with_other_cohorts():
    policy = Lstm()
    with central(Noisy, cohorts=2) as runner, central(Noisy, cohorts=2, n_workers=3) as other:
        runner.rollout(policy, 5)
        state = runner.state_dict()
        other.load_state_dict(state)
        assert_same(fields(other.rollout(policy, 5)), fields(runner.rollout(policy, 5)))
    with central(Noisy) as single, pytest.raises(ValueError, match="cohorts=1"):
        single.load_state_dict(state)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_worker_that_dies_in_mid_call_is_replaced(victim):
    passes = itertools.count()

    def policy(obs):
        if next(passes) == 5:
            os.kill(runner.pids[victim], signal.SIGKILL)
        return cycle(obs)

    with central(cohorts=2, max_restarts=1) as runner:
        with pytest.warns(RuntimeWarning, match="restart 1"):
            check_rollout(runner.rollout(policy, 20))
        check_rollout(runner.rollout(policy, 20))


def test_failures_of_either_side_leave_the_runner_working():
    class Failing(Counting):
        def step(self, action):
            if action == 2 and self.tag == 4:
                raise KeyError("env")
            return super().step(action)

    def failing(obs):
        if len(obs) == 4:
            raise IndexError("policy")
        return np.zeros(len(obs), int)

    with central(Failing, cohorts=2) as runner:
        with pytest.raises(KeyError, match="env"):
            runner.rollout(lambda obs: np.full(len(obs), 2), 5)
        with pytest.raises(IndexError, match="cohort 1"):
            runner.rollout(failing, 5)
        check_rollout(runner.rollout(lambda obs: np.zeros(len(obs), int), 5))


def test_many_workers_wake_each_other_in_both_lanes():
    with central(n_runners=36, envs_per_runner=1, cohorts=2) as runner:
        check_rollout(runner.rollout(cycle, 12))
        assert len(list(runner.episodes(cycle, 50))) == 50


@pytest.mark.parametrize(
    "options", [{"cohorts": 0}, {"cohorts": 6}, {"cohorts": 2, "batch": False}, {"cohorts": 2, "inference": "local"}]
)
def test_cohorts_that_cannot_be_are_refused(options):
    with pytest.raises(ValueError, match="cohorts: expected"):
        central(**options)
