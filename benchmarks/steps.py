"""What the engine costs for each step, beside the loops that it replaces.

Every table has 16 envs, and its contenders take turns. The bare loop is one process per core that
steps and calls the policy, stores nothing, and meets the others after each batch. Vector envs get
fixed actions, so that nothing hides their cost. Policies have a weight changed before each call.
`floors.py` explains the floors.

`--measures` picks some, by the keys of `MEASURES`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks import contenders, floors
from benchmarks.bare import Work
from benchmarks.contenders import Task
from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import CORES, N_ENVS, WORKLOADS, Greedy, mlp
from mprunner import MultiEpisodeRunner
from mprunner.vector import ShmVectorEnv
from mprunner.vector.sb3 import ShmVecEnv

CARTPOLE, HALFCHEETAH = WORKLOADS["cartpole"], WORKLOADS["halfcheetah"]
SLEEPERS = 64


def race(works: dict[str, Work], quick: bool) -> dict[str, float]:
    return interleaved(works, 0.01, 1) if quick else interleaved(works, 0.15, 25)


def policies() -> dict[str, torch.nn.Module]:
    return {"PPO agent": CARTPOLE.make_policy(), "MLP and argmax": Greedy(mlp(4, 64, 2))}


def rollouts(quick: bool) -> Table:
    table = Table("`rollout` on CartPole", ["policy", "steps per call", "steps/s", "x bare loop", "floor, x bare loop"])
    for name, steps in (("PPO agent", 128), ("MLP and argmax", 128), ("MLP and argmax", 1)):
        task = Task(CARTPOLE, policies()[name], steps, 0)
        with (
            contenders.bare_loop(task, meeting=True) as bare,
            contenders.rollout(task) as ours,
            floors.rollout(task) as floor,
        ):
            rates = race({"bare": bare, "ours": ours, "floor": floor}, quick)
        ratios = [f"{rates[key] / rates['bare']:.2f}" for key in ("ours", "floor")]
        table.rows.append([name, str(steps), f"{rates['ours']:,.0f}", *ratios])
    return table


class Masked(gym.Wrapper[Any, Any, Any, Any]):
    """Has the method that MaskablePPO calls before each step."""

    def action_masks(self) -> np.ndarray:
        return np.ones(2, bool)


def stepping(envs: Any, how: str = "step") -> Work:
    space = envs.action_space if isinstance(envs, ShmVecEnv) else envs.single_action_space
    space.seed(0)
    actions = np.array([[space.sample() for _ in range(N_ENVS)] for _ in range(64)])
    envs.reset()

    def work() -> float:
        for batch in actions:
            if how == "call":
                envs.call("action_masks")
            if how == "async":
                envs.step_async(batch)
                envs.step_wait()
            else:
                envs.step(batch)
        return len(actions) * N_ENVS

    return work


def pinned(envs: Any) -> Any:
    for pid, core in zip(envs.pids, sorted(os.sched_getaffinity(0)), strict=False):
        os.sched_setaffinity(pid, {core})
    return envs


def vector_envs(quick: bool) -> Table:
    table = Table("Vector envs", ["env", "contender", "steps/s", "x `SyncVectorEnv`", "x `ShmVectorEnv`"])
    for name, workload in (("CartPole", CARTPOLE), ("HalfCheetah", HALFCHEETAH)):
        env_fns = [lambda make=workload.make_env: Masked(make())] * N_ENVS
        ours = functools.partial(ShmVectorEnv, env_fns, n_workers=CORES)
        made: dict[str, tuple[Any, str]] = {
            "`SyncVectorEnv`": (gym.vector.SyncVectorEnv(env_fns), "step"),
            "`ShmVectorEnv`": (ours(), "step"),
            "`ShmVecEnv`": (ShmVecEnv(env_fns, n_workers=CORES), "step"),
            "`ShmVectorEnv`, workers pinned": (pinned(ours()), "step"),
            "`ShmVecEnv`, workers pinned": (pinned(ShmVecEnv(env_fns, n_workers=CORES)), "step"),
            "with `step_async`": (ours(), "async"),
            "with `max_restarts`": (ours(max_restarts=1), "step"),
            "with a `call` before each step": (ours(), "call"),
            "floor of `ShmVectorEnv`": (floors.VectorEnv(env_fns, for_sb3=False), "step"),
            "floor of `ShmVecEnv`": (floors.VectorEnv(env_fns, for_sb3=True), "step"),
            "floor with a `call`": (floors.VectorEnv(env_fns, for_sb3=False), "call"),
        }
        with contextlib.ExitStack() as stack:
            for envs, _ in made.values():
                stack.callback(envs.close)
            rates = race({label: stepping(envs, how) for label, (envs, how) in made.items()}, quick)
        for label, rate in rates.items():
            ratios = [f"{rate / rates[other]:.2f}" for other in ("`SyncVectorEnv`", "`ShmVectorEnv`")]
            table.rows.append([name, label, f"{rate:,.0f}", *ratios])
    return table


def central(quick: bool) -> Table:
    table = Table("Central inference on CartPole", ["policy", "steps/s", "x a loop over `ShmVectorEnv`"])
    for name, policy in policies().items():
        task = Task(CARTPOLE, policy, 4 if quick else 128, 0)
        with (
            contenders.shm_vector_env(task) as loop,
            MultiEpisodeRunner(
                CARTPOLE.make_env, n_runners=CORES, envs_per_runner=task.width, inference="central"
            ) as runner,
        ):
            ours = functools.partial(rolling, runner, policy, task.steps)
            rates = race({"loop": loop, "ours": ours}, quick)
        table.rows.append([name, f"{rates['ours']:,.0f}", f"{rates['ours'] / rates['loop']:.2f}"])
    return table


def rolling(runner: MultiEpisodeRunner, policy: torch.nn.Module, steps: int) -> float:
    return runner.rollout(policy, steps).reward.size


class Sleeping(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        time.sleep(0.01)
        return self.env.step(action)


def parent_cpu(quick: bool) -> Table:
    count, steps, rounds = (3, 2, 1) if quick else (SLEEPERS, 32, 7)
    env_fns, zeros = [lambda: Sleeping(CARTPOLE.make_env())] * count, np.zeros(count, np.int64)
    with (
        contextlib.closing(gym.vector.AsyncVectorEnv(env_fns, context="fork")) as peer,
        ShmVectorEnv(env_fns, n_workers=count) as envs,
        MultiEpisodeRunner(env_fns, n_runners=count, inference="central") as runner,
    ):
        peer.reset()
        envs.reset()
        works: dict[str, Callable[[], object]] = {
            "`AsyncVectorEnv`": lambda: [peer.step(zeros) for _ in range(steps)],
            "`ShmVectorEnv`": lambda: [envs.step(zeros)[1] for _ in range(steps)],
            "central inference": lambda: runner.rollout(lambda obs: zeros, steps),
        }
        seconds = dict.fromkeys(works, 0.0)
        for turn in range(rounds + 1):
            for name, work in works.items():
                began = time.process_time()
                work()
                seconds[name] += (time.process_time() - began) / (rounds * steps) if turn else 0
    rows = [[name, f"{cpu * 1e6:,.0f}", f"{cpu / seconds['`AsyncVectorEnv`']:.2f}"] for name, cpu in seconds.items()]
    return Table(
        f"The parent's CPU time with {count} workers whose envs sleep", ["contender", "µs per step", "x Async"], rows
    )


def after_collect(quick: bool) -> Table:
    table, costs = Table("A `rollout` of one step that first resets every env", ["envs", "ms", "x the first"]), []
    for count in (2, 20) if quick else (400, 4000):
        with MultiEpisodeRunner("FrozenLake-v1", max_steps=2, n_runners=1, envs_per_runner=count) as runner:
            times = []
            for _ in range(1 if quick else 15):
                runner.reset()
                runner.collect("random")
                began = time.perf_counter()
                runner.rollout("random", 1)
                times.append(time.perf_counter() - began)
        costs.append(min(times))
        table.rows.append([f"{count:,}", f"{costs[-1] * 1e3:.1f}", f"{costs[-1] / costs[0]:.1f}"])
    return table


MEASURES = {
    "rollout": rollouts,
    "vector": vector_envs,
    "central": central,
    "parent": parent_cpu,
    "resets": after_collect,
}


def run(quick: bool) -> list[Table]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return [measure(quick) for measure in chosen("measures", MEASURES).values()]
