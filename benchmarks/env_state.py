"""What an env's log adds to a step, and what branching costs, both beside a step of the same env in a rollout.

Everything runs in this process, so that CPU time counts all of it and no message does. For the log, three runners with
one seed take the same steps in turn. One has had its logs taken away, and one has a floor in their place.
"""

from __future__ import annotations

import functools
import itertools
import struct
import time
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Table
from mprunner import MultiEpisodeRunner
from mprunner.core.worker import Worker
from mprunner.multi import collector_of

COPIES = 16
_OUTCOME = struct.Struct("d??")
NATIVE = {"native": True, "envs_per_runner": 16}


def envpool_of(name: str, count: int) -> Any:
    import envpool

    return envpool.make_gymnasium(name, num_envs=count, num_threads=1)


LOGGED: dict[str, dict[str, Any]] = {
    "LunarLander": {"env_id": "LunarLander-v3"},
    "BipedalWalker": {"env_id": "BipedalWalker-v3"},
    "PyBullet's hopper": {"env_id": "pybullet_envs_gymnasium:HopperBulletEnv-v0"},
    "EnvPool, 16 Hoppers": {"env_id": functools.partial(envpool_of, "Hopper-v4"), **NATIVE},
    "EnvPool, 16 CartPoles": {"env_id": functools.partial(envpool_of, "CartPole-v1"), **NATIVE},
}
BRANCHED = ("CartPole-v1", "Pendulum-v1", "Hopper-v5", "HalfCheetah-v5", "Humanoid-v5", "ale_py:ALE/Pong-v5")


class FloorLog:
    """The least that a log must do: it keeps each action, and a checksum of what the env returns.

    It does not watch the global generators or numpy's entropy, has no bound, and takes only arrays and numbers.
    """

    def __init__(self) -> None:
        self.actions, self.returned, self.crc = bytearray(), bytearray(), 0

    def stepping(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def logged(action: Any) -> Any:
            self.actions += action.tobytes()
            obs, reward, terminated, truncated, _ = result = step(action)
            if type(reward) is np.ndarray:
                self.returned += b"".join((obs.tobytes(), reward, terminated, truncated))
            else:
                self.returned += obs.tobytes() + _OUTCOME.pack(reward, terminated, truncated)
            if len(self.returned) > 1 << 16:
                self.crc = zlib.crc32(self.returned, self.crc)
                self.returned.clear()
            return result

        return logged

    def resetting(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        return reset


class ReplaceLog(NamedTuple):
    log: Any

    def run(self, worker: Worker) -> None:
        group = worker.runners[0].group
        assert list(group.logs) == [0]
        group.set_log(0, self.log)


def seconds_of(work: Callable[..., object], *args: Any) -> float:
    began = time.process_time()
    work(*args)
    return time.process_time() - began


def log_row(name: str, steps: int, rounds: int) -> list[str]:
    make = functools.partial(MultiEpisodeRunner, **LOGGED[name], n_runners=1, n_workers=0)
    with make() as bare, make() as logged, make() as floor:
        for runner, log in ((bare, None), (floor, FloorLog())):
            with collector_of(runner).session:
                collector_of(runner).ask(ReplaceLog(log))
        seconds = dict.fromkeys((bare, logged, floor), 0.0)
        for order in itertools.islice(itertools.cycle(itertools.permutations(seconds)), rounds):
            for runner in order:
                seconds[runner] += seconds_of(runner.rollout, "random", steps)
        without, ours, least = (total / steps / rounds * 1e6 for total in seconds.values())
    return [name, f"{without:.1f}", f"{ours / without - 1:.1%}", f"{least / without - 1:.1%}", f"{least / ours:.3f}"]


def branch_row(name: str, rounds: int) -> list[str]:
    with MultiEpisodeRunner(name, n_runners=1, envs_per_runner=COPIES, n_workers=0) as runner:
        runner.set_env_state(runner.get_env_state(0))
        step = get = put = seeded = 0.0
        for turn in range(rounds):
            step += seconds_of(runner.rollout, "random", 32) / 32 / COPIES
            get += sum(seconds_of(runner.get_env_state, env) for env in range(COPIES)) / COPIES
            state = runner.get_env_state(0)
            put += seconds_of(runner.set_env_state, state) / COPIES
            seeded += seconds_of(functools.partial(runner.set_env_state, state, seed=turn)) / COPIES
    costs = [f"{cost / step:.1f}" for cost in (get, put, seeded)]
    return [name.removeprefix("ale_py:"), f"{step / rounds * 1e6:.1f}", *costs]


def run(quick: bool) -> list[Table]:
    logs = [log_row(name, *((2, 1) if quick else (64, 360))) for name in LOGGED]
    branches = [branch_row(name, 1 if quick else 20) for name in BRANCHED]
    return [
        Table("An env's log", ["env", "step, µs", "the log's share", "its floor's", "x the floor's speed"], logs),
        Table(
            "Branching, in steps of one env",
            ["env", "step, µs", "`get_env_state`", f"`set_env_state`, for each of {COPIES} copies", "with `seed`"],
            branches,
        ),
    ]
