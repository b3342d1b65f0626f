"""What an accelerated policy writes to its own tensors lasts, as it does without `accelerate`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from mprunner import MultiEpisodeRunner, accelerate
from tests.acceleration.zoo import Weather, module


class Normalizing(nn.Module):
    """BatchNorm in training mode, an average that the answer depends on, and a counter that nothing reads."""

    def __init__(self, frozen=0):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
        self.register_buffer("average", torch.zeros(3))
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("frozen", torch.zeros(frozen))

    def forward(self, obs):
        scores = self.net(obs)
        self.average.lerp_(scores[0], 0.1)
        self.steps += 1
        return {"action": scores.argmax(1), "scores": scores - self.average}


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict())


def test_in_a_loop_of_ones_own():
    plain = Normalizing()
    policy = copy.deepcopy(plain)
    fast = accelerate(policy)
    for step, obs in enumerate(torch.randn(9, 4, 5)):
        for one in (plain, policy):
            one.train(step not in (4, 5))
            one.average.mul_(step != 7)
        torch.testing.assert_close(fast(obs), plain(obs))
        assert_same_state(policy, plain)
    assert policy.steps == 9 and policy.net[1].num_batches_tracked == 7


def test_the_power_iteration_of_a_spectral_norm_that_is_a_hook():
    plain, policy = (nn.utils.spectral_norm(nn.Linear(5, 3)) for _ in range(2))
    policy.load_state_dict(plain.state_dict())
    fast = accelerate(policy)
    for obs in torch.randn(3, 4, 5):
        torch.testing.assert_close(fast(obs), plain(obs))
        assert_same_state(policy, plain)


def course(policy, agent, **options):
    """Return the scores of a run with all kinds of calls."""
    with MultiEpisodeRunner(Weather, n_runners=2, envs_per_runner=4, **options) as runner:
        batches = [runner.rollout(policy, steps) for steps in (5, 1, 3)]
        runner.evaluate(policy, 16, seed=0)
        stream = runner.stream(policy, 4, lag=0)
        batches += [next(stream), next(stream)]
        agent.eval()
        batches.append(runner.rollout(policy, 2))
        agent.train().average.fill_(1)
        batches.append(runner.rollout(policy, 2))
        return np.concatenate([batch.extras["scores"] for batch in batches])


@pytest.mark.parametrize(
    ("options", "frozen"),
    [({"n_workers": 0}, 0), ({"n_workers": 1}, 2**20), ({"n_workers": 2}, 0), ({"inference": "central"}, 0)],
    ids=["here", "large weights", "workers", "central"],
)
def test_each_runner_keeps_what_it_would_without_accelerate(options, frozen):
    plain = Normalizing(frozen)
    policy = copy.deepcopy(plain)
    found, expected = course(accelerate(policy), policy, **options), course(plain, plain, **options)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert_same_state(policy, plain)
    assert policy.steps >= 21


def test_a_checkpoint_has_it():
    policy = Normalizing()
    fresh = accelerate(copy.deepcopy(policy))
    with MultiEpisodeRunner(Weather, n_runners=2, envs_per_runner=4) as runner:
        runner.rollout(fast := accelerate(policy), 5)
        state, expected = pickle.dumps(runner.state_dict()), runner.rollout(fast, 3).extras["scores"]
    with MultiEpisodeRunner(Weather, n_runners=2, envs_per_runner=4) as runner:
        runner.load_state_dict(pickle.loads(state))
        np.testing.assert_array_equal(runner.rollout(fresh, 3).extras["scores"], expected)


@pytest.mark.parametrize("options", [{}, {"inference": "central"}], ids=["local", "central"])
def test_a_stream_that_runs_ahead_loses_no_step(options):
    runs = []
    for wrap in (accelerate, lambda policy: policy):
        torch.manual_seed(0)
        policy = Normalizing()
        with MultiEpisodeRunner(Weather, n_runners=2, envs_per_runner=4, **options) as runner:
            stream = runner.stream(wrap(policy), 4)
            runs.append([next(stream).extras["scores"] for _ in range(4)])
    np.testing.assert_allclose(*runs, atol=1e-4)


def test_statistics_that_python_reads_are_refused():
    with pytest.raises(TypeError, match="reads a tensor's value in Python, and changes that tensor"):
        accelerate(nn.BatchNorm1d(3, momentum=None))(torch.randn(4, 3))


def test_a_write_to_an_argument_is_refused_unless_that_is_returned():
    with pytest.raises(TypeError, match="writes to an argument"):
        accelerate(module(lambda self, x, cache: cache.add_(x) * 1))(torch.ones(2), torch.zeros(2))
    assert accelerate(module(lambda self, x, cache: cache.add_(x)))(torch.ones(2), torch.ones(2)).tolist() == [2, 2]


def test_a_large_input_is_read_where_it_lies_whatever_its_strides():
    policy = nn.Sequential(nn.AdaptiveMaxPool1d(3), nn.Flatten())
    fast, values = accelerate(policy), torch.randn(3, 2, 1, 300_000)
    for obs in (values[0, ..., :150_000].clone(), values[1, ..., ::2], values[2, ..., 150_000:].clone()):
        before = obs.clone()
        assert torch.equal(fast(obs), policy(obs)) and torch.equal(obs, before)
