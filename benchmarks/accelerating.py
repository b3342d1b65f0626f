"""What `accelerate` costs: beside its floor, and at the start of a program.

`floor`: the workloads of `throughput` that EnvPool has, with few contenders and many turns, for steadier ratios.
`graph_floor.py` has the floor.

`start`: a new process that has imported torch and made the PPO agent starts two runners on CartPole and takes its first
batch. Eager and accelerated starts take turns, and figures are medians. A cold start has an empty cache.

`--measures` picks either, and `--workloads` picks among those of `floor`.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

import mprunner
from benchmarks import contenders
from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import WORKLOADS

TURNS = {"cartpole": (0.2, 40), "greedy": (0.2, 40), "halfcheetah": (0.3, 30), "pong": (0, 40)}  # seconds, rounds


def beside_the_floor(quick: bool) -> Table:
    header = ["workload", "steps/s", "x EnvPool's better", "floor, x EnvPool's better", "x floor"]
    table = Table("`accelerate` beside its floor", header)
    for key, workload in chosen("workloads", {key: one for key, one in WORKLOADS.items() if one.envpool_id}).items():
        task = contenders.Task(workload, workload.make_policy(), 4 if quick else 128, 0)
        kinds = {workload.title: False} | ({f"{workload.title}, `native=True`": True} if key == "pong" else {})
        rates = _rates(task, kinds, *((0, 1) if quick else TURNS[key]))
        peer = max(rates["sync"], rates["async"])
        for name in kinds:
            ours, floor = rates[name], rates[f"{name} floor"]
            table.rows.append(
                [name, f"{ours:,.0f}", f"{ours / peer:.2f}", f"{floor / peer:.2f}", f"{ours / floor:.3f}"]
            )
    return table


def _rates(task: contenders.Task, kinds: dict[str, bool], seconds: float, rounds: int) -> dict[str, float]:
    """`kinds` says for each name whether its envs are native."""
    from benchmarks import graph_floor  # which imports ONNX Runtime, as a timed start must not have

    with contextlib.ExitStack() as stack:
        works = {}
        for name, native in kinds.items():
            works[name] = stack.enter_context(contenders.rollout(task, accelerate=True, native=native))
            works[f"{name} floor"] = stack.enter_context(graph_floor.rollout(task, native))
        works["sync"] = stack.enter_context(contenders.envpool_sync(task))
        works["async"] = stack.enter_context(contenders.envpool_async(task))
        return interleaved(works, seconds, rounds)


def first_batch(accelerated: bool) -> float:
    """Seconds until this process has it."""
    agent, began = WORKLOADS["cartpole"].make_policy(), time.perf_counter()
    with mprunner.MultiEpisodeRunner("CartPole-v1", n_runners=2, envs_per_runner=8) as runner:
        runner.rollout(mprunner.accelerate(agent) if accelerated else agent, 1)
        return time.perf_counter() - began


def starting(quick: bool) -> Table:
    def seconds(accelerated: bool) -> float:
        code = f"from {__name__} import first_batch; print(first_batch({accelerated}))"
        return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"XDG_CACHE_HOME": cache}))

    with tempfile.TemporaryDirectory() as cache:
        cold = seconds(True)
        turns = [(seconds(False), seconds(True)) for _ in range(1 if quick else 7)]
    eager, warm = map(statistics.median, zip(*turns, strict=True))
    starts = {"eager": eager, "accelerated, warm cache": warm, "accelerated, cold cache": cold}
    rows = [[name, f"{taken:.2f}", f"{taken - eager:+.2f}"] for name, taken in starts.items()]
    return Table("From starting a runner to its first batch", ["policy", "seconds", "beyond eager"], rows)


def run(quick: bool) -> list[Table]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return [measure(quick) for measure in chosen("measures", {"floor": beside_the_floor, "start": starting}).values()]
