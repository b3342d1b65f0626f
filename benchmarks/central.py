"""Central inference beside the same job on `torch.distributed.rpc`.

Eight observers each run 10 episodes of 100 steps. Every step makes a random 10x20x10 state and asks
one agent for an action, which it samples from a 2000->10 layer and five 10->10 layers. Batched, the
agent answers all eight with one forward pass; otherwise it answers each request as it comes.

RPC has a process for each observer, `async_execution` for batching, and the loopback interface only.
It uses the TCP transport: TensorPipe's shared-memory one spins in every process, which is slower
where processes outnumber cores. mprunner runs with a process for each observer too, and with one
for each core. All processes use one torch thread.

The contenders take turns at whole jobs. Throughput is actions per second over a job, as the median
of the rounds. Latency is an observer's wait from having a state to having its action.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributed import rpc

from benchmarks.harness import Table
from benchmarks.workloads import CORES
from mprunner import MultiEpisodeRunner

OBSERVERS, EPISODES, STEPS, STATE = 8, 10, 100, (10, 20, 10)
RPC = "torch.distributed.rpc"
Job = Callable[[int], tuple[float, float]]
"""Runs some episodes, and returns the observers' median and 95th-percentile latency."""


class RandomStates(gym.Env[np.ndarray, int]):
    observation_space = gym.spaces.Box(0, 1, STATE, np.float32)
    action_space = gym.spaces.Discrete(10)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.np_random.random(STATE, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.np_random.random(STATE, np.float32), 1.0, False, False, {}


class Categorical(nn.Sequential):
    """Samples from the logits that its layers give."""

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return torch.multinomial(super().forward(obs).softmax(-1), 1).squeeze(-1)


def make_policy() -> nn.Module:
    return Categorical(nn.Flatten(), nn.Linear(2000, 10), *(nn.Linear(10, 10) for _ in range(5)))


class Agent:
    """RPC calls `alone` and `together` on threads of its own."""

    policy: nn.Module
    lock, states, waiting = threading.Lock(), torch.zeros(OBSERVERS, *STATE), 0
    actions: torch.futures.Future[list[int]] = torch.futures.Future()


def alone(observer: int, state: torch.Tensor) -> int:
    with torch.no_grad():
        return int(Agent.policy(state[None]))


@rpc.functions.async_execution
def together(observer: int, state: torch.Tensor) -> torch.futures.Future[int]:
    with Agent.lock, torch.no_grad():
        Agent.states[observer] = state
        actions = Agent.actions
        mine = actions.then(lambda done: done.value()[observer])
        Agent.waiting = (Agent.waiting + 1) % OBSERVERS
        if not Agent.waiting:
            Agent.actions = torch.futures.Future()
            actions.set_result(Agent.policy(Agent.states).tolist())
    return mine


def observe(observer: int, batch: bool, episodes: int) -> list[float]:
    env, waits = RandomStates(), []
    for _ in range(episodes):
        state, _ = env.reset()
        for _ in range(STEPS):
            began = time.perf_counter()
            action = rpc.rpc_sync(0, together if batch else alone, (observer, torch.from_numpy(state)))
            waits.append(time.perf_counter() - began)
            state = env.step(action)[0]
    return waits


def rpc_job(batch: bool, episodes: int) -> tuple[float, float]:
    futures = [rpc.rpc_async(1 + at, observe, (at, batch, episodes)) for at in range(OBSERVERS)]
    median, slow = np.percentile(torch.futures.wait_all(futures), [50, 95])
    return median, slow


def join_rpc(rank: int, meeting: str) -> None:
    warnings.filterwarnings("ignore", "You are using a Backend")  # RPC warns of its own internals
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{meeting}", _transports=["uv"])
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=1 + OBSERVERS, rpc_backend_options=options)


def serve_rpc(rank: int, meeting: str) -> None:
    join_rpc(rank, meeting)
    rpc.shutdown()  # waits for the agent's


@contextlib.contextmanager
def rpc_group() -> Iterator[None]:
    """The processes meet through a file, since a TCP store would listen on every interface."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        meeting = f"{folder}/meeting"
        for rank in range(1, 1 + OBSERVERS):
            process = multiprocessing.get_context("fork").Process(target=serve_rpc, args=(rank, meeting), daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        join_rpc(0, meeting)
        try:
            yield
        except BaseException:
            rpc.shutdown(graceful=False)
            raise
        rpc.shutdown()


def runner_job(runner: MultiEpisodeRunner, episodes: int) -> tuple[float, float]:
    for _ in range(episodes):
        runner.rollout(Agent.policy, STEPS, next_obs=False)
    waits = [observer["latency"] for observer in runner.latency()["observers"]]
    return statistics.median(wait[50] for wait in waits), statistics.median(wait[95] for wait in waits)


def measure(jobs: dict[str, Job], episodes: int, rounds: int) -> dict[str, np.ndarray]:
    """Each contender's throughput and two latencies."""
    samples: dict[str, list[tuple[float, ...]]] = {name: [] for name in jobs}
    for job in jobs.values():
        job(1)
    for _ in range(rounds):
        for name, job in jobs.items():
            began = time.perf_counter()
            latencies = job(episodes)
            samples[name].append((OBSERVERS * episodes * STEPS / (time.perf_counter() - began), *latencies))
    return {name: np.median(rows, axis=0) for name, rows in samples.items()}


def tabulate(title: str, figures: dict[str, np.ndarray]) -> Table:
    header = ["contender", "actions/s", "x RPC", "median latency (ms)", "share of RPC's", "95th percentile (ms)"]
    table, baseline = Table(title, header), figures[RPC]
    for name, (rate, median, slow) in figures.items():
        latency = [f"{median * 1e3:.2f}", f"{median / baseline[1]:.0%}", f"{slow * 1e3:.2f}"]
        table.rows.append([name, f"{rate:,.0f}", f"{rate / baseline[0]:.1f}", *latency])
    return table


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    Agent.policy = make_policy()
    jobs: dict[bool, dict[str, Job]] = {True: {}, False: {}}
    with contextlib.ExitStack() as stack:
        for batch in jobs:
            for workers in sorted({min(CORES, OBSERVERS), OBSERVERS}):
                runner = MultiEpisodeRunner(
                    RandomStates, STEPS, OBSERVERS, n_workers=workers, inference="central", batch=batch
                )
                jobs[batch][f"mprunner, {workers} workers"] = functools.partial(runner_job, stack.enter_context(runner))
            jobs[batch][RPC] = functools.partial(rpc_job, batch)
        stack.enter_context(rpc_group())  # last, since nothing may fork once its threads run
        return [
            tabulate(f"Central inference, {name}", measure(jobs[batch], *((1, 1) if quick else (EPISODES, 3))))
            for batch, name in ((True, "batched"), (False, "one request at a time"))
        ]
