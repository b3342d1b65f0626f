"""Policies on a pretend device, and on a GPU where there is one."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from mprunner import BaseLearner, MultiEpisodeRunner
from tests.envs import Counting, check_rollout
from tests.reference import assert_same, fields
from tests.test_multi import Lstm

WITH_GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"))
on_each_device = pytest.mark.parametrize("device", ["cpu", WITH_GPU])


def test_on_a_pretend_device():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/policy/on_a_device.py"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stdout + result.stderr


class Net(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer, self.device = nn.Linear(4, 3), torch.device(device)

    def forward(self, obs):
        logits = self.layer(obs.to(self.device))
        return {"action": torch.multinomial(logits.softmax(1), 1)[:, 0], "logits": logits}


@pytest.mark.parametrize(
    "options", [{}, {"n_workers": 0}, {"inference": "central"}, {"inference": "central", "batch": False}]
)
@on_each_device
def test_weights_on_a_device_are_fresh_and_its_stream_is_untouched(options, device):
    net = Net(device).to(device)
    torch.manual_seed(0)
    expected = torch.rand(3, device=device)
    torch.manual_seed(0)
    with MultiEpisodeRunner(Counting, envs_per_runner=2, **options) as runner:
        for _ in range(5):
            net.layer.bias.data += 0.5
            batch = runner.rollout(net, 8)
            tensors = batch.torch(device)
            torch.testing.assert_close(tensors.extras["logits"], net.layer(tensors.obs))
        runs = [runner.reset(seed=1) or fields(runner.rollout(net, 8)) for _ in range(2)]
    check_rollout(batch)
    assert_same(*runs)
    assert torch.equal(torch.rand(3, device=device), expected)


@pytest.mark.parametrize("inference", ["local", "central"])
@on_each_device
def test_a_recurrent_policy_on_a_device(inference, device):
    policy = Lstm().to(device)
    with MultiEpisodeRunner(Counting, inference=inference) as runner:
        runner.rollout(policy, 2)
        batch = runner.rollout(policy, 1).torch(device)
    assert all(leaf.is_contiguous() for leaf in batch.initial_state)
    torch.testing.assert_close(
        policy(batch.obs[0], batch.initial_state)["out"], batch.extras["out"][0], atol=1e-3, rtol=0
    )


@on_each_device
def test_a_learner_is_not_cuda_in_a_worker(device):
    class Learner(BaseLearner):
        def act(self, obs):
            return self.net(obs.cuda() if self.is_cuda else obs).argmax(1, keepdim=True)

    learner = Learner(None, None)
    learner.net, learner.is_cuda = nn.Linear(4, 3).to(device), True
    with MultiEpisodeRunner(Counting) as runner:
        batch = runner.rollout(learner, 5).torch(device)
    assert torch.equal(batch.action, learner.net(batch.obs).argmax(2))
