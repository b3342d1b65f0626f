"""What mprunner costs beyond the envs and the policy: per call, per byte, per worker and at the start.

Speeds are means of interleaved turns. The policy is the PPO agent on CartPole unless a
table says otherwise, with a weight changed before each call. Memory is the proportional set size of
the parent and its workers together, so shared pages count once.

`--measures` picks some, by the keys of `MEASURES`.
"""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks import bare, contenders
from benchmarks.bare import Work
from benchmarks.contenders import CONTENDERS, Task
from benchmarks.harness import Table, interleaved
from benchmarks.pipes import PipeRunner
from benchmarks.selection import chosen
from benchmarks.workloads import CORES, FRAME, N_ENVS, WORKLOADS, Frames, nudge
from mprunner import BaseLearner, EpisodeRunner, MultiEpisodeRunner

CARTPOLE, FRAMES = WORKLOADS["cartpole"], WORKLOADS["frames"]
WIDTH = N_ENVS // CORES
TURN = 0.25


def race(works: dict[str, Work], quick: bool) -> dict[str, float]:
    return interleaved(works, 0.01, 1) if quick else interleaved(works, TURN, 7)


def speeds(title: str, rates: dict[str, float], ratio: str) -> Table:
    """Each rate, and its ratio to the first."""
    first = next(iter(rates.values()))
    rows = [[name, f"{rate:,.0f}", f"{rate / first:.2f}"] for name, rate in rates.items()]
    return Table(title, ["contender", "steps/s", ratio], rows)


