"""The loop of DQN and SAC: one step of each env after each change of the weights.

`fill(buffer, policy, 1)` with an accelerated policy runs beside a loop over `SyncVectorEnv` with the eager one. SAC's
loop stores nothing. DQN's is CleanRL's: it calls its network only when it does not explore, and adds to
Stable-Baselines3's buffer. Its epsilon falls a little on each step, from 0.05. The update itself is left out.

The floor is the least code that does `fill`'s work in other processes. The parent looks whether more than weights and
numbers have changed, with mprunner's own detector, and copies those. Each process runs a graph that was written for
export, steps, and writes its rows. It supervises nothing, links no rows, and never compares the graph with torch.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from benchmarks import graph_floor
from benchmarks.bare import Work
from benchmarks.floors import Crew, shared
from benchmarks.harness import Table, race
from benchmarks.workloads import CORES
from mprunner import MultiEpisodeRunner, accelerate
from mprunner.acceleration import sessions
from mprunner.policy.structure import SerializedPolicy
from mprunner.replay import ReplayBuffer
from mprunner.serialize.detector import ChangeDetector

CHEETAH, CARTPOLE = "HalfCheetah-v5", "CartPole-v1"
CAPACITY = 100_000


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
        buffer = ReplayBuffer(CAPACITY, runner.observation_space, runner.action_space)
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
        buffer = PeerBuffer(CAPACITY, *spaces, "cpu", handle_timeout_termination=False)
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


class _ForExport(nn.Module):
    """Either network, with its noise and its epsilon as inputs."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, obs: torch.Tensor, noise: torch.Tensor, epsilon: torch.Tensor) -> torch.Tensor:
        network = self.network
        if isinstance(network, Exploring):
            return torch.where(noise[:, 0] < epsilon, (2 * noise[:, 1]).long(), network.q(obs).argmax(1))
        hidden = network.torso(obs.float())
        return (network.mean(hidden) + noise * (-5 + 3.5 * (network.log_std(hidden).tanh() + 1)).exp()).tanh()


@contextlib.contextmanager
def floor(env_id: str, n_envs: int) -> Iterator[Work]:
    network, count = Actor() if env_id == CHEETAH else Exploring(), min(CORES, n_envs)
    width, space, exportable = n_envs // count, gym.make(env_id).observation_space, _ForExport(network).eval()
    obs = np.zeros((width, *space.shape), space.dtype)
    inputs = {"obs": obs, "noise": np.zeros((width, 6), np.float32), "epsilon": shared((1,), np.float32)}
    example = {name: torch.from_numpy(array) for name, array in inputs.items()}
    model, action = graph_floor.exported(exportable, example, bakes=False), exportable(**example).detach().numpy()
    parameters = {name: tensor.detach().numpy() for name, tensor in exportable.named_parameters()}
    weights = {name: shared(array.shape, array.dtype) for name, array in parameters.items()}
    rows = CAPACITY // n_envs, count, width
    columns = [shared(rows + one.shape[1:], one.dtype) for one in (obs, obs, action)]
    columns += [shared(rows, dtype) for dtype in (np.float32, bool, bool)]

    def prepare(number: int) -> Callable[[], None]:
        envs, rng = [gym.make(env_id) for _ in range(width)], np.random.default_rng(number)
        obs[...] = [env.reset(seed=number * width + at)[0] for at, env in enumerate(envs)]
        run = graph_floor.bound(sessions.session_of(model, {}), weights | inputs, [action])
        draw, turns = rng.standard_normal if env_id == CHEETAH else rng.random, itertools.cycle(range(rows[0]))
        before, after, taken, reward, terminated, truncated = (column[:, number] for column in columns)

        def step() -> None:
            t = next(turns)
            draw(out=inputs["noise"], dtype=np.float32)
            run()
            before[t], taken[t] = obs, action
            for at, env in enumerate(envs):
                seen, reward[t, at], terminated[t, at], truncated[t, at], _ = result = env.step(action[at])
                assert type(seen) is np.ndarray and seen.dtype is obs.dtype and seen.shape == space.shape
                after[t, at] = seen
                obs[at] = env.reset()[0] if result[2] or result[3] else seen

        return step

    update = updating(network)
    watch = functools.cache(lambda: ChangeDetector(network, SerializedPolicy(network).weights.arrays))  # after exports
    copies = [(weights[name].data.cast("B"), array.data.cast("B")) for name, array in parameters.items()]

    def work() -> float:
        update()
        assert not watch().moved_arrays() and len(watch().changed_tables()) <= 1
        for target, source in copies:
            target[:] = source
        if env_id == CARTPOLE:
            inputs["epsilon"][0] = network.epsilon
        crew.run()
        return n_envs

    with contextlib.closing(Crew(prepare, count)) as crew:
        yield work


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    header = ["case", "the loop, µs", "x the loop", "its floor", "with `n_workers=0`"]
    table = Table("`fill` of one step after each update", header)
    cases = {
        "SAC, one HalfCheetah": (CHEETAH, 1, functools.partial(sac_loop, 1)),
        "SAC, eight": (CHEETAH, 8, functools.partial(sac_loop, 8)),
        "DQN, one CartPole": (CARTPOLE, 1, dqn_loop),
    }
    for title, (env_id, n_envs, loop) in cases.items():
        starts = {
            "ours": functools.partial(filling, env_id, n_envs, None),
            "floor": functools.partial(floor, env_id, n_envs),
            "here": functools.partial(filling, env_id, n_envs, 0),
        }
        rates = race({"loop": loop, **starts}, quick, 3)
        ratios = [f"{rates[name] / rates['loop']:.2f}" for name in starts]
        table.rows.append([title, f"{1e6 * n_envs / rates['loop']:.0f}", *ratios])
    return [table]
