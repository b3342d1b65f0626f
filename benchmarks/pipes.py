"""The classic design, to compare with: the learner and the histories are pickled through pipes."""

from __future__ import annotations

import multiprocessing
import pickle
from multiprocessing.connection import Connection
from typing import Any

import gymnasium as gym
import numpy as np
import torch


class PipeRunner:
    """One process per env. The learner is pickled once for each call, and all processes work at once."""

    def __init__(self, env_id: str, n_runners: int) -> None:
        context, self._pipes, self._processes = multiprocessing.get_context("fork"), [], []
        for seed in range(n_runners):
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_serve, args=(theirs, env_id, seed), daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def collect(self, learner: Any, steps: int, store: bool) -> list[Any]:
        return _ask(self._pipes, "collect", learner, steps, store)

    def is_done(self) -> list[bool]:
        return _ask(self._pipes, "is_done")

    def reset(self, env: int) -> None:
        _ask([self._pipes[env]], "reset")

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()

    @staticmethod
    def merge_histories(*histories: Any) -> tuple[np.ndarray, ...]:
        return tuple(np.concatenate(field) for field in zip(*histories, strict=True))


def _ask(pipes: list[Connection], *message: Any) -> list[Any]:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for pipe in pipes:
        pipe.send_bytes(data)
    return [pipe.recv() for pipe in pipes]


class _Episode:
    def __init__(self, env_id: str, seed: int) -> None:
        self.env = gym.make(env_id)
        self.obs, self.done = self.env.reset(seed=seed)[0], False

    def collect(self, learner: Any, steps: int, store: bool) -> list[np.ndarray] | None:
        rows: list[tuple[Any, ...]] = []
        while len(rows) < steps and not self.done:
            action = learner.act(torch.from_numpy(self.obs[None])).numpy()[0, 0]
            next_obs, reward, terminated, truncated, _ = self.env.step(action)
            self.done = terminated or truncated
            rows.append((self.obs, [action], [reward], next_obs, [int(self.done)]))
            self.obs = next_obs
        return [np.array(field) for field in zip(*rows, strict=True)] if store else None

    def is_done(self) -> bool:
        return self.done

    def reset(self) -> None:
        self.obs, self.done = self.env.reset()[0], False


def _serve(pipe: Connection, env_id: str, seed: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    episode = _Episode(env_id, seed)
    with torch.no_grad():
        while True:
            method, *args = pipe.recv()
            pipe.send(getattr(episode, method)(*args))
