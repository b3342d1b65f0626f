"""Variable-size observations and many agents, beside what users would otherwise run.

16 envs, 64 steps a batch, a cheap numpy policy and transitions stored. The Graph env has 10 to 40
nodes of 8 features and twice as many edges. AsyncVectorEnv runs with `shared_memory=False`, since
it has no layout for a Graph, and takes the PettingZoo env through a thin Gymnasium adapter. The
plain loop is one process that steps each env in turn, with one batched policy call for each step.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.harness import Table, interleaved
from benchmarks.workloads import CORES, N_ENVS
from mprunner import MultiEpisodeRunner

STEPS = 64


class Graphs(gym.Env[Any, Any]):
    """Each step is a new random graph, after one round of averaging over its edges."""

    observation_space = spaces.Graph(spaces.Box(0, 1, (8,)), spaces.Box(0, 1, (2,)))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.steps = 0
        return self.graph(), {}

    def graph(self) -> spaces.GraphInstance:
        rng = self.np_random
        count = rng.integers(10, 41)
        nodes, links = rng.random((count, 8), np.float32), rng.integers(count, size=(2 * count, 2), dtype=np.int32)
        np.add.at(nodes, links[:, 0], nodes[links[:, 1]])
        return spaces.GraphInstance(nodes / nodes.max(), rng.random((2 * count, 2), np.float32), links)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.steps += 1
        return self.graph(), 1.0, False, self.steps == 100, {}


def by_size(graphs: Any) -> np.ndarray:
    return np.array([len(graph.nodes) % 4 for graph in graphs])


def make_spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def by_largest(obs: np.ndarray) -> np.ndarray:
    return obs[..., :5].argmax(-1)


class Stacked(gym.Env[Any, Any]):
    """simple_spread with its agents along one axis, which is all that Gymnasium's vector envs need."""

    def __init__(self) -> None:
        self.env = make_spread()
        self.agents = self.env.possible_agents
        self.observation_space = gym.vector.utils.batch_space(self.env.observation_space(self.agents[0]), 3)
        self.action_space = spaces.MultiDiscrete([5] * 3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return np.array(list(self.env.reset(seed=seed)[0].values())), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, rewards, *_ = self.env.step(dict(zip(self.agents, action, strict=True)))
        return np.array(list(obs.values())), sum(rewards.values()), False, not self.env.agents, {}


def plain_loop(
    make: Callable[[], Any], policy: Callable[[Any], Any], stack: Callable[[Any], Any]
) -> Callable[[], float]:
    envs = [make() for _ in range(N_ENVS)]
    obs = [env.reset(seed=at)[0] for at, env in enumerate(envs)]

    def work() -> float:
        stored = []
        for _ in range(STEPS):
            for at, action in enumerate(policy(stack(obs))):
                following, reward, terminated, truncated, _ = envs[at].step(action)
                stored.append((obs[at], action, reward, following, terminated, truncated))
                obs[at] = envs[at].reset()[0] if terminated or truncated else following
        return len(stored)

    return work


def vector_loop(env: gym.vector.VectorEnv[Any, Any, Any], policy: Callable[[Any], Any]) -> Callable[[], float]:
    obs = env.reset(seed=0)[0]

    def work() -> float:
        nonlocal obs
        stored = []
        for _ in range(STEPS):
            action = policy(obs)
            stored.append((obs, action, *(result := env.step(action))))
            obs = result[0]
        return len(stored) * N_ENVS

    return work


def run(quick: bool) -> list[Table]:
    header = ["env", "`rollout`, steps/s", "x AsyncVectorEnv", "x a plain loop"]
    table = Table("Variable-size spaces and many agents", header)
    cases = [
        ("Graph", Graphs, Graphs, by_size, tuple),
        ("mpe2 simple_spread", make_spread, Stacked, by_largest, np.array),
    ]
    for name, make, make_plain, policy, stack in cases:
        with (
            MultiEpisodeRunner(make, n_runners=CORES, envs_per_runner=N_ENVS // CORES) as runner,
            contextlib.closing(
                gym.vector.AsyncVectorEnv([make_plain] * N_ENVS, shared_memory=False, copy=False)
            ) as peer,
        ):
            contenders = {
                "ours": lambda runner=runner, policy=policy: runner.rollout(policy, STEPS) and STEPS * N_ENVS,
                "async": vector_loop(peer, policy),
                "plain": plain_loop(make_plain, policy, stack),
            }
            rates = interleaved(contenders, *((0.01, 1) if quick else (0.6, 7)))
        ratios = [f"{rates['ours'] / rates[other]:.2f}" for other in ("async", "plain")]
        table.rows.append([name, f"{rates['ours']:,.0f}", *ratios])
    return [table]
