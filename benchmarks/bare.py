"""The ceilings for a collector: one process per core that steps envs and stores nothing, with a policy or without."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.workloads import CORES, Workload, action_of

Work = Callable[[], float]
"""Does some work and returns how much."""


@contextlib.contextmanager
def on_every_core(prepare: Callable[[int], Work], seconds: float) -> Iterator[Work]:
    """Runs `prepare(core)` in a process per core. Each call repeats what it returned for `seconds`.

    With 0 seconds each does it once, so the processes meet after every piece of work.
    """
    context, pipes, processes = multiprocessing.get_context("fork"), [], []
    for core in range(CORES):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(theirs, prepare, core, seconds), daemon=True))
        processes[-1].start()
        pipes.append(ours)
        theirs.close()

    def work() -> float:
        for pipe in pipes:
            pipe.send_bytes(b"go")
        return float(sum(pipe.recv() for pipe in pipes))

    try:
        yield work
    finally:
        for process, pipe in zip(processes, pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


def _serve(pipe: Connection, prepare: Callable[[int], Work], core: int, seconds: float) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(core)
    work = prepare(core)
    with torch.no_grad():
        while pipe.recv_bytes():
            deadline, amount = time.perf_counter() + seconds, work()
            while time.perf_counter() < deadline:
                amount += work()
            pipe.send(amount)


def stepping_alone(make_env: Callable[[], Any], width: int, core: int) -> Work:
    """A few steps of `width` envs with random actions that were drawn beforehand: the limit."""
    envs = [make_env() for _ in range(width)]
    for at, env in enumerate(envs):
        env.reset(seed=core * width + at)
    if hasattr(envs[0], "possible_agents"):
        return _stepping_agents(envs)
    envs[0].action_space.seed(core)
    drawn = [envs[0].action_space.sample() for _ in range(1009)]
    actions, slots, steps = itertools.cycle(drawn), [(env.step, env.reset) for env in envs], max(1, 32 // width)

    def work() -> float:
        for _ in range(steps):
            for (step, reset), action in zip(slots, actions):  # noqa: B905
                _, _, terminated, truncated, _ = step(action)
                if terminated or truncated:
                    reset()
        return steps * width

    return work


def _stepping_agents(envs: list[Any]) -> Work:
    """The same for PettingZoo. A parallel env's agents take action 0, and a turn-based one's their first legal one."""

    def work() -> float:
        for env in envs:
            if not hasattr(env, "agent_iter"):
                env.step(dict.fromkeys(env.agents, 0))
            else:
                env.step(env.last()[0]["action_mask"].argmax())
            if not env.agents or (hasattr(env, "agent_iter") and all(env.terminations.values())):
                env.reset()
        return len(envs)

    return work


def stepping(workload: Workload, policy: nn.Module, width: int, steps: int, core: int) -> Work:
    """`steps` steps of `width` envs, whose observations go straight into the policy's input."""
    envs = [workload.make_env() for _ in range(width)]
    obs = np.stack([env.reset(seed=core * width + at)[0] for at, env in enumerate(envs)])
    obs = obs.astype(np.float32) if obs.dtype == np.float64 else obs
    batch, slots = torch.from_numpy(obs), [(at, env.step, env.reset) for at, env in enumerate(envs)]

    def work() -> float:
        for _ in range(steps):
            actions = action_of(policy(batch))  # Gymnasium checks numpy integers faster than Python's
            for at, step, reset in slots:
                seen, _, terminated, truncated, _ = step(actions[at])
                obs[at] = reset()[0] if terminated or truncated else seen
        return steps * width

    return work


def stepping_natively(workload: Workload, policy: nn.Module, width: int, steps: int, core: int) -> Work:
    """The same with one natively vectorised env. Rows spent on resets count."""
    assert workload.make_native is not None
    env = workload.make_native(width)
    obs = env.reset(seed=core)[0]

    def work() -> float:
        nonlocal obs
        for _ in range(steps):
            obs = env.step(action_of(policy(torch.from_numpy(obs))))[0]
        return steps * width

    return work
