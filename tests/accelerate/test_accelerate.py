import numpy as np
import pytest
import torch
from torch import nn

from mprunner import MultiEpisodeRunner, Policy, accelerate
from tests.envs import Counting
from tests.policy.test_shipping import Agent
from tests.reference import assert_same, fields


def graphs_in_worker(obs):
    from mprunner.policy.graphs import program

    return {"action": np.zeros(len(obs), int), "graphs": np.full(len(obs), len(program._models))}


def test_follows_the_weights_without_exporting_again_and_samples_by_the_seed():
    agent = Agent()
    policy = accelerate(Policy(agent, "get_action_and_value", outputs=("action", "logprob", None, "value")))
    with MultiEpisodeRunner(Counting, envs_per_runner=4, n_workers=1, start_method="spawn") as runner:
        for bias in ([0.0, 0, 0], [0, 1, 2], [2, -1e9, 0], [0, 0, 1]):
            agent.actor.bias.data[:] = torch.tensor(bias)
            batch = runner.rollout(policy, 250).flat().torch()
            _, logprob, _, value = agent.get_action_and_value(batch.obs, batch.action)
            torch.testing.assert_close((batch.extras["logprob"], batch.extras["value"]), (logprob, value))
            expected = agent.actor(batch.obs.tanh()).softmax(1).mean(0)
            torch.testing.assert_close(batch.action.bincount(minlength=3) / 2000, expected, atol=0.04, rtol=0)
        assert runner.rollout(graphs_in_worker, 1).extras["graphs"].max() == 1
        runs = []
        for seed in (1, 1, 2):
            runner.reset(seed=seed)
            runs.append(runner.rollout(policy, 9))
    assert_same(fields(runs[0]), fields(runs[1]))
    assert (runs[0].action != runs[2].action).any()


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = nn.Linear(3, 1), nn.Parameter(torch.tensor([-1.0]))

    def forward(self, obs):
        normal = torch.distributions.Normal(self.mean(obs), self.log_std.exp())
        return {"action": normal.sample(), "other": normal.rsample(), "mean": normal.mean}


def test_gaussian_noise_has_the_right_spread():
    with MultiEpisodeRunner("Pendulum-v1", envs_per_runner=4) as runner:
        batch = runner.rollout(accelerate(Gaussian()), 250)
    noise = np.stack([batch.action, batch.extras["other"]]) - batch.extras["mean"]
    assert noise.std((1, 2, 3)) == pytest.approx([np.exp(-1)] * 2, rel=0.06)
    assert abs(np.corrcoef(noise.reshape(2, -1))[0, 1]) < 0.1


def test_only_a_policy_that_takes_tensors_is_accepted():
    with pytest.raises(TypeError, match="expected a torch module"):
        accelerate(lambda obs: obs)
