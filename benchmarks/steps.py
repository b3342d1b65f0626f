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
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks import contenders, floors
from benchmarks.bare import Work
from benchmarks.contenders import Task
from benchmarks.harness import Table, interleaved, race
from benchmarks.selection import chosen
from benchmarks.workloads import CORES, N_ENVS, WORKLOADS, Greedy, mlp
from mprunner import MultiEpisodeRunner
from mprunner.vector import ShmVectorEnv
from mprunner.vector.sb3 import ShmVecEnv

CARTPOLE, HALFCHEETAH = WORKLOADS["cartpole"], WORKLOADS["halfcheetah"]
SLEEPERS = 64
STARTS = 12


def policies() -> dict[str, torch.nn.Module]:
    return {"PPO agent": CARTPOLE.make_policy(), "MLP and argmax": Greedy(mlp(4, 64, 2))}


def rollouts(quick: bool) -> Table:
    table = Table(
        "`rollout` on CartPole", ["policy", "steps per call", "steps/s", "x bare loop", "floor, x bare loop", "x floor"]
    )
    for name, steps in (("PPO agent", 128), ("MLP and argmax", 128), ("MLP and argmax", 1)):
        task = Task(CARTPOLE, policies()[name], steps, 0)
        starts = {
            "bare": functools.partial(contenders.bare_loop, task, meeting=True),
            "ours": functools.partial(contenders.rollout, task),
            "floor": functools.partial(floors.rollout, task),
        }
        rates = race(starts, quick, STARTS)
        ratios = [f"{rates[key] / rates['bare']:.2f}" for key in ("ours", "floor")]
        table.rows.append([name, str(steps), f"{rates['ours']:,.0f}", *ratios, f"{rates['ours'] / rates['floor']:.3f}"])
    return table


class Masked(gym.Wrapper[Any, Any, Any, Any]):
    """Has the method that MaskablePPO calls before each step."""

    def action_masks(self) -> np.ndarray:
        return np.ones(2, bool)


@contextlib.contextmanager
def stepping(make: Callable[[], Any], how: str = "step", pinned: bool = False) -> Iterator[Work]:
    envs = make()
    for pid, core in zip(envs.pids, sorted(os.sched_getaffinity(0)), strict=False) if pinned else ():
        os.sched_setaffinity(pid, {core})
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

    with contextlib.closing(envs):
        yield work


def vector_envs(quick: bool) -> Table:
    table = Table("Vector envs", ["env", "contender", "steps/s", "x `SyncVectorEnv`", "x `ShmVectorEnv`"])
    for name, workload in (("CartPole", CARTPOLE), ("HalfCheetah", HALFCHEETAH)):
        env_fns = [lambda make=workload.make_env: Masked(make())] * N_ENVS
        ours = functools.partial(ShmVectorEnv, env_fns, n_workers=CORES)
        for_sb3 = functools.partial(ShmVecEnv, env_fns, n_workers=CORES)
        floor = functools.partial(floors.VectorEnv, env_fns, for_sb3=False)
        made: dict[str, tuple[Any, ...]] = {
            "`SyncVectorEnv`": (functools.partial(gym.vector.SyncVectorEnv, env_fns),),
            "`ShmVectorEnv`": (ours,),
            "`ShmVecEnv`": (for_sb3,),
            "`ShmVectorEnv`, workers pinned": (ours, "step", True),
            "`ShmVecEnv`, workers pinned": (for_sb3, "step", True),
            "with `step_async`": (ours, "async"),
            "with `max_restarts`": (functools.partial(ours, max_restarts=1),),
            "with a `call` before each step": (ours, "call"),
            "floor of `ShmVectorEnv`": (floor,),
            "floor of `ShmVecEnv`": (functools.partial(floor, for_sb3=True),),
            "floor with a `call`": (floor, "call"),
        }
        rates = race({label: functools.partial(stepping, *how) for label, how in made.items()}, quick, STARTS)
        for label, rate in rates.items():
            ratios = [f"{rate / rates[other]:.2f}" for other in ("`SyncVectorEnv`", "`ShmVectorEnv`")]
            table.rows.append([name, label, f"{rate:,.0f}", *ratios])
    return table


