"""The envs and policies on which collectors are compared."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from mprunner.workers.system import available_cores

N_ENVS = 16
CORES = max(count for count in (1, 2, 4, 8, 16) if count <= available_cores())  # so that the envs divide evenly
FRAME = (224, 224, 3)


@dataclass(frozen=True)
class Workload:
    title: str
    make_env: Callable[[], gym.Env[Any, Any]]
    make_policy: Callable[[], nn.Module]
    envpool_id: str | None = None
    make_native: Callable[[int], gym.vector.VectorEnv[Any, Any, Any]] | None = None
    parent_threads: int = 1  # what serves a policy in the parent best
    large_obs: bool = False
    has_state: bool = False  # which only mprunner's contenders keep


class Frames(gym.Env[np.ndarray, int]):
    """A camera that costs next to nothing, so that moving its frames is all the work."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, FRAME, np.uint8)
        self.action_space = gym.spaces.Discrete(4)
        self._frame, self._steps = np.full(FRAME, 128, np.uint8), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._frame, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        self._frame[0, 0, 0] = self._steps % 256
        return self._frame, 1.0, False, self._steps >= 500, {}


def make_pong() -> gym.Env[Any, Any]:
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0.0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def make_native_pong(num_envs: int) -> gym.vector.VectorEnv[Any, Any, Any]:
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv("pong", num_envs, num_threads=1, repeat_action_probability=0.0, reward_clipping=False)


def make_native_cartpole(num_envs: int) -> gym.vector.VectorEnv[Any, Any, Any]:
    return gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")


class Agent(nn.Module):
    """A PPO agent as people write it. Actor and critic read what `torso` makes of the observation.

    With `action_size` it samples around the actor's means, and otherwise from the actor's logits.
    """

    def __init__(
        self, actor: nn.Module, critic: nn.Module, torso: nn.Module | None = None, action_size: int | None = None
    ) -> None:
        super().__init__()
        self.actor, self.critic, self.torso = actor, critic, torso
        self.log_std = None if action_size is None else nn.Parameter(torch.full((action_size,), -0.5))

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        hidden = obs.float() if self.torso is None else self.torso(obs)
        if self.log_std is None:
            choice = torch.distributions.Categorical(logits=self.actor(hidden))
            action = choice.sample()
            logprob = choice.log_prob(action)
        else:
            noise = torch.distributions.Normal(self.actor(hidden), self.log_std.exp())
            action = noise.sample()
            logprob, action = noise.log_prob(action).sum(1), action.clamp(-1, 1)
        return {"action": action, "logprob": logprob, "value": self.critic(hidden).squeeze(1)}


class Greedy(nn.Module):
    """The best action by `net`, as in DQN."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return self.net(obs).argmax(1)


class Recurrent(nn.Module):
    """A PPO agent behind an LSTM of 128 units."""

    def __init__(self) -> None:
        super().__init__()
        self.torso, self.lstm = nn.Sequential(nn.Linear(4, 64), nn.Tanh()), nn.LSTM(64, 128)
        self.heads = Agent(nn.Linear(128, 2), nn.Linear(128, 1))

    def initial_state(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.zeros(1, count, 128), torch.zeros(1, count, 128)

    def forward(self, obs: torch.Tensor, state: Any) -> dict[str, Any]:
        hidden, state = self.lstm(self.torso(obs)[None], state)
        return self.heads(hidden[0]) | {"state": state}


def action_of(output: Any) -> np.ndarray:
    """The actions in what an `Agent` or a `Greedy` returned."""
    return array_of(output["action"] if type(output) is dict else output)


def array_of(output: Any) -> np.ndarray:
    return output if type(output) is np.ndarray else output.numpy()


class Pixels(nn.Module):
    """Every `stride`th entry of the two axes after the batch, scaled to [0, 1]."""

    def __init__(self, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return obs[:, :: self.stride, :: self.stride] / 255


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs)
    return nn.Sequential(*layers)


def nature_cnn() -> nn.Module:
    return nn.Sequential(
        Pixels(),
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()),
    )


def nudge(policy: nn.Module) -> None:
    """Change a weight, as learning would, so that no collector can skip sending them.

    The bare loop does not pay for this, so it must cost next to nothing. Through torch it would take 40 µs.
    """
    _first_weights(policy)[0] += 1e-6


@functools.cache
def _first_weights(policy: nn.Module) -> memoryview:
    return next(policy.parameters()).detach().numpy().reshape(-1).data


WORKLOADS = {
    "cartpole": Workload(
        "CartPole-v1, 64x64 MLP",
        functools.partial(gym.make, "CartPole-v1"),
        lambda: Agent(mlp(4, 64, 2), mlp(4, 64, 1)),
        envpool_id="CartPole-v1",
        make_native=make_native_cartpole,
    ),
    "greedy": Workload(
        "CartPole-v1, 64x64 MLP and `argmax`",
        functools.partial(gym.make, "CartPole-v1"),
        lambda: Greedy(mlp(4, 64, 2)),
        envpool_id="CartPole-v1",
    ),
    "lstm": Workload(
        "CartPole-v1, an LSTM agent", functools.partial(gym.make, "CartPole-v1"), Recurrent, has_state=True
    ),
    "halfcheetah": Workload(
        "HalfCheetah-v5, 256x256 MLP",
        functools.partial(gym.make, "HalfCheetah-v5"),
        lambda: Agent(mlp(17, 256, 6), mlp(17, 256, 1), action_size=6),
        envpool_id="HalfCheetah-v5",
    ),
    "pong": Workload(
        "Atari Pong, Nature CNN",
        make_pong,
        lambda: Agent(nn.Linear(512, 6), nn.Linear(512, 1), nature_cnn()),
        envpool_id="Pong-v5",
        make_native=make_native_pong,
        parent_threads=CORES,
    ),
    "frames": Workload(
        "224x224x3 frames, linear policy",
        Frames,
        lambda: Agent(nn.Linear(192, 4), nn.Linear(192, 1), nn.Sequential(Pixels(28), nn.Flatten())),
        large_obs=True,
    ),
}
