"""Ray actors on a local cluster beside local workers: HalfCheetah, 16 envs x 128 steps, new weights each call.

The parent's CPU time counts all of its threads, Ray's too. With it and the bytes, docs/remote.md
works out what limits a large cluster.
"""

from __future__ import annotations

import functools
import time

from benchmarks.harness import Table, interleaved
from benchmarks.workloads import CORES, N_ENVS, WORKLOADS, nudge
from mprunner import MultiEpisodeRunner

STEPS = 128


def run(quick: bool) -> list[Table]:
    workload = WORKLOADS["halfcheetah"]
    policy = workload.make_policy()
    make = functools.partial(MultiEpisodeRunner, workload.make_env, n_runners=CORES, envs_per_runner=N_ENVS // CORES)
    spent: dict[str, list[float]] = {"local workers": [], "Ray": []}

    def work(name: str, runner: MultiEpisodeRunner) -> float:
        nudge(policy)
        began = time.process_time()
        runner.rollout(policy, STEPS)
        spent[name].append(time.process_time() - began)
        return STEPS * N_ENVS

    with make() as local, make(backend="ray") as remote:
        contenders = {
            name: functools.partial(work, name, one) for name, one in zip(spent, (local, remote), strict=True)
        }
        rates = interleaved(contenders, *((0.01, 1) if quick else (1.0, 7)))
        batch = remote.rollout(policy, STEPS)
    returned = (
        sum(getattr(batch, name).nbytes for name in ("obs", "next_obs", "action", "reward")) + 5 * batch.done.size
    )
    weights = sum(parameter.nbytes for parameter in policy.parameters())
    header = ["backend", "steps/s", "x local", "parent CPU per worker and call", "returned per worker", "weights"]
    table = Table("Ray backend, HalfCheetah-v5", header)
    for name, seconds in spent.items():
        cpu = sorted(seconds)[len(seconds) // 2] / CORES
        sizes = [f"{returned / CORES / 1e3:.0f} kB", f"{weights / 1e3:.0f} kB"]
        ratio = rates[name] / rates["local workers"]
        table.rows.append([name, f"{rates[name]:,.0f}", f"{ratio:.2f}", f"{cpu * 1e3:.2f} ms", *sizes])
    return [table]
