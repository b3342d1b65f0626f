"""Policies on a GPU where there is one, and otherwise the same paths on the CPU."""

import pytest
import torch
from torch import nn

from mprunner import BaseLearner, MultiEpisodeRunner
from tests.envs import Counting, check_rollout
from tests.reference import assert_same, fields
from tests.test_multi import Lstm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.device = nn.Linear(4, 3), DEVICE

    def forward(self, obs):
        logits = self.layer(obs.to(self.device))
        return {"action": torch.multinomial(logits.softmax(1), 1)[:, 0], "logits": logits}


@pytest.mark.parametrize(
    "options", [{}, {"n_workers": 0}, {"inference": "central"}, {"inference": "central", "batch": False}]
)
def test_weights_on_a_device_are_fresh_and_its_stream_is_untouched(options):
    net = Net().to(DEVICE)
    torch.manual_seed(0)
    expected = torch.rand(3, device=DEVICE)
    torch.manual_seed(0)
    with MultiEpisodeRunner(Counting, envs_per_runner=2, **options) as runner:
        for _ in range(5):
            net.layer.bias.data += 0.5
            batch = runner.rollout(net, 8)
            tensors = batch.torch(DEVICE)
            torch.testing.assert_close(tensors.extras["logits"], net.layer(tensors.obs))
        runs = [runner.reset(seed=1) or fields(runner.rollout(net, 8)) for _ in range(2)]
    check_rollout(batch)
    assert_same(*runs)
    assert torch.equal(torch.rand(3, device=DEVICE), expected)


@pytest.mark.parametrize("inference", ["local", "central"])
def test_a_recurrent_policy_on_a_device(inference):
    policy = Lstm().to(DEVICE)
    with MultiEpisodeRunner(Counting, inference=inference) as runner:
        runner.rollout(policy, 2)
        batch = runner.rollout(policy, 1).torch(DEVICE)
    assert all(leaf.is_contiguous() for leaf in batch.initial_state)
    torch.testing.assert_close(
        policy(batch.obs[0], batch.initial_state)["out"], batch.extras["out"][0], atol=1e-3, rtol=0
    )


def test_a_learner_is_not_cuda_in_a_worker():
    class Learner(BaseLearner):
        def act(self, obs):
            return self.net(obs.cuda() if self.is_cuda else obs).argmax(1, keepdim=True)

    learner = Learner(None, None)
    learner.net, learner.is_cuda = nn.Linear(4, 3).to(DEVICE), True
    with MultiEpisodeRunner(Counting) as runner:
        batch = runner.rollout(learner, 5).torch(DEVICE)
    assert torch.equal(batch.action, learner.net(batch.obs).argmax(2))
