"""Env steps per second against the number of cores, in under eight minutes on any machine.

HalfCheetah with the PPO agent, 8 envs for each core and batches of 32 steps. The contenders are those of `throughput`,
and central inference with two cohorts, on a GPU if there is one. Up to five numbers of cores are tried, from one to
all. Each has a process of its own, kept to that many cores, in which the contenders take turns.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.bare import Work
from benchmarks.contenders import CONTENDERS, Contender, Task
from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import WORKLOADS
from mprunner import MultiEpisodeRunner
from mprunner.workers.system import available_cores

WIDTH, STEPS, POINTS = 8, 32, 5
MOST_SECONDS = 450


@contextlib.contextmanager
def central(task: Task) -> Iterator[Work]:
    layout = {"n_runners": 2 * task.cores, "envs_per_runner": task.width // 2}
    with MultiEpisodeRunner(task.workload.make_env, inference="central", cohorts=2, **layout) as runner:
        policy = copy.deepcopy(task.policy).to(_device())
        yield lambda: runner.rollout(policy, task.steps).done.size


def _device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _contenders() -> dict[str, Contender]:
    """Those that fork come first."""
    known = {key: CONTENDERS[key] for key in ("rollout", "accelerate", "shm", "sync", "async", "sb3")}
    known["central"] = Contender(f"mprunner, central on {_device().type}", central)
    known |= {key: CONTENDERS[key] for key in ("torchrl", "envpool", "envpool-async")}
    return {key: one for key, one in chosen("contenders", known).items() if one.installed}


def measure(cores: int, quick: bool) -> dict[str, float]:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    torch.set_num_threads(1)
    workload = WORKLOADS["halfcheetah"]
    task = Task(workload, workload.make_policy(), 2 if quick else STEPS, 0, WIDTH * cores, cores=cores)
    with contextlib.ExitStack() as stack:
        started = {one.label: stack.enter_context(one.start(task)) for one in _contenders().values()}
        return interleaved(started, *((0.01, 1) if quick else (0.3, 6)))


def _in_own_process(cores: int, quick: bool, seconds: float) -> dict[str, float]:
    """Nothing if it takes longer than `seconds`."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rates.json")
        try:
            command = [sys.executable, "-m", __name__, str(cores), str(file), *["quick"] * quick]
            subprocess.run(command, check=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return {}
        return json.loads(file.read_text())


def run(quick: bool) -> list[Table]:
    deadline = time.monotonic() + MOST_SECONDS
    counts = sorted({round(available_cores() ** (at / (POINTS - 1))) for at in range(POINTS)})
    rates = {}
    for at, cores in enumerate(counts):
        rates[cores] = _in_own_process(cores, quick, (deadline - time.monotonic()) / (len(counts) - at))
    header = ["contender", *(f"{cores} core{'s' * (cores > 1)}" for cores in counts)]
    table = Table(f"Steps per second of HalfCheetah-v5, with {WIDTH} envs for each core", header)
    for label in (one.label for one in _contenders().values()):
        table.rows.append([label, *(f"{some[label]:,.0f}" if some else "out of time" for some in rates.values())])
    return [table]


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(int(sys.argv[1]), "quick" in sys.argv[3:])))
