"""A graph follows its policy, or the call says that it cannot."""

import numpy as np
import pytest
import torch
from torch import nn

from mprunner import MultiEpisodeRunner, Policy, accelerate
from mprunner.acceleration import accelerator, runtime
from tests.acceleration.zoo import Weather, mlp, module


class Changing(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.net, self.scale, self.power, self.bound, self.is_flipped = mlp(5, 3), 1, 1.5, 9.0, False
        self.loose, self.array = torch.ones(3), np.ones(3, np.float32)
        self.register_buffer("read", torch.tensor(1.0))
        self.register_buffer("fleeting", torch.zeros(3), persistent=False)

    def forward(self, obs, shift=0.0):
        scores = self.net(obs.data) * (1 - self.scale / 4) + self.loose.data + self.fleeting + shift
        scores = (scores.abs() ** self.power).clamp(max=self.bound) * self.read.item()
        scores = scores * torch.tensor(np.sqrt(self.array)) * self.gain
        return {"action": scores.argmax(1), "scores": -scores if self.is_flipped else scores}


CHANGES = [
    lambda policy: policy.net[0].weight.data.mul_(2),
    lambda policy: setattr(policy.net[2].weight, "data", torch.randn(3, 16)),
    lambda policy: policy.net.__setitem__(0, nn.Linear(5, 16)),
    lambda policy: setattr(policy, "scale", 0.37),
    lambda policy: setattr(policy, "power", 0.7),
    lambda policy: setattr(policy, "bound", 1),
    lambda policy: setattr(policy, "gain", 3),
    lambda policy: policy.loose.sub_(1),
    lambda policy: policy.array.fill(4),
    lambda policy: policy.read.fill_(0.3),
    lambda policy: policy.fleeting.add_(0.2),
]


def acting(where):
    """A runner, and a function that gives observations and scores with a policy."""
    options = {"inference": "central"} if where == "central" else {}
    runner = MultiEpisodeRunner(Weather, n_runners=1, envs_per_runner=4, n_workers=int(where != "here"), **options)

    def act(policy):
        if where == "own loop":
            obs = runner.rollout("random", 1).obs[0]
            return obs, policy(obs)["scores"]
        batch = runner.rollout(policy, 3).flat()
        return batch.obs, batch.extras["scores"]

    return runner, act


@pytest.mark.parametrize("where", ["worker", "here", "central", "own loop"])
def test_changes_take_effect_and_numbers_need_no_new_graph(where):
    policy = Changing()
    fast, (runner, act) = accelerate(policy), acting(where)

    def require_alike():
        for _ in range(3):
            obs, scores = act(fast)
            torch.testing.assert_close(torch.tensor(scores), policy(torch.tensor(obs))["scores"])

    with runner:
        require_alike()
        graphs = set(runtime._models)
        for change in CHANGES:
            change(policy)
            require_alike()
        assert set(runtime._models) == graphs
        policy.is_flipped = True
        require_alike()


def test_keywords_may_be_given_before_or_after():
    policy = Changing()
    runner, act = acting("here")
    with runner:
        for fast in (accelerate(Policy(policy, shift=2.0)), Policy(accelerate(policy), shift=2.0)):
            obs, scores = act(fast)
            torch.testing.assert_close(torch.tensor(scores), policy(torch.tensor(obs), 2.0)["scores"])


def test_baked_weights_follow_too():
    policy = nn.Sequential(nn.Conv2d(4, 32, 5), nn.ReLU(), nn.Flatten(), nn.Linear(32 * 28 * 28, 2))
    fast, obs = accelerate(policy), torch.rand(4, 4, 32, 32)
    for _ in range(3):
        torch.testing.assert_close(fast(obs), policy(obs))
        policy[0].weight.data.mul_(1.5)
    assert list(runtime._models.values())[-1][1] is None  # it has no session that all weights share


def escaping(self, x):
    """It reads a value in a way that no recording sees."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        seen = float(self.peek(self, x))
    return self.net(x) + seen


@pytest.mark.parametrize("peek", [lambda self, x: x.sum(), lambda self, x: self.net.weight.sum()])
def test_other_observations_and_weights_show_a_value_that_was_built_in(peek):
    with pytest.raises(TypeError, match=r"changes outside its tensors.*\n.*self.net\(x\) \+ seen"):
        accelerate(module(escaping, net=nn.Linear(2, 2), peek=peek))(np.ones((3, 2), np.float32))


def test_real_rows_show_what_the_trials_have_missed(monkeypatch):
    monkeypatch.setattr(accelerator, "_CHECKING_SHARE", 1e9)
    policy = module(escaping, net=nn.Linear(2, 2), peek=lambda self, x: self.net.weight.sum() > 50)
    fast, obs = accelerate(policy), np.ones((3, 2), np.float32)
    fast(obs)
    policy.net.weight.data.fill_(20)
    with pytest.raises(TypeError, match="changes outside its tensors"):
        fast(obs)


def test_a_wrong_export_is_noticed(monkeypatch, tmp_path):
    from mprunner.acceleration.substitutes import SUBSTITUTES

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(SUBSTITUTES, torch.ops.aten.sinh.default, torch.sin)
    with pytest.raises(TypeError, match="gives other results than torch"):
        accelerate(module(lambda self, x: x.sinh()))(np.zeros((7, 2), np.float32))  # on which the two agree


def test_ties_and_cancellation_are_no_wrong_results():
    def forward(self, x):
        scores = torch.stack([(x * self.w).sum(1) / 3, (x / 3 * self.w).flip(1).sum(1)], 1)
        return scores.argmax(1), (1 - (x * 9).tanh() ** 2 + 1e-6).log()

    accelerate(module(forward, w=torch.rand(40)))(torch.randn(200, 40))


def test_the_policys_own_errors_stay_its_own():
    fast = accelerate(nn.Embedding(4, 2))
    with pytest.raises(RuntimeError, match="Expected tensor for argument #1 'indices'"):
        fast(np.zeros(3))
    fast(np.arange(3))
    with pytest.raises(IndexError, match="index out of range"):
        fast(np.arange(3) + 5)
