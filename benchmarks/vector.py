"""`ShmVectorEnv` and `ShmVecEnv` beside the vector envs that they replace, on CartPole.

Each contender steps 16 envs with the same PPO agent in the parent, on one torch thread.
The peers fork, and `AsyncVectorEnv` uses shared memory without copies. The contenders take turns,
and so do the two conditions: an idle machine, and another program that is busy on one core. Each
figure is the mean of the rounds.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv

from benchmarks import floors
from benchmarks.harness import Table, interleaved
from benchmarks.workloads import N_ENVS, WORKLOADS, action_of
from mprunner.vector import ShmVectorEnv
from mprunner.vector.sb3 import ShmVecEnv

ASYNC, SUBPROC = "Gymnasium AsyncVectorEnv", "SB3 SubprocVecEnv"
CONTENDERS: dict[str, Callable[[list[Any]], Any]] = {
    "mprunner `ShmVectorEnv`": ShmVectorEnv,
    "mprunner `ShmVecEnv`": ShmVecEnv,
    "mprunner `ShmVectorEnv`, a process for each env": functools.partial(ShmVectorEnv, n_workers=N_ENVS),
    "the floor of a process for each env": functools.partial(floors.VectorEnv, for_sb3=False, n_workers=N_ENVS),
    "Gymnasium SyncVectorEnv": functools.partial(gym.vector.SyncVectorEnv, copy=False),
    ASYNC: functools.partial(gym.vector.AsyncVectorEnv, copy=False, context="fork"),
    SUBPROC: functools.partial(SubprocVecEnv, start_method="fork"),
}
STEPS = 16
_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): pass"  # ends with the benchmark, however that ends


@contextlib.contextmanager
def neighbour() -> Iterator[Callable[[bool], None]]:
    """A program that spins on one core, and a switch that runs or suspends it."""
    with subprocess.Popen([sys.executable, "-S", "-c", _SPIN, str(os.getpid())]) as process:
        try:
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
            time.sleep(0.1)  # until it spins
            yield lambda busy: process.send_signal(signal.SIGCONT if busy else signal.SIGSTOP)
        finally:
            process.kill()


class Loop:
    def __init__(self, envs: Any, policy: torch.nn.Module) -> None:
        self.envs, self.policy = envs, policy
        self.obs = envs.reset() if isinstance(envs, VecEnv) else envs.reset(seed=0)[0]

    @torch.no_grad()
    def work(self, prepare: Callable[[], None]) -> float:
        prepare()
        for _ in range(STEPS):
            self.obs = self.envs.step(action_of(self.policy(torch.from_numpy(self.obs))))[0]
        return STEPS * N_ENVS


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    workload = WORKLOADS["cartpole"]
    policy, turns = workload.make_policy(), {}
    with contextlib.ExitStack() as stack:
        loops = {
            name: Loop(stack.enter_context(contextlib.closing(make([workload.make_env] * N_ENVS))), policy)
            for name, make in CONTENDERS.items()
        }
        switch = stack.enter_context(neighbour())
        for busy in (False, True):
            for name, loop in loops.items():
                turns[f"{name} {busy}"] = functools.partial(loop.work, functools.partial(switch, busy))
        rates = interleaved(turns, *((0.05, 1) if quick else (0.6, 7)))
    header = ["contender", "steps/s", "x Async", "x Subproc", "steps/s, one core busy", "share kept"]
    table = Table(f"{workload.title} in the parent, {N_ENVS} envs", header)
    for name in CONTENDERS:
        idle, crowded = rates[f"{name} False"], rates[f"{name} True"]
        ratios = [f"{idle / rates[f'{peer} False']:.1f}" for peer in (ASYNC, SUBPROC)]
        table.rows.append([name, f"{idle:,.0f}", *ratios, f"{crowded:,.0f}", f"{crowded / idle:.0%}"])
    return [table]
