"""Floors: the least code that does what mprunner promises for a step, on the envs and policies of `steps`.

Each has a process pinned to every core, fixed shared arrays and two semaphores for each process. It
copies and checks what mprunner must, and nothing else: it supervises no worker, handles no error
and knows one kind of space. Its speed bounds what tuning mprunner can still gain.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.bare import Work
from benchmarks.contenders import Task
from benchmarks.workloads import CORES, nudge
from mprunner.envs.wrapper_attrs import call_method
from mprunner.policy.structure import SerializedPolicy
from mprunner.serialize.detector import ChangeDetector
from mprunner.workers.spinner import Spinner
from mprunner.workers.system import SEMAPHORE_BYTES, PosixSemaphore


def shared(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(dtype).itemsize)))


class Crew:
    """Processes that repeat what `prepare(number)` returned, once for each `run`. They spin only if each has a core."""

    def __init__(self, prepare: Callable[[int], Callable[[], None]], count: int = CORES) -> None:
        semaphores = [PosixSemaphore(memory) for memory in shared((2 * count, SEMAPHORE_BYTES), np.uint8)]
        for semaphore in semaphores:
            semaphore.clear()
        self._go, self._done = semaphores[:count], semaphores[count:]
        self._spinner = Spinner() if count <= CORES else None
        context = multiprocessing.get_context("fork")
        self._processes = [context.Process(target=self._serve, args=(prepare, at), daemon=True) for at in range(count)]
        for process in self._processes:
            process.start()

    def _serve(self, prepare: Callable[[int], Callable[[], None]], number: int) -> None:
        if self._spinner is not None:
            os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[number]})
        torch.set_num_threads(1)
        work, parent, go, done = prepare(number), os.getppid(), self._go[number], self._done[number]
        while True:
            if (self._spinner is not None and self._spinner.spin(go.poll)) or go.wait(1):
                work()
                done.post()
            elif os.getppid() != parent:
                return

    def run(self) -> None:
        for go in self._go:
            go.post()
        for done in reversed(self._done):
            if not ((self._spinner is not None and self._spinner.spin(done.poll)) or done.wait(60)):
                raise RuntimeError("a floor's process has failed")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


@contextlib.contextmanager
def rollout(task: Task) -> Iterator[Work]:
    """Both sides look whether the policy has changed, with mprunner's own watch, and its weights are copied."""
    policy, rows, probe = task.policy, (task.steps, task.n_envs), task.workload.make_env().observation_space
    dumped = SerializedPolicy(policy).weights
    watch, weights = ChangeDetector(policy, dumped.arrays), shared((dumped.nbytes,), np.uint8)
    columns = {name: shared(rows + probe.shape, probe.dtype) for name in ("obs", "next_obs")}
    columns |= {name: shared(rows, np.float32) for name in ("reward", "logprob", "value")}
    columns |= {name: shared(rows, bool) for name in ("terminated", "truncated", "done", "first", "valid")}
    columns["action"] = shared(rows, np.int64)
    episodes, counts = shared((CORES, math.prod(rows), 4), np.float64), shared((CORES,), np.int64)

    def prepare(core: int) -> Callable[[], None]:
        own = {name: column[:, core * task.width : (core + 1) * task.width] for name, column in columns.items()}
        player, private = _Player(task, own, core), weights.copy()

        def work() -> None:
            assert watch.unchanged()
            private[:] = weights
            ended = player.play()
            counts[core] = len(ended)
            if ended:
                episodes[core, : len(ended)] = ended

        return work

    def work() -> float:
        nudge(policy)
        assert watch.unchanged()
        dumped.write(weights)
        crew.run()
        result = {name: column[:] for name, column in columns.items()}  # a result has views of its own
        ended = np.concatenate([episodes[core, :count] for core, count in enumerate(counts.tolist())])
        result |= {f"episode {at}": ended[:, at].astype(np.int64) for at in range(4)}
        return result["reward"].size

    with contextlib.closing(Crew(prepare)) as crew:
        yield work


