"""The arrays that a group of envs writes as it steps."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from mprunner.envs.casting import as_array
from mprunner.envs.spaces import Codec
from mprunner.errors import SpaceMismatch
from mprunner.shm import Columns, Key

REWARD, TERMINATED, TRUNCATED = ("reward",), ("terminated",), ("truncated",)
DONE, FIRST, VALID = ("done",), ("first",), ("valid",)
_COPY_WHILE_CACHED = 1 << 14  # bytes in a row of observations


class Tape:
    """Room for `steps` steps of `width` envs, as columns `[steps, width, ...]`.

    An observation is written once, into the next step's row of `obs`. `next_obs` is that column
    shifted by one, with the true last observations of episodes put back. What is cheaper to keep
    in lists reaches the columns in `close`.
    """

    def __init__(
        self, columns: Columns, observations: Codec, actions: Codec, with_next_obs: bool, sparse_extras: bool
    ) -> None:
        """With `sparse_extras` a step may lack some, as when an agent's policy is not called."""
        self._sparse_extras = sparse_extras
        self.columns = columns
        self.terminated, self.truncated, self.first = columns[TERMINATED], columns[TRUNCATED], columns[FIRST]
        self.steps, self.width = self.first.shape
        self.obs, self.action = self._leaves("obs", observations), self._leaves("action", actions)
        self.next_obs = self._leaves("next_obs", observations) if with_next_obs else []
        self.shifts_each_step = with_next_obs and sum(c.nbytes for c in self.obs) > self.steps * _COPY_WHILE_CACHED
        self.clear()

    def _leaves(self, name: str, codec: Codec) -> list[np.ndarray]:
        if codec.plain is not None:
            return [self.columns[name, 0]]
        found = [self.columns.get((name, at)) for at in range(len(codec.leaves))]
        return [np.empty(self.first.shape, object) if column is None else column for column in found]

    def clear(self) -> None:
        self.terminated.fill(False)
        self.truncated.fill(False)
        self.first.fill(False)
        if VALID in self.columns:
            self.columns[VALID].fill(True)
        self.filled = 0
        self.optional: Columns = {}  # extras and infos, whose shapes show only when they first appear
        self.rewards: list[float] = []  # step by step, env by env
        self.finals: list[tuple[int, Any, list[np.ndarray]]] = []  # step, envs, their last observations
        self.episodes: list[Any] = []  # rows of (step, env, return, length)
        self.infos: dict[Key, list[tuple[int, Any, Any]]] = {}  # step, envs, values

    def add_extras(self, step: int, extras: Columns) -> None:
        if step == 0 or self._sparse_extras:
            for key, value in extras.items():
                if key not in self.optional:
                    self.optional[key] = np.zeros((self.steps, *value.shape), value.dtype)
        elif len(extras) != len(self.optional):
            raise self._changed(extras)
        for key, value in extras.items():
            column = self.optional.get(key)
            if column is None or value.dtype != column.dtype or value.shape != column.shape[1:]:
                raise self._changed(extras)
            column[step] = value

    def _changed(self, extras: Columns) -> SpaceMismatch:
        before = {key[-1]: f"{column.dtype}{column.shape[1:]}" for key, column in self.optional.items()}
        now = {key[-1]: f"{value.dtype}{value.shape}" for key, value in extras.items()}
        return SpaceMismatch(f"the policy's extras: expected {before} as on the first step, found {now}")

    def add_info(self, path: Key, step: int, envs: Any, value: Any) -> None:
        """Keep a copy of `value`, with one entry for each key below it if it is a dict."""
        if isinstance(value, dict):
            for key, inner in value.items():
                self.add_info((*path, key), step, envs, inner)
            self.infos.setdefault((*path, None), []).append((step, envs, None))
        else:
            self.infos.setdefault(path, []).append((step, envs, _snapshot(value)))

    def close(self, latest: Sequence[np.ndarray], info_paths: Sequence[Key]) -> None:
        """Complete the filled rows. `latest` are the observations that follow the last of them."""
        filled, columns = self.filled, self.columns
        if self.rewards:
            columns[REWARD].flat[: len(self.rewards)] = self.rewards
        if DONE in columns:
            np.bitwise_or(self.terminated, self.truncated, out=columns[DONE])
        for at, following in enumerate(self.next_obs):
            if filled > 1 and not self.shifts_each_step:
                following[: filled - 1] = self.obs[at][1:filled]
            following[filled - 1] = latest[at]
            for step, envs, final in self.finals:
                following[step, envs] = final[at]
        for path in info_paths:  # an entry that never appeared still has its mask
            for depth in range(len(path)):
                self.infos.setdefault((*path[: depth + 1], None), [])
        for path, entries in self.infos.items():
            self._close_info(path, entries)

    def _close_info(self, path: Key, entries: list[tuple[int, Any, Any]]) -> None:
        *parents, name = path[:-1] if path[-1] is None else path
        mask = self.optional.setdefault(("info", *parents, f"_{name}"), np.zeros(self.first.shape, bool))
        for step, envs, _ in entries:
            mask[step, envs] = True
        if path[-1] is None:
            return
        values = [value for _, _, value in entries]
        batched = not isinstance(entries[0][1], int)
        shapes = {value.shape[batched:] if isinstance(value, np.ndarray) else None for value in values}
        column: np.ndarray
        if len(shapes) == 1 and None not in shapes:
            column = np.zeros(mask.shape + shapes.pop(), np.result_type(*{v.dtype for v in values}))  # type: ignore[operator]
        else:
            column = np.full(mask.shape, None, object)
        for step, envs, value in entries:
            column[step, envs] = value[()] if column.dtype == object and isinstance(value, np.ndarray) else value
        self.optional["info", *path] = column


def _snapshot(value: Any) -> Any:
    """Numbers as an array, and anything else as itself."""
    if isinstance(value, bool | int | float | np.generic | np.ndarray) or hasattr(value, "detach"):
        array = as_array(value)
        if array.dtype.kind in "biufc":
            return array.copy()
    return copy.deepcopy(value)
