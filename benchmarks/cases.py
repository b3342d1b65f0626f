"""Each kind of space and input, with an agent for it. Most are CartPole, so that only the kind differs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec
from torch import nn

from benchmarks.workloads import mlp
from mprunner import Policy

PARTS = ("x", "speed", "angle", "spin")


class DictCartPole(CartPoleEnv):
    """Gives each of its four numbers as an array in a Dict."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_space = spaces.Dict({name: spaces.Box(-np.inf, np.inf, (1,)) for name in PARTS})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        obs, info = super().reset(seed=seed)
        return {"x": obs[:1], "speed": obs[1:2], "angle": obs[2:3], "spin": obs[3:]}, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        parts = {"x": obs[:1], "speed": obs[1:2], "angle": obs[2:3], "spin": obs[3:]}
        return parts, reward, terminated, truncated, info


class InfoCartPole(CartPoleEnv):
    """Gives three infos, one of which is an array: an action mask."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return super().reset(seed=seed)[0], {"action_mask": np.array([1, 1], np.int8)}

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, _ = super().step(action)
        info = {"cost": 0.5, "lives": 3, "action_mask": np.array([1, 1], np.int8)}
        return obs, reward, terminated, truncated, info


class MethodCartPole(CartPoleEnv):
    """Gives its mask as MaskablePPO expects it."""

    def action_masks(self) -> np.ndarray:
        return np.array([True, True])


class WideCartPole(CartPoleEnv):
    """Gives float64 although its space has float32, as many envs do."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs.astype(np.float64), reward, terminated, truncated, info


class DictActionCartPole(CartPoleEnv):
    """Takes its action in a Dict, beside one that it ignores."""

    def __init__(self) -> None:
        super().__init__()
        self._push = self.action_space
        self._both = self.action_space = spaces.Dict({"push": self._push, "horn": spaces.Box(-1, 1, (2,))})

    def step(self, action: Any) -> Any:
        self.action_space = self._push
        result = super().step(action["push"])
        self.action_space = self._both
        return result


def made(kind: Callable[[], gym.Env[Any, Any]]) -> Callable[[], gym.Env[Any, Any]]:
    """Return a function that makes the env inside the usual wrappers of `gymnasium.make`."""
    return functools.partial(gym.make, EnvSpec("Variant-v0", kind, max_episode_steps=500))


def plain_agent() -> nn.Module:
    """Return an agent with `Categorical` and a log-probability."""
    return Sampling(mlp(4, 64, 2))


class Sampling(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.sample(self.net(obs))

    def sample(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        choice = torch.distributions.Categorical(logits=logits)
        action = choice.sample()
        return {"action": action, "logprob": choice.log_prob(action)}


class OnDict(Sampling):
    def forward(self, obs: Any) -> dict[str, torch.Tensor]:
        return self.sample(self.net(torch.cat([obs[name] for name in PARTS], 1)))


class Masked(Sampling):
    def forward(self, obs: torch.Tensor, action_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.sample(self.net(obs).masked_fill(~action_mask, -1e9))


class WithPast(Sampling):
    def forward(self, obs: torch.Tensor, prev_action: torch.Tensor, prev_reward: torch.Tensor) -> Any:
        return self.sample(self.net(obs + 0.01 * (prev_action + prev_reward)[:, None]))


class ToDict(Sampling):
    def forward(self, obs: torch.Tensor) -> dict[str, Any]:
        logits = self.net(obs)
        output = self.sample(logits)
        return output | {"action": {"push": output["action"], "horn": logits.clamp(-1, 1)}}


class Gru(Sampling):
    def __init__(self) -> None:
        super().__init__(nn.Linear(64, 2))
        self.cell = nn.GRUCell(4, 64)

    def initial_state(self, count: int) -> torch.Tensor:
        return torch.zeros(count, 64)

    def forward(self, obs: torch.Tensor, state: torch.Tensor) -> dict[str, torch.Tensor]:
        state = self.cell(obs, state)
        return self.sample(self.net(state)) | {"state": state}


class OnBoard(Sampling):
    def forward(self, obs: Any) -> dict[str, torch.Tensor]:
        return self.sample(self.net(obs["observation"].flatten(1).float()).masked_fill(obs["action_mask"] == 0, -1e9))


def make_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def make_tic_tac_toe() -> Any:
    import pettingzoo

    return pettingzoo.make("aec", "classic/tictactoe-v3")


@dataclass(frozen=True)
class Case:
    """An env, an agent that fits it, and what the runner is asked to pass and to store."""

    title: str
    make_env: Callable[[], Any]
    make_agent: Callable[[], nn.Module] = plain_agent
    inputs: tuple[str, ...] = ()
    info_keys: tuple[str, ...] = ()
    has_agents: bool = False

    def policy(self, agent: nn.Module) -> Policy:
        return Policy(agent).with_inputs(*self.inputs)


def _masked() -> nn.Module:
    return Masked(mlp(4, 64, 2))


CASES = {
    "array": Case("a bare array", made(CartPoleEnv)),
    "dict": Case("a Dict of four parts", made(DictCartPole), lambda: OnDict(mlp(4, 64, 2))),
    "infos": Case("two stored infos", made(InfoCartPole), info_keys=("cost", "lives")),
    "mask": Case("an action mask in the info", made(InfoCartPole), _masked, ("action_mask",)),
    "method": Case("an action mask from a method", made(MethodCartPole), _masked, ("action_mask",)),
    "gru": Case("a GRU", made(CartPoleEnv), Gru),
    "past": Case(
        "the last action and reward", made(CartPoleEnv), lambda: WithPast(mlp(4, 64, 2)), ("prev_action", "prev_reward")
    ),
    "float64": Case("float64 for a space of float32", made(WideCartPole)),
    "actions": Case("a Dict of actions", made(DictActionCartPole), lambda: ToDict(mlp(4, 64, 2))),
    "agents": Case("PettingZoo, three agents at once", make_spread, lambda: Sampling(mlp(18, 64, 5)), has_agents=True),
    "turns": Case("PettingZoo, tic-tac-toe", make_tic_tac_toe, lambda: OnBoard(mlp(18, 64, 9)), has_agents=True),
}