class _Player:
    """One process's share of a rollout."""

    def __init__(self, task: Task, columns: dict[str, np.ndarray], core: int) -> None:
        envs = [task.workload.make_env() for _ in range(task.width)]
        self.latest = np.stack([env.reset(seed=core * task.width + at)[0] for at, env in enumerate(envs)])
        self.slots = [(at, env.step, env.reset) for at, env in enumerate(envs)]
        self.policy, self.columns, self.returns, self.lengths = task.policy, columns, [0.0] * len(envs), [0] * len(envs)

    def play(self) -> list[tuple[int, int, float, int]]:
        columns, latest, returns, lengths = self.columns, self.latest, self.returns, self.lengths
        obs, dtype, shape, set_gradients = columns["obs"], latest.dtype, latest.shape[1:], torch._C._set_grad_enabled
        rewards, finals, ended, last = [], [], [], len(obs) - 1
        obs[0] = row = latest
        for step in range(len(obs)):
            set_gradients(False)
            output = self.policy(torch.from_numpy(row.copy()))
            set_gradients(True)
            for name, tensor in output.items() if type(output) is dict else (("action", output),):
                values, column = tensor.numpy(), columns[name]
                assert values.dtype is column.dtype and values.shape == (len(latest),)
                column[step] = values
            actions, row = columns["action"][step], latest if step == last else obs[step + 1]
            for at, env_step, reset in self.slots:
                seen, reward, terminated, truncated, _ = env_step(actions[at])
                assert (
                    type(seen) is np.ndarray and seen.dtype is dtype and seen.shape == shape and type(reward) is float
                )
                rewards.append(reward)
                returns[at] += reward
                lengths[at] += 1
                if terminated or truncated:
                    finals.append((step, at, terminated, truncated, seen.copy()))
                    ended.append((step, at, returns[at], lengths[at]))
                    seen, returns[at], lengths[at] = reset()[0], 0.0, 0
                row[at] = seen
        self._complete(rewards, finals)
        return ended

    def _complete(self, rewards: list[float], finals: list[tuple[int, int, bool, bool, np.ndarray]]) -> None:
        columns = self.columns
        columns["reward"].flat = rewards
        columns["next_obs"][:-1], columns["next_obs"][-1] = columns["obs"][1:], self.latest
        for name in ("terminated", "truncated", "done", "first", "valid"):
            columns[name].fill(name == "valid")
        for step, at, terminated, truncated, seen in finals:
            columns["terminated"][step, at], columns["truncated"][step, at] = terminated, truncated
            columns["next_obs"][step, at], columns["done"][step, at] = seen, True
            columns["first"][(step + 1) % len(columns["first"]), at] = True


class VectorEnv:
    """Gymnasium's default autoreset, or with `for_sb3` Stable-Baselines3's and a dict for each env.

    Infos must have the same numbers on every step. `call` takes a method that gives two bools.
    """

    def __init__(self, env_fns: list[Callable[[], Any]], for_sb3: bool, n_workers: int = CORES) -> None:
        env, count = env_fns[0](), len(env_fns)
        self._env_fns, self._for_sb3, self.single_action_space = env_fns, for_sb3, env.action_space
        env.reset()
        self._keys = list(env.step(env.action_space.sample())[4])
        self._obs, self._final = (
            shared((count, *env.observation_space.shape), env.observation_space.dtype) for _ in "ab"
        )
        self._action = shared((count, *env.action_space.shape), env.action_space.dtype)
        self._reward, self._infos = shared((count,), np.float64), shared((len(self._keys), count), np.float64)
        self._terminated, self._truncated, self._masks = (
            shared(shape, bool) for shape in ((count,), (count,), (count, 2))
        )
        self._calling = shared((1,), np.uint8).data
        self._width = count // n_workers
        self._crew = Crew(self._prepare, n_workers)
        self.close = self._crew.close

    def _prepare(self, worker: int) -> Callable[[], None]:
        own = slice(worker * self._width, (worker + 1) * self._width)
        envs = list(enumerate([make() for make in self._env_fns[own]], own.start))
        for at, env in envs:
            self._obs[at] = env.reset()[0]
        masks = self._masks
        obs, dtype, shape, due = self._obs, self._obs.dtype, self._obs.shape[1:], set()

        def work() -> None:
            if self._calling[0]:
                for at, env in envs:
                    mask = call_method(env, "action_masks")
                    assert type(mask) is np.ndarray and mask.dtype is masks.dtype and mask.shape == (2,)
                    masks[at] = mask
                return
            actions, rewards = self._action.copy(), []
            self._terminated[own] = self._truncated[own] = False
            for at, env in envs:
                if at in due:
                    due.remove(at)
                    seen, reward = env.reset()[0], 0.0
                else:
                    seen, reward, terminated, truncated, info = env.step(actions[at])
                    if info:
                        self._infos[:, at] = list(info.values())
                    if terminated or truncated:
                        self._terminated[at], self._truncated[at] = terminated, truncated
                        if self._for_sb3:
                            self._final[at], seen = seen, env.reset()[0]
                        else:
                            due.add(at)
                assert type(seen) is np.ndarray and seen.dtype is dtype and seen.shape == shape
                obs[at] = seen
                rewards.append(reward)
            self._reward[own] = rewards

        return work

    def reset(self, seed: int | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        """The processes have done that."""
        return self._obs.copy(), {}

    def call(self, name: str) -> tuple[np.ndarray, ...]:
        self._calling[0] = 1
        self._crew.run()
        self._calling[0] = 0
        return tuple(self._masks.copy())

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        assert actions.shape == self._action.shape
        self._action[:] = actions
        self._crew.run()
        if not self._for_sb3:
            info = {key: column.copy() for key, column in zip(self._keys, self._infos, strict=False)}
            info |= {f"_{key}": np.ones(len(actions), bool) for key in self._keys}
            return self._obs.copy(), self._reward.copy(), self._terminated.copy(), self._truncated.copy(), info
        done, keys = self._terminated | self._truncated, [*self._keys, "TimeLimit.truncated"]
        infos = [dict(zip(keys, (*row, False), strict=True)) for row in self._infos.T.tolist()]
        for at in done.nonzero()[0]:
            infos[at] |= {"terminal_observation": self._final[at].copy(), keys[-1]: not self._terminated[at]}
        return self._obs.copy(), self._reward.astype(np.float32), done, infos
