"""Sampling a replay buffer, and the cost of filling it one step at a time.

Sampling: both buffers hold the same transitions of one env, and `sample(256)` ends in CPU tensors,
since that is what Stable-Baselines3 returns. Its buffer is the quickest that it has for the case:
`ReplayBuffer`, or `NStepReplayBuffer` for three steps. Episodes last 100 steps.

Filling: one runner with one CartPole and a published MLP. The bare loop calls the same MLP without
gradients and steps the same env in this process, and stores nothing. A one-step `rollout` shows how
much of the difference any call costs, whatever it stores.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from torch import nn

from benchmarks.harness import Table, interleaved
from mprunner import Episode, MultiEpisodeRunner
from mprunner.replay import ReplayBuffer

BATCH, LENGTH = 256, 100
CASES: dict[str, tuple[spaces.Box, spaces.Space[Any], int, int, int | None]] = {  # capacity, n_step, frame_stack
    "CartPole": (spaces.Box(0, 255, (4,)), spaces.Discrete(2), 50_000, 1, None),
    "CartPole, 3 steps": (spaces.Box(0, 255, (4,)), spaces.Discrete(2), 50_000, 3, None),
    "Humanoid": (spaces.Box(0, 255, (348,), np.float64), spaces.Box(-1, 1, (17,)), 50_000, 1, None),
    "Atari, 4 frames": (spaces.Box(0, 255, (4, 84, 84), np.uint8), spaces.Discrete(4), 10_000, 1, 4),
}


def run(quick: bool) -> list[Table]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        seconds, rounds = (0.02, 1) if quick else (0.3, 7)
        return [_sampling(seconds, rounds, quick), _filling(seconds, rounds)]
    finally:
        torch.set_num_threads(threads)


def _sampling(seconds: float, rounds: int, quick: bool) -> Table:
    header = ["Spaces", "mprunner, µs", "Stable-Baselines3, µs", "Speed-up"]
    table = Table(f"Replay: sample({BATCH}) as tensors", header)
    for name, (observations, actions, capacity, n_step, frame_stack) in CASES.items():
        samplers = _samplers(observations, actions, 2 * LENGTH if quick else capacity, n_step, frame_stack)
        ours, theirs = interleaved(samplers, seconds, rounds).values()
        table.rows.append([name, f"{1e6 / ours:.0f}", f"{1e6 / theirs:.0f}", f"{ours / theirs:.2f}x"])
    return table


def _samplers(
    observations: spaces.Box, actions: spaces.Space[Any], capacity: int, n_step: int, frame_stack: int | None
) -> dict[str, Callable[[], float]]:
    ours = ReplayBuffer(capacity, observations, actions, n_step=n_step, frame_stack=frame_stack)
    if n_step == 1:
        theirs = buffers.ReplayBuffer(capacity, observations, actions, "cpu")
    else:
        theirs = buffers.NStepReplayBuffer(capacity, observations, actions, "cpu", n_steps=n_step)
    episode = _episode(observations, actions, frame_stack)
    obs, action, reward, done = (x[:, None] for x in (episode.obs, episode.action, episode.reward, episode.terminated))
    for _ in range(capacity // LENGTH):
        ours.add(episode)
        for step in range(LENGTH):
            theirs.add(obs[step], obs[step + 1], action[step], reward[step], done[step], [{}])
    return {"ours": _once(lambda: ours.sample(BATCH).torch()), "theirs": _once(lambda: theirs.sample(BATCH))}


def _episode(observations: spaces.Box, actions: spaces.Space[Any], frame_stack: int | None) -> Episode:
    obs = np.array([observations.sample() for _ in range(LENGTH + 1)])
    for step in range(LENGTH if frame_stack else 0):
        obs[step + 1, :-1] = obs[step, 1:]
    action, last = np.array([actions.sample() for _ in range(LENGTH)]), np.arange(LENGTH) == LENGTH - 1
    return Episode(obs, action, np.ones(LENGTH), last, np.zeros(LENGTH, bool), None, None, LENGTH)


class Greedy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return torch.argmax(self.q(obs), 1)


def _filling(seconds: float, rounds: int) -> Table:
    torch.manual_seed(0)
    policy = Greedy()
    with contextlib.ExitStack() as stack:
        contenders = {
            "Bare policy call and env step": _bare(policy, stack.enter_context(gymnasium.make("CartPole-v1")))
        }
        for place, n_workers in (("a worker", 1), ("this process", 0)):
            runner = stack.enter_context(MultiEpisodeRunner("CartPole-v1", n_runners=1, n_workers=n_workers))
            contenders |= _calls(runner, policy, place)
        costs = {name: 1e6 / rate for name, rate in interleaved(contenders, seconds, rounds).items()}
    bare = next(iter(costs.values()))
    rows = [[name, f"{cost:.0f}", f"{cost - bare:.0f}", f"{cost / bare:.2f}x"] for name, cost in costs.items()]
    return Table("Replay: one step of CartPole for each call", ["Call", "µs", "µs more than bare", "Ratio"], rows)


def _calls(runner: MultiEpisodeRunner, policy: nn.Module, place: str) -> dict[str, Callable[[], float]]:
    buffer, snapshot = ReplayBuffer(100_000, runner.observation_space, runner.action_space), runner.publish(policy)
    return {
        f"`fill` in {place}": _once(lambda: runner.fill(buffer, snapshot, 1)),
        f"`rollout` in {place}": _once(lambda: runner.rollout(snapshot, 1)),
    }


def _bare(policy: nn.Module, env: gymnasium.Env[Any, Any]) -> Callable[[], float]:
    obs, _ = env.reset(seed=1)

    @torch.no_grad()
    def steps() -> float:
        nonlocal obs
        for _ in range(LENGTH):
            obs, _, terminated, truncated, _ = env.step(policy(torch.from_numpy(obs[None])).numpy()[0])
            if terminated or truncated:
                obs, _ = env.reset()
        return LENGTH

    return steps


def _once(call: Callable[[], object]) -> Callable[[], float]:
    def contender() -> float:
        call()
        return 1

    return contender
