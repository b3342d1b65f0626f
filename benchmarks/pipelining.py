"""What overlapping gains under central inference, shown with stand-ins that sleep and so need no cores.

Each of 16 envs waits 1 ms in a step. The "device" waits 0.5 ms for each row of its batch. With four runners on two
workers, the envs and the device then both take 8 ms for a step of all envs.

`cohorts`: `rollout` with one cohort and with two. TorchRL's `AsyncBatchedCollector` has the fast set-up of its docs: a
process for each env, which all reach a process that serves the policy.

`stream`: learning waits, or keeps Python busy, for as long as collecting takes. A turn is a whole stream, with its
first batch, which nothing overlaps, and the start of the process that acts.

`changeover`: what it costs a worker to go from one runner's random streams to another's.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from benchmarks.contenders import CONTENDERS, Task
from benchmarks.harness import Table, interleaved
from benchmarks.selection import chosen
from benchmarks.workloads import N_ENVS, Greedy, Workload, nudge
from mprunner import MultiEpisodeRunner, interrupts
from mprunner.policy.rng import RngState, borrowing_globals

ENV_SECONDS, ROW_SECONDS = 1e-3, 5e-4
RUNNERS, STEPS = 4, 32


class Waiting(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(ENV_SECONDS)
        return self.env.step(action)


class Device(nn.Linear):
    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        time.sleep(ROW_SECONDS * (obs.numel() // self.in_features))
        return super().forward(obs)


def make_policy() -> nn.Module:
    return Greedy(Device(4, 2))


def central(cohorts: int) -> MultiEpisodeRunner:
    layout = {"n_runners": RUNNERS, "envs_per_runner": N_ENVS // RUNNERS, "n_workers": RUNNERS // 2}
    return MultiEpisodeRunner(Waiting, inference="central", cohorts=cohorts, **layout)


def cohorts(quick: bool) -> Table:
    policy, steps, peer = make_policy(), 4 if quick else 2 * STEPS, CONTENDERS["torchrl-async"]
    with contextlib.ExitStack() as stack:
        contenders = {
            f"mprunner, `cohorts={count}`": functools.partial(
                _rollout, stack.enter_context(central(count)), policy, steps
            )
            for count in (1, 2)
        }
        if peer.installed and not quick:
            task = Task(Workload("stand-ins", Waiting, make_policy), policy, steps, 0)
            contenders[peer.label] = stack.enter_context(peer.start(task))
        rates = interleaved(contenders, *((0.01, 1) if quick else (1.5, 7)))
    rows = [[name, f"{rate:,.0f}", f"{rate / next(iter(rates.values())):.2f}"] for name, rate in rates.items()]
    return Table("Envs and a device that take equally long", ["contender", "steps/s", "x `cohorts=1`"], rows)


def _rollout(runner: MultiEpisodeRunner, policy: nn.Module, steps: int) -> float:
    return runner.rollout(policy, steps).done.size


def _keep_busy(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def stream(quick: bool) -> Table:
    policy, (steps, batches) = make_policy(), (2, 3) if quick else (STEPS // 2, 30)
    table = Table("Central `stream`, with learning as long as collecting", ["learning", "steps/s", "x `lag=0`"])
    with central(2) as runner:
        seconds = steps * N_ENVS / interleaved({"": lambda: _rollout(runner, policy, steps)}, 0.01 * batches, 1)[""]

        def train(lag: int, learn: Callable[[float], None]) -> float:
            for _ in itertools.islice(runner.stream(policy, steps, lag), batches):
                learn(seconds)
                nudge(policy)
            runner.reset()  # it waits for the batch that nobody wanted
            return batches * steps * N_ENVS

        for name, learn in {"waits": time.sleep, "keeps Python busy": _keep_busy}.items():
            contenders = {str(lag): functools.partial(train, lag, learn) for lag in (0, 1)}
            rates = interleaved(contenders, 0, 1 if quick else 2)
            table.rows.append([name, f"{rates['1']:,.0f}", f"{rates['1'] / rates['0']:.2f}"])
    return table


def changeover(quick: bool) -> Table:
    streams = [RngState(seed) for seed in range(2)] * 500

    def swap() -> float:
        for one in streams:
            one.activate()
        return len(streams)

    interrupts.are_ignored = True  # as in a worker
    rate = borrowing_globals(interleaved, {"": swap}, 0.01 if quick else 0.3, 3)[""]
    interrupts.are_ignored = False
    return Table(
        "Changing over between two runners", ["streams", "µs"], [["numpy, Python and torch", f"{1e6 / rate:.1f}"]]
    )


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    measures = chosen("measures", {"cohorts": cohorts, "stream": stream, "changeover": changeover})
    return [measure(quick) for measure in measures.values()]
