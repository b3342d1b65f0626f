"""Env steps per second of mprunner, its peers and the bare loop, on six workloads.

Each collects batches of 16 envs x 128 steps with a PPO agent, and stores the transitions with their
log-probabilities and values. mprunner and TorchRL run the policy in one worker per core and get new weights for each
batch. The vector envs have the policy in the parent, on one batch of 16, eagerly or accelerated.
The limit is the envs alone, with ready actions. The bare loop also calls the policy. Both store
nothing, and their processes never wait for each other. The bare loop's second form meets after each batch, as a
synchronous collector must. EnvPool and `native=True` step C++ or numpy ports of the envs, and
EnvPool cannot host the frames env.

All contenders of a workload are started first and then take turns, and each figure is the mean of
its turns. The run fails if they use CPU time while they wait for their turn.

`--workloads` and `--contenders` pick some, by the keys in `workloads.py` and `contenders.py`.
"""

from __future__ import annotations

import contextlib
import time

import psutil
import torch

from benchmarks.contenders import CONTENDERS, Contender, Task
from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import N_ENVS, WORKLOADS, Workload

TURNS = dict.fromkeys(WORKLOADS, (0.3, 15)) | {"halfcheetah": (0.4, 13), "pong": (0.8, 7)}  # seconds, rounds
MOST_IDLE_LOAD = 0.1  # of one core, for all contenders together


def run(quick: bool) -> list[Table]:
    contenders = chosen("contenders", CONTENDERS)
    return [
        compare(workload, contenders, *((4, 0.02, 1) if quick else (128, *TURNS[name])))
        for name, workload in chosen("workloads", WORKLOADS).items()
    ]


def compare(workload: Workload, contenders: dict[str, Contender], steps: int, turn: float, rounds: int) -> Table:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    task = Task(workload, workload.make_policy(), steps, turn)
    entered = {key: contender for key, contender in contenders.items() if contender.suits(workload)}
    entered = {key: contender for key, contender in entered.items() if contender.keeps_state or not workload.has_state}
    with contextlib.ExitStack() as stack:
        started = {key: stack.enter_context(one.start(task)) for key, one in entered.items() if one.installed}
        rates = interleaved(started, turn, rounds)
        require_idle()
    references = {
        "x the limit": rates.get("limit"),
        "x bare loop": rates.get("bare"),
        "x `rollout`": rates.get("rollout"),
        "x SyncVectorEnv": rates.get("sync"),
        "x EnvPool's better": max(rates.get(key, 0) for key in ("envpool", "envpool-async")),
        "x best peer": max((rate for key, rate in rates.items() if entered[key].peer), default=None),
    }
    references = {name: rate for name, rate in references.items() if rate}
    table = Table(f"{workload.title}, {N_ENVS} envs x {steps} steps", ["contender", "steps/s", *references])
    for key, contender in entered.items():
        cells = ["not installed", *[""] * len(references)]
        if key in rates:
            cells = [f"{rates[key]:,.0f}", *(f"{rates[key] / rate:.2f}" for rate in references.values())]
        table.rows.append([contender.label, *cells])
    return table


def require_idle(seconds: float = 0.3, tries: int = 3) -> None:
    """Fail if this process and its children keep using the CPU although nobody has asked for work."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    for _ in range(tries):
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(seconds)
        load = (sum(sum(process.cpu_times()[:2]) for process in family) - before) / seconds
        if load <= MOST_IDLE_LOAD:
            return
    raise RuntimeError(f"idle contenders use {load:.0%} of a core, which slows the others; find it with --contenders")
