"""Collecting inside a training loop: `stream`'s overlap, and PPO against Stable-Baselines3's.

`stream`: one worker collects and the parent takes real gradient steps, as many as make learning as
long as collecting, so each has a core. A turn is a whole stream, with its first batch, which
nothing overlaps, and the dropped one at its end.

PPO: the RL Baselines3 Zoo's hyperparameters for CartPole, and the same two 64x64 networks on one
torch thread. Ours is `examples/ppo.py` without its normalisers. A run ends when the last 20
episodes average 475. Collecting includes values and advantages, as SB3's `collect_rollouts` does.
It is the mean of all a run's batches, so `accelerate`'s includes loading its graph from a warm cache
in new workers. Wall time also includes starting the envs.
Contenders take turns seed by seed, and figures are medians.

`--measures` picks `stream` or `ppo`.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import CORES, N_ENVS, WORKLOADS
from examples import ppo
from mprunner import MultiEpisodeRunner, Rollout, accelerate, gae

ZOO = argparse.Namespace(
    envs=8, steps=32, minibatch=256, epochs=20, gamma=0.98, lam=0.8, lr=1e-3, clip=0.2, total_steps=100_000
)
GOAL, WINDOW = 475, 20


def overlap(quick: bool) -> Table:
    steps, batches, policy = *((8, 2) if quick else (128, 30)), WORKLOADS["cartpole"].make_policy()
    optimizer = torch.optim.SGD(policy.parameters(), 1e-6)

    def learn(batch: Rollout, updates: int) -> None:
        obs = batch.flat().torch().obs[:256]
        for _ in range(updates):
            optimizer.zero_grad()
            policy.actor(obs).square().mean().backward()
            optimizer.step()

    def train(lag: int, updates: int) -> float:
        with contextlib.closing(runner.stream(policy, steps, lag)) as stream:
            for batch in itertools.islice(stream, batches):
                learn(batch, updates)
        return batches * steps * N_ENVS

    with MultiEpisodeRunner("CartPole-v1", n_runners=1, envs_per_runner=N_ENVS) as runner:
        sample, timing = runner.rollout(policy, steps), (0.01, 1) if quick else (0.3, 5)
        parts = {"collect": lambda: train(0, 0) and batches, "learn": lambda: learn(sample, 10) or 10}
        alone = interleaved(parts, *timing)
        updates = max(1, round(alone["learn"] / alone["collect"]))
        rates = interleaved({f"mprunner `lag={n}`": functools.partial(train, n, updates) for n in (0, 1)}, *timing)
    times = f"{1e3 / alone['collect']:.0f} ms to collect a batch and {1e3 * updates / alone['learn']:.0f} ms to learn"
    rows = [[name, f"{rate:,.0f}", f"{rate / rates['mprunner `lag=0`']:.2f}"] for name, rate in rates.items()]
    return Table(f"`stream` on CartPole, with {times}", ["contender", "steps/s", "x `lag=0`"], rows)


@dataclass
class Progress:
    """One run of PPO, which gives up after `limit` steps."""

    limit: int
    steps: int = 0
    collecting: list[float] = field(default_factory=list)  # seconds for each batch
    wall: float = math.inf  # seconds until it was solved
    returns: collections.deque[float] = field(default_factory=lambda: collections.deque(maxlen=WINDOW))
    began: float = field(default_factory=time.perf_counter)

    def over(self, collecting_since: float) -> bool:
        """Count a batch, and say whether the run ends with it."""
        now = time.perf_counter()
        self.steps += ZOO.envs * ZOO.steps
        self.collecting.append(now - collecting_since)
        if len(self.returns) == WINDOW and statistics.fmean(self.returns) >= GOAL:
            self.wall = now - self.began
        return self.wall < math.inf or self.steps >= self.limit


def our_ppo(accelerated: bool, seed: int, progress: Progress) -> None:
    torch.manual_seed(seed)
    runners = min(CORES, ZOO.envs)
    layout = {"n_runners": runners, "envs_per_runner": ZOO.envs // runners}
    with MultiEpisodeRunner("CartPole-v1", base_seed=seed * ZOO.envs, **layout) as runner:
        agent = ppo.Agent(runner.observation_space, runner.action_space)
        agent.norm = torch.nn.Identity()
        optimizer = torch.optim.Adam(agent.parameters(), ZOO.lr, eps=1e-5, fused=True)
        policy = accelerate(agent) if accelerated else agent
        while True:
            began = time.perf_counter()
            batch = runner.rollout(policy, ZOO.steps).torch()
            targets = gae(batch, agent.value(batch.obs), agent.value, ZOO.gamma, ZOO.lam)
            progress.returns.extend(batch.episode_returns.tolist())
            if progress.over(began):
                return
            ppo.learn(agent, optimizer, batch, targets, ZOO, 1 - progress.steps / ZOO.total_steps)


def sb3_ppo(subprocesses: bool, seed: int, progress: Progress) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    class Timed(PPO):
        def collect_rollouts(self, *args: Any, **kwargs: Any) -> bool:
            began = time.perf_counter()
            super().collect_rollouts(*args, **kwargs)
            progress.returns.clear()
            progress.returns.extend(episode["r"] for episode in self.ep_info_buffer)
            return not progress.over(began)

    how = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if subprocesses else {}
    with contextlib.closing(make_vec_env("CartPole-v1", ZOO.envs, **how)) as env:
        Timed(
            "MlpPolicy",
            env,
            learning_rate=lambda remaining: ZOO.lr * remaining,
            clip_range=lambda remaining: ZOO.clip * remaining,
            n_steps=ZOO.steps,
            batch_size=ZOO.minibatch,
            n_epochs=ZOO.epochs,
            gamma=ZOO.gamma,
            gae_lambda=ZOO.lam,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
            seed=seed * ZOO.envs,
        ).learn(ZOO.total_steps)


def against_sb3(quick: bool) -> Table:
    trainers: dict[str, Callable[[int, Progress], None]] = {
        "mprunner": functools.partial(our_ppo, False),
        "mprunner, `accelerate`": functools.partial(our_ppo, True),
        "SB3 DummyVecEnv": functools.partial(sb3_ppo, False),
        "SB3 SubprocVecEnv": functools.partial(sb3_ppo, True),
    }
    runs: dict[str, list[Progress]] = {name: [] for name in trainers}
    for train in trainers.values():  # so that no timed run pays for imports
        train(0, Progress(1))
    for seed, (name, train) in itertools.product(range(1 if quick else 5), trainers.items()):
        runs[name].append(Progress(512 if quick else ZOO.total_steps))
        train(seed, runs[name][-1])
    batches = {name: [statistics.fmean(one.collecting) for one in some] for name, some in runs.items()}
    costs = {name: statistics.median(seconds) / (ZOO.envs * ZOO.steps) for name, seconds in batches.items()}
    best = min(cost for name, cost in costs.items() if name.startswith("SB3"))
    header = [
        "contender",
        "collecting, µs per step",
        "x SB3's better",
        f"steps to {GOAL}",
        f"seconds to {GOAL}",
        "solved",
    ]
    table = Table(f"PPO on CartPole, {ZOO.envs} envs x {ZOO.steps} steps", header)
    for name, some in runs.items():
        steps, wall = statistics.median(one.steps for one in some), statistics.median(one.wall for one in some)
        reached = [f"{steps:,.0f}", f"{wall:.1f}"] if wall < math.inf else ["not reached"] * 2
        solved = f"{sum(one.wall < math.inf for one in some)} of {len(some)}"
        table.rows.append([name, f"{costs[name] * 1e6:.1f}", f"{costs[name] / best:.2f}", *reached, solved])
    return table


def run(quick: bool) -> list[Table]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return [measure(quick) for measure in chosen("measures", {"stream": overlap, "ppo": against_sb3}).values()]
