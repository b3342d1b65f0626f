"""Priorities beside cpprb, and sequences beside TorchRL's `SliceSampler`, in buffers of a million rows.

Rows are CartPole's, in episodes of 100 steps of 16 envs. A prioritised turn is `sample(256)` and the update of those
rows. A turn of sequences adds 4 steps of each env and then draws 16 sequences of 64 steps within episodes, which is
what `SliceSampler` gives. It runs with and without `cache_values`, which every write invalidates.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from benchmarks.harness import Table, interleaved
from mprunner import Rollout
from mprunner.replay import ReplayBuffer

BATCH, ENVS, EPISODE, WRITTEN, SEQUENCES, LENGTH = 256, 16, 100, 4, 16, 64
SPACES = spaces.Box(0, 1, (4,)), spaces.Discrete(2)


def run(quick: bool) -> list[Table]:
    torch.set_num_threads(1)
    rows, timing = (32_000, (0.02, 1)) if quick else (1_000_000, (0.3, 9))
    priorities = {"mprunner": _prioritised(rows), "mprunner, uniform `sample` alone": _uniform(rows)}
    if importlib.util.find_spec("cpprb"):
        priorities["cpprb"] = _cpprb(rows)
    sequences = {"mprunner": _sequences(rows, True), "mprunner, a tenth of the rows": _sequences(rows // 10, True)}
    sequences["mprunner, across episodes"] = _sequences(rows, False)
    if importlib.util.find_spec("torchrl"):
        sequences |= {"TorchRL": _torchrl(rows, False), "TorchRL, `cache_values`": _torchrl(rows, True)}
    titles = f"Priorities in {rows:,} rows", f"Sequences in {rows:,} rows"
    return [
        _table(title, interleaved(some, *timing)) for title, some in zip(titles, (priorities, sequences), strict=True)
    ]


def _table(title: str, rates: dict[str, float]) -> Table:
    rows = [[name, f"{1e6 / rate:,.0f}", f"{rates['mprunner'] / rate:.2f}"] for name, rate in rates.items()]
    return Table(title, ["contender", "µs a turn", "x mprunner's time"], rows)


def _steps(start: int, count: int) -> Rollout:
    time = np.repeat(np.arange(start, start + count)[:, None], ENVS, 1) % EPISODE
    obs = np.repeat(time[..., None], 4, 2).astype(np.float32)
    done, never = time == EPISODE - 1, np.zeros_like(time, bool)
    columns = obs, time % 2, np.ones_like(time, np.float32), obs + 1, done, never, done, time == 0, ~never
    return Rollout(*columns, {}, {}, 0, *[np.zeros(0)] * 4)


def _filled(rows: int, **options: Any) -> ReplayBuffer:
    buffer = ReplayBuffer(rows, *SPACES, **options)
    buffer.add(_steps(0, rows // ENVS // EPISODE * EPISODE + EPISODE))
    return buffer


def _errors() -> Callable[[], np.ndarray]:
    rng = np.random.default_rng(0)
    return lambda: rng.exponential(size=BATCH)


def _uniform(rows: int) -> Callable[[], float]:
    buffer = _filled(rows)
    return lambda: len(buffer.sample(BATCH).reward) / BATCH


def _prioritised(rows: int) -> Callable[[], float]:
    buffer, errors = _filled(rows, alpha=0.6), _errors()

    def turn() -> float:
        buffer.update_priorities(buffer.sample(BATCH, beta=0.4), errors())
        return 1

    return turn


def _cpprb(rows: int) -> Callable[[], float]:
    import cpprb

    fields = {"obs": {"shape": 4}, "act": {"dtype": np.int64}, "rew": {}, "next_obs": {"shape": 4}, "done": {}}
    buffer, data, errors = (
        cpprb.PrioritizedReplayBuffer(rows, fields, alpha=0.6),
        _steps(0, rows // ENVS).flat(),
        _errors(),
    )
    buffer.add(obs=data.obs, act=data.action, rew=data.reward, next_obs=data.next_obs, done=data.done)

    def turn() -> float:
        buffer.update_priorities(buffer.sample(BATCH, 0.4)["indexes"], errors())
        return 1

    return turn


def _sequences(rows: int, within_episode: bool) -> Callable[[], float]:
    buffer, writes = _filled(rows), [_steps(start, WRITTEN) for start in range(0, EPISODE, WRITTEN)]

    def episode() -> float:
        for write in writes:
            buffer.add(write)
            buffer.sample_sequences(SEQUENCES, LENGTH, within_episode=within_episode).torch()
        return len(writes)

    return episode


def _torchrl(rows: int, cache_values: bool) -> Callable[[], float]:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer

    def converted(data: Rollout) -> Any:
        data = data.torch()
        following = {"obs": data.next_obs, "reward": data.reward[..., None], "done": data.done[..., None]}
        return TensorDict({"obs": data.obs, "action": data.action, "next": following}, data.done.shape).transpose(0, 1)

    sampler = SliceSampler(slice_len=LENGTH, end_key=("next", "done"), cache_values=cache_values)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(rows, ndim=2), sampler=sampler)
    buffer.extend(converted(_steps(0, rows // ENVS // EPISODE * EPISODE)))
    writes = [converted(_steps(start, WRITTEN)) for start in range(0, EPISODE, WRITTEN)]

    def episode() -> float:
        for write in writes:
            buffer.extend(write)
            buffer.sample(SEQUENCES * LENGTH)
        return len(writes)

    return episode
