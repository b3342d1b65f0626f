"""The written-out loop gives the bits of the general one."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, Policy, SpaceMismatch
from mprunner.core import plain_loop
from mprunner.inference import plain_answers
from mprunner.replay import ReplayBuffer
from tests.envs import Counting, cycle
from tests.reference import assert_same, fields


class Shifting(torch.nn.Module):
    """Gives the same answer in another form on every call, and reuses its tensors."""

    def __init__(self, form):
        super().__init__()
        self.form, self.calls = form, 0
        self.register_buffer("value", torch.zeros(3))

    def forward(self, obs):
        self.calls += 1
        action = (obs[:, 0].long() + torch.randint(2, (len(obs),))) % 2
        action = [action, action, action.int(), action.numpy(), action.tolist()][self.calls % 5]
        self.value.copy_(obs.add_(1)[:, 1])
        if self.form == "bare":
            return action
        if self.form == "tuple":
            return action, "dropped", self.value
        value = {"inner": self.value} if self.form == "nested" else self.value
        return {"value": value, "action": action} if self.calls % 3 else {"action": action, "value": value}


class Careless(Counting):
    """Returns lists, integers and arrays where floats and arrays of float32 are due."""

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return (
            [obs, obs.tolist(), obs.astype(float)][self.t % 3],
            [1, np.ones(1)][self.t % 2],
            terminated,
            truncated,
            info,
        )


class Gaussian(torch.nn.Module):
    def forward(self, obs):
        return torch.randn(len(obs), 1) + obs[:, :1]


CASES = {
    "bare": ("CartPole-v1", Shifting("bare")),
    "dict": (lambda: gym.wrappers.RecordEpisodeStatistics(Careless()), Shifting("dict")),
    "nested": (Counting, Shifting("nested")),
    "tuple": (Careless, Policy(Shifting("tuple"), outputs=("action", None, "value"))),
    "numpy": (Counting, cycle),
    "continuous": ("Pendulum-v1", Gaussian()),
}


def collected(env, policy):
    with MultiEpisodeRunner(env, 6, envs_per_runner=3, n_workers=0) as runner:
        batches = [runner.rollout(policy, steps, next_obs=steps != 9) for steps in (1, 1, 2, 9, 40, 1)]
        buffer = ReplayBuffer(999, runner.observation_space, runner.action_space)
        stats = runner.fill(buffer, policy, 70)
        episodes = [(b.episode_returns, b.episode_lengths, b.episode_envs, b.episode_steps) for b in (*batches, stats)]
        results = [*batches, *runner.collect(policy, 5, store=True), *runner.episodes(policy, 7)]
        scores = runner.evaluate(policy, 7).returns
        return [fields(result) for result in results], episodes, tuple(buffer.sample(200)), scores


@pytest.mark.parametrize("case", CASES)
def test_both_loops_give_the_same_bits(case, monkeypatch):
    real, calls = plain_loop.PlainLoop.advance, []
    monkeypatch.setattr(plain_loop.PlainLoop, "advance", lambda *args: calls.append(real(*args)))
    plain = collected(*CASES[case])
    assert len(calls) == 24
    monkeypatch.setattr(plain_loop, "suits", lambda *_: False)
    assert_same(plain, collected(*CASES[case]))
    assert len(calls) == 24


@pytest.mark.parametrize("later", [torch.zeros(1, 2), torch.zeros(1).double(), None])
def test_extras_that_change_are_refused(later):
    class Changing(torch.nn.Module):
        def forward(self, obs):
            return {"action": torch.zeros(1).long(), "value": torch.zeros(1) if obs[0, 2] < 2 else later}

    with (
        MultiEpisodeRunner(Counting, n_runners=1) as runner,
        pytest.raises(SpaceMismatch, match="as on the first step"),
    ):
        runner.rollout(Changing(), 3)


def test_an_env_may_train_while_the_policy_has_no_gradients():
    class Training(Counting):
        def step(self, action):
            assert torch.is_grad_enabled()
            return super().step(action)

    def policy(obs):
        return np.array([int(torch.is_grad_enabled())])

    with MultiEpisodeRunner(Training, n_runners=1, n_workers=0) as runner:
        assert runner.rollout(policy, 4).action.tolist() == [[0]] * 4
    assert torch.is_grad_enabled()


class Bulky(torch.nn.Module):
    """Has extras that are too large for the mailbox."""

    def forward(self, obs):
        return {"action": torch.randint(2, (len(obs),)), "odd": obs[:, 0] > 0, "hidden": obs[:, :1].repeat(1, 99)}


def collected_centrally(env, policy):
    with MultiEpisodeRunner(env, 6, n_runners=1, envs_per_runner=3, inference="central") as runner:
        policy = copy.deepcopy(policy)
        batches = [runner.rollout(policy, steps) for steps in (1, 2, 40, 1)]
        episodes = [(batch.episode_returns, batch.episode_steps) for batch in batches]
        return [fields(result) for result in (*batches, *runner.episodes(policy, 5))], episodes


@pytest.mark.parametrize("case", [*CASES.values(), (Counting, Bulky())], ids=[*CASES, "bulky"])
def test_so_do_both_kinds_of_central_answer(case, monkeypatch):
    real, calls = plain_answers.PlainAnswers.answer, []
    monkeypatch.setattr(plain_answers.PlainAnswers, "answer", lambda self: calls.append(1) or real(self))
    plain, count = collected_centrally(*case), len(calls)
    assert count > 44
    for module in (plain_loop, plain_answers):
        monkeypatch.setattr(module, "suits", lambda *_: False)
    assert_same(plain, collected_centrally(*case))
    assert len(calls) == count