def memory() -> float:
    """MiB of this process and its children."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return float(sum(process.memory_full_info().pss for process in family) / 2**20)


def cartpoles(n_runners: int = CORES, width: int = WIDTH) -> MultiEpisodeRunner:
    return MultiEpisodeRunner("CartPole-v1", n_runners=n_runners, envs_per_runner=width)


def rolling(runner: MultiEpisodeRunner, policy: torch.nn.Module, steps: int) -> Work:
    def work() -> float:
        nudge(policy)
        return runner.rollout(policy, steps).reward.size

    return work


class Learner(BaseLearner):
    """Learning costs next to nothing, so that the loop's own cost shows."""

    def __init__(self, observation_space: Any, action_space: Any) -> None:
        super().__init__(observation_space, action_space)
        self.policy = CARTPOLE.make_policy()

    def act(self, obs: torch.Tensor) -> torch.Tensor:
        return self.policy(obs)["action"][:, None]

    def learn(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        nudge(self.policy)


def classic_turn(runner: Any, merge: Callable[..., Any], learner: Learner, steps: int) -> float:
    batch = merge(*runner.collect(learner, steps=steps, store=True))
    learner.learn(*batch)
    for env, done in enumerate(runner.is_done()):
        if done:
            runner.reset(env)
    return len(batch[2])


def classic_loop(quick: bool) -> Table:
    table = Table("The classic loop", ["runners x steps", "mprunner, steps/s", "pipes, steps/s", "x pipes"])
    for n_runners, steps in [(2, 5)] if quick else [(1, 1), (16, 5), (16, 20)]:
        with cartpoles(n_runners, 1) as runner, contextlib.closing(PipeRunner("CartPole-v1", n_runners)) as pipes:
            spaces = runner.observation_space, runner.action_space
            learner, merge = Learner(*spaces), functools.partial(EpisodeRunner.merge_histories, *spaces)
            works = {
                "ours": functools.partial(classic_turn, runner, merge, learner, steps),
                "pipes": functools.partial(classic_turn, pipes, pipes.merge_histories, learner, steps),
            }
            ours, theirs = race(works, quick).values()
        table.rows.append([f"{n_runners} x {steps}", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"])
    return table


def merge_time(quick: bool) -> Table:
    table = Table("Merging 16 histories of frames", ["MiB merged", "`merge_histories`, µs", "`np.concatenate`, µs"])
    with MultiEpisodeRunner(Frames, n_runners=CORES, envs_per_runner=WIDTH) as runner:
        merge = functools.partial(EpisodeRunner.merge_histories, runner.observation_space, runner.action_space)
        for steps in (1, 2) if quick else (1, 10, 100):
            histories: list[Any] = runner.collect("random", steps, store=True)
            size = sum(field.nbytes for field in merge(*histories)) / 2**20
            viewing = median_seconds(functools.partial(merge, *histories), 201)
            copying = median_seconds(functools.partial(PipeRunner.merge_histories, *histories), 3)
            table.rows.append([f"{size:,.0f}", f"{viewing * 1e6:,.0f}", f"{copying * 1e6:,.0f}"])
    return table


def median_seconds(function: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        function()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def flat_memory(quick: bool) -> Table:
    table, calls = Table("Memory while results of 16 envs x 5 steps are dropped", ["calls", "MiB", "change, MiB"]), 0
    with cartpoles() as runner:
        work, sizes = rolling(runner, CARTPOLE.make_policy(), 5), []
        for mark in (10, 20) if quick else (500, 1000, 5000, 10_000):
            for _ in range(mark - calls):
                work()
            calls, sizes = mark, [*sizes, memory()]
            table.rows.append([f"{calls:,}", f"{sizes[-1]:,.1f}", f"{sizes[-1] - sizes[0]:+.1f}"])
    return table


def native(quick: bool) -> Table:
    """Every row counts here, those spent on resets too, since the bare loop does not look at them."""
    task = Task(CARTPOLE, CARTPOLE.make_policy(), 4 if quick else 128, 0.01 if quick else TURN, 1024)
    prepare = functools.partial(bare.stepping_natively, CARTPOLE, task.policy, task.width, 4)
    rows = task.steps * task.n_envs

    def in_rows(work: Work) -> Work:
        return lambda: work() and rows

    with contextlib.ExitStack() as stack:
        works = {"bare loop": stack.enter_context(bare.on_every_core(prepare, task.turn))}
        for contender in (CONTENDERS[key] for key in ("native", "envpool", "envpool-async")):
            if contender.installed:
                works[contender.label] = in_rows(stack.enter_context(contender.start(task)))
        return speeds(f"Native CartPoles, 1,024 envs x {task.steps} steps", race(works, quick), "x bare loop")


def copying(steps: int, core: int) -> Work:
    """Copy each env's frame once for each step, into memory that is as large as a batch and in use already."""
    frames, store = np.full((WIDTH, *FRAME), core, np.uint8), np.ones((steps, WIDTH, *FRAME), np.uint8)

    def work() -> float:
        for row in store:
            for at in range(WIDTH):
                row[at] = frames[at]
        return steps * WIDTH

    return work


def frames(quick: bool) -> Table:
    task = Task(FRAMES, FRAMES.make_policy(), 4 if quick else 128, 0)
    with (
        bare.on_every_core(functools.partial(copying, task.steps), 0) as copy,
        contenders.rollout(task) as both,
        contenders.rollout(task, next_obs=False) as lean,
        MultiEpisodeRunner(Frames, n_runners=CORES, envs_per_runner=WIDTH) as runner,
    ):
        works = {
            "one copy per frame, on every core": copy,
            "mprunner `next_obs=False`, random actions": lambda: (
                runner.rollout("random", task.steps, next_obs=False).reward.size
            ),
            "mprunner `next_obs=False`": lean,
            "mprunner `rollout`": both,
        }
        rates = race(works, quick)
    floor = next(iter(rates.values()))
    rows = [[name, f"{rate:,.0f}", f"{floor / rate:.2f}"] for name, rate in rates.items()]
    return Table(f"{FRAMES.title}, against copying them", ["contender", "steps/s", "x the time of one copy"], rows)


def short_calls(quick: bool) -> Table:
    policy = CARTPOLE.make_policy()
    with cartpoles() as long, cartpoles() as short:
        works = {"mprunner, 128 steps": rolling(long, policy, 128), "mprunner, 5 steps": rolling(short, policy, 5)}
        return speeds("Short calls on 16 CartPoles", race(works, quick), "x 128 steps")


def start(quick: bool) -> Table:
    table = Table(
        "From the constructor to a first batch of one step, with `fork`",
        ["runners x envs", "in all, ms", "making a core's envs, ms", "beyond that, ms"],
    )
    policy, repeats = CARTPOLE.make_policy(), 1 if quick else 9
    making = median_seconds(lambda: [CARTPOLE.make_env().reset(seed=0) for _ in range(WIDTH)], repeats)
    for n_runners in (CORES,) if quick else dict.fromkeys((CORES, N_ENVS)):
        times = []
        for _ in range(repeats):
            began = time.perf_counter()
            with cartpoles(n_runners, N_ENVS // n_runners) as runner:
                runner.rollout(policy, 1)
                times.append(time.perf_counter() - began)
        total = statistics.median(times)
        cells = [f"{seconds * 1e3:.0f}" for seconds in (total, making, total - making)]
        table.rows.append([f"{n_runners} x {N_ENVS // n_runners}", *cells])
    return table


def cost(repeats: int, runners: int = CORES, envs: int = WIDTH, steps: int = 32, held: int = 1) -> tuple[float, float]:
    """Seconds to collect `held` batches and keep them, and the MiB that they and the runner take."""
    policy, before = CARTPOLE.make_policy(), memory()
    with cartpoles(runners, envs) as runner:
        runner.rollout(policy, steps)
        kept: list[Any] = []

        def collect() -> None:
            kept.clear()
            for _ in range(held):
                nudge(policy)
                kept.append(runner.rollout(policy, steps))

        return median_seconds(collect, repeats), memory() - before


def scaling(quick: bool) -> Table:
    table = Table("Ten times as much", ["of", "ms", "x time", "MiB", "x memory"])
    bases = {"envs": 32, "steps": 256, "runners": CORES, "held": 30}
    names = {"envs": "envs per runner", "held": "held results"}
    for what, base in bases.items():
        base = 1 if quick else base
        (time_1, size_1), (time_10, size_10) = (cost(1 if quick else 5, **{what: n}) for n in (base, 10 * base))
        times = [f"{time_1 * 1e3:,.1f} to {time_10 * 1e3:,.1f}", f"{time_10 / time_1:.1f}"]
        sizes = [f"{size_1:,.0f} to {size_10:,.0f}", f"{size_10 / size_1:.1f}"]
        table.rows.append([f"{names.get(what, what)}, {base} to {10 * base}", *times, *sizes])
    return table


def parent_cost(quick: bool) -> Table:
    """Workers outnumber cores here, so the parent blocks and its CPU time has no spinning in it."""
    table = Table(
        "The parent's CPU time for a `rollout` of one step",
        ["workers", "µs per call", "µs per worker and call", "most calls/s"],
    )
    policy, calls, costs = CARTPOLE.make_policy(), 5 if quick else 100, {}
    for n_workers in (3, 6) if quick else (16, 64):
        with cartpoles(n_workers, 1) as runner:
            work = rolling(runner, policy, 1)
            median_seconds(work, 3)
            began = time.process_time()
            median_seconds(work, calls)
            costs[n_workers] = (time.process_time() - began) / calls
    (few, low), (many, high) = costs.items()
    estimate = high + (256 - many) * (high - low) / (many - few)
    for name, n_workers, seconds in [(few, few, low), (many, many, high), ("256, extrapolated", 256, estimate)]:
        table.rows.append(
            [str(name), f"{seconds * 1e6:,.0f}", f"{seconds / n_workers * 1e6:.0f}", f"{1 / seconds:,.0f}"]
        )
    return table


MEASURES = {
    "start": start,
    "scaling": scaling,
    "classic": classic_loop,
    "short": short_calls,
    "parent": parent_cost,
    "memory": flat_memory,
    "merge": merge_time,
    "frames": frames,
    "native": native,  # last, since EnvPool starts threads and the others fork
}


def run(quick: bool) -> list[Table]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    return [measure(quick) for measure in chosen("measures", MEASURES).values()]
