"""An output that is stored by its remembered form gives the bits of one that is checked in full."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, Policy, SpaceMismatch, accelerate
from mprunner.policy.outputs import OutputForm, OutputReader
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


def with_and_without_forms(monkeypatch, collect):
    """What `collect()` gives, as usual and with every output checked in full, and how many outputs were checked."""
    real, reads = OutputReader.read, []
    monkeypatch.setattr(OutputReader, "read", lambda *args: reads.append(1) or real(*args))
    usual, usual_reads = collect(), len(reads)
    monkeypatch.setattr(OutputForm, "of", lambda *_: None)
    return usual, collect(), usual_reads, len(reads) - usual_reads


@pytest.mark.parametrize("case", CASES)
def test_a_remembered_form_gives_the_bits_of_a_full_check(case, monkeypatch):
    usual, checked, usual_reads, all_reads = with_and_without_forms(monkeypatch, lambda: collected(*CASES[case]))
    assert_same(usual, checked)
    assert usual_reads < all_reads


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
def test_so_does_it_under_central_inference(case, monkeypatch):
    usual, checked, usual_reads, all_reads = with_and_without_forms(monkeypatch, lambda: collected_centrally(*case))
    assert_same(usual, checked)
    assert usual_reads < all_reads


class Nested(torch.nn.Module):
    """Reads a Dict, its last action and a state, and gives a Dict action with nested extras."""

    def initial_state(self, count):
        return torch.zeros(count, 1), torch.ones(1, count)

    def forward(self, obs, state, prev_action):
        total = state[0] + obs["a"] + obs["b"][:, None]
        action = {"turn": (prev_action["turn"] + 1) % 3, "speed": total.sin()}
        return {"action": action, "state": (total, state[1] * 2), "more": {"total": total, "power": state[1][0]}}


class Parts(gym.Env):
    observation_space = gym.spaces.Dict({"a": gym.spaces.Box(-9, 9, (1,)), "b": gym.spaces.Discrete(9)})
    action_space = gym.spaces.Dict({"speed": gym.spaces.Box(-1, 1, (1,)), "turn": gym.spaces.Discrete(3)})

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": np.ones(1, np.float32), "b": 0}, {}

    def step(self, action):
        self.t += 1
        return {"b": np.int64(self.t), "a": np.ones(1)}, float(action["turn"]), self.t == 4, False, {}


@pytest.mark.parametrize("inference", ["local", "central"])
@pytest.mark.parametrize("wrap", [lambda policy: policy, accelerate], ids=["eager", "accelerated"])
def test_only_the_first_output_is_checked_in_full(wrap, inference, monkeypatch):
    real, reads = OutputReader.read, []
    monkeypatch.setattr(OutputReader, "read", lambda *args: reads.append(1) or real(*args))
    with MultiEpisodeRunner(Parts, n_runners=1, envs_per_runner=2, n_workers=0, inference=inference) as runner:
        batch = runner.rollout(wrap(Policy(Nested()).with_inputs("prev_action")), 9)
    assert len(reads) == 1
    assert batch.reward.T.tolist() == batch.action["turn"].T.tolist() == [[1, 2, 0, 1, 1, 2, 0, 1, 1]] * 2
    assert batch.extras["more"]["total"][:, 1, 0].tolist() == [1, 3, 6, 10, 1, 3, 6, 10, 1]
    assert batch.extras["more"]["power"][:, 0].tolist() == [1, 2, 4, 8, 1, 2, 4, 8, 1]
    np.testing.assert_allclose(batch.action["speed"], np.sin(batch.extras["more"]["total"]), atol=1e-6)
