"""Collecting inside a training loop: `stream`'s overlap, and PPO against Stable-Baselines3's.

`stream`: one worker collects and the parent takes real gradient steps, as many as make learning as
long as collecting, so each has a core. A turn is a whole stream, with its first batch, which
nothing overlaps, and the dropped one at its end.

PPO: the RL Baselines3 Zoo's hyperparameters for CartPole, and the same two 64x64 networks on one
torch thread. Ours is `examples/ppo.py` without its normalisers. A run has the Zoo's 100,000 steps, and is solved
when the last 20 episodes first average 475. Collecting gives actions, log-probabilities and values. Its time is that of
all a run's batches, so `accelerate`'s includes loading its graph from a warm cache in new workers. The time until
it is solved also includes starting the envs. Contenders take turns of ten batches, and figures are medians over seeds.

`--measures` picks `stream` or `ppo`.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import CORES, N_ENVS, WORKLOADS
from examples import ppo
from mprunner import MultiEpisodeRunner, Rollout, accelerate, gae

ZOO = argparse.Namespace(
    envs=8, steps=32, minibatch=256, epochs=20, gamma=0.98, lam=0.8, lr=1e-3, clip=0.2, total_steps=100_000
)
GOAL, WINDOW, TURN = 475, 20, 10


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


class Batch(NamedTuple):
    """What a trainer yields, before it learns from a batch."""

    collecting: float  # seconds
    advantages: float  # likewise, with the values of the last observations
    returns: list[float]  # of the latest episodes


@dataclass
class Training:
    """One run of PPO."""

    trainer: Generator[Batch]
    steps: int = 0
    collecting: float = 0.0
    advantages: float = 0.0
    wall: float = 0.0
    solved: tuple[float, float] = (math.inf, math.inf)  # after how many steps and seconds

    def take_turn(self, batches: int) -> None:
        for _ in range(batches):
            began = time.perf_counter()
            batch = next(self.trainer)
            self.wall += time.perf_counter() - began
            self.steps += ZOO.envs * ZOO.steps
            self.collecting += batch.collecting
            self.advantages += batch.advantages
            if len(batch.returns) >= WINDOW and statistics.fmean(batch.returns[-WINDOW:]) >= GOAL:
                self.solved = min(self.solved, (self.steps, self.wall))


class Valuing(ppo.Agent):
    """It gives values as it acts, as SB3's does."""

    def forward(self, obs: torch.Tensor) -> dict[str, torch.Tensor]:
        return super().forward(obs) | {"value": self.value(obs)}


def our_ppo(accelerated: bool, seed: int) -> Generator[Batch]:
    torch.manual_seed(seed)
    runners, returns = min(CORES, ZOO.envs), list[float]()
    layout = {"n_runners": runners, "envs_per_runner": ZOO.envs // runners}
    with MultiEpisodeRunner("CartPole-v1", base_seed=seed * ZOO.envs, **layout) as runner:
        agent = Valuing(runner.observation_space, runner.action_space)
        agent.norm = torch.nn.Identity()
        optimizer = torch.optim.Adam(agent.parameters(), ZOO.lr, eps=1e-5, fused=True)
        policy = accelerate(agent) if accelerated else agent
        for steps in itertools.count(ZOO.envs * ZOO.steps, ZOO.envs * ZOO.steps):
            began = time.perf_counter()
            batch = runner.rollout(policy, ZOO.steps)
            collected = time.perf_counter()
            batch = batch.torch()
            targets = gae(batch, batch.extras["value"], agent.value, ZOO.gamma, ZOO.lam)
            returns += batch.episode_returns.tolist()
            yield Batch(collected - began, time.perf_counter() - collected, returns)
            ppo.learn(agent, optimizer, batch, targets, ZOO, 1 - steps / ZOO.total_steps)


def sb3_ppo(subprocesses: bool, seed: int) -> Generator[Batch]:
    """The loop of `PPO.learn`. `collect_rollouts` goes on to the advantages once its last step is in the buffer."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.buffers import RolloutBuffer
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv

    class Timed(RolloutBuffer):
        def add(self, *args: Any) -> None:
            super().add(*args)
            self.added_at = time.perf_counter()

    how = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if subprocesses else {}
    with contextlib.closing(make_vec_env("CartPole-v1", ZOO.envs, **how)) as env:
        model = PPO(
            "MlpPolicy",
            env,
            learning_rate=lambda remaining: ZOO.lr * remaining,
            clip_range=lambda remaining: ZOO.clip * remaining,
            n_steps=ZOO.steps,
            batch_size=ZOO.minibatch,
            n_epochs=ZOO.epochs,
            gamma=ZOO.gamma,
            gae_lambda=ZOO.lam,
            rollout_buffer_class=Timed,
            policy_kwargs={"optimizer_kwargs": {"eps": 1e-5, "fused": True}},
            seed=seed * ZOO.envs,
        )
        (_, callback), buffer = model._setup_learn(ZOO.total_steps), model.rollout_buffer
        while True:
            began = time.perf_counter()
            model.collect_rollouts(env, callback, buffer, ZOO.steps)
            rest = time.perf_counter() - buffer.added_at
            yield Batch(buffer.added_at - began, rest, [episode["r"] for episode in model.ep_info_buffer])
            model._update_current_progress_remaining(model.num_timesteps, ZOO.total_steps)
            model.train()


def against_sb3(quick: bool) -> Table:
    trainers: dict[str, Callable[[int], Generator[Batch]]] = {
        "mprunner": functools.partial(our_ppo, False),
        "mprunner, `accelerate`": functools.partial(our_ppo, True),
        "SB3 DummyVecEnv": functools.partial(sb3_ppo, False),
        "SB3 SubprocVecEnv": functools.partial(sb3_ppo, True),
    }
    for trainer in trainers.values():  # so that no timed run pays for an export, or for this process's imports
        next(trainer(0))
    runs: dict[str, list[Training]] = {name: [] for name in trainers}
    for seed in range(1 if quick else 3):
        for name, trainer in trainers.items():
            runs[name].append(Training(trainer(seed)))
        for _ in range(1 if quick else ZOO.total_steps // (TURN * ZOO.envs * ZOO.steps)):
            for some in runs.values():
                some[-1].take_turn(TURN)
        for some in runs.values():
            some[-1].trainer.close()
    return _ppo_table(runs)


def _ppo_table(runs: dict[str, list[Training]]) -> Table:
    header = ["contender", "collecting, µs per step", "x SB3's better", "with advantages", "x SB3's better"]
    title = f"PPO on CartPole, {ZOO.envs} envs x {ZOO.steps} steps"
    table = Table(title, [*header, f"steps to {GOAL}", f"seconds to {GOAL}"], [[name] for name in runs])
    for share in (0, 1):
        costs = {
            name: statistics.median((one.collecting + share * one.advantages) / one.steps for one in some)
            for name, some in runs.items()
        }
        best = min(cost for name, cost in costs.items() if name.startswith("SB3"))
        for row, cost in zip(table.rows, costs.values(), strict=True):
            row += [f"{cost * 1e6:.1f}", f"{cost / best:.2f}"]
    for row, some in zip(table.rows, runs.values(), strict=True):
        steps, seconds = map(statistics.median, zip(*(one.solved for one in some), strict=True))
        row += [f"{steps:,.0f}", f"{seconds:.1f}"] if steps < math.inf else ["not reached"] * 2
    return table


def run(quick: bool) -> list[Table]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return [measure(quick) for measure in chosen("measures", {"stream": overlap, "ppo": against_sb3}).values()]
