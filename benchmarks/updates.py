"""The loop of DQN and SAC: one step of each env after each change of the weights.

`fill(buffer, policy, 1)` with an accelerated policy runs beside a loop over `SyncVectorEnv` with the eager one. SAC's
loop stores nothing. DQN's is CleanRL's: it calls its network only when it does not explore, and adds to
Stable-Baselines3's buffer. Its epsilon falls a little on each step, from 0.05. The update itself is left out.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from benchmarks.bare import Work
from benchmarks.harness import Table, race
from benchmarks.workloads import CORES
from mprunner import MultiEpisodeRunner, accelerate
from mprunner.replay import ReplayBuffer

CHEETAH, CARTPOLE = "HalfCheetah-v5", "CartPole-v1"


class Actor(nn.Module):
    """SAC's, with two layers of 256."""

    def __init__(self) -> None:
        super().__init__()
        self.torso = nn.Sequential(nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.mean, self.log_std = nn.Linear(256, 6), nn.Linear(256, 6)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        hidden = self.torso(obs)
        log_std = -5 + 3.5 * (self.log_std(hidden).tanh() + 1)
        return torch.distributions.Normal(self.mean(hidden), log_std.exp()).rsample().tanh()


class Exploring(nn.Module):
    """DQN's, with layers of 120 and 84."""

    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Sequential(nn.Linear(4, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 2))
        self.epsilon = 0.05

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        greedy = self.q(obs).argmax(1)
        return torch.where(torch.rand(len(obs)) < self.epsilon, torch.randint(2, greedy.shape), greedy)


def updating(network: nn.Module) -> Work:
    """Return what changes each parameter at little cost, and any epsilon."""
    arrays = [parameter.detach().numpy().reshape(-1).data for parameter in network.parameters()]

    def update() -> float:
        for array in arrays:
            array[0] = -array[0]
        if isinstance(network, Exploring):
            network.epsilon -= 1e-9
        return 0

    return update


@contextlib.contextmanager
def filling(env_id: str, n_envs: int, n_workers: int | None) -> Iterator[Work]:
    network, n_runners = Actor() if env_id == CHEETAH else Exploring(), 1 if n_workers == 0 else min(CORES, n_envs)
    policy, update = accelerate(network), updating(network)
    with MultiEpisodeRunner(
        env_id, n_runners=n_runners, envs_per_runner=n_envs // n_runners, n_workers=n_workers
    ) as runner:
        buffer = ReplayBuffer(100_000, runner.observation_space, runner.action_space)
        yield lambda: update() + len(runner.fill(buffer, policy, 1).index)


@contextlib.contextmanager
def sac_loop(n_envs: int) -> Iterator[Work]:
    network = Actor()
    with contextlib.closing(gym.make_vec(CHEETAH, n_envs, "sync")) as envs:
        obs, update = envs.reset(seed=0)[0], updating(network)

        def work() -> float:
            nonlocal obs
            with torch.no_grad():
                obs = envs.step(network(torch.Tensor(obs)).numpy())[0]
            return update() + n_envs

        yield work


@contextlib.contextmanager
def dqn_loop() -> Iterator[Work]:
    from stable_baselines3.common.buffers import ReplayBuffer as PeerBuffer

    network = Exploring()
    with contextlib.closing(gym.make_vec(CARTPOLE, 1, "sync")) as envs:
        spaces = envs.single_observation_space, envs.single_action_space
        buffer = PeerBuffer(100_000, *spaces, "cpu", handle_timeout_termination=False)
        obs, update = envs.reset(seed=0)[0], updating(network)

        def work() -> float:
            nonlocal obs
            if random.random() < network.epsilon:
                action = np.array([envs.single_action_space.sample()])
            else:
                action = network.q(torch.Tensor(obs)).argmax(1).numpy()
            next_obs, reward, terminated, _, info = envs.step(action)
            buffer.add(obs, next_obs.copy(), action, reward, terminated, info)
            obs = next_obs
            return update() + 1

        yield work


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    table = Table("`fill` of one step after each update", ["case", "the loop, µs", "x the loop", "with `n_workers=0`"])
    cases = {
        "SAC, one HalfCheetah": (CHEETAH, 1, functools.partial(sac_loop, 1)),
        "SAC, eight": (CHEETAH, 8, functools.partial(sac_loop, 8)),
        "DQN, one CartPole": (CARTPOLE, 1, dqn_loop),
    }
    for title, (env_id, n_envs, loop) in cases.items():
        starts = {name: functools.partial(filling, env_id, n_envs, n) for name, n in (("ours", None), ("here", 0))}
        rates = race({"loop": loop, **starts}, quick, 3)
        ratios = [f"{rates[name] / rates['loop']:.2f}" for name in starts]
        table.rows.append([title, f"{1e6 * n_envs / rates['loop']:.0f}", *ratios])
    return [table]
