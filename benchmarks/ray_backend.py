"""Ray actors on a local cluster, with 8 envs x 128 steps in each worker and new weights for each call.

`speed`: HalfCheetah, beside local workers.

`parent`: the parent's CPU time for each reply, with all of its threads, Ray's too. The envs and the policy are
stand-ins with HalfCheetah's shapes and next to no work, so that two cores can host 32 workers.
"""

from __future__ import annotations

import functools
import statistics
import time
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from mprunner import MultiEpisodeRunner

WIDTH, STEPS = 8, 128
WEIGHTS = 142_500  # as many as the PPO agent has


def speed(quick: bool) -> Table:
    from benchmarks.workloads import CORES, WORKLOADS, nudge  # which import torch, as the stand-ins' workers need not

    workload = WORKLOADS["halfcheetah"]
    policy = workload.make_policy()
    make = functools.partial(MultiEpisodeRunner, workload.make_env, n_runners=CORES, envs_per_runner=WIDTH)

    def work(runner: MultiEpisodeRunner) -> float:
        nudge(policy)
        return runner.rollout(policy, STEPS).done.size

    with make() as local, make(backend="ray") as remote:
        contenders = {"local workers": functools.partial(work, local), "Ray": functools.partial(work, remote)}
        rates = interleaved(contenders, *((0.01, 1) if quick else (1.0, 7)))
    rows = [[name, f"{rate:,.0f}", f"{rate / rates['local workers']:.2f}"] for name, rate in rates.items()]
    return Table("Ray backend, HalfCheetah-v5", ["backend", "steps/s", "x local"], rows)


class Still(gym.Env[np.ndarray, np.ndarray]):
    observation_space, action_space = gym.spaces.Box(-1, 1, (17,), np.float64), gym.spaces.Box(-1, 1, (6,))
    obs = np.zeros(17)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self.obs, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.obs, 0.0, False, False, {}


class Idle:
    def __init__(self) -> None:
        self.weights = np.zeros(WEIGHTS, np.float32)

    def __call__(self, obs: np.ndarray) -> dict[str, np.ndarray]:
        zeros = np.zeros((len(obs), 6), np.float32)
        return {"action": zeros, "logprob": zeros[:, 0], "value": zeros[:, 0]}


def parent(quick: bool) -> Table:
    table = Table("The parent's CPU time on Ray", ["workers", "ms per call", "ms per reply", "most steps/s"])
    for count in (2,) if quick else (2, 32):
        policy, spent = Idle(), []
        with MultiEpisodeRunner(Still, n_runners=count, envs_per_runner=WIDTH, backend="ray") as runner:
            for _ in range(6 if quick else 45):
                began = time.process_time()
                policy.weights[0] += 1
                runner.rollout(policy, STEPS)
                spent.append(time.process_time() - began)
        seconds = statistics.fmean(spent[5:])
        most = count * WIDTH * STEPS / seconds
        table.rows.append([str(count), f"{seconds * 1e3:.1f}", f"{seconds / count * 1e3:.2f}", f"{most:,.0f}"])
    return table


def run(quick: bool) -> list[Table]:
    return [measure(quick) for measure in chosen("measures", {"speed": speed, "parent": parent}).values()]
