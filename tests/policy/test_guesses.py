"""Nothing is taken for what it only resembles."""

import functools
import types

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from mprunner import MultiEpisodeRunner, Policy, accelerate
from mprunner.replay import ReplayBuffer
from tests.envs import Counting


class Network(nn.Linear):
    def forward(self, obs):
        return self.act(super().forward(obs))


def act(obs):
    return obs * 2


@pytest.mark.parametrize("activation", [torch.tanh, nn.functional.silu, nn.Tanh(), act, functools.partial(torch.sin)])
@pytest.mark.parametrize("on_class", [False, True])
def test_an_activation_named_act_is_no_method(activation, on_class):
    if on_class and activation is not act:
        network = type("Static", (Network,), {"act": staticmethod(activation)})(3, 1)
    else:
        network = Network(3, 1)
        network.act = activation
    with MultiEpisodeRunner("Pendulum-v1", n_workers=0) as runner:
        batch = runner.rollout(network, 3).torch()
    torch.testing.assert_close(batch.action, network(batch.obs))


class Agent:
    @torch.no_grad()
    def choose(self, obs):
        return torch.ones(len(obs), dtype=torch.long)


def with_act(make):
    agent = Agent()
    agent.act = make(agent)
    return agent


@pytest.mark.parametrize(
    "agent",
    [
        type("Aliased", (Agent,), {"act": Agent.choose})(),
        type("Static", (), {"act": staticmethod(functools.wraps(act)(lambda obs: [1]))})(),
        with_act(lambda agent: agent.choose),
        with_act(lambda agent: functools.partial(agent.choose)),
        Policy(types.SimpleNamespace(act=lambda obs: [1]), "act"),
    ],
)
def test_a_method_of_any_kind_is_one(agent):
    with MultiEpisodeRunner(Counting, n_workers=0) as runner:
        assert runner.rollout(agent, 2).action.all()


def test_an_object_that_has_only_such_an_attribute_is_refused_with_advice():
    with pytest.raises(TypeError, match=r'Policy\(obj, "act"\)'):
        Policy(types.SimpleNamespace(act=torch.tanh))


def test_an_info_that_envs_have_overwritten_is_refused():
    shared = np.zeros(1)

    class Hinting(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], {"hint": shared}

    with MultiEpisodeRunner(lambda: Hinting(Counting(99)), n_runners=1, envs_per_runner=2) as runner:
        runner.rollout("random", 2)
        with pytest.raises(ValueError, match=r"one and the same object for info\['hint'\]"):
            runner.rollout(Policy(lambda obs, hint: [0, 0]).with_inputs("info.hint"), 2)


class Sampling(nn.Linear):
    def forward(self, obs):
        return super().forward(obs) + torch.zeros(1) * torch.randn(len(obs), 1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("how", ["before the start", "after it", "as a context"])
@pytest.mark.parametrize("wrap", [Policy, accelerate])
def test_a_default_device_does_no_harm(workers, how, wrap):
    network = Sampling(3, 1)
    try:
        torch.set_default_device("meta" if how == "before the start" else None)
        with torch.device("meta") if how == "as a context" else torch.no_grad():  # noqa: SIM117
            with MultiEpisodeRunner("Pendulum-v1", n_workers=workers) as runner:
                if how == "after it":
                    torch.set_default_device("meta")
                buffer = ReplayBuffer(9, runner.observation_space, runner.action_space)
                runner.fill(buffer, wrap(network), 2)
                batches = [runner.rollout(wrap(network), 2).torch(), buffer.sample(3).torch()]
    finally:
        torch.set_default_device(None)
    for batch in batches:
        torch.testing.assert_close(batch.action, nn.Linear.forward(network, batch.obs))