def central(quick: bool) -> Table:
    table = Table("Central inference on CartPole", ["policy", "steps/s", "x a loop over `ShmVectorEnv`"])
    for name, policy in policies().items():
        task = Task(CARTPOLE, policy, 4 if quick else 128, 0)
        starts = {"loop": functools.partial(contenders.shm_vector_env, task), "ours": functools.partial(rolling, task)}
        rates = race(starts, quick, STARTS)
        table.rows.append([name, f"{rates['ours']:,.0f}", f"{rates['ours'] / rates['loop']:.2f}"])
    return table


@contextlib.contextmanager
def rolling(task: Task) -> Iterator[Work]:
    layout = {"n_runners": CORES, "envs_per_runner": task.width}
    with MultiEpisodeRunner(task.workload.make_env, inference="central", **layout) as runner:
        yield lambda: runner.rollout(task.policy, task.steps).reward.size


class Cached(torch.nn.Module):
    """Its state is as large as a small transformer's KV cache, and it makes a new one on each step."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = torch.nn.Linear(4, 128), torch.nn.Linear(128, 2)

    def initial_state(self, count: int) -> tuple[torch.Tensor, ...]:
        return tuple(torch.zeros(count, 128, 128) for _ in range(8))

    def forward(self, obs: torch.Tensor, state: tuple[torch.Tensor, ...]) -> dict[str, Any]:
        x = self.embed(obs)[:, None]
        state = tuple(torch.cat([cache[:, 1:], x], 1) for cache in state)
        for keys, values in zip(state[::2], state[1::2], strict=True):
            x = x + torch.nn.functional.scaled_dot_product_attention(x, keys, values)
        return {"action": self.head(x[:, 0]).argmax(1), "state": state}


def kv_cache(quick: bool) -> Table:
    torch.manual_seed(0)
    policy, width, steps = Cached(), N_ENVS // CORES, 4 if quick else 128
    envs = gym.vector.SyncVectorEnv([CARTPOLE.make_env] * width, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)

    @torch.no_grad()
    def plain() -> float:
        obs, state = envs.reset()[0], policy.initial_state(width)
        for _ in range(steps):
            output = policy(torch.from_numpy(obs), state)
            obs, _, terminated, truncated, _ = envs.step(output["action"].numpy())
            state = output["state"]
            for env in np.flatnonzero(terminated | truncated):
                for cache in state:
                    cache[env] = 0
        return steps * width

    with MultiEpisodeRunner(CARTPOLE.make_env, n_runners=1, envs_per_runner=width) as runner:
        works = {"plain": plain, "ours": lambda: runner.rollout(policy, steps).reward.size}
        rates = interleaved(works, 0.01, 1) if quick else interleaved(works, 0.5, 20)
    row = [f"{width / rates['ours'] * 1e6:,.0f}", f"{rates['plain'] / rates['ours']:.2f}"]
    return Table("A KV cache of 512 KiB for each env, on one core", ["µs per step", "x a plain loop's time"], [row])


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
    seconds = dict.fromkeys((2, 20) if quick else (400, 4000), 0.0)
    rounds, few = 1 if quick else 30, min(seconds)
    with contextlib.ExitStack() as stack:
        runners = [
            stack.enter_context(MultiEpisodeRunner("FrozenLake-v1", max_steps=2, n_runners=1, envs_per_runner=count))
            for count in seconds
        ]
        for runner in runners * rounds:
            runner.reset()
            runner.collect("random")
            began = time.perf_counter()
            runner.rollout("random", 1)
            seconds[runner.n_envs] += (time.perf_counter() - began) / rounds
    rows = [[f"{count:,}", f"{cost * 1e3:.1f}", f"{cost / seconds[few]:.1f}"] for count, cost in seconds.items()]
    return Table("A `rollout` of one step that first resets every env", ["envs", "ms", "x the first"], rows)


MEASURES = {
    "rollout": rollouts,
    "vector": vector_envs,
    "central": central,
    "state": kv_cache,
    "parent": parent_cpu,
    "resets": after_collect,
}


def run(quick: bool) -> list[Table]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return [measure(quick) for measure in chosen("measures", MEASURES).values()]
